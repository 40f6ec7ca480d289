"""Block, bitmap and CSR matrices split by input or by output, so that each device can hold its own part."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.core.arguments import as_count, is_transposed
from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.core.dot import feature_axis
from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.core.format import format_of, wrap
from jaxsparse._src.core.grid import from_parts, in_parts
from jaxsparse._src.core.matrix import SparseMatrix, answers_for_itself, dense_operand
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import shard_by_batch
from jaxsparse._src.formats.panels.matrix import Paneled
from jaxsparse._src.formats.panels.pattern import PanelPattern
from jaxsparse._src.ops.trees import stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Panels:
    """A matrix as a stack of equally wide parts, which `shardings` spreads over devices.

    Attributes:
        parts: The stack. Its last batch dimension counts the parts.
        axis: -1 if they stand side by side, and -2 if one above another. So -1 splits `x @ w` by output, and -2
            by input.
        size: Of the matrix along that axis. The last parts may reach past it.
    """

    parts: Any
    axis: int = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})

    __array_ufunc__ = None  # makes NumPy's `@` defer to ours

    @classmethod
    def from_matrix(cls, w: SparseMatrix, count: int, axis: int = -1) -> "Panels":
        """Splits a block, bitmap, CSR or CSC matrix into `count` parts of whole blocks.

        The matrix may be quantised or stacked.

        Examples:
            >>> import jax.numpy as jnp, jaxsparse
            >>> w = jaxsparse.Panels.from_matrix(jaxsparse.CSC.from_dense(jnp.eye(4)), 2)
            >>> w.parts.shape, (jnp.arange(4.0) @ w).tolist()
            ((2, 4, 2), [0.0, 1.0, 2.0, 3.0])
        """
        caller = "Panels.from_matrix"
        if not isinstance(w, SparseMatrix) or format_of(w.pattern).panels is None:
            given = w if isinstance(w, SparseMatrix) else describe(w)
            raise TypeError(
                f"{caller} takes a block, bitmap, CSR or CSC matrix, not {given}. "
                "Dense and 2:4 matrices can be sharded as they are."
            )
        if (count := as_count(count, "count", caller)) < 1:
            raise ValueError(f"{caller}: count must be 1 or more, not {count}")
        if is_traced(*jax.tree.leaves(w.pattern)):
            raise TypeError(f"{caller} reads the pattern of {w}, so call it outside jit and vmap")
        w.__post_init__()
        w.pattern.validate()
        axis = -1 if is_transposed(axis, w, caller) else -2
        return cls(w._split_storage(lambda stored: _parts(stored, count, axis), axis), axis, w.shape[axis])

    def replace(self, **changes: Any) -> "Panels":
        return dataclasses.replace(self, **changes)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = [*self.parts.shape[:-3], *self.parts.shape[-2:]]
        shape[self.axis] = self.size
        return tuple(shape)

    @property
    def dtype(self) -> jnp.dtype:
        return self.parts.dtype

    def to_dense(self) -> jax.Array:
        return from_parts(self.parts.to_dense(), self.axis, self.size)

    def __matmul__(self, other: ArrayLike) -> jax.Array:
        return NotImplemented if answers_for_itself(other, "__rmatmul__") else self._product(other, True)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return self._product(other, False)

    def _product(self, other: Any, sparse_first: bool) -> jax.Array:
        if not isinstance(self.parts, SparseMatrix):
            raise TypeError(f"these Panels hold {describe(self.parts)}. Use jaxsparse.merge first.")
        if self.parts.ndim != 3:
            raise TypeError(f"Panels of shape {self.shape} multiply one matrix at a time. Use scan or vmap.")
        self.parts._check()
        x = jnp.asarray(dense_operand(self.parts, other))
        axis = feature_axis(x, sparse_first)

        def product(part: SparseMatrix, x: jax.Array, **options: Any) -> jax.Array:
            return part._dot(x, sparse_first=sparse_first, **options)

        if (self.axis == -2) == sparse_first:
            return from_parts(
                jax.vmap(product, (0, None), axis - 1)(self.parts, x), axis, self.size, axis - 1
            )
        if x.shape[axis:][:1] != (self.size,):
            raise TypeError(
                f"cannot multiply {describe(x)} and Panels of shape {self.shape}: x needs {self.size} features"
            )
        count, width = self.parts.shape[0], self.parts.shape[self.axis]
        shares = shard_by_batch((self.parts, in_parts(x, count, axis, width, 0)))
        dtype = jax.eval_shape(jax.vmap(product), *shares).dtype
        wide = acc_dtype(dtype)
        return jax.vmap(functools.partial(product, result_dtype=wide))(*shares).sum(0, wide).astype(dtype)


def as_matrix(node: Any) -> Any:
    """Converts `Panels` to one matrix in panels, as layers hold it. Anything else stays as it is."""
    if not isinstance(node, Panels) or not isinstance(parts := node.parts, SparseMatrix):
        return node

    def join(parts: SparseMatrix) -> SparseMatrix:
        return Paneled.of(parts, node.axis, node.size)

    return parts._join_storage(join, node.axis, node.size)


def with_panels_joined(tree: Any) -> Any:
    """Converts all the `Panels` in a tree. One that has none is returned itself."""

    def is_panels(node: Any) -> bool:
        return isinstance(node, Panels)

    if not any(map(is_panels, jax.tree.leaves(tree, is_leaf=is_panels))):
        return tree
    return jax.tree.map(as_matrix, tree, is_leaf=is_panels)


def in_panels(matrix: SparseMatrix, count: int, axis: int) -> SparseMatrix:
    """Stores a concrete matrix in panels, in a format that can be split. Any scales stay as they are."""

    def split(stored: SparseMatrix) -> SparseMatrix:
        joined = as_matrix(Panels.from_matrix(stored, count, axis))
        return wrap(joined.values, joined.pattern.standing_for(stored.pattern))

    return matrix._map_storage(split)


def part_pattern(pattern: Pattern) -> Pattern:
    """Returns the pattern of the parts of a matrix in panels, and any other as it is."""
    return pattern.parts if isinstance(pattern, PanelPattern) else pattern


def split_like(matrix: SparseMatrix, like: SparseMatrix) -> SparseMatrix:
    """Puts a whole matrix in panels if `like` has panels of its format."""
    theirs = like.pattern
    if not isinstance(theirs, PanelPattern) or matrix.pattern.format != theirs.parts.format:
        return matrix
    return in_panels(matrix, theirs.count, theirs.axis)


def _parts(w: SparseMatrix, count: int, axis: int) -> SparseMatrix:
    if w.ndim > 2:
        unshared = wrap(w.values, w.pattern.broadcast_to(w.shape[:-2]))
        return stack(
            _parts(jax.tree.map(lambda leaf, i=i: leaf[i], unshared), count, axis) for i in range(w.shape[0])
        )
    split = format_of(w.pattern).panels
    assert split is not None
    stored = split(w.values, w.pattern, count, (axis + w.pattern.transposed) % 2)
    return stored.mT if w.pattern.transposed else stored
