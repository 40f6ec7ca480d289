"""Fits a weight to the kernel of a layer."""

import dataclasses
from typing import Any

import jax

from jaxsparse._src.core.dense_weights import Label, inverse
from jaxsparse._src.core.format import format_name, format_of, wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.ops.panels import part_pattern, split_like
from jaxsparse._src.quant.quantize import quantized_like


def as_kernel(matrix: SparseMatrix) -> SparseMatrix:
    """Returns the same matrix oriented as layers store it, and with a pattern for each matrix of a stack."""

    def oriented(stored: SparseMatrix) -> SparseMatrix:
        values, pattern = stored.pattern.for_layers(stored.values)
        return wrap(values, pattern.broadcast_to(stored.shape[:-2]))

    return matrix._map_storage(oriented)


def with_kernel_shape(
    matrix: SparseMatrix, shape: tuple[int, ...] | None, axes: tuple[int, ...] | None = None
) -> SparseMatrix:
    return matrix._with_pattern(dataclasses.replace(matrix.pattern, kernel_shape=shape, kernel_axes=axes))


def labelled(matrix: SparseMatrix, name: str) -> SparseMatrix:
    return matrix._with_pattern(dataclasses.replace(matrix.pattern, label=Label(name)))


def standing_like(matrix: SparseMatrix, other: SparseMatrix) -> SparseMatrix:
    """Makes a matrix stand for the same dense weight as another."""
    return matrix._with_pattern(matrix.pattern.standing_for(other.pattern))


def dense_weight(matrix: SparseMatrix) -> jax.Array:
    """Expands a matrix to the weight that it stands for."""
    sizes, order = matrix._weight_axes()
    dense = matrix.to_dense()
    if sizes == dense.shape and order == tuple(range(dense.ndim)):
        return dense
    return replicate(dense, -2, -1).reshape(sizes).transpose(inverse(order))


def recompressed(matrix: SparseMatrix, like: SparseMatrix) -> SparseMatrix:
    """Returns the matrix in the format of `like`, by way of a dense copy if need be, or raises `ValueError`."""
    format = format_of(like.pattern)
    if format_of(matrix.pattern) is format and format.layout_options(matrix.pattern) == format.layout_options(
        like.pattern
    ):
        return matrix
    return matrix._map_storage(lambda stored: format.compress_like(stored.to_dense(), like.pattern))


def _same_format(*patterns: Pattern) -> bool:
    """Whether they have one format and block shape, however they are split into panels."""
    return len({format_name(part_pattern(pattern)) for pattern in patterns}) == 1


def conform(weight: Any, like: SparseMatrix, resize: bool = False) -> SparseMatrix:
    """Returns a dense or sparse weight in the format, dtype and quantisation of `like`, which may be abstract.

    Unless `resize`, it gets the capacity and the panels of `like`. Raises `ValueError` with the reason why it does not
    fit.
    """

    def padded(stored: SparseMatrix) -> SparseMatrix:
        if stored.nse > like.nse:
            raise ValueError(f"it is {stored}, which stores more than {like} has room for")
        return wrap(*stored.pattern.padded(stored.values, like.pattern.values_shape))

    sparse = isinstance(weight, SparseMatrix)
    matrix = (
        split_like(as_kernel(weight), like)
        if sparse
        else format_of(like.pattern).compress_like(weight, like.pattern)
    )
    if not (matrix.pattern.is_like(like.pattern) or (resize and _same_format(matrix.pattern, like.pattern))):
        raise ValueError(f"it is {matrix}, in another format or block shape than {like}")
    matrix = quantized_like(matrix, like)
    return standing_like(matrix if resize else matrix._map_storage(padded), like)
