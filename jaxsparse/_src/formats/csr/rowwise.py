"""Primitives for the softmax and the totals of the rows into which an `indptr` divides a list.

Giving each entry its row's total is linear and its own transpose, and the softmax's derivative needs nothing else.
The batch dimensions of `indptr` start those of `values`. Padding becomes zero.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.compressed import add_at, is_live, lines_of, spread_over
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.primitive import (
    Aval,
    Dims,
    Operation,
    linear_jvp,
    linear_transpose,
    result_like,
    to_front,
)
from jaxsparse._src.core.sharding import Rule, leading
from jaxsparse._src.formats.csr import custom_calls

_STRETCH = 128


def _reference(values: jax.Array, indptr: jax.Array, only_totals: bool) -> jax.Array:
    if values.ndim > 1:
        indptr = jnp.broadcast_to(spread_over(indptr, values.ndim), (*values.shape[:-1], indptr.shape[-1]))
        return jax.vmap(functools.partial(_reference, only_totals=only_totals))(values, indptr)
    rows, wide = lines_of(indptr, len(values)), values.astype(dtypes.acc_dtype(values.dtype))
    zeros = jnp.zeros(len(indptr) - 1, wide.dtype)

    def spread(of_rows: jax.Array) -> jax.Array:
        return of_rows.at[rows].get(mode="fill", fill_value=0)

    def row_totals(terms: jax.Array) -> jax.Array:
        """Sums each row in two stages, since a long row would lose bits to one chain of additions."""
        stretch = rows + jnp.arange(len(rows), dtype=rows.dtype) // _STRETCH
        count = len(indptr) + len(rows) // _STRETCH
        owners = jnp.full(count, len(zeros), rows.dtype).at[stretch].min(rows)
        return spread(add_at(zeros, owners, add_at(jnp.zeros(count, terms.dtype), stretch, terms)))

    broken = (indptr[0] != 0) | (indptr[-1] < 0) | (indptr[-1] > len(values))
    if only_totals:
        return spoil(row_totals(wide).astype(values.dtype), broken)
    largest = (zeros + jnp.finfo(wide.dtype).min).at[rows].max(wide, mode="drop")
    weights = jnp.exp(wide - spread(largest))
    total = row_totals(weights)
    return spoil(jnp.where(total == 0, 0, weights / total).astype(values.dtype), broken)


def _names(values: Aval, indptr: Aval, backend: str | None) -> Rule:
    names = [(*leading(array, 1), None) for array in (values, indptr)]
    return Rule(names, names[:1])


def _define(name: str, only_totals: bool, **derivatives: Any) -> Operation:
    def lower(platform: str | None, values: jax.Array, indptr: jax.Array, backend: str | None) -> jax.Array:
        if 0 in values.shape or indptr.shape[-1] == 1:
            return jnp.zeros_like(values)
        if values.dtype not in dtypes.FLOATS or not native.serves(platform, backend):
            return _reference(values, indptr, only_totals)
        target = custom_calls.Target(str(platform), backend == "portable")
        return custom_calls.softmax(target, values, indptr, only_totals)

    def batch(operands: Sequence[jax.Array], dims: Dims, backend: str | None) -> tuple[jax.Array, int]:
        return operation(*to_front(operands, dims, [1]), backend=backend), 0

    def abstract(values: Aval, indptr: Aval, backend: str | None) -> Aval:
        return result_like(values, values.shape, values.dtype)

    operation = Operation(name, abstract=abstract, names=_names, lower=lower, batch=batch, **derivatives)
    return operation


def _softmax_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], backend: str | None) -> Any:
    values, indptr = primals
    result = softmax(values, indptr, backend=backend)
    wide = dtypes.acc_dtype(values.dtype)
    live = is_live(indptr, values.shape[-1], values.ndim)
    weighted = result.astype(wide) * jnp.where(live, ad.instantiate_zeros(tangents[0]), 0).astype(wide)
    return result, (weighted - result.astype(wide) * totals(weighted, indptr, backend=backend)).astype(
        values.dtype
    )


# Each takes (values, indptr, backend=).
softmax = _define("softmax", only_totals=False, jvp=_softmax_jvp)
totals: Operation = _define(
    "row_totals",
    only_totals=True,
    jvp=linear_jvp(lambda *operands, backend: totals(*operands, backend=backend)),
    transpose=linear_transpose(lambda ct, _, indptr, backend: totals(ct, indptr, backend=backend)),
)
