"""The three products of `products.py` for a ragged stack, whose matrices each take their own group of rows.

The dense arrays are `[rows, features]`. After the pattern's leaves come the sizes of all groups, and the numbers of
the matrices, which tell a device what part of the stack it has.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes, native, sharding
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.format import format_of
from jaxsparse._src.core.kernels import Grouping, Product
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.primitive import Aval, Dims, Operation, result_like, to_front
from jaxsparse._src.core.product_rules import (
    bilinear_jvp,
    cotangents,
    for_other_values,
    for_shards,
    pattern_of,
)
from jaxsparse._src.core.ragged_loop import RaggedLoop
from jaxsparse._src.core.row_groups import group_of_each, in_order_of_groups, starts_of


class Stack(NamedTuple):
    """The stored shape of the whole stack, of which a device may have only a part."""

    groups: int
    k: int
    n: int


def matmul(
    x: jax.Array, values: jax.Array, pattern: Pattern, sizes: jax.Array, product: Product, transposed: bool
) -> jax.Array:
    """Multiplies each group of rows by its matrix, or by that one's transpose."""
    rest = *jax.tree.leaves(pattern), sizes, jnp.arange(len(sizes), dtype=jnp.int32)
    return _matmul(
        x,
        values,
        *rest,
        product=product,
        stack=Stack(len(sizes), *pattern.stored_shape),
        transposed=transposed,
    )


def _sample(
    a: jax.Array, b: jax.Array, rest: Sequence[jax.Array], product: Product, stack: Stack
) -> jax.Array:
    rest, product = for_other_values(rest, product)
    return _sampled(a, b, *rest, product=product, stack=stack)


# Shapes.


def _matmul_abstract(
    x: Aval, values: Aval, *rest: Aval, product: Product, stack: Stack, transposed: bool
) -> Aval:
    return result_like(x, (x.shape[0], pattern_of(rest, product).stored_shape[not transposed]), product.dtype)


def _sampled_abstract(a: Aval, b: Aval, *rest: Aval, product: Product, stack: Stack) -> Aval:
    return result_like(a, (*rest[-1].shape, *pattern_of(rest, product).values_shape), product.dtype)


# Sharding. Every device sees all rows, and the stack wins where they are sharded another way, so it never moves.


def _stack_names(pattern: Pattern, values: Aval) -> list[sharding.Names]:
    """Names the dimensions of the values, and of all the operands after the first two."""
    leaves = zip((values, *jax.tree.leaves(pattern)), pattern.leaf_sides, strict=True)
    named = [
        (*(name and "g" for name in sharding.leading(leaf, len(sides))), *map(pattern.shardable, sides))
        for leaf, sides in leaves
    ]
    return [*named, (None,), ("g",)]


def _matmul_names(
    x: Aval, values: Aval, *rest: Aval, product: Product, stack: Stack, transposed: bool
) -> sharding.Rule:
    pattern = pattern_of(rest, product)
    inner, outer = map(pattern.shardable, "nk" if transposed else "kn")
    return sharding.Rule([(None, inner), *_stack_names(pattern, values)], [(None, outer)], last=1)


def _sampled_names(a: Aval, b: Aval, *rest: Aval, product: Product, stack: Stack) -> sharding.Rule:
    pattern = pattern_of(rest, product)
    values, *others = _stack_names(pattern, _sampled_abstract(a, b, *rest, product=product, stack=stack))
    return sharding.Rule([*((None, pattern.shardable(side)) for side in "kn"), *others], [values], last=2)


# Lowering.


def _run(
    method: str,
    platform: str | None,
    rest: Sequence[jax.Array],
    product: Product,
    *arguments: Any,
) -> jax.Array:
    """Calls a method of the format's `RaggedKernels` if they take these arguments, and else that of the loop."""
    pattern, (sizes, numbers) = pattern_of(rest, product), rest[-2:]
    own = sizes, starts_of(sizes, len(arguments[0]))
    if len(numbers) < len(sizes):
        own = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, numbers[0], len(numbers)), own)
    grouping = Grouping(*own, all_groups=len(sizes))
    kernels = format_of(pattern).ragged_kernels
    if kernels and platform and native.serves(platform, product.backend):
        if platform == "cuda" and len(grouping.sizes) > native.cpu.most_groups:
            product.warn(
                platform, f"ragged_dot loops over a stack of more than {native.cpu.most_groups} matrices."
            )
        elif (
            result := getattr(kernels(pattern, product, platform, grouping), method)(*arguments)
        ) is not None:
            return result
    return getattr(RaggedLoop(pattern, product, platform, grouping), method)(*arguments)


