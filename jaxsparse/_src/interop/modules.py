"""An NNX module as nested dictionaries of its values, in which a sparse layer has one whole matrix."""

import dataclasses
from collections.abc import Callable
from typing import Any

from flax import nnx, traverse_util

from jaxsparse._src.layers.nnx import Pattern, SparseLayer
from jaxsparse._src.layers.twins import has_twin, with_twins
from jaxsparse._src.ops.trees import is_matrix


@dataclasses.dataclass(frozen=True)
class StockKernel:
    """The kernel of a layer that can give way to a sparse one."""

    array: Any

    def stands_for(self, matrix: Any) -> bool:
        shape = (*matrix.shape[:-2], *(matrix.kernel_shape or matrix.shape[-2:]))
        return (shape, matrix.dtype) == (self.array.shape, self.array.dtype)


def is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module)


def _places(module: nnx.Module) -> dict[tuple[Any, ...], tuple[Any, Any]]:
    """Each variable or bare array and its layer, by its first path. A sparse layer stands for its kernel."""
    nodes = dict(nnx.iter_graph(module))
    leaves = dict(nnx.to_flat_state(nnx.state(module, nnx.Not(Pattern))))
    patterns = [path for path, node in nodes.items() if isinstance(node, Pattern)]
    for layer in (path[:i] for path in patterns for i, key in enumerate(path) if key == "pattern"):
        if isinstance(nodes.get(layer), SparseLayer):
            leaves[(*layer, "kernel")] = nodes[layer]
    return {path: (leaf, nodes.get(path[:-1])) for path, leaf in leaves.items()}


def as_tree(module: nnx.Module, stock: Callable[[Any], Any] = lambda kernel: kernel) -> dict[Any, Any]:
    def value(path: tuple[Any, ...], leaf: Any, layer: Any) -> Any:
        if isinstance(leaf, SparseLayer):
            return leaf.matrix
        array = leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf
        return stock(array) if path[-1] == "kernel" and has_twin(layer) else array

    return traverse_util.unflatten_dict({path: value(path, *at) for path, at in _places(module).items()})


def filled(like: nnx.Module, tree: dict[Any, Any]) -> nnx.Module:
    """A copy with the values of a tree from `as_tree`, and a sparse layer wherever a stock one gets a matrix."""
    module, matrices, arrays = nnx.clone(like), {}, {}
    for path, (leaf, _) in _places(module).items():
        value: Any = tree
        for key in path:
            value = value[key]
        if isinstance(leaf, SparseLayer):
            leaf._store(value)
        elif not isinstance(leaf, nnx.Variable):
            arrays[path] = value
        elif is_matrix(value) and not is_matrix(leaf.get_raw_value()):
            matrices[id(leaf)] = value
        else:
            leaf.set_raw_value(value)
    nnx.update(module, traverse_util.unflatten_dict(arrays))
    return with_twins(module, matrices) if matrices else module
