"""Listing entries by row, as a primitive: XLA's sort is fast on a GPU, and ours on a CPU."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import native
from jaxsparse._src.core.primitive import Aval, Operation, result_like, to_front
from jaxsparse._src.core.residence import on_host
from jaxsparse._src.core.sharding import Rule, leading
from jaxsparse._src.formats.csr import custom_calls


def sort_entries(rows: jax.Array, columns: jax.Array | None, height: int) -> list[jax.Array]:
    """Sorts int32 `[..., entries]` stably by row and then by any column. Returns the order and its indptr.

    Padding has the row `height`, and one column.
    """
    if not on_host(rows, columns):
        return _sort(*map(jnp.asarray, [rows] if columns is None else [rows, columns]), height=height)
    order, indptr = np.empty(rows.shape, np.int32), np.empty((*rows.shape[:-1], height + 1), np.int32)
    for at in np.ndindex(rows.shape[:-1]):
        keys = (np.ascontiguousarray(key[at]) for key in (rows, rows if columns is None else columns))
        native.cpu.csr_sort(*keys, order[at], indptr[at])
    return [order, indptr]  # type: ignore[list-item]


def _abstract(rows: Aval, *columns: Aval, height: int) -> list[Aval]:
    return [result_like(rows, (*rows.shape[:-1], size), jnp.int32) for size in (rows.shape[-1], height + 1)]


def _lower(platform: str | None, *keys: jax.Array, height: int) -> Sequence[jax.Array]:
    if 0 in keys[0].shape:
        return [keys[0], jnp.zeros((*keys[0].shape[:-1], height + 1), jnp.int32)]
    if platform == "cpu":
        return custom_calls.sort(keys[0], keys[-1], height)
    if keys[0].ndim > 1:
        return jax.vmap(functools.partial(_lower, platform, height=height))(*keys)
    # One key at a time, which is what XLA has a radix sort for.
    rows, order = jax.lax.sort_key_val(keys[-1], jnp.arange(len(keys[0]), dtype=jnp.int32))
    if len(keys) > 1:
        rows, order = jax.lax.sort_key_val(keys[0][order], order)
    indptr = jnp.searchsorted(rows, jnp.arange(height + 1, dtype=jnp.int32), method="scan_unrolled")
    return [order, indptr.astype(jnp.int32)]


def _names(*keys: Aval, height: int) -> Rule:
    names = (*leading(keys[0], 1), None)
    return Rule([names] * len(keys), [names, names])


_sort: Operation = Operation(
    "csr_sort",
    abstract=_abstract,
    names=_names,
    lower=_lower,
    batch=lambda keys, dims, height: (_sort(*to_front(keys, dims), height=height), (0, 0)),
    multiple_results=True,
)
