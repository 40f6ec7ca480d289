"""The dtypes that our kernels take and give, and how entries compare."""

from typing import Any

import jax
import jax.numpy as jnp

HALVES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
FLOATS = (*HALVES, jnp.dtype(jnp.float32), jnp.dtype(jnp.float64))
EIGHT_BIT = (jnp.dtype(jnp.int8), jnp.dtype(jnp.float8_e4m3fn))
INT4 = jnp.dtype(jnp.int4)
NATIVE = FLOATS + EIGHT_BIT


def acc_dtype(dtype: Any) -> jnp.dtype:
    """Returns the dtype in which sums of `dtype` are accumulated."""
    dtype = jnp.dtype(dtype)
    if dtype.itemsize >= 4 or dtype == jnp.bool_:
        return dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.dtype(jnp.float32)
    return jnp.dtype(jnp.int32 if jnp.issubdtype(dtype, jnp.signedinteger) else jnp.uint32)


def weight_only(x: jnp.dtype, values: jnp.dtype) -> bool:
    """Whether kernels read these values as they are, and widen them on chip to meet x."""
    return values in EIGHT_BIT and x in FLOATS[:3]


def decoded_to(platform: str | None) -> tuple[jnp.dtype, ...]:
    """Returns the dtypes of x for which kernels decode a matrix's codes on chip."""
    return HALVES if platform == "cuda" else FLOATS[:3]


def written(x: jnp.dtype, wanted: jnp.dtype) -> jnp.dtype:
    """Returns the dtype in which a kernel writes a product of `x` that is wanted in another. Sums need no rounding."""
    return wanted if (wanted in FLOATS[:3] if x in EIGHT_BIT else wanted == x) else acc_dtype(x)


def identity_of(operation: str, dtype: Any) -> jax.Array:
    """Returns the number that "max" or "min" never prefers to another."""
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.array(-jnp.inf if operation == "max" else jnp.inf, dtype)
    ends = (False, True) if dtype == jnp.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return jnp.array(ends[operation == "min"], dtype)


def magnitudes(dense: jax.Array) -> jax.Array:
    """Returns keys that order entries by size, with NaN largest, and that are 0 only for zeros.

    Floats are compared by their bits, because XLA's comparisons may take a subnormal for zero.
    """
    dtype = dense.dtype
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1:
        return jax.lax.bitcast_convert_type(dense, f"uint{8 * dtype.itemsize}") << 1
    if jnp.issubdtype(dtype, jnp.inexact):
        sizes = jnp.abs(dense)
        return magnitudes(sizes if sizes.dtype.itemsize > 1 else sizes.astype(jnp.float32))
    return jnp.abs(dense).astype(f"uint{8 * dtype.itemsize}")


@jax.jit
def nonzeros(dense: jax.Array) -> jax.Array:
    return magnitudes(jax.lax.stop_gradient(dense)) != 0
