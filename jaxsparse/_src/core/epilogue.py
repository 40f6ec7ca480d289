"""Scales, bias and activation, as plain XLA."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._src.core.dtypes import acc_dtype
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
    """Returns what a bias's tangent adds to that of `y`.

    It is broadcast in the wide dtype, as its transpose is a sum.
    """
    return spread(bias_dot.astype(acc_dtype(y.dtype)), y, axis).astype(y.dtype)


def finish(y: jax.Array, bias: jax.Array | None, activation: str | None, dtype: Any) -> jax.Array:
    """Computes `activation(y + bias)` in the accumulators' dtype, and rounds it to `dtype`."""
    if bias is not None or activation is not None:
        y = y.astype(acc_dtype(y.dtype))
    if bias is not None:
        y = y + broadcast(bias.astype(y.dtype), y.shape, range(y.ndim - bias.ndim, y.ndim), y, range(y.ndim))
    return ACTIVATIONS[activation](y).astype(dtype)


class EpilogueArgs(NamedTuple):
    """What a kernel applies to its sums before the activation: `sums * x_scale * scale + bias`."""

    scale: Any = None  # float32 [*batch, features], with the batch dimensions of the values
    x_scale: Any = None  # float32, shaped like x but with one feature; never without `scale`
    bias: Any = None  # [features]
    unrounded: Any = None  # the floats that x and `x_scale` were rounded from, which only derivatives read

    def present(self) -> list[Any]:
        return [extra for extra in self if extra is not None]

    def with_features_last(self, axis: int) -> "EpilogueArgs":
        """Follows x, whose features move from this axis to the end."""
        return self if self.x_scale is None else self._replace(x_scale=jnp.moveaxis(self.x_scale, axis, -1))

    @staticmethod
    def as_floats(acc: jax.Array, dtype: Any) -> jax.Array:
        """Converts integer sums to float32 if the result is to be a float."""
        widen = jnp.issubdtype(dtype, jnp.floating) and jnp.issubdtype(acc.dtype, jnp.integer)
        return acc.astype(jnp.float32) if widen else acc

    def finish(self, acc: jax.Array, axis: int, activation: str | None, dtype: Any) -> jax.Array:
        """Applies the scales, the bias and the activation to accumulators whose features lie along `axis`."""
        acc = self.as_floats(acc, dtype)
        if self.x_scale is not None:
            acc = acc * self.x_scale
        if self.scale is not None:
            dimensions = (*range(self.scale.ndim - 1), acc.ndim + axis)
            acc = acc * jax.lax.broadcast_in_dim(self.scale, acc.shape, dimensions)
        return finish(acc, None if self.bias is None else spread(self.bias, acc, axis), activation, dtype)
