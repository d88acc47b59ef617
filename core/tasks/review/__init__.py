"""`mmtool review`: a local page for looking through a table of captions, and correcting it."""
