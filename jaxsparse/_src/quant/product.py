"""Products with quantised values: on 8-bit kernels where the scales allow, and else on dequantised values."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.diagnostics import describe, warn_slow
from jaxsparse._src.core.dot import INT8_TERMS, choose_dtypes, dot, feature_axis, name_product, result_shape
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.quant.rounding import quantize_rows
from jaxsparse._src.quant.scheme import Scheme

Options = tuple[tuple[str, Any], ...]  # the keywords of `dot`


@functools.partial(jax.jit, inline=True, static_argnums=(5, 6, 7))
def quantized_dot(
    codes: jax.Array,
    pattern: Pattern,
    scale: jax.Array,
    x: jax.Array,
    bias: jax.Array | None,
    scheme: Scheme,
    dtype: jnp.dtype,
    options: Options,
) -> jax.Array:
    """Multiplies x by the matrix of `dtype` that the codes and their scales stand for."""
    settings = dict(options)
    sparse_first = settings["sparse_first"]
    operands = name_product(
        name_quantized(wrap(codes, pattern), scale, dtype, scheme.activations), x, sparse_first
    )
    result_shape(codes, pattern, x, sparse_first, operands)
    # Integers and 8-bit floats take the matrix's dtype.
    x_dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize > 1 else dtype
    like = jax.ShapeDtypeStruct((), x_dtype)
    wide, settings["result_dtype"] = choose_dtypes(like, like, settings.get("result_dtype"), operands)
    if jnp.issubdtype(x.dtype, jnp.complexfloating) and scheme.activations:
        raise TypeError(f"cannot compute {operands}: complex rows cannot be quantised")
    rounded = None
    if scheme.activations and x.dtype != scheme.code_dtype:
        rounded = quantize_rows(x, feature_axis(x, sparse_first), scheme.code_dtype, settings.get("backend"))
    summed = -1 if sparse_first else -2
    if summed not in scheme.scale_axes and wide in dtypes.FLOATS[:3]:
        return _scaled_dot(
            codes,
            pattern,
            scale,
            x if x.dtype == scheme.code_dtype else x.astype(x_dtype),
            rounded,
            bias,
            settings,
        )
    if summed in scheme.scale_axes and jax.default_backend() == "gpu":
        warn_slow(
            "jaxsparse: this product dequantises its matrix first, because it sums over the axis that has the "
            f"scales. Quantise with axis={summed}."
        )
    inputs = x.astype(wide)
    if rounded is not None:
        straight_through = inputs - jax.lax.stop_gradient(inputs)
        inputs = (rounded[0].astype(jnp.float32) * rounded[1]).astype(wide) + straight_through
    values = dequantized_values(codes, pattern, scale, jnp.finfo(wide).dtype).astype(wide)
    return dot(values, pattern, inputs, bias, **settings)


def _scaled_dot(
    codes: jax.Array,
    pattern: Pattern,
    scale: jax.Array,
    x: jax.Array,
    rounded: tuple[jax.Array, jax.Array] | None,
    bias: jax.Array | None,
    settings: dict[str, Any],
) -> jax.Array:
    """Leaves the scales to the kernel's epilogue. `rounded` holds the codes and scales of x, if it is quantised."""
    x, x_scale, unrounded = (x, None, None) if rounded is None else (*rounded, x)
    if x.dtype == jnp.int8 and x.shape[feature_axis(x, settings["sparse_first"])] >= INT8_TERMS:
        x = x.astype(jnp.bfloat16)
    return dot(codes, pattern, x, bias, scale.astype(jnp.float32), x_scale, unrounded, **settings)


@jax.jit(static_argnums=3)
def dequantized_values(codes: jax.Array, pattern: Pattern, scale: jax.Array, dtype: jnp.dtype) -> jax.Array:
    wide = dtypes.acc_dtype(dtype)
    return (wrap(codes.astype(wide), pattern) * scale.astype(wide)).values.astype(dtype)


def name_quantized(matrix: Any, scale: Any, dtype: jnp.dtype, activations: bool) -> str:
    return f"Quantized({matrix}, scale={describe(scale)}, {dtype}{', activations' * activations})"
