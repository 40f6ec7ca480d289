"""Assembles a CSR matrix from a list of entries in any order."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._src.core.compressed import resized, spread_over, take
from jaxsparse._src.core.indexing import scatter
from jaxsparse._src.formats.csr.pattern import CsrPattern, repeats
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

    @jax.jit(static_argnums=1)
    def resized(self, nse: int) -> "Arrangement":
        """Returns the same arrangement with a capacity of `nse`."""
        pattern = dataclasses.replace(
            self.pattern,
            indices=resized(self.pattern.indices, nse),
            indptr=jnp.minimum(self.pattern.indptr, nse),
        )
        assert self.starts is not None
        places = jnp.minimum(jnp.arange(nse + 1), self.starts.shape[-1] - 1)
        return Arrangement(pattern, self.order, self.starts[..., places])

    @jax.jit
    def store(self, values: jax.Array) -> jax.Array:
        """Arranges given values for storage. One that is alone at its position keeps its bits."""
        if not values.size:
            return jnp.zeros((*values.shape[:-1], self.pattern.nse), values.dtype)
        values = take(values, self.order)
        if self.starts is not None:
            starts, alone = self.starts[..., :-1], spread_over(jnp.diff(self.starts) == 1, values.ndim)
            values = jnp.where(
                alone, take(values, starts), take(totals(values, self.starts, backend=None), starts)
            )
        return self.pattern.cleared(values)


@functools.partial(jax.jit, static_argnums=(3, 4))
def arrange(
    rows: jax.Array, columns: jax.Array, live: jax.Array, shape: tuple[int, int], add_repeats: bool
) -> Arrangement:
    """Sorts int32 `[..., entries]` by row. Those that are not `live` become padding, and the rest are clipped."""
    if rows.ndim > 1:
        return jax.vmap(lambda *lists: arrange(*lists, shape, add_repeats))(rows, columns, live)
    count, (height, width) = len(rows), shape
    live = live & (0 not in shape)
    rows = jnp.where(live, rows.clip(0, max(0, height - 1)), height)
    columns = jnp.where(live, columns.clip(0, max(0, width - 1)), 0)
    order, indptr = sort_entries(rows, columns, height)
    rows, columns, starts = take(rows, order), take(columns, order), None
    if add_repeats:
        new = ~repeats(rows, columns) & (rows < height)
        before = jnp.cumulative_sum(new, dtype=jnp.int32, include_initial=True)
        slots = jnp.where(new, before[:-1], count + 1)
        starts = scatter(jnp.full(count + 1, indptr[-1]), slots, jnp.arange(count, dtype=jnp.int32))
        columns, indptr = scatter(jnp.zeros_like(columns), slots, columns), before[indptr]
    return Arrangement(CsrPattern(indices=columns, indptr=indptr, columns=width), order, starts)
