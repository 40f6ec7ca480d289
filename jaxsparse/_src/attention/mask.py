"""The mask that the fused attention kernels take."""

import dataclasses
import functools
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
_CORE_NDIM = {"tiles": 2, "bits": 3, "reach": 1, "labels": 2}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AttentionMask:
    """Which keys each query may see: those that a window, labels of documents and a table all allow.

    It is a pytree, and can be built under `jit` and `vmap`. Masks combine with `&`, `|` and `~`. The dimensions
    before `[queries, keys]` broadcast to `[batch, heads]`.

    `causal`, `window`, `documents` and their intersections need no table. Any other mask has one, of tiles that are
    empty, full or partial, with 2 KB of bits for each partial one. `max_partial` is its capacity for those. If that
    is too small, building raises; or if the mask is traced, attention gives NaN.

    Examples:
        >>> from jaxsparse import AttentionMask
        >>> mask = AttentionMask.window((4, 4), 1, 0) | AttentionMask.global_tokens((4, 4), 1)
        >>> mask.to_dense().astype(int).tolist()
        [[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0], [1, 0, 1, 1]]
    """

    sides: Sides = dataclasses.field(metadata={"static": True})
    # Each may be None. They have the same number of batch dimensions, any of which may be 1.
    tiles: Any = None
    bits: Any = None
    reach: Any = None  # int32 [..., 2]: how many keys before and after its own index a query sees
    labels: Any = None
    # The capacity for the partial tiles of traced labels, if `|` or `~` needs a table of them.
    spare: int = dataclasses.field(default=0, metadata={"static": True})

    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        batch = np.broadcast_shapes(
            *(leaf.shape[: -_CORE_NDIM[name]] for name, leaf in self._given().items())
        )
        return (*batch, *self.sides)

    @property
    def max_partial(self) -> int:
        return 0 if self.bits is None else self.bits.shape[-3]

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
        return _window(shape, "causal", _MOST_TOKENS, 0)

    @staticmethod
    def window(shape: Sequence[int], left: int, right: int) -> "AttentionMask":
        """Makes a mask in which query `i` sees the keys from `i - left` to `i + right`, both included."""
        return _window(shape, "window", as_count(left, "left", "window"), as_count(right, "right", "window"))

    @staticmethod
    def global_tokens(shape: Sequence[int], n: int) -> "AttentionMask":
        """Makes a mask in which the first `n` queries see every key, and every query sees the first `n` keys."""
        sides, count = _read_sides(shape, "global_tokens"), as_count(n, "n", "global_tokens")
        with eagerly():
            return _build(lambda: sources.border(sides, count), (), sides, 0)

    @staticmethod
    def documents(segment_ids: ArrayLike, *, max_partial: int | None = None) -> "AttentionMask":
        """Makes a mask in which tokens see those with the same id. The ids are `[tokens]` or `[batch, tokens]`.

        Any ids will do, since it needs no table. `|` and `~` make one, and `max_partial` is its capacity if the ids are
        traced. The default is enough for any ids up to 8192 tokens, and beyond that for contiguous documents.
        """
        ids = as_index(segment_ids, "segment_ids", "documents")
        if ids.ndim == 0:
            raise ValueError(f"documents: segment_ids must be [..., tokens], not {describe(ids)}")
        *items, count = ids.shape
        batch, sides = _read_shape((*items, *[1] * bool(items), count, count), "documents")
        spare = (
            max(4096, 8 * tiles.grid(sides)[0])
            if max_partial is None
            else as_count(max_partial, "max_partial", "documents")
        )
        if 0 in (*batch, count):
            return _nothing(batch, sides)
        with eagerly(ids):
            ids = (
                replicate(ids) if is_traced(ids) else np.unique(ids, return_inverse=True)[1].astype(np.int32)
            )
            labels = sources.labels_of(ids.reshape(-1, count))
            return AttentionMask(sides, labels=labels.reshape(*batch, *labels.shape[1:]), spare=spare)

    def __and__(self, other: "AttentionMask") -> "AttentionMask":
        batch = self._batch_with(other, "&")
        if 0 in (*batch, *self.sides):
            return _nothing(batch, self.sides)
        with eagerly(self, other):
            mine, theirs = (
                {
                    name: jnp.expand_dims(leaf, range(len(batch) + 2 - len(mask.shape)))
                    for name, leaf in mask.leaves().items()
                }
                for mask in (self, other)
            )
            leaves, both = mine | theirs, mine.keys() & theirs.keys()
            if "tiles" in both:
                a, b = (AttentionMask(self.sides, own["tiles"], own["bits"]) for own in (mine, theirs))
                leaves |= _combined(a, b, union=False).leaves()
            if "reach" in both:
                leaves["reach"] = jnp.minimum(mine["reach"], theirs["reach"])
            if "labels" in both:
                pair = jnp.broadcast_arrays(*(replicate(own["labels"]) for own in (mine, theirs)))
                ids = (labels[..., :TILE].reshape(-1, TILE * labels.shape[-2]) for labels in pair)
                leaves["labels"] = sources.labels_of(*ids).reshape(pair[0].shape)
            return AttentionMask(self.sides, **leaves, spare=self.spare + other.spare)

    def __or__(self, other: "AttentionMask") -> "AttentionMask":
        self._batch_with(other, "|")
        with eagerly(self, other):
            return _combined(self.tabulated(), other.tabulated(), union=True)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "AttentionMask":
        with eagerly(self):
            table = self.tabulated()
            leaves = table._flat(batch := self.shape[:-2])
            return _build(lambda: sources.inverted(leaves), batch, self.sides, table.max_partial)

    def __bool__(self) -> bool:
        raise TypeError("an AttentionMask is neither true nor false. Combine masks with &, | and ~.")

    def _batch_with(self, other: "AttentionMask", sign: str) -> tuple[int, ...]:
        if not isinstance(other, AttentionMask):
            raise TypeError(f"cannot compute {self} {sign} {describe(other)}. Use AttentionMask.from_dense.")
        pairs = zip(self.shape[-3::-1], other.shape[-3::-1], strict=False)
        if self.sides != other.sides or any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ValueError(f"cannot compute {self} {sign} {other}: their shapes differ")
        return _read_shape(np.broadcast_shapes(self.shape, other.shape), sign)[0]

    def tabulated(self) -> "AttentionMask":
        """Returns the same mask as a table alone."""
        leaves, sides = self.leaves(), self.sides

        def of_rule(
            name: str, source: Callable[[jax.Array], sources.Source], if_traced: int
        ) -> AttentionMask:
            leaf, ndim = replicate(leaves[name]), _CORE_NDIM[name]
            return _build(
                lambda: source(leaf.reshape(-1, *leaf.shape[-ndim:])),
                leaf.shape[:-ndim],
                sides,
                0,
                None,
                if_traced,
            )

        with eagerly(self):
            parts = [AttentionMask(sides, self.tiles, self.bits)] * ("tiles" in leaves)
            if "reach" in leaves:  # each of whose two edges crosses at most two tiles of a row
                parts.append(
                    of_rule("reach", functools.partial(sources.band, sides), 4 * tiles.grid(sides)[0])
                )
            if "labels" in leaves:
                parts.append(of_rule("labels", sources.documents, self.spare))
            return functools.reduce(functools.partial(_combined, union=False), parts)

    def validate(self) -> None:
        """Raises if the mask was traced when it was built, and turned out not to fit or not to be valid."""
        if is_traced(*self.leaves().values()):
            raise TypeError(
                "a traced AttentionMask cannot be checked or expanded. Do this outside jit and vmap."
            )
        if self.tiles is None:
            return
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
            return _expand(*self.tabulated()._flat(self.shape[:-2]), self.sides).reshape(self.shape)

    def _given(self) -> dict[str, Any]:
        return {name: leaf for name in _CORE_NDIM if (leaf := getattr(self, name)) is not None}

    def leaves(self) -> dict[str, jax.Array]:
        """Returns those that it has, by name, after checking their types."""
        given, grid = self._given(), tiles.grid(self.sides)
        capacity = max(1, *given["bits"].shape[-3:-2]) if "bits" in given and given["bits"].ndim > 2 else 1
        cores = {"tiles": grid, "bits": (capacity, TILE, WORDS), "reach": (2,), "labels": (grid[0], TILE + 4)}
        batches = {name: leaf.shape[: -_CORE_NDIM[name]] for name, leaf in given.items()}
        if (
            any(
                leaf.shape != batches[name] + cores[name]
                or leaf.dtype != ("uint32" if name == "bits" else "int32")
                for name, leaf in given.items()
            )
            or len(set(map(len, batches.values()))) != 1
            or batches.get("tiles") != batches.get("bits")
        ):
            raise ValueError(
                f"an AttentionMask of {self.sides} cannot have the leaves {', '.join(map(describe, given.values()))}. "
                "Build it with one of its constructors."
            )
        return given

    def _flat(self, batch: tuple[int, ...]) -> sources.Leaves:
        codes, bits = (
            jnp.broadcast_to(replicate(leaf), batch + leaf.shape[-ndim:]).reshape(
                math.prod(batch), *leaf.shape[-ndim:]
            )
            for leaf, ndim in ((self.tiles, 2), (self.bits, 3))
        )
        return codes, bits

    def __repr__(self) -> str:
        if not all(
            len(getattr(leaf, "shape", ())) >= _CORE_NDIM[name] for name, leaf in self._given().items()
        ):
            return f"AttentionMask({self.sides}, {self._given()})"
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


