"""`show`: what a table holds, and its worst rows. It needs no model, and never imports torch."""
