"""4-bit codes, two to a byte.

Packing runs along the first axis of one matrix's values, or of one panel's. Of each 16 codes on that axis, code `i`
lies in the low half of byte `i` and code `i + 8` in its high half, in two's complement. Zeros fill the last 16.
"""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import sharded_like

_RUN = 8  # bytes


class Packed(SparseMatrix):
    """The leaves of a 4-bit matrix inside a `Quantized`, whose `values` are uint8. To compute with it, unpack it."""

    @classmethod
    def of(cls, matrix: SparseMatrix) -> Self:
        """Packs a matrix of integers from -8 to 7."""
        return cls(_convert(_pack, matrix.values, matrix.pattern), matrix.pattern)

    def __post_init__(self) -> None:
        shape = _packed_shape(self.pattern)
        if self.values.dtype != jnp.uint8 or self.values.shape[-len(shape) :] != shape:
            raise TypeError(
                f"4-bit codes at {self.pattern} must be packed as uint8[..., {', '.join(map(str, shape))}], not "
                f"{describe(self.values)}. Casting every leaf of a tree destroys them, as does a cut within 32 inputs."
            )
        self._abstract()

    def unpacked(self) -> SparseMatrix:
        """Returns the matrix of the codes, in int8."""
        return wrap(_convert(_unpack, self.values, self.pattern), self.pattern)

    def _abstract(self) -> SparseMatrix:
        batch = self.values.shape[: -self.pattern.values_ndim]
        return wrap(jax.ShapeDtypeStruct((*batch, *self.pattern.values_shape), jnp.int8), self.pattern)

    def _with(self, values: jax.Array, pattern: Pattern) -> Self:
        return type(self)(values, pattern)

    def __repr__(self) -> str:
        try:
            return repr(self._abstract()).replace("(int8", "(int4", 1)
        except (TypeError, AttributeError):  # the leaves may be anything
            return f"Packed(values={describe(self.values)}, pattern={self.pattern})"


def _axis(pattern: Pattern) -> int:
    sides = pattern.leaf_sides[0]
    return (sides.index(None) if None in sides else 0) - len(sides)


def _packed_shape(pattern: Pattern) -> tuple[int, ...]:
    shape, axis = list(pattern.values_shape), _axis(pattern)
    shape[axis] = _RUN * -(-shape[axis] // (2 * _RUN))
    return tuple(shape)


def _convert(fn: Any, array: Any, pattern: Pattern) -> Any:
    """Applies `_pack` or `_unpack`. NumPy's arrays stay on the host, and abstract ones stay abstract."""
    sizes = _axis(pattern), pattern.values_shape[_axis(pattern)]
    if isinstance(array, np.ndarray):
        return fn(np, *sizes, array)
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.eval_shape(functools.partial(_on_device, fn, sizes), array)
    return _on_device(fn, sizes, array)


@jax.jit(static_argnums=(0, 1), inline=True)
def _on_device(fn: Any, sizes: tuple[int, int], array: jax.Array) -> jax.Array:
    return sharded_like(array, functools.partial(fn, jnp, *sizes), array)


def _pack(xp: Any, axis: int, count: int, codes: Any) -> Any:
    axis, runs = axis % codes.ndim, -(-count // (2 * _RUN))
    before, after = codes.shape[:axis], codes.shape[axis + 1 :]
    widths = [(0, 2 * _RUN * runs - count if i == axis else 0) for i in range(codes.ndim)]
    halves = xp.pad(codes.astype(np.int8).view(np.uint8), widths).reshape(*before, runs, 2, _RUN, *after)
    low, high = xp.split(halves, 2, axis + 1)
    return (low & 15 | high << 4).reshape(*before, _RUN * runs, *after)


def _unpack(xp: Any, axis: int, count: int, packed: Any) -> Any:
    axis %= packed.ndim
    before, runs, after = packed.shape[:axis], packed.shape[axis] // _RUN, packed.shape[axis + 1 :]
    signed = packed.view(np.int8).reshape(*before, runs, 1, _RUN, *after)
    codes = xp.concatenate([signed << 4, signed], axis + 1) >> 4
    return codes.reshape(*before, 2 * _RUN * runs, *after)[(*[slice(None)] * axis, slice(count))]
