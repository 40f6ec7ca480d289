"""Primitives for a sum of products of three arrays' elements, which indices pair up.

Given two of the arrays, such a primitive gives the sum's gradient with respect to the third. So its derivatives to
every order are the same primitive, with the arrays in other roles.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxsparse._src.core.primitive import Aval, Dims, Operation, result_like, to_front
from jaxsparse._src.core.sharding import Rule, leading, placed_like


def trilinear(name: str, ranks: Sequence[int], lower: Callable[..., jax.Array]) -> Operation:
    """Defines `operation(first, second, *indices, wanted=, shape=, **params)`.

    `wanted` is the role of the result, from 0 to 2, and `shape` its shape past the batch. The operands have the other
    roles, in order. `ranks` counts the dimensions past the batch of each role, and then of any indices that have the
    whole batch. The remaining indices are the lists of patterns, whose batch dimensions start those of the rest.
    """

    def roles(wanted: int) -> list[int]:
        return [role for role in range(len(ranks)) if role != wanted]

    def abstract(first: Aval, *_: Aval, wanted: int, shape: tuple[int, ...], **params: Any) -> Aval:
        return result_like(first, (*first.shape[: -ranks[roles(wanted)[0]]], *shape), first.dtype)

    def names(*operands: Aval, wanted: int, **params: Any) -> Rule:
        own = [*(ranks[role] for role in roles(wanted)), *[1] * len(operands)]
        named = [(*leading(array, rank), *[None] * rank) for array, rank in zip(operands, own, strict=False)]
        return Rule(named, [(*leading(operands[0], own[0]), *[None] * ranks[wanted])])

    def batch(operands: Sequence[jax.Array], dims: Dims, **params: Any) -> tuple[jax.Array, int]:
        return operation(*to_front(operands, dims, range(len(ranks) - 1, len(operands))), **params), 0

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, Any]:
        result = operation(*primals, **params)
        terms = [
            operation(*primals[:i], tangent, *primals[i + 1 :], **params)
            for i, tangent in enumerate(tangents[:2])
            if not isinstance(tangent, ad.Zero)
        ]
        return result, functools.reduce(operator.add, terms) if terms else zero_tangent(result)

    def transpose(cotangent: Any, *operands: Any, wanted: int, shape: Any, **params: Any) -> list[Any]:
        linear = int(ad.is_undefined_primal(operands[1]))
        role, aval = roles(wanted)[linear], operands[linear].aval
        known = {wanted: ad.instantiate_zeros(cotangent), roles(wanted)[1 - linear]: operands[1 - linear]}
        given = (known[each] for each in sorted(known))
        result = operation(*given, *operands[2:], wanted=role, shape=aval.shape[-ranks[role] :], **params)
        return [placed_like(result, aval) if i == linear else None for i in range(len(operands))]

    operation = Operation(
        name, abstract=abstract, names=names, lower=lower, batch=batch, jvp=jvp, transpose=transpose
    )
    return operation


def zero_tangent(array: jax.Array) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())
