"""A small picture of where a matrix of any size has its nonzeros."""

import numpy as np
import scipy.sparse

from jaxsparse._src.attention.mask import AttentionMask
from jaxsparse._src.attention.tiles import FULL, TILE
from jaxsparse._src.core.host_arrays import pieces
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.ops.host_entries import nonzeros


def occupancy(matrix: np.ndarray | SparseMatrix | AttentionMask, most: int) -> np.ndarray:
    """Returns the share of nonzeros in each cell of a grid with at most that many on a side, for a single matrix."""
    (m, k), (h, w) = matrix.shape, (-(-size // most) for size in matrix.shape)
    heights, widths = (np.diff([*range(0, size, side), size]) for size, side in ((m, h), (k, w)))
    counts = np.zeros((len(heights), len(widths)))
    if isinstance(matrix, SparseMatrix):
        for rows, columns, _ in nonzeros(matrix):
            counts += np.bincount(rows // h * len(widths) + columns // w, minlength=counts.size).reshape(
                counts.shape
            )
    elif isinstance(matrix, AttentionMask):
        codes, bits = map(np.asarray, matrix.tabulated().leaves().values())
        counts += _overlaps(m, h).T @ (codes == FULL) @ _overlaps(k, w)
        for row, column in np.argwhere(codes >= 0):
            flags = np.unpackbits(
                bits[codes[row, column]].astype("<u4").view(np.uint8), -1, bitorder="little"
            )
            rows, columns = np.nonzero(flags)
            np.add.at(counts, ((row * TILE + rows) // h, (column * TILE + columns) // w), 1)
    else:
        for part in pieces(m, k):
            sums = np.add.reduceat(matrix[part] != 0, np.arange(0, k, w), axis=1, dtype=np.int64)
            np.add.at(counts, np.arange(part.start, part.stop) // h, sums)
    return counts / np.outer(heights, widths)


def _overlaps(size: int, side: int) -> scipy.sparse.csr_array:
    """Returns how many tokens each tile of a mask has in common with each cell."""
    cuts = np.union1d(np.arange(0, size, TILE), np.arange(0, size, side))
    return scipy.sparse.csr_array((np.diff(cuts, append=size), (cuts // TILE, cuts // side)))
