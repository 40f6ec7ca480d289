"""Attention in XLA, one tile at a time. It skips the empty ones, and holds the scores of no other than the current.

The operands have one batch dimension, any float dtype and any count of features. Statistics are as in
ffi/attention/layout.h. Every derivative follows from `sums`, whose terms are the tiles' own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.attention import scores, tiles
from jaxsparse._src.attention.operands import DENSE_NAMES, Operands, Options, own_labels, with_own_table
from jaxsparse._src.attention.tiles import TILE
from jaxsparse._src.core.dtypes import acc_dtype

Arrays = dict[str, jax.Array]

# Which tokens each operand has along its dimensions after `[batch, key heads, heads in a group]`.
_SIDES = {"q": "q-", "k": "k-", "v": "k-", "bias": "qk", "query_labels": "q", "key_labels": "k"}


class _Job:
    """Holds arrays as `[batch, key heads, heads in a group, ...]`, where any of the three may be 1."""

    def __init__(self, x: Operands, options: Options) -> None:
        x = with_own_table(x)
        self.options, self.like, self.wide = options, x, acc_dtype(x.q.dtype)
        self.queries, self.keys, self.key_heads = x.q.shape[1], x.k.shape[1], x.k.shape[2]
        self.sizes = {"q": min(TILE, self.queries), "k": min(TILE, self.keys)}  # of a tile
        self.planes, labels = x.mask_planes(), own_labels(x)
        given = x._replace(labels=None, tiles=None, bits=None).given()
        if x.labels is not None:
            given |= dict(
                zip(
                    ("query_labels", "key_labels"),
                    (jax.lax.collapse(each[..., :TILE], 2) for each in labels),
                    strict=True,
                )
            )
        self.arrays = {
            name: self.arranged(array, _SIDES.get(name, ""), name in DENSE_NAMES)
            for name, array in given.items()
        }
        self.codes = self._codes(x, *labels)

    def arranged(self, array: jax.Array, sides: str, by_token: bool = False) -> jax.Array:
        array = array.swapaxes(1, 2) if by_token else array
        spare = [
            -size % self.sizes[side] if side != "-" and size > 1 else 0
            for side, size in zip(sides, array.shape[2:], strict=False)
        ]
        array = jnp.pad(array, [(0, 0), (0, 0), *((0, each) for each in spare)]) if any(spare) else array
        return array.reshape(len(array), min(self.key_heads, array.shape[1]), -1, *array.shape[2:])

    def restored(self, array: jax.Array, shape: Sequence[int], by_token: bool = False) -> jax.Array:
        array = jax.lax.collapse(array, 1, 3)
        return (array.swapaxes(1, 2) if by_token else array)[tuple(map(slice, shape))]

    def by_query(self, fill: float, features: int) -> jax.Array:
        q = self.arrays["q"]
        return jnp.full_like(q, fill, self.wide, (*q.shape[:-1], features))

    def from_statistic(self, statistic: jax.Array) -> jax.Array:
        return self.arranged(statistic[..., : self.queries, None], "q-")

    def as_statistic(self, array: jax.Array, fill: float) -> jax.Array:
        own = jax.lax.collapse(array, 1, 3)[..., : self.queries, 0]
        return jnp.pad(own, [(0, 0), (0, 0), (0, -self.queries % TILE)], constant_values=fill)

    def as_result(self, array: jax.Array) -> jax.Array:
        return self.restored(array, self.like.q.shape[:3], by_token=True)

    def _codes(self, x: Operands, query_labels: Any, key_labels: Any) -> jax.Array:
        """Returns the table's code for each tile of each mask, or `EMPTY` where another part allows nothing."""
        sides = self.queries, self.keys
        offset = jnp.zeros((1, 1, 1, 1), jnp.int32) if x.offset is None else x.offset[..., None, None]
        codes = (
            jnp.full((*self.planes, *tiles.grid(sides)), tiles.FULL, jnp.int32)
            if x.tiles is None
            else x.tiles
        )
        some = jnp.ones((1, 1, 1, 1), bool)
        if x.reach is not None:
            some &= (
                tiles.band_kinds(sides, x.reach[..., :1, None] - offset, x.reach[..., 1:, None] + offset)
                != tiles.EMPTY
            )
        if x.key_lengths is not None:
            some &= (
                x.key_lengths[..., None, None] > jnp.arange(0, self.keys, TILE, jnp.int32)[None, None, None]
            )
        if x.labels is not None:
            some &= tiles.label_kinds(query_labels, key_labels) != tiles.EMPTY
        outside = (offset < 0) | (offset > self.options.length - self.queries)
        return jnp.broadcast_to(
            jnp.where(outside, tiles.LOST, jnp.where(some, codes, tiles.EMPTY)), self.planes + codes.shape[2:]
        )

    def walk(self, step: Callable[["_Tile", Any], Any], state: Any, reversible: bool = False) -> Any:
        """A loop that reverse mode can differentiate has a turn for each tile, whether it is empty or not."""
        live = (self.codes != tiles.EMPTY).ravel()

        def visit(place: jax.Array, state: Any) -> Any:
            return step(_Tile(self, place), state)

        if reversible:
            turn = jax.checkpoint(
                lambda state, i: (jax.lax.cond(live[i], visit, lambda _, state: state, i, state), None)
            )
            return jax.lax.scan(turn, state, jnp.arange(len(live), dtype=jnp.int32))[0]
        places = jnp.nonzero(live, size=live.size)[0].astype(jnp.int32)
        return jax.lax.fori_loop(0, live.sum(), lambda i, state: visit(places[i], state), state)


