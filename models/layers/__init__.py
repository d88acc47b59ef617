"""Fused versions of common layers. They take over the weights of transformers' layers and give the same results."""
