"""The bitmap pattern."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.compressed import check_count, is_live, resized
from jaxsparse._src.core.diagnostics import describe, first_true, in_matrix, spoil
from jaxsparse._src.core.in_stack import InStack
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.formats.bitmap import layout, primitives

_MARK = -1  # in all of a matrix's offsets, says that it was built from bad traced input


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BitmapPattern(Pattern):
    """A bit for each entry, and where each tile's values start; `layout` draws it."""

    bits: jax.Array
    offsets: jax.Array
    pad: int  # rows added to reach a multiple of 16
    capacity: int

    format = "bitmap"
    index_names = ("bits", "offsets")
    values_ndim = 1
    capacity_fields = ("capacity",)

    @classmethod
    def from_bits(cls, bits: jax.Array, k: int, nse: int) -> Self:
        check_count(nse)
        return cls(bits=bits, offsets=layout.offsets_of(bits), pad=-k % layout.WORD, capacity=nse)

    @classmethod
    def from_mask(cls, stored: jax.Array, nse: int) -> Self:
        return cls.from_bits(layout.bits_of(replicate(stored, -2, -1)), stored.shape[-2], nse)

    @property
    def k(self) -> int:
        return layout.WORD * self.bits.shape[-2] - self.pad

    @property
    def nse(self) -> int:
        return self.capacity

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.bits.shape[:-2]

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.k, self.bits.shape[-1]

    @property
    def values_shape(self) -> tuple[int, ...]:
        return (self.capacity,)

    @property
    def leaf_sides(self) -> list[tuple[str | None, ...]]:
        return [(None,), (None, None), (None,)]

    def problem(self) -> str | None:
        for name, dtype in ("bits", "uint16"), ("offsets", "int32"):
            if getattr(leaf := getattr(self, name), "dtype", None) != dtype:
                return (
                    f"{name} must be {dtype}, not {describe(leaf)}. Casting or optimising every leaf of a tree "
                    "destroys its patterns: use astype on the matrix, or jaxsparse.split on the tree."
                )
        if self.bits.ndim < 2 or self.k < 0:
            return f"bits must be [..., k / 16, n], not {describe(self.bits)}"
        wanted = *self.batch_shape, math.prod(layout.tile_grid(*self.bits.shape[-2:])) + 1
        if self.offsets.shape != wanted:
            return f"bits {describe(self.bits)} need offsets of shape {wanted}, not {describe(self.offsets)}"
        return None if 0 <= self.capacity < 2**31 else f"its capacity cannot be {self.capacity}"

    def broken(self) -> jax.Array:
        return layout.is_broken(replicate(self.bits, -2, -1), replicate(self.offsets, -1), self.capacity)

    def marked(self, bad: jax.Array) -> Self:
        return dataclasses.replace(self, offsets=jnp.where(bad[..., None], np.int32(_MARK), self.offsets))

    def unmarked(self) -> Self:
        if not (marks := (np.asarray(self.offsets) == _MARK).all(-1, keepdims=True)).any():
            return self
        leaves: dict[str, Any] = {
            "bits": np.where(marks[..., None], 0, self.bits),
            "offsets": np.where(marks, 0, self.offsets),
        }
        return dataclasses.replace(self, **leaves)

    def validate_indices(self) -> None:
        bits, offsets, context = (
            np.asarray(self.bits),
            np.asarray(self.offsets),
            "the bitmap pattern is corrupt",
        )
        if self.pad and (outside := bits[..., -1, :] >> layout.WORD - self.pad != 0).any():
            *batch, column = first_true(outside)
            line = "row" if self.transposed else "column"
            raise ValueError(
                f"{context}: {line} {column}{in_matrix(batch)} has bits past its {self.k} entries"
            )
        counted = layout.host_offsets(bits)
        if (wrong := offsets != counted).any():
            *batch, tile = at = first_true(wrong)
            raise ValueError(
                f"{context}: offsets[{tile}]{in_matrix(batch)} is {offsets[at]}, but {counted[at]} bits come before it"
            )
        if (over := counted[..., -1] > self.capacity).any():
            at = first_true(over)
            raise ValueError(
                f"{context}: {counted[at][-1]} bits{in_matrix(at)} are set, but there are {self.capacity} values"
            )

    def live(self, ndim: int) -> jax.Array:
        return is_live(self.offsets, self.capacity, ndim)

    def expand(self, values: jax.Array) -> jax.Array:
        return primitives.expand(values, self.bits, self.offsets, k=self.k)

    def gather(self, dense: jax.Array) -> jax.Array:
        dense = jnp.broadcast_to(dense, (*dense.shape[:-2], *self.stored_shape))
        return primitives.gather(dense, self.bits, self.offsets, nse=self.capacity)

    @jax.jit
    def entries(self, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        live, shape = self.live(values.ndim), (*self.batch_shape, *self.stored_shape)

        def positions(axis: int) -> jax.Array:
            at = self.gather(jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis)).clip(0)
            at = jnp.expand_dims(at, range(at.ndim - 1, values.ndim - 1))
            return jnp.broadcast_to(
                jnp.where(live, at, at[..., :1]), values.shape
            )  # padding repeats the first

        return positions(-2), positions(-1), spoil(self.cleared(values), self.broken())

    def largest(self, sizes: jax.Array, axis: int) -> jax.Array:
        return self.expand(sizes).max(axis, keepdims=True, initial=0)

    def arguments(self) -> dict[str, Any]:
        return {"nse": self.capacity}

    def padded(self, values: jax.Array, values_shape: tuple[int, ...]) -> tuple[jax.Array, Self]:
        if values_shape == self.values_shape:
            return values, self
        return resized(values, values_shape[0]), dataclasses.replace(self, capacity=values_shape[0])

    def for_layers(self, values: jax.Array) -> tuple[jax.Array, Self]:
        if not self.transposed:
            return values, self
        stored = self.expand(self.ones()).mT
        pattern = self.from_mask(stored, self.capacity).marked(self.broken())
        return pattern.gather(self.expand(jnp.asarray(values)).mT), pattern

    def locate(self, leaf: str, index: tuple[int, ...], other: Self) -> str:
        if leaf == "offsets":
            return f"offsets[{index[-1]}]{in_matrix(index[:-1])}"
        *batch, word, column = index
        changed = int(np.asarray(self.bits)[index]) ^ int(np.asarray(other.bits)[index])
        entry = layout.WORD * word + (changed & -changed).bit_length() - 1, column
        return f"entry {entry[:: -1 if self.transposed else 1]}{in_matrix(batch)}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BitmapInStack(InStack, BitmapPattern):
    plain = BitmapPattern
    index_names = ("bits", "offsets", "layer", "stack")  # type: ignore[assignment]
