"""The conversions as primitives. Gather and expand are linear, and each is the other's transpose."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.primitive import Aval, Operation, linear_jvp, linear_transpose, result_like, to_front
from jaxsparse._src.core.sharding import Names, Rule, leading
from jaxsparse._src.formats.semi import custom_calls, layout, tiles


def converter(platform: str | None, array: jax.Array, reference: ModuleType = layout) -> ModuleType:
    """Chooses our custom calls if they serve this array, and else the reference."""
    ours = array.dtype in dtypes.FLOATS and 0 not in array.shape and native.available(platform)
    return custom_calls if ours else reference


def _stored(dense: Aval, rows_per_word: int, dtype: Any) -> Aval:
    *batch, k, n = dense.shape
    return result_like(dense, (*batch, rows_per_word * layout.words(k), n), dtype)


def _expanded(values: Aval, meta: Aval, pad: int) -> Aval:
    *batch, rows, n = values.shape
    return result_like(values, (*batch, 2 * rows - pad, n), values.dtype)


def _transposed_values(values: Aval, meta: Aval, meta_t: Aval) -> Aval:
    return result_like(values, (*values.shape[:-2], 8 * meta_t.shape[-2], meta_t.shape[-1]), values.dtype)


def _side(name: str, size: int) -> str | None:
    """Names a 2:4 side for sharding, unless it has padding and so must be replicated."""
    return None if size % layout.WORD else name


def _names(arrays: Sequence[Aval], *sides: str | None) -> list[Names]:
    return [(*leading(array, 2), *sides) for array in arrays]


def _one_packing(operands: Sequence[Aval], k: int, results: int) -> Rule:
    names = _names(operands, _side("k", k), "n")
    return Rule(names, names[:1] * results)


def _both_ways(array: Aval, k: int, n: int) -> list[Names]:
    """Names the dimensions of the first packing's leaves, and those of the second's."""
    sides = _side("k", k), _side("n", n)
    return _names([array], *sides) + _names([array], *sides[::-1])


def _sparsify_names(dense: Aval) -> Rule:
    first, second = _both_ways(dense, *dense.shape[-2:])
    return Rule([first], [first, first, second, second])


def _transpose_names(values: Aval, meta: Aval, meta_t: Aval) -> Rule:
    first, second = _both_ways(values, meta_t.shape[-1], meta.shape[-1])
    return Rule([first, first, second], [second])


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


# pack(dense): the values and meta of the two largest magnitudes in each group.
pack: Operation = Operation(
    "semi_pack",
    abstract=_packed,
    names=lambda dense: _one_packing([dense], dense.shape[-2], 2),
    lower=lambda platform, dense: converter(platform, dense).pack(dense),
    batch=lambda operands, dims: (pack(*to_front(operands, dims)), (0, 0)),
    jvp=_pack_jvp,
    multiple_results=True,
)

# gather(dense, meta)
gather: Operation = Operation(
    "semi_gather",
    abstract=lambda dense, meta: _stored(dense, 8, dense.dtype),
    names=lambda dense, meta: _one_packing([dense, meta], dense.shape[-2], 1),
    lower=lambda platform, dense, meta: converter(platform, dense).gather(dense, meta),
    batch=lambda operands, dims: (gather(*to_front(operands, dims, [1])), 0),
    jvp=linear_jvp(lambda *operands: gather(*operands)),
    transpose=linear_transpose(lambda ct, dense, meta: expand(ct, meta, pad=-dense.shape[-2] % layout.WORD)),
)

# expand(values, meta, pad=)
expand: Operation = Operation(
    "semi_expand",
    abstract=_expanded,
    names=lambda values, meta, pad: _one_packing([values, meta], -pad, 1),
    lower=lambda platform, values, meta, pad: converter(platform, values).expand(
        values, meta, 2 * values.shape[-2] - pad
    ),
    batch=lambda operands, dims, pad: (expand(*to_front(operands, dims, [1]), pad=pad), 0),
    jvp=linear_jvp(lambda *operands, pad: expand(*operands, pad=pad)),
    transpose=linear_transpose(lambda ct, values, meta, pad: gather(ct, meta)),
)

# sparsify(dense): `tiles.sparsify`, on sides that are multiples of 16.
sparsify: Operation = Operation(
    "semi_sparsify",
    abstract=lambda dense: _packed(dense) + _packed(_transposed(dense)),
    names=_sparsify_names,
    lower=lambda platform, dense: converter(platform, dense, tiles).sparsify(dense),
    batch=lambda operands, dims: (sparsify(*to_front(operands, dims)), (0, 0, 0, 0)),
    jvp=_sparsify_jvp,
    multiple_results=True,
)

# transpose(values, meta, meta_t): `tiles.transpose`, on operands of one batch shape. It has no derivative.
transpose: Operation = Operation(
    "semi_transpose",
    abstract=_transposed_values,
    names=_transpose_names,
    lower=lambda platform, values, *metas: converter(platform, values, tiles).transpose(values, *metas),
    batch=lambda operands, dims: (transpose(*to_front(operands, dims)), 0),
)
