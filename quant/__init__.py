"""KV-cache quantization."""
