"""Block and compressed-row matrices cut by output, so that each device can hold its own part."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxsparse._src.block.pattern import BlockPattern, grid_of
from jaxsparse._src.core.arguments import as_count
from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.core.matrix import SparseMatrix, dense_operand
from jaxsparse._src.core.sharding import whole
from jaxsparse._src.csr.pattern import CsrPattern
from jaxsparse._src.ops.quantized import Quantized
from jaxsparse._src.ops.trees import stack
from jaxsparse._src.semi.matrix import is_transposed


class Panels(struct.PyTreeNode):
    """A matrix as a stack of equally wide parts, which `shardings` spreads over devices.

    Attributes:
        parts: The stack. Its last batch dimension counts the parts.
        axis: -1 if they stand side by side, for `x @ w`; -2 if one above another, for `w @ x`.
        size: Of the matrix along that axis. The last parts may reach past it.
    """

    parts: Any
    axis: int = struct.field(pytree_node=False)
    size: int = struct.field(pytree_node=False)

    __array_ufunc__ = None  # makes NumPy's `@` defer to ours

    @classmethod
    def from_matrix(cls, w: SparseMatrix, count: int, axis: int = -1) -> "Panels":
        """Cuts a block, CSR or CSC matrix, which may be quantised or stacked, and never a block of it.

        Example:
            >>> import jax.numpy as jnp, jaxsparse
            >>> w = jaxsparse.Panels.from_matrix(jaxsparse.CSC.from_dense(jnp.eye(4)), 2)
            >>> w.parts.shape, (jnp.arange(4.0) @ w).tolist()
            ((2, 4, 2), [0.0, 1.0, 2.0, 3.0])
        """
        caller = "Panels.from_matrix"
        if not isinstance(w, SparseMatrix) or not isinstance(w.pattern, BlockPattern | CsrPattern):
            raise TypeError(
                f"{caller} takes a block, CSR or CSC matrix, not {w if isinstance(w, SparseMatrix) else describe(w)}. "
                "Dense and 2:4 matrices can be sharded as they are."
            )
        if (count := as_count(count, "count", caller)) < 1:
            raise ValueError(f"{caller}: count must be 1 or more, not {count}")
        if is_traced(*jax.tree.leaves(w.pattern)):
            raise TypeError(f"{caller} reads the pattern of {w}, so call it outside jit and vmap")
        w.validate()
        axis = -1 if is_transposed(axis, w, caller) else -2
        return cls(_parts(w, count, axis), axis, w.shape[axis])

    @property
    def shape(self) -> tuple[int, ...]:
        shape = [*self.parts.shape[:-3], *self.parts.shape[-2:]]
        shape[self.axis] = self.size
        return tuple(shape)

    @property
    def dtype(self) -> jnp.dtype:
        return self.parts.dtype

    def to_dense(self) -> jax.Array:
        return self._joined(jnp.moveaxis(self.parts.to_dense(), -3, self.axis - 1), self.axis)

    def __matmul__(self, other: ArrayLike) -> jax.Array:
        x = self._operand(other, -2)
        axis = -min(2, x.ndim)
        return self._joined(jax.vmap(lambda part: part @ x, out_axes=axis - 1)(self.parts), axis)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        x = self._operand(other, -1)
        return self._joined(jax.vmap(lambda part: x @ part, out_axes=-2)(self.parts), -1)

    def _operand(self, other: Any, axis: int) -> jax.Array:
        if not isinstance(self.parts, SparseMatrix):
            raise TypeError(f"these Panels hold {describe(self.parts)}. Use jaxsparse.merge first.")
        if self.parts.ndim != 3:
            raise TypeError(f"Panels of shape {self.shape} multiply one matrix at a time. Use scan or vmap.")
        if axis != self.axis:
            product = "x @ w" if axis == -1 else "w @ x"
            raise TypeError(f"{product} needs Panels cut with axis={axis}, but these have axis={self.axis}")
        return jnp.asarray(dense_operand(self.parts, other))

    def _joined(self, array: jax.Array, axis: int) -> jax.Array:
        """The dimension before `axis` counts the parts."""
        array = jax.lax.collapse(array, array.ndim + axis - 1, array.ndim + axis + 1)
        if array.shape[axis] == self.size:
            return array
        return jax.lax.slice_in_dim(whole(array, axis), 0, self.size, axis=axis)


def _parts(w: SparseMatrix, count: int, axis: int) -> SparseMatrix:
    if isinstance(w, Quantized):
        parts, scale = _parts(w.matrix, count, axis), w.scale
        if scale.shape[axis] == 1:
            return w.with_matrix(parts, scale[..., None, :, :])
        widths = [(0, 0)] * scale.ndim
        widths[axis] = (0, count * parts.shape[axis] - scale.shape[axis])
        return w.with_matrix(parts, jnp.stack(jnp.split(jnp.pad(scale, widths), count, axis), -3))
    if w.ndim > 2:
        unshared = w.pattern.broadcast_to(w.shape[:-2]).holding(w.values)
        return stack(
            _parts(jax.tree.map(lambda leaf, i=i: leaf[i], unshared), count, axis) for i in range(w.shape[0])
        )
    stored = _stored_parts(w.pattern, w.values, count, (axis + w.pattern.transposed) % 2)
    return stored.mT if w.pattern.transposed else stored


def _stored_parts(pattern: Any, values: jax.Array, count: int, axis: int) -> SparseMatrix:
    """An entry of a CSR matrix is a block of 1x1 here. Each part lists its blocks in the order that they had."""
    unit = getattr(pattern, "block_shape", (1, 1))
    live = int(pattern.indptr[-1])
    places = np.stack(pattern.places())[:, :live]
    width = -(-grid_of(pattern.stored_shape, unit)[axis] // count)
    shape = list(pattern.stored_shape)
    shape[axis] = width * unit[axis]
    height = grid_of(tuple(shape), unit)[0]

    part, places[axis] = np.divmod(places[axis], max(1, width))
    order, sizes = np.argsort(part, kind="stable"), np.bincount(part, minlength=count)
    slots = part[order], np.arange(live) - np.repeat(sizes.cumsum() - sizes, sizes)
    rows, columns = (np.full((count, sizes.max()), fill, np.int32) for fill in (height, 0))
    sources = np.full(rows.shape, len(values), np.int32)
    rows[slots], columns[slots], sources[slots] = *places[:, order], order
    values = jnp.take(pattern.cleared(jnp.asarray(values)), sources, axis=0, fill_value=0)
    values = values.reshape(*sources.shape, *pattern.values_shape[1:])  # `take` loses it if there are none

    if isinstance(pattern, BlockPattern):
        return BlockPattern.from_sorted(jnp.asarray(rows), jnp.asarray(columns), tuple(shape), unit).holding(
            values
        )
    indptr = np.stack([np.searchsorted(line, np.arange(height + 1)) for line in rows]).astype(np.int32)
    parts = CsrPattern(indices=jnp.asarray(columns), indptr=jnp.asarray(indptr), columns=shape[1])
    return (parts.with_transpose() if pattern.has_transpose else parts).holding(values)
