"""Rounding to 8 bits: the rule for scales and codes, and a primitive that applies it to each row of an operand."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import call
from jaxsparse._src.core.primitive import Aval, Dims, bind, define, mapped_size, result_like, to_front


def _limit(dtype: jnp.dtype) -> float:
    return 127.0 if dtype == jnp.int8 else 448.0


def magnitudes(x: jax.Array) -> jax.Array:
    """With infinity for NaN, which XLA's maximum of a long array passes over on a CPU."""
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x))


def scale_for(largest: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The scale that takes the largest magnitude to the limit: never zero, and NaN if that is not finite."""
    scale = jnp.maximum(largest / _limit(dtype), jnp.finfo(jnp.float32).tiny)
    return jnp.where(largest == 0, 1, jnp.where(jnp.isfinite(largest), scale, jnp.nan))


def round_to(scaled: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """NaN becomes zero, since the scale keeps it."""
    scaled = jnp.where(jnp.isnan(scaled), 0, scaled).clip(-_limit(dtype), _limit(dtype))
    return (jnp.round(scaled) if dtype == jnp.int8 else scaled).astype(dtype)


def quantize_rows(
    x: jax.Array, axis: int, dtype: jnp.dtype, backend: str | None
) -> tuple[jax.Array, jax.Array]:
    """The codes of `x`, and float32 scales with a size of 1 along `axis`. Neither has a derivative."""
    rows = jnp.moveaxis(jax.lax.stop_gradient(x), axis, -1)
    codes, scales = bind(quantize_rows_p, rows, dtype=jnp.dtype(dtype), reference=backend == "xla")
    return jnp.moveaxis(codes, -1, axis), jnp.moveaxis(scales, -1, axis)


def _abstract(x: Aval, dtype: jnp.dtype, reference: bool) -> list[Aval]:
    return [result_like(x, x.shape, dtype), result_like(x, (*x.shape[:-1], 1), jnp.float32)]


def _lower(platform: str | None, x: jax.Array, dtype: jnp.dtype, reference: bool) -> Sequence[jax.Array]:
    suits = x.dtype in dtypes.FLOATS[:3] and x.size > 0 and x.shape[-1] % 8 == 0
    if platform == "cuda" and suits and not reference and native.available(platform):
        return call("rows_quantize", [(x.shape, dtype), ((*x.shape[:-1], 1), jnp.float32)], x)
    x = x.astype(jnp.float32)
    scales = scale_for(magnitudes(x).max(-1, keepdims=True, initial=0), dtype)
    return round_to(x / scales, dtype), scales


def _batch(operands: Sequence[jax.Array], dims: Dims, **params: Any) -> tuple[Any, tuple[int, int]]:
    x = to_front(operands[0], dims[0], mapped_size(operands, dims))
    return bind(quantize_rows_p, x, **params), (0, 0)


quantize_rows_p = define("jaxsparse_rows_quantize", _abstract, _lower, _batch, multiple_results=True)
