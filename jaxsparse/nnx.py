"""Sparse layers for Flax NNX."""

from jaxsparse._src.layers.nnx import BlockSparseLinear, Pattern, SemiSparseLinear, SparseLinear

__all__ = ["BlockSparseLinear", "Pattern", "SemiSparseLinear", "SparseLinear"]
