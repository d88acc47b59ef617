"""Running a task's model on a Ray cluster. The listing, resume and the table stay in the driver's run loop."""
