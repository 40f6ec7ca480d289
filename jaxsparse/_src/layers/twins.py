"""The sparse layers that take the place of stock NNX layers."""

import dataclasses
import math
from typing import Any

import jax
from flax import nnx

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.layers.features import joined
from jaxsparse._src.layers.nnx import BlockSparseLinear, SemiSparseLinear, SparseLayer, SparseLinear
from jaxsparse._src.ops.quantized import Quantized

_LAYERS = {"semi": SemiSparseLinear, "block": BlockSparseLinear, "csr": SparseLinear}
_SETTINGS = ("use_bias", "dtype", "param_dtype", "precision", "promote_dtype", "preferred_element_type")


class SparseLinearGeneral(SparseLayer):
    """What an `nnx.LinearGeneral`, as in attention, becomes. Its `matrix` has the heads joined."""

    def __init__(self, stock: nnx.LinearGeneral, flat: SparseLayer, **settings: Any) -> None:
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
    """A subclass may do anything with its kernel."""
    return type(layer) is nnx.Linear or (type(layer) is nnx.LinearGeneral and not layer.batch_axis)


def sparse_twin(stock: Any, matrix: SparseMatrix) -> SparseLayer:
    """A layer that holds `matrix`, with the settings and annotations of a stock layer, and its very bias."""
    settings = {name: getattr(stock, name) for name in _SETTINGS}
    if isinstance(matrix, Quantized):
        settings |= {"quantize": matrix.values.dtype, "quantize_activations": matrix.activations}
    # A padded matrix may have room for more than a fresh layer could hold.
    sizes = {
        name: 0 if name in ("nblocks", "nse") else size for name, size in matrix.pattern.arguments().items()
    }
    metadata, layer = stock.kernel.get_metadata(), _LAYERS[matrix.pattern.format]

    def make() -> SparseLayer:
        if type(stock) is nnx.Linear:
            features = stock.in_features, stock.out_features
            return layer(*features, **sizes, **settings, kernel_metadata=metadata, rngs=nnx.Rngs(0))
        flat = layer(math.prod(stock.in_features), math.prod(stock.out_features), **sizes, rngs=nnx.Rngs(0))
        unsharded = {name: data for name, data in metadata.items() if "sharding" not in name}
        return SparseLinearGeneral(stock, flat, **settings, kernel_metadata=unsharded, rngs=nnx.Rngs(0))

    twin = nnx.eval_shape(make)
    twin.bias = stock.bias
    twin._store(matrix)
    return twin
