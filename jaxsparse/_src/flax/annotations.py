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
from jaxsparse._src.flax.boxes import has_boxes, is_box, unboxed
from jaxsparse._src.flax.shardings import shardings
from jaxsparse._src.flax.variables import STORED_VALUES
from jaxsparse._src.ops.shardings import dense_spec, leaf_specs
from jaxsparse._src.ops.trees import is_matrix


def boxed(box: Any, node: Any) -> Any:
    """Gives a node the Linen box of the dense kernel that it replaces. Values, pattern and scale each get their own."""
    if not isinstance(node, SparseMatrix | Pattern):
        return box.replace_boxed(node) if is_box(box) else node
    if not isinstance(box, meta.Partitioned):
        return node
    specs = leaf_specs(node, tuple(box.names), box.mesh or jax.sharding.get_abstract_mesh())
    parts, structure = jax.tree.flatten(node, is_leaf=lambda part: isinstance(part, Pattern))
    firsts = itertools.accumulate((len(jax.tree.leaves(part)) for part in parts), initial=0)
    return jax.tree.unflatten(
        structure, [box.replace(value=part, names=specs[i]) for part, i in zip(parts, firsts, strict=False)]
    )


def dense_box(stored: Any, kernel: Any) -> Any:
    """Returns the Linen box that `kernel` would have if it were dense. `stored` holds it or its values, in boxes."""
    box = jax.tree.leaves(stored, is_leaf=is_box)[0]
    if isinstance(box, meta.Partitioned) and is_matrix(kernel) and not is_matrix(box.value):
        return box.replace(names=dense_spec(kernel, tuple(box.names)))
    return box


def reboxed(stored: Any, node: Any) -> Any:
    """Puts `node` in the Linen boxes of `stored`, which holds the same kind of thing or else a dense kernel."""
    if is_matrix(node) and not is_matrix(unboxed(stored)):
        return boxed(stored, node)
    return meta.replace_boxed(stored, node) if has_boxes(stored) else node


def unsharded(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {name: data for name, data in metadata.items() if name != compat.SHARDING_KEY}


def leaf_metadata(metadata: Mapping[str, Any], matrix: SparseMatrix) -> list[dict[str, Any]]:
    """Derives the metadata of each leaf's NNX variable from that of the dense kernel."""
    key = compat.sharding_key(metadata)
    leaves, sharding = jax.tree.leaves(matrix), metadata.get(key)
    if sharding is None:
        own: list[Any] = [None] * len(leaves)
    elif isinstance(sharding, tuple | list):
        own = leaf_specs(matrix, tuple(sharding), metadata.get("mesh") or jax.sharding.get_abstract_mesh())
    else:
        own = jax.tree.leaves(shardings(matrix, sharding))
    values, *rest = [dict(metadata) if each is None else {**metadata, key: each} for each in own]
    return [{**values, STORED_VALUES: True}, *rest]


def dense_metadata(metadata: Mapping[str, Any], matrix: SparseMatrix) -> dict[str, Any]:
    """Derives the metadata of a dense NNX kernel from that of a matrix's values."""
    metadata = {name: data for name, data in metadata.items() if name != STORED_VALUES}
    sharding = metadata.get(compat.SHARDING_KEY)
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=jax.P(*dense_spec(matrix, tuple(sharding.spec))))
    elif sharding is not None:
        sharding = dense_spec(matrix, tuple(sharding))
    return dict(metadata) if sharding is None else {**metadata, compat.SHARDING_KEY: sharding}
