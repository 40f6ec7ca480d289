"""The mask that the fused attention kernels take."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsparse._src.attention import sources, tiles
from jaxsparse._src.attention.programs import program_of
from jaxsparse._src.attention.tiles import TILE, WORDS, Sides
from jaxsparse._src.core.arguments import as_count, as_index, as_sizes
from jaxsparse._src.core.diagnostics import describe, eagerly, first_true, in_matrix, is_traced
from jaxsparse._src.core.matrix import DENSE
from jaxsparse._src.core.sharding import replicate

_MOST_TOKENS = 1 << 30
_MOST_TILES = 1 << 28  # in all masks of a batch
_TRACED_PARTIAL = 1 << 16  # the capacity for a function's partial tiles, when they cannot be counted


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AttentionMask:
    """Which keys each query may see, as tiles that are empty, full or partial, with bits for the partial ones.

    It is a pytree, and can be built under `jit` and `vmap`. Masks combine with `&`, `|` and `~`. The dimensions
    before `[queries, keys]` broadcast to `[batch, heads]`.

    `max_partial` is each mask's capacity for partial tiles, at 2 KB each. If it is too small, building raises;
    or if the mask is traced, attention gives NaN.

    Examples:
        >>> from jaxsparse import AttentionMask
        >>> mask = AttentionMask.window((4, 4), 1, 0) | AttentionMask.global_tokens((4, 4), 1)
        >>> mask.to_dense().astype(int).tolist()
        [[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 1, 1]]
    """

    tiles: jax.Array
    bits: jax.Array
    sides: Sides = dataclasses.field(metadata={"static": True})

    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.tiles.shape[:-2], *self.sides)

    @property
    def max_partial(self) -> int:
        return self.bits.shape[-3]

    @staticmethod
    def from_function(
        fn: Callable[[Any, Any], Any], shape: Sequence[int], *, max_partial: int | None = None
    ) -> "AttentionMask":
        """Allows what `fn(query_index, key_index)` is true for, a few tiles at a time.

        Args:
            fn: A JAX function of two int32 scalars. It gives a bool, or an array that broadcasts to `shape[:-2]`.
            shape: `(..., queries, keys)`.
            max_partial: By default, as many as there are; or up to 65,536 if `fn` reads traced arrays.
        """
        if not callable(fn):
            raise TypeError(f"from_function needs a function of a query and a key, not {describe(fn)}")
        batch, sides = _read_shape(shape, "from_function")
        index = jax.ShapeDtypeStruct((), jnp.int32)
        traced, sample = jax.make_jaxpr(lambda *at: jnp.asarray(fn(*at)), return_shape=True)(index, index)
        if sample.dtype != bool or not broadcasts(sample.shape, batch):
            raise TypeError(
                f"from_function: fn must give bools that broadcast to {batch}, not {describe(sample)}"
            )
        program, constants = program_of(fn, traced.jaxpr), list(traced.consts)
        with eagerly(constants):
            return _build(
                lambda: sources.function(program, constants, batch, sides),
                batch,
                sides,
                0,
                max_partial,
                _TRACED_PARTIAL,
            )

    @staticmethod
    def from_dense(mask: ArrayLike, *, max_partial: int | None = None) -> "AttentionMask":
        """Allows the nonzeros of `mask[..., queries, keys]`, in which nothing may be negative or NaN.

        `max_partial` is by default as many as there are, or all tiles if `mask` is traced.
        """
        if not isinstance(mask, (*DENSE, list, tuple)):
            raise TypeError(f"from_dense needs an array, not a {type(mask).__name__}")
        with eagerly(mask):
            batch, sides = _read_shape(np.shape(mask), "from_dense")
            dense = replicate(jnp.asarray(mask))
            if dense.dtype != bool and not is_traced(dense) and not (dense >= 0).all():
                at = first_true(~(dense >= 0))
                raise ValueError(
                    f"from_dense: the mask holds {dense[at]} at {list(at)}. Pass `bias == 0` for an additive one."
                )
            return _build(
                lambda: sources.dense(dense.reshape(-1, *sides)), batch, sides, 0, max_partial, _MOST_TILES
            )

    @staticmethod
    def causal(shape: Sequence[int]) -> "AttentionMask":
        """Makes a mask in which query `i` sees the keys up to `i`. `shape` is `(queries, keys)`."""
        return _ready_made(sources.band, shape, "causal", _MOST_TOKENS, 0)

    @staticmethod
    def window(shape: Sequence[int], left: int, right: int) -> "AttentionMask":
        """Makes a mask in which query `i` sees the keys from `i - left` to `i + right`, both included."""
        reach = as_count(left, "left", "window"), as_count(right, "right", "window")
        return _ready_made(sources.band, shape, "window", *reach)

    @staticmethod
    def global_tokens(shape: Sequence[int], n: int) -> "AttentionMask":
        """Makes a mask in which the first `n` queries see every key, and every query sees the first `n` keys."""
        return _ready_made(sources.border, shape, "global_tokens", as_count(n, "n", "global_tokens"))

    @staticmethod
    def documents(segment_ids: ArrayLike, *, max_partial: int | None = None) -> "AttentionMask":
        """Makes a mask in which tokens see those with the same id. The ids are `[tokens]` or `[batch, tokens]`.

        The default `max_partial` is enough for any ids up to 8192 tokens, and beyond that for documents that are each
        contiguous.
        """
        ids = as_index(segment_ids, "segment_ids", "documents")
        if ids.ndim == 0:
            raise ValueError(f"documents: segment_ids must be [..., tokens], not {describe(ids)}")
        *items, count = ids.shape
        batch, sides = _read_shape((*items, *[1] * bool(items), count, count), "documents")
        with eagerly(ids):
            ids = (
                replicate(ids) if is_traced(ids) else np.unique(ids, return_inverse=True)[1].astype(np.int32)
            )
            capacity = max(4096, 8 * tiles.grid(sides)[0])
            return _build(
                lambda: sources.documents(ids.reshape(-1, count)), batch, sides, capacity, max_partial
            )

    def __and__(self, other: "AttentionMask") -> "AttentionMask":
        return self._combine(other, "&")

    def __or__(self, other: "AttentionMask") -> "AttentionMask":
        return self._combine(other, "|")

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "AttentionMask":
        with eagerly(self):
            leaves = self._flat(batch := self.shape[:-2])
            return _build(lambda: sources.inverted(leaves), batch, self.sides, self.max_partial)

    def __bool__(self) -> bool:
        raise TypeError("an AttentionMask is neither true nor false. Combine masks with &, | and ~.")

    def _combine(self, other: "AttentionMask", sign: str) -> "AttentionMask":
        if not isinstance(other, AttentionMask):
            raise TypeError(f"cannot compute {self} {sign} {describe(other)}. Use AttentionMask.from_dense.")
        pairs = zip(self.shape[-3::-1], other.shape[-3::-1], strict=False)
        if self.sides != other.sides or any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ValueError(f"cannot compute {self} {sign} {other}: their shapes differ")
        batch, sides = _read_shape(np.broadcast_shapes(self.shape, other.shape), sign)
        with eagerly(self, other):
            operands = self._flat(batch), other._flat(batch), sign == "|"
            return _build(
                lambda: sources.combined(*operands), batch, sides, self.max_partial + other.max_partial
            )

    def validate(self) -> None:
        """Raises if the mask was traced when it was built, and turned out not to fit or not to be valid."""
        if is_traced(*self.leaves()):
            raise TypeError(
                "a traced AttentionMask cannot be checked or expanded. Do this outside jit and vmap."
            )
        with eagerly():
            lost = tiles.is_lost(self.tiles, self.bits)
            if lost.any():
                *batch, row, column = first_true(lost)
                raise ValueError(
                    f"{self} lacks the tile from query {row * TILE} and key {column * TILE}{in_matrix(batch)}: "
                    "its max_partial was too small, or its dense mask held a negative number"
                )

    def to_dense(self) -> jax.Array:
        """Returns the mask as an array of bools. Works only outside `jit` and `vmap`."""
        self.validate()
        with eagerly():
            return _expand(*self._flat(self.shape[:-2]), self.sides).reshape(self.shape)

    def leaves(self) -> sources.Leaves:
        batch = self.tiles.shape[:-2]
        if (
            (self.tiles.dtype, self.tiles.shape[-2:]) != (jnp.int32, tiles.grid(self.sides))
            or self.bits.dtype != jnp.uint32
            or self.bits.ndim < 3
            or self.bits.shape != (*batch, max(1, self.max_partial), TILE, WORDS)
        ):
            raise ValueError(
                f"an AttentionMask of {self.sides} cannot have the leaves {describe(self.tiles)} and "
                f"{describe(self.bits)}. Build it with one of its constructors."
            )
        return self.tiles, self.bits

    def _flat(self, batch: tuple[int, ...]) -> sources.Leaves:
        codes, bits = (
            jnp.broadcast_to(replicate(leaf), batch + leaf.shape[-ndim:]).reshape(
                math.prod(batch), *leaf.shape[-ndim:]
            )
            for leaf, ndim in zip(self.leaves(), (2, 3), strict=True)
        )
        return codes, bits

    def __repr__(self) -> str:
        if not all(
            len(getattr(leaf, "shape", ())) > ndim for leaf, ndim in ((self.tiles, 1), (self.bits, 2))
        ):
            return f"AttentionMask({self.tiles!r}, {self.bits!r}, {self.sides})"
        return f"AttentionMask([{','.join(map(str, self.shape))}], max_partial={self.max_partial})"


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def _read_shape(shape: Any, caller: str) -> tuple[tuple[int, ...], Sides]:
    if not isinstance(shape, tuple | list) or len(shape) < 2:
        raise TypeError(f"{caller}: the shape must be (..., queries, keys), not {shape!r}")
    *batch, queries, keys = (as_count(size, "a size", caller) for size in shape)
    if max(queries, keys) > _MOST_TOKENS or math.prod((*batch, *tiles.grid((queries, keys)))) > _MOST_TILES:
        raise ValueError(
            f"{caller}: a mask has up to 2^30 tokens a side and 2^28 tiles of {TILE} x {TILE}, not {shape}"
        )
    return tuple(batch), (queries, keys)


def _ready_made(source: Callable[..., sources.Source], shape: Any, caller: str, *sizes: int) -> AttentionMask:
    batch, sides = _read_shape(as_sizes(shape, "shape", caller, least=0), caller)
    with eagerly():
        return _build(lambda: source(sides, *sizes), batch, sides, 0)


def _build(
    make: Callable[[], sources.Source],
    batch: tuple[int, ...],
    sides: Sides,
    capacity: int,
    max_partial: Any = None,
    if_traced: int = 0,
) -> AttentionMask:
    """Builds a mask of capacity `max_partial`. By default `capacity` grows as needed, or to `if_traced` under `jit`."""
    grid = tiles.grid(sides)
    if max_partial is not None:
        capacity = as_count(max_partial, "max_partial", "AttentionMask")
    if 0 in (*batch, *sides):
        return AttentionMask(
            jnp.zeros(batch + grid, jnp.int32), jnp.zeros((*batch, 1, TILE, WORDS), jnp.uint32), sides
        )
    source = make()
    if not is_traced(source.kinds):
        needed = int((np.asarray(source.kinds) == tiles.PARTIAL).sum((1, 2)).max())
        if max_partial is not None and needed > capacity:
            raise ValueError(f"AttentionMask: max_partial is {capacity}, but this mask needs {needed}")
        capacity = max(capacity, needed)
    elif max_partial is None:
        capacity = max(capacity, if_traced)
    capacity, copies = max(1, min(capacity, math.prod(grid))), math.prod(batch) * source.work
    codes, bits = tiles.assemble(
        source.kinds, source.operands, source.shared, source.bits_of, sides, capacity, copies
    )
    return AttentionMask(codes.reshape(batch + grid), bits.reshape(*batch, *bits.shape[1:]), sides)


@jax.jit(static_argnums=2)
def _expand(codes: jax.Array, bits: jax.Array, sides: Sides) -> jax.Array:
    masks, rows, columns = codes.shape
    words = jax.vmap(jax.vmap(tiles.bits_at, (0, None)))(codes.reshape(masks, rows * columns), bits)
    words = words.reshape(masks, rows, columns, TILE, WORDS).swapaxes(2, 3)
    return tiles.unpack(words.reshape(masks, rows * TILE, columns * WORDS))[:, : sides[0], : sides[1]]
