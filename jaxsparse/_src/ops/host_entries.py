"""Where the stored values of a matrix with NumPy leaves lie."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxsparse._src.core.format import format_of
from jaxsparse._src.core.host_arrays import pieces
from jaxsparse._src.core.matrix import SparseMatrix


def places(matrix: SparseMatrix) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yields parts of a single matrix's `values`, with their rows and columns. Padding lies outside the matrix."""
    pattern: Any = matrix.pattern
    shape = matrix.values.shape
    for part in pieces(shape[0], math.prod(shape[1:])):
        rows, columns = np.broadcast_arrays(*format_of(pattern).host_places(pattern, part))
        yield (part, columns, rows) if pattern.transposed else (part, rows, columns)


def nonzeros(matrix: SparseMatrix) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields the rows, columns and values of a single matrix's nonzeros, some at a time."""
    for part, rows, columns in places(matrix):
        values = np.asarray(matrix.values[part])
        kept = (rows < matrix.shape[0]) & (columns < matrix.shape[1]) & (values != 0)
        yield rows[kept], columns[kept], values[kept]


def expanded(matrix: SparseMatrix) -> np.ndarray:
    """Expands a single matrix that has no repeated entries to a dense array."""
    dense = np.zeros(matrix.shape, matrix.values.dtype)
    for rows, columns, values in nonzeros(matrix):
        dense[rows, columns] = values
    return dense
