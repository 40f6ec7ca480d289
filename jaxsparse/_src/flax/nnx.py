"""Flax NNX layers."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.flax.dense_kernel import DenseKernel
from jaxsparse._src.flax.holders import MatrixHolder
from jaxsparse._src.flax.initializers import initial_values, quantized, random_pattern, unstructured_format
from jaxsparse._src.flax.normalisers import guard_nnx_wrappers
from jaxsparse._src.flax.variables import holds_stored_values
from jaxsparse._src.ops.conform import conform
from jaxsparse._src.ops.matmul import matmul
from jaxsparse._src.ops.panels import Panels, as_matrix
from jaxsparse._src.ops.trees import is_fixed

_KERNEL_INIT = nnx.initializers.lecun_normal()
_BIAS_INIT = nnx.initializers.zeros_init()

guard_nnx_wrappers()


class SparseLayer(MatrixHolder):
    """What the sparse layers share. `draw(key, shape, name)` gives the pattern that each starts with."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        draw: Callable[..., Any],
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
        group_size: int | None = None,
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
        self.group_size = group_size
        self.quantize_activations = quantize_activations

        kernel = kernel_init(rngs.params(), (in_features, out_features), param_dtype)
        if isinstance(kernel, nnx.VariableMetadata):
            kernel, kernel_metadata = kernel.raw_value, {**kernel_metadata, **kernel.metadata}
        pattern = draw(rngs.params(), (in_features, out_features), type(self).__name__)
        matrix = quantized(wrap(initial_values(kernel, pattern), pattern), self)
        self._hold(matrix, kernel_metadata)
        self.bias: nnx.Param | None = nnx.data(None)
        if use_bias:
            self.bias = nnx.Param(bias_init(rngs.params(), (out_features,), param_dtype), **bias_metadata)

    def __getattribute__(self, name: str) -> Any:
        """Reads `kernel` as the dense kernel. A property would not do, since NNX leaves those out of the state."""
        value = object.__getattribute__(self, name)
        return DenseKernel.of(self) if name == "kernel" and "pattern" in vars(self) else value

    @property
    def matrix(self) -> Any:
        """The kernel, `[in_features, out_features]`. Setting it keeps the layer's `param_dtype` and `quantize`.

        A whole matrix is split into the layer's panels, if it has any. `Panels` keep their own split.
        """
        return self._matrix()

    @matrix.setter
    def matrix(self, matrix: SparseMatrix | Panels) -> None:
        like, matrix = self.matrix, as_matrix(matrix)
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

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "kernel" and isinstance(value, DenseKernel):  # which ties two layers
            self.kernel, self.pattern = value.layer._stored, value.layer.pattern
        elif (
            name == "kernel"
            and "pattern" in vars(self)
            and hasattr(value, "shape")
            and not holds_stored_values(value)
        ):
            self.kernel.set_value(value)  # which raises
        elif name == "matrix":  # NNX would take it for a new static attribute, and refuse its arrays
            object.__setattr__(self, name, value)
        else:
            nnx.Module.__setattr__(self, name, value)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        y = self._apply(inputs, None if self.bias is None else self.bias.get_value())
        return y if out_sharding is None else jax.reshard(y, out_sharding)

    def _apply(self, inputs: jax.Array, bias: jax.Array | None) -> jax.Array:
        matrix = self.matrix
        whole = is_fixed(matrix)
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

    Its state has an `nnx.Param` of the stored values at `kernel`, and a `Pattern` at `pattern.meta`. The attribute
    `matrix` reads and sets both, and the attribute `kernel` reads as the dense kernel.
    It takes the keywords of `nnx.Linear`, and these.

    Keyword Args:
        activation (str): An activation of `jaxsparse.matmul`, to fuse into the product.
        quantize (DTypeLike): int4, int8 or float8_e4m3fn. `pattern` then holds a `Quantized`, and the state has no
            `kernel`.
        group_size (int): How many inputs of a quantised layer share a scale, as in `jaxsparse.quantize`.
        quantize_activations (bool): Whether a quantised layer has `activations=True`.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> from flax import nnx
        >>> layer = jaxsparse.nnx.SemiSparseLinear(4, 1, rngs=nnx.Rngs(0))
        >>> layer.matrix = jaxsparse.prune(jnp.array([[1.0], [2.0], [3.0], [4.0]]))
        >>> layer(jnp.ones(4)).tolist()
        [7.0]
    """

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(in_features, out_features, random_pattern("semi"), rngs=rngs, **options)


class BlockSparseLinear(SparseLayer):
    """`nnx.Linear` with a block-sparse kernel. Its variables and other keywords are those of `SemiSparseLinear`.

    Args:
        block_shape: The inputs and outputs of a block.
        sparsity: The fraction of blocks that are not stored.
        nblocks: The number that are, in place of `sparsity`. Setting `matrix` may change it.
        panels: `(1, count)` stores the kernel in parts that can be sharded by output, and `(count, 1)` by input.
            `nblocks` is then that of each part.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        block_shape: tuple[int, int],
        sparsity: float | None = None,
        *,
        nblocks: int | None = None,
        panels: tuple[int, int] | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        draw = random_pattern("block", panels, block_shape=block_shape, sparsity=sparsity, nblocks=nblocks)
        super().__init__(in_features, out_features, draw, rngs=rngs, **options)


class SparseLinear(SparseLayer):
    """`nnx.Linear` with an unstructured kernel. Its variables and other keywords are those of `SemiSparseLinear`.

    Args:
        sparsity: The fraction of entries that are not stored.
        nse: The number that are, in place of `sparsity`. Setting `matrix` may change it.
        format: `"csc"`, or `"bitmap"`, which is smaller and faster below 95% zeros.
        panels: `(1, count)` stores the kernel in parts that can be sharded by output, and `(count, 1)` by input.
            `nse` is then that of each part.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sparsity: float | None = None,
        *,
        nse: int | None = None,
        format: str = "csc",
        panels: tuple[int, int] | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        draw = random_pattern(unstructured_format(format, self), panels, sparsity=sparsity, nse=nse)
        super().__init__(in_features, out_features, draw, rngs=rngs, **options)


def kernel_variable(layer: Any) -> Any:
    """Returns the variable that a stock or a sparse layer keeps under `kernel`, or None in a quantised layer."""
    return layer._stored if isinstance(layer, MatrixHolder) else layer.kernel
