"""The three products that serve every format, and the fused form of the first two.

With `w` the stored matrix, they are the partial derivatives of one trilinear form, `sum((a @ w) * b)`:

    matmul(a, values) = a @ w     transposed, matmul(b, values) = b @ w.T     sampled(a, b) = (a.T @ b) at the pattern

So each one's transposes are the other two. The pattern's leaves follow the operands.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxsparse._src.core import dtypes, epilogue, sharding
from jaxsparse._src.core.diagnostics import describe, spoil
from jaxsparse._src.core.epilogue import EpilogueArgs
from jaxsparse._src.core.kernels import Product
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.primitive import Aval, Dims, Operation, result_like, to_front
from jaxsparse._src.core.product_rules import (
    bilinear_jvp,
    cotangents,
    for_other_values,
    for_shards,
    kernels_of,
    one_dtype,
    pattern_of,
    total,
)

Index = Sequence[jax.Array]
Names = tuple[str, ...]  # of the epilogue arguments that a fused product has


def matmul(
    x: jax.Array,
    values: jax.Array,
    index: Index,
    product: Product,
    transposed: bool,
    epilogue_args: EpilogueArgs = EpilogueArgs(),  # noqa: B008
) -> jax.Array:
    """Computes `x @ w` or `x @ w.T`, and applies the epilogue: scales, bias and activation."""
    if not dtypes.weight_only(x.dtype, values.dtype):
        x, values = one_dtype(x, values)
    if not epilogue_args.present() and product.activation is None:
        return _matmul(x, values, *index, product=product, transposed=transposed)
    names = tuple(name for name, extra in epilogue_args._asdict().items() if extra is not None)
    return _fused(
        x, values, *index, *epilogue_args.present(), product=product, transposed=transposed, names=names
    )


def sampled(a: jax.Array, b: jax.Array, index: Index, product: Product, batch_ndim: int) -> jax.Array:
    """Returns the values of `a.T @ b` at the pattern, summed over all dimensions after the first `batch_ndim`."""
    index, product = for_other_values(index, product)
    return _sampled(*one_dtype(a, b), *index, product=product, batch_ndim=batch_ndim)


def _unpack(rest: Sequence[Any], product: Product, names: Names) -> tuple[Sequence[Any], EpilogueArgs]:
    """Separates the pattern's leaves from the epilogue arguments that follow them."""
    count = product.layout.num_leaves
    return rest[:count], EpilogueArgs(**dict(zip(names, rest[count:], strict=True)))


def _batch_ndim(values: Aval, product: Product) -> int:
    return values.ndim - pattern_of([None] * product.layout.num_leaves, product).values_ndim


# Shapes.


def _matmul_shape(x: Aval, pattern: Pattern, product: Product, transposed: bool) -> list[int]:
    (source, target), shape = product.sides(transposed), list(x.shape)
    del shape[source]
    shape.insert(x.ndim + target, pattern.stored_shape[not transposed])
    return shape


def _matmul_abstract(
    x: Aval, values: Aval, *rest: Aval, product: Product, transposed: bool, names: Names = ()
) -> Aval:
    pattern, axis, batch_ndim = (
        pattern_of(rest, product),
        product.sides(transposed)[0],
        _batch_ndim(values, product),
    )
    problem = pattern.mismatch(values)
    if not problem and (
        x.ndim < batch_ndim - min(product.axes)
        or x.shape[:batch_ndim] != values.shape[:batch_ndim]
        or x.shape[axis] != pattern.stored_shape[transposed]
        or not (x.dtype == values.dtype or dtypes.weight_only(x.dtype, values.dtype))
    ):
        problem = "their shapes or dtypes do not match"
    if problem:
        raise TypeError(f"cannot multiply {describe(x)} by values {describe(values)} at {pattern}: {problem}")
    return result_like(x, _matmul_shape(x, pattern, product, transposed), product.dtype)


