"""The compressed-row matrices that the benchmarks multiply, as SciPy arrays of float32."""

import functools
import gzip
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

Matrix = scipy.sparse.csr_array
NODES, EDGES = 170_000, 2_400_000


def _with_random_values(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Matrix:
    """Repeated positions count once."""
    matrix = Matrix(
        (np.ones(len(rows), np.float32), (rows.astype(np.int32), columns.astype(np.int32))), shape
    )
    matrix.data = np.random.default_rng(0).standard_normal(matrix.nnz, np.float32)
    return matrix


@functools.cache
def graph(kind: str, share: int = 1) -> Matrix:
    """Nodes are numbered at random, so neighbours are not near each other in memory. `share` divides both sizes.

    "power law": degrees in and out follow one with exponent 2.5. "even": edges fall anywhere.
    "wide": the same on a million columns. "wide, long row": one row then holds a million entries.
    """
    nodes, edges = NODES // share, EDGES // share
    rng = np.random.default_rng(1)
    ends = rng.random((2, 2 * edges)) ** (3 if kind == "power law" else 1)
    width = 1_000_000 if kind.startswith("wide") else nodes
    rows, columns = (ends * [[nodes], [width]]).astype(np.int64)
    if kind.endswith("long row"):
        rows[:width], columns[:width] = 0, np.arange(width)
    first = np.sort(np.unique(rows * width + columns, return_index=True)[1])[:edges]
    names = rng.permutation(nodes)
    return _with_random_values(
        names[rows[first]], columns[first] if width > nodes else names[columns[first]], (nodes, width)
    )


@functools.cache
def pruned(zeros: float, side: int = 4096) -> Matrix:
    return _with_random_values(
        *np.nonzero(np.random.default_rng(2).random((side, side)) >= zeros), (side, side)
    )


def from_folder(folder: Path) -> Iterator[tuple[str, Matrix]]:
    """The patterns of its gzipped Matrix Market files, and of those of the Deep Learning Matrix Collection."""
    for path in sorted(folder.glob("*mtx.gz")):
        if path.name.endswith(".smtx.gz"):
            sizes, indptr, indices = (
                np.array(line.replace(",", " ").split(), int)
                for line in gzip.decompress(path.read_bytes()).decode().splitlines()[:3]
            )
            found = Matrix((np.ones(len(indices)), indices, indptr), sizes[:2]).tocoo()
        else:
            found = scipy.io.mmread(path, spmatrix=False)
        yield path.name.split(".")[0], _with_random_values(found.row, found.col, found.shape)
