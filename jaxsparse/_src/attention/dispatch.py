"""Lowers attention to our kernels or to the reference. The operands have one batch dimension."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.attention import reference
from jaxsparse._src.attention.operands import DENSE_NAMES, Operands, Options, own_labels, with_own_table
from jaxsparse._src.attention.tiles import TILE
from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import call
from jaxsparse._src.core.diagnostics import describe, warn_slow

_MOST_FEATURES = 256
_LARGEST_LSE = (
    2.0**14
)  # from which the kernels get a row's weights back to 11 bits; see `reference.normaliser`


def forward(platform: str | None, x: Operands, options: Options) -> list[jax.Array]:
    if not _has_kernels(platform, x, options.backend):
        return reference.forward(x, options)
    batch, queries, heads, _ = x.q.shape
    results = [
        ((batch, queries, heads, x.v.shape[-1]), x.q.dtype),
        ((batch, heads, queries + -queries % TILE), jnp.float32),
    ]
    if x.seeds is None and (
        size := _module().attention_decoding_scratch_bytes(*_sizes(x), native.multiprocessors())
    ):
        return _call("decode", [*results, ((size,), jnp.uint8)], with_own_table(x, whole_rows=True), options)[
            :2
        ]
    return _call("forward", [*results, _scratch(x, backward=False)], with_own_table(x), options)[:2]


def gradients(
    platform: str | None, x: Operands, rest: Sequence[jax.Array], options: Options, names: Sequence[str]
) -> list[jax.Array]:
    """Returns those of q, k and v, or of one other operand, maybe unrounded."""
    cotangent, lse, deltas = rest

    def in_xla() -> list[jax.Array]:
        return reference.gradients(x, cotangent, lse, deltas, options, names)

    if not _has_kernels(platform, x, options.backend):
        return in_xla()
    if names == ("slopes",):
        warn_slow(
            "jaxsparse: the gradient of alibi_slopes runs a tile at a time in XLA. If they do not train, stop it."
        )
        return in_xla()

    def fused() -> list[jax.Array]:
        if names == DENSE_NAMES:
            results = [(array.shape, array.dtype) for array in x[:3]]
            return _call(
                "backward", [*results, _scratch(x, backward=True)], with_own_table(x), options, *rest
            )[:3]
        shape = *x.bias.shape[:2], x.q.shape[1], x.k.shape[1]
        (each,) = _call("bias_gradient", [(shape, jnp.float32)], with_own_table(x), options, *rest)
        return [each.sum([axis for axis in (2, 3) if x.bias.shape[axis] == 1], keepdims=True)]

    if x.bias is None:
        return fused()
    coarse = reference.beside_result(jnp.isfinite(lse) & (abs(lse) > _LARGEST_LSE), x)
    counts = (cotangent != 0) | reference.beside_result(deltas != 0, x)
    dtype = x.q.dtype if names == DENSE_NAMES else jnp.float32
    return jax.lax.cond((coarse & counts).any(), lambda: [each.astype(dtype) for each in in_xla()], fused)


def _has_kernels(platform: str | None, x: Operands, backend: str | None) -> bool:
    if backend == "xla":
        return False
    features = x.q.shape[-1], x.v.shape[-1]
    if (
        platform == "cuda"
        and x.q.dtype in dtypes.HALVES
        and all(size % 8 == 0 and size <= _MOST_FEATURES for size in features)
    ):
        return native.serves(platform, backend)
    need = (
        "the fused attention kernels need a CUDA GPU, bfloat16 or float16, "
        f"and heads of a multiple of 8 features up to {_MOST_FEATURES}"
    )
    if backend is not None:
        raise TypeError(
            f"backend={backend!r}: {need}. This is {describe(x.q)} on {platform or 'another device'}."
        )
    if platform == "cuda":
        warn_slow(f"jaxsparse: this attention runs a tile at a time in XLA, since {need}.")
    return False


def _module() -> Any:
    return native.cuda


def _sizes(x: Operands) -> tuple[int, ...]:
    return *x.q.shape[:2], x.k.shape[1], x.q.shape[2], x.k.shape[2], max(x.q.shape[-1], x.v.shape[-1])


def _scratch(x: Operands, backward: bool) -> tuple[tuple[int], Any]:
    if not (
        size := _module().attention_scratch_bytes(
            backward, *_sizes(x), *x.mask_planes(), native.multiprocessors()
        )
    ):
        raise ValueError(f"attention of {describe(x.q)} to {describe(x.k)} has 2^31 tiles or tokens, or more")
    return (size,), jnp.uint8


def _call(
    name: str, results: Sequence[Any], x: Operands, options: Options, *rest: jax.Array
) -> list[jax.Array]:
    """ffi/attention/handlers.h gives the order of the operands."""
    optional = [x.tiles, x.bits, x.reach, *own_labels(x), x.offset, x.key_lengths, x.bias, x.slopes, x.seeds]
    settings = {
        "scale": np.float32(options.scale),
        "cap": np.float32(options.cap),
        "dropped": np.int64(options.dropped),
        "length": np.int32(options.length),
        "given": np.int32(sum(1 << i for i, operand in enumerate(optional) if operand is not None)),
        "portable": options.backend == "portable",
    }
    return list(
        call(f"attention_{name}", results, *x[:3], *rest, *jax.tree.leaves(optional), settings=settings)
    )
