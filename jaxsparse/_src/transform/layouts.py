"""Rearranges real arrays as views describe, and keeps the types of Explicit meshes and `shard_map` right."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxsparse._src.core import sharding
from jaxsparse._src.transform.views import PICKS, Dim, View, joined, size_of


def varying_like(array: jax.Array, aval: Any) -> jax.Array:
    missing = tuple(aval.mat.varying - jax.typeof(array).mat.varying)
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def typed_like(array: jax.Array, aval: Any) -> jax.Array:
    return varying_like(sharding.placed_like(array, aval), aval)


def _reshaped(array: jax.Array, shape: Sequence[int], spec: Sequence[Any]) -> jax.Array:
    mesh = jax.typeof(array).sharding.mesh
    wanted = NamedSharding(mesh, PartitionSpec(*spec)) if any(sharding.spec_of(array)) else None
    return jax.lax.reshape(array, tuple(shape), out_sharding=wanted)


def split_axis(array: jax.Array, axis: int, sizes: Sequence[int]) -> jax.Array:
    """The first of the new axes keeps as much of the old one's sharding as divides it."""
    spec, mesh = list(sharding.spec_of(array)), jax.typeof(array).sharding.mesh
    kept = sharding.dividing(sharding.axes_of(spec[axis]), math.prod(sizes[:1]), mesh)
    spec[axis : axis + 1] = [kept or None, *[None] * len(sizes)][: len(sizes)]
    return _reshaped(array, (*array.shape[:axis], *sizes, *array.shape[axis + 1 :]), spec)


def select(array: jax.Array, axis: int, view: View, source_axis: int) -> jax.Array:
    """Replaces an axis that stands for one of the view's source with an axis for each of its factors."""
    factors, offset = view.factors(source_axis), view.offsets[source_axis]
    if not view.has_all(source_axis):
        start = view.starts[source_axis] + (0 if offset is None else offset)
        array = sharding.replicate(array, axis)
        if [factor.stride for factor in joined(factors)] not in ([], [1]):
            places = sum(np.ix_(*(factor.stride * np.arange(factor.size) for factor in factors)))
            array = array.at[(*[slice(None)] * axis, start + np.ravel(places))].get(
                mode="promise_in_bounds", out_sharding=sharding.if_explicit(array)
            )
        elif offset is None:
            array = jax.lax.slice_in_dim(array, start, start + size_of(factors), axis=axis)
        else:
            array = jax.lax.dynamic_slice_in_dim(
                array, start, size_of(factors), axis, allow_negative_indices=False
            )
    return split_axis(array, axis, [factor.size for factor in factors])


class Named(NamedTuple):
    """An array with a name for each axis."""

    array: jax.Array
    names: tuple[Hashable, ...]

    def split(self, name: Hashable, factors: Dim) -> "Named":
        i = self.names.index(name)
        array = split_axis(self.array, i, [factor.size for factor in factors])
        return Named(array, (*self.names[:i], *factors, *self.names[i + 1 :]))

    def selected(self, view: View, source_axis: int) -> "Named":
        """Selects along the axis whose name is `source_axis`."""
        i = self.names.index(source_axis)
        array = select(self.array, i, view, source_axis)
        return Named(array, (*self.names[:i], *view.factors(source_axis), *self.names[i + 1 :]))

    def picked(self, view: View, mark: Callable[[jax.Array, jax.Array], jax.Array]) -> "Named":
        """Replaces the axes of `view.picked` with those of its picks, which come last.

        `mark(array, is_outside)` spoils the places whose indices missed the stack.
        """
        others, (places, is_outside) = (
            [name for name in self.names if name not in view.picked],
            view.shown_picks(),
        )
        array = sharding.replicate(self.grouped([*([name] for name in others), view.picked]))[..., places]
        if is_outside is not None:
            array = mark(array, jnp.expand_dims(is_outside, range(len(others))))
        return Named(array, (*others, *view.factors(PICKS)))

    def grouped(self, groups: Sequence[Sequence[Hashable]]) -> jax.Array:
        """Makes one axis of each group of names. A name that the array lacks counts as an axis of size 1."""
        axes = [[self.names.index(name) for name in group if name in self.names] for group in groups]
        minor = [axis for group in axes for axis in group[1:]]
        array = sharding.replicate(self.array, *minor) if minor else self.array
        shape = [math.prod(array.shape[axis] for axis in group) for group in axes]
        spec = [sharding.spec_of(array)[group[0]] if group else None for group in axes]
        return _reshaped(jnp.transpose(array, [axis for group in axes for axis in group]), shape, spec)
