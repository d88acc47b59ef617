"""`mmtool embed`, and the commands over its tables: `search` and `dedupe`."""
