"""Fused forms of the commonest layers. They take over the weights of transformers' own, and compute the same."""
