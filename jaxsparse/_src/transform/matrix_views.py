"""Views whose source is a sparse matrix, `[..., rows, columns]`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxsparse._src.core import sharding
from jaxsparse._src.core.dense_weights import inverse
from jaxsparse._src.core.diagnostics import poison
from jaxsparse._src.core.format import format_of
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.ops.conform import with_kernel_shape
from jaxsparse._src.ops.shardings import leaf_specs
from jaxsparse._src.transform.layouts import Named, select, typed_like, varying_like
from jaxsparse._src.transform.views import PICKS, Dim, Factor, View, joined, run


def view_of(matrix: SparseMatrix, name: str) -> View:
    """Returns the view that is the weight for which the matrix stands."""
    stored = with_kernel_shape(matrix, None) if matrix.kernel_shape else matrix
    if (batch := matrix.shape[:-2]) != matrix.pattern.batch_shape:  # so that every leaf can be sliced alike
        stored = stored._with_pattern(stored.pattern.broadcast_to(batch))
    view = View.of(stored, name, matrix.shape)
    sizes, order = matrix._weight_axes()
    if (shaped := view.reshaped(sizes)) is None:
        raise ValueError(
            f"{name} is {matrix}, which cannot stand for a weight of shape {matrix.weight_shape}"
        )
    return shaped.transposed(inverse(order))


def stand_in(view: View) -> jax.Array:
    """Returns dead code with the type that the dense weight would have, for a view that has all of its source."""
    matrix = view.source
    aval, batch_ndim = jax.typeof(matrix.values), matrix.ndim - 2
    sides = dict(zip(matrix.pattern.leaf_sides[0], aval.sharding.spec[batch_ndim:], strict=True))
    entries = [*aval.sharding.spec[:batch_ndim], *map(sides.get, "nk" if matrix.pattern.transposed else "kn")]
    spec = [
        sharding.dividing(sharding.axes_of(entries[dim[0].axis]), dim[0].size, aval.sharding.mesh) or None
        if _is_major(view, dim)
        else None
        for dim in view.dims
    ]
    zeros = jnp.zeros(view.shape, matrix.dtype)
    return varying_like(sharding.placed(zeros, spec, aval.sharding.mesh), aval)


def _is_major(view: View, dim: Dim) -> bool:
    """Whether even parts of this dimension are even parts of an axis of the source."""
    return bool(dim) and view.has_all(dim[0].axis) and view.factors(dim[0].axis)[0] == dim[0]


def stack_factors(view: View) -> Dim:
    return tuple(factor for axis in range(len(view.sizes) - 2) for factor in view.factors(axis))


def restacked(view: View) -> View:
    """Returns the same view of a stack that has just the matrices which it shows, with an axis for each factor."""
    batch_ndim, stack = len(view.sizes) - 2, stack_factors(view)
    if stack == tuple(Factor(axis, 1, size) for axis, size in enumerate(view.sizes[:-2])):
        return view

    def of_leaf(leaf: jax.Array) -> jax.Array:
        for axis in reversed(range(batch_ndim)):
            leaf = select(leaf, axis, view, axis)
        return leaf

    origin = _origin(view)
    return _on_stack(view, stack, origin[0], *jax.tree.map(of_leaf, (view.source, origin[1])))


def _origin(view: View) -> tuple[Any, Any]:
    """Returns the view's `origin`, or makes it one if products can read layers of its source in place."""
    matrix, batch = view.source, view.sizes[:-2]
    if view.origin:
        return view.origin
    is_explicit = jax.typeof(matrix.values).sharding.mesh.explicit_axes
    if format_of(matrix.pattern).in_stack is None or matrix._as_saved() is not matrix or is_explicit:
        return None, None
    return jax.lax.stop_gradient(matrix), jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch)


def _on_stack(view: View, stack: Sequence[Factor], first: Any, source: Any, numbers: Any) -> View:
    """Moves a view to a source whose batch axes are these factors of the old one. It has these numbers in `first`."""
    shift = len(stack) + 2 - len(view.sizes)

    def moved(factor: Factor) -> Factor:
        if factor in stack:
            return Factor(stack.index(factor), 1, factor.size)
        return factor if factor.axis == PICKS else factor._replace(axis=factor.axis + shift)

    return view.replace(
        source=source,
        explicit=None,
        origin=None if numbers is None else (first, numbers),
        sizes=(*(factor.size for factor in stack), *view.sizes[-2:]),
        dims=tuple(tuple(map(moved, dim)) for dim in view.dims),
        picked=tuple(map(moved, view.picked)),
        starts=(*[0] * len(stack), *view.starts[-2:]),
        offsets=(*[None] * len(stack), *view.offsets[-2:]),
    )


def as_layers(view: View) -> tuple[Any, Callable[[Any], View]] | None:
    """Prepares a scan along the first dimension: returns a stack to scan, and what makes a view of its slices."""
    view = restacked(view)
    first, stack = view.dims[0], stack_factors(view)
    if not set(first) <= set(stack):
        return None
    others = [factor for factor in stack if factor not in first]
    rest, (whole, numbers) = view.replace(dims=view.dims[1:]), _origin(view)
    return _regrouped(view, numbers, [first, *([factor] for factor in others)]), lambda layer: _on_stack(
        rest, others, whole, *layer
    )


def _regrouped(view: View, numbers: Any, groups: Sequence[Sequence[Factor]]) -> tuple[Any, Any]:
    """Gives the source of a restacked view, and the numbers of its matrices, a batch axis for each group of factors."""
    stack = stack_factors(view)

    def of_leaf(leaf: jax.Array) -> jax.Array:
        own = range(len(stack), leaf.ndim)
        return Named(leaf, (*stack, *own)).grouped([*groups, *([name] for name in own)])

    return jax.tree.map(of_leaf, (view.source, numbers))


