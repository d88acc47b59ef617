"""`mmtool segment`: class masks for georeferenced scenes."""
