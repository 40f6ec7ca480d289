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
    return jax.tree.map(lambda leaf: unboxed(_opened(leaf)) if is_box(leaf) else leaf, tree, is_leaf=is_box)


def with_contents(tree: Any, contents: Any) -> Any:
    """Fills a tree's boxes anew. Unlike `meta.replace_boxed`, it applies no constraint to what they held."""

    def filled(leaf: Any, new: Any) -> Any:
        return leaf.replace_boxed(with_contents(_opened(leaf), new)) if is_box(leaf) else new

    return jax.tree.map(filled, tree, contents, is_leaf=is_box)


def _opened(box: Any) -> Any:
    return box.unbox(apply_constraint=False) if isinstance(box, meta.Partitioned) else box.unbox()
