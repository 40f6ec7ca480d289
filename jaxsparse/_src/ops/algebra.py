"""The public functions that make a CSR or CSC matrix of others."""

import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.core.arguments import as_integer, as_sizes
from jaxsparse._src.core.compressed import check_count
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.elementwise import failed_whole
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.subscripts import read_pick
from jaxsparse._src.formats.csr import selection
from jaxsparse._src.formats.csr.assemble import Entries
from jaxsparse._src.formats.csr.combine import combine
from jaxsparse._src.formats.csr.operations import computed
from jaxsparse._src.ops.panels import as_matrix


def add(a: SparseMatrix, b: SparseMatrix, *, nse: int | None = None) -> Any:
    """Computes `a + b`, with a capacity of `nse` if that is given.

    Raises:
        ValueError: `nse` is too small. If a pattern is traced, that matrix's values become NaN instead.

    Examples:
        >>> import jaxsparse
        >>> jaxsparse.add(jaxsparse.eye(3), jaxsparse.eye(3, k=1), nse=8)
        CSR(float32[3,3], nse=8)
    """
    if nse is None and isinstance(a, SparseMatrix):
        return a + b
    return combine(operator.add, algebra_operand(a, "add"), algebra_operand(b, "add"), nse)


def take(a: SparseMatrix, indices: ArrayLike, axis: int = -2, *, nse: int | None = None) -> Any:
    """Takes rows or columns of a `CSR` or `CSC`, in any order and as often as they are listed.

    Works under `jit`, `vmap` and `grad`.

    Args:
        a: The matrix.
        indices: A list of integers. Negative ones count from the end.
        axis: One of the last two.
        nse: The result's capacity, which traced indices need.

    Raises:
        IndexError: An index is out of range. If the indices are traced, the values become NaN instead.
        ValueError: `nse` is too small, with the same exception.

    Examples:
        >>> import jaxsparse
        >>> jaxsparse.take(jaxsparse.diags([1.0, 2.0, 3.0]), [2, 0], 0).to_dense().tolist()
        [[0.0, 0.0, 3.0], [1.0, 0.0, 0.0]]
    """
    a = algebra_operand(a, "take")
    axis = _side(a, axis, "take", "Index the batch with a[indices].")
    pick, bad = read_pick(indices, a.shape[axis], a.ndim + axis)
    if not isinstance(pick, range) and pick.ndim != 1:
        raise ValueError(f"take needs a list of indices, not {describe(pick)}")
    result = selection.along(a, pick, axis, nse)
    return result if bad is None else failed_whole(result, bad, f"the indices into {a} cannot be checked")


def tril(a: SparseMatrix, k: int = 0) -> Any:
    """Keeps the entries of a `CSR` or `CSC` on and below diagonal `k`. Works under `jit`, `vmap` and `grad`."""
    return selection.triangle(algebra_operand(a, "tril"), as_integer(k, "k", "tril"), lower=True)


def triu(a: SparseMatrix, k: int = 0) -> Any:
    """Keeps the entries of a `CSR` or `CSC` on and above diagonal `k`. Works under `jit`, `vmap` and `grad`."""
    return selection.triangle(algebra_operand(a, "triu"), as_integer(k, "k", "triu"), lower=False)


def concatenate(matrices: Iterable[SparseMatrix], axis: int = 0) -> Any:
    """Joins `CSR` or `CSC` matrices along their rows or columns, in the format of the first.

    Works under `jit`, `vmap` and `grad`.

    Examples:
        >>> import jaxsparse
        >>> jaxsparse.concatenate([jaxsparse.eye(2), jaxsparse.eye(2, 3)], axis=1)
        CSR(float32[2,5], nse=4)
    """
    parts = _operands(matrices, "concatenate")
    axis = _side(parts[0], axis, "concatenate", "Use jaxsparse.stack to make a batch.")
    for i, part in enumerate(parts):
        if part.shape[-3 - axis] != parts[0].shape[-3 - axis]:
            raise ValueError(
                f"concatenate needs as many {('columns', 'rows')[axis]} in each, "
                f"but item 0 is {parts[0]} and item {i} is {part}"
            )
    return _joined(parts, (axis == -2, axis == -1), "concatenate")


def block_diag(matrices: Iterable[SparseMatrix]) -> Any:
    """Lays `CSR` or `CSC` matrices along a diagonal, in the format of the first, as when graphs are batched.

    Works under `jit`, `vmap` and `grad`.

    Examples:
        >>> import jaxsparse
        >>> jaxsparse.block_diag([jaxsparse.eye(2), jaxsparse.eye(1, 3)])
        CSR(float32[3,5], nse=3)
    """
    return _joined(_operands(matrices, "block_diag"), (True, True), "block_diag")


def algebra_operand(a: Any, caller: str) -> Any:
    if not isinstance(a := as_matrix(a), SparseMatrix):
        raise TypeError(
            f"{caller} needs a CSR or CSC matrix, not {describe(a)}. Convert it with jaxsparse.asarray."
        )
    return a._algebra(caller)


def _operands(matrices: Any, caller: str) -> list[Any]:
    if isinstance(matrices, SparseMatrix) and matrices.ndim == 2:
        raise TypeError(f"{caller} needs a list of matrices, not {matrices}")
    if not (parts := [algebra_operand(matrix, caller) for matrix in matrices]):
        raise ValueError(f"{caller} needs at least one matrix")
    return parts


def _side(a: SparseMatrix, axis: Any, caller: str, for_batch: str) -> int:
    if (axis := as_integer(axis, "axis", caller)) not in (-2, -1, a.ndim - 2, a.ndim - 1):
        raise ValueError(
            f"{caller}: axis must be one of the last two of {a}, not {axis}. {for_batch * (a.ndim > 2)}".strip()
        )
    return axis if axis < 0 else axis - a.ndim


def _joined(parts: list[Any], moves: tuple[bool, bool], caller: str) -> Any:
    """`moves` says whether each part lies below the one before, and whether to its right."""
    sizes = zip(*(part.shape[-2:] for part in parts), strict=True)
    shape = as_sizes(
        [sum(each) if moved else each[0] for each, moved in zip(sizes, moves, strict=True)],
        "the shape",
        caller,
        0,
    )
    check_count(sum(part.nse for part in parts))
    dtype = jnp.result_type(*{part.dtype for part in parts})

    def join(*parts: Any) -> Any:
        lists, top, left = [], 0, 0
        for part in parts:
            rows, columns, live, values = Entries.of(part)
            lists.append(Entries(rows + top, columns + left, live, values.astype(dtype)))
            top, left = top + moves[0] * part.shape[-2], left + moves[1] * part.shape[-1]
        return Entries.joined(lists).assembled(shape, parts[0].pattern.transposed)

    return computed(join, parts, caller)
