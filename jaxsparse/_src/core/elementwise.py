"""Functions of a matrix's stored values, which keep its pattern."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import describe, first_true, is_traced
from jaxsparse._src.core.format import Matrix, wrap
from jaxsparse._src.core.indexing import zero_unless
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.core.validity import ensure_valid

TO_CSR = "Convert with jaxsparse.asarray(w, 'csr') first."
_REMEDY = "CSR matrices, which jaxsparse.asarray(w, 'csr') makes, add and multiply at any two patterns."


def map_values(fn: Callable[..., jax.Array], matrix: Matrix, *others: Matrix) -> Matrix:
    for other in others:
        _check_alike(matrix, other)
    others = tuple(other._plain() for other in others)
    batch = jnp.broadcast_shapes(matrix.shape[:-2], *(other.shape[:-2] for other in others))
    rest = [other._broadcast(batch) for other in others]
    result = _map_live(fn, matrix._broadcast(batch), *(other.values for other in rest))
    for mine, theirs in zip(others, rest, strict=True):
        if not share_pattern(matrix, mine):
            result = _at_same_pattern(result, theirs)
    return result


def map_entries(fn: Callable[..., jax.Array], *matrices: Matrix) -> Matrix:
    """Works like `map`, but first makes one entry of those that repeat."""

    def merged(matrix: Matrix) -> Matrix:
        matrix._check()
        values, pattern = matrix.pattern.merged(matrix.values)
        return matrix if values is matrix.values else wrap(values, pattern)

    first, *rest = (merged(matrix._plain()) for matrix in matrices)
    return first.map(fn, *rest)


def share_pattern(a: Matrix, b: Matrix) -> bool:
    """Whether two matrices of one format, orientation and size hold the very same index leaves."""
    return a.ndim == b.ndim and all(map(operator.is_, jax.tree.leaves(a.pattern), jax.tree.leaves(b.pattern)))


def scale(fn: Callable[[Any, Any], jax.Array], matrix: Matrix, other: Any) -> Matrix:
    """Multiplies or divides by a dense operand."""
    if np.ndim(other) == 0:
        return matrix.map(lambda values: fn(values, other))
    dense = jnp.atleast_2d(other)
    try:
        shape = jnp.broadcast_shapes(matrix.shape, dense.shape)
    except (TypeError, ValueError):
        shape = ()
    if shape[-2:] != matrix.pattern.shape:
        raise ValueError(f"{describe(other)} does not broadcast to {matrix}")
    ensure_valid(matrix.pattern, matrix.dtype)
    matrix = matrix._broadcast(shape[:-2])
    dense = jnp.broadcast_to(dense, (*shape[:-2], *dense.shape[-2:]))
    return _map_live(fn, matrix, matrix.pattern.gather(dense.mT if matrix.pattern.transposed else dense))


def power(matrix: Matrix, exponent: Any) -> Matrix:
    if not jnp.isscalar(exponent) or type(exponent) is str:
        raise TypeError(f"the exponent of {matrix} must be a scalar, not {describe(exponent)}")
    if not is_traced(exponent) and exponent == 0:
        raise ValueError(f"{matrix} ** 0 would be ones everywhere. For ones at the stored entries, use map.")

    def raised(values: jax.Array) -> jax.Array:
        """A stored zero stays zero like any other, since formats such as 2:4 store some unasked."""
        if not is_traced(exponent) and exponent.real > 0:
            return values**exponent
        pole = (values == 0) & (exponent.real < 0)
        return jnp.where(pole, 0, jnp.where(pole, 1, values) ** exponent)

    result = map_entries(raised, matrix)
    return (
        failed_whole(result, exponent == 0, "the exponent cannot be checked")
        if is_traced(exponent)
        else result
    )


def failed_whole(matrix: Matrix, bad: jax.Array, unchecked: str) -> Matrix:
    """Spoils every matrix of a batch if one check on traced data failed."""
    return matrix._failed(jnp.broadcast_to(bad, matrix.pattern.batch_shape), unchecked)


def _map_live(fn: Callable[..., jax.Array], matrix: Matrix, *others: jax.Array) -> Matrix:
    arrays = [jnp.asarray(array) for array in (matrix.values, *others)]
    live = matrix.pattern.live(matrix.values.ndim) if matrix.values.size else None
    if live is not None:
        # Zero may be a pole of fn, and 0 * inf would then spoil the gradient of whatever fn closes over.
        # So padding borrows its matrix's first value, if it has one.
        first = (..., *[slice(1)] * matrix.pattern.values_ndim)
        core = range(-matrix.pattern.values_ndim, 0)
        spares = [
            jnp.where(replicate(live, *core)[first], replicate(a, *core)[first], jnp.ones((), a.dtype))
            for a in arrays
        ]
        arrays = [jnp.where(live, a, jax.lax.stop_gradient(b)) for a, b in zip(arrays, spares, strict=True)]
    result = jnp.asarray(fn(*arrays))
    if result.shape != matrix.values.shape:
        raise ValueError(
            f"map needs an elementwise function, but this one made {describe(result)} of {describe(matrix.values)}"
        )
    return matrix.with_values(result if live is None else zero_unless(live, result))


def _check_alike(matrix: Matrix, other: Matrix) -> None:
    if not matrix.pattern.is_like(other.pattern):
        raise ValueError(
            f"{matrix} and {other} differ in format, orientation or shape, so cannot have one pattern. {_REMEDY}"
        )
    if matrix.pattern.values_shape != other.pattern.values_shape:
        raise ValueError(f"{matrix} and {other} need one pattern, but differ in size. {_REMEDY}")


def _at_same_pattern(matrix: Matrix, other: Matrix) -> Matrix:
    """Raises if the patterns differ or, when they are traced, gives NaN for each matrix in which they do."""
    own, their = matrix.pattern.batch_shape, other.pattern.batch_shape
    batch = tuple(max(sizes) for sizes in itertools.zip_longest(own, their, fillvalue=1))
    if 0 in matrix.shape[:-2]:
        return matrix
    with jax.ensure_compile_time_eval():
        mine, theirs = (each.pattern.bare().broadcast_to(batch) for each in (matrix, other))
        differences = dict(
            zip(mine.leaf_names, map(operator.ne, *map(jax.tree.leaves, (mine, theirs))), strict=True)
        )
    traced = []
    for name, differs in differences.items():
        if is_traced(differs):
            traced.append(differs.any(range(len(batch), differs.ndim)))
        elif np.asarray(differs).any():
            place = mine.locate(name, first_true(differs), theirs)
            raise ValueError(f"{matrix} and {other} need one pattern, but differ at {place}. {_REMEDY}")
    if not traced:
        return matrix
    bad = functools.reduce(jnp.logical_or, traced)
    return matrix._failed(bad, f"the patterns of {matrix} and {other} cannot be compared")
