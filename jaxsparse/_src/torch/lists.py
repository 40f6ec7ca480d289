"""Checks and sorts the index lists of sparse tensors that came from outside. Faults raise `ValueError`."""

import math
from collections.abc import Sequence

import numpy as np

from jaxsparse._src.core.compressed import Lists, check_lines
from jaxsparse._src.core.diagnostics import describe, first_true
from jaxsparse._src.core.dtypes import acc_dtype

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


def tidy(lists: Lists, shape: Sequence[int], names: tuple[str, ...]) -> Lists:
    """Checks lists, and makes their int32 indices rise along each line of `[..., lines, bound]`.

    Entries may be arrays.
    """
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
    """Builds sorted lists from each entry's place along each axis."""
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
            values = np.add.reduceat(values.astype(acc_dtype(values.dtype)), firsts).astype(values.dtype)
            lines, indices = lines[firsts], indices[firsts]
    indptr = np.zeros((matrices, height + 1), np.int32)
    indptr[:, 1:] = np.bincount(lines, minlength=matrices * height).reshape(matrices, height).cumsum(1)
    capacity = int(indptr.max(initial=0))
    check_growth(shape, matrices * capacity * stored // max(1, len(lines)), stored)
    live = np.arange(capacity) < indptr[:, -1:]

    def padded(entries: np.ndarray) -> np.ndarray:
        result = np.zeros((*live.shape, *entries.shape[1:]), entries.dtype)
        result[live] = entries
        return result.reshape(*batch, *result.shape[1:])

    return padded(values), padded(indices.astype(np.int32)), indptr.reshape(*batch, height + 1)
