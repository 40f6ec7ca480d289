"""Finds and replaces the kernels of Linen variables, or of any other pytree of parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import meta

from jaxsparse._src.core.dense_weights import Roles
from jaxsparse._src.flax.annotations import boxed, dense_box
from jaxsparse._src.flax.boxes import unboxed
from jaxsparse._src.ops.trees import is_fixed, is_matrix, merge, path_name, split
from jaxsparse._src.pruning import names
from jaxsparse._src.pruning.weights import Weight


def is_whole(node: Any) -> bool:
    return is_matrix(node) or is_fixed(node) or isinstance(node, meta.AxisMetadata | nnx.Variable)


def value_of(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else unboxed(leaf)


def has_collections(tree: Any) -> bool:
    """Whether it is all of a Linen model's variables, and not only its parameters."""
    return isinstance(tree, Mapping) and any(
        isinstance(tree.get(name), Mapping) for name in ("params", "sparsity")
    )


class TreeModel:
    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._collections = has_collections(tree)
        params, self._fixed = (
            {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(part, is_leaf=is_whole)}
            for part in ((tree.get("params"), tree.get("sparsity")) if self._collections else (tree, None))
        )
        self._boxes = {}
        found: dict[Any, tuple[list[str], Any]] = {}
        for path in params | self._fixed:
            held = value = value_of(stored := params.get(path, self._fixed.get(path)))
            if path in params and path in self._fixed:
                value = merge(value, value_of(self._fixed[path]))
            if getattr(value, "ndim", 0) >= 2 and path.rpartition("/")[2] != "bias":
                identity = jax.tree.structure(held), *map(id, jax.tree.leaves(held))
                found.setdefault(identity, ([], value))[0].append(path)
                self._boxes[path] = dense_box(stored, value)
        flax = any(names.is_kernel(path) for paths, _ in found.values() for path in paths)
        stacks = {value.shape[:-2] for _, value in found.values()}
        self.weights = [
            _weight(paths, value, flax, stacks, self._boxes[paths[0]]) for paths, value in found.values()
        ]
        if flax:
            self.weights = names.with_experts(self.weights)
        self._first = {path: weight.path for weight in self.weights for path in weight.paths}

    def leaves(self) -> list[Any]:
        return jax.tree.leaves(self._tree)

    def rebuilt(self, values: Mapping[str, Any]) -> Any:
        """Returns a copy with these kernels, by path. One that was split between two collections is split again."""

        def replace(keys: tuple[Any, ...], leaf: Any) -> Any:
            collection = path_name(keys[:1]) if self._collections else "params"
            path = path_name(keys[self._collections :])
            if collection not in ("params", "sparsity") or (first := self._first.get(path)) is None:
                return leaf
            if first in values:
                value = boxed(self._boxes[path], values[first])
                part = split(value)[collection == "sparsity"] if path in self._fixed else value
                leaf = leaf.replace(part) if isinstance(leaf, nnx.Variable) else part
            return leaf

        return jax.tree.map_with_path(replace, self._tree, is_leaf=is_whole)


def _weight(paths: list[str], value: Any, flax: bool, stacks: set[tuple[int, ...]], box: Any) -> Weight:
    """Describes a leaf. `flax` says that the tree has leaves called "kernel", which then are its only linear ones."""
    vectors = value.shape[-2] == 1 or value.shape[:-1] in stacks

    def is_linear(path: str) -> bool:
        return (
            names.is_kernel(path) and not names.is_convolution(path)
            if flax
            else names.may_be_linear(path, vectors)
        )

    outputs_first = not flax and names.has_outputs_first(paths[0])
    known = value.ndim == 2 or is_matrix(value)
    assumed = (
        not known and not flax and not outputs_first
    )  # a larger `weight` may be a convolution or a stack
    return Weight(
        tuple(paths),
        value,
        linear=all(map(is_linear, paths)) and jnp.issubdtype(value.dtype, jnp.floating),
        roles=Roles.counted(value.ndim - 2, 1, 1, outputs_first) if known or assumed else None,
        outputs_first=outputs_first,
        assumed_axes=assumed,
        annotation=box.names if isinstance(box, meta.Partitioned) else None,
    )
