"""The sparse layers that take the place of stock NNX layers."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.layers.annotations import dense_metadata, leaf_metadata, unsharded
from jaxsparse._src.layers.features import has_stock_product, joined
from jaxsparse._src.layers.nnx import BlockSparseLinear, SemiSparseLinear, SparseLayer, SparseLinear
from jaxsparse._src.ops.quantized import Quantized

_LAYERS = {"semi": SemiSparseLinear, "block": BlockSparseLinear, "csr": SparseLinear}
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


def has_twin(layer: Any) -> bool:
    """A subclass, or a product of the user's own, may do anything with the kernel."""
    stock = type(layer) is nnx.Linear or (type(layer) is nnx.LinearGeneral and not layer.batch_axis)
    ours = type(layer) in (*_LAYERS.values(), SparseLinearGeneral)
    return ours or (stock and has_stock_product(layer) and type(layer.kernel) is nnx.Param)


def normalised(model: Any) -> dict[int, str]:
    """By `id`, what lies inside Flax's wrappers that would take stored values for a dense kernel, and their names."""
    return {
        id(inner): type(node).__name__
        for _, node in nnx.iter_graph(model)
        if isinstance(node, nnx.SpectralNorm | nnx.WeightNorm)
        for _, inner in nnx.iter_graph(node)
        if isinstance(inner, nnx.Variable)
    }


def with_twins(model: Any, matrices: Mapping[int, SparseMatrix]) -> Any:
    """Puts a sparse layer in place of each one whose kernel's `id` has a matrix. What was shared stays shared.

    It changes the model. `nnx.recursive_map` would not, but fails on layers in a tuple.
    """
    wrappers = normalised(model)
    for path, node in nnx.iter_graph(model):
        if id(node) in wrappers and id(node) in matrices:
            raise ValueError(
                f"{'/'.join(map(str, path))!r} is inside a {wrappers[id(node)]}, and so needs a dense kernel, "
                f"not {matrices[id(node)]}. Use to_dense(), or compress=False in load_torch."
            )
    nodes = [node for _, node in nnx.iter_graph(model) if _is_node(node)]
    firsts: dict[int, SparseLayer] = {}
    twins = {}
    for node in nodes:
        if has_twin(node) and id(node.kernel) in matrices:
            twins[id(node)] = twin = sparse_twin(node, matrices[id(node.kernel)])
            first = firsts.setdefault(id(node.kernel), twin)
            twin.kernel, twin.pattern = first.kernel, first.pattern

    def swapped(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: twins.get(id(leaf), leaf), tree, is_leaf=_is_node)

    for node in nodes:
        for name, child in list(vars(node).items()):
            if any(id(leaf) in twins for leaf in jax.tree.leaves(child, is_leaf=_is_node)):
                vars(node)[name] = swapped(child)
    return swapped(model)


def _is_node(node: Any) -> bool:
    return isinstance(node, nnx.Pytree)


def sparse_twin(stock: Any, matrix: SparseMatrix) -> SparseLayer:
    """A layer that holds `matrix`, with the settings and annotations of another, and its very bias."""
    settings = {name: getattr(stock, name) for name in _SETTINGS}
    settings["activation"] = stock.activation if isinstance(stock, SparseLayer) else None
    if isinstance(matrix, Quantized):
        settings |= {"quantize": matrix.values.dtype, "quantize_activations": matrix.activations}
    # A padded matrix may have room for more than a fresh layer could hold.
    sizes = {
        name: 0 if name in ("nblocks", "nse") else size for name, size in matrix.pattern.arguments().items()
    }
    metadata, layer = stock.kernel.get_metadata(), _LAYERS[matrix.pattern.format]
    if isinstance(stock, SparseLayer):
        metadata = dense_metadata(metadata, stock.matrix)
    settings["kernel_metadata"] = unsharded(metadata)  # the layer starts as one matrix, and may get a stack

    def make() -> SparseLayer:
        if isinstance(stock.in_features, numbers.Integral):
            return layer(stock.in_features, stock.out_features, **sizes, **settings, rngs=nnx.Rngs(0))
        flat = layer(math.prod(stock.in_features), math.prod(stock.out_features), **sizes, rngs=nnx.Rngs(0))
        return SparseLinearGeneral(stock, flat, **settings, rngs=nnx.Rngs(0))

    twin = nnx.eval_shape(make)
    twin.bias = stock.bias
    twin._store(matrix)
    for variable, own in zip(twin._variables(), leaf_metadata(metadata, matrix), strict=True):
        variable.set_metadata(own)
    return twin
