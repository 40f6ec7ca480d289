"""Copies arrays, so that a converted model shares no memory with its source."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxsparse._src.core.diagnostics import is_traced
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.ops.trees import is_matrix


def copied(array: Any) -> Any:
    """Copies an array into memory of its own, on the same devices. Anything else is returned as it is."""
    if isinstance(array, np.ndarray):
        return array.copy()
    if isinstance(array, jax.Array) and not is_traced(array):
        return jax.block_until_ready(jax.device_put(array, may_alias=False))
    return array


def _is_unit(node: Any) -> bool:
    return isinstance(node, nnx.Module | SparseMatrix)


def unshared(result: Any, source: Any) -> Any:
    """Copies every array of a new model that its source has too, so that donating one leaves the other whole.

    What the new model holds twice, it still shares. Its NNX modules are changed in place.
    """
    states = jax.tree.map(
        lambda node: nnx.state(node) if isinstance(node, nnx.Module) else node, source, is_leaf=_is_unit
    )
    theirs, done = set(map(id, jax.tree.leaves(states))), dict[int, tuple[Any, Any]]()

    def own(node: Any) -> Any:
        if isinstance(node, nnx.Module):
            nnx.update(node, jax.tree.map(own, nnx.state(node)))
            return node
        if id(node) not in done:
            made = (
                jax.tree.map(own, node) if is_matrix(node) else copied(node) if id(node) in theirs else node
            )
            done[id(node)] = node, made
        return done[id(node)][1]

    return jax.tree.map(own, result, is_leaf=_is_unit)
