"""The commands: each one's settings, columns and outputs."""
