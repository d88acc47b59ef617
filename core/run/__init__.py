"""The one run loop, and the tasks that it can run."""
