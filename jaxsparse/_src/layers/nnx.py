"""Flax NNX layers."""

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.layers.initializers import initial_values, random_semi_pattern
from jaxsparse._src.ops.matmul import matmul
from jaxsparse._src.semi.matrix import SemiSparse

_KERNEL_INIT = nnx.initializers.lecun_normal()
_BIAS_INIT = nnx.initializers.zeros_init()


class Pattern(nnx.Variable):
    """Holds an index array of a sparse layer. It is no `nnx.Param`, so gradients and optimizers pass it by."""


class SemiSparseLinear(nnx.Module):
    """`nnx.Linear` with a 2:4 kernel, which starts at a random pattern that training does not change.

    `kernel` is an `nnx.Param` of the stored values and `pattern.meta` a `Pattern`; `matrix` reads and sets both.

    Args:
        activation: An activation of `jaxsparse.matmul`, to fuse into the product. The others are `nnx.Linear`'s.

    Example:
        >>> import jax.numpy as jnp, jaxsparse
        >>> from flax import nnx
        >>> layer = jaxsparse.nnx.SemiSparseLinear(4, 1, rngs=nnx.Rngs(0))
        >>> layer.matrix = jaxsparse.prune(jnp.array([[1.0], [2.0], [3.0], [4.0]]))
        >>> layer(jnp.ones(4)).tolist()
        [7.0]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        kernel_init: Callable[..., Any] = _KERNEL_INIT,
        bias_init: Callable[..., Any] = _BIAS_INIT,
        promote_dtype: Callable[..., Any] = promote_dtype,
        preferred_element_type: Any = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = MappingProxyType({}),
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        activation: str | None = None,
    ) -> None:
        kernel = kernel_init(rngs.params(), (in_features, out_features), param_dtype)
        if isinstance(kernel, nnx.VariableMetadata):  # both leaves take the dense kernel's annotations
            kernel, kernel_metadata = kernel.raw_value, {**kernel_metadata, **kernel.metadata}
        pattern = random_semi_pattern(rngs.params(), in_features, out_features)
        self.kernel = nnx.Param(initial_values(kernel, pattern), **kernel_metadata)
        self.pattern: Any = nnx.data(pattern.map_index(lambda leaf: Pattern(leaf, **kernel_metadata)))
        self.bias: nnx.Param | None = nnx.data(None)
        if use_bias:
            self.bias = nnx.Param(bias_init(rngs.params(), (out_features,), param_dtype), **bias_metadata)
        self.in_features = in_features
        self.out_features = out_features
        self.use_bias = use_bias
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        self.promote_dtype = promote_dtype
        self.preferred_element_type = preferred_element_type
        self.activation = activation

    @property
    def matrix(self) -> SemiSparse:
        """The kernel, `[in_features, out_features]`. Setting it keeps the layer's `param_dtype`."""
        return SemiSparse(
            self.kernel.get_value(), dataclasses.replace(self.pattern, meta=self.pattern.meta.get_value())
        )

    @matrix.setter
    def matrix(self, matrix: SemiSparse) -> None:
        if not isinstance(matrix, SemiSparse):
            raise TypeError(
                f"matrix must be a SemiSparse, not {describe(matrix)}. Use jaxsparse.prune or SemiSparse.from_dense."
            )
        if matrix.shape != self.matrix.shape or matrix.pattern.transposed:
            raise ValueError(
                f"matrix must have the shape {self.matrix.shape} and be 2:4 along in_features, but got {matrix}. "
                "Transpose a torch weight with .mT first."
            )
        self.kernel.set_value(matrix.astype(self.param_dtype).values)
        self.pattern.meta.set_value(matrix.pattern.broadcast_to(matrix.shape[:-2]).meta)

    def __setattr__(self, name: str, value: Any) -> None:
        # NNX would take `matrix` for a new static attribute, and refuse its arrays.
        (object.__setattr__ if name == "matrix" else nnx.Module.__setattr__)(self, name, value)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        matrix, bias = self.matrix, None if self.bias is None else self.bias.get_value()
        inputs, values, bias = self.promote_dtype((inputs, matrix.values, bias), dtype=self.dtype)
        y = matmul(
            inputs,
            matrix.with_values(values),
            bias=bias,
            activation=self.activation,
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
        )
        return y if out_sharding is None else jax.reshard(y, out_sharding)


def sparse_twin(linear: nnx.Linear) -> SemiSparseLinear:
    """An abstract `SemiSparseLinear` with the settings and annotations of a stock layer, and its very bias."""
    settings = ("use_bias", "dtype", "param_dtype", "precision", "promote_dtype", "preferred_element_type")
    twin = nnx.eval_shape(
        lambda: SemiSparseLinear(
            linear.in_features,
            linear.out_features,
            rngs=nnx.Rngs(0),
            kernel_metadata=linear.kernel.get_metadata(),
            **{name: getattr(linear, name) for name in settings},
        )
    )
    twin.bias = linear.bias
    return twin
