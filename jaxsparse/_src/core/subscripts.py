"""Reading the index in `matrix[index]`, and indexing the batch dimensions of any format."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import describe, eagerly, first_true, is_traced
from jaxsparse._src.core.pattern import Pattern

Pick = Any  # along one axis: a `range`, or an int32 array or scalar that lies within it


def read_subscripts(index: Any, shape: tuple[int, ...]) -> tuple[list[Pick], jax.Array | None]:
    """Returns the pick along each axis, and if any is traced, whether one is out of range."""
    items = list(index) if isinstance(index, tuple) else [index]
    dots = [i for i, item in enumerate(items) if item is ...]
    if len(dots) > 1 or any(item is None for item in items):
        raise IndexError("the index of a sparse matrix takes one ellipsis at most, and no new axes")
    if len(items) - len(dots) > len(shape):
        raise IndexError(f"too many indices for a matrix of shape {shape}")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + len(dots))
    picks, flags = zip(*map(read_pick, items, shape, range(len(shape))), strict=True)
    arrays = [axis for axis, pick in enumerate(picks) if not isinstance(pick, range) and pick.ndim]
    listed = [axis for axis, pick in enumerate(picks) if not isinstance(pick, range)]
    in_batch = arrays and arrays[0] < len(shape) - 2
    if arrays and (
        listed[-1] - listed[0] >= len(listed) or (in_batch and (len(arrays) > 1 or picks[arrays[0]].ndim > 1))
    ):
        raise IndexError(
            "the batch dimensions of a sparse matrix take one list of indices at a time, and no slice may come "
            "between a list and another index. Index in two steps."
        )
    traced = [flag for flag in flags if flag is not None]
    return list(picks), functools.reduce(operator.or_, traced) if traced else None


def read_pick(item: Any, size: int, axis: int) -> tuple[Pick, Any]:
    if isinstance(item, slice):
        if is_traced(item.start, item.stop, item.step):
            raise TypeError(
                "a slice of a sparse matrix must be static. Use jaxsparse.take with traced indices."
            )
        return range(size)[item], None
    traced = is_traced(*jax.tree.leaves(item)) if isinstance(item, list | tuple) else is_traced(item)
    index = jnp.asarray(item) if traced else np.asarray(item)
    if index.dtype == bool and index.ndim == 1:
        if traced:
            raise TypeError(
                "a traced mask would give a matrix of unknown shape. Multiply by it, or pass indices."
            )
        if len(index) != size:
            raise IndexError(f"a mask of {len(index)} does not suit axis {axis}, whose size is {size}")
        return np.flatnonzero(index).astype(np.int32), None
    if index.size and index.dtype.kind not in "iu":
        raise IndexError(
            f"a sparse matrix takes integers, slices and lists of integers or booleans, not {describe(index)}"
        )
    if traced and size:
        index = index.astype(jnp.int32) if index.dtype.itemsize < 4 else index
        outside = (index >= size) | (index < -size) if index.dtype.kind == "i" else index >= size
        index = index.astype(jnp.int32)
        return jnp.where(outside, 0, jnp.where(index < 0, index + size, index)), outside.any()
    if not index.size:
        return np.zeros(index.shape, np.int32), None
    if traced or (least := int(index.min())) < -size or int(index.max()) >= size:
        which = "any index" if traced else f"index {index[first_true((index >= size) | (index < -size))]}"
        raise IndexError(f"{which} is out of range for axis {axis}, whose size is {size}")
    index = index.astype(np.int32)
    return np.where(index < 0, index + size, index) if least < 0 else index, None


def is_whole(pick: Pick, size: int) -> bool:
    return isinstance(pick, range) and pick == range(size)


def of_stack(matrix: Any, picks: list[Pick]) -> Any:
    """Indexes the batch dimensions of every leaf. A pattern that matrices share stays shared."""
    for axis, pick in reversed(list(enumerate(picks))):
        if not is_whole(pick, matrix.shape[axis]):
            index = functools.partial(_along, axis, pick)
            matrix = jax.tree.map(index, matrix, is_leaf=lambda node: isinstance(node, Pattern))
    return matrix


def _along(axis: int, pick: Pick, node: Any) -> Any:
    if isinstance(node, Pattern):
        if axis >= len(node.batch_shape):
            return node
        if node.batch_shape[axis] == 1:
            pick = range(1) if isinstance(pick, range) or pick.ndim else 0
        with eagerly(node, pick):
            return node.map_index(functools.partial(_along, axis, pick))
    if isinstance(pick, range):
        pick = slice(pick.start, None if pick.stop < 0 else pick.stop, pick.step) if pick else slice(0)
    elif np.ndim(pick) == 0 and not is_traced(pick):
        pick = int(pick)
    return jnp.asarray(node)[(*[slice(None)] * axis, pick)]
