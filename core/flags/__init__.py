"""Each command's flags, declared once. This package imports nothing heavy, so that `--help` is quick."""
