"""Finds and packs the blocks of dense matrices in NumPy, so that loading a model waits for no compiler."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxsparse._src.core.compressed import Lists, by_column_on_host, host_lists, with_some_capacity
from jaxsparse._src.core.grid import check_block_count, grid_of
from jaxsparse._src.core.host_arrays import Rows, bits, empty, in_parallel, pieces
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.survey import MOST_WITHOUT_TENSOR_CORES, Candidate, Survey, objection_to, unpack_mask
from jaxsparse._src.formats.block.matrix import BlockSparse
from jaxsparse._src.formats.block.pattern import BlockPattern

_LONGEST_SIDE, _SMALLEST_BLOCK = 256, 8
_SAMPLE = 64  # the rows or columns from which the sides of a block are guessed
_MOST_BYTES = 0.9  # as a share of the dense bytes, since an embedding with some unused rows is not pruned
_SHORTEST_FAST_SIDE = 8  # with a shorter side, blocks are slower than CSC
_TENSOR_CORE_SIDE = 16  # tensor cores take blocks whose sides are multiples of this
_MOST_ON_TENSOR_CORES = (
    0.55  # such blocks beat a dense product if they store at most this share of the matrix
)


def from_lists(lists: Lists, shape: Sequence[int]) -> BlockSparse:
    """Builds a matrix from valid lists whose indices rise along each block row."""
    values, indices, indptr = with_some_capacity(lists, shape[-1])
    sides = values.shape[-2], values.shape[-1]
    check_block_count(indices.shape[-1], sides)
    by_column: dict[str, Any] = by_column_on_host(indptr, indices, grid_of(tuple(shape), sides)[1])
    pad = -shape[-2] % sides[0], -shape[-1] % sides[1]
    return BlockSparse(
        values, BlockPattern(indices=indices, indptr=indptr, **by_column, block_shape=sides, pad=pad)
    )


def candidate(survey: Survey, limit: int, for_speed: bool) -> Candidate | None:
    """Offers the largest blocks that divide the best blocks of each matrix."""
    size, width = survey.itemsize, survey.shape[1]
    found = [
        _best_block_shape(
            mask, width, count, size, min(limit, _MOST_BYTES * survey.dense_bytes, survey.list_bytes(count))
        )
        for mask, count in zip(survey.masks, survey.counts, strict=True)
    ]
    h, w = (math.gcd(*(sides[axis] for sides in found if sides)) for axis in range(2))
    if min(h, w) < (_SHORTEST_FAST_SIDE if for_speed else 1):
        return None
    nblocks = max(int(_block_grid(mask, width, h, w).sum()) for mask in survey.masks)
    grid, label = grid_of(survey.shape, (h, w)), f"block {h}x{w}"
    tensor_cores = not (h % _TENSOR_CORE_SIDE or w % _TENSOR_CORE_SIDE)
    most = _MOST_ON_TENSOR_CORES if tensor_cores else MOST_WITHOUT_TENSOR_CORES
    objection = objection_to(label, nblocks / math.prod(grid), most, nblocks * h * w)
    return Candidate(
        label,
        nblocks * (h * w * size + 12) + 4 * (sum(grid) + 2),
        lambda dense, mask: _pack(dense, _block_grid(mask, width, h, w), (h, w), nblocks),
        objection,
        fast_at_many_tokens=tensor_cores and not objection,
    )


def host_places(pattern: BlockPattern, part: slice) -> tuple[np.ndarray, np.ndarray]:
    (rows, columns), (h, w) = host_lists(pattern, part), pattern.block_shape
    return rows[:, None, None] * h + np.arange(h)[:, None], columns[:, None, None] * w + np.arange(w)


def _likely_sides(lines: np.ndarray) -> dict[int, float]:
    """Guesses a few block sides that cover the nonzeros of `lines` well, each with its area per nonzero."""
    length = lines.shape[1]
    before = np.zeros((length + 1, len(lines)), np.int32)
    np.cumsum(lines.T, 0, out=before[1:])
    areas = {}
    for side in range(1, min(length, _LONGEST_SIDE) + 1):
        edges = np.append(np.arange(0, length, side), length)
        covered = np.count_nonzero(np.diff(before[edges], axis=0), axis=1) @ np.diff(edges)
        areas[side] = covered / before[-1].sum()
    best = sorted(areas, key=lambda side: areas[side] * (1 + 1 / side))[:4]
    return {side: areas[side] for side in (*best, 1)}


def _best_block_shape(
    mask: np.ndarray, k: int, count: int, size: int, limit: float
) -> tuple[int, int] | None:
    """Returns the shape of the blocks that take the fewest bytes, if those are under the limit."""

    def some(nonempty: npt.ArrayLike, length: int) -> np.ndarray:
        found, most = np.flatnonzero(nonempty), max(1, min(_SAMPLE, (1 << 20) // length))
        return np.random.default_rng(0).choice(found, min(len(found), most), replace=False)

    if not 0 < count * size < limit:
        return None
    columns = some(unpack_mask(np.bitwise_or.reduce(mask), k), len(mask))
    heights = _likely_sides((mask[:, columns // 8] >> (columns % 8).astype(np.uint8) & 1).T)
    widths = _likely_sides(unpack_mask(mask[some(mask.any(1), k)], k))
    guesses = {
        (h, w): count * max(heights[h], widths[w]) * (size + 12 / (h * w))
        for h, w in itertools.product(heights, widths)
        if h * w >= _SMALLEST_BLOCK
    }
    best, least = None, limit
    for h, w in sorted(guesses, key=guesses.__getitem__):
        if guesses[h, w] > 1.1 * least:
            break
        grid = _block_grid(mask, k, h, w)
        blocks, indices = int(grid.sum()), 12 * int(grid.sum()) + 4 * (sum(grid.shape) + 2)
        # What overhangs is not counted in the ranking, or a ragged matrix would get blocks that are too small.
        high, wide = -len(mask) % h, -k % w
        inside = blocks * h * w - high * w * grid[-1].sum() - wide * h * grid[:, -1].sum()
        cost = (inside + high * wide * grid[-1, -1]) * size + indices
        if cost < least and blocks * h * w * size + indices < limit and blocks * h * w < 2**31:
            best, least = (h, w), cost
    return best


def _block_grid(mask: np.ndarray, k: int, h: int, w: int) -> np.ndarray:
    def reduce(rows: slice) -> np.ndarray:
        lines = mask[rows.start * h : rows.stop * h]
        lines = np.pad(lines, [(0, -len(lines) % h), (0, 0)]) if len(lines) % h else lines
        strips = np.bitwise_or.reduce(lines.reshape(-1, h, lines.shape[1]), axis=1)
        return np.logical_or.reduceat(unpack_mask(strips, k), np.arange(0, k, w), axis=1)

    return np.concatenate(in_parallel(reduce, pieces(-(-len(mask) // h), k)))


def _pack(dense: np.ndarray | Rows, grid: np.ndarray, sides: tuple[int, int], nblocks: int) -> SparseMatrix:
    (h, w), width = sides, grid.shape[1]
    indptr = np.concatenate([[0], grid.sum(1).cumsum()]).astype(np.int32)
    values, indices = empty((nblocks, h, w), dense.dtype), np.zeros(nblocks, np.int32)
    values[indptr[-1] :], indices[: indptr[-1]] = 0, np.nonzero(grid)[1]

    def fill(rows: slice) -> None:
        strips, height = bits(dense[rows.start * h : rows.stop * h]), rows.stop - rows.start
        if strips.size < height * h * width * w:
            strips = np.pad(strips, [(0, height * h - len(strips)), (0, width * w - strips.shape[1])])
        blocks = strips.reshape(height, h, width, w).swapaxes(1, 2)
        bits(values)[indptr[rows.start] : indptr[rows.stop]] = blocks[grid[rows]]

    in_parallel(fill, pieces(len(grid), math.prod(sides) * width))
    return from_lists((values, indices, indptr), dense.shape)
