"""Sparse layers for Flax NNX."""

from jaxsparse._src.flax.holders import SparseParam
from jaxsparse._src.flax.nnx import BlockSparseLinear, SemiSparseLinear, SparseLinear
from jaxsparse._src.flax.runtime import RuntimeSparseLinear
from jaxsparse._src.flax.variables import Pattern

__all__ = [
    "BlockSparseLinear",
    "Pattern",
    "RuntimeSparseLinear",
    "SemiSparseLinear",
    "SparseLinear",
    "SparseParam",
]
