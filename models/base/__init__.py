"""What the transformers families share: the general path through `generate`, and the tuned path."""
