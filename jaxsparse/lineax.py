"""Sparse matrices as operators for Lineax's solvers. Only this module needs Lineax."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

try:
    import equinox
    import lineax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jaxsparse.lineax needs Lineax: pip install 'jaxsparse[lineax]'") from error

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import SparseMatrix

__all__ = ["SparseLinearOperator"]


class SparseLinearOperator(lineax.AbstractLinearOperator):
    """Works like `lineax.MatrixLinearOperator`. Only `as_matrix`, which direct solvers call, expands the matrix.

    Args:
        matrix: A single matrix of any format. `lineax.diagonal` needs a `CSR` or `CSC`.
        tags: What you know of it, such as `lineax.positive_semidefinite_tag`. Nothing checks them.
    """

    matrix: SparseMatrix
    tags: frozenset[object] = equinox.field(static=True)

    def __init__(self, matrix: SparseMatrix, tags: object | Iterable[object] = ()) -> None:
        if not isinstance(matrix, SparseMatrix) or matrix.ndim != 2:
            found = matrix if isinstance(matrix, SparseMatrix) else describe(matrix)
            raise TypeError(f"SparseLinearOperator needs a single sparse matrix, not {found}")
        self.matrix = matrix if jnp.issubdtype(matrix.dtype, jnp.inexact) else matrix.astype(float)
        self.tags = frozenset(tags if isinstance(tags, Iterable) else [tags])

    def mv(self, vector: jax.Array) -> jax.Array:
        return self.matrix._in_order()._dot(vector, sparse_first=True, precision="highest")

    def as_matrix(self) -> jax.Array:
        return self.matrix.to_dense()

    def transpose(self) -> "SparseLinearOperator":
        if lineax.is_symmetric(self):
            return self
        return SparseLinearOperator(self.matrix.T, lineax.transpose_tags(self.tags))

    def in_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.matrix.shape[1:], self.matrix.dtype)

    def out_structure(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.matrix.shape[:1], self.matrix.dtype)


def _is_symmetric(operator: SparseLinearOperator) -> bool:
    tags = {lineax.symmetric_tag, lineax.diagonal_tag}
    if not jnp.issubdtype(operator.matrix.dtype, jnp.complexfloating):
        tags |= {lineax.positive_semidefinite_tag, lineax.negative_semidefinite_tag}
    return bool(operator.tags & tags)


def _has(*tags: object) -> Any:
    return lambda operator: not operator.tags.isdisjoint(tags)


for _function, _rule in {
    lineax.linearise: lambda operator: operator,
    lineax.materialise: lambda operator: operator,
    lineax.conj: lambda operator: SparseLinearOperator(operator.matrix.conj(), operator.tags),
    lineax.diagonal: lambda operator: operator.matrix.diagonal(),
    lineax.tridiagonal: lambda operator: tuple(operator.matrix.diagonal(k) for k in (0, -1, 1)),
    lineax.is_symmetric: _is_symmetric,
    lineax.is_diagonal: _has(lineax.diagonal_tag),
    lineax.is_tridiagonal: _has(lineax.tridiagonal_tag, lineax.diagonal_tag),
    lineax.has_unit_diagonal: _has(lineax.unit_diagonal_tag),
    lineax.is_lower_triangular: _has(lineax.lower_triangular_tag),
    lineax.is_upper_triangular: _has(lineax.upper_triangular_tag),
    lineax.is_positive_semidefinite: _has(lineax.positive_semidefinite_tag),
    lineax.is_negative_semidefinite: _has(lineax.negative_semidefinite_tag),
}.items():
    _function.register(SparseLinearOperator, _rule)
