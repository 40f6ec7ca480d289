"""Stacking matrices, and keeping their patterns out of an optimizer's way."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern

Matrix = TypeVar("Matrix", bound=SparseMatrix)


def is_matrix(node: Any) -> bool:
    return isinstance(node, SparseMatrix)


def is_pattern(node: Any) -> bool:
    return isinstance(node, Pattern)


def path_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def stack(matrices: Iterable[Matrix]) -> Matrix:
    """Joins matrices of one format, orientation and shape along a new leading axis, for `scan` or `vmap`."""
    matrices = list(matrices)
    if not matrices:
        raise ValueError("stack needs at least one matrix")
    for i, matrix in enumerate(matrices):
        if not is_matrix(matrix):
            raise TypeError(f"stack takes sparse matrices, but item {i} is {describe(matrix)}")
        if not matrix.pattern.is_like(matrices[0].pattern) or matrix.shape != matrices[0].shape:
            raise ValueError(
                f"stack needs one format, orientation and shape, but item 0 is {matrices[0]} and item {i} is {matrix}"
            )
    patterns = [matrix.pattern for matrix in matrices]
    if len({pattern.batch_shape for pattern in patterns}) > 1:
        patterns = [pattern.broadcast_to(matrices[0].shape[:-2]) for pattern in patterns]
    pattern = jax.tree.map(lambda *leaves: jnp.stack(leaves), *patterns)
    return cast(Matrix, pattern.holding(jnp.stack([matrix.values for matrix in matrices])))


def split(tree: Any) -> tuple[Any, Any]:
    """Separates what trains from what must not change.

    Returns:
        `params`, the tree with each matrix replaced by its values, and `sparsity`, with each pattern at
        the same path. Dictionaries in `sparsity` omit what holds no pattern; other containers hold None there.

    Example:
        >>> import jax.numpy as jnp, jaxsparse
        >>> params, sparsity = jaxsparse.split({"w": jaxsparse.prune(jnp.ones((16, 3))), "b": jnp.ones(3)})
        >>> params["w"].shape, sparsity
        ((8, 3), {'w': SemiPattern(semi_meta=uint16[1,3])})
        >>> jaxsparse.merge(params, sparsity)["w"]
        SemiSparse(float32[16,3], nse=24)
    """
    params = jax.tree.map(lambda leaf: leaf.values if is_matrix(leaf) else leaf, tree, is_leaf=is_matrix)
    patterns = jax.tree.map(lambda leaf: leaf.pattern if is_matrix(leaf) else None, tree, is_leaf=is_matrix)
    return params, _without_gaps(patterns)


def _without_gaps(tree: Any) -> Any:
    if not isinstance(tree, Mapping):
        return tree
    kept = {
        key: _without_gaps(node) for key, node in tree.items() if jax.tree.leaves(node, is_leaf=is_pattern)
    }
    return kept if isinstance(tree, dict) else cast(Any, type(tree))(kept)


def merge(params: Any, sparsity: Any) -> Any:
    """The inverse of `split`: joins each pattern with the values at its path."""
    patterns = {
        path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(sparsity, is_leaf=is_pattern)
    }

    def join(path: tuple[Any, ...], values: Any) -> Any:
        name = path_name(path)
        if name not in patterns:
            return values
        pattern = patterns.pop(name)
        if not is_pattern(pattern):
            raise TypeError(f"merge: sparsity holds {describe(pattern)} at {name!r}, where a pattern belongs")
        try:
            return pattern.holding(values)
        except TypeError as error:
            raise TypeError(f"merge: at {name!r}, {error}") from None

    tree = jax.tree.map_with_path(join, params)
    if patterns:
        raise ValueError(
            f"merge: params has no values for {', '.join(map(repr, patterns))}. "
            "If sparsity came from a checkpoint, restore it with a target, so that its patterns keep their class."
        )
    return tree
