"""Lets a tree whose leaves are not all arrays pass through `jit`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.ops.trees import is_matrix

_DYNAMIC = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | SparseMatrix


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A leaf that is no array. Its class is part of it, since 1, 1.0 and True are equal."""

    value: Any
    cls: type


def _is_static(node: Any) -> bool:
    return isinstance(node, _Static)


def hidden(tree: Any) -> Any:
    """Makes every leaf static that is not an array or a matrix."""
    return jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, _DYNAMIC) else _Static(leaf, type(leaf)),
        tree,
        is_leaf=is_matrix,
    )


def check_static(tree: Any, caller: str) -> None:
    """Raises at a leaf that could change in place, since a trace that has read it would then be used again."""
    for leaf in jax.tree.leaves(tree, is_leaf=is_matrix):
        by_value = type(leaf).__hash__ not in (None, object.__hash__) and not hasattr(leaf, "__array__")
        if not (isinstance(leaf, _DYNAMIC) or by_value or callable(leaf) or type(leaf) is object):
            raise TypeError(
                f"{caller} got a {type(leaf).__name__}, which is no pytree, no array of JAX's or NumPy's, and no "
                "constant. Pass arrays in a plain dict, and settings as a frozen dataclass or in a closure."
            )


def revealed(tree: Any) -> Any:
    return jax.tree.map(lambda node: node.value if _is_static(node) else node, tree, is_leaf=_is_static)


def jitted(fn: Callable[[Any], Any], name: str) -> Callable[[Any], Any]:
    """Checks the matrices in the argument while their patterns are still concrete."""

    def traced(tree: Any) -> Any:
        return hidden(fn(revealed(tree)))

    traced.__name__ = name
    compiled = jax.jit(traced)

    def call(tree: Any) -> Any:
        for matrix in filter(is_matrix, jax.tree.leaves(tree, is_leaf=is_matrix)):
            matrix._check()
        return revealed(compiled(hidden(tree)))

    return call
