"""Fits a weight to the kernel of a layer."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.ops.quantized import Quantized, quantize


def as_kernel(matrix: SparseMatrix) -> SparseMatrix:
    """The same matrix the way round that layers store it, and with a pattern for each matrix of a stack."""
    if isinstance(matrix, Quantized):
        return matrix.with_matrix(as_kernel(matrix.matrix))
    matrix = matrix.pattern.for_layers(matrix.values)
    return matrix.pattern.broadcast_to(matrix.shape[:-2]).holding(matrix.values)


def with_kernel_shape(matrix: SparseMatrix, shape: tuple[int, ...] | None) -> SparseMatrix:
    if isinstance(matrix, Quantized):
        return matrix.with_matrix(with_kernel_shape(matrix.matrix, shape))
    return dataclasses.replace(matrix.pattern, kernel_shape=shape).holding(matrix.values)


def recompressed(matrix: SparseMatrix, like: SparseMatrix) -> SparseMatrix:
    """In the format of `like`, by way of a dense copy if it is in another. Raises `ValueError` if it cannot be."""
    mine, theirs = matrix.pattern, like.pattern
    sides = mine.arguments().get("block_shape") == theirs.arguments().get("block_shape")
    if mine.format == theirs.format and sides and not (mine.format == "semi" and mine.transposed):
        return matrix
    if isinstance(matrix, Quantized):
        return matrix.with_matrix(recompressed(matrix.matrix, like))
    return theirs.compress_like(matrix.to_dense())


def conform(weight: Any, like: SparseMatrix, resize: bool = False) -> SparseMatrix:
    """A dense or sparse weight in the format, dtype and quantisation of `like`, which may be abstract.

    Its leaves get the sizes of `like`'s, unless `resize`. Raises `ValueError` with the reason why it does not fit.
    """
    matrix = as_kernel(weight) if isinstance(weight, SparseMatrix) else like.pattern.compress_like(weight)
    if not matrix.pattern.is_like(like.pattern):
        raise ValueError(f"it is {matrix}, in another format or block shape than {like}")
    if isinstance(matrix, Quantized) and not (
        isinstance(like, Quantized)
        and matrix.values.dtype == like.values.dtype
        and matrix.scale.shape[-2] == 1
    ):
        matrix = matrix.astype(jnp.promote_types(like.dtype, jnp.float32)).dequantize()
    if isinstance(like, Quantized) and not isinstance(matrix, Quantized):
        matrix = quantize(matrix, like.values.dtype)
    stored = matrix.matrix if isinstance(matrix, Quantized) else matrix
    if not resize:
        if stored.nse > like.nse:
            raise ValueError(f"it is {stored}, which stores more than {like} has room for")
        stored = stored.pattern.padded(stored.values, like.pattern.values_shape)
    stored = with_kernel_shape(stored, like.kernel_shape)
    if isinstance(like, Quantized) and isinstance(matrix, Quantized):
        return like.with_matrix(
            stored, jnp.broadcast_to(matrix.scale, (*stored.shape[:-2], 1, stored.shape[-1]))
        )
    return stored.astype(like.dtype)