class _Tile:
    """A tile of one mask, in all the heads and batch items that have that mask."""

    def __init__(self, job: _Job, place: jax.Array) -> None:
        self.job, group = job, job.arrays["q"].shape[2]
        item, head, row, column = (
            index.astype(jnp.int32) for index in jnp.unravel_index(place, job.codes.shape)
        )
        self.starts = item, *jnp.divmod(head, jnp.int32(group))
        self.shared = job.planes[0] == 1, job.planes[1] == 1, job.planes[1] == 1
        self.tokens = {"q": row * TILE, "k": column * TILE}
        self.parts = {name: self.read(array, _SIDES.get(name, "")) for name, array in job.arrays.items()}
        queries, self.keys = (
            self.tokens[side] + jax.lax.broadcasted_iota(jnp.int32, (1, 1, 1, *job.sizes.values()), 3 + i)
            for i, side in enumerate("qk")
        )
        self.positions = queries + self._each("offset", 0)
        code, bits = job.codes[item, head, row, column], job.like.bits
        self.lost = code < tiles.EMPTY if bits is None else tiles.is_lost(code, bits)
        self.allowed = (queries < job.queries) & (
            self.keys < jnp.minimum(job.keys, self._each("key_lengths", job.keys))
        )
        if bits is not None:
            number = jnp.where(
                code < 0,
                code,
                (item % len(bits) * bits.shape[1] + head % bits.shape[1]) * bits.shape[2] + code,
            )
            stored = tiles.unpack(tiles.bits_at(number, jax.lax.collapse(bits, 0, 3)))
            self.allowed &= stored[None, None, None, : job.sizes["q"], : job.sizes["k"]]
        if (reach := self.parts.get("reach")) is not None:
            ahead = self.keys - self.positions
            self.allowed &= (-reach[..., :1, None] <= ahead) & (ahead <= reach[..., 1:, None])
        if "key_labels" in self.parts:
            self.allowed &= self.parts["query_labels"][..., None] == self.parts["key_labels"][..., None, :]
        if "bias" in self.parts:
            self.allowed &= self.parts["bias"] != -jnp.inf
        self.allowed |= self.lost

    def _each(self, name: str, default: Any = None, parts: Arrays | None = None) -> Any:
        """Returns an operand that has one number for each head."""
        parts = parts or self.parts
        return parts[name][..., None, None] if name in parts else default

    def _window(self, array: jax.Array, sides: str) -> tuple[list[jax.Array], list[int]]:
        sides = sides.ljust(array.ndim - 3, "-")
        starts = [*self.starts, *(self.tokens.get(side, jnp.int32(0)) for side in sides)]
        sizes = [size if shared else 1 for size, shared in zip(array.shape, self.shared, strict=False)]
        return starts, [
            *sizes,
            *(
                min(size, self.job.sizes.get(side, size))
                for side, size in zip(sides, array.shape[3:], strict=True)
            ),
        ]

    def read(self, array: jax.Array, sides: str = "q-") -> jax.Array:
        part = jax.lax.dynamic_slice(array, *self._window(array, sides))
        return part.astype(self.job.wide) if jnp.issubdtype(array.dtype, jnp.floating) else part

    def write(self, array: jax.Array, part: jax.Array, sides: str = "q-") -> jax.Array:
        return jax.lax.dynamic_update_slice(array, part, self._window(array, sides)[0])

    def add(self, array: jax.Array, part: jax.Array, sides: str = "q-") -> jax.Array:
        return self.write(array, self.read(array, sides) + part, sides)

    def scores(self, parts: Arrays) -> tuple[jax.Array, jax.Array]:
        """Returns the scores before the mask, as logarithms to base 2, and the values to go with them."""
        options = self.job.options
        (of_queries, q), (of_keys, k, v) = scores.cleaned(parts["q"]), scores.cleaned(parts["k"], parts["v"])
        products = jnp.einsum("bhgqd,bhxkd->bhgqk", q, k, precision=options.precision)
        made = scores.modified(
            products,
            options.scale,
            options.cap,
            self._each("slopes", None, parts),
            self.keys - self.positions,
            parts.get("bias"),
        )
        # The sums come last, so that every pass rounds a huge score alike, whatever is fused with it.
        return made / math.log(2) + of_queries + of_keys.mT + jnp.where(self.lost, jnp.nan, 0).astype(
            made.dtype
        ), v

    def weighed(self, weights: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the sums of the weighted values, and of the weights."""
        kept = scores.dropped_out(
            weights, self._each("seeds"), self.positions, self.keys, self.job.options.dropped
        )
        return jnp.einsum("bhgqk,bhxkd->bhgqd", kept, v, precision=self.job.options.precision), weights.sum(
            -1, keepdims=True
        )

    def sums(self, lse: jax.Array, changed: Arrays) -> tuple[jax.Array, jax.Array]:
        made, v = self.scores(self.parts | changed)
        return self.weighed(
            jnp.where(self.allowed, jnp.exp2(jnp.where(self.allowed, made - self.read(lse), 0)), 0), v
        )


def forward(x: Operands, options: Options) -> list[jax.Array]:
    job = _Job(x, options)

    def step(tile: _Tile, state: list[jax.Array]) -> list[jax.Array]:
        (old, acc, total), (made, v) = map(tile.read, state), tile.scores(tile.parts)
        made = jnp.where(tile.allowed, made, -jnp.inf)
        top = jnp.maximum(old, made.max(-1, keepdims=True))
        base = jnp.where(top == -jnp.inf, 0, top)
        more, factor = tile.weighed(jnp.exp2(made - base), v), jnp.exp2(old - base)
        return list(map(tile.write, state, (top, factor * acc + more[0], factor * total + more[1])))

    top, acc, total = job.walk(
        step, [job.by_query(-jnp.inf, 1), job.by_query(0, x.v.shape[-1]), job.by_query(0, 1)]
    )
    lse = job.as_statistic(jnp.where(total == 0, jnp.inf, top + jnp.log2(total)), jnp.inf)
    return [job.as_result(jnp.where(total == 0, 0, acc / total)).astype(x.q.dtype), lse]


def sums(x: Operands, lse: jax.Array, options: Options, reversible: bool) -> list[jax.Array]:
    """Returns the result and ones, unrounded, as sums of weights for which `lse` is given and so does not move."""
    job = _Job(x, options)
    own = job.from_statistic(lse)
    zeros = [job.by_query(0, x.v.shape[-1]), job.by_query(0, 1)]
    values, total = job.walk(
        lambda tile, state: list(map(tile.add, state, tile.sums(own, {}))), zeros, reversible
    )
    return [job.as_result(values), job.as_statistic(total, 0)]


def normaliser(
    x: Operands, lse: jax.Array, options: Options, reversible: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the `lse` to give `sums`, and what the weights then add up to, by which all derivatives are divided.

    That is 1 unless a bias such as -1e9 lies on a whole row, beside which `lse` has no digits left for the sum.
    """
    if x.bias is None:
        return lse, jnp.ones_like(lse)
    lse = forward(jax.lax.stop_gradient(x), options)[1]
    total = sums(x, lse, options, reversible)[1]
    return lse, jnp.where(total == 0, 1, total)


def beside_result(statistic: jax.Array, x: Operands) -> jax.Array:
    """Lays a statistic out so that it broadcasts to the result."""
    return statistic.mT[:, : x.q.shape[1], :, None]


def gradients(
    x: Operands,
    cotangent: jax.Array,
    lse: jax.Array,
    deltas: jax.Array,
    options: Options,
    names: Sequence[str],
) -> list[jax.Array]:
    """Returns the unrounded gradients of these operands: those of `sums`, for the cotangent and minus the deltas."""
    job, (lse, total) = _Job(x, options), normaliser(x, lse, options, reversible=False)
    cotangent, deltas = cotangent.astype(total.dtype) / beside_result(total, x), deltas / total
    own, of_sums = (
        job.from_statistic(lse),
        (job.arranged(cotangent, "q-", by_token=True), -job.from_statistic(deltas)),
    )

    def step(tile: _Tile, state: Arrays) -> Arrays:
        pull = jax.vjp(functools.partial(tile.sums, own), {name: tile.parts[name] for name in names})[1]
        (parts,) = pull(tuple(map(tile.read, of_sums)))
        return {name: tile.add(state[name], parts[name], _SIDES.get(name, "")) for name in names}

    totals = job.walk(step, {name: jnp.zeros_like(job.arrays[name], job.wide) for name in names})
    return [job.restored(totals[name], getattr(x, name).shape, name in DENSE_NAMES) for name in names]
