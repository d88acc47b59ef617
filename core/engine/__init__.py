"""Text generation by continuous batching. Start with `engine.py`."""
