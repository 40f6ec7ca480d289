"""Layers with a dense parameter that run sparse, in Linen and NNX. Each derives from the stock layer."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from flax.core import meta

from jaxsparse._src.core.sharding import axes_of, placed, spec_of
from jaxsparse._src.flax import straight_through
from jaxsparse._src.flax.annotations import boxed
from jaxsparse._src.flax.copying import unshared
from jaxsparse._src.flax.features import has_stock_product
from jaxsparse._src.flax.nnx import SemiSparseLinear
from jaxsparse._src.flax.replacements import replacement_layer
from jaxsparse._src.formats.semi.layout import WORD
from jaxsparse._src.formats.semi.matrix import SemiSparse
from jaxsparse._src.formats.semi.sparsify import sparsify
from jaxsparse._src.ops.restrict import sparsify_like


def _check(layer: Any) -> None:
    name = type(layer).__name__
    if not isinstance(layer.decay, numbers.Real) or not 0 <= float(layer.decay) < math.inf:
        raise ValueError(f"{name}: decay must be a Python number that is 0 or more, not {layer.decay!r}")
    if layer.decay and layer.sparse_inputs:
        raise ValueError(f"{name}: decay acts on pruned weights, and with sparse_inputs=True there are none")
    if not has_stock_product(layer):
        raise TypeError(f"{name} has a product of its own, so takes no dot_general")


def _pruned(layer: Any, kernel: jax.Array) -> Any:
    """Prunes the kernel. The pattern depends on the layer's dtype, but not on that of its inputs."""
    return sparsify(kernel if layer.dtype is None else kernel.astype(layer.dtype))


def _apply(
    layer: Any, promote: Callable[..., Any], x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    options = {
        "precision": layer.precision,
        "preferred_element_type": getattr(layer, "preferred_element_type", None),
    }
    if layer.sparse_inputs:
        return straight_through.with_sparse_inputs(*promote(x, kernel, bias), **options)

    def product(kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        pruned = _pruned(layer, kernel)
        if layer.decay:
            kernel = straight_through.decayed(float(layer.decay), kernel, pruned.mask())
        inputs, kernel, bias = promote(x, kernel, bias)
        return straight_through.with_sparse_kernel(
            inputs, kernel, pruned.astype(kernel.dtype), bias, **options
        )

    return _by_column_shard(product, x, kernel, bias)


def _by_column_shard(
    product: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """Runs `product(kernel, bias)` on each device's own columns, where an Explicit mesh splits them finely.

    The second packing has words of 16 columns, so a whole kernel could be split only between those. As a stack of
    narrow kernels it can be split between any two tiles of 4.
    """
    sharding = jax.typeof(kernel).sharding
    (k, n), axes = kernel.shape, axes_of(sharding.spec[1])
    shards = math.prod(sharding.mesh.shape[axis] for axis in axes)
    taken = {axis for entry in spec_of(x) for axis in axes_of(entry)}
    if shards == 1 or n // shards % WORD == 0 or n // shards % 4 or not taken.isdisjoint(axes):
        return product(kernel, bias)
    biases = None if bias is None else placed(bias, (axes,), sharding.mesh).reshape(shards, -1)
    y = jax.vmap(product, (1, 0), -2)(kernel.reshape(k, shards, -1), biases)
    return jax.lax.collapse(y, y.ndim - 2)


def _exported(layer: Any, kernel: jax.Array) -> SemiSparse:
    if layer.sparse_inputs:
        raise ValueError(f"this {type(layer).__name__} has sparse_inputs=True, so its kernel is not pruned")
    matrix = sparsify_like(kernel, _pruned(layer, kernel))
    return matrix.with_values(matrix.values)


class RuntimeSparseDense(nn.Dense):
    """`nn.Dense`, with the same parameters and keywords, whose kernel goes through `jaxsparse.sparsify` at every call.

    The product and the gradient of the inputs are sparse. Every entry of the kernel gets the gradient that it would
    if it were kept, so the pattern moves as the weights learn.

    Attributes:
        decay: This times each pruned entry is added to its gradient (SR-STE), which steadies the pattern.
        sparse_inputs: Prunes each token's features in place of the kernel.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxsparse
        >>> layer, x = jaxsparse.RuntimeSparseDense(8), jnp.ones((2, 32))
        >>> variables = layer.init(jax.random.key(0), x)
        >>> variables["params"]["kernel"].shape, layer.export(variables)["params"]["kernel"].shape
        ((32, 8), (16, 8))
    """

    decay: float = 0.0
    sparse_inputs: bool = False

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        _check(self)
        kernel = self.param(
            "kernel", self.kernel_init, (jnp.shape(inputs)[-1], self.features), self.param_dtype
        )
        bias = (
            self.param("bias", self.bias_init, (self.features,), self.param_dtype) if self.use_bias else None
        )
        return _apply(
            self, lambda *arrays: self.promote_dtype(*arrays, dtype=self.dtype), inputs, kernel, bias
        )

    @nn.nowrap
    def export(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Converts this layer's variables to those on which a `SemiSparseDense` gives the same outputs."""
        kernel = variables["params"]["kernel"]
        matrix = boxed(kernel, _exported(self, meta.unbox(kernel)))
        params = {**variables["params"], "kernel": matrix.values}
        return unshared({"params": params, "sparsity": {"kernel": matrix.pattern}}, variables)


class RuntimeSparseLinear(nnx.Linear):
    """`nnx.Linear`, with the same parameters and keywords, that runs as `jaxsparse.RuntimeSparseDense` does.

    Args:
        decay: This times each pruned entry is added to its gradient (SR-STE), which steadies the pattern.
        sparse_inputs: Prunes each token's features in place of the kernel.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        decay: float = 0.0,
        sparse_inputs: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.decay = decay
        self.sparse_inputs = sparse_inputs
        _check(self)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        kernel, bias = self.kernel.get_value(), None if self.bias is None else self.bias.get_value()
        y = _apply(self, lambda *arrays: self.promote_dtype(arrays, dtype=self.dtype), inputs, kernel, bias)
        return y if out_sharding is None else jax.reshard(y, out_sharding)

    @property
    def matrix(self) -> SemiSparse:
        """The kernel as it is pruned now."""
        return _exported(self, self.kernel.get_value())

    def export(self) -> SemiSparseLinear:
        """Returns a layer with the same outputs that stores only what is kept, and shares no memory with this one."""
        return cast(SemiSparseLinear, unshared(replacement_layer(nnx.clone(self), self.matrix), self))
