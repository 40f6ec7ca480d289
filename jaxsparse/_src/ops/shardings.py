"""From the sharding of a dense kernel to those of a sparse one's leaves."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax.core import meta
from jax.sharding import NamedSharding, PartitionSpec

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import axes_of, dividing
from jaxsparse._src.ops.panels import Panels
from jaxsparse._src.ops.trees import is_matrix, merge, path_name, split

Spec = tuple[Any, ...]  # the entries of a PartitionSpec, or Flax's logical names


def shardings(tree: Any, logical: Any) -> Any:
    """A sharding for each leaf of `tree`, for `jax.device_put`, `jit` or a checkpoint's target.

    A leaf is replicated along a dimension that its axes do not divide. The leaves of a block or CSR matrix are cut
    only along batch dimensions, unless it is held in `Panels`.

    Args:
        tree: Matrices and arrays, real or abstract. Or Linen variables with a "sparsity" collection.
        logical: The same tree or a prefix of it, with the `NamedSharding` or `PartitionSpec` that each array would
            have if it were dense. For Linen variables it leaves "sparsity" out.

    Example:
        >>> import jax, jax.numpy as jnp, jaxsparse
        >>> w = jaxsparse.quantize(jaxsparse.prune(jnp.ones((256, 64))), jnp.int8)
        >>> mesh = jax.sharding.AbstractMesh((2, 4), ("data", "model"))
        >>> each = jaxsparse.shardings(w, jax.NamedSharding(mesh, jax.P("data", "model")))
        >>> tuple(each.values.spec), tuple(each.scale.spec)
        (('data', 'model'), (None, 'model'))
    """
    if _has(tree, "params") and _has(tree, "sparsity") and not _has(logical, "sparsity"):
        rest = {name: part for name, part in tree.items() if name != "sparsity"}
        rest["params"] = merge(unboxed(tree["params"]), unboxed(tree["sparsity"]))
        result = shardings(rest, dict(logical) if isinstance(logical, Mapping) else logical)
        result["params"], result["sparsity"] = split(result["params"])
        return type(tree)(result)

    def spread(path: tuple[Any, ...], sharding: Any, subtree: Any) -> Any:
        return jax.tree.map_with_path(
            lambda rest, node: _of_node(node, sharding, path_name((*path, *rest))), subtree, is_leaf=_is_unit
        )

    return jax.tree.map_with_path(spread, logical, tree, is_leaf=lambda node: node is None)


def is_box(node: Any) -> bool:
    return isinstance(node, meta.AxisMetadata)


def has_boxes(tree: Any) -> bool:
    return any(map(is_box, jax.tree.leaves(tree, is_leaf=is_box)))


def unboxed(tree: Any) -> Any:
    """Without Linen's boxes. Unlike `nn.unbox`, it applies no constraint, so leaves may be abstract."""

    def opened(leaf: Any) -> Any:
        return leaf.unbox(apply_constraint=False) if isinstance(leaf, meta.Partitioned) else meta.unbox(leaf)

    return jax.tree.map(opened, tree, is_leaf=is_box)


def _has(tree: Any, collection: str) -> bool:
    return isinstance(tree, Mapping) and collection in tree


def _is_unit(node: Any) -> bool:
    return isinstance(node, SparseMatrix | Pattern) or (isinstance(node, Panels) and is_matrix(node.parts))


def _of_node(node: Any, sharding: Any, name: str) -> Any:
    if sharding is None or (isinstance(sharding, jax.sharding.Sharding) and not hasattr(sharding, "spec")):
        return jax.tree.map(lambda _: sharding, node)
    if not isinstance(sharding, NamedSharding | PartitionSpec):
        raise TypeError(f"shardings: {name!r} needs a NamedSharding or a PartitionSpec, not {sharding!r}")
    spec: Any = getattr(sharding, "spec", sharding)
    mesh = getattr(sharding, "mesh", jax.sharding.get_abstract_mesh())
    try:
        leaves: list[Any] = [PartitionSpec(*own) for own in leaf_specs(unboxed(node), tuple(spec), mesh)]
    except ValueError as error:
        raise ValueError(f"shardings: at {name!r}, {error}") from None
    if isinstance(sharding, NamedSharding):
        leaves = [sharding.update(spec=own) for own in leaves]
    return jax.tree.unflatten(jax.tree.structure(node), leaves)


def leaf_specs(node: Any, spec: Spec, mesh: Any) -> list[Spec]:
    """For each leaf of a matrix, a pattern, `Panels` or an array, from the spec of the dense array."""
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
    groups = _groups(pattern)
    full = _filled(spec, (*batch, *itertools.chain(*groups)))
    rest = iter(full[len(batch) :])
    entries = [next(filter(None, [next(rest) for _ in group]), None) for group in groups]
    names = "nk" if pattern.transposed else "kn"
    along: dict[str | None, Any] = dict(zip(names, zip(entries, pattern.shape, strict=True), strict=True))

    def of_leaf(leaf: Any, sides: Sequence[str | None]) -> Spec:
        leading = list(zip(full, batch, strict=False))[: leaf.ndim - len(sides)]
        dims: tuple[tuple[Any, int], ...] = *leading, *(along.get(side, (None, 1)) for side in sides)
        return tuple(_fitting(*dims[i], size, mesh) for i, size in enumerate(leaf.shape))

    return list(map(of_leaf, jax.tree.leaves(node), sides))


def dense_spec(matrix: SparseMatrix, spec: Spec) -> Spec:
    """What the spec of a matrix's values says of the dense array."""
    pattern, batch_ndim = matrix.pattern, matrix.ndim - 2
    full = _filled(spec, matrix.values.shape)
    along = dict(zip(pattern.leaf_sides[0], full[batch_ndim:], strict=True))
    groups = zip("nk" if pattern.transposed else "kn", _groups(pattern), strict=True)
    return (
        *full[:batch_ndim],
        *(None if i else along.get(side) for side, group in groups for i in range(len(group))),
    )


def _groups(pattern: Pattern) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The dimensions of the dense kernel that make the matrix's rows, and its columns."""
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
    """The entry for a leaf's dimension of `size`, which stands for one of size `dense`."""
    if not (axes := axes_of(entry)):
        return entry
    if set(axes) <= set(mesh.axis_names):
        return entry if (kept := dividing(axes, size, mesh)) == axes else kept or None
    # Logical names, or no mesh yet. They stay if the leaf suits every mesh that suits the dense array.
    return None if size % math.gcd(dense, math.lcm(jax.device_count(), mesh.size or 1)) else entry
