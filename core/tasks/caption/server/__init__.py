"""Captioning through an OpenAI-compatible server."""
