"""Sums and elementwise products of CSR and CSC matrices, at the union and the intersection of their patterns."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.compressed import check_count, search, spread_over, take
from jaxsparse._src.core.elementwise import share_pattern
from jaxsparse._src.core.format import Matrix, wrap
from jaxsparse._src.core.indexing import zero_unless
from jaxsparse._src.core.residence import host_or_jit, is_readable, mapped, namespace, on_host
from jaxsparse._src.formats.csr import host_algebra
from jaxsparse._src.formats.csr.assemble import Entries
from jaxsparse._src.formats.csr.operations import aligned, computed, oriented, standing_for
from jaxsparse._src.formats.csr.pattern import CsrPattern

Operator = Callable[[Any, Any], Any]
_NAMES: dict[Operator, str] = {operator.add: "add", operator.sub: "subtract", operator.mul: "multiply"}


def combine(fn: Operator, a: Matrix, b: Matrix, nse: Any = None) -> Matrix:
    """Applies +, - or *. Operands of one pattern keep it, and traced floats of one format and capacity keep those."""
    if a.shape[-2:] != b.shape[-2:]:
        raise ValueError(f"cannot {_NAMES[fn]} {a} and {b}, whose shapes differ")
    if nse is not None or (a.nse, a.pattern.transposed) != (b.nse, b.pattern.transposed):
        return _at_new_pattern(fn, a, b, nse)
    a._check(), b._check()
    shared = share_pattern(a, b)
    a, b = aligned((a, b), _NAMES[fn])
    if shared:
        return _at_one_pattern(fn, a, b)
    patterns = a.pattern.bare(), b.pattern.bare()
    if all(map(is_readable, jax.tree.leaves(patterns))):
        same = _are_equal(*jax.tree.map(np.asarray, patterns))
        return (_at_one_pattern if same else _at_new_pattern)(fn, a, b)
    if fn is not operator.mul and not jnp.issubdtype(jnp.result_type(a.values, b.values), jnp.inexact):
        return _at_new_pattern(fn, a, b)  # since no NaN could show that the union did not fit
    return _at_traced_patterns(fn, a, b)


@jax.jit(inline=True, static_argnums=0)
def _at_traced_patterns(fn: Operator, a: Matrix, b: Matrix) -> Matrix:
    def in_same_capacity(a: Matrix, b: Matrix) -> Matrix:
        result = _at_new_pattern(fn, a, b, a.nse)
        return result.with_transpose() if a.pattern.has_transpose else result

    same = _are_equal(a.pattern, b.pattern)
    return jax.lax.cond(same, functools.partial(_at_one_pattern, fn), in_same_capacity, a, b)


def _are_equal(a: CsrPattern, b: CsrPattern) -> Any:
    if on_host(a, b) and not np.array_equal(a.indptr, b.indptr):
        return False
    return (a.indptr == b.indptr).all() & ((a.indices == b.indices) | ~a.live(a.indices.ndim)).all()


def _at_one_pattern(fn: Operator, a: Matrix, b: Matrix) -> Matrix:
    if fn is operator.mul:
        factors = jnp.stack([a.values, b.values], -2)  # which then share the work on their pattern
        merged, pattern = a.pattern.merged(factors)
        return wrap(_elementwise(fn, pattern, merged[..., 0, :], merged[..., 1, :]), pattern)
    return a.with_values(_elementwise(fn, a.pattern, a.values, b.values))


@jax.jit(inline=True, static_argnums=0)
def _elementwise(fn: Operator, pattern: CsrPattern, a: jax.Array, b: jax.Array) -> jax.Array:
    return fn(pattern.cleared(a), pattern.cleared(b))


def _at_new_pattern(fn: Operator, a: Matrix, b: Matrix, nse: Any = None) -> Matrix:
    dtype = jnp.result_type(a.values, b.values)
    if fn is operator.sub and dtype == jnp.bool_:
        raise TypeError(f"cannot subtract the booleans of {a} and {b}. Use astype first.")

    def apply(first: Matrix, second: Matrix) -> Matrix:
        first, second = (
            m if m.dtype == dtype else wrap(m.values.astype(dtype), m.pattern) for m in (first, second)
        )
        if fn is operator.mul:
            return _intersection(first, second)
        return _union(first, wrap(-second.values, second.pattern) if fn is operator.sub else second)

    result = computed(apply, (a, b), _NAMES[fn], nse)
    return standing_for(result, a)


def _union(a: Matrix, b: Matrix) -> Matrix:
    check_count(a.nse + b.nse)
    if host_algebra.takes(a, b):
        return host_algebra.add(a, oriented(b, a.pattern.transposed))
    entries = Entries.joined([Entries.of(a), Entries.of(b)])
    return entries.assembled(a.pattern.shape, a.pattern.transposed, add_repeats=True)


def _intersection(a: Matrix, b: Matrix) -> Matrix:
    """Looks the entries of the smaller up in the larger."""
    few, many = (a, b) if a.nse <= b.nse else (b, a)
    entries = Entries.of(few)
    place, found = _search(many.pattern, *entries[:2][:: -1 if many.pattern.transposed else 1])
    entries = entries.only(found)
    kept = spread_over(entries.live, few.values.ndim)
    factors = entries.values, take(many.pattern.totalled(many.values), place)
    values = zero_unless(kept, factors[0]) * zero_unless(kept, factors[1])
    return entries._replace(values=values).assembled(a.pattern.shape, a.pattern.transposed, add_repeats=True)


@host_or_jit()
def _search(pattern: CsrPattern, rows: Any, columns: Any) -> tuple[Any, Any]:
    if rows.ndim > 1:
        return mapped(_search, pattern, rows, columns)
    if namespace(pattern, rows) is not np:
        return search(pattern, rows, columns)
    own, wanted = (
        lines.astype(np.int64) << 32 | indices for lines, indices in (pattern.places(), (rows, columns))
    )
    place = np.searchsorted(own, wanted)
    return place, (place < len(own)) & (take(own, place) == wanted)  # type: ignore[arg-type]
