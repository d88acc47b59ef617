"""The stage after all scenes: their masks on one grid, and the totals, polygons and map that follow from that."""
