"""The run loop, and the interface of the tasks that it runs."""
