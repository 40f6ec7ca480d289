"""An NNX module as nested dictionaries of its values, in which a sparse layer has one whole matrix."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx, traverse_util

from jaxsparse._src.flax.holders import MatrixHolder
from jaxsparse._src.flax.nnx import SparseLayer
from jaxsparse._src.flax.replacements import has_replacement, with_replacements
from jaxsparse._src.flax.variables import Pattern, is_node
from jaxsparse._src.ops.trees import is_matrix, key_of


@dataclasses.dataclass(frozen=True)
class StockKernel:
    """The kernel of a layer that can give way to a sparse one."""

    array: Any


def is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module)


def _places(module: nnx.Module) -> dict[tuple[Any, ...], tuple[Any, Any]]:
    """Returns each variable and its layer, by its first path. A `MatrixHolder` stands for its matrix."""
    nodes = dict(nnx.iter_graph(module))
    leaves: dict[Any, Any] = {path: node for path, node in nodes.items() if isinstance(node, nnx.Variable)}
    for path, variable in list(leaves.items()):
        for layer in (path[:i] for i, key in enumerate(path) if key == "pattern"):
            if isinstance(variable, Pattern) and isinstance(holder := nodes.get(layer), MatrixHolder):
                del leaves[path]
                leaves.pop((*layer, "kernel"), None)
                leaves[(*layer, "kernel") if isinstance(holder, SparseLayer) else layer] = holder
    return {path: (leaf, nodes.get(path[:-1])) for path, leaf in leaves.items()}


def _map_bare(module: nnx.Module, fn: Callable[[tuple[Any, ...], Any], Any]) -> None:
    """Replaces each array or matrix that no variable holds with `fn(path, it)`."""

    def is_bare(node: Any) -> bool:
        return isinstance(
            node.values if is_matrix(node) else node, jax.Array | np.ndarray | jax.ShapeDtypeStruct
        )

    def is_leaf(node: Any) -> bool:
        return is_bare(node) or is_node(node)

    for path, node in list(nnx.iter_graph(module)):
        for name, child in list(vars(node).items()) if isinstance(node, nnx.Pytree) else ():
            leaves, structure = jax.tree.flatten_with_path(child, is_leaf=is_leaf)
            if any(is_bare(leaf) for _, leaf in leaves):
                at = (*path, int(name) if isinstance(node, nnx.List) else name)
                made = [
                    fn((*at, *map(key_of, keys)), leaf) if is_bare(leaf) else leaf for keys, leaf in leaves
                ]
                vars(node)[name] = jax.tree.unflatten(structure, made)


def as_tree(module: nnx.Module, stock: Callable[[Any], Any] = lambda kernel: kernel) -> dict[Any, Any]:
    def value(path: tuple[Any, ...], leaf: Any, layer: Any) -> Any:
        if isinstance(leaf, MatrixHolder):
            return leaf.matrix
        array = leaf.get_raw_value()
        return stock(array) if path[-1] == "kernel" and has_replacement(layer) else array

    flat = {path: value(path, *at) for path, at in _places(module).items()}
    _map_bare(nnx.clone(module), flat.setdefault)
    return traverse_util.unflatten_dict(flat)


def filled(like: nnx.Module, tree: dict[Any, Any]) -> nnx.Module:
    """Fills a copy from a tree like `as_tree`'s. A layer or parameter that gets a matrix is replaced."""

    def at(path: tuple[Any, ...]) -> Any:
        return functools.reduce(operator.getitem, path, tree)

    module, matrices = nnx.clone(like), {}
    _map_bare(module, lambda path, _: at(path))
    for path, (leaf, _) in _places(module).items():
        if isinstance(leaf, MatrixHolder):
            leaf._store(at(path))
        elif is_matrix(at(path)) and not is_matrix(leaf.get_raw_value()):
            matrices[id(leaf)] = at(path)
        else:
            leaf.set_raw_value(at(path))
    return with_replacements(module, matrices) if matrices else module
