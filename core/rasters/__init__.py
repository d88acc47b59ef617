"""Reading and writing georeferenced rasters, through rasterio."""
