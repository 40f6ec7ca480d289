"""Products with quantised values: on kernels that read the codes, or else on dequantised values."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.diagnostics import describe, warn_slow
from jaxsparse._src.core.dot import INT8_TERMS, choose_dtypes, dot, feature_axis, name_product, result_shape
from jaxsparse._src.core.format import format_of, wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import replicate, sharded_like
from jaxsparse._src.quant.packed import Packed
from jaxsparse._src.quant.rounding import quantize_rows
from jaxsparse._src.quant.scheme import GROUP_MULTIPLE, Groups, Scheme

Options = tuple[tuple[str, Any], ...]  # the keywords of `dot`


def quantized_dot(
    stored: SparseMatrix,
    scale: jax.Array,
    x: jax.Array,
    bias: jax.Array | None,
    scheme: Scheme,
    dtype: jnp.dtype,
    options: Options,
) -> jax.Array:
    """Multiplies x by the matrix of `dtype` that the stored codes and their scales stand for."""
    settings, codes, pattern = dict(options), unpacked(stored).values, stored.pattern
    sparse_first = settings["sparse_first"]
    operands = name_product(name_quantized(stored, scale, dtype, scheme), x, sparse_first)
    result_shape(codes, pattern, x, sparse_first, operands)
    floats = as_floats(x, dtype, scheme, operands)
    like = jax.ShapeDtypeStruct((), floats.dtype)
    wide, settings["result_dtype"] = choose_dtypes(like, like, settings.get("result_dtype"), operands)
    rounded = None
    if scheme.activations and x.dtype != scheme.code_dtype:
        rounded = quantize_rows(x, feature_axis(x, sparse_first), scheme.code_dtype, settings.get("backend"))
    summed = -1 if sparse_first else -2
    if isinstance(stored, Packed) or (scheme.groups and scheme.groups.axis in scheme.scale_axes):
        values = dequantized_values(codes, pattern, scale, jnp.finfo(wide).dtype, scheme.groups).astype(wide)
        return dot(values, with_codes(stored, scale, scheme, summed), x.astype(wide), bias, **settings)
    if summed not in scheme.scale_axes and wide in dtypes.FLOATS[:3]:
        return _scaled_dot(
            codes,
            pattern,
            scale,
            x if x.dtype == scheme.code_dtype else floats,
            rounded,
            bias,
            settings,
        )
    if summed in scheme.scale_axes and jax.default_backend() == "gpu":
        warn_slow(
            "jaxsparse: this product dequantises its matrix first, because it sums over the axis that has the "
            f"scales. Quantise with axis={summed}."
        )
    inputs = x.astype(wide) if rounded is None else straight_through(x.astype(wide), *rounded)
    values = dequantized_values(codes, pattern, scale, jnp.finfo(wide).dtype, None).astype(wide)
    return dot(values, pattern, inputs, bias, **settings)


def as_floats(x: jax.Array, dtype: jnp.dtype, scheme: Scheme, operands: str) -> jax.Array:
    """Casts integers and 8-bit floats to the matrix's `dtype`."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating) and scheme.activations:
        raise TypeError(f"cannot compute {operands}: complex rows cannot be quantised")
    return x.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize > 1 else dtype)


def straight_through(x: jax.Array, codes: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns what the codes of x stand for, with the derivative of x."""
    return (codes.astype(jnp.float32) * scale).astype(x.dtype) + (x - jax.lax.stop_gradient(x))


def has_kernel(matrix: SparseMatrix, scheme: Scheme) -> bool:
    """Whether any product reads the codes as they are."""
    return format_of(matrix.pattern).coded is not None or not (
        scheme.groups or scheme.code_dtype == dtypes.INT4
    )


def with_codes(stored: SparseMatrix, scale: jax.Array, scheme: Scheme, summed: int) -> Pattern:
    """Returns a pattern with which kernels apply the scales in their main loop, or else warns."""
    pattern, coded = stored.pattern, format_of(stored.pattern).coded
    rows = -1 if pattern.transposed else -2  # the axis along which the stored matrix has its inputs
    along_rows = scheme.groups.axis == rows if scheme.groups else rows not in scheme.scale_axes
    if coded is None or not along_rows or summed != rows or 0 in stored.shape:
        remedy = (
            "only 2:4 matrices have kernels for 4 bits and for groups"
            if coded is None
            else f"it does not sum over the axis that is both 2:4 and quantised. Prune and quantise along axis {summed}"
        )
        if 0 not in stored.shape:
            warn_slow(f"jaxsparse: a product dequantises {stored} first, because {remedy}.")
        return pattern.for_other_values()
    (k, n), codes = pattern.stored_shape, jax.lax.stop_gradient(stored.values)
    scale = jax.lax.stop_gradient(scale.mT if pattern.transposed else scale).astype(jnp.float32)
    scale = (
        jnp.broadcast_to(scale, (*codes.shape[:-2], scale.shape[-2], n)) if scale.shape[-1] != n else scale
    )
    whole = k + -k % GROUP_MULTIPLE
    size = min(scheme.group_size or whole, whole)
    # On a mesh, a group that the devices would cut becomes several, so that the matrix can be sharded by input.
    mesh = jax.typeof(codes).sharding.mesh
    devices = math.prod(mesh.shape[axis] for axis in mesh.axis_names if axis not in mesh.manual_axes)
    shards = math.gcd(k // GROUP_MULTIPLE, devices) if k == whole else 1
    if shards > 1 and (finer := math.gcd(size, k // shards)) < size:
        scale, size = replicate(scale, -2)[..., np.arange(0, k, finer) // size, :], finer
    return coded(pattern, codes, scale, size)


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


def unpacked(stored: SparseMatrix) -> SparseMatrix:
    return stored.unpacked() if isinstance(stored, Packed) else stored


def spread_scales(pattern: Pattern, scale: jax.Array, groups: Groups) -> jax.Array:
    """Returns the scale of each stored value."""
    if pattern.transposed:
        scale, groups = scale.mT, groups.flipped()
    return pattern.spread(scale, groups.size, groups.axis)


@jax.jit(static_argnums=(3, 4))
def dequantized_values(
    codes: jax.Array, pattern: Pattern, scale: jax.Array, dtype: jnp.dtype, groups: Groups | None
) -> jax.Array:
    wide, pattern = dtypes.acc_dtype(dtype), pattern.for_other_values()
    if groups is None:
        return (wrap(codes.astype(wide), pattern) * scale.astype(wide)).values.astype(dtype)

    def scaled(codes: jax.Array, pattern: Pattern, scale: jax.Array) -> jax.Array:
        scales = pattern.cleared(spread_scales(pattern, scale.astype(wide), groups))
        return (pattern.cleared(codes.astype(wide)) * scales).astype(dtype)

    return sharded_like(codes, scaled, codes, pattern, scale)


def name_quantized(stored: Any, scale: Any, dtype: jnp.dtype, scheme: Any) -> str:
    """`scheme` may be anything that has its `group_size` and `activations`."""
    settings = (
        f", group_size={scheme.group_size}" * bool(scheme.group_size) + ", activations" * scheme.activations
    )
    return f"Quantized({stored}, scale={describe(scale)}, {dtype}{settings})"
