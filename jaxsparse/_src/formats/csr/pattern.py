"""The CSR pattern. A CSC matrix is the transposed view of one.

    . a . b      values   a b c d ?      `with_transpose` adds the same entries by column:
    . . . .      indices  1 3 0 1 0      indices_t  2 0 2 0 0    their rows
    c d . .      indptr   0 2 2 4        indptr_t   0 1 3 3 4
                                         order_t    2 0 3 1 4    where in values they lie

Entries past `indptr[-1]` are padding. A row's indices never fall, and entries at a repeated one add up.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import compressed
from jaxsparse._src.core.compressed import check_lines, is_live, lines_of, take
from jaxsparse._src.core.diagnostics import eagerly, in_matrix, spoil
from jaxsparse._src.core.indexing import clipped, scatter, zero_unless
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.residence import host_or_jit, is_readable, namespace, on_host, returned
from jaxsparse._src.formats.csr.rowwise import totals
from jaxsparse._src.formats.csr.sorting import sort_entries


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CsrPattern(Pattern):
    """Which entries each row stores; this module's docstring draws it."""

    indices: jax.Array
    indptr: jax.Array
    columns: int  # as stored

    format = "csr"
    index_names = ("indices", "indptr")
    values_ndim = 1
    has_transpose = False

    @staticmethod
    def from_mask(stored: jax.Array, nse: int, transposed: bool) -> "CsrPattern":
        """Builds the pattern of the first `nse` positions that are True in `stored`, the matrix as users see it."""
        compressed.check_count(nse)
        return _from_mask(stored.mT, nse).flipped() if transposed else _from_mask(stored, nse)

    @property
    def nse(self) -> int:
        return self.indices.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.indices.shape[:-1]

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.indptr.shape[-1] - 1, self.columns

    @property
    def values_shape(self) -> tuple[int, ...]:
        return (self.nse,)

    @property
    def names(self) -> tuple[str, ...]:
        """What users call a stored row, and a stored column."""
        return ("row", "column")[:: -1 if self.transposed else 1]

    def problem(self) -> str | None:
        if problem := compressed.leaf_problem(self):
            return problem
        return "indptr cannot be empty" if self.stored_shape[0] < 0 else None

    def broken(self) -> jax.Array:
        return compressed.is_broken(self.indptr, self.indices, self.columns)

    def marked(self, bad: jax.Array) -> Self:
        return compressed.marked(self, bad)

    def unmarked(self) -> Self:
        return compressed.unmarked(self)

    def validate_indices(self) -> None:
        context = f"the {'CSC' if self.transposed else 'CSR'} pattern is corrupt"
        check_lines(
            np.asarray(self.indptr), np.asarray(self.indices), self.columns, self.names, context, rise=0
        )

    def live(self, ndim: int) -> jax.Array:
        return is_live(self.indptr, self.nse, ndim)

    def places(self) -> tuple[jax.Array, jax.Array]:
        """Returns each entry's row and column. Padding lies past the end of both."""
        rows = lines_of(self.indptr, self.nse)
        return rows, namespace(self).where(rows < self.stored_shape[0], self.indices, self.columns)

    def by_column(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Lists the entries by column, as `indices_t`, `indptr_t` and `order_t`."""
        return _by_column(self)

    def with_transpose(self) -> "CsrPattern":
        concrete = all(map(is_readable, jax.tree.leaves(self)))
        lists = (self.map_index(np.asarray) if concrete else self).by_column()
        indices, indptr, order = returned(lists, self.indices)
        return CachedTransposePattern(**vars(self.bare()), indices_t=indices, indptr_t=indptr, order_t=order)

    @jax.jit
    def expand(self, values: jax.Array) -> jax.Array:
        def expand(pattern: CsrPattern, values: jax.Array) -> jax.Array:
            rows, columns = pattern.places()
            again = repeats(rows, columns)
            first, rest = (jnp.where(at, rows, self.stored_shape[0]) for at in (~again, again))
            # Setting an entry keeps its bits, so only repeats are added.
            dense = scatter(
                jnp.zeros(self.stored_shape, values.dtype), (first, columns), values, unique_indices=True
            )
            return scatter(dense, (rest, columns), values, "add")

        if 0 in (self.nse, *self.stored_shape):
            return spoil(jnp.zeros((*values.shape[:-1], *self.stored_shape), values.dtype), self.broken())
        return spoil(self.over_batch(expand, values.ndim - 1, values), self.broken())

    @jax.jit
    def gather(self, dense: jax.Array) -> jax.Array:
        def gather(pattern: CsrPattern, dense: jax.Array) -> jax.Array:
            places = tuple(map(clipped, pattern.places(), dense.shape))  # clipping broadcasts a size of 1
            return spoil(pattern.cleared(dense[places]), pattern.broken())

        if 0 in (self.nse, *self.stored_shape):
            return jnp.zeros((*dense.shape[:-2], self.nse), dense.dtype)
        return self.over_batch(gather, dense.ndim - 2, dense)

    @jax.jit
    def entries(self, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        live = self.live(values.ndim)

        def positions(at: jax.Array) -> jax.Array:
            at = jnp.where(live, compressed.spread_over(at, values.ndim), 0)
            return jnp.broadcast_to(
                jnp.where(live, at, at[..., :1]), values.shape
            )  # padding repeats the first

        rows, columns = map(positions, self.places())
        return rows, columns, spoil(self.cleared(values), self.broken())

    def largest(self, sizes: jax.Array, axis: int) -> jax.Array:
        kept = axis + 3 & 1  # the axis of the matrix that remains

        def largest(pattern: CsrPattern, sizes: jax.Array) -> jax.Array:
            lines = jnp.zeros(self.stored_shape[kept], sizes.dtype)
            return jnp.expand_dims(scatter(lines, pattern.places()[kept], sizes, "max"), axis)

        return self.over_batch(largest, sizes.ndim - 1, sizes)

    def along_rows(self, fn: Callable[[jax.Array, jax.Array], jax.Array], values: jax.Array) -> jax.Array:
        if not self.transposed:
            return fn(values, self.indptr)
        _, indptr, order = self.by_column()
        return take(fn(take(values, order), indptr), compressed.inverse(order))

    def arguments(self) -> dict[str, Any]:
        return {"nse": self.nse}

    def padded(self, values: jax.Array, values_shape: tuple[int, ...]) -> tuple[jax.Array, "CsrPattern"]:
        if values_shape == self.values_shape:
            return values, self
        with eagerly(self):
            pattern = dataclasses.replace(
                self.bare(), indices=compressed.resized(self.indices, values_shape[0])
            )
        return compressed.resized(
            values, values_shape[0]
        ), pattern.with_transpose() if self.has_transpose else pattern

    def for_layers(self, values: jax.Array) -> tuple[jax.Array, "CsrPattern"]:
        return (values, self.bare()) if self.transposed else self.switched(values)

    def switched(self, values: jax.Array) -> tuple[jax.Array, "CsrPattern"]:
        """Returns the values and pattern of the same matrix as CSC if it is CSR, and the reverse."""
        with eagerly(self):
            indices, indptr, order = self.by_column()
        pattern = CsrPattern(
            indices=indices, indptr=indptr, columns=self.stored_shape[0], transposed=not self.transposed
        )
        return take(values, order), pattern

    def totalled(self, values: jax.Array) -> jax.Array:
        """Gives each entry the total of all at its position."""
        return _totalled(self, values) if self._may_repeat() else values

    def merged(self, values: jax.Array) -> tuple[jax.Array, "CsrPattern"]:
        if not self._may_repeat():
            return values, self
        with eagerly(self):
            pattern, firsts = _merged(self)
        return pattern.cleared(take(_totalled(self, values), firsts)), pattern

    def _may_repeat(self) -> bool:
        lists = self.indices, self.indptr
        return not all(map(is_readable, lists)) or bool(_has_repeats(self.bare().map_index(np.asarray)))

    def without_repeats(self, values: jax.Array) -> jax.Array:
        def once(pattern: CsrPattern, values: jax.Array) -> jax.Array:
            return zero_unless(~repeats(*pattern.places()), values)

        return self.over_batch(once, values.ndim - 1, values)

    def locate(self, leaf: str, index: tuple[int, ...], other: Self) -> str:
        batch = index[:-1]
        mine, theirs = (
            collections.Counter(compressed.listed(np.asarray(p.indptr)[batch], np.asarray(p.indices)[batch]))
            for p in (self, other)
        )
        if changed := (mine - theirs) + (theirs - mine):
            return f"entry {min(changed)[:: -1 if self.transposed else 1]}{in_matrix(batch)}"
        return f"{leaf}[{index[-1]}]{in_matrix(batch)}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CachedTransposePattern(CsrPattern):
    """A CSR pattern that also lists its entries by column."""

    indices_t: jax.Array
    indptr_t: jax.Array
    order_t: jax.Array

    index_names = ("indices", "indptr", "indices_t", "indptr_t", "order_t")  # type: ignore[assignment]
    has_transpose = True

    def bare(self) -> CsrPattern:  # type: ignore[override]
        return CsrPattern(indices=self.indices, indptr=self.indptr, **dict(self._flatten()[1]))

    def problem(self) -> str | None:
        if problem := super().problem():
            return problem
        return None if self.indptr_t.shape[-1] == self.columns + 1 else "indptr_t has the wrong length"

    def validate_indices(self) -> None:
        super().validate_indices()
        compressed.check_transpose(self, "the pattern is corrupt")

    def by_column(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.indices_t, self.indptr_t, self.order_t


def repeats(rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Whether each entry of a list has the position of the one before."""
    xp = namespace(rows, columns)
    same = (rows == xp.roll(rows, 1, -1)) & (columns == xp.roll(columns, 1, -1))
    return same & (xp.arange(same.shape[-1]) > 0)


def runs(new: Any, end: Any) -> tuple[Any, Any]:
    """Divides one list at its `new` entries, up to `end`. Returns how many runs begin before each, and their indptr."""
    xp, count = namespace(new, end), len(new)
    before = xp.concatenate([xp.zeros(1, np.int32), new.cumsum(dtype=np.int32)])
    starts = xp.full(count + 1, end, np.int32)
    if on_host(starts):
        starts[: before[-1]] = np.flatnonzero(new)
        return before, starts
    return before, scatter(starts, jnp.where(new, before[:-1], count + 1), jnp.arange(count, dtype=jnp.int32))


def _has_repeats(pattern: CsrPattern) -> Any:
    return (repeats(*pattern.places()) & pattern.live(pattern.indices.ndim)).any()


def _runs_of(pattern: CsrPattern) -> tuple[jax.Array, jax.Array]:
    if pattern.batch_shape:
        return jax.vmap(_runs_of)(pattern)
    return runs(~repeats(*pattern.places()) & pattern.live(1), pattern.indptr[-1].clip(0, pattern.nse))


@jax.jit
def _totalled(pattern: CsrPattern, values: jax.Array) -> jax.Array:
    return totals(values, _runs_of(pattern)[1], backend=None)


@jax.jit
def _merged(pattern: CsrPattern) -> tuple[CsrPattern, jax.Array]:
    """Returns the pattern in which nothing repeats, and the first old entry of each new one."""
    before, starts = _runs_of(pattern)

    def renewed() -> CsrPattern:
        indptr = compressed.marked_indptr(take(before, pattern.indptr), pattern.broken())
        indices = zero_unless(
            is_live(indptr, pattern.nse, indptr.ndim), take(pattern.indices, starts[..., :-1])
        )
        made = dataclasses.replace(pattern.bare(), indices=indices, indptr=indptr)
        return made.with_transpose() if pattern.has_transpose else made

    return jax.lax.cond(_has_repeats(pattern), renewed, lambda: pattern), starts[..., :-1]


@host_or_jit()
def _by_column(pattern: CsrPattern) -> tuple[jax.Array, jax.Array, jax.Array]:
    live = pattern.live(pattern.indices.ndim)
    keys = namespace(pattern).where(live, pattern.indices, pattern.columns)
    order, indptr = sort_entries(keys, None, pattern.columns)
    indptr = compressed.marked_indptr(indptr, pattern.broken())
    return zero_unless(live, take(lines_of(pattern.indptr, pattern.nse), order)), indptr, order


@functools.partial(jax.jit, static_argnums=1)
def _from_mask(stored: jax.Array, nse: int) -> CsrPattern:
    if stored.ndim > 2:
        return jax.vmap(lambda stored: _from_mask(stored, nse))(stored)
    indptr, indices = jnp.zeros(len(stored) + 1, jnp.int32), jnp.zeros(nse, jnp.int32)
    if stored.size and nse:
        within = stored.cumsum(1, dtype=jnp.int32)
        indptr = indptr.at[1:].set(within[:, -1].cumsum(dtype=jnp.int32))
        slots = jnp.where(stored, indptr[:-1, None] + within - 1, nse)
        indices = scatter(indices, slots, jax.lax.broadcasted_iota(jnp.int32, stored.shape, 1))
    return CsrPattern(indices=indices, indptr=indptr.clip(0, nse), columns=stored.shape[1])
