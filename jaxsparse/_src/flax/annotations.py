"""Passes the partitioning annotations of a dense kernel on to the leaves of a sparse one."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
from flax.core import meta
from jax.sharding import NamedSharding

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.flax import compat
from jaxsparse._src.flax.boxes import has_boxes, is_box, unboxed, with_contents
from jaxsparse._src.flax.shardings import shardings
from jaxsparse._src.flax.variables import STORED_VALUES
from jaxsparse._src.ops.shardings import dense_spec, leaf_specs
from jaxsparse._src.ops.trees import is_matrix


class _Names(tuple[Any, ...]):
    """The annotation of a matrix's values, which remembers the dense weight's until Flax adds or removes an axis."""

    dense: Any


def _derived(names: tuple[Any, ...], dense: Any) -> _Names:
    derived = _Names(names)
    derived.dense = dense
    return derived


def _dense_names(names: Any, matrix: SparseMatrix) -> Any:
    return names.dense if isinstance(names, _Names) else dense_spec(matrix, tuple(names))


def boxed(box: Any, node: Any) -> Any:
    """Gives a node the Linen box of the dense kernel that it replaces. Values, pattern and scale each get their own."""
    if not isinstance(node, SparseMatrix | Pattern):
        return box.replace_boxed(node) if is_box(box) else node
    if not isinstance(box, meta.Partitioned):
        return node
    specs = leaf_specs(node, tuple(box.names), box.mesh or jax.sharding.get_abstract_mesh())
    specs[0] = _derived(specs[0], box.names)
    parts, structure = jax.tree.flatten(node, is_leaf=lambda part: isinstance(part, Pattern))
    bounds = itertools.pairwise(
        itertools.accumulate((len(jax.tree.leaves(part)) for part in parts), initial=0)
    )
    # One box constrains all of a pattern's leaves, so it names only the axes that each of them has.
    names = (min(specs[first:end], key=len) for first, end in bounds)
    return jax.tree.unflatten(
        structure, [box.replace(value=part, names=own) for part, own in zip(parts, names, strict=True)]
    )


def dense_box(stored: Any, kernel: Any) -> Any:
    """Returns the Linen box that `kernel` would have if it were dense. `stored` holds it or its values, in boxes."""
    box = jax.tree.leaves(stored, is_leaf=is_box)[0]
    if isinstance(box, meta.Partitioned) and is_matrix(kernel) and not is_matrix(box.value):
        return box.replace(names=_dense_names(box.names, kernel))
    return box


def reboxed(stored: Any, node: Any) -> Any:
    """Puts `node` in the Linen boxes of `stored`, which holds the same kind of thing or else a dense kernel."""
    if is_matrix(node) and not is_matrix(unboxed(stored)):
        return boxed(stored, node)
    return with_contents(stored, node) if has_boxes(stored) else node


def unsharded(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {name: data for name, data in metadata.items() if name not in compat.SHARDING_KEYS}


def leaf_metadata(metadata: Mapping[str, Any], matrix: SparseMatrix) -> list[dict[str, Any]]:
    """Derives the metadata of each leaf's NNX variable from that of the dense kernel."""
    values, *rest = each = [dict(metadata) for _ in jax.tree.leaves(matrix)]
    for key in compat.SHARDING_KEYS:
        if (sharding := metadata.get(key)) is None:
            continue
        if isinstance(sharding, tuple | list):
            own = leaf_specs(
                matrix, tuple(sharding), metadata.get("mesh") or jax.sharding.get_abstract_mesh()
            )
            own[0] = _derived(own[0], sharding)
        else:
            own = jax.tree.leaves(shardings(matrix, sharding))
        for leaf, entry in zip(each, own, strict=True):
            leaf[key] = entry
    return [{**values, STORED_VALUES: True}, *rest]


def dense_metadata(metadata: Mapping[str, Any], matrix: SparseMatrix) -> dict[str, Any]:
    """Derives the metadata of a dense NNX kernel from that of a matrix's values."""

    def dense(sharding: Any) -> Any:
        if isinstance(sharding, NamedSharding):
            return sharding.update(spec=dense(sharding.spec))
        return (
            jax.P(*dense_spec(matrix, tuple(sharding)))
            if isinstance(sharding, jax.P)
            else _dense_names(sharding, matrix)
        )

    return {
        name: dense(data) if name in compat.SHARDING_KEYS and data is not None else data
        for name, data in metadata.items()
        if name != STORED_VALUES
    }
