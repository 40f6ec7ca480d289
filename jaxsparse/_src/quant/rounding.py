"""Rounding to 8 bits: the rule for scales and codes, and a primitive that applies it to each row of an operand."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import call
from jaxsparse._src.core.primitive import Aval, Operation, result_like, to_front
from jaxsparse._src.core.sharding import Axes, Rule, leading


def _limit(dtype: jnp.dtype) -> float:
    return 127.0 if dtype == jnp.int8 else 448.0


def magnitudes(x: jax.Array) -> jax.Array:
    """Returns absolute values, with infinity for NaN, which XLA's maximum of a long array passes over on a CPU."""
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x))


def scale_for(largest: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Returns the scale that takes the largest magnitude to the limit: never zero, and NaN if that is not finite."""
    scale = jnp.maximum(largest / _limit(dtype), jnp.finfo(jnp.float32).tiny)
    return jnp.where(largest == 0, 1, jnp.where(jnp.isfinite(largest), scale, jnp.nan))


def round_to(scaled: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Rounds scaled values to codes. NaN becomes zero, since the scale keeps it."""
    scaled = jnp.where(jnp.isnan(scaled), 0, scaled).clip(-_limit(dtype), _limit(dtype))
    return (jnp.round(scaled) if dtype == jnp.int8 else scaled).astype(dtype)


def quantize_rows(
    x: jax.Array, axis: int, dtype: jnp.dtype, backend: str | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the codes of `x`, and float32 scales with a size of 1 along `axis`. Neither has a derivative."""
    rows = jnp.moveaxis(jax.lax.stop_gradient(x), axis, -1)
    codes, scales = _quantize_rows(rows, dtype=jnp.dtype(dtype), reference=backend == "xla")
    return jnp.moveaxis(codes, -1, axis), jnp.moveaxis(scales, -1, axis)


def _abstract(x: Aval, dtype: jnp.dtype, reference: bool) -> list[Aval]:
    return [result_like(x, x.shape, dtype), result_like(x, (*x.shape[:-1], 1), jnp.float32)]


def _lower(
    platform: str | None, x: jax.Array, dtype: jnp.dtype, reference: bool, summed: Axes = ()
) -> Sequence[jax.Array]:
    suits = not summed and x.dtype in dtypes.FLOATS[:3] and x.size > 0 and x.shape[-1] % 8 == 0
    if platform == "cuda" and suits and not reference and native.available(platform):
        return call("rows_quantize", [(x.shape, dtype), ((*x.shape[:-1], 1), jnp.float32)], x)
    x = x.astype(jnp.float32)
    largest = magnitudes(x).max(-1, keepdims=True, initial=0)
    scales = scale_for(jax.lax.pmax(largest, summed) if summed else largest, dtype)
    return round_to(x / scales, dtype), scales


def _names(x: Aval, **params: Any) -> Rule:
    names = (*leading(x, 1), "k")
    return Rule([names], [names, (*names[:-1], None)])


_quantize_rows: Operation = Operation(
    "rows_quantize",
    abstract=_abstract,
    names=_names,
    lower=_lower,
    batch=lambda operands, dims, **params: (_quantize_rows(*to_front(operands, dims), **params), (0, 0)),
    multiple_results=True,
)
