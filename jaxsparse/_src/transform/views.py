"""Follows a weight through the operations that only move or cast its entries, without running them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxsparse._src.core.compat import type_of
from jaxsparse._src.core.dense_weights import Label
from jaxsparse._src.core.sharding import axes_of, count_shards, replicate


class Factor(NamedTuple):
    """A run of `size` places along an axis of the source, `stride` apart."""

    axis: int
    stride: int
    size: int


Dim = tuple[Factor, ...]  # from major to minor. A dimension of size 1 has none.

PICKS = -1  # as a factor's axis, says that it runs along a view's picks


class Picks(NamedTuple):
    """The places that many indices have gathered from a stack, as a router's choice of experts does."""

    places: Any  # int32 [picks]
    is_outside: Any = None  # whether each index missed the stack, which makes its matrices NaN


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["source", "offsets", "is_outside", "origin", "picks"],
    meta_fields=[
        "label",
        "sizes",
        "dims",
        "starts",
        "casts",
        "shards",
        "picked",
        "misses_are_zero",
        "explicit",
    ],
)
@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """An array that consists of entries of `source`, which has the shape `sizes`.

    Along each axis of the source, it begins at a static start plus a traced offset.
    """

    source: Any
    label: Label
    sizes: tuple[int, ...]
    dims: tuple[Dim, ...]
    starts: tuple[int, ...]
    offsets: tuple[Any, ...]  # None where there is none
    casts: tuple[jnp.dtype, ...] = ()
    is_outside: Any = None  # whether a traced index missed the source, which makes the view NaN
    # The stack that a sparse source was sliced from, and the number there of each of its matrices.
    origin: Any = None
    # The dimensions that lie along these axes of a `shard_map`'s mesh.
    shards: tuple[tuple[Any, Dim], ...] = ()
    picks: Picks | None = None
    picked: Dim = ()  # the dimension, no longer in `dims`, whose places those are
    misses_are_zero: bool = False  # and not NaN, where a pick is outside
    # The specs that the leaves of a sparse source had before `auto_axes` hid them.
    explicit: tuple[Any, ...] | None = None

    @classmethod
    def of(cls, source: Any, name: str, sizes: Sequence[int]) -> "View":
        dims = tuple(run(axis, 1, size) for axis, size in enumerate(sizes))
        return cls(source, Label(name), tuple(sizes), dims, (0,) * len(dims), (None,) * len(dims))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.dims))

    def replace(self, **changes: Any) -> "View":
        return dataclasses.replace(self, **changes)

    def factors(self, axis: int) -> Dim:
        """Returns the factors of one axis of the source, from major to minor."""
        own = (factor for dim in (*self.dims, self.picked) for factor in dim if factor.axis == axis)
        return tuple(sorted(own, key=lambda factor: -factor.stride))

    def has_all(self, axis: int) -> bool:
        return size_of(self.factors(axis)) == self.sizes[axis]

    def shown(self, axes: Iterable[int]) -> Dim:
        """Returns the factors of `dims` that run along these axes of a stack, and then those along the picks."""
        return tuple(
            factor for axis in (*axes, PICKS) for factor in self.factors(axis) if factor not in self.picked
        )

    def picking(self, dims: Sequence[int], picks: Picks) -> "View":
        """Takes places of these dimensions together. The picks make a new first dimension in their stead."""
        kept = (dim for i, dim in enumerate(self.dims) if i not in dims)
        return self.replace(
            dims=(run(PICKS, 1, len(picks.places)), *kept),
            picks=picks,
            picked=tuple(factor for i in dims for factor in self.dims[i]),
        )

    def shown_picks(self) -> Picks:
        """Returns the picks with an axis for each of their factors."""
        factors = self.factors(PICKS)
        places = sum(
            np.ix_(*(factor.stride * np.arange(factor.size) for factor in factors)), np.zeros((), np.int32)
        )
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[places], self.picks)

    def transposed(self, order: Iterable[int]) -> "View":
        return self.replace(dims=tuple(self.dims[i] for i in order))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """Returns None if a new dimension would end in the middle of a factor."""
        left, dims = list(joined([factor for dim in self.dims for factor in dim])), []
        for size in shape:
            dim = []
            while size > 1:
                axis, stride, count = left.pop(0)
                taken = min(size, count)
                if max(size, count) % taken:
                    return None
                dim.append(Factor(axis, stride * count // taken, taken))
                left[:0] = run(axis, stride, count // taken)
                size //= taken
            dims.append(tuple(dim))
        return self.replace(dims=tuple(dims))

    def on_one_device(self, spec: Sequence[Any], mesh: Any) -> "View | None":
        """Returns what the body of a `shard_map` sees."""
        axes = [axes_of(spec[i] if i < len(spec) else None) for i in range(len(self.dims))]
        names = [name for own in axes for name in (*own, None)]
        shape = [
            mesh.shape[name] if name else size // count_shards(own, mesh)
            for own, size in zip(axes, self.shape, strict=True)
            for name in (*own, None)
        ]
        if self.picks or (split := self.reshaped(shape)) is None:
            return None
        pairs = list(zip(names, split.dims, strict=True))
        return self.replace(
            dims=tuple(dim for name, dim in pairs if not name),
            shards=(*self.shards, *(pair for pair in pairs if pair[0])),
        )

    def sliced(self, i: int, start: Any, count: int, step: int = 1) -> "View | None":
        """Takes `count` places of dimension `i`. `start` is in range, and may be traced."""
        if count == self.shape[i]:
            return self
        (axis, stride, _), *minor = joined(self.dims[i])
        inner, is_static = size_of(minor), isinstance(start, int)
        within = count == 1 or (is_static and start % inner + (count - 1) * step < inner)
        aligned = inner == 1 or (is_static and step == 1 and start % inner == count % inner == 0)
        if count == 0 or not (within or aligned):
            return None
        moved = self._moved(axis, start // inner * stride if inner > 1 else start * stride)
        if aligned:
            return moved._with_dim(i, (*run(axis, stride * step, count // inner), *minor))
        return moved._with_dim(i, tuple(minor)).sliced(i, start % inner, count, step)

    def _moved(self, axis: int, distance: Any) -> "View":
        if axis == PICKS:
            return self.replace(picks=jax.tree.map(lambda leaf: jnp.roll(leaf, -distance), self.picks))
        if isinstance(distance, int):
            return self.replace(starts=_with_item(self.starts, axis, self.starts[axis] + distance))
        offset = distance if self.offsets[axis] is None else self.offsets[axis] + distance
        return self.replace(offsets=_with_item(self.offsets, axis, offset))

    def _with_dim(self, i: int, dim: Dim) -> "View":
        return self.replace(dims=_with_item(self.dims, i, dim))


def is_view(value: Any) -> bool:
    return isinstance(value, View)


def run(axis: int, stride: int, size: int) -> Dim:
    return () if size == 1 else (Factor(axis, stride, size),)


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def joined(factors: Iterable[Factor]) -> Dim:
    """Makes one factor of any two neighbours that continue each other."""
    made: list[Factor] = []
    for factor in factors:
        if made and made[-1][:2] == (factor.axis, factor.stride * factor.size):
            factor = factor._replace(size=factor.size * made.pop().size)
        made.append(factor)
    return tuple(made)


def _with_item(items: tuple[Any, ...], i: int, item: Any) -> tuple[Any, ...]:
    return (*items[:i], item, *items[i + 1 :])


Views = Sequence[View | None]


def followed(equation: JaxprEqn, inputs: Sequence[Any]) -> list[View] | None:
    """Returns the results of an equation whose first input is a view, if they are views too."""
    rule = _RULES.get(equation.primitive.name)
    if rule is None or not is_view(inputs[0]) or any(map(is_view, inputs[1:])):
        return None
    results = rule(equation, *inputs)
    return None if any(result is None for result in results) else [result for result in results if result]


def _same(equation: JaxprEqn, view: View, *others: Any) -> Views:
    return [None if others else view]


def _cast(equation: JaxprEqn, view: View) -> Views:
    old, new = type_of(equation.invars[0]).dtype, equation.params["new_dtype"]
    if old == new:
        return [view]
    return [view.replace(casts=(*view.casts, new)) if jnp.issubdtype(new, jnp.inexact) else None]


def _reshape(equation: JaxprEqn, view: View, *sizes: Any) -> Views:
    """Serves every operation that keeps the order of the entries, as a broadcast that adds none does."""
    shape: tuple[Any, ...] = type_of(equation.outvars[0]).shape
    if sizes or not all(isinstance(size, int) for size in shape) or math.prod(shape) != math.prod(view.shape):
        return [None]
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        view = view.transposed(equation.params["dimensions"])
    if list(places := equation.params.get("broadcast_dimensions", ())) != sorted(places):
        view = view.transposed(sorted(range(len(places)), key=places.__getitem__))
    return [view.reshaped(shape)]


def _window(view: View | None, windows: Iterable[Sequence[Any]]) -> View | None:
    """Slices each dimension by its start, count and perhaps step."""
    for i, window in enumerate(windows):
        view = view and view.sliced(i, *window)
    return view


def _slice(equation: JaxprEqn, view: View) -> Views:
    starts, steps = equation.params["start_indices"], equation.params["strides"] or [1] * len(view.dims)
    return [
        _window(view, zip(map(int, starts), type_of(equation.outvars[0]).shape, map(int, steps), strict=True))
    ]


def _clamped(start: Any, count: int, size: int) -> Any:
    if count == size:
        return 0
    if isinstance(start, jax.core.Tracer):
        return jnp.clip(start, 0, min(size - count, jnp.iinfo(start.dtype).max)).astype(jnp.int32)
    return min(max(int(start), 0), size - count)


def _dynamic_slice(equation: JaxprEqn, view: View, *starts: Any) -> Views:
    counts = equation.params["slice_sizes"]
    return [_window(view, zip(map(_clamped, starts, counts, view.shape), counts, strict=True))]


def _gather(equation: JaxprEqn, view: View, index: jax.Array) -> Views:
    """Follows a gather of one slice, as `jnp.take` makes of a scalar index, or of many matrices of a stack."""
    numbers, counts = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    fills, fill = (
        equation.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP,
        equation.params["fill_value"],
    )
    if index.ndim > 1 and (not fills or fill == 0 or fill != fill):
        picked = _picked(equation, view, index, fills)
        return [picked and picked.replace(misses_are_zero=bool(fills and fill == 0))]
    if fills and fill == fill:
        return [None]
    given = {dim: index[i] for i, dim in enumerate(numbers.start_index_map)}
    starts = [_clamped(given.get(i, 0), counts[i], size) for i, size in enumerate(view.shape)]
    if fills:
        misses = [given[dim] != starts[dim] for dim in given] + [view.is_outside] * (
            view.is_outside is not None
        )
        view = view.replace(is_outside=functools.reduce(jnp.logical_or, misses, jnp.array(False)))
    part = _window(view, zip(starts, counts, strict=True))
    return [part and part.reshaped(type_of(equation.outvars[0]).shape)]


def _picked(equation: JaxprEqn, view: View, index: jax.Array, fills: bool) -> View | None:
    numbers, counts, shape = equation.params["dimension_numbers"], equation.params["slice_sizes"], view.shape
    dims = [dim for dim in sorted(numbers.start_index_map) if counts[dim] < shape[dim]]
    in_stack = all(
        counts[dim] == 1 and factor.axis < len(view.sizes) - 2 for dim in dims for factor in view.dims[dim]
    )
    if view.picks or numbers.operand_batching_dims or not (dims and in_stack and index.size):
        return None
    given = dict(zip(numbers.start_index_map, replicate(index).reshape(-1, index.shape[-1]).T, strict=True))
    starts = {
        dim: jnp.clip(given[dim], 0, min(shape[dim] - counts[dim], jnp.iinfo(index.dtype).max))
        for dim in given
    }
    places = jnp.ravel_multi_index(
        [starts[dim].astype(jnp.int32) for dim in dims], [shape[dim] for dim in dims], "clip"
    )
    misses = functools.reduce(jnp.logical_or, (given[dim] != starts[dim] for dim in given)) if fills else None
    part = _window(view, ((0, shape[dim] if dim in dims else count) for dim, count in enumerate(counts)))
    result = type_of(equation.outvars[0]).shape
    order = [*(i for i in range(len(result)) if i not in numbers.offset_dims), *numbers.offset_dims]
    part = part and part.picking(dims, Picks(places, misses)).reshaped([result[i] for i in order])
    return part and part.transposed(np.argsort(order))


def _split(equation: JaxprEqn, view: View) -> Views:
    sizes = list(map(int, equation.params["sizes"]))
    return [view.sliced(equation.params["axis"], sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def _unstack(equation: JaxprEqn, view: View) -> Views:
    parts = (view.sliced(equation.params["axis"], i, 1) for i in range(len(equation.outvars)))
    return [part and part.reshaped(type_of(equation.outvars[0]).shape) for part in parts]


_RULES: dict[str, Callable[..., Views]] = {
    # A product gives its result the sharding and the varying axes of the dense one's, so casts of those can wait.
    **dict.fromkeys(("copy", "name", "pvary"), _same),
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), _reshape),
    "convert_element_type": _cast,
    "transpose": lambda equation, view: [view.transposed(equation.params["permutation"])],
    "stop_gradient": lambda equation, view: [jax.lax.stop_gradient(view)],
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "split": _split,
    "unstack": _unstack,
}
