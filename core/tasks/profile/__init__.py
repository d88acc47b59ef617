"""`mmtool profile`: memory and speed before a run."""
