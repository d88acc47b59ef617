"""Images and video: from a file's bytes to what a viewer shows."""
