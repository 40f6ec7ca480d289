"""The product of two CSR or CSC matrices (SpGEMM).

Each entry `a[i, k]` makes a term with each entry of row `k` of `b`. Concrete patterns are multiplied on the host.
Under XLA a loop takes the terms in chunks, since their number is not static, and can be far above that of the results.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.compressed import lines_of, resized, search, take
from jaxsparse._src.core.dot import choose_dtypes
from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.core.format import Matrix, wrap
from jaxsparse._src.core.indexing import scatter
from jaxsparse._src.core.residence import on_host
from jaxsparse._src.core.trilinear import trilinear
from jaxsparse._src.formats.csr import host_algebra
from jaxsparse._src.formats.csr.assemble import arrange, with_room
from jaxsparse._src.formats.csr.operations import computed, oriented, read_capacity
from jaxsparse._src.formats.csr.pattern import CsrPattern

_FEWEST_TERMS, _MOST_TERMS = 1 << 10, 1 << 28  # in a chunk


def multiply(a: Matrix, b: Matrix, nse: Any = None, result_dtype: Any = None) -> Matrix:
    """Computes `a @ b`, in the format of `a`."""
    name, nse = f"{a} @ {b}", read_capacity(nse, "matmul")
    if a.shape[-1] != b.shape[-2]:
        raise TypeError(f"cannot compute {name}: {a.shape[-1]} columns do not meet {b.shape[-2]} rows")
    dtype, result_dtype = choose_dtypes(a.values, b.values, result_dtype, name)

    def by_rows(a: Matrix, b: Matrix) -> Matrix:
        a, b = (oriented(wrap(m.values.astype(acc_dtype(dtype)), m.pattern), False) for m in (a, b))
        if host_algebra.takes(a, b):
            return host_algebra.multiply(a, b, result_dtype, name)
        if on_host(a.pattern, b.pattern):
            pattern = _pattern_on_host(a.pattern, b.pattern, name)
        else:
            pattern = _traced_pattern(a.pattern, b.pattern, _bound(a, b, name) if nse is None else nse)
        lists = jax.tree.leaves((a.pattern, b.pattern, with_room(pattern, pattern.nse)))
        values = _terms(*map(jnp.asarray, (a.values, b.values, *lists)), wanted=2, shape=(pattern.nse,))
        return wrap(values.astype(result_dtype), pattern)

    return computed(
        (lambda a, b: by_rows(b.mT, a.mT).mT) if a.pattern.transposed else by_rows, (a, b), "matmul", nse
    )


def _bound(a: Matrix, b: Matrix, name: str) -> int:
    """Gives a capacity where one factor only scales or moves the other's entries, as a diagonal matrix does."""
    if on_host(b.pattern) and np.diff(b.indptr).max(initial=0) <= 1:
        return a.nse
    if on_host(a.pattern) and np.diff(a.pattern.by_column()[1]).max(initial=0) <= 1:
        return b.nse
    raise TypeError(f"cannot count the entries of {name} while tracing. Use jaxsparse.matmul(a, b, nse=...).")


def _pattern_on_host(a: CsrPattern, b: CsrPattern, name: str) -> CsrPattern:
    indptr, indices = np.zeros(a.indptr.shape, np.int32), {}
    for at in np.ndindex(*a.batch_shape) if 0 not in (*a.shape, *b.shape) else ():
        pair = (wrap(np.zeros(p.nse, np.float32), p.map_index(operator.itemgetter(at))) for p in (a, b))
        product = host_algebra.multiply(*pair, np.float32, name)  # type: ignore[call-arg]
        indptr[at], indices[at] = product.indptr, product.indices
    padded = np.zeros((*a.batch_shape, indptr.max(initial=0)), np.int32)
    for at, own in indices.items():
        padded[at][: len(own)] = own
    return CsrPattern(indices=padded, indptr=indptr, columns=b.columns)  # type: ignore[arg-type]


