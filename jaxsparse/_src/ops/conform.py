"""Fits a weight to the kernel of a layer."""

import dataclasses
from typing import Any

from jaxsparse._src.core.format import format_of, wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.quant.quantized import quantized_like


def as_kernel(matrix: SparseMatrix) -> SparseMatrix:
    """Returns the same matrix oriented as layers store it, and with a pattern for each matrix of a stack."""

    def oriented(stored: SparseMatrix) -> SparseMatrix:
        values, pattern = stored.pattern.for_layers(stored.values)
        return wrap(values, pattern.broadcast_to(stored.shape[:-2]))

    return matrix._map_storage(oriented)


def with_kernel_shape(matrix: SparseMatrix, shape: tuple[int, ...] | None) -> SparseMatrix:
    return matrix._map_storage(
        lambda stored: wrap(stored.values, dataclasses.replace(stored.pattern, kernel_shape=shape))
    )


def recompressed(matrix: SparseMatrix, like: SparseMatrix) -> SparseMatrix:
    """Returns the matrix in the format of `like`, by way of a dense copy if need be, or raises `ValueError`."""
    format = format_of(like.pattern)
    if format_of(matrix.pattern) is format and format.layout_options(matrix.pattern) == format.layout_options(
        like.pattern
    ):
        return matrix
    return matrix._map_storage(lambda stored: format.compress_like(stored.to_dense(), like.pattern))


def conform(weight: Any, like: SparseMatrix, resize: bool = False) -> SparseMatrix:
    """Returns a dense or sparse weight in the format, dtype and quantisation of `like`, which may be abstract.

    Its leaves get the sizes of `like`'s, unless `resize`. Raises `ValueError` with the reason why it does not fit.
    """

    def padded(stored: SparseMatrix) -> SparseMatrix:
        if stored.nse > like.nse:
            raise ValueError(f"it is {stored}, which stores more than {like} has room for")
        return wrap(*stored.pattern.padded(stored.values, like.pattern.values_shape))

    sparse = isinstance(weight, SparseMatrix)
    matrix = as_kernel(weight) if sparse else format_of(like.pattern).compress_like(weight, like.pattern)
    if not matrix.pattern.is_like(like.pattern):
        raise ValueError(f"it is {matrix}, in another format or block shape than {like}")
    matrix = quantized_like(matrix, like)
    return with_kernel_shape(matrix if resize else matrix._map_storage(padded), like.kernel_shape)
