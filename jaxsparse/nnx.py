"""Sparse layers for Flax NNX."""

from jaxsparse._src.layers.nnx import BlockSparseLinear, Pattern, SemiSparseLinear, SparseLinear
from jaxsparse._src.layers.runtime import RuntimeSparseLinear

__all__ = ["BlockSparseLinear", "Pattern", "RuntimeSparseLinear", "SemiSparseLinear", "SparseLinear"]
