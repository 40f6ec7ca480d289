"""Rounding to codes: the rules for scales and codes, and a primitive that applies them to each row of an operand."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import call
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.primitive import Aval, Operation, result_like, to_front
from jaxsparse._src.core.sharding import Axes, Rule, leading

_TOP = float(jnp.finfo(jnp.float32).max)


def limits(dtype: jnp.dtype) -> tuple[float, float]:
    """Returns the lowest and the highest code that rounding gives."""
    return (-8.0, 7.0) if dtype == dtypes.INT4 else (-127.0, 127.0) if dtype == jnp.int8 else (-448.0, 448.0)


def magnitudes(x: jax.Array) -> jax.Array:
    """Returns absolute values, with infinity for NaN, which XLA's maximum of a long array passes over on a CPU."""
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x))


def scale_for(largest: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Returns the scale that takes the largest magnitude to the limit: never zero, and NaN if that is not finite."""
    scale = jnp.maximum(largest / limits(dtype)[1], jnp.finfo(jnp.float32).tiny)
    return jnp.where(largest == 0, 1, jnp.where(jnp.isfinite(largest), scale, jnp.nan))


def scales_of(
    values: jax.Array, pattern: Pattern, dtype: jnp.dtype, axis: int, group_size: int | None
) -> jax.Array:
    """Returns the scales of a matrix with these values, for slices along `axis` or groups of them."""
    stored_axis = -3 - axis if pattern.transposed else axis

    def largest(sizes: jax.Array) -> jax.Array:
        sizes = pattern.cleared(sizes)
        found = (
            pattern.largest(sizes, stored_axis)
            if group_size is None
            else largest_in_groups(pattern.expand(sizes), group_size, stored_axis)
        )
        return found.mT if pattern.transposed else found

    return scales_from(values, largest, dtype, group_size)


def scales_from(
    values: jax.Array, largest: Callable[[jax.Array], jax.Array], dtype: jnp.dtype, group_size: int | None
) -> jax.Array:
    """Returns scales, given a function that finds the largest of some magnitudes among those that share one.

    Scales that a GPU applies in 16 bits get the 8 digits that bfloat16 has. int4 takes its lowest entry to -8, unless
    its highest would then be clipped. Values that were rounded in this way give the same scales again.
    """
    top, values = float(jnp.finfo(values.dtype).max), values.astype(jnp.float32)
    sizes = magnitudes(values)

    def shortened(scale: jax.Array, code: float) -> jax.Array:
        """Stays low enough for that code's weight to be finite."""
        return jax.lax.reduce_precision(jnp.minimum(scale, min(top, _TOP) / code * (1 - 2**-8)), 8, 7)

    if dtype != dtypes.INT4:
        scale = scale_for(largest(sizes), dtype)
        return scale if group_size is None else shortened(scale, limits(dtype)[1])
    below, above = largest(jnp.where(values < 0, sizes, 0)), largest(jnp.where(values < 0, 0, sizes))
    from_below = shortened(jnp.maximum(below / 8, jnp.finfo(jnp.float32).tiny), 8)
    fits = (below > 0) & ~(above > 7.5 * from_below)
    scale = jnp.where(fits, from_below, shortened(scale_for(above, dtype), 7))
    return jnp.where(jnp.isfinite(below) & jnp.isfinite(above), scale, jnp.nan)


def largest_in_groups(sizes: jax.Array, group_size: int, axis: int) -> jax.Array:
    sizes = jnp.moveaxis(sizes, axis, -2)
    *batch, k, n = sizes.shape
    size = min(group_size, max(1, k))
    padded = jnp.pad(sizes, [*[(0, 0)] * len(batch), (0, -k % size), (0, 0)])
    return jnp.moveaxis(padded.reshape(*batch, -(-k // size), size, n).max(-2), -2, axis)


def round_to(scaled: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Rounds scaled values to codes, which for int4 are held in int8. NaN becomes zero, since the scale keeps it."""
    scaled = jnp.where(jnp.isnan(scaled), 0, scaled).clip(*limits(dtype))
    return jnp.round(scaled).astype(jnp.int8) if jnp.issubdtype(dtype, jnp.integer) else scaled.astype(dtype)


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
