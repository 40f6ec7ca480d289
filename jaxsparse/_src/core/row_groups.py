"""Which rows of a ragged product belong to which matrix."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsparse._src.core import sharding


def starts_of(sizes: jax.Array, rows: int) -> jax.Array:
    """Returns each group's first row, or -1 for all of them if a size is negative or the rows are too few."""
    sizes = sharding.replicate(sizes)
    ends = jnp.cumsum(sizes, dtype=jnp.int32)  # which is negative where it first overflows
    return jnp.where(((sizes < 0) | (ends < 0) | (ends > rows)).any(), -1, ends - sizes)


def group_of_each(sizes: jax.Array, rows: int) -> jax.Array:
    """Returns each row's group. A row past them all gets the count of groups."""
    ends = jnp.cumsum(sharding.replicate(sizes), dtype=jnp.int32)
    return jnp.searchsorted(ends, jnp.arange(rows, dtype=jnp.int32), side="right").astype(jnp.int32)


def in_order_of_groups(
    multiply: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, groups: jax.Array, count: int
) -> jax.Array:
    """Runs `multiply(x, sizes)` on the rows of `x[..., features]`, each of which names its group, in any order.

    A row that names `count` belongs to none.
    """
    x, groups = sharding.replicate(x, *range(x.ndim - 1)), sharding.replicate(groups)
    groups = jnp.broadcast_to(groups, x.shape[:-1]).ravel()
    order = jnp.argsort(groups)
    sizes = jnp.zeros(count, jnp.int32).at[groups].add(1, mode="drop")
    y = multiply(_permuted(x.reshape(len(order), x.shape[-1]), order), sizes)
    return _permuted(y, jnp.argsort(order)).reshape(*x.shape[:-1], y.shape[-1])


def _permuted(rows: jax.Array, order: jax.Array) -> jax.Array:
    return rows.at[order].get(
        unique_indices=True, mode="promise_in_bounds", out_sharding=sharding.if_explicit(rows)
    )
