"""Where the stored values of a matrix with NumPy leaves lie."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.host.arrays import pieces


def places(matrix: SparseMatrix) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Of a single matrix: parts of `values`, with their rows and columns. Padding lies outside the matrix."""
    pattern: Any = matrix.pattern
    shape = matrix.values.shape
    for part in pieces(shape[0], math.prod(shape[1:])):
        at = np.arange(part.start, part.stop)
        if pattern.format == "semi":
            shifts = (2 * (at % 8)).astype(np.uint16)[:, None]
            rows, columns = (
                (at // 2 * 4)[:, None] + (pattern.meta[at // 8] >> shifts & 3),
                np.arange(shape[1]),
            )
        else:
            rows = np.searchsorted(pattern.indptr[1:], at.astype(np.int32), side="right")
            columns = pattern.indices[part]
        if pattern.format == "block":
            h, w = pattern.block_shape
            rows = rows[:, None, None] * h + np.arange(h)[:, None]
            columns = columns[:, None, None] * w + np.arange(w)
        rows, columns = np.broadcast_arrays(rows, columns)
        yield (part, columns, rows) if pattern.transposed else (part, rows, columns)


def nonzeros(matrix: SparseMatrix) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The rows, columns and values of a single matrix's nonzeros, some at a time."""
    for part, rows, columns in places(matrix):
        values = np.asarray(matrix.values[part])
        kept = (rows < matrix.shape[0]) & (columns < matrix.shape[1]) & (values != 0)
        yield rows[kept], columns[kept], values[kept]


def expanded(matrix: SparseMatrix) -> np.ndarray:
    """A single matrix without repeated entries, as a dense array."""
    dense = np.zeros(matrix.shape, matrix.values.dtype)
    for rows, columns, values in nonzeros(matrix):
        dense[rows, columns] = values
    return dense