def _zeros(shape: Sequence[int], rows: int, rest: Sequence[jax.Array], product: Product) -> jax.Array:
    bad = (starts_of(rest[-2], rows) < 0).any() | pattern_of(rest, product).broken().any()
    return spoil(jnp.zeros(shape, product.dtype), bad)


def _matmul_lower(
    platform: str | None,
    x: jax.Array,
    values: jax.Array,
    *rest: jax.Array,
    product: Product,
    stack: Stack,
    transposed: bool,
    summed: sharding.Axes = (),
) -> jax.Array:
    pattern = pattern_of(rest, product)
    if 0 in (*x.shape, *values.shape, *pattern.shape):
        return _zeros((len(x), pattern.stored_shape[not transposed]), len(x), rest, product)
    # Devices that have whole rows add only zeros to each other's, which needs no wider dtype.
    is_whole = x.shape[1] == (stack.n if transposed else stack.k)
    share = product if is_whole else product.replace(dtype=dtypes.acc_dtype(product.dtype))
    y = _run("matmul", platform, rest, share, x, values, transposed)
    return (jax.lax.psum(y, summed) if summed else y).astype(product.dtype)


def _sampled_lower(
    platform: str | None, a: jax.Array, b: jax.Array, *rest: jax.Array, product: Product, stack: Stack
) -> jax.Array:
    shape = *rest[-1].shape, *pattern_of(rest, product).values_shape
    if 0 in (*a.shape, *b.shape, *shape):
        return _zeros(shape, len(a), rest, product)
    return _run("sampled", platform, rest, product, a, b)


# Batching.


def _one_by_one(
    operation: Operation, operands: Sequence[jax.Array], dims: Dims, **params: Any
) -> tuple[jax.Array, int]:
    mapped = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    results = jax.lax.map(
        lambda own: operation(*(own.get(i, operand) for i, operand in enumerate(operands)), **params),
        {i: sharding.replicate(operand, 0) for i, operand in mapped.items()},
    )
    return results, 0


def _matmul_batch(
    operands: Sequence[jax.Array], dims: Dims, *, product: Product, stack: Stack, transposed: bool
) -> tuple[jax.Array, int]:
    """With one stack for all, the rows of the whole batch make one product, which reads each matrix once."""
    if any(dim is not None for dim in (*dims[1:-2], dims[-1])):
        return _one_by_one(_matmul, operands, dims, product=product, stack=stack, transposed=transposed)
    x, sizes = to_front([operands[0], operands[-2]], [dims[0], dims[-2]])
    groups, starts = jax.vmap(lambda own: (group_of_each(own, x.shape[1]), starts_of(own, x.shape[1])))(
        sharding.replicate(sizes)
    )
    values, pattern = operands[1], pattern_of(operands[2:], product)
    y = in_order_of_groups(
        lambda x, sizes: matmul(x, values, pattern, sizes, product, transposed), x, groups, stack.groups
    )
    return spoil(y, (starts < 0).any(1)), 0


# Derivatives.


def _matmul_transpose(
    ct: Any, x: Any, values: Any, *rest: jax.Array, product: Product, stack: Stack, transposed: bool
) -> list[Any]:
    a, b = (ct, x) if transposed else (x, ct)
    return cotangents(
        ct,
        (x, values, *rest),
        product,
        lambda product: _matmul(ct, values, *rest, product=product, stack=stack, transposed=not transposed),
        lambda product: _sample(a, b, rest, product, stack),
    )


def _sampled_transpose(
    ct: Any, a: Any, b: Any, *rest: jax.Array, product: Product, stack: Stack
) -> list[Any]:
    return cotangents(
        ct,
        (a, b, *rest),
        product,
        lambda product: _matmul(b, ct, *rest, product=product, stack=stack, transposed=True),
        lambda product: _matmul(a, ct, *rest, product=product, stack=stack, transposed=False),
    )


_matmul: Operation = Operation(
    "ragged_matmul",
    abstract=_matmul_abstract,
    names=_matmul_names,
    lower=_matmul_lower,
    batch=_matmul_batch,
    jvp=lambda *args, **params: bilinear_jvp(_matmul, *args, **params),
    transpose=_matmul_transpose,
    for_shards=for_shards,
)
_sampled: Operation = Operation(
    "ragged_sampled",
    abstract=_sampled_abstract,
    names=_sampled_names,
    lower=_sampled_lower,
    batch=lambda *args, **params: _one_by_one(_sampled, *args, **params),
    jvp=lambda *args, **params: bilinear_jvp(_sampled, *args, **params),
    transpose=_sampled_transpose,
)