def _sampled_abstract(a: Aval, b: Aval, *index: Aval, product: Product, batch_ndim: int) -> Aval:
    pattern = pattern_of(index, product)
    result = result_like(a, (*a.shape[:batch_ndim], *pattern.values_shape), product.dtype)
    problem = pattern.mismatch(result)
    if not problem and (
        a.shape[product.axes[0]] != pattern.stored_shape[0]
        or list(b.shape) != _matmul_shape(a, pattern, product, False)
        or a.dtype != b.dtype
    ):
        problem = "their shapes or dtypes do not match"
    if problem:
        raise TypeError(
            f"cannot sample the product of {describe(a)} and {describe(b)} at {pattern}: {problem}"
        )
    return result


# Sharding. The dense arrays come first, so they win where the matrix is sharded another way.


def _dense_names(dense: Aval, axis: int, side: str | None) -> sharding.Names:
    names: list[str | None] = [f"b{i}" for i in range(dense.ndim - 1)]
    names.insert(dense.ndim + axis, side)
    return tuple(names)


def _leaf_names(pattern: Pattern, values: Aval) -> list[sharding.Names]:
    """Names the dimensions of the values, and then those of the pattern's leaves."""
    return [
        (*sharding.leading(leaf, len(sides)), *(pattern.shardable(side) for side in sides))
        for leaf, sides in zip((values, *jax.tree.leaves(pattern)), pattern.leaf_sides, strict=True)
    ]


def _matmul_names(
    x: Aval, values: Aval, *rest: Aval, product: Product, transposed: bool, names: Names = ()
) -> sharding.Rule:
    pattern, (source, target) = pattern_of(rest, product), product.sides(transposed)
    inner, outer = map(pattern.shardable, "nk" if transposed else "kn")
    batch = sharding.leading(values, pattern.values_ndim)
    epilogue_args = EpilogueArgs(
        (*batch, outer), _dense_names(x, source, None), (outer,), _dense_names(x, source, inner)
    )
    return sharding.Rule(
        [
            _dense_names(x, source, inner),
            *_leaf_names(pattern, values),
            *(getattr(epilogue_args, name) for name in names),
        ],
        [_dense_names(x, target, outer)],
    )


def _sampled_names(a: Aval, b: Aval, *index: Aval, product: Product, batch_ndim: int) -> sharding.Rule:
    pattern = pattern_of(index, product)
    values, *leaves = _leaf_names(
        pattern, _sampled_abstract(a, b, *index, product=product, batch_ndim=batch_ndim)
    )
    dense = map(_dense_names, (a, b), product.axes, map(pattern.shardable, "kn"))
    return sharding.Rule([*dense, *leaves], [values])


# Lowering.


def _matmul_lower(
    platform: str | None,
    x: jax.Array,
    values: jax.Array,
    *rest: jax.Array,
    product: Product,
    transposed: bool,
    names: Names = (),
    summed: sharding.Axes = (),
) -> jax.Array:
    pattern, epilogue_args = (
        pattern_of(rest, product),
        _unpack(rest, product, names)[1]._replace(unrounded=None),
    )
    if 0 in (*x.shape, *values.shape, *pattern.shape):
        acc = jnp.zeros(_matmul_shape(x, pattern, product, transposed), dtypes.acc_dtype(product.dtype))
        acc = spoil(acc, pattern.broken())
    elif summed:
        share = product.replace(dtype=dtypes.acc_dtype(x.dtype), activation=None)
        acc = jax.lax.psum(
            kernels_of(platform, pattern, share).matmul(x, values, EpilogueArgs(), transposed), summed
        )
    else:
        return kernels_of(platform, pattern, product).matmul(x, values, epilogue_args, transposed)
    return epilogue_args.finish(acc, product.sides(transposed)[1], product.activation, product.dtype)


