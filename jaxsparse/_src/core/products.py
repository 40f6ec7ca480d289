"""The three products that serve every format, and the fused form of the first two.

With `w` the stored matrix, they are the partial derivatives of one trilinear form, `sum((a @ w) * b)`:

    matmul(a, values) = a @ w        matmul_t(b, values) = b @ w.T        sampled(a, b) = (a.T @ b) at the pattern

So each one's transposes are the other two. The pattern's leaves follow the operands.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxsparse._src.core import dtypes, epilogue, native
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.epilogue import Extras
from jaxsparse._src.core.pattern import Kernels, Pattern, Product
from jaxsparse._src.core.primitive import (
    Aval,
    Dims,
    bind,
    define,
    index_to_front,
    mapped_size,
    result_like,
    to_front,
)

Index = Sequence[jax.Array]
Names = tuple[str, ...]  # of the extras that a fused product has


def matmul(
    x: jax.Array,
    values: jax.Array,
    index: Index,
    product: Product,
    transposed: bool,
    extras: Extras = Extras(),  # noqa: B008
) -> jax.Array:
    """`x @ w` or `x @ w.T`, finished with the extras and the activation. Scales have no derivative rule."""
    if not dtypes.weight_only(x.dtype, values.dtype):
        x, values = _one_dtype(x, values)
    if not extras.present() and product.activation is None:
        return bind(matmul_t_p if transposed else matmul_p, x, values, *index, product=product)
    names = tuple(name for name, extra in extras._asdict().items() if extra is not None)
    return bind(
        fused_p, x, values, *index, *extras.present(), product=product, transposed=transposed, names=names
    )


def sampled(a: jax.Array, b: jax.Array, index: Index, product: Product, batch_ndim: int) -> jax.Array:
    """The values of `a.T @ b` at the pattern, summed over all dimensions after the first `batch_ndim`."""
    index, product = _for_other_values(index, product)
    return bind(sampled_p, *_one_dtype(a, b), *index, product=product, batch_ndim=batch_ndim)


def _one_dtype(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A cotangent is wider than the other operand when the result was."""
    dtype = max(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    return a.astype(dtype), b.astype(dtype)


def _unpack(rest: Sequence[Any], product: Product, names: Names) -> tuple[Sequence[Any], Extras]:
    """The pattern's leaves, and the extras that follow them."""
    count = product.layout.num_leaves
    return rest[:count], Extras(**dict(zip(names, rest[count:], strict=True)))


def _pattern(rest: Sequence[Any], product: Product) -> Pattern:
    return product.layout.unflatten(rest[: product.layout.num_leaves])


def _for_other_values(index: Index, product: Product) -> tuple[Index, Product]:
    index, layout = jax.tree.flatten(_pattern(index, product).for_other_values())
    return index, product.replace(layout=layout)


def _batch_ndim(values: Aval, product: Product) -> int:
    return values.ndim - product.layout.node_data()[0].values_ndim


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
        _pattern(rest, product),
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
    pattern = _pattern(index, product)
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


# Lowering.


def _kernels(platform: str | None, pattern: Pattern, product: Product) -> Kernels:
    return pattern.kernels(product, platform if native.serves(platform, product.backend) else None)


def _matmul_lower(
    platform: str | None,
    x: jax.Array,
    values: jax.Array,
    *rest: jax.Array,
    product: Product,
    transposed: bool,
    names: Names = (),
) -> jax.Array:
    pattern, extras = _pattern(rest, product), _unpack(rest, product, names)[1]
    if 0 not in (*x.shape, *values.shape, *pattern.shape):
        return _kernels(platform, pattern, product).matmul(x, values, extras, transposed)
    zeros = jnp.zeros(_matmul_shape(x, pattern, product, transposed), dtypes.sum_dtype(product.dtype))
    return extras.finish(zeros, product.sides(transposed)[1], product.activation, product.dtype)


def _sampled_lower(
    platform: str | None, a: jax.Array, b: jax.Array, *index: jax.Array, product: Product, batch_ndim: int
) -> jax.Array:
    pattern = _pattern(index, product)
    if 0 in (*a.shape, *b.shape, *pattern.values_shape):
        return jnp.zeros((*a.shape[:batch_ndim], *pattern.values_shape), product.dtype)
    return _kernels(platform, pattern, product).sampled(a, b, batch_ndim)


# Batching.


def _matmul_batch(
    operands: Sequence[jax.Array], dims: Dims, *, product: Product, transposed: bool, names: Names = ()
) -> tuple[jax.Array, int]:
    (x, values, *rest), (x_dim, values_dim, *rest_dims) = operands, dims
    (index, extras), (index_dims, extra_dims) = (
        _unpack(rest, product, names),
        _unpack(rest_dims, product, names),
    )
    size = mapped_size(operands, dims)
    if extra_dims.bias is not None:  # kernels take one bias for all

        def unfused(x: jax.Array, values: jax.Array, *rest: jax.Array) -> jax.Array:
            index, extras = _unpack(rest, product, names)
            y = matmul(
                x, values, index, product.replace(activation=None), transposed, extras._replace(bias=None)
            )
            return Extras(bias=extras.bias).finish(
                y, product.sides(transposed)[1], product.activation, product.dtype
            )

        return jax.vmap(unfused, tuple(dims))(*operands), 0
    one_matrix = all(
        dim is None for dim in (values_dim, extra_dims.scale, *index_dims)
    )  # so just more tokens
    at = _batch_ndim(values, product) if one_matrix else 0
    x = jnp.moveaxis(to_front(x, x_dim, size), 0, at)
    if extras.x_scale is not None:
        extras = extras._replace(
            x_scale=jnp.moveaxis(to_front(extras.x_scale, extra_dims.x_scale, size), 0, at)
        )
    if not one_matrix:
        values, index = to_front(values, values_dim, size), index_to_front(index, index_dims, size)
        if extras.scale is not None:
            extras = extras._replace(scale=to_front(extras.scale, extra_dims.scale, size))
    return matmul(x, values, index, product, transposed, extras), at


def _sampled_batch(
    operands: Sequence[jax.Array], dims: Dims, *, product: Product, batch_ndim: int
) -> tuple[jax.Array, int]:
    size = mapped_size(operands, dims)
    a, b = to_front(operands[0], dims[0], size), to_front(operands[1], dims[1], size)
    return sampled(a, b, index_to_front(operands[2:], dims[2:], size), product, batch_ndim + 1), 0


# Derivatives.


def _bilinear_jvp(primitive: Primitive) -> Callable[..., Any]:
    def rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, Any]:
        (a, b, *index), (a_dot, b_dot, *_) = primals, tangents
        result = bind(primitive, *primals, **params)
        terms = [] if type(a_dot) is ad.Zero else [bind(primitive, a_dot, b, *index, **params)]
        if type(b_dot) is not ad.Zero:
            own, product = _for_other_values(index, params["product"])
            terms.append(bind(primitive, a, b_dot, *own, **params | {"product": product}))
        return result, _total(terms, result)

    return rule


