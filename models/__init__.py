"""Model families. Each is found through the `mmtool.models` entry-point group."""
