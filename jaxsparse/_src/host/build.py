"""Matrices with NumPy leaves, from arrays that came from outside. Faults raise `ValueError`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsparse._src.block.matrix import BlockSparse
from jaxsparse._src.block.pattern import BlockPattern, check_size, grid_of
from jaxsparse._src.core.compressed import by_column_on_host, check_count, check_lines
from jaxsparse._src.core.diagnostics import describe, first_true
from jaxsparse._src.core.dtypes import sum_dtype
from jaxsparse._src.csr.matrix import CSR
from jaxsparse._src.csr.pattern import CsrPattern
from jaxsparse._src.host.arrays import turned
from jaxsparse._src.semi import layout
from jaxsparse._src.semi.matrix import SemiSparse
from jaxsparse._src.semi.pattern import SemiPattern

Lists = tuple[Any, Any, Any]  # NumPy's values, indices and indptr

_SMALL_BYTES, _MOST_GROWTH = 64 << 20, 256


def check_growth(shape: Sequence[int], needed: int, stored: int) -> None:
    """Refuses to make `needed` bytes out of far fewer, as a damaged or hostile shape would have us do."""
    if any(not 0 <= size < 2**31 for size in shape):
        raise ValueError(f"its shape is {tuple(shape)}, but dimensions must stay below 2^31")
    if needed > max(_SMALL_BYTES, _MOST_GROWTH * stored):
        raise ValueError(
            f"its shape {tuple(shape)} is far larger than its data: it would take {needed:,} bytes, "
            f"and {stored:,} are stored"
        )


def semi(values: Any, meta: Any, k: int) -> SemiSparse:
    """The matrix `[m, k]` that is 2:4 along its rows."""
    return SemiSparse(values, SemiPattern(meta=meta, pad=-k % layout.WORD, transposed=True))


def semi_from_rows(kept: np.ndarray, codes: np.ndarray) -> SemiSparse:
    """From `kept[m, k / 2]` and each row's codes, two to a byte, which are not checked."""
    k = 2 * kept.shape[1]
    words = np.full((len(kept), 2 * layout.words(k)), 0x44, np.uint8)
    words[:, : codes.shape[1]] = codes
    return semi(turned(kept, 8 * layout.words(k)), turned(words.view(np.uint16)), k)


def csr(lists: Lists, columns: int) -> CSR:
    """Of tidy lists."""
    values, indices, indptr = lists
    check_count(indices.shape[-1])
    return CSR(values, CsrPattern(indices=indices, indptr=indptr, columns=columns))


def block(lists: Lists, shape: Sequence[int]) -> BlockSparse:
    """Of tidy lists."""
    values, indices, indptr = lists
    sides = values.shape[-2], values.shape[-1]
    check_size(indices.shape[-1], sides)
    by_column: dict[str, Any] = by_column_on_host(indptr, indices, grid_of(tuple(shape), sides)[1])
    pad = -shape[-2] % sides[0], -shape[-1] % sides[1]
    return BlockSparse(
        values, BlockPattern(indices=indices, indptr=indptr, **by_column, block_shape=sides, pad=pad)
    )


def tidy(lists: Lists, shape: Sequence[int], names: tuple[str, ...]) -> Lists:
    """With int32 indices that rise along each line of `[..., lines, bound]`. An entry may be an array itself."""
    (values, indices, indptr), (*batch, lines, bound) = lists, shape
    if (
        any(index.dtype.kind != "i" for index in (indices, indptr))
        or indptr.shape != (*batch, lines + 1)
        or indices.shape != values.shape[: indptr.ndim]
        or indices.shape[:-1] != tuple(batch)
    ):
        raise ValueError(
            f"its values {describe(values)}, indices {describe(indices)} and indptr {describe(indptr)} do not "
            f"make {lines} {names[0]}s"
        )
    count = indices.shape[-1]
    check_lines(indptr, indices, bound, names, "its pattern is corrupt")
    if (indptr[..., -1] != count).any():
        raise ValueError(f"its pattern is corrupt: indptr ends at {indptr[..., -1].min()} of {count} entries")
    starts = np.zeros((*batch, count + 1), bool)
    np.put_along_axis(starts, indptr, True, axis=-1)
    if (starts[..., 1:-1] | (indices[..., 1:] > indices[..., :-1])).all():
        return values, indices.astype(np.int32, copy=False), indptr.astype(np.int32, copy=False)
    owners = np.repeat(np.arange(math.prod(shape[:-1])), np.diff(indptr).ravel())
    return _arranged(values.reshape(-1, *values.shape[indices.ndim :]), owners, indices.ravel(), shape)


def from_coordinates(values: np.ndarray, places: Sequence[np.ndarray], shape: Sequence[int]) -> Lists:
    """Tidy lists, from each entry's place along each axis."""
    for axis, (at, size) in enumerate(zip(places, shape, strict=True)):
        if (outside := (at < 0) | (at >= size)).any():
            (entry,) = first_true(outside)
            raise ValueError(
                f"entry {entry} has index {at[entry]} on axis {axis}, out of range for shape {tuple(shape)}"
            )
    return _arranged(values, np.ravel_multi_index(places[:-1], shape[:-1]), places[-1], shape)


def _arranged(values: np.ndarray, lines: np.ndarray, indices: np.ndarray, shape: Sequence[int]) -> Lists:
    """Sorts, adds up repeats, and pads each matrix to the fullest. Lines are numbered through the batch."""
    *batch, height, _ = shape
    matrices, stored = math.prod(batch), values.nbytes + 2 * indices.nbytes
    check_growth(shape, 4 * matrices * (height + 1), stored)
    if not ((lines[1:] > lines[:-1]) | (lines[1:] == lines[:-1]) & (indices[1:] > indices[:-1])).all():
        order = np.lexsort((indices, lines))
        values, lines, indices = values[order], lines[order], indices[order]
        firsts = np.flatnonzero(np.diff(lines, prepend=-1) | np.diff(indices, prepend=-1))
        if len(firsts) < len(lines):
            values = np.add.reduceat(values.astype(sum_dtype(values.dtype)), firsts).astype(values.dtype)
            lines, indices = lines[firsts], indices[firsts]
    indptr = np.zeros((matrices, height + 1), np.int32)
    indptr[:, 1:] = np.bincount(lines, minlength=matrices * height).reshape(matrices, height).cumsum(1)
    room = int(indptr.max(initial=0))
    check_growth(shape, matrices * room * stored // max(1, len(lines)), stored)
    live = np.arange(room) < indptr[:, -1:]

    def padded(entries: np.ndarray) -> np.ndarray:
        result = np.zeros((*live.shape, *entries.shape[1:]), entries.dtype)
        result[live] = entries
        return result.reshape(*batch, *result.shape[1:])

    return padded(values), padded(indices.astype(np.int32)), indptr.reshape(*batch, height + 1)