def as_experts(view: View, factors: Sequence[Factor]) -> SparseMatrix:
    """Works like `for_product`, but gives one batch axis, which has all factors of the stack in this order."""
    whole, numbers = view.origin or (None, None)
    source, numbers = _regrouped(view, numbers, [factors])
    return for_product(view.replace(source=source, origin=view.origin and (whole, numbers)), batch_ndim=1)


def cast_source(view: View) -> SparseMatrix:
    matrix: SparseMatrix = view.source
    for dtype in view.casts:
        matrix = matrix.astype(dtype)
    return matrix


def for_product(view: View, batch_ndim: int = 0) -> SparseMatrix:
    """Returns the source with its casts. One layer of a stack is read where it lies, if its format allows."""
    matrix = cast_source(view)
    in_stack = format_of(matrix.pattern).in_stack
    if not (
        in_stack and view.origin and matrix.ndim == 2 + batch_ndim and matrix.values is view.source.values
    ):
        return matrix
    return matrix._with_pattern(in_stack(matrix.pattern, *view.origin))


def with_misses(view: View, array: jax.Array, is_outside: jax.Array) -> jax.Array:
    """Fills what depends on the picks that missed the stack."""
    if view.misses_are_zero:
        return jnp.where(is_outside, jnp.zeros((), array.dtype), array)
    return poison(array, is_outside, "an index cannot be checked")


def nan_if_outside(view: View, array: jax.Array) -> jax.Array:
    return array if view.is_outside is None else poison(array, view.is_outside, "an index cannot be checked")


def expanded(view: View, aval: Any) -> jax.Array:
    view = restacked(view)
    dense = cast_source(view).to_dense()
    named = Named(dense, tuple(range(dense.ndim)))
    for axis in range(dense.ndim):
        named = named.selected(view, axis)
    named = named.picked(view, functools.partial(with_misses, view)) if view.picks else named
    return typed_like(nan_if_outside(view, named.grouped(view.dims)), aval)


def source_spec(view: View, spec: PartitionSpec, mesh: Any) -> tuple[list[Any], bool]:
    """Returns the spec of the source that comes closest to one of the view, and whether it says the same."""
    entries: list[Any] = [None] * len(view.sizes)
    exact = True
    for dim, entry in zip(view.dims, spec, strict=False):
        if axes := sharding.axes_of(entry):
            if _is_major(view, dim) and sharding.dividing(axes, joined(dim)[0].size, mesh) == axes:
                entries[dim[0].axis] = entry
            else:
                exact = False
    return entries, exact


def constrained(view: View, spec: PartitionSpec, mesh: Any, constrain: Callable[[Any, Any], Any]) -> View:
    """Calls `constrain(leaf, spec)` on each leaf of the source, with its part of a spec of the view."""
    view = view if view.picks else restacked(view)
    leaves, structure = jax.tree.flatten(view.source)
    before = tuple(map(sharding.spec_of, leaves))
    if not view.picks:
        specs: Any = leaf_specs(view.source, tuple(source_spec(view, spec, mesh)[0]), mesh)
    elif jax.typeof(leaves[0]).sharding.mesh.explicit_axes == mesh.explicit_axes:
        return view  # the spec is that of a copy, which is never made
    else:
        specs = view.explicit or [()] * len(leaves)
        view = view.replace(picks=jax.tree.map(lambda leaf: constrain(leaf, PartitionSpec()), view.picks))
    made = [constrain(leaf, PartitionSpec(*own)) for leaf, own in zip(leaves, specs, strict=True)]
    return view.replace(
        source=jax.tree.unflatten(structure, made), explicit=None if mesh.explicit_axes else before
    )


def as_shards(view: View, spec: PartitionSpec, mesh: Any) -> tuple[View, View, Callable[[View], View]] | None:
    """Prepares a `shard_map`: returns the view to pass, its specs, and what mends the view of each shard.

    Returns None if even shards of the leaves are not the shards of the view.
    """
    if view.picks:
        return None
    view = restacked(view.replace(dims=tuple(map(joined, view.dims)))).replace(origin=None)
    entries, exact = source_spec(view, spec, mesh)
    pattern = view.source.pattern
    counts = [sharding.count_shards(entry, mesh) for entry in entries]
    specs = leaf_specs(view.source, tuple(entries), mesh)
    for side, count in zip("nk" if pattern.transposed else "kn", counts[-2:], strict=True):
        exact &= count == 1 or view.source._divides(side, count)
    wanted = leaf_specs(view.source, tuple(entries), sharding.single_device_like(mesh))
    # A leaf that does not divide stays whole, which is right only for a scale that broadcasts.
    stored = 1 + len(jax.tree.leaves(pattern))
    for i, (leaf, own, ideal) in enumerate(zip(jax.tree.leaves(view.source), specs, wanted, strict=True)):
        sizes = zip(own, ideal, leaf.shape, strict=True)
        exact &= all(mine == theirs or (size == 1 and i >= stored) for mine, theirs, size in sizes)
    if not exact:
        return None
    replicated = jax.tree.map(lambda _: PartitionSpec(), view)
    source_specs = jax.tree.unflatten(jax.tree.structure(view.source), (PartitionSpec(*own) for own in specs))

    def local(dim: Dim) -> Dim:
        if not _is_major(view, dim):
            return dim
        return (*run(dim[0].axis, dim[0].stride, dim[0].size // counts[dim[0].axis]), *dim[1:])

    def mended(shard: View) -> View:
        return shard.replace(sizes=shard.source.shape, dims=tuple(map(local, view.dims)))

    return view, replicated.replace(source=source_specs), mended
