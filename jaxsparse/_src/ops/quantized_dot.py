"""Products with a `Quantized`: 8-bit kernels forwards, and the dequantised matrix for derivatives."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxsparse._src.core import dtypes, epilogue
from jaxsparse._src.core.diagnostics import warn_slow
from jaxsparse._src.core.dot import INT8_TERMS, choose_dtypes, dot, feature_axis, name_product, result_shape
from jaxsparse._src.ops.rounding import quantize_rows

if TYPE_CHECKING:
    from jaxsparse._src.ops.quantized import Quantized

Options = tuple[tuple[str, Any], ...]  # the keywords of `dot`


@functools.partial(jax.jit, inline=True, static_argnums=3)
def quantized_dot(q: "Quantized", x: jax.Array, bias: jax.Array | None, options: Options) -> jax.Array:
    settings = dict(options)
    sparse_first = settings["sparse_first"]
    result_shape(q, x, sparse_first)
    dtype = _float_dtype(q, x)
    like = jax.ShapeDtypeStruct((), dtype)
    wide, settings["result_dtype"] = choose_dtypes(
        like, like, settings.get("result_dtype"), name_product(q, x, sparse_first)
    )
    if jnp.issubdtype(x.dtype, jnp.complexfloating) and q.activations:
        raise TypeError(
            f"cannot compute {name_product(q, x, sparse_first)}: complex rows cannot be quantised"
        )
    summed = -1 if sparse_first else -2
    if wide in dtypes.FLOATS[:3] and q.scale.shape[summed] == 1:
        return _scaled_dot(tuple(settings.items()), q, x, bias)
    if q.scale.shape[summed] != 1 and jax.default_backend() == "gpu":
        warn_slow(
            "jaxsparse: this product dequantises its matrix first, because it sums over the axis that has the "
            f"scales. Quantise with axis={summed}."
        )
    return _dequantized_dot(q, x, bias, wide, settings)


def _float_dtype(q: "Quantized", x: jax.Array) -> jnp.dtype:
    """Integers and 8-bit floats take the matrix's."""
    return x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize > 1 else q.dtype


def _rounds_rows(q: "Quantized", x: jax.Array) -> bool:
    return q.activations and x.dtype != q.values.dtype


def _dequantized_dot(
    q: "Quantized", x: jax.Array, bias: jax.Array | None, dtype: jnp.dtype, settings: dict[str, Any]
) -> jax.Array:
    inputs = x.astype(dtype)
    if _rounds_rows(q, x):
        axis = feature_axis(x, settings["sparse_first"])
        rounded, scale = quantize_rows(x, axis, q.values.dtype, settings.get("backend"))
        straight_through = inputs - jax.lax.stop_gradient(inputs)
        inputs = (rounded.astype(jnp.float32) * scale).astype(dtype) + straight_through
    matrix = q.astype(jnp.finfo(dtype).dtype).dequantize().astype(dtype)
    return dot(matrix, inputs, bias, **settings)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scaled_dot(options: Options, q: "Quantized", x: jax.Array, bias: jax.Array | None) -> jax.Array:
    settings, dtype, x_scale = dict(options), _float_dtype(q, x), None
    axis = feature_axis(x, settings["sparse_first"])
    if _rounds_rows(q, x):
        x, x_scale = quantize_rows(x, axis, q.values.dtype, settings.get("backend"))
    elif x.dtype != q.values.dtype:
        x = x.astype(dtype)
    if x.dtype == jnp.int8 and x.shape[axis] >= INT8_TERMS:
        x = x.astype(jnp.bfloat16)
    return dot(q.matrix, x, bias, q.scale, x_scale, **settings)


@functools.partial(_scaled_dot.defjvp, symbolic_zeros=True)
def _scaled_dot_jvp(options: Options, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    settings = dict(options)
    activation = settings.pop("activation", None)
    y = _scaled_dot(tuple(settings.items()), *primals)
    (leaves, tree), dots = jax.tree.flatten(primals), jax.tree.leaves(tangents)
    moving = [
        i
        for i, dot in enumerate(dots)
        if not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
    ]

    def dequantized(*moved: jax.Array) -> jax.Array:
        changes = dict(zip(moving, moved, strict=True))
        q, x, bias = jax.tree.unflatten(tree, [changes.get(i, leaf) for i, leaf in enumerate(leaves)])
        return _dequantized_dot(q, x, bias, _float_dtype(q, x), settings)

    y_dot = jax.jvp(dequantized, [leaves[i] for i in moving], [dots[i] for i in moving])[1]
    return jax.jvp(lambda y: epilogue.finish(y, None, activation, y.dtype), (y,), (y_dot,))
