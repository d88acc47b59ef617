"""Running a job on a Ray cluster. The driver deals out partitions, and each actor runs the loop on its shares."""
