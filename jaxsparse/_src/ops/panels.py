"""Block and CSR matrices split by output, so that each device can hold its own part."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.core.arguments import as_count, is_transposed
from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.core.format import format_of, wrap
from jaxsparse._src.core.matrix import SparseMatrix, answers_for_itself, dense_operand
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.ops.trees import stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Panels:
    """A matrix as a stack of equally wide parts, which `shardings` spreads over devices.

    Attributes:
        parts: The stack. Its last batch dimension counts the parts.
        axis: -1 if they stand side by side, for `x @ w`; -2 if one above another, for `w @ x`.
        size: Of the matrix along that axis. The last parts may reach past it.
    """

    parts: Any
    axis: int = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})

    __array_ufunc__ = None  # makes NumPy's `@` defer to ours

    @classmethod
    def from_matrix(cls, w: SparseMatrix, count: int, axis: int = -1) -> "Panels":
        """Splits a block, CSR or CSC matrix, which may be quantised or stacked, into `count` parts of whole blocks.

        Examples:
            >>> import jax.numpy as jnp, jaxsparse
            >>> w = jaxsparse.Panels.from_matrix(jaxsparse.CSC.from_dense(jnp.eye(4)), 2)
            >>> w.parts.shape, (jnp.arange(4.0) @ w).tolist()
            ((2, 4, 2), [0.0, 1.0, 2.0, 3.0])
        """
        caller = "Panels.from_matrix"
        if not isinstance(w, SparseMatrix) or format_of(w.pattern).panels is None:
            raise TypeError(
                f"{caller} takes a block, CSR or CSC matrix, not {w if isinstance(w, SparseMatrix) else describe(w)}. "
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
        return self._joined(jnp.moveaxis(self.parts.to_dense(), -3, self.axis - 1), self.axis)

    def __matmul__(self, other: ArrayLike) -> jax.Array:
        if answers_for_itself(other, "__rmatmul__"):
            return NotImplemented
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
        self.parts._check()
        return jnp.asarray(dense_operand(self.parts, other))

    def _joined(self, array: jax.Array, axis: int) -> jax.Array:
        """Joins the results of the parts, which the dimension before `axis` counts."""
        array = jax.lax.collapse(array, array.ndim + axis - 1, array.ndim + axis + 1)
        if array.shape[axis] == self.size:
            return array
        return jax.lax.slice_in_dim(replicate(array, axis), 0, self.size, axis=axis)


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
