"""How an operation is split over a mesh: one plan, for Explicit axes, Auto axes and `shard_map`.

An operation names the dimensions of its operands and results, as `einsum` does. Those of one name are sharded alike,
though their sizes may differ, as a 2:4 matrix's leaves do. A dimension named None is always replicated.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Names = tuple[str | None, ...]
Axes = tuple[str, ...]

NO_MESH = AbstractMesh((), ())


class Rule(NamedTuple):
    operands: Sequence[Names]
    results: Sequence[Names]
    last: int = 0  # so many of the first operands yield to the others, where they are sharded another way


class Plan(NamedTuple):
    operands: list[PartitionSpec]
    results: list[PartitionSpec]
    summed: Axes  # these shard a dimension that some result lacks, so each device has only a partial sum


def leading(array: Any, core_ndim: int) -> Names:
    """Names for the dimensions before the last `core_ndim`, by position. One of size 1 broadcasts."""
    return tuple(
        None if size == 1 else f"b{i}" for i, size in enumerate(array.shape[: array.ndim - core_ndim])
    )


def axes_of(entry: Any) -> Axes:
    """Returns the mesh axes in one entry of a PartitionSpec."""
    return entry if isinstance(entry, tuple) else (entry,) if isinstance(entry, str) else ()


def count_shards(entry: Any, mesh: Any) -> int:
    return math.prod(mesh.shape[axis] for axis in axes_of(entry))


def single_device_like(mesh: Any) -> AbstractMesh:
    """Returns a mesh with the same names, whose axes divide every size."""
    return AbstractMesh((1,) * len(mesh.axis_names), mesh.axis_names)


def dividing(axes: Iterable[str], size: int, mesh: Any) -> Axes:
    """Returns as many of the first axes as together divide `size`."""
    axes = tuple(axes)
    while size % math.prod(mesh.shape[axis] for axis in axes):
        axes = axes[:-1]
    return axes


def units_of(rule: Rule, arrays: Sequence[Any]) -> dict[str, int]:
    """Returns the most shards that each name can be divided into."""
    units: dict[str, int] = collections.defaultdict(int)
    if not any(0 in array.shape for array in arrays):
        for names, array in zip((*rule.operands, *rule.results), arrays, strict=True):
            for name, size in zip(names, array.shape, strict=True):
                if name is not None:
                    units[name] = math.gcd(units[name], size)
    return {name: count for name, count in units.items() if count > 1}


def plan(rule: Rule, arrays: Sequence[Any], specs: Iterable[Sequence[Any]], mesh: Any) -> Plan:
    """Plans the sharding of `arrays`, the operands and then the results. The first spec to claim an axis gets it."""
    units, sharded_by = units_of(rule, arrays), dict[str | None, Axes]()
    claims, count = list(zip((*rule.operands, *rule.results), specs, strict=False)), len(rule.operands)
    for names, spec in (*claims[rule.last : count], *claims[: rule.last], *claims[count:]):
        for name, entry in zip(names, spec, strict=False):
            if name in units and not sharded_by.get(name):
                taken = set(itertools.chain(*sharded_by.values()))
                sharded_by[name] = dividing(
                    (axis for axis in axes_of(entry) if axis not in taken), units[name], mesh
                )
    operands, results = (
        [PartitionSpec(*(sharded_by.get(name) or None for name in names)) for names in side]
        for side in (rule.operands, rule.results)
    )
    lacked = (axes for name, axes in sharded_by.items() if not all(name in names for names in rule.results))
    return Plan(operands, results, tuple(itertools.chain(*lacked)))


# Explicit axes, which are part of an array's type.


def spec_of(array: Any) -> PartitionSpec:
    return jax.typeof(array).sharding.spec


def mesh_of(avals: Iterable[Any]) -> AbstractMesh:
    return next((aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty), NO_MESH)


def is_sharded(avals: Iterable[Any]) -> bool:
    return any(any(aval.sharding.spec) for aval in avals)


def explicit_plan(rule: Rule, operands: Sequence[Any], results: Sequence[Any]) -> Plan:
    return plan(rule, [*operands, *results], (aval.sharding.spec for aval in operands), mesh_of(operands))


def if_explicit(array: jax.Array) -> NamedSharding | None:
    """Returns the array's sharding if its mesh has Explicit axes, for use as an `out_sharding`, and else None."""
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def placed(array: jax.Array, spec: Any, mesh: AbstractMesh) -> jax.Array:
    wanted = PartitionSpec(*spec, *[None] * (array.ndim - len(spec)))
    return array if spec_of(array) == wanted else jax.reshard(array, NamedSharding(mesh, wanted))


def placed_like(array: jax.Array, aval: Any) -> jax.Array:
    return placed(array, aval.sharding.spec, mesh_of([aval, jax.typeof(array)]))


def replicate(array: jax.Array, *dims: int) -> jax.Array:
    """Replicates an array along these dimensions, or along all if none is given."""
    gathered = [dim % max(1, array.ndim) for dim in dims] or range(array.ndim)
    spec = [None if dim in gathered else entry for dim, entry in enumerate(spec_of(array))]
    return placed(array, spec, jax.typeof(array).sharding.mesh)


def sharded_like(like: jax.Array, fn: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """Runs `fn`, which need not know of Explicit axes. Its result is sharded as `like` is, where its sizes allow."""
    avals = [jax.typeof(leaf) for leaf in jax.tree.leaves(arguments)]
    if not is_sharded(avals):
        return fn(*arguments)
    mesh = mesh_of(avals)

    def run(*spec: Any) -> jax.Array:
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=sharding)(*arguments)

    entries = zip(spec_of(like), jax.eval_shape(run).shape, strict=False)
    return run(*(dividing(axes_of(entry), size, mesh) or None for entry, size in entries))


def shard_by_batch(tree: Any, batch_ndim: int | None = None) -> Any:
    """Shards a tree's leaves alike along the first dimension, as `vmap` needs, and along none past `batch_ndim`."""
    avals = [jax.typeof(leaf) for leaf in jax.tree.leaves(tree)]
    if not is_sharded(avals):
        return tree
    first = next(filter(None, (aval.sharding.spec[0] for aval in avals)), None)

    def shard(array: jax.Array) -> jax.Array:
        rest = spec_of(array)[1:batch_ndim]
        free = (entry if set(axes_of(entry)).isdisjoint(axes_of(first)) else None for entry in rest)
        return placed(array, (first, *free), mesh_of(avals))

    return jax.tree.map(shard, tree)


def broadcast(
    array: jax.Array, shape: Sequence[int], dims: Sequence[int], like: Any, like_dims: Iterable[int]
) -> jax.Array:
    """Works like `broadcast_in_dim`.

    The first dimensions, if still replicated, are sharded as `like_dims` of `like`.
    """
    spec: list[Any] = [None] * len(shape)
    for dim, entry in zip(dims, spec_of(array), strict=True):
        spec[dim] = entry
    taken = set(itertools.chain(*map(axes_of, spec)))
    for dim, theirs in enumerate(like_dims):
        if theirs >= 0 and not spec[dim] and taken.isdisjoint(axes_of(spec_of(like)[theirs])):
            spec[dim] = spec_of(like)[theirs]
    mesh = mesh_of(map(jax.typeof, (array, like)))
    sharding = NamedSharding(mesh, PartitionSpec(*spec)) if any(spec) else None
    return jax.lax.broadcast_in_dim(array, tuple(shape), tuple(dims), out_sharding=sharding)
