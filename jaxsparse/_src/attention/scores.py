"""The score function and the dropout, as ffi/attention/scores.cuh has them. All arguments broadcast."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LOWEST = -1e30  # of a finite bias, which must not overflow


def modified(
    products: jax.Array, scale: Any, cap: float, slopes: Any, distances: Any, bias: Any
) -> jax.Array:
    """Scales, caps and biases `q @ k.T`. It leaves a bias of -infinity to the mask."""
    scores = products * scale
    if cap:
        scores = cap * jnp.tanh(scores / cap)
    if slopes is not None:
        scores -= slopes.astype(scores.dtype) * jnp.abs(distances).astype(scores.dtype)
    if bias is not None:
        scores += _bounded(bias.astype(scores.dtype))
    return scores


@jax.custom_jvp
def _bounded(bias: jax.Array) -> jax.Array:
    return jnp.where(bias < _LOWEST, _LOWEST, bias)


_bounded.defjvps(lambda tangent, *_: tangent)


def dropped_out(weights: jax.Array, seeds: Any, positions: Any, keys: Any, dropped: int) -> jax.Array:
    """Drops so many of 2^32 weights, by a hash of the head's seed, the query's place in its sequence and the key."""
    if seeds is None:
        return weights
    draws = _mixed(
        _mixed(seeds + _mixed(positions.astype(jnp.uint32))) + keys.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    )
    return jnp.where(draws < np.uint32(dropped), 0, weights / (1 - dropped / 2**32))


def _mixed(x: jax.Array) -> jax.Array:
    """The finaliser of MurmurHash3."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def cleaned(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Zeroes the tokens that are not finite in any of `[..., tokens, features]`, since zero times NaN is NaN.

    The first result is NaN for those tokens and zero for the others. Added to scores, it reaches what may see them.
    """
    sound = jnp.stack([jnp.isfinite(array).all(-1, keepdims=True) for array in arrays]).all(0)
    return jnp.where(sound, 0, jnp.nan).astype(arrays[0].dtype), *(
        jnp.where(sound, array, 0) for array in arrays
    )