def _sampled_lower(
    platform: str | None,
    a: jax.Array,
    b: jax.Array,
    *index: jax.Array,
    product: Product,
    batch_ndim: int,
    summed: sharding.Axes = (),
) -> jax.Array:
    pattern = pattern_of(index, product)
    if 0 in (*a.shape, *b.shape, *pattern.values_shape):
        return jnp.zeros((*a.shape[:batch_ndim], *pattern.values_shape), product.dtype)
    if not summed:
        return kernels_of(platform, pattern, product).sampled(a, b, batch_ndim)
    share = product.replace(dtype=dtypes.acc_dtype(product.dtype))
    return jax.lax.psum(kernels_of(platform, pattern, share).sampled(a, b, batch_ndim), summed).astype(
        product.dtype
    )


# Batching.


def _matmul_batch(
    operands: Sequence[jax.Array], dims: Dims, *, product: Product, transposed: bool, names: Names = ()
) -> tuple[jax.Array, int]:
    (_, values, *rest), (_, values_dim, *rest_dims) = operands, dims
    (index, epilogue_args), (index_dims, extra_dims) = (
        _unpack(rest, product, names),
        _unpack(rest_dims, product, names),
    )
    if extra_dims.bias is not None:  # kernels take one bias for all

        def unfused(x: jax.Array, values: jax.Array, *rest: jax.Array) -> jax.Array:
            index, epilogue_args = _unpack(rest, product, names)
            y = matmul(
                x,
                values,
                index,
                product.replace(activation=None),
                transposed,
                epilogue_args._replace(bias=None),
            )
            return EpilogueArgs(bias=epilogue_args.bias).finish(
                y, product.sides(transposed)[1], product.activation, product.dtype
            )

        return jax.vmap(unfused, tuple(dims))(*operands), 0
    fronted = to_front(operands, dims, range(2, 2 + len(index)))
    x, (all_index, all_args) = fronted[0], _unpack(fronted[2:], product, names)
    if any(dim is not None for dim in (values_dim, extra_dims.scale, *index_dims)):
        return matmul(
            x, fronted[1], all_index, product, transposed, all_args._replace(bias=epilogue_args.bias)
        ), 0
    at = _batch_ndim(values, product)  # one matrix, so just more tokens
    x_scale, unrounded = jax.tree.map(
        lambda extra: jnp.moveaxis(extra, 0, at), (all_args.x_scale, all_args.unrounded)
    )
    epilogue_args = epilogue_args._replace(x_scale=x_scale, unrounded=unrounded)
    return matmul(jnp.moveaxis(x, 0, at), values, index, product, transposed, epilogue_args), at


def _sampled_batch(
    operands: Sequence[jax.Array], dims: Dims, *, product: Product, batch_ndim: int
) -> tuple[jax.Array, int]:
    a, b, *index = to_front(operands, dims, range(2, len(operands)))
    return sampled(a, b, index, product, batch_ndim + 1), 0


# Derivatives.


def _fused_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, product: Product, transposed: bool, names: Names
) -> tuple[jax.Array, Any]:
    """Differentiates a fused product. The bias and ReLU stay fused, but other activations need their input."""
    (x, values, *rest), (x_dot, values_dot, *rest_dot) = primals, tangents
    (index, epilogue_args), extra_dots = _unpack(rest, product, names), _unpack(rest_dot, product, names)[1]
    bias_dot = extra_dots.bias
    linear = product.replace(activation=None)
    relu = product.activation == "relu"
    y = matmul(x, values, index, product if relu else linear, transposed, epilogue_args)
    if epilogue_args.scale is not None:
        dtype = _float_dtype(x, epilogue_args, product)
        x, x_dot = _unrounded(x, x_dot, epilogue_args, extra_dots, dtype)
        values, values_dot = _dequantized(
            values, pattern_of(index, product), epilogue_args.scale, extra_dots.scale, transposed, dtype
        )
    terms = [] if type(x_dot) is ad.Zero else [matmul(x_dot, values, index, linear, transposed)]
    if type(values_dot) is not ad.Zero:
        terms.append(matmul(x, values_dot, *for_other_values(index, linear), transposed))
    if bias_dot is not None and type(bias_dot) is not ad.Zero:
        terms.append(epilogue.bias_tangent(bias_dot, y, product.sides(transposed)[1]))
    activate = functools.partial(epilogue.finish, bias=None, activation=product.activation, dtype=y.dtype)
    y_dot = total(terms, y)
    if not terms:
        return (y if relu else activate(y)), y_dot
    if relu:
        return y, jax.lax.select(y > 0, y_dot, jnp.zeros_like(y))
    return jax.jvp(activate, (y,), (y_dot,))


