"""Lets a product read one layer of a stack where it lies. XLA would copy a slice before handing it to a kernel."""

import dataclasses
from typing import Any

import jax

from jaxsparse._src.formats.semi.pattern import SemiPattern


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _InStack(SemiPattern):
    """Takes the stack into a product, among the leaves that have no derivative.

    The slice is an operand too, for derivatives and for the routes that need it. Otherwise XLA drops it.
    """

    stack_values: jax.Array
    stack_meta: jax.Array
    layer: jax.Array

    index_names = ("meta", "stack_values", "stack_meta", "layer")  # type: ignore[assignment]

    @property
    def leaf_sides(self) -> list[tuple[str | None, ...]]:
        return [*super().leaf_sides, (None,) * 3, (None,) * 3, ()]

    def for_other_values(self) -> SemiPattern:  # type: ignore[override]
        return SemiPattern(meta=self.meta, **dict(self._flatten()[1]))

    def for_shards(self) -> SemiPattern:  # type: ignore[override]
        return self.for_other_values()

    @property
    def place_in_stack(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.layer, self.stack_values, self.stack_meta


def in_stack(pattern: SemiPattern, stack: Any, layer: jax.Array) -> SemiPattern:
    """The stack must have no derivative."""
    values, meta = (leaf.reshape(-1, *leaf.shape[-2:]) for leaf in (stack.values, stack.pattern.meta))
    return _InStack(**vars(pattern), stack_values=values, stack_meta=meta, layer=layer)
