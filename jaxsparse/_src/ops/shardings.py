"""Derives the shardings of a sparse kernel's leaves from that of the dense kernel."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxsparse._src.core.dense_weights import inverse, places
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import axes_of, dividing
from jaxsparse._src.ops.panels import Panels

Spec = tuple[Any, ...]  # the entries of a PartitionSpec, or Flax's logical names


def leaf_shardings(node: Any, sharding: NamedSharding | PartitionSpec) -> list[Any]:
    """Returns the sharding of each leaf of `node`, given the one that the dense array would have."""
    if isinstance(sharding, PartitionSpec):
        return [
            PartitionSpec(*own) for own in leaf_specs(node, tuple(sharding), jax.sharding.get_abstract_mesh())
        ]
    specs = leaf_specs(node, tuple(sharding.spec), sharding.mesh)
    return [sharding.update(spec=PartitionSpec(*own)) for own in specs]


def leaf_specs(node: Any, spec: Spec, mesh: Any) -> list[Spec]:
    """Derives the spec of each leaf of a matrix, a pattern, `Panels` or an array from that of the dense array."""
    if isinstance(node, Panels):
        full = _filled(spec, node.shape)
        return leaf_specs(node.parts, (*full[:-2], full[node.axis]), mesh)
    if not isinstance(node, SparseMatrix | Pattern):
        shape = getattr(node, "shape", ())
        dims = zip(_filled(spec, shape)[: len(spec)], shape, strict=False)
        return [tuple(_fitting(entry, size, size, mesh) for entry, size in dims)]
    pattern, batch, sides = (
        (node.pattern, node.shape[:-2], node._leaf_sides())
        if isinstance(node, SparseMatrix)
        else (node, node.batch_shape, node.leaf_sides[1:])
    )
    full, entries = matrix_spec(pattern, batch, spec)
    names = "nk" if pattern.transposed else "kn"
    along: dict[str | None, Any] = dict(zip(names, zip(entries, pattern.shape, strict=True), strict=True))

    def of_leaf(leaf: Any, sides: Sequence[str | None]) -> Spec:
        leading = list(zip(full, batch, strict=False))[: leaf.ndim - len(sides)]
        dims: tuple[tuple[Any, int], ...] = *leading, *(along.get(side, (None, 1)) for side in sides)
        return tuple(_fitting(*dims[i], size, mesh) for i, size in enumerate(leaf.shape))

    return list(map(of_leaf, jax.tree.leaves(node), sides))


def matrix_spec(pattern: Pattern, batch: tuple[int, ...], spec: Spec) -> tuple[Spec, list[Any]]:
    """Returns the entries of a dense weight's spec that shard a matrix's batch, and its rows and columns."""
    groups = _groups(pattern)
    given = _filled(spec, (*batch, *itertools.chain(*groups)))
    full = tuple(given[place] for place in _places(pattern, len(batch)))
    rest = iter(full[len(batch) :])
    return full[: len(batch)], [next(filter(None, [next(rest) for _ in group]), None) for group in groups]


def dense_spec(matrix: SparseMatrix, spec: Spec) -> Spec:
    """Derives the spec of the dense array from that of a matrix's values."""
    pattern, batch_ndim = matrix.pattern, matrix.ndim - 2
    full = _filled(spec, matrix.values.shape)
    along = dict(zip(pattern.leaf_sides[0], full[batch_ndim:], strict=True))
    groups = zip("nk" if pattern.transposed else "kn", _groups(pattern), strict=True)
    entries = (
        *full[:batch_ndim],
        *(None if i else along.get(side) for side, group in groups for i in range(len(group))),
    )
    return tuple(entries[i] for i in inverse(_places(pattern, batch_ndim)))


def _places(pattern: Pattern, batch_ndim: int) -> tuple[int, ...]:
    return places(batch_ndim, sum(map(len, _groups(pattern))), pattern.kernel_axes)


def _groups(pattern: Pattern) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the dimensions of the dense kernel that make the matrix's rows, and its columns."""
    (rows, columns), shape = pattern.shape, pattern.kernel_shape or ()
    splits = ((shape[:i], shape[i:]) for i in range(1, len(shape)))
    return next((groups for groups in splits if math.prod(groups[0]) == rows), ((rows,), (columns,)))


def _filled(spec: Spec, shape: Sequence[int]) -> Spec:
    if len(spec) > len(shape):
        raise ValueError(
            f"the spec {spec} has more entries than an array of shape {tuple(shape)} has dimensions"
        )
    return *spec, *[None] * (len(shape) - len(spec))


def _fitting(entry: Any, dense: int, size: int, mesh: Any) -> Any:
    """Returns the entry for a leaf's dimension of `size`, which stands for one of size `dense`."""
    if not (axes := axes_of(entry)):
        return entry
    if set(axes) <= set(mesh.axis_names):
        return entry if (kept := dividing(axes, size, mesh)) == axes else kept or None
    # Logical names, or no mesh yet. They stay if the leaf suits every mesh that suits the dense array.
    return None if size % math.gcd(dense, math.lcm(jax.device_count(), mesh.size or 1)) else entry
