"""Gathers and scatters for lists with padding, whose places lie past the end of an array.

No index that reaches XLA is out of range, because `checkify` reports every such index, whatever the `mode`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.residence import namespace


def unfolded(index: jax.Array) -> jax.Array:
    """Hides a constant from XLA, which would otherwise evaluate the work on it while compiling, and slowly."""
    return jax.lax.optimization_barrier(index)


def clipped(index: jax.Array, size: int) -> jax.Array:
    """Returns the nearest index into an axis of this size."""
    return jnp.clip(index, 0, max(0, size - 1))


def scatter(target: jax.Array, at: Any, updates: Any, operation: str = "set", **hints: bool) -> jax.Array:
    """Computes `target.at[at].set(updates)`, or `add`, `max` or `min`, and drops the updates that fall outside."""
    if not target.size:
        return target
    if operation == "add" and target.dtype == bool:
        operation = "max"  # which JAX has for booleans, and is their sum
    at = at if isinstance(at, tuple) else (at,)
    sizes = target.shape[: len(at)]
    inside = functools.reduce(
        jnp.logical_and, (clipped(i, size) == i for i, size in zip(at, sizes, strict=True))
    )
    places = jnp.where(inside, at[0], len(target)), *map(clipped, at[1:], sizes[1:])
    with_spare_row = jnp.pad(target, [(0, 1), *[(0, 0)] * (target.ndim - 1)])
    return getattr(with_spare_row.at[places], operation)(updates, mode="drop", **hints)[:-1]


def zero_unless(kept: jax.Array, array: jax.Array) -> jax.Array:
    xp = namespace(kept, array)
    return xp.where(kept, array, xp.zeros((), array.dtype))


def take_or_fill(array: jax.Array, at: jax.Array, fill: Any) -> jax.Array:
    """Computes `array[at]`, with `fill` wherever an index is out of range."""
    near = clipped(at, len(array))
    inside = jnp.expand_dims(near == at, range(at.ndim, at.ndim + array.ndim - 1))
    return jnp.where(inside, array[near], jnp.asarray(fill, array.dtype))
