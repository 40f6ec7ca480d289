"""The conversions as primitives. Gather and expand are linear, and each is the other's transpose."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import broadcast_for_handlers, call
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.primitive import Aval, Operation, linear_jvp, linear_transpose, result_like, to_front
from jaxsparse._src.core.sharding import Rule, leading
from jaxsparse._src.formats.bitmap import layout


def pattern_operands(bits: jax.Array, offsets: jax.Array, batch: tuple[int, ...]) -> list[jax.Array]:
    return [broadcast_for_handlers(bits, 2, batch), broadcast_for_handlers(offsets, 1, batch)]


def expand_on(
    platform: str | None, values: jax.Array, bits: jax.Array, offsets: jax.Array, k: int
) -> jax.Array:
    reference = functools.partial(layout.expand, k=k)
    shape = *values.shape[:-1], k, bits.shape[-1]
    return _convert("expand", reference, platform, values, bits, offsets, values.shape[:-1], shape)


def gather_on(
    platform: str | None, dense: jax.Array, bits: jax.Array, offsets: jax.Array, nse: int
) -> jax.Array:
    reference = functools.partial(layout.gather, nse=nse)
    return _convert(
        "gather", reference, platform, dense, bits, offsets, dense.shape[:-2], (*dense.shape[:-2], nse)
    )


def _convert(
    name: str,
    reference: Callable[..., jax.Array],
    platform: str | None,
    source: jax.Array,
    bits: jax.Array,
    offsets: jax.Array,
    batch: tuple[int, ...],
    shape: tuple[int, ...],
) -> jax.Array:
    """Runs our custom call if that serves these operands, and else the reference on each matrix."""
    if 0 in (*source.shape, *shape):
        return spoil(jnp.zeros(shape, source.dtype), layout.is_broken(bits, offsets, 0) & (bits.size > 0))
    moved = source.astype(jnp.int8) if source.dtype == bool else source
    if moved.dtype in (*dtypes.NATIVE, jnp.int32) and native.available(platform):
        operands = moved, *pattern_operands(bits, offsets, batch)
        return call(f"bitmap_{name}", [(shape, moved.dtype)], *operands)[0].astype(source.dtype)
    own = bits.shape[:-2]
    shared = [i for i, size in enumerate(own) if size == 1]
    for i in reversed(range(len(batch))):
        mapped = 0 if i < len(own) and i not in shared else None
        reference = jax.vmap(reference, (0, mapped, mapped))
    return reference(source, jnp.squeeze(bits, shared), jnp.squeeze(offsets, shared))


def _names(source_ndim: int) -> Callable[..., Rule]:
    """Shards the batch alone."""

    def rule(source: Aval, bits: Aval, offsets: Aval, **_: Any) -> Rule:
        batch, own = leading(source, source_ndim), leading(offsets, 1)
        return Rule(
            [(*batch, *[None] * source_ndim), (*own, None, None), (*own, None)],
            [(*batch, *[None] * (3 - source_ndim))],
        )

    return rule


# gather(dense, bits, offsets, nse=)
gather: Operation = Operation(
    "bitmap_gather",
    abstract=lambda dense, bits, offsets, nse: result_like(dense, (*dense.shape[:-2], nse), dense.dtype),
    names=_names(2),
    lower=gather_on,
    batch=lambda operands, dims, nse: (gather(*to_front(operands, dims, [1, 2]), nse=nse), 0),
    jvp=linear_jvp(lambda *operands, nse: gather(*operands, nse=nse)),
    transpose=linear_transpose(lambda ct, dense, *index, nse: expand(ct, *index, k=dense.shape[-2])),
)

# expand(values, bits, offsets, k=)
expand: Operation = Operation(
    "bitmap_expand",
    abstract=lambda values, bits, offsets, k: result_like(
        values, (*values.shape[:-1], k, bits.shape[-1]), values.dtype
    ),
    names=_names(1),
    lower=expand_on,
    batch=lambda operands, dims, k: (expand(*to_front(operands, dims, [1, 2]), k=k), 0),
    jvp=linear_jvp(lambda *operands, k: expand(*operands, k=k)),
    transpose=linear_transpose(lambda ct, values, *index, k: gather(ct, *index, nse=values.shape[-1])),
)