def _read_sides(shape: Any, caller: str) -> Sides:
    return _read_shape(as_sizes(shape, "shape", caller, least=0), caller)[1]


def _window(shape: Any, caller: str, left: int, right: int) -> AttentionMask:
    sides = _read_sides(shape, caller)
    with eagerly():
        return AttentionMask(sides, reach=jnp.array([min(left, sides[0]), min(right, sides[1])], jnp.int32))


def _nothing(batch: tuple[int, ...], sides: Sides) -> AttentionMask:
    """Makes a mask that has no entries."""
    return AttentionMask(
        sides,
        jnp.zeros(batch + tiles.grid(sides), jnp.int32),
        jnp.zeros((*batch, 1, TILE, WORDS), jnp.uint32),
    )


def _combined(a: AttentionMask, b: AttentionMask, union: bool) -> AttentionMask:
    """Takes two tables."""
    batch = np.broadcast_shapes(a.shape, b.shape)[:-2]
    return _build(
        lambda: sources.combined(a._flat(batch), b._flat(batch), union),
        batch,
        a.sides,
        a.max_partial + b.max_partial,
    )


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
        return _nothing(batch, sides)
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
    return AttentionMask(sides, codes.reshape(batch + grid), bits.reshape(*batch, *bits.shape[1:]))


@jax.jit(static_argnums=2)
def _expand(codes: jax.Array, bits: jax.Array, sides: Sides) -> jax.Array:
    masks, rows, columns = codes.shape
    words = jax.vmap(jax.vmap(tiles.bits_at, (0, None)))(codes.reshape(masks, rows * columns), bits)
    words = words.reshape(masks, rows, columns, TILE, WORDS).swapaxes(2, 3)
    return tiles.unpack(words.reshape(masks, rows * TILE, columns * WORDS))[:, : sides[0], : sides[1]]
