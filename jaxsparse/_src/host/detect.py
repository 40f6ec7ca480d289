"""Finds the format that the zeros of a dense weight allow."""

import itertools
import math
import threading
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.host import build
from jaxsparse._src.host.arrays import bits, empty, in_parallel, pieces
from jaxsparse._src.semi import layout

_LARGEST_SIDE, _SMALLEST_BLOCK = 256, 8
_BLOCK_SHARE = 0.9  # of the dense bytes, at most: an embedding with some unused rows is not pruned
_PRUNED_DENSITY = 0.75
_SAMPLE = 64  # lines, from which the sides of a block are guessed


def is_candidate(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return len(shape) == 2 and 0 not in shape and dtype in dtypes.NATIVE


def compressed(dense: np.ndarray, known_pruned: bool = False) -> SparseMatrix | None:
    """`dense[out, in]` exactly, as the smallest of 2:4 along `in`, blocks and CSR, if that is smaller than dense.

    A matrix of zeros is taken for untrained, not pruned. One that is `known_pruned` becomes CSR even where that is
    larger, if a quarter of it is zeros.
    """
    if not is_candidate(dense.shape, dense.dtype):
        return None
    (m, k), size = dense.shape, dense.itemsize
    semi, count = as_semi(dense.shape, dense.dtype, dense.__getitem__)
    if _is_full(dense.shape, count):
        return semi
    mask = nonzero_bits(dense)
    counts = np.bitwise_count(mask).sum(1, dtype=np.int64)
    count = int(counts.sum())
    if count >= 2**31 or not (count or known_pruned):
        return None
    least, csr_bytes = (dense if semi is None else semi).nbytes, count * (size + 4) + 4 * (m + 1)
    if blocks := best_blocks(mask, k, count, size, min(least, csr_bytes, _BLOCK_SHARE * dense.nbytes)):
        return as_blocks(dense, *blocks)
    if csr_bytes < least or (semi is None and known_pruned and count <= _PRUNED_DENSITY * dense.size):
        return as_csr(dense, mask, counts)
    return semi


def streamed_semi(
    shape: tuple[int, ...], dtype: np.dtype, read: Callable[[slice], np.ndarray]
) -> SparseMatrix | None:
    """The usual answer of `compressed`, from a few rows at a time, so that the dense matrix never exists."""
    semi, count = as_semi(shape, dtype, read) if is_candidate(shape, dtype) else (None, 0)
    return semi if _is_full(shape, count) else None


def _is_full(shape: tuple[int, ...], count: int) -> bool:
    """Whether a 2:4 matrix has so many nonzeros that nothing else could be smaller by much."""
    return 4 * count > math.prod(shape)


def _magnitude(dtype: np.dtype) -> int:
    """The bits of which a nonzero has some. Pruning by multiplication leaves -0.0."""
    return 0xFF if dtype == np.int8 else (1 << 8 * dtype.itemsize - 1) - 1


def as_semi(
    shape: tuple[int, ...], dtype: np.dtype, read: Callable[[slice], np.ndarray]
) -> tuple[SparseMatrix | None, int]:
    """And its count of nonzeros."""
    (m, k), words = shape, layout.words(shape[1])
    if words * (8 * dtype.itemsize + 2) >= k * dtype.itemsize:
        return None, 0
    values, meta, failed = empty((8 * words, m), dtype), empty((words, m), np.uint16), threading.Event()

    def pack(rows: slice) -> int:
        if failed.is_set():
            return 0
        count = native.cpu.turn_and_pack(
            bits(read(rows)), _magnitude(dtype), bits(values)[:, rows], meta[:, rows]
        )
        if count < 0:
            failed.set()
        return count

    total = sum(in_parallel(pack, pieces(m, k, 64)))
    return (None, 0) if failed.is_set() else (build.semi(values, meta, k), total)


def nonzero_bits(dense: np.ndarray) -> np.ndarray:
    """A bit for each nonzero, packed along the rows."""
    mask = np.empty((len(dense), -(-dense.shape[1] // 8)), np.uint8)

    def fill(rows: slice) -> None:
        mask[rows] = np.packbits(bits(dense)[rows] & _magnitude(dense.dtype) != 0, axis=1)

    in_parallel(fill, pieces(*dense.shape))
    return mask


def _unpacked(mask: np.ndarray, k: int) -> np.ndarray:
    return np.unpackbits(mask, axis=1, count=k).view(bool)


def as_csr(dense: np.ndarray, mask: np.ndarray, counts: np.ndarray) -> SparseMatrix:
    k, indptr = dense.shape[1], np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    values, indices = empty(indptr[-1:].tolist(), dense.dtype), empty(indptr[-1:].tolist(), np.int32)

    def fill(rows: slice) -> None:
        found, entries = np.flatnonzero(_unpacked(mask[rows], k)), slice(*indptr[[rows.start, rows.stop]])
        bits(values)[entries] = bits(dense)[rows].take(found)
        indices[entries] = found - found // k * k

    in_parallel(fill, pieces(*dense.shape))
    return build.csr((values, indices, indptr), k)


def _likely_sides(lines: np.ndarray) -> dict[int, float]:
    """A few lengths of runs that cover the nonzeros of `lines` well, each with its area for each nonzero."""
    length = lines.shape[1]
    before = np.zeros((length + 1, len(lines)), np.int32)
    np.cumsum(lines.T, 0, out=before[1:])
    areas = {}
    for side in range(1, min(length, _LARGEST_SIDE) + 1):
        edges = np.append(np.arange(0, length, side), length)
        covered = np.count_nonzero(np.diff(before[edges], axis=0), axis=1) @ np.diff(edges)
        areas[side] = covered / before[-1].sum()
    best = sorted(areas, key=lambda side: areas[side] * (1 + 1 / side))[:4]
    return {side: areas[side] for side in (*best, 1)}


def best_blocks(
    mask: np.ndarray, k: int, count: int, size: int, limit: float
) -> tuple[np.ndarray, tuple[int, int]] | None:
    """The grid and the sides of the blocks that take the fewest bytes, if those are under the limit."""

    def some(nonempty: npt.ArrayLike, length: int) -> np.ndarray:
        found, most = np.flatnonzero(nonempty), max(1, min(_SAMPLE, (1 << 20) // length))
        return np.random.default_rng(0).choice(found, min(len(found), most), replace=False)

    if not 0 < count * size < limit:
        return None
    columns = some(np.unpackbits(np.bitwise_or.reduce(mask)), len(mask))
    heights = _likely_sides((mask[:, columns // 8] >> (7 - columns % 8).astype(np.uint8) & 1).T)
    widths = _likely_sides(_unpacked(mask[some(mask.any(1), k)], k))
    guesses = {
        (h, w): count * max(heights[h], widths[w]) * (size + 12 / (h * w))
        for h, w in itertools.product(heights, widths)
        if h * w >= _SMALLEST_BLOCK
    }
    best, least = None, limit
    for h, w in sorted(guesses, key=guesses.__getitem__):
        if guesses[h, w] > 1.1 * least:
            break
        grid = block_grid(mask, k, h, w)
        blocks, indices = int(grid.sum()), 12 * int(grid.sum()) + 4 * (sum(grid.shape) + 2)
        # What overhangs is not counted in the ranking, or the blocks of a ragged matrix would be cut up.
        high, wide = -len(mask) % h, -k % w
        inside = blocks * h * w - high * w * grid[-1].sum() - wide * h * grid[:, -1].sum()
        cost = (inside + high * wide * grid[-1, -1]) * size + indices
        if cost < least and blocks * h * w * size + indices < limit and blocks * h * w < 2**31:
            best, least = (grid, (h, w)), cost
    return best


def block_grid(mask: np.ndarray, k: int, h: int, w: int) -> np.ndarray:
    def reduce(rows: slice) -> np.ndarray:
        lines = mask[rows.start * h : rows.stop * h]
        lines = np.pad(lines, [(0, -len(lines) % h), (0, 0)]) if len(lines) % h else lines
        strips = np.bitwise_or.reduce(lines.reshape(-1, h, lines.shape[1]), axis=1)
        return np.logical_or.reduceat(_unpacked(strips, k), np.arange(0, k, w), axis=1)

    return np.concatenate(in_parallel(reduce, pieces(-(-len(mask) // h), k)))


def as_blocks(dense: np.ndarray, grid: np.ndarray, sides: tuple[int, int]) -> SparseMatrix:
    (h, w), width = sides, grid.shape[1]
    indptr = np.concatenate([[0], grid.sum(1).cumsum()]).astype(np.int32)
    values = empty((int(indptr[-1]), h, w), dense.dtype)

    def fill(rows: slice) -> None:
        strips, height = bits(dense)[rows.start * h : rows.stop * h], rows.stop - rows.start
        if strips.size < height * h * width * w:
            strips = np.pad(strips, [(0, height * h - len(strips)), (0, width * w - strips.shape[1])])
        blocks = strips.reshape(height, h, width, w).swapaxes(1, 2)
        bits(values)[indptr[rows.start] : indptr[rows.stop]] = blocks[grid[rows]]

    in_parallel(fill, pieces(len(grid), math.prod(sides) * width))
    return build.block((values, np.nonzero(grid)[1].astype(np.int32), indptr), dense.shape)
