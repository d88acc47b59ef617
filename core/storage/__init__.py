"""The only code that opens a user's path. `fs.py` is the file system; the rest is built on it."""
