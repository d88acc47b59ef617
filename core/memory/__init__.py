"""What a run will take, what it may take, and what to do when it takes more."""
