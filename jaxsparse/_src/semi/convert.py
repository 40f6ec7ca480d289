"""The conversions as primitives. Gather and expand are linear, and each is the other's transpose."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxsparse._src.core import dtypes, native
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
from jaxsparse._src.semi import custom_calls, layout, tiles


def pack(dense: jax.Array) -> list[jax.Array]:
    """The values and meta of the two largest magnitudes in each group."""
    return bind(pack_p, dense)


def gather(dense: jax.Array, meta: jax.Array) -> jax.Array:
    return bind(gather_p, dense, meta)


def expand(values: jax.Array, meta: jax.Array, k: int) -> jax.Array:
    return bind(expand_p, values, meta, k=k)


def sparsify(dense: jax.Array) -> list[jax.Array]:
    """`tiles.sparsify`, on sides that are multiples of 16."""
    return bind(sparsify_p, dense)


def turn(values: jax.Array, meta: jax.Array, meta_t: jax.Array) -> jax.Array:
    """`tiles.turn`, on operands with the same batch dimensions. It has no derivative."""
    return bind(turn_p, values, meta, meta_t)


def converter(platform: str | None, array: jax.Array, reference: ModuleType = layout) -> ModuleType:
    """Whichever of the custom calls and the reference serves this array."""
    ours = array.dtype in dtypes.FLOATS and 0 not in array.shape and native.available(platform)
    return custom_calls if ours else reference


def _stored(dense: Aval, rows_per_word: int, dtype: Any) -> Aval:
    *batch, k, n = dense.shape
    return result_like(dense, (*batch, rows_per_word * layout.words(k), n), dtype)


def _batch(operands: Sequence[jax.Array], dims: Dims) -> list[jax.Array]:
    size = mapped_size(operands, dims)
    return [to_front(operands[0], dims[0], size), *index_to_front(operands[1:], dims[1:], size)]


def _pack_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[list[jax.Array], list[Any]]:
    values, meta = pack(*primals)
    return [values, meta], _tangents(tangents[0], meta)


def _sparsify_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[list[jax.Array], list[Any]]:
    _, meta, _, meta_t = results = sparsify(*primals)
    return results, _tangents(tangents[0], meta) + _tangents(tangents[0].mT, meta_t)


def _tangents(dense: jax.Array, meta: jax.Array) -> list[Any]:
    return [gather(dense, meta), ad.Zero(jax.typeof(meta).to_tangent_aval())]


def _packed(dense: Aval) -> list[Aval]:
    return [_stored(dense, 8, dense.dtype), _stored(dense, 1, jnp.uint16)]


def _transposed(dense: Aval) -> Aval:
    return result_like(dense, (*dense.shape[:-2], dense.shape[-1], dense.shape[-2]), dense.dtype)


def _turn_batch(operands: Sequence[jax.Array], dims: Dims) -> tuple[jax.Array, int]:
    size = mapped_size(operands, dims)
    return turn(*(to_front(array, dim, size) for array, dim in zip(operands, dims, strict=True))), 0


pack_p = define(
    "jaxsparse_semi_pack",
    abstract=_packed,
    lower=lambda platform, dense: converter(platform, dense).pack(dense),
    batch=lambda operands, dims: (pack(*_batch(operands, dims)), (0, 0)),
    multiple_results=True,
)
ad.primitive_jvps[pack_p] = _pack_jvp

gather_p = define(
    "jaxsparse_semi_gather",
    abstract=lambda dense, meta: _stored(dense, 8, dense.dtype),
    lower=lambda platform, dense, meta: converter(platform, dense).gather(dense, meta),
    batch=lambda operands, dims: (gather(*_batch(operands, dims)), 0),
)
ad.defjvp(gather_p, lambda tangent, dense, meta: gather(tangent, meta), None)
ad.primitive_transposes[gather_p] = lambda ct, dense, meta: [
    expand(ad.instantiate_zeros(ct), meta, dense.aval.shape[-2]),
    None,
]

expand_p: Primitive = define(
    "jaxsparse_semi_expand",
    abstract=lambda values, meta, k: result_like(
        values, (*values.shape[:-2], k, values.shape[-1]), values.dtype
    ),
    lower=lambda platform, values, meta, k: converter(platform, values).expand(values, meta, k),
    batch=lambda operands, dims, k: (bind(expand_p, *_batch(operands, dims), k=k), 0),
)
ad.defjvp(expand_p, lambda tangent, values, meta, k: expand(tangent, meta, k), None)
ad.primitive_transposes[expand_p] = lambda ct, values, meta, k: [gather(ad.instantiate_zeros(ct), meta), None]

sparsify_p = define(
    "jaxsparse_semi_sparsify",
    abstract=lambda dense: _packed(dense) + _packed(_transposed(dense)),
    lower=lambda platform, dense: converter(platform, dense, tiles).sparsify(dense),
    batch=lambda operands, dims: (sparsify(*_batch(operands, dims)), (0, 0, 0, 0)),
    multiple_results=True,
)
ad.primitive_jvps[sparsify_p] = _sparsify_jvp

turn_p = define(
    "jaxsparse_semi_turn",
    abstract=lambda values, meta, meta_t: result_like(
        values, (*values.shape[:-2], 8 * meta_t.shape[-2], meta_t.shape[-1]), values.dtype
    ),
    lower=lambda platform, values, *metas: converter(platform, values, tiles).turn(values, *metas),
    batch=_turn_batch,
)
