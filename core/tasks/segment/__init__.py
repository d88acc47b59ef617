"""`mmtool segment`: class masks for georeferenced scenes, and for photos."""
