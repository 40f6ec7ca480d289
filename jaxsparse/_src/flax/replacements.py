"""Swaps stock NNX layers and parameters for sparse ones, and back."""

import collections
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from jaxsparse._src.core.format import format_of
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.flax.annotations import dense_metadata, leaf_metadata, unsharded
from jaxsparse._src.flax.features import as_tuple, has_stock_product, joined
from jaxsparse._src.flax.holders import SparseParam
from jaxsparse._src.flax.initializers import UNSTRUCTURED, random_pattern
from jaxsparse._src.flax.nnx import (
    BlockSparseLinear,
    SemiSparseLinear,
    SparseLayer,
    SparseLinear,
    kernel_variable,
)
from jaxsparse._src.flax.variables import is_node
from jaxsparse._src.ops.panels import part_pattern
from jaxsparse._src.quant.scheme import scheme_of

# The formats that have a public layer. Any other is held by a plain `SparseLayer`.
_LAYERS = {"semi": SemiSparseLinear, "block": BlockSparseLinear, "csr": SparseLinear, "bitmap": SparseLinear}
_SETTINGS = ("use_bias", "dtype", "param_dtype", "precision", "promote_dtype", "preferred_element_type")


class SparseLinearGeneral(SparseLayer):
    """What an `nnx.LinearGeneral`, as in attention, becomes. Its `matrix` has the heads joined."""

    def __init__(self, stock: Any, flat: SparseLayer, **settings: Any) -> None:
        def pattern(*_: Any) -> Any:
            return dataclasses.replace(
                flat.matrix.pattern, kernel_shape=stock.in_features + stock.out_features
            )

        super().__init__(flat.in_features, flat.out_features, pattern, **settings)
        self.in_features, self.out_features = stock.in_features, stock.out_features  # type: ignore[assignment]
        self.axis = stock.axis

    def _apply(self, inputs: jax.Array, bias: jax.Array | None) -> jax.Array:
        y = super()._apply(joined(inputs, self.axis), None if bias is None else bias.ravel())
        return y.reshape(*y.shape[:-1], *self.out_features)  # type: ignore[misc]


def has_replacement(layer: Any) -> bool:
    """Whether a sparse layer can replace this one. A subclass or a custom product may do anything with the kernel."""
    stock = type(layer) is nnx.Linear or (type(layer) is nnx.LinearGeneral and not layer.batch_axis)
    ours = type(layer) in (*_LAYERS.values(), SparseLayer, SparseLinearGeneral)
    return ours or (stock and has_stock_product(layer) and type(layer.kernel) is nnx.Param)


def normalised(model: Any) -> dict[int, str]:
    """Maps the `id` of each variable inside a `WeightNorm` or `SpectralNorm` to the name of that wrapper."""
    return {
        id(inner): type(node).__name__
        for _, node in nnx.iter_graph(model)
        if isinstance(node, nnx.SpectralNorm | nnx.WeightNorm)
        for _, inner in nnx.iter_graph(node)
        if isinstance(inner, nnx.Variable)
    }


def with_replacements(model: Any, matrices: Mapping[int, SparseMatrix]) -> Any:
    """Puts each matrix in the place of the variable with that `id`. What was shared stays shared.

    A variable that only stock layers hold takes them with it, and any other becomes a `SparseParam`. It changes the
    model. `nnx.recursive_map` would not, but fails on layers in a tuple.
    """
    wrappers = normalised(model)
    for path, node in nnx.iter_graph(model):
        if id(node) in wrappers and id(node) in matrices:
            raise ValueError(
                f"{'/'.join(map(str, path))!r} is inside a {wrappers[id(node)]}, and so needs a dense kernel, "
                f"not {matrices[id(node)]}. Use to_dense(), or compress=False in load_torch."
            )
    owners, variables = collections.defaultdict(list), {}
    for node in _nodes(model):
        for name, child in vars(node).items():
            for variable in jax.tree.leaves(child, is_leaf=is_node):
                if id(variable) in matrices:
                    owners[id(variable)].append((node, name))
                    variables[id(variable)] = variable
    replacements: dict[int, Any] = {}
    for key, own in owners.items():
        matrix, variable, first = matrices[key], variables[key], own[0][0]
        if all(name == "kernel" and _can_hold(node, matrix) for node, name in own):
            for node, _ in own:
                replacements[id(node)] = replacement_layer(node, matrix)
                replacements[id(node)].kernel = replacements[id(first)].kernel
        elif isinstance(first, SparseParam):
            replacements[id(first)] = SparseParam(matrix, first.kind, first._dense_metadata())
        else:
            replacements[key] = SparseParam(matrix, type(variable), variable.get_metadata())
    return _swapped(model, replacements)


