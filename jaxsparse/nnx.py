"""Sparse layers for Flax NNX."""

from jaxsparse._src.layers.nnx import Pattern, SemiSparseLinear

__all__ = ["Pattern", "SemiSparseLinear"]
