"""`export`: from a table of captions and its images to what a trainer reads."""
