"""The format that holds a pruned kernel exactly, and pays.

The rules do not depend on the device, so a model converts alike everywhere. docs/pruning.md gives their basis.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxsparse._src.block.pattern import grid_of
from jaxsparse._src.core import dtypes
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.host import build, detect
from jaxsparse._src.host.arrays import empty, turned
from jaxsparse._src.pruning.weights import Weight
from jaxsparse._src.semi import layout

# The most of a matrix that may be stored.
_MOST_IN_TILES = 0.55  # in blocks that tensor cores take
_MOST_OTHERWISE = 0.25
_TILE = 16
_SHORTEST_SIDE = 8  # of a block that is faster than CSC


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    nbytes: int  # for each matrix
    room: int = 0  # for entries or blocks, in the fullest matrix of a stack
    sides: tuple[int, int] = (1, 1)

    def __str__(self) -> str:
        return self.name + " {}x{}".format(*self.sides) * (self.name == "block")


@dataclasses.dataclass(frozen=True)
class Verdict:
    density: float  # of nonzeros
    format: Format | None
    reason: str = ""  # why there is none


def choose(kernel: Weight) -> Verdict:
    """The smallest format that pays. A stack needs one for all of its matrices."""
    (k, n), dtype = kernel.shape[-2:], kernel.value.dtype
    if dtype not in dtypes.FLOATS or 0 in kernel.shape:
        return Verdict(1.0, None, "empty" if 0 in kernel.shape else f"{dtype} needs its scales")
    size = dtype.itemsize
    counts, semi, sides = zip(*(_survey(kernel.on_host(i)) for i in range(kernel.count)), strict=True)
    density = sum(counts) / math.prod(kernel.shape)
    if not 0 < density < 0.99:
        return Verdict(density, None, "not pruned" if density else "all zeros, so taken for untrained")
    exact = [Format("csc", max(counts) * (size + 4) + 4 * (n + 1), max(counts))]
    h, w = (math.gcd(*(found[axis] for found in sides if found)) for axis in range(2))
    if min(h, w) >= _SHORTEST_SIDE:
        room = max(int(_grid(kernel.on_host(i), (h, w)).sum()) for i in range(kernel.count))
        exact.append(
            Format("block", room * (h * w * size + 12) + 4 * (sum(grid_of((k, n), (h, w))) + 2), room, (h, w))
        )
    if all(semi):
        exact.append(Format("2:4", layout.words(k) * (8 * size + 2) * n))
    objections = {format: _objection(format, k, n, size) for format in exact}
    if paying := [format for format in exact if not objections[format]]:
        return Verdict(density, min(paying, key=lambda format: format.nbytes))
    return Verdict(density, None, objections[exact[-1]])


def _survey(dense: np.ndarray) -> tuple[int, bool, tuple[int, int] | None]:
    """The count of nonzeros, whether they are 2:4, and the sides of their blocks."""
    mask = detect.nonzero_bits(dense)
    count = int(np.bitwise_count(mask).sum(dtype=np.int64))
    a, b, c, d = np.pad(mask, [(0, -len(mask) % 4), (0, 0)]).reshape(-1, 4, mask.shape[1]).swapaxes(0, 1)
    limit = min(0.9 * dense.nbytes, count * (dense.itemsize + 4) + 4 * dense.shape[1])
    blocks = detect.best_blocks(mask, dense.shape[1], count, dense.itemsize, limit)
    return count, not (a & b & (c | d) | c & d & (a | b)).any(), blocks and blocks[1]


def _grid(dense: np.ndarray, sides: tuple[int, int]) -> np.ndarray:
    return detect.block_grid(detect.nonzero_bits(dense), dense.shape[1], *sides)


def _objection(format: Format, k: int, n: int, size: int) -> str:
    stored = format.room / math.prod(grid_of((k, n), format.sides))
    most = _MOST_OTHERWISE if any(side % _TILE for side in format.sides) else _MOST_IN_TILES
    if round(stored, 2) > most:
        return f"{format} would store {stored:.0%}, and is faster only up to {most:.0%}"
    if format.room * math.prod(format.sides) >= 2**31:
        return f"{format} would store 2^31 entries or more"
    return f"too small for {format} to save bytes" if format.nbytes >= k * n * size else ""


def compress(kernel: Weight, format: Format) -> SparseMatrix:
    """With NumPy leaves. A stack is filled a matrix at a time."""
    batch, (k, n) = kernel.shape[:-2], kernel.shape[-2:]
    leaves: Any = []
    for i in range(kernel.count):
        parts = _leaves(kernel.on_host(i), format)
        if not batch:
            leaves = parts
            break
        # The first two leaves of a list format have a place for each entry or block.
        lengths = [format.room if format.room and j < 2 else len(part) for j, part in enumerate(parts)]
        leaves = leaves or [
            empty((*batch, length, *part.shape[1:]), part.dtype)
            for length, part in zip(lengths, parts, strict=True)
        ]
        for leaf, part in zip(leaves, parts, strict=True):
            target = leaf[np.unravel_index(i, batch)]
            target[: len(part)], target[len(part) :] = part, 0
        del parts, part
    if format.name == "2:4":
        return build.semi(leaves[0], leaves[1], k).mT
    return build.csr(tuple(leaves), k).mT if format.name == "csc" else build.block(tuple(leaves), (k, n))


def _leaves(dense: np.ndarray, format: Format) -> list[np.ndarray]:
    matrix: Any
    if format.name == "2:4":
        matrix, _ = detect.as_semi(dense.T.shape, dense.dtype, lambda columns: turned(dense[:, columns]))
        return [matrix.values, matrix.meta]
    if format.name == "block":
        matrix = detect.as_blocks(dense, _grid(dense, format.sides), format.sides)
    else:
        mask = detect.nonzero_bits(dense.T)
        matrix = detect.as_csr(dense.T, mask, np.bitwise_count(mask).sum(1, dtype=np.int64))
    return [matrix.values, matrix.indices, matrix.indptr]
