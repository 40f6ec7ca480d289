"""Sums, extremes and diagonals of a matrix, as dense arrays."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.arguments import as_integer
from jaxsparse._src.core.diagnostics import spoil
from jaxsparse._src.core.dot import dot
from jaxsparse._src.core.dtypes import acc_dtype, identity_of
from jaxsparse._src.core.format import Matrix
from jaxsparse._src.core.indexing import scatter

Axes = int | Sequence[int] | None


def total(matrix: Matrix, axis: Axes, dtype: Any, keepdims: bool, average: bool) -> jax.Array:
    reduce = jnp.mean if average else jnp.sum
    axes, first = _read_axes(matrix, axis)
    if first is None:
        return reduce(matrix.to_dense(), axes, dtype, keepdims=keepdims)
    dtype = jax.eval_shape(lambda values: reduce(values, dtype=dtype), matrix.values).dtype
    acc = dot(
        matrix.values if matrix.dtype == dtype else matrix.values.astype(dtype),
        matrix.pattern,
        jnp.ones(matrix.shape[first], dtype),
        sparse_first=first == -1,
        precision="highest",
        result_dtype=acc_dtype(dtype),
        quiet=True,
    )
    acc = jnp.expand_dims(acc, first).sum(axes, keepdims=keepdims)
    return (acc / float(math.prod(matrix.shape[axis] for axis in axes)) if average else acc).astype(dtype)


def extreme(matrix: Matrix, axis: Axes, keepdims: bool, operation: str) -> jax.Array:
    axes, first = _read_axes(matrix, axis)
    if jnp.issubdtype(matrix.dtype, jnp.complexfloating):
        raise TypeError(f"{operation} needs real values, not {matrix}")
    if any(matrix.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{matrix} has no {operation} along an axis of size 0")
    lines = matrix.to_dense() if first is None else _extreme_of_lines(matrix, first, operation)
    return getattr(lines, operation)(axes, keepdims=keepdims)


def diagonal(matrix: Matrix, k: Any) -> jax.Array:
    matrix._check()
    return _diagonal(matrix, as_integer(k, "k", "diagonal"))


def _read_axes(matrix: Matrix, axis: Axes) -> tuple[tuple[int, ...], int | None]:
    """Returns the axes, and one of them that is -2 or -1, if any is."""
    matrix._check()
    every = range(matrix.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    given = [as_integer(each, "an axis", "a reduction") for each in every]
    axes = np.lib.array_utils.normalize_axis_tuple(given, matrix.ndim)
    return axes, next((side for side in (-2, -1) if matrix.ndim + side in axes), None)


@jax.jit(static_argnums=(1, 2))
def _extreme_of_lines(matrix: Matrix, axis: int, operation: str) -> jax.Array:
    kept = (axis == -2) != matrix.pattern.transposed  # of the stored matrix
    count, dtype = matrix.pattern.stored_shape[kept], acc_dtype(matrix.dtype)

    def reduce(pattern: Any, values: jax.Array) -> jax.Array:
        lines, distinct = pattern.places()[kept], pattern.without_repeats(jnp.ones(len(values), jnp.int32))
        full = scatter(jnp.zeros(count, jnp.int32), lines, distinct, "add") == matrix.shape[axis]
        start = jnp.where(full, identity_of(operation, dtype), jnp.zeros((), dtype))
        return scatter(start, lines, pattern.totalled(values).astype(dtype), operation)

    lines = matrix.pattern.over_batch(reduce, matrix.ndim - 2, matrix.values)
    return jnp.expand_dims(spoil(lines.astype(matrix.dtype), matrix.pattern.broken()), axis)


@jax.jit(static_argnums=1)
def _diagonal(matrix: Matrix, k: int) -> jax.Array:
    (height, width), k = matrix.pattern.stored_shape, -k if matrix.pattern.transposed else k
    length = min(height + min(k, 0), width - max(k, 0))
    if length <= 0:
        return jnp.zeros((*matrix.shape[:-2], 0), matrix.dtype)

    def pick(pattern: Any, values: jax.Array) -> jax.Array:
        rows, columns = pattern.places()
        at = jnp.where((columns - rows == k) & (rows < height), jnp.minimum(rows, columns), length)
        zeros = jnp.zeros(length, acc_dtype(values.dtype))
        return scatter(zeros, at, values.astype(zeros.dtype), "add")

    entries = matrix.pattern.over_batch(pick, matrix.ndim - 2, matrix.values)
    return spoil(entries.astype(matrix.dtype), matrix.pattern.broken())
