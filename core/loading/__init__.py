"""Checkpoints: finding them, fetching their files, and reading configs, tokenizers and weights."""
