"""Primitives for the largest or smallest term `a[i, j] * x[j, t]` of each row of a CSR matrix.

The first also gives the entry that won each result. With those winners fixed, the result is a sum of products again,
whose derivatives need no array of entries times tokens. Values are `[..., nse]` and x is `[..., columns, tokens]`,
with one dtype and the same batch dimensions.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxsparse._src.core import native
from jaxsparse._src.core.compressed import CHUNK_ELEMENTS, in_chunks
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.dtypes import identity_of
from jaxsparse._src.core.indexing import clipped, scatter, zero_unless
from jaxsparse._src.core.primitive import Aval, Dims, Operation, result_like, to_front
from jaxsparse._src.core.sharding import Rule, leading
from jaxsparse._src.core.trilinear import trilinear, zero_tangent
from jaxsparse._src.formats.csr import custom_calls
from jaxsparse._src.formats.csr.pattern import CsrPattern

_VALUES, _X, _RESULT = range(3)  # the roles


def extremes(
    values: jax.Array, pattern: CsrPattern, x: jax.Array, operation: str, backend: str | None
) -> jax.Array:
    """`operation` is "max" or "min". An empty row gives zeros."""
    leaves, structure = jax.tree.flatten(pattern)
    return _extremes(values, x, *leaves, operation=operation, structure=structure, backend=backend)[0]


def _target(platform: str | None, backend: str | None, dtype: Any) -> custom_calls.Target | None:
    if dtype in (jnp.float32, jnp.float64) and native.serves(platform, backend):
        return custom_calls.Target(str(platform), backend == "portable")
    return None


def _reference(operation: str, pattern: CsrPattern, values: jax.Array, x: jax.Array) -> list[jax.Array]:
    (height, width), tokens = pattern.shape, x.shape[1]
    numbered = *pattern.places(), jnp.arange(pattern.nse, dtype=jnp.int32)
    chunks = in_chunks(max(height + width, CHUNK_ELEMENTS // tokens), numbered, height, values)

    def step(best: Any, chunk: Any) -> Any:
        (old, winners), (rows, columns, entries, weights) = best, chunk
        terms = weights[:, None] * x[clipped(columns, width)]
        new = scatter(old, rows, terms, operation)
        wins = (terms == new[clipped(rows, height)]) | (terms != terms)
        winners = jnp.where((new == old) | (old != old), winners, pattern.nse)
        return (new, scatter(winners, rows, jnp.where(wins, entries[:, None], pattern.nse), "min")), None

    start = (
        jnp.full((height, tokens), identity_of(operation, x.dtype)),
        jnp.full((height, tokens), pattern.nse, jnp.int32),
    )
    result, winners = jax.lax.scan(step, start, chunks)[0]
    found = winners < pattern.nse
    return [spoil(zero_unless(found, result), pattern.broken()), jnp.where(found, winners, -1)]


def _lower(
    platform: str | None,
    values: jax.Array,
    x: jax.Array,
    *leaves: jax.Array,
    operation: str,
    structure: Any,
    backend: Any,
) -> list[jax.Array]:
    pattern = structure.unflatten(leaves)
    if target := _target(platform, backend, x.dtype):
        return custom_calls.extremes(target, x, values, pattern.indptr, pattern.indices, operation == "min")
    return pattern.over_batch(functools.partial(_reference, operation), x.ndim - 2, values, x)


def _lower_winners(
    platform: str | None,
    *arrays: jax.Array,
    wanted: int,
    shape: tuple[int, ...],
    structure: Any,
    backend: Any,
) -> jax.Array:
    first, second, winners, *leaves = arrays
    pattern, target = structure.unflatten(leaves), _target(platform, backend, first.dtype)
    if target and wanted == _X:
        indices, indptr, order = pattern.by_column()
        return custom_calls.winners_spmm(target, second, first, indptr, indices, order, winners)
    if target and wanted == _VALUES:
        return custom_calls.sddmm(
            target, second, first, pattern.indptr, pattern.indices, first.dtype, winners
        )

    def compute(pattern: CsrPattern, first: jax.Array, second: jax.Array, winners: jax.Array) -> jax.Array:
        entries, tokens = clipped(winners, pattern.nse), jnp.arange(winners.shape[1])[None]
        places = [entries, (clipped(pattern.indices[entries], pattern.columns), tokens), ...]
        at = places.pop(wanted)
        terms = zero_unless(winners >= 0, first[places[0]] * second[places[1]])
        return spoil(
            terms if at is ... else jnp.zeros(shape, terms.dtype).at[at].add(terms), pattern.broken()
        )

    return pattern.over_batch(compute, winners.ndim - 2, first, second, winners)


def _abstract(values: Aval, x: Aval, indices: Aval, indptr: Aval, *_: Aval, **params: Any) -> list[Aval]:
    return [
        result_like(x, (*x.shape[:-2], indptr.shape[-1] - 1, x.shape[-1]), dtype)
        for dtype in (x.dtype, jnp.int32)
    ]


def _names(values: Aval, x: Aval, *leaves: Aval, **params: Any) -> Rule:
    dense = (*leading(x, 2), None, "tokens")
    return Rule(
        [(*leading(values, 1), None), dense, *((*leading(leaf, 1), None) for leaf in leaves)], [dense, dense]
    )


def _batch(operands: Sequence[jax.Array], dims: Dims, **params: Any) -> Any:
    return _extremes(*to_front(operands, dims, range(2, len(operands))), **params), (0, 0)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], operation: str, **params: Any) -> Any:
    (values, x, *leaves), (result, winners) = primals, _extremes(*primals, operation=operation, **params)
    first, *rest = (
        _at_winners(*pair, winners, *leaves, wanted=_RESULT, shape=result.shape[-2:], **params)
        for pair in ((tangents[0], x), (values, tangents[1]))
        if not any(isinstance(each, ad.Zero) for each in pair)
    )
    return (result, winners), (sum(rest, first), zero_tangent(winners))


_extremes: Operation = Operation(
    "csr_extremes",
    abstract=_abstract,
    names=_names,
    lower=_lower,
    batch=_batch,
    jvp=_jvp,
    multiple_results=True,
)
_at_winners = trilinear("csr_winners", (1, 2, 2, 2), _lower_winners)
