"""Attention under an `AttentionMask`, as three primitives: its value, its tangent, and that one's transpose.

Each takes the operands that are `given`, and then more arrays. The tangent runs on the reference. So do the
derivatives of the last two, which are those of `reference.sums`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxsparse._src.attention import dispatch, reference
from jaxsparse._src.attention.operands import DENSE_NAMES, Operands, Options
from jaxsparse._src.attention.tiles import TILE
from jaxsparse._src.core import dtypes, sharding
from jaxsparse._src.core.primitive import Aval, Dims, Operation, result_like, to_front

Names = tuple[str, ...]


def attend(x: Operands, options: Options) -> list[jax.Array]:
    """Returns the result, and the statistic `lse` of ffi/attention/layout.h."""
    return _forward(*x.given().values(), given=tuple(x.given()), options=options)


def _split(arrays: Sequence[Any], given: Names) -> tuple[Operands, Sequence[Any]]:
    return Operands(**dict(zip(given, arrays, strict=False))), arrays[len(given) :]


# Shapes and sharding.


def _results(*arrays: Aval, given: Names, **_: Any) -> list[Aval]:
    q, v = arrays[0], arrays[2]
    *batch, queries, heads, _features = q.shape
    return [
        result_like(q, (*batch, queries, heads, v.shape[-1]), q.dtype),
        result_like(q, (*batch, heads, queries + -queries % TILE), dtypes.acc_dtype(q.dtype)),
    ]


def _gradient_types(*arrays: Aval, given: Names, names: Names, **_: Any) -> list[Aval]:
    return [
        result_like(operand, operand.shape, operand.dtype)
        for operand in (arrays[given.index(name)] for name in names)
    ]


def _dimensions(
    arrays: Sequence[Aval], given: Names
) -> tuple[dict[str, sharding.Names], list[sharding.Names]]:
    """Names those of each operand, and of the two results.

    Heads are sharded between key heads, or anywhere if all share one.
    """
    depth, named = arrays[0].ndim - 3, {}
    for name, array in zip(given, arrays, strict=False):
        own: list[str | None] = [*sharding.leading(array, array.ndim - depth), *[None] * (array.ndim - depth)]
        axis = depth + (name in DENSE_NAMES)
        own[axis] = "heads" if array.shape[axis] > 1 else None
        named[name] = tuple(own)
    return named, [named["q"], (*named["q"][:depth], named["q"][-2], None)]


def _forward_rule(*arrays: Aval, given: Names, **_: Any) -> sharding.Rule:
    named, results = _dimensions(arrays, given)
    return sharding.Rule(list(named.values()), results)


def _tangent_rule(*arrays: Aval, given: Names, names: Names, **_: Any) -> sharding.Rule:
    named, results = _dimensions(arrays, given)
    return sharding.Rule([*named.values(), *results, *(named[name] for name in names)], results)


def _backward_rule(*arrays: Aval, given: Names, names: Names, **_: Any) -> sharding.Rule:
    named, results = _dimensions(arrays, given)
    return sharding.Rule([*named.values(), *results, results[1]], [named[name] for name in names])


# What each computes.


def _flat(array: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """Gives an array one batch dimension, which is 1 if all of its own are."""
    own, rest = array.shape[: len(batch)], array.shape[len(batch) :]
    items = own if math.prod(own) == 1 else batch
    return jnp.broadcast_to(array, items + rest).reshape(math.prod(items), *rest)


def _flattened(arrays: Sequence[jax.Array], given: Names) -> tuple[Operands, Sequence[jax.Array]]:
    return _split([_flat(array, arrays[0].shape[:-3]) for array in arrays], given)


def _batched(results: Sequence[jax.Array], q: jax.Array) -> list[jax.Array]:
    return [result.reshape(*q.shape[:-3], *result.shape[1:]) for result in results]


def _lower_forward(
    platform: str | None, *arrays: jax.Array, given: Names, options: Options
) -> list[jax.Array]:
    return _batched(dispatch.forward(platform, _flattened(arrays, given)[0], options), arrays[0])


def _tangent_of(
    *arrays: jax.Array, given: Names, names: Names, options: Options, reversible: bool
) -> list[jax.Array]:
    x, (result, lse, *tangents) = _flattened(arrays, given)
    lse, whole = reference.normaliser(x, lse, options, reversible)

    def sums(*moving: jax.Array) -> list[jax.Array]:
        return reference.sums(x._replace(**dict(zip(names, moving, strict=True))), lse, options, reversible)

    values, total = jax.jvp(sums, [getattr(x, name) for name in names], tangents)[1]
    of_result = (
        values - result.astype(values.dtype) * reference.beside_result(total, x)
    ) / reference.beside_result(whole, x)
    return _batched([of_result.astype(result.dtype), total / whole / math.log(2)], arrays[0])


def _unflattened(gradient: jax.Array, like: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """The transpose of `_flat`."""
    if len(gradient) == 1:
        return gradient.reshape(like.shape)
    return gradient.reshape(*batch, *gradient.shape[1:]).sum(
        [i for i in range(len(batch)) if like.shape[i] == 1], keepdims=True
    )


def _lower_backward(
    platform: str | None,
    *arrays: jax.Array,
    given: Names,
    names: Names,
    options: Options,
    summed: sharding.Axes = (),
) -> list[jax.Array]:
    results = []
    for name, gradient in zip(
        names, dispatch.gradients(platform, *_flattened(arrays, given), options, names), strict=True
    ):
        like = arrays[given.index(name)]
        gradient = _unflattened(gradient, like, arrays[0].shape[:-3])
        if summed and name != "q":
            gradient = jax.lax.psum(gradient.astype(dtypes.acc_dtype(gradient.dtype)), summed)
        results.append(gradient.astype(like.dtype))
    return results


def _gradients_of(*arrays: jax.Array, given: Names, names: Names, options: Options) -> list[jax.Array]:
    x, (cotangent, lse, deltas) = _flattened(arrays, given)
    lse, whole = reference.normaliser(x, lse, options, reversible=True)

    def sums(*moving: jax.Array) -> list[jax.Array]:
        changed = {
            name: _flat(array, arrays[0].shape[:-3]) for name, array in zip(names, moving, strict=True)
        }
        return reference.sums(x._replace(**changed), lse, options, reversible=True)

    pull = jax.vjp(sums, *(arrays[given.index(name)] for name in names))[1]
    return list(pull([cotangent.astype(whole.dtype) / reference.beside_result(whole, x), -deltas / whole]))


# Transformations.


def _forward_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, given: Names, options: Options) -> Any:
    results = _forward(*primals, given=given, options=options)
    moving = {
        name: tangent for name, tangent in zip(given, tangents, strict=True) if type(tangent) is not ad.Zero
    }
    return results, _tangent(
        *primals, *results, *moving.values(), given=given, names=tuple(moving), options=options
    )


def _tangent_transpose(
    cotangents: Sequence[Any], *arrays: Any, given: Names, names: Names, options: Options
) -> list[Any]:
    operands, (result, lse, *tangents) = arrays[: len(given)], arrays[len(given) :]
    cotangent = ad.instantiate_zeros(cotangents[0])
    deltas = (result.astype(lse.dtype) * cotangent.astype(lse.dtype)).sum(-1).mT
    deltas = jnp.pad(deltas, [*[(0, 0)] * (deltas.ndim - 1), (0, -result.shape[-3] % TILE)])
    if type(cotangents[1]) is not ad.Zero:
        deltas -= cotangents[1] / math.log(2)
    gradients: dict[str, jax.Array] = {}
    for group in dict.fromkeys(DENSE_NAMES if name in DENSE_NAMES else (name,) for name in names):
        gradients |= zip(
            group,
            _backward(*operands, cotangent, lse, deltas, given=given, names=group, options=options),
            strict=True,
        )
    own = zip(names, tangents, strict=True)
    return [
        *[None] * (len(given) + 2),
        *(
            sharding.placed_like(gradients[name], t.aval) if ad.is_undefined_primal(t) else None
            for name, t in own
        ),
    ]


def _jvp_through(
    operation: Operation,
    fn: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    **params: Any,
) -> Any:
    """Differentiates a primitive as `fn`, which is plain JAX and knows nothing of Explicit axes."""
    results = operation(*primals, **params)
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def derivative(primals: Sequence[Any], moving: dict[int, Any]) -> list[jax.Array]:
        def of_moving(own: dict[int, Any]) -> Any:
            return fn(*(own.get(i, primal) for i, primal in enumerate(primals)), **params)

        return jax.jvp(of_moving, [{i: primals[i] for i in moving}], [moving])[1]

    if axes := sharding.mesh_of(map(jax.typeof, primals)).explicit_axes:
        derivative = jax.sharding.auto_axes(
            derivative, axes=axes, out_sharding=[jax.typeof(result).sharding for result in results]
        )
    return results, derivative(primals, moving)


def _batch(operation: Operation, arrays: Sequence[jax.Array], dims: Dims, **params: Any) -> Any:
    """An optional operand that is not mapped stays shared, unless its derivative is at stake."""
    shared = [
        i
        for i, name in enumerate(params["given"])
        if dims[i] is None and name not in (*DENSE_NAMES, *params.get("names", ()))
    ]
    results = operation(*to_front(arrays, dims, shared), **params)
    return results, [0] * len(results)


_forward: Operation = Operation(
    "attention_forward",
    abstract=_results,
    names=_forward_rule,
    lower=_lower_forward,
    batch=lambda *args, **params: _batch(_forward, *args, **params),
    jvp=_forward_jvp,
    multiple_results=True,
)
_tangent: Operation = Operation(
    "attention_tangent",
    abstract=_results,
    names=_tangent_rule,
    lower=lambda platform, *arrays, **params: _tangent_of(*arrays, **params, reversible=False),
    batch=lambda *args, **params: _batch(_tangent, *args, **params),
    jvp=lambda *args, **params: _jvp_through(
        _tangent, functools.partial(_tangent_of, reversible=True), *args, **params
    ),
    transpose=_tangent_transpose,
    multiple_results=True,
)
_backward: Operation = Operation(
    "attention_backward",
    abstract=_gradient_types,
    names=_backward_rule,
    lower=_lower_backward,
    batch=lambda *args, **params: _batch(_backward, *args, **params),
    jvp=lambda *args, **params: _jvp_through(_backward, _gradients_of, *args, **params),
    multiple_results=True,
)
