"""Bias and activation, as plain XLA."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# In the order of Activation in ffi/common/types.h.
ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


def sum_dtype(dtype: Any) -> jnp.dtype:
    """The dtype that sums of `dtype` are kept in."""
    dtype = jnp.dtype(dtype)
    if dtype.itemsize >= 4 or dtype == jnp.bool_:
        return dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.dtype(jnp.float32)
    return jnp.dtype(jnp.int32 if jnp.issubdtype(dtype, jnp.signedinteger) else jnp.uint32)


def spread(bias: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Broadcasts one number per feature along `axis`."""
    return jax.lax.broadcast_in_dim(bias, shape, (len(shape) + axis,))


def finish(y: jax.Array, bias: jax.Array | None, activation: str | None, dtype: Any) -> jax.Array:
    """`activation(y + bias)` in the dtype of sums, rounded to `dtype`."""
    if bias is not None or activation is not None:
        y = y.astype(sum_dtype(y.dtype))
    if bias is not None:
        y = y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)
    return ACTIVATIONS[activation](y).astype(dtype)
