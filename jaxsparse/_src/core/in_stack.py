"""Lets a product read one layer of a stack where it lies. XLA would copy a slice before handing it to a kernel."""

import dataclasses
from typing import Any, ClassVar, Self

import jax

from jaxsparse._src.core.pattern import Pattern


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InStack(Pattern):
    """Takes the stack into a product, among the leaves that have no derivative.

    A format derives a class from this and from its `plain` pattern, and adds these fields to its `index_names`. The
    slice is an operand too, for derivatives and for the routes that need it. Otherwise XLA drops it.
    """

    layer: jax.Array  # a scalar or, in a ragged product, an index for each matrix
    stack: tuple[jax.Array, ...]  # its values, its pattern's leaves and any scales, with one batch dimension

    plain: ClassVar[Any]

    @classmethod
    def of(cls, pattern: Pattern, stack: Any, layer: jax.Array) -> Self:
        """The stack must have no derivative."""
        leaves = zip(jax.tree.leaves(stack), stack._leaf_sides(), strict=True)
        flat = tuple(leaf.reshape(-1, *leaf.shape[leaf.ndim - len(sides) :]) for leaf, sides in leaves)
        return cls(**vars(pattern), layer=layer, stack=flat)

    @property
    def leaf_sides(self) -> list[tuple[str | None, ...]]:
        own = self.for_other_values().leaf_sides
        stacked = [*own, (None, None)][: len(self.stack)]
        return [*own, (), *((None,) * (1 + len(sides)) for sides in stacked)]

    def for_other_values(self) -> Any:
        return self.plain(
            **{name: field for name, field in vars(self).items() if name not in ("layer", "stack")}
        )

    def for_shards(self) -> Any:
        return self.for_other_values()

    def place_in_stack(self, values: jax.Array) -> tuple[jax.Array, ...] | None:
        same = ((*self.layer.shape, *self.stack[0].shape[1:]), self.stack[0].dtype) == (
            values.shape,
            values.dtype,
        )
        return (self.layer, *self.stack[: 1 + len(self.plain.index_names)]) if same else None
