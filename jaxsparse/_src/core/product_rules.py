"""The rules that plain and ragged products share. Their operands are two arrays, a pattern's leaves, and the rest."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxsparse._src.core import native, sharding
from jaxsparse._src.core.format import format_of
from jaxsparse._src.core.kernels import Kernels, Product
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.primitive import Operation


def one_dtype(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Casts both operands to the wider dtype. A cotangent is wider than the other operand when the result was."""
    dtype = max(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    return a.astype(dtype), b.astype(dtype)


def pattern_of(rest: Sequence[Any], product: Product) -> Pattern:
    return product.layout.unflatten(rest[: product.layout.num_leaves])


def _with_pattern(rest: Sequence[Any], product: Product, pattern: Pattern) -> tuple[list[Any], Product]:
    index, layout = jax.tree.flatten(pattern)
    return [*index, *rest[product.layout.num_leaves :]], product.replace(layout=layout)


def for_other_values(rest: Sequence[Any], product: Product) -> tuple[list[Any], Product]:
    return _with_pattern(rest, product, pattern_of(rest, product).for_other_values())


def for_shards(operands: Sequence[Any], *, product: Product, **params: Any) -> tuple[list[Any], Any]:
    a, b, *rest = operands
    rest, product = _with_pattern(rest, product, pattern_of(rest, product).for_shards())
    return [a, b, *rest], params | {"product": product}


def kernels_of(platform: str | None, pattern: Pattern, product: Product) -> Kernels:
    return format_of(pattern).kernels(
        pattern, product, platform if native.serves(platform, product.backend) else None
    )


def bilinear_jvp(
    operation: Operation, primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[jax.Array, Any]:
    (a, b, *rest), (a_dot, b_dot, *_) = primals, tangents
    result = operation(*primals, **params)
    terms = [] if type(a_dot) is ad.Zero else [operation(a_dot, b, *rest, **params)]
    if type(b_dot) is not ad.Zero:
        own, product = for_other_values(rest, params["product"])
        terms.append(operation(a, b_dot, *own, **params | {"product": product}))
    return result, total(terms, result)


def total(terms: Sequence[jax.Array], result: jax.Array) -> Any:
    return functools.reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(result).to_tangent_aval())


def cotangents(
    cotangent: Any, operands: Sequence[Any], product: Product, *rules: Callable[[Product], jax.Array]
) -> list[Any]:
    """Applies the rule of whichever of the first two operands is being solved for."""
    which = 0 if ad.is_undefined_primal(operands[0]) else 1
    aval = operands[which].aval
    results: list[Any] = [None] * len(operands)
    results[which] = ad.Zero(aval)
    if type(cotangent) is not ad.Zero:
        results[which] = sharding.placed_like(
            rules[which](product.replace(dtype=aval.dtype, quiet=True)), aval
        )
    return results
