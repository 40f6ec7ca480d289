"""Attention under an `AttentionMask`: its two primitives, which run our kernels or the reference, and its gradient.

Dense arrays are `[*batch, tokens, heads, head_dim]`. A mask's leaves start with `[*batch, heads]`, each maybe 1.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.attention import reference
from jaxsparse._src.attention.tiles import TILE
from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import call
from jaxsparse._src.core.diagnostics import describe, warn_slow
from jaxsparse._src.core.primitive import Aval, Dims, Operation, result_like, to_front
from jaxsparse._src.core.sharding import Axes, Rule, leading

_HEAD_DIMS = (64, 128)
_MASK = (3, 4)  # among the operands


class Options(NamedTuple):
    scale: float  # above zero
    precision: Any
    backend: str | None


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, codes: jax.Array, bits: jax.Array, options: Options
) -> jax.Array:
    return _attend(options, *_forward.prepared(q, k, v, codes, bits, options=options))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(options: Options, *operands: jax.Array) -> jax.Array:
    return _attend_forward(options, *operands)[0]


def _attend_forward(options: Options, *operands: jax.Array) -> tuple[jax.Array, Any]:
    result, lse = _forward(*operands, options=options)
    return result, (operands, result, lse)


def _attend_backward(options: Options, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    operands, result, lse = saved
    deltas = (result.astype(lse.dtype) * cotangent.astype(lse.dtype)).sum(-1).mT
    deltas = jnp.pad(deltas, [*[(0, 0)] * (deltas.ndim - 1), (0, -result.shape[-3] % TILE)])
    return *_backward(*operands, cotangent, lse, deltas, options=options), None, None


_attend.defvjp(_attend_forward, _attend_backward)


def _forward_results(q: Aval, k: Aval, v: Aval, *_: Aval, **params: Any) -> list[Aval]:
    *batch, queries, heads, _head_dim = q.shape
    return [
        result_like(q, (*batch, queries, heads, v.shape[-1]), q.dtype),
        result_like(q, (*batch, heads, queries + -queries % TILE), dtypes.acc_dtype(q.dtype)),
    ]


def _backward_results(*operands: Aval, **params: Any) -> list[Aval]:
    return [result_like(operand, operand.shape, operand.dtype) for operand in operands[:3]]


def _names(backward: bool, q: Aval, k: Aval, v: Aval, codes: Aval, *_: Aval, options: Options) -> Rule:
    """Names the dimensions for sharding. Heads are sharded between key heads, or anywhere if all share one."""
    batch = leading(q, 3)
    queries, keys = ((*batch, None, "heads" if x.shape[-2] > 1 else None, None) for x in (q, k))
    mask = (*leading(codes, 3), "heads" if codes.shape[-3] > 1 else None, None, None)
    operands, acc = [queries, keys, keys, mask, (*mask, None)], (*batch, queries[-2], None)
    return Rule([*operands, queries, acc, acc], operands[:3]) if backward else Rule(operands, [queries, acc])


def _has_kernels(platform: str | None, q: jax.Array, v: jax.Array, backend: str | None) -> bool:
    if backend == "xla":
        return False
    if platform == "cuda" and q.dtype in dtypes.HALVES and q.shape[-1] == v.shape[-1] in _HEAD_DIMS:
        return native.serves(platform, backend)
    need = "the fused attention kernels need a CUDA GPU, bfloat16 or float16, and heads of 64 or 128"
    if backend is not None:
        raise TypeError(
            f"backend={backend!r}: {need}. This is {describe(q)} on {platform or 'another device'}."
        )
    if platform == "cuda":
        warn_slow(f"jaxsparse: this attention runs a tile at a time in XLA, since {need}.")
    return False


def _lower(
    backward: bool, platform: str | None, *operands: jax.Array, options: Options, summed: Axes = ()
) -> list[jax.Array]:
    batch, own = operands[0].shape[:-3], operands[3].shape[:-3]

    def flat(i: int, array: jax.Array) -> jax.Array:
        items, rest = own if i in _MASK and math.prod(own) == 1 else batch, array.shape[len(batch) :]
        return jnp.broadcast_to(array, items + rest).reshape(math.prod(items), *rest)

    results = _run(backward, platform, list(map(flat, range(len(operands)), operands)), options)
    if summed:
        wide = dtypes.acc_dtype(results[1].dtype)
        results[1:] = (jax.lax.psum(share.astype(wide), summed).astype(share.dtype) for share in results[1:])
    return [result.reshape(*batch, *result.shape[1:]) for result in results]


def _run(
    backward: bool, platform: str | None, operands: list[jax.Array], options: Options
) -> list[jax.Array]:
    """Runs the kernels or the reference on operands that have one batch dimension."""
    q, k, v, codes = operands[:4]
    if not _has_kernels(platform, q, v, options.backend):
        run: Any = reference.backward if backward else reference.forward
        return list(run(*operands, options.scale, options.precision))
    assert not isinstance(native.cuda, str)
    sizes = *q.shape[:2], k.shape[1], q.shape[2], *k.shape[2:], *codes.shape[:2]
    if not (scratch := native.cuda.attention_scratch_bytes(backward, *sizes, native.multiprocessors())):
        raise ValueError(f"attention of {describe(q)} to {describe(k)} has 2^31 tiles or more")
    types = (_backward_results if backward else _forward_results)(*map(jax.typeof, operands))
    *results, _ = call(
        "attention_backward" if backward else "attention_forward",
        [*((result.shape, result.dtype) for result in types), ((scratch,), jnp.uint8)],
        *operands,
        scale=np.float32(options.scale),
        portable=options.backend == "portable",
    )
    return results


def _refuse_derivative(*_: Any, **params: Any) -> NoReturn:
    raise NotImplementedError(
        "attention under an AttentionMask has only first gradients. For higher ones, pass the mask as a CSR matrix."
    )


def _define(name: str, results: Any, backward: bool) -> Operation:
    def batch(operands: Sequence[jax.Array], dims: Dims, options: Options) -> Any:
        results = operation(*to_front(operands, dims, _MASK), options=options)
        return results, [0] * len(results)

    operation = Operation(
        f"attention_{name}",
        abstract=results,
        names=functools.partial(_names, backward),
        lower=functools.partial(_lower, backward),
        batch=batch,
        jvp=_refuse_derivative,
        multiple_results=True,
    )
    return operation


_forward = _define("forward", _forward_results, backward=False)
_backward = _define("backward", _backward_results, backward=True)
