"""The only package that opens a user's path. `fs.py` is the file system; the other modules build on it."""