def _float_dtype(x: jax.Array, epilogue_args: EpilogueArgs, product: Product) -> jnp.dtype:
    """Returns the dtype in which a product of 8-bit values is differentiated."""
    dtype = (x if epilogue_args.unrounded is None else epilogue_args.unrounded).dtype
    return dtype if dtype in dtypes.FLOATS else product.dtype


def _unrounded(
    x: jax.Array, x_dot: Any, epilogue_args: EpilogueArgs, dots: EpilogueArgs, dtype: jnp.dtype
) -> tuple[jax.Array, Any]:
    """Returns the floats that x stands for, and their tangent, which passes straight through any rounding."""
    if epilogue_args.unrounded is None:
        return x.astype(dtype), x_dot if type(x_dot) is ad.Zero else x_dot.astype(dtype)
    straight_through = epilogue_args.unrounded - jax.lax.stop_gradient(epilogue_args.unrounded)
    return (x.astype(jnp.float32) * epilogue_args.x_scale).astype(dtype) + straight_through, dots.unrounded


def _dequantized(
    values: jax.Array, pattern: Pattern, scale: jax.Array, scale_dot: Any, transposed: bool, dtype: jnp.dtype
) -> tuple[jax.Array, Any]:
    """Returns the floats that 8-bit values stand for, and their tangent, which comes from the scales alone."""
    codes = pattern.cleared(jax.lax.stop_gradient(values).astype(jnp.float32))

    def times(scale: jax.Array) -> jax.Array:
        return (codes * pattern.gather(jnp.expand_dims(scale, -1 if transposed else -2))).astype(dtype)

    return times(scale), scale_dot if type(scale_dot) is ad.Zero else times(scale_dot)


def _matmul_transpose(
    ct: Any, x: Any, values: Any, *index: jax.Array, product: Product, transposed: bool
) -> list[Any]:
    a, b = (ct, x) if transposed else (x, ct)
    return cotangents(
        ct,
        (x, values, *index),
        product,
        lambda product: matmul(ct, values, index, product, not transposed),
        lambda product: sampled(a, b, index, product, _batch_ndim(values.aval, product)),
    )


def _sampled_transpose(
    ct: Any, a: Any, b: Any, *index: jax.Array, product: Product, batch_ndim: int
) -> list[Any]:
    return cotangents(
        ct,
        (a, b, *index),
        product,
        lambda product: matmul(b, ct, index, product, transposed=True),
        lambda product: matmul(a, ct, index, product, transposed=False),
    )


_MATMUL_RULES: dict[str, Any] = {
    "abstract": _matmul_abstract,
    "names": _matmul_names,
    "lower": _matmul_lower,
    "batch": _matmul_batch,
    "for_shards": for_shards,
}
_matmul: Operation = Operation(
    "matmul",
    **_MATMUL_RULES,
    jvp=lambda *args, **params: bilinear_jvp(_matmul, *args, **params),
    transpose=_matmul_transpose,
)
_fused = Operation("fused", **_MATMUL_RULES, jvp=_fused_jvp)
_sampled: Operation = Operation(
    "sampled",
    abstract=_sampled_abstract,
    names=_sampled_names,
    lower=_sampled_lower,
    batch=_sampled_batch,
    jvp=lambda *args, **params: bilinear_jvp(_sampled, *args, **params),
    transpose=_sampled_transpose,
)
