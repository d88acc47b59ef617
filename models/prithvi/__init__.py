"""Prithvi-EO segmentation models, and the other architectures that TerraTorch trains."""
