"""Helpers for the boxes in which Linen keeps a variable's partitioning annotations."""

from typing import Any

import jax
from flax.core import meta


def is_box(node: Any) -> bool:
    return isinstance(node, meta.AxisMetadata)


def has_boxes(tree: Any) -> bool:
    return any(map(is_box, jax.tree.leaves(tree, is_leaf=is_box)))


def unboxed(tree: Any) -> Any:
    """Removes Linen's boxes. Unlike `nn.unbox`, it applies no constraint, so leaves may be abstract."""

    def opened(leaf: Any) -> Any:
        return leaf.unbox(apply_constraint=False) if isinstance(leaf, meta.Partitioned) else meta.unbox(leaf)

    return jax.tree.map(opened, tree, is_leaf=is_box)
