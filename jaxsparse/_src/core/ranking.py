"""Choosing the highest scores of each matrix."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def highest(scores: jax.Array, count: ArrayLike) -> jax.Array:
    """Marks the `count[...]` highest of `scores[..., rows, columns]`. NaN is highest, and the earlier wins a tie."""
    size = math.prod(scores.shape[-2:])
    if size >= 2**32:
        raise ValueError(f"a matrix must have fewer than 2^32 entries to be ranked, not {scores.shape[-2:]}")
    return _highest(scores, jnp.asarray(count, jnp.uint32))


@jax.jit
def _highest(scores: jax.Array, count: jax.Array) -> jax.Array:
    keys = sort_keys(scores).reshape(*scores.shape[:-2], math.prod(scores.shape[-2:]))
    count = jnp.broadcast_to(count, keys.shape[:-1])[..., None]
    bits = 8 * keys.dtype.itemsize

    # The key of the last that is kept is found a bit at a time, which is much faster than a sort.
    def try_bit(i: jax.Array, last: jax.Array) -> jax.Array:
        trial = last | jnp.ones((), keys.dtype) << (bits - 1 - i).astype(keys.dtype)
        return jnp.where(_count(keys >= trial) >= count, trial, last)

    last = jax.lax.fori_loop(0, bits, try_bit, jnp.zeros((*keys.shape[:-1], 1), keys.dtype))
    above, tied = keys > last, keys == last
    return (above | tied & (_count(above) + tied.cumsum(-1, dtype=jnp.uint32) <= count)).reshape(scores.shape)


def _count(flags: jax.Array) -> jax.Array:
    return flags.sum(-1, keepdims=True, dtype=jnp.uint32)


def sort_keys(scores: jax.Array) -> jax.Array:
    """Converts scores to unsigned integers that have the same order."""
    floating = jnp.issubdtype(scores.dtype, jnp.floating)
    if scores.dtype.itemsize == 1:
        scores = scores.astype(jnp.float32 if floating else jnp.int16)
    unsigned = jnp.dtype(f"uint{8 * scores.dtype.itemsize}")
    bits, sign = jax.lax.bitcast_convert_type(scores, unsigned), unsigned.type(1 << 8 * unsigned.itemsize - 1)
    if floating:
        keys = jnp.where(bits >= sign, -(bits ^ sign), bits) ^ sign
        return jnp.where(jnp.isnan(scores), ~unsigned.type(0), keys)
    return bits ^ sign if jnp.issubdtype(scores.dtype, jnp.signedinteger) else bits


def count_kept(count: int, amount: Any, name: str) -> int:
    if getattr(amount, "shape", None) == () and not isinstance(amount, jax.core.Tracer):
        amount = amount.item()
    if not isinstance(amount, numbers.Real) or not 0 <= float(amount) <= 1:
        raise ValueError(
            f"{name} is the fraction dropped, a static number from 0 to 1, so cannot be {amount!r}"
        )
    return round((1 - float(amount)) * count)
