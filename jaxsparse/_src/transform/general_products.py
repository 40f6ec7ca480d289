"""`dot_general` and `einsum` with one sparse operand: JAX's own, rerouted."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import SparseMatrix, dense_operand
from jaxsparse._src.ops.panels import as_matrix
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.transform.rewriting import rerouted
from jaxsparse._src.transform.static_leaves import jitted

Pairs = Sequence[Sequence[int]]


def dot_general(
    a: SparseMatrix | ArrayLike,
    b: SparseMatrix | ArrayLike,
    dimension_numbers: Sequence[Pairs],
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """Works like `jax.lax.dot_general`, where one of `a` and `b` is sparse.

    A matrix that stands for a larger weight has that weight's axes. The product is sparse if it sums over all of
    the matrix's rows or all of its columns. Any other expands the matrix, and warns.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> w = jaxsparse.prune(jnp.array([[1.0], [-4.0], [2.0], [3.0]]))
        >>> jaxsparse.dot_general(w, jnp.ones((4, 2)), (([0], [0]), ([], []))).tolist()
        [[-1.0, -1.0]]
    """
    numbers = tuple(tuple(tuple(map(int, axes)) for axes in pairs) for pairs in dimension_numbers)
    operands = _one_sparse(a, b, "dot_general", "jax.lax.dot_general")
    options = _hashable(precision, preferred_element_type)
    return _rerouted(jax.lax.dot_general, dimension_numbers=numbers, **options)(operands)


def einsum(
    subscripts: str,
    a: SparseMatrix | ArrayLike,
    b: SparseMatrix | ArrayLike,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """Works like `jnp.einsum` on two operands, of which one is sparse. It is sparse where `dot_general` is.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> w = jaxsparse.prune(jnp.array([[1.0], [-4.0], [2.0], [3.0]]))
        >>> jaxsparse.einsum("bi,io->ob", jnp.ones((2, 4)), w).tolist()
        [[-1.0, -1.0]]
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum takes its subscripts first, as a string, not {describe(subscripts)}")
    operands = _one_sparse(a, b, "einsum", "jnp.einsum")
    return _rerouted(jnp.einsum, subscripts, **_hashable(precision, preferred_element_type))(operands)


@functools.lru_cache(maxsize=1024)
def _rerouted(fn: Callable[..., jax.Array], *leading: Any, **options: Any) -> Callable[[Any], jax.Array]:
    def product(operands: Any) -> jax.Array:
        return rerouted(
            lambda dense: fn(*leading, *dense, **options), operands, lambda path: "ab"[path[0].idx]
        )

    return jitted(product, fn.__name__)


def _hashable(precision: Any, dtype: DTypeLike | None) -> dict[str, Any]:
    return {
        "precision": tuple(precision) if isinstance(precision, list) else precision,
        "preferred_element_type": None if dtype is None else jnp.dtype(dtype),
    }


def _one_sparse(a: Any, b: Any, caller: str, instead: str) -> tuple[Any, Any]:
    a, b = as_matrix(a), as_matrix(b)
    if not is_matrix(a) and not is_matrix(b):
        raise TypeError(
            f"{caller} needs one sparse operand, but got {describe(a)} and {describe(b)}. Use {instead}."
        )
    return (a, dense_operand(a, b)) if is_matrix(a) else (dense_operand(b, a), b)
