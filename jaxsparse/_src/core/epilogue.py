"""Scales, bias and activation, as plain XLA."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._src.core.dtypes import sum_dtype
from jaxsparse._src.core.sharding import broadcast

# In the order of Activation in ffi/common/types.h.
ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


def spread(bias: jax.Array, y: jax.Array, axis: int) -> jax.Array:
    """Broadcasts one number per feature to `y`, whose features lie along `axis`."""
    return broadcast(bias, y.shape, (y.ndim + axis,), y, range(y.ndim))


def bias_tangent(bias_dot: jax.Array, y: jax.Array, axis: int) -> jax.Array:
    """What a bias's tangent adds to that of `y`. It is spread in the dtype of sums, since its transpose is one."""
    return spread(bias_dot.astype(sum_dtype(y.dtype)), y, axis).astype(y.dtype)


def finish(y: jax.Array, bias: jax.Array | None, activation: str | None, dtype: Any) -> jax.Array:
    """`activation(y + bias)` in the dtype of sums, rounded to `dtype`."""
    if bias is not None or activation is not None:
        y = y.astype(sum_dtype(y.dtype))
    if bias is not None:
        y = y + broadcast(bias.astype(y.dtype), y.shape, range(y.ndim - bias.ndim, y.ndim), y, range(y.ndim))
    return ACTIVATIONS[activation](y).astype(dtype)


class Extras(NamedTuple):
    """What a kernel applies to its sums before the activation: `sums * x_scale * scale + bias`."""

    scale: Any = None  # float32 [*batch, features], with the batch dimensions of the values
    x_scale: Any = None  # float32, shaped like x but with one feature; never without `scale`
    bias: Any = None  # [features]

    def present(self) -> list[Any]:
        return [extra for extra in self if extra is not None]

    def finish(self, sums: jax.Array, axis: int, activation: str | None, dtype: Any) -> jax.Array:
        """`axis` holds the features."""
        if jnp.issubdtype(dtype, jnp.floating) and jnp.issubdtype(sums.dtype, jnp.integer):
            sums = sums.astype(jnp.float32)
        if self.x_scale is not None:
            sums = sums * self.x_scale
        if self.scale is not None:
            dimensions = (*range(self.scale.ndim - 1), sums.ndim + axis)
            sums = sums * jax.lax.broadcast_in_dim(self.scale, sums.shape, dimensions)
        return finish(sums, None if self.bias is None else spread(self.bias, sums, axis), activation, dtype)
