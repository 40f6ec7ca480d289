"""Finds and replaces the kernels of an NNX model."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxsparse._src.core.dense_weights import Roles
from jaxsparse._src.flax import compat
from jaxsparse._src.flax.holders import MatrixHolder, SparseParam
from jaxsparse._src.flax.nnx import SparseLayer, kernel_variable
from jaxsparse._src.flax.replacements import has_replacement, normalised, with_replacements
from jaxsparse._src.flax.variables import is_node
from jaxsparse._src.ops.trees import is_matrix, key_of
from jaxsparse._src.pruning import names
from jaxsparse._src.pruning.weights import Weight

_structure: Any = jax.tree.structure
_LINEAR = (nnx.Linear, nnx.LinearGeneral, SparseLayer)


class NnxModel:
    """A module, or any container of modules."""

    def __init__(self, model: Any) -> None:
        self._model = model
        wrappers = normalised(model)
        self.weights = [_weight(*found, wrappers.get(key)) for key, found in _holders(model).items()]
        self.weights = names.with_experts(self.weights, _of_stock_layers(model))

    def leaves(self) -> list[Any]:
        return jax.tree.leaves(nnx.state(self._model, nnx.Not(nnx.RngState)))

    def rebuilt(self, values: Mapping[str, Any]) -> Any:
        """Returns a copy with these kernels, by path."""
        model, matrices = nnx.clone(self._model), {}
        for paths, (holder, *_) in _holders(model).values():
            if (value := values.get(paths[0])) is None:
                continue
            if isinstance(holder, MatrixHolder) and _structure(value) == _structure(holder.matrix):
                holder._store(value)
                continue
            variable = holder if isinstance(holder, nnx.Variable) else kernel_variable(holder)
            if is_matrix(value) and (isinstance(holder, MatrixHolder) or not is_matrix(variable.get_value())):
                matrices[id(variable)] = value
            else:
                variable.set_value(value)
        return with_replacements(model, matrices) if matrices else model


def _holders(model: Any) -> dict[int, tuple[list[str], list[Any]]]:
    """Finds each weight's paths, and what holds it at each: a linear layer, a `SparseParam` or a variable."""
    found: dict[int, tuple[list[str], list[Any]]] = {}
    nodes = dict(nnx.iter_graph(model))
    layers = {
        path: node
        for path, node in nodes.items()
        if isinstance(node, _LINEAR) and not isinstance(kernel_variable(node), SparseParam)
    }
    held: list[tuple[tuple[Any, ...], Any, Any]] = []
    for path, layer in layers.items():
        held.append(
            ((*path, "kernel"), layer if kernel_variable(layer) is None else kernel_variable(layer), layer)
        )
    for path, node in nodes.items():
        if isinstance(node, nnx.Pytree) and not isinstance(node, MatrixHolder):
            children = {
                name: child
                for name, child in vars(node).items()
                if name != "bias" and not (path in layers and name == "kernel")
            }
            held += [
                ((*path, *map(key_of, keys)), child, child)
                for name in children
                for keys, child in jax.tree.leaves_with_path({name: children[name]}, is_leaf=is_node)
                if isinstance(child, SparseParam)
                or (isinstance(child, nnx.Param) and getattr(child.get_value(), "ndim", 0) >= 2)
            ]
    for path, owner, holder in held:
        paths, holders = found.setdefault(id(owner), ([], []))
        paths.append("/".join(map(str, path)))
        holders.append(holder)
    return found


def _of_stock_layers(model: Any) -> set[str]:
    """Returns the paths of the weights that Flax's convolutions and embeddings hold."""
    return {
        "/".join(map(str, (*path, name)))
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Conv | nnx.ConvTranspose | nnx.Embed)
        for name in vars(node)
    }


def _weight(paths: list[str], holders: list[Any], wrapper: str | None) -> Weight:
    layer = holders[0]
    if isinstance(layer, nnx.Variable):
        return Weight(
            tuple(paths),
            layer.get_value(),
            linear=False,
            annotation=layer.get_metadata(compat.SHARDING_KEY, None),
        )
    if isinstance(layer, SparseParam):
        return Weight(tuple(paths), layer.matrix, linear=False)
    value = layer.matrix if isinstance(layer, SparseLayer) else layer.kernel.get_value()
    inputs, outputs = (
        (len(layer.in_features), len(layer.out_features)) if isinstance(layer, nnx.LinearGeneral) else (1, 1)
    )
    odd = next((holder for holder in holders if not has_replacement(holder)), None)
    obstacle = wrapper and f"a {wrapper} reads it"
    return Weight(
        tuple(paths),
        value,
        linear=all(isinstance(holder, _LINEAR) for holder in holders)
        and jnp.issubdtype(value.dtype, jnp.floating),
        roles=Roles.counted(value.ndim - inputs - outputs, inputs, outputs),
        obstacle=obstacle if odd is None else f"this {type(odd).__name__} has a product of its own",
    )
