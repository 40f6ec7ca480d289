"""The mask of one matrix under gradual pruning and regrowth. A unit is an entry, or a block."""

import jax
import jax.numpy as jnp

from jaxsparse._src.core.grid import block_scores, in_blocks
from jaxsparse._src.core.ranking import count_kept, highest
from jaxsparse._src.core.structures import count_in_groups, group_of, highest_in_groups
from jaxsparse._src.pruning.prune import Layout
from jaxsparse._src.pruning.scores import over_entries, sides_of, units

_HIGHEST = 2**31 - 1  # of the keys that rank units. The bit above marks those that N:M keeps.


def first_mask(pattern: Layout, w: jax.Array) -> jax.Array:
    """A matrix of nothing but zeros was initialised so, and not pruned."""
    return over_entries(_any_in_unit(w != 0, pattern), sides_of(pattern), w.shape) | ~w.any()


def _any_in_unit(mask: jax.Array, pattern: Layout) -> jax.Array:
    return in_blocks(mask, sides_of(pattern)).any((1, 3))


def next_mask(
    pattern: Layout,
    amount: float | None,
    left: jax.Array,
    moved: jax.Array | None,
    w: jax.Array,
    mask: jax.Array,
    promise: jax.Array,
) -> jax.Array:
    """Drops the smallest units, down to the share `left` of those still to go. Then it moves the share `moved`."""
    group, kept = group_of(pattern), _any_in_unit(mask, pattern)
    last = (
        count_in_groups(w.shape, *group) if group else count_kept(units(w.shape, pattern), amount, "amount")
    )

    def keys(scores: jax.Array) -> jax.Array:
        """Ranks by size, from 1 up to below the highest key."""
        sizes = block_scores(scores, pattern, True) if isinstance(pattern, tuple) else jnp.abs(scores)
        bits = jax.lax.bitcast_convert_type(sizes.astype(jnp.float32), jnp.uint32)
        return bits.clip(max=_HIGHEST - 2) + 1

    def best(keys: jax.Array, count: jax.Array) -> jax.Array:
        if group is None:
            return highest(keys, count)
        allowed = highest_in_groups(keys, *group) & (keys > 0)
        return highest(keys | allowed.astype(jnp.uint32) << 31, count) & (allowed | (left > 0))

    def part(share: jax.Array, count: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.round(share * count.astype(jnp.float32)).astype(jnp.uint32), count)

    now = kept.sum(dtype=jnp.uint32)
    floor = jnp.minimum(now, jnp.uint32(last))
    count = floor + part(left, now - floor)
    kept &= best(jnp.where(kept, keys(w), 0), count if moved is None else count - part(moved, count))
    if moved is not None:
        kept = best(jnp.where(kept, _HIGHEST, keys(promise)), count)
    return over_entries(kept, sides_of(pattern), w.shape)
