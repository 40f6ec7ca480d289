"""The 2:4 pattern."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.diagnostics import describe, first_true, in_matrix
from jaxsparse._src.core.grid import repeated
from jaxsparse._src.core.in_stack import InStack
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.formats.semi import layout, primitives

_MARK = 0x1000  # as the first word of a column, says that the column was built from bad traced input


def name_group(index: tuple[int, ...], k: int, transposed: bool) -> str:
    """Names the group at `[..., group, column]` of the stored matrix as the user sees it."""
    *batch, group, column = index
    line, across = ("row", "columns") if transposed else ("column", "rows")
    last = 4 * group + 3 if 4 * group >= k else min(4 * group + 3, k - 1)
    return f"{line} {column}, {across} {4 * group}-{last}{in_matrix(batch)}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SemiPattern(Pattern):
    """Two positions in each group of four rows; `layout` draws it."""

    meta: jax.Array
    pad: int  # rows added to reach a multiple of 16

    format = "semi"
    index_names = ("meta",)
    values_ndim = 2

    @classmethod
    def from_scores(cls, scores: jax.Array) -> Self:
        """Keeps the two highest scores of each group of `[..., k, n]`. NaN counts as infinity."""
        return cls(meta=_select(scores), pad=-scores.shape[-2] % layout.WORD)

    @property
    def second_packing(self) -> tuple[jax.Array, jax.Array] | None:
        """The values and meta of the transposed matrix, if this pattern carries them into a product."""
        return None

    @property
    def k(self) -> int:
        return layout.WORD * self.meta.shape[-2] - self.pad

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.meta.shape[:-2]

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.k, self.meta.shape[-1]

    @property
    def values_shape(self) -> tuple[int, ...]:
        return 8 * self.meta.shape[-2], self.meta.shape[-1]

    @property
    def nse(self) -> int:
        return layout.live_rows(self.k) * self.meta.shape[-1]

    @property
    def leaf_sides(self) -> list[tuple[str | None, ...]]:
        return [("k", "n"), ("k", "n")]

    def shardable(self, side: str | None) -> str | None:
        return None if side == "k" and self.pad else side

    def problem(self) -> str | None:
        if getattr(self.meta, "dtype", None) != jnp.uint16:
            return (
                f"meta must be uint16, not {describe(self.meta)}. Casting or optimising every leaf of a tree "
                "destroys its patterns: use astype on the matrix, or jaxsparse.split on the tree."
            )
        return (
            f"meta must be [..., k / 16, n], not {describe(self.meta)}"
            if self.meta.ndim < 2 or self.k < 0
            else None
        )

    def broken(self) -> jax.Array:
        return layout.broken_columns(replicate(self.meta, -2)).any((-2, -1))

    def marked(self, bad: jax.Array) -> Self:
        return self.with_marked_columns(bad[..., None, None])

    def with_marked_columns(self, bad: jax.Array) -> Self:
        """Marks the columns in which `bad[..., 1, n]` is true."""
        first = (
            jax.lax.broadcasted_iota(jnp.int32, (*[1] * (bad.ndim - 2), self.meta.shape[-2], 1), bad.ndim - 2)
            == 0
        )
        return dataclasses.replace(self, meta=jnp.where(first & bad, np.uint16(_MARK), self.meta))

    def unmarked(self) -> Self:
        meta: Any = np.asarray(self.meta)
        if not (marks := meta[..., :1, :] == _MARK).any():
            return self
        meta = meta.copy()
        meta[..., :1, :][marks] = 0x4444
        return dataclasses.replace(self, meta=meta)

    def validate_indices(self) -> None:
        meta = np.asarray(self.meta)
        bad = _bad_groups(meta, self.k)
        if not bad.any():
            return
        *batch, group, column = index = first_true(bad)
        code = int(meta[(*batch, group // 4, column)]) >> 4 * (group % 4) & 15
        raise ValueError(
            f"the 2:4 pattern is corrupt at {name_group(index, self.k, self.transposed)}: positions {code & 3} and "
            f"{code >> 2} must rise, and lie inside the matrix where the group has room"
        )

    def live(self, ndim: int) -> jax.Array | None:
        rows, live = self.values_shape[0], layout.live_rows(self.k)
        return (
            None
            if live == rows
            else jax.lax.broadcasted_iota(jnp.int32, (*[1] * (ndim - 2), rows, 1), ndim - 2) < live
        )

    def expand(self, values: jax.Array) -> jax.Array:
        return primitives.expand(values, self.meta, pad=self.pad)

    def gather(self, dense: jax.Array) -> jax.Array:
        batch = dense.shape[:-2]
        if dense.shape[-2] == 1:
            return layout.clear_padding(jnp.broadcast_to(dense, (*batch, *self.values_shape)), self.k)
        return primitives.gather(jnp.broadcast_to(dense, (*batch, *self.stored_shape)), self.meta)

    def spread(self, numbers: jax.Array, size: int, axis: int) -> jax.Array:
        return (
            repeated(numbers, size // 2, -2, self.values_shape[0])
            if axis == -2
            else super().spread(numbers, size, axis)
        )

    def entries(self, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        live = layout.live_rows(self.k)

        def entries(pattern: SemiPattern, values: jax.Array) -> tuple[jax.Array, ...]:
            row, column = (jax.lax.broadcasted_iota(jnp.int32, values.shape, i) for i in (0, 1))
            row = row // 2 * 4 + layout.positions(pattern.meta, 2).astype(jnp.int32).reshape(values.shape)
            values = layout.spoil_broken(values, pattern.meta)
            return tuple(array[:live].ravel() for array in (row, column, values))

        return self.over_batch(entries, values.ndim - 2, values)

    def largest(self, sizes: jax.Array, axis: int) -> jax.Array:
        return (sizes if axis == -2 else self.expand(sizes)).max(axis, keepdims=True, initial=0)

    def along_rows(self, fn: Callable[[jax.Array, jax.Array], jax.Array], values: jax.Array) -> jax.Array:
        if not self.transposed:
            return super().along_rows(fn, values)
        return fn(values.mT, jnp.array([0, layout.live_rows(self.k)], jnp.int32)).mT

    def arguments(self) -> dict[str, Any]:
        return {}

    def for_layers(self, values: jax.Array) -> tuple[jax.Array, Self]:
        if self.transposed:
            raise ValueError("it is 2:4 along its output, not along its input")
        return values, self

    def locate(self, leaf: str, index: tuple[int, ...], other: Self) -> str:
        *batch, word, column = index
        with jax.ensure_compile_time_eval():
            changed = int(self.meta[index]) ^ int(other.meta[index])
        nibble = next(i for i in range(4) if changed >> 4 * i & 15)
        return name_group((*batch, 4 * word + nibble, column), self.k, self.transposed)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SemiInStack(InStack, SemiPattern):
    plain = SemiPattern
    index_names = ("meta", "layer", "stack")  # type: ignore[assignment]


@jax.jit
def _select(scores: jax.Array) -> jax.Array:
    if jnp.issubdtype(scores.dtype, jnp.floating):
        scores = scores.astype(scores.dtype if scores.dtype.itemsize > 1 else jnp.float32)
        scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    return layout.select(scores.astype(jnp.uint8) if scores.dtype == bool else scores)


def _bad_groups(meta: np.ndarray, k: int) -> np.ndarray:
    *batch, words, n = meta.shape
    bad = np.empty((*batch, 4 * words, n), bool)
    for nibble in range(4):
        codes = (meta >> 4 * nibble).astype(np.uint8)
        capacity = k - 4 * np.arange(nibble, 4 * words, 4)[:, None]
        first, second = codes & 3, codes >> 2 & 3
        limits = [np.where(capacity > i, capacity.clip(0, 4), 4).astype(np.uint8) for i in range(2)]
        bad[..., nibble::4, :] = (first >= np.minimum(second, limits[0])) | (second >= limits[1])
    return bad
