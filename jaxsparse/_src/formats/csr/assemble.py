"""Assembles a CSR matrix from a list of entries in any order. On NumPy's arrays, all of it runs in NumPy."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse._src.core.compressed import resized, spread_over, take
from jaxsparse._src.core.format import Matrix, wrap
from jaxsparse._src.core.indexing import zero_unless
from jaxsparse._src.core.residence import host_or_jit, mapped, namespace
from jaxsparse._src.formats.csr.pattern import CsrPattern, repeats, runs
from jaxsparse._src.formats.csr.rowwise import totals
from jaxsparse._src.formats.csr.sorting import sort_entries


class Arrangement(NamedTuple):
    """A pattern, and how the entries that it was made from go into it."""

    pattern: CsrPattern
    order: jax.Array  # the entries, sorted
    starts: jax.Array | None  # an indptr that groups those by position, if repeats are to be added up

    @property
    def firsts(self) -> jax.Array:
        """The first given entry that went into each stored entry."""
        return self.order if self.starts is None else take(self.order, self.starts[..., :-1])

    @host_or_jit(1)
    def resized(self, nse: int) -> "Arrangement":
        """Returns the same arrangement with a capacity of `nse`."""
        assert self.starts is not None
        places = namespace(self).arange(nse + 1)
        return Arrangement(with_room(self.pattern, nse), self.order, take(self.starts, places))

    @host_or_jit()
    def store(self, values: jax.Array) -> jax.Array:
        """Arranges given values for storage. One that is alone at its position keeps its bits."""
        xp = namespace(self, values)
        if not values.size:
            return xp.zeros((*values.shape[:-1], self.pattern.nse), values.dtype)
        values = take(values, self.order)
        if self.starts is None:
            return self.pattern.cleared(values)
        starts, alone = self.starts[..., :-1], spread_over(xp.diff(self.starts) <= 1, values.ndim)
        firsts = take(values, starts)
        if xp is not np:
            firsts = xp.where(alone, firsts, take(totals(values, self.starts, backend=None), starts))
        elif not alone.all():
            firsts = np.where(alone, firsts, _totals_on_host(values, self.starts))
        return self.pattern.cleared(firsts)


@host_or_jit(3, 4)
def arrange(
    rows: jax.Array, columns: jax.Array, live: jax.Array, shape: tuple[int, ...], add_repeats: bool
) -> Arrangement:
    """Sorts int32 `[..., entries]` by row. Those that are not `live` become padding, and the rest are clipped."""
    if rows.ndim > 1:
        return mapped(lambda i, j, kept: arrange(i, j, kept, shape, add_repeats), rows, columns, live)
    xp, (height, width) = namespace(rows, columns, live), shape
    live = live & (0 not in shape)
    rows = xp.where(live, rows.clip(0, max(0, height - 1)), height)
    columns = xp.where(live, columns.clip(0, max(0, width - 1)), 0)
    order, indptr = sort_entries(rows, columns, height)
    rows, columns, starts = take(rows, order), take(columns, order), None
    if add_repeats:
        before, starts = runs(~repeats(rows, columns) & (rows < height), indptr[-1])
        columns = zero_unless(starts[:-1] < indptr[-1], take(columns, starts[:-1]))
        indptr = take(before, indptr)
    return Arrangement(CsrPattern(indices=columns, indptr=indptr, columns=width), order, starts)


class Entries(NamedTuple):
    """The entries of a matrix as users see it, in any order. The values may have more batch dimensions."""

    rows: Any
    columns: Any
    live: Any
    values: Any

    @classmethod
    def of(cls, matrix: Matrix) -> "Entries":
        rows, columns = matrix.pattern.places()[:: -1 if matrix.pattern.transposed else 1]
        return cls(rows, columns, matrix.pattern.live(rows.ndim), matrix.values)

    @classmethod
    def joined(cls, parts: list["Entries"]) -> "Entries":
        return cls(*(namespace(lists).concatenate(lists, -1) for lists in zip(*parts, strict=True)))

    def only(self, kept: Any) -> "Entries":
        return self._replace(live=self.live & kept)

    def assembled(self, shape: tuple[int, int], by_column: bool, add_repeats: bool = False) -> Matrix:
        """Builds the matrix, with as much capacity as the lists are long."""
        step = -1 if by_column else 1
        lines, indices = self[:2][::step]
        arrangement = arrange(lines, indices, self.live, shape[::step], add_repeats)
        pattern = arrangement.pattern.flipped() if by_column else arrangement.pattern
        return wrap(arrangement.store(self.values), pattern)


def with_room(pattern: CsrPattern, nse: int) -> CsrPattern:
    """Returns the pattern of the first `nse` entries, with that capacity."""
    indptr = namespace(pattern).minimum(pattern.indptr, nse)
    return dataclasses.replace(pattern, indices=resized(pattern.indices, nse), indptr=indptr)


def packed_on_host(dense: np.ndarray, stored: np.ndarray, nse: int) -> tuple[Any, CsrPattern]:
    """Returns the values and pattern of the `stored` entries, by row. They must fit."""
    *batch, height, width = dense.shape
    values, indices = np.zeros((*batch, nse), dense.dtype), np.zeros((*batch, nse), np.int32)
    indptr = np.zeros((*batch, height + 1), np.int32)
    indptr[..., 1:] = np.count_nonzero(stored, axis=-1).cumsum(-1)
    for at in np.ndindex(*batch):
        rows, columns = np.divmod(np.flatnonzero(stored[at]), max(1, width))
        values[at][: len(rows)], indices[at][: len(rows)] = dense[at][rows, columns], columns
    return values, CsrPattern(indices=indices, indptr=indptr, columns=width)  # type: ignore[arg-type]


def _totals_on_host(values: Any, starts: Any) -> np.ndarray:
    """Adds up each of the runs into which `starts` divides a list. An empty one may give anything."""
    wide = np.float64 if jax.numpy.issubdtype(values.dtype, np.floating) else values.dtype
    padded = np.asarray(resized(values, values.shape[-1] + 1), wide)
    offsets = np.arange(0, padded.size, padded.shape[-1]).reshape(*values.shape[:-1], 1)
    bounds = offsets + spread_over(starts, values.ndim)
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(padded.ravel(), bounds.ravel(), dtype=wide)
        return sums.reshape(bounds.shape)[..., :-1].astype(values.dtype)
