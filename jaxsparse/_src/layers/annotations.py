"""Passes the partitioning annotations of a dense kernel on to the leaves of a sparse one."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
from flax.core import meta
from jax.sharding import NamedSharding

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.ops.shardings import dense_spec, has_boxes, is_box, leaf_specs, shardings, unboxed
from jaxsparse._src.ops.trees import is_matrix

_NNX_KEY = "out_sharding"
_OLDER_KEYS = "sharding", "sharding_names"


def boxed(box: Any, node: Any) -> Any:
    """Linen: what takes the place of a dense kernel in `box`. Values, pattern and scale each get one of their own."""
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
    """Linen: the box that `kernel` would have if it were dense. `stored` holds it, or its values, with their boxes."""
    box = jax.tree.leaves(stored, is_leaf=is_box)[0]
    if isinstance(box, meta.Partitioned) and is_matrix(kernel) and not is_matrix(box.value):
        return box.replace(names=dense_spec(kernel, tuple(box.names)))
    return box


def reboxed(stored: Any, node: Any) -> Any:
    """Linen: `node` in the boxes of `stored`, which holds the same kind of thing or else a dense kernel."""
    if is_matrix(node) and not is_matrix(unboxed(stored)):
        return boxed(stored, node)
    return meta.replace_boxed(stored, node) if has_boxes(stored) else node


def unsharded(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {name: data for name, data in metadata.items() if name != _NNX_KEY}


def leaf_metadata(metadata: Mapping[str, Any], matrix: SparseMatrix) -> list[dict[str, Any]]:
    """NNX: that of each leaf's variable, from the dense kernel's."""
    key = next((key for key in _OLDER_KEYS if key in metadata), _NNX_KEY)
    leaves, sharding = jax.tree.leaves(matrix), metadata.get(key)
    if sharding is None:
        return [dict(metadata) for _ in leaves]
    if isinstance(sharding, tuple | list):
        own = leaf_specs(matrix, tuple(sharding), metadata.get("mesh") or jax.sharding.get_abstract_mesh())
    else:
        own = jax.tree.leaves(shardings(matrix, sharding))
    return [{**metadata, key: each} for each in own]


def dense_metadata(metadata: Mapping[str, Any], matrix: SparseMatrix) -> dict[str, Any]:
    """NNX: from that of a matrix's values to the dense kernel's."""
    sharding = metadata.get(_NNX_KEY)
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=jax.P(*dense_spec(matrix, tuple(sharding.spec))))
    elif sharding is not None:
        sharding = dense_spec(matrix, tuple(sharding))
    return dict(metadata) if sharding is None else {**metadata, _NNX_KEY: sharding}