def _can_hold(layer: Any, matrix: SparseMatrix) -> bool:
    if not has_replacement(layer) or matrix.kernel_axes:
        return False
    sides = as_tuple(layer.in_features), as_tuple(layer.out_features)
    return matrix.shape[-2:] == tuple(map(math.prod, sides))


def with_stock_layers(model: Any, weight: Callable[[SparseMatrix], Any]) -> Any:
    """Undoes `with_replacements`, in place. The new variables hold `weight(matrix)`.

    A sparse layer stays if no stock layer does the same.
    """
    replacements: dict[int, Any] = {}
    variables: dict[int, nnx.Variable] = {}
    for node in _nodes(model):
        if isinstance(node, SparseParam) or (
            isinstance(node, SparseLayer) and has_replacement(node) and not node.activation
        ):
            if (key := id(node._variables()[0])) not in variables:
                metadata = node._dense_metadata()
                variables[key] = getattr(node, "kind", nnx.Param)(weight(node.matrix), **unsharded(metadata))
                variables[key].set_metadata(metadata)
            replacements[id(node)] = (
                variables[key] if isinstance(node, SparseParam) else _stock(node, variables[key])
            )
    return _swapped(model, replacements)


def _stock(layer: Any, kernel: nnx.Variable) -> Any:
    settings = {name: getattr(layer, name) for name in _SETTINGS}
    if isinstance(layer, SparseLinearGeneral):
        settings["axis"] = layer.axis
    stock = nnx.clone(_empty_stock(layer.in_features, layer.out_features, **settings))
    stock.kernel, stock.bias = kernel, layer.bias
    return stock


@functools.lru_cache(maxsize=256)
def _empty_stock(*features: Any, **settings: Any) -> Any:
    cls = nnx.LinearGeneral if "axis" in settings else nnx.Linear
    return nnx.eval_shape(lambda: cls(*features, **settings, rngs=nnx.Rngs(0)))


def _nodes(model: Any) -> list[Any]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Pytree)]


def _swapped(model: Any, replacements: Mapping[int, Any]) -> Any:
    def swapped(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: replacements.get(id(leaf), leaf), tree, is_leaf=is_node)

    for node in _nodes(model) if replacements else ():
        for name, child in list(vars(node).items()):
            if any(id(leaf) in replacements for leaf in jax.tree.leaves(child, is_leaf=is_node)):
                vars(node)[name] = swapped(child)
    return swapped(model)


def replacement_layer(stock: Any, matrix: SparseMatrix) -> SparseLayer:
    """Builds a sparse layer that holds `matrix`, and shares the settings, annotations and bias of `stock`."""
    settings = {name: getattr(stock, name) for name in _SETTINGS}
    settings["activation"] = stock.activation if isinstance(stock, SparseLayer) else None
    if scheme := scheme_of(matrix):
        settings |= scheme.layer_options
    metadata, layer = kernel_variable(stock).get_metadata(), _layer_for(matrix.pattern)
    if isinstance(stock, SparseLayer):
        metadata = dense_metadata(metadata, stock.matrix)
    settings["kernel_metadata"] = unsharded(metadata)  # the layer starts as one matrix, and may get a stack

    def make() -> SparseLayer:
        if isinstance(stock.in_features, numbers.Integral):
            return layer(stock.in_features, stock.out_features, **settings, rngs=nnx.Rngs(0))
        flat = layer(math.prod(stock.in_features), math.prod(stock.out_features), rngs=nnx.Rngs(0))
        return SparseLinearGeneral(stock, flat, **settings, rngs=nnx.Rngs(0))

    replacement = nnx.eval_shape(make)
    replacement.bias = stock.bias
    replacement._store(matrix)
    for variable, own in zip(replacement._variables(), leaf_metadata(metadata, matrix), strict=True):
        variable.set_metadata(own)
    return replacement


def _layer_for(pattern: Pattern) -> Callable[..., SparseLayer]:
    """Returns a constructor of empty layers, since a padded matrix may store more than a fresh layer could."""
    pattern = part_pattern(pattern)  # storing the matrix gives the layer its panels
    format = format_of(pattern)
    sizes = {
        name: 0 if name == format.capacity_option else size for name, size in pattern.arguments().items()
    }
    if format.name not in _LAYERS:
        return functools.partial(SparseLayer, draw=random_pattern(format.name, **sizes))
    if format.name in UNSTRUCTURED.values():
        sizes["format"] = format.variant_of(pattern)
    return functools.partial(_LAYERS[format.name], **sizes)
