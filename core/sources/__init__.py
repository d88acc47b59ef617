"""Sources: what the user names, turned into a stream of items."""
