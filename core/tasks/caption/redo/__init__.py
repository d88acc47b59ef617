"""`--redo`: replacing some items' rows, with other settings if need be."""