@jax.jit(static_argnums=2)
def _traced_pattern(a: CsrPattern, b: CsrPattern, nse: int) -> CsrPattern:
    """Merges each chunk into the first `nse` entries so far. If they overflow, the indptr ends above `nse`."""
    if a.batch_shape:
        return jax.vmap(lambda a, b: _traced_pattern(a, b, nse))(a, b)
    shape, rows = (a.shape[0], b.columns), lines_of(a.indptr, a.nse)

    def merge(so_far: CsrPattern, of_a: jax.Array, of_b: jax.Array, live: jax.Array) -> CsrPattern:
        old, new = (*so_far.places(), so_far.live(1)), (take(rows, of_a), take(b.indices, of_b), live)
        lines, indices, kept = map(jnp.concatenate, zip(old, new, strict=True))
        merged = arrange(lines, indices, kept, shape, True).pattern
        indptr = merged.indptr.at[-1].max(so_far.indptr[-1])
        return CsrPattern(indices=merged.indices[:nse], indptr=indptr, columns=b.columns)

    indices, indptr = jnp.zeros(nse, jnp.int32), jnp.zeros(shape[0] + 1, jnp.int32)
    return _fold_terms(merge, CsrPattern(indices=indices, indptr=indptr, columns=b.columns), a, b, nse)


def _fold_terms(fn: Callable[..., Any], start: Any, a: CsrPattern, b: CsrPattern, nse: int) -> Any:
    """Folds `fn(state, entries of a, entries of b, live)` over chunks of the terms, for a result of this capacity."""
    size = min(max(_FEWEST_TERMS, nse, a.nse), _MOST_TERMS)
    count, slots = a.indptr[-1].clip(0, a.nse), jnp.arange(size, dtype=jnp.int32)
    sound = ~(a.broken() | b.broken())  # or the loop might take very long
    lengths = resized(jnp.where(a.live(1) & sound, take(jnp.diff(b.indptr), a.indices), 0), a.nse + size)

    def step(state: Any) -> Any:
        first, done, folded = state  # so many terms of the first entry were in earlier chunks
        window = jax.lax.dynamic_slice_in_dim(lengths, first, size) - jnp.where(slots == 0, done, 0)
        ends = jnp.minimum(window, size + 1).cumsum(
            dtype=jnp.int32
        )  # which wraps only after it has passed size
        whole = jnp.where((ends > size).any(), jnp.argmax(ends > size), size).astype(jnp.int32)
        indptr = jnp.concatenate([-done[None], jnp.where(slots < whole, ends, size)])
        entries = lines_of(indptr, size)
        of_b = take(b.indptr, take(a.indices, first + entries)) + slots - take(indptr, entries)
        folded = fn(folded, first + entries, of_b, entries < size)
        return first + whole, jnp.where(whole < size, size - indptr[whole], 0), folded

    return jax.lax.while_loop(lambda state: state[0] < count, step, (jnp.int32(0), jnp.int32(0), start))[2]


def _lower(platform: str | None, *arrays: jax.Array, wanted: int, shape: tuple[int]) -> jax.Array:
    """The roles are the values of `a`, of `b` and of the product, and the indices are their three patterns."""
    first, second, *lists = arrays
    if not (first.size and second.size and shape[0]):
        return jnp.zeros((*first.shape[:-1], *shape), first.dtype)
    widths = lists[3].shape[-1] - 1, 2**31 - 1, 2**31 - 1
    a, b, c = (
        CsrPattern(indices=indices, indptr=indptr, columns=width).broadcast_to(first.shape[:-1])
        for indices, indptr, width in zip(lists[::2], lists[1::2], widths, strict=True)
    )

    def compute(
        a: CsrPattern, b: CsrPattern, c: CsrPattern, first: jax.Array, second: jax.Array
    ) -> jax.Array:
        rows = lines_of(a.indptr, a.nse)

        def add(acc: jax.Array, of_a: jax.Array, of_b: jax.Array, live: jax.Array) -> jax.Array:
            of_c, found = search(c, take(rows, of_a), take(b.indices, of_b))
            places = [of_a, of_b, of_c]
            target = jnp.where(live & found, places.pop(wanted), len(acc))
            terms = take(first, places[0]) * take(second, places[1])
            return scatter(acc, target, terms, "add")

        return _fold_terms(add, jnp.zeros(shape, first.dtype), a, b, c.nse)

    return functools.reduce(lambda fn, _: jax.vmap(fn), first.shape[:-1], compute)(a, b, c, first, second)


_terms = trilinear("csr_terms", (1, 1, 1), _lower)
