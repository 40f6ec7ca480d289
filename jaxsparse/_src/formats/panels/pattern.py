"""The pattern of a matrix that is stored as a stack of equally wide parts."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.grid import from_parts, in_parts
from jaxsparse._src.core.indexing import zero_unless
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import replicate


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PanelPattern(Pattern):
    """The patterns of the parts, in any format. Even shards of the parts are matrices in panels too."""

    parts: Pattern  # whose last batch dimension counts the parts
    axis: int  # of the stored matrix, -2 or -1, along which they lie
    pad: int  # how far they reach past it

    format = "panels"
    index_names = ("parts",)

    @property
    def values_ndim(self) -> int:  # type: ignore[override]
        return 1 + self.parts.values_ndim

    @property
    def count(self) -> int:
        return self.parts.batch_shape[-1]

    @property
    def width(self) -> int:
        return self.parts.shape[self.axis]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.parts.batch_shape[:-1]

    @property
    def stored_shape(self) -> tuple[int, int]:
        (k, n), size = self.parts.shape, self.count * self.width - self.pad
        return (size, n) if self.axis == -2 else (k, size)

    @property
    def values_shape(self) -> tuple[int, ...]:
        return self.count, *self.parts.values_shape

    @property
    def nse(self) -> int:
        return self.count * self.parts.nse

    @property
    def leaf_names(self) -> tuple[str, ...]:
        return self.parts.leaf_names

    @property
    def leaf_sides(self) -> list[tuple[str | None, ...]]:
        return [("kn"[self.axis], *[None] * len(sides)) for sides in self.parts.leaf_sides]

    @property
    def sizes(self) -> tuple[Any, ...]:
        return *super().sizes, self.parts.sizes

    def shardable(self, side: str | None) -> str | None:
        return side if side == "kn"[self.axis] and not self.pad else None

    def is_like(self, other: Any) -> bool:
        return super().is_like(other) and self.parts.is_like(other.parts)

    def parts_for(self, batch_ndim: int) -> Pattern:
        """Returns the parts' pattern for values with so many batch dimensions before that of the parts."""
        new = range(len(self.batch_shape), batch_ndim)
        return self.parts.map_index(lambda leaf: jnp.expand_dims(leaf, new)) if new else self.parts

    def _parts_of(self, values: Any) -> Pattern:
        return self.parts_for(values.ndim - self.values_ndim)

    def _with(self, parts: Pattern) -> Self:
        return dataclasses.replace(self, parts=parts)

    def problem(self) -> str | None:
        if not isinstance(self.parts, Pattern) or self.axis not in (-2, -1):
            return (
                f"panels need a pattern and an axis of -2 or -1, not {describe(self.parts)} and {self.axis!r}"
            )
        if problem := self.parts.problem():
            return problem
        return None if self.parts.batch_shape and min(self.stored_shape) >= 0 else "its panels are missing"

    def broken(self) -> jax.Array:
        return self.parts.broken().any(-1)

    def marked(self, bad: jax.Array) -> Self:
        return self._with(self.parts.marked(jnp.broadcast_to(bad[..., None], self.parts.batch_shape)))

    def unmarked(self) -> Self:
        return self if (parts := self.parts.unmarked()) is self.parts else self._with(parts)

    def validate_indices(self) -> None:
        self.parts.validate_indices()

    def live(self, ndim: int) -> jax.Array | None:
        return self.parts_for(ndim - self.values_ndim).live(ndim)

    def expand(self, values: jax.Array) -> jax.Array:
        dense = self._parts_of(values).expand(values)
        return from_parts(self._oriented(dense), self.axis, self.stored_shape[self.axis])

    def gather(self, dense: jax.Array) -> jax.Array:
        if dense.shape[self.axis] == 1:
            split = jnp.broadcast_to(
                dense[..., None, :, :], (*dense.shape[:-2], self.count, *dense.shape[-2:])
            )
        else:
            split = in_parts(dense, self.count, self.axis, self.width)
        return self.parts_for(dense.ndim - 2).gather(self._oriented(split))

    def _oriented(self, dense: jax.Array) -> jax.Array:
        """Converts between the parts as they are stored, and as they lie in the matrix."""
        return dense.mT if self.parts.transposed else dense

    def entries(self, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        *places, values = (replicate(array, -2, -1) for array in self._parts_of(values).entries(values))
        places = places[:: -1 if self.parts.transposed else 1]
        starts = self.width * jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 2)
        values = zero_unless(places[self.axis] + starts < self.stored_shape[self.axis], values)
        places[self.axis] = (places[self.axis] + starts).clip(0, self.stored_shape[self.axis] - 1)
        rows, columns, values = (jax.lax.collapse(array, array.ndim - 2) for array in (*places, values))
        return rows, columns, values

    def largest(self, sizes: jax.Array, axis: int) -> jax.Array:
        each = self._oriented(
            self._parts_of(sizes).largest(sizes, -3 - axis if self.parts.transposed else axis)
        )
        return (
            each.max(-3) if axis == self.axis else from_parts(each, self.axis, self.stored_shape[self.axis])
        )

    def arguments(self) -> dict[str, Any]:
        arguments = self.parts.arguments()
        if self.transposed and "block_shape" in arguments:
            arguments["block_shape"] = arguments["block_shape"][::-1]
        return arguments | {
            "panels": (self.count, 1) if (self.axis == -2) != self.transposed else (1, self.count)
        }

    def padded(self, values: jax.Array, values_shape: tuple[int, ...]) -> tuple[jax.Array, Self]:
        values, parts = self.parts.padded(values, values_shape[1:])
        return values, self._with(parts)

    def for_layers(self, values: jax.Array) -> tuple[jax.Array, Self]:
        own = self._parts_of(values)
        values, parts = (own.flipped() if self.transposed else own).for_layers(values)
        axis = -3 - self.axis if self.transposed else self.axis
        return values, dataclasses.replace(self, parts=parts, axis=axis, transposed=False)

    def merged(self, values: jax.Array) -> tuple[jax.Array, Pattern]:
        totals, parts = self._parts_of(values).merged(values)
        return (values, self) if totals is values else (totals, self._with(parts))

    def without_repeats(self, values: jax.Array) -> jax.Array:
        return self._parts_of(values).without_repeats(values)

    def bare(self) -> Self:
        return self._with(self.parts.bare())

    def locate(self, leaf: str, index: tuple[int, ...], other: Self) -> str:
        return f"{self.parts.locate(leaf, index, other.parts)} among its panels"