def _total(terms: Sequence[jax.Array], result: jax.Array) -> Any:
    return functools.reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(result).to_tangent_aval())


def _fused_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, product: Product, transposed: bool, names: Names
) -> tuple[jax.Array, Any]:
    """The bias stays fused. The activation does not, since its derivative needs its input."""
    (x, values, *rest), (x_dot, values_dot, *rest_dot) = primals, tangents
    (index, extras), bias_dot = _unpack(rest, product, names), _unpack(rest_dot, product, names)[1].bias
    assert extras.scale is None, "Quantized has a rule of its own"
    linear = product.replace(activation=None)
    y = matmul(x, values, index, linear, transposed, extras)
    terms = [] if type(x_dot) is ad.Zero else [matmul(x_dot, values, index, linear, transposed)]
    if type(values_dot) is not ad.Zero:
        terms.append(matmul(x, values_dot, *_for_other_values(index, linear), transposed))
    if bias_dot is not None and type(bias_dot) is not ad.Zero:
        terms.append(epilogue.bias_tangent(bias_dot, y, product.sides(transposed)[1]))
    activate = functools.partial(epilogue.finish, bias=None, activation=product.activation, dtype=y.dtype)
    if not terms:
        return activate(y), _total(terms, y)
    return jax.jvp(activate, (y,), (_total(terms, y),))


def _cotangents(
    cotangent: Any, operands: Sequence[Any], product: Product, *rules: Callable[[Product], jax.Array]
) -> list[Any]:
    """Applies the rule of whichever of the first two operands is being solved for."""
    which = 0 if ad.is_undefined_primal(operands[0]) else 1
    aval = operands[which].aval
    results: list[Any] = [None] * len(operands)
    zero = type(cotangent) is ad.Zero
    results[which] = ad.Zero(aval) if zero else rules[which](product.replace(dtype=aval.dtype, quiet=True))
    return results


def _matmul_transpose(
    ct: Any, x: Any, values: Any, *index: jax.Array, product: Product, transposed: bool
) -> list[Any]:
    a, b = (ct, x) if transposed else (x, ct)
    return _cotangents(
        ct,
        (x, values, *index),
        product,
        lambda product: matmul(ct, values, index, product, not transposed),
        lambda product: sampled(a, b, index, product, _batch_ndim(values.aval, product)),
    )


def _sampled_transpose(
    ct: Any, a: Any, b: Any, *index: jax.Array, product: Product, batch_ndim: int
) -> list[Any]:
    return _cotangents(
        ct,
        (a, b, *index),
        product,
        lambda product: matmul(b, ct, index, product, transposed=True),
        lambda product: matmul(a, ct, index, product, transposed=False),
    )


def _define_matmul(name: str, transposed: bool) -> Primitive:
    abstract, lower, batch, transpose = (
        functools.partial(rule, transposed=transposed)
        for rule in (_matmul_abstract, _matmul_lower, _matmul_batch, _matmul_transpose)
    )
    primitive = define(name, abstract, lower, batch)
    ad.primitive_jvps[primitive] = _bilinear_jvp(primitive)
    ad.primitive_transposes[primitive] = transpose
    return primitive


matmul_p = _define_matmul("jaxsparse_matmul", transposed=False)
matmul_t_p = _define_matmul("jaxsparse_matmul_t", transposed=True)

sampled_p = define("jaxsparse_sampled", _sampled_abstract, _sampled_lower, _sampled_batch)
ad.primitive_jvps[sampled_p] = _bilinear_jvp(sampled_p)
ad.primitive_transposes[sampled_p] = _sampled_transpose

fused_p = define("jaxsparse_fused", _matmul_abstract, _matmul_lower, _matmul_batch)
ad.primitive_jvps[fused_p] = _fused_jvp
