"""Flax NNX layers."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.layers.annotations import leaf_metadata
from jaxsparse._src.layers.initializers import (
    initial_values,
    quantized,
    random_block_pattern,
    random_csc_pattern,
    random_semi_pattern,
)
from jaxsparse._src.ops.conform import conform
from jaxsparse._src.ops.matmul import matmul
from jaxsparse._src.ops.quantized import Quantized
from jaxsparse._src.ops.trees import merge, split

_KERNEL_INIT = nnx.initializers.lecun_normal()
_BIAS_INIT = nnx.initializers.zeros_init()


class Pattern(nnx.Variable):
    """Holds an array of a sparse layer that must not train: indices, or quantised values and their scales.

    It is no `nnx.Param`, so gradients and optimizers pass it by.
    """


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


class SparseLayer(nnx.Module):
    """What the sparse layers share. `random_pattern(key, shape)` says how each starts."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        random_pattern: Callable[..., Any],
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
        quantize: Any = None,
        quantize_activations: bool = False,
    ) -> None:
        self.in_features = in_features
        self.out_features = out_features
        self.use_bias = use_bias
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        self.promote_dtype = promote_dtype
        self.preferred_element_type = preferred_element_type
        self.activation = activation
        self.quantize = quantize
        self.quantize_activations = quantize_activations

        kernel = kernel_init(rngs.params(), (in_features, out_features), param_dtype)
        if isinstance(kernel, nnx.VariableMetadata):
            kernel, kernel_metadata = kernel.raw_value, {**kernel_metadata, **kernel.metadata}
        pattern = random_pattern(rngs.params(), (in_features, out_features))
        matrix = quantized(pattern.holding(initial_values(kernel, pattern)), self)
        leaves, structure = jax.tree.flatten(matrix)
        kinds = [Pattern if i or isinstance(matrix, Quantized) else nnx.Param for i in range(len(leaves))]
        each = zip(kinds, leaves, leaf_metadata(kernel_metadata, matrix), strict=True)
        values, fixed = split(jax.tree.unflatten(structure, [kind(leaf, **own) for kind, leaf, own in each]))
        self.kernel: Any = nnx.data(values)
        self.pattern: Any = nnx.data(fixed)
        self.bias: nnx.Param | None = nnx.data(None)
        if use_bias:
            self.bias = nnx.Param(bias_init(rngs.params(), (out_features,), param_dtype), **bias_metadata)

    @property
    def matrix(self) -> Any:
        """The kernel, `[in_features, out_features]`. Setting it keeps the layer's `param_dtype` and `quantize`."""
        return merge(
            *jax.tree.map(
                lambda variable: variable.get_value(), (self.kernel, self.pattern), is_leaf=_is_variable
            )
        )

    @matrix.setter
    def matrix(self, matrix: SparseMatrix) -> None:
        like = self.matrix
        if not isinstance(matrix, SparseMatrix):
            raise TypeError(
                f"matrix must be sparse, like {like}, not {describe(matrix)}. Use jaxsparse.prune or from_dense."
            )
        if matrix.shape != like.shape:
            raise ValueError(
                f"matrix must have the shape {like.shape}, but got {matrix}. Transpose a torch weight with .mT first."
            )
        try:
            self._store(conform(matrix, like, resize=True))
        except ValueError as error:
            raise ValueError(f"the matrix does not fit {type(self).__name__}: {error}") from None

    def _store(self, matrix: SparseMatrix) -> None:
        for variable, leaf in zip(self._variables(), jax.tree.leaves(matrix), strict=True):
            variable.set_value(leaf)

    def _variables(self) -> list[Any]:
        """One for each leaf of `matrix`."""
        return jax.tree.leaves((self.kernel, self.pattern), is_leaf=_is_variable)

    def __setattr__(self, name: str, value: Any) -> None:
        # NNX would take `matrix` for a new static attribute, and refuse its arrays.
        (object.__setattr__ if name == "matrix" else nnx.Module.__setattr__)(self, name, value)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        y = self._apply(inputs, None if self.bias is None else self.bias.get_value())
        return y if out_sharding is None else jax.reshard(y, out_sharding)

    def _apply(self, inputs: jax.Array, bias: jax.Array | None) -> jax.Array:
        matrix = self.matrix
        whole = isinstance(matrix, Quantized)
        values = jnp.zeros((), matrix.dtype) if whole else matrix.values
        inputs, values, bias = self.promote_dtype((inputs, values, bias), dtype=self.dtype)
        return matmul(
            inputs,
            matrix if whole else matrix.with_values(values),
            bias=bias,
            activation=self.activation,
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
        )


class SemiSparseLinear(SparseLayer):
    """`nnx.Linear` with a 2:4 kernel, which starts at a random pattern that training does not change.

    `kernel` is an `nnx.Param` of the stored values and `pattern.meta` a `Pattern`; `matrix` reads and sets both.
    It takes the keywords of `nnx.Linear`, and these.

    Args:
        activation: An activation of `jaxsparse.matmul`, to fuse into the product.
        quantize: int8 or float8_e4m3fn. `pattern` then holds a whole `Quantized`, and `kernel` is None.
        quantize_activations: Whether a quantised layer has `activations=True`.

    Example:
        >>> import jax.numpy as jnp, jaxsparse
        >>> from flax import nnx
        >>> layer = jaxsparse.nnx.SemiSparseLinear(4, 1, rngs=nnx.Rngs(0))
        >>> layer.matrix = jaxsparse.prune(jnp.array([[1.0], [2.0], [3.0], [4.0]]))
        >>> layer(jnp.ones(4)).tolist()
        [7.0]
    """

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(in_features, out_features, random_semi_pattern, rngs=rngs, **options)


class BlockSparseLinear(SparseLayer):
    """`nnx.Linear` with a block-sparse kernel. Its variables and other keywords are those of `SemiSparseLinear`.

    Args:
        block_shape: The inputs and outputs of a block.
        sparsity: The fraction of blocks that are not stored.
        nblocks: The number that are, in place of `sparsity`. Setting `matrix` may change it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        block_shape: tuple[int, int],
        sparsity: float | None = None,
        *,
        nblocks: int | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        def random_pattern(key: jax.Array, shape: tuple[int, int]) -> Any:
            return random_block_pattern(key, shape, block_shape, sparsity, nblocks, type(self).__name__)

        super().__init__(in_features, out_features, random_pattern, rngs=rngs, **options)


class SparseLinear(SparseLayer):
    """`nnx.Linear` with a `CSC` kernel. Its variables and other keywords are those of `SemiSparseLinear`.

    Args:
        sparsity: The fraction of entries that are not stored.
        nse: The number that are, in place of `sparsity`. Setting `matrix` may change it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sparsity: float | None = None,
        *,
        nse: int | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        def random_pattern(key: jax.Array, shape: tuple[int, int]) -> Any:
            return random_csc_pattern(key, shape, sparsity, nse, type(self).__name__)

        super().__init__(in_features, out_features, random_pattern, rngs=rngs, **options)
