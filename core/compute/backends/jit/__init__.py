"""Fused x86 kernels, compiled on first use through llvmlite. Start with `language.py`."""
