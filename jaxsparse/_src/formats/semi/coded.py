"""Takes the codes of a quantised 2:4 matrix, and their groups' scales, into a product."""

import dataclasses
from typing import Self

import jax

from jaxsparse._src.formats.semi.pattern import SemiInStack, SemiPattern


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SemiCoded(SemiPattern):
    """Has the codes among the leaves that have no derivative, and kernels read those.

    The dequantised values are an operand too, for derivatives and for the routes that need them. Otherwise XLA drops
    them.
    """

    codes: jax.Array  # int8, float8_e4m3fn, or uint8 that packs 4-bit codes
    scale: jax.Array  # float32 [..., groups, n]
    # For one layer of a stack: its index, and the stack's codes, meta and scales.
    place: tuple[jax.Array, ...]
    group_size: int

    index_names = ("meta", "codes", "scale", "place")  # type: ignore[assignment]

    @classmethod
    def of(cls, pattern: SemiPattern, codes: jax.Array, scale: jax.Array, group_size: int) -> Self:
        in_place = isinstance(pattern, SemiInStack) and pattern.stack[2].shape[1:] == scale.shape[-2:]
        place = (pattern.place_in_stack(codes) if in_place else None) or ()
        if isinstance(pattern, SemiInStack) and place:
            place = *place, pattern.stack[2].astype(scale.dtype)
        plain = pattern.for_other_values().broadcast_to(codes.shape[:-2])
        return cls(**vars(plain), codes=codes, scale=scale, place=place, group_size=group_size)

    @property
    def leaf_sides(self) -> list[tuple[str | None, ...]]:
        place: list[tuple[str | None, ...]] = [(), *[(None,) * 3] * 3] if self.place else []
        return [*super().leaf_sides, ("k", "n"), ("k", "n"), *place]

    def shardable(self, side: str | None) -> str | None:
        return None if side == "k" and self.k % self.group_size else super().shardable(side)

    def for_other_values(self) -> Self:
        own = "codes", "scale", "place", "group_size"
        return SemiPattern(**{name: field for name, field in vars(self).items() if name not in own})  # type: ignore[return-value]

    def for_shards(self) -> Self:
        return dataclasses.replace(self, place=())

    def place_in_stack(self, values: jax.Array) -> tuple[jax.Array, ...] | None:
        return self.place if self.place and values is self.codes and self.place[1].ndim == 3 else None
