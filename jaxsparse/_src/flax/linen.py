"""Flax Linen layers."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import meta
from flax.linen.dtypes import promote_dtype
from flax.training import train_state

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.flax import compat
from jaxsparse._src.flax.annotations import boxed
from jaxsparse._src.flax.boxes import unboxed
from jaxsparse._src.flax.features import as_tuple, has_stock_product, joined
from jaxsparse._src.flax.initializers import initial_values, quantized, random_pattern, unstructured_format
from jaxsparse._src.flax.normalisers import check_not_normalised
from jaxsparse._src.ops.matmul import matmul
from jaxsparse._src.ops.trees import is_fixed, is_matrix, merge, path_name
from jaxsparse._src.quant.scheme import scheme_of


def _apply(layer: Any, inputs: jax.Array, matrix: SparseMatrix, activation: str | None = None) -> jax.Array:
    """Does what `nn.Dense` or `nn.DenseGeneral` does once it has its kernel, with the features on one axis."""
    bias = None
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, as_tuple(layer.features), layer.param_dtype).ravel()
    if scheme_of(matrix):
        inputs, _, bias = layer.promote_dtype(inputs, jnp.zeros((), matrix.dtype), bias, dtype=layer.dtype)
    else:
        inputs, values, bias = layer.promote_dtype(inputs, matrix.values, bias, dtype=layer.dtype)
        matrix = matrix.with_values(values)
    return matmul(inputs, matrix, bias=bias, activation=activation, precision=layer.precision)


class _SparseLayer(nn.Module, kw_only=True):
    """What the sparse layers share. Each says how its pattern starts."""

    use_bias: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    kernel_init: Callable[..., Any] = nn.initializers.lecun_normal()
    bias_init: Callable[..., Any] = nn.initializers.zeros_init()
    promote_dtype: Callable[..., Any] = promote_dtype
    activation: str | None = None
    quantize: Any = None
    group_size: int | None = None
    quantize_activations: bool = False

    @nn.nowrap
    def _random_pattern(self, key: jax.Array, shape: tuple[int, int]) -> Pattern:
        raise NotImplementedError

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        check_not_normalised(self)
        shape = (jnp.shape(inputs)[-1], self.features)
        fixed = self._fixed(shape)
        if isinstance(fixed, SparseMatrix):
            return _apply(self, inputs, fixed, self.activation)

        def init(key: jax.Array) -> Any:
            kernel = self.kernel_init(key, shape, self.param_dtype)
            return boxed(kernel, wrap(initial_values(unboxed(kernel), fixed), fixed)).values

        return _apply(self, inputs, wrap(self.param("kernel", init), fixed), self.activation)

    @nn.nowrap
    def _fixed(self, shape: tuple[int, int]) -> Pattern | SparseMatrix:
        """Returns what the "sparsity" collection holds: the pattern, or the whole of a quantised kernel."""
        name = f"{type(self).__name__} at {'/'.join(self.path)!r}"
        if self.has_variable("params", "kernel") and not self.has_variable("sparsity", "kernel"):
            raise ValueError(
                f"{name} has values but no pattern. Pass the 'sparsity' collection that init returned beside "
                "'params', and list it in the variable_axes of any nn.scan or nn.vmap."
            )

        def init() -> Any:
            key = self.make_rng("params")
            pattern = self._random_pattern(key, shape)
            if self.quantize is not None or self.group_size is not None or self.quantize_activations:
                kernel = self.kernel_init(self.make_rng("params"), shape, self.param_dtype)
                return boxed(kernel, quantized(wrap(initial_values(unboxed(kernel), pattern), pattern), self))
            return boxed(jax.eval_shape(lambda: self.kernel_init(key, shape, self.param_dtype)), pattern)

        fixed = self.variable("sparsity", "kernel", init).value
        if not is_fixed(fixed):
            raise TypeError(
                f"{name} found {describe(fixed)} where its pattern belongs. Restore checkpoints with a target, "
                "such as the jax.eval_shape of init."
            )
        if (self.quantize is not None) != is_matrix(fixed):
            raise TypeError(
                f"{name} has quantize={getattr(self.quantize, '__name__', self.quantize)}, but its variables hold "
                f"{fixed}. jaxsparse.to_flax converts between float and quantised layers."
            )
        pattern = fixed.pattern if is_matrix(fixed) else fixed
        if problem := pattern.problem():
            raise TypeError(f"{name}: {problem}")
        if pattern.shape != shape:
            raise TypeError(f"{name} needs a kernel of shape {shape}, but its pattern is for {pattern.shape}")
        return fixed


class SemiSparseDense(_SparseLayer):
    """`nn.Dense` with a 2:4 kernel, which starts at a random pattern that training does not change.

    `params/kernel` holds the stored values and `sparsity/kernel` their pattern: pass both collections to
    `apply`, and lift both in `nn.scan` and `nn.vmap`. It takes the keywords of `nn.Dense`, and these.

    Attributes:
        activation: An activation of `jaxsparse.matmul`, to fuse into the product.
        quantize: int4, int8 or float8_e4m3fn. The kernel is then a `Quantized` at `sparsity/kernel`, and does not
            train.
        group_size: How many inputs of a quantised layer share a scale, as in `jaxsparse.quantize`.
        quantize_activations: Whether a quantised layer starts with `activations=True`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxsparse
        >>> layer, x = jaxsparse.SemiSparseDense(8), jnp.ones((2, 32))
        >>> variables = layer.init(jax.random.key(0), x)
        >>> variables["params"]["kernel"].shape, layer.apply(variables, x).shape
        ((16, 8), (2, 8))
    """

    features: int

    @nn.nowrap
    def _random_pattern(self, key: jax.Array, shape: tuple[int, int]) -> Pattern:
        return random_pattern("semi")(key, shape, type(self).__name__)


class BlockSparseDense(_SparseLayer):
    """`nn.Dense` with a block-sparse kernel. Its variables and other keywords are those of `SemiSparseDense`.

    Attributes:
        block_shape: The inputs and outputs of a block.
        sparsity: The fraction of blocks that are not stored.
        nblocks: The number that are, in place of `sparsity`.
        panels: `(1, count)` stores the kernel in parts that can be sharded by output, and `(count, 1)` by input.
            `nblocks` is then that of each part.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxsparse
        >>> layer = jaxsparse.BlockSparseDense(64, (16, 16), 0.75)
        >>> layer.init(jax.random.key(0), jnp.ones(32))["params"]["kernel"].shape
        (2, 16, 16)
    """

    features: int
    block_shape: tuple[int, int]
    sparsity: float | None = None
    nblocks: int | None = None
    panels: tuple[int, int] | None = None

    @nn.nowrap
    def _random_pattern(self, key: jax.Array, shape: tuple[int, int]) -> Pattern:
        sizes = {"block_shape": self.block_shape, "sparsity": self.sparsity, "nblocks": self.nblocks}
        return random_pattern("block", self.panels, **sizes)(key, shape, type(self).__name__)


class SparseDense(_SparseLayer):
    """`nn.Dense` with an unstructured kernel. Its variables and other keywords are those of `SemiSparseDense`.

    Attributes:
        sparsity: The fraction of entries that are not stored.
        nse: The number that are, in place of `sparsity`.
        format: `"csc"`, or `"bitmap"`, which is smaller and faster below 95% zeros.
        panels: `(1, count)` stores the kernel in parts that can be sharded by output, and `(count, 1)` by input.
            `nse` is then that of each part.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxsparse
        >>> jaxsparse.SparseDense(10, 0.9).init(jax.random.key(0), jnp.ones(30))["params"]["kernel"].shape
        (30,)
    """

    features: int
    sparsity: float | None = None
    nse: int | None = None
    format: str = "csc"
    panels: tuple[int, int] | None = None

    @nn.nowrap
    def _random_pattern(self, key: jax.Array, shape: tuple[int, int]) -> Pattern:
        draw = random_pattern(
            unstructured_format(self.format, self), self.panels, sparsity=self.sparsity, nse=self.nse
        )
        return draw(key, shape, type(self).__name__)


class TrainState(train_state.TrainState):
    """Flax's `TrainState` with the patterns beside the values, so that a checkpoint holds both.

    Create it with `TrainState.create(apply_fn=model.apply, tx=tx, **variables)`.
    """

    sparsity: Any


def _check_dense(layer: nn.Module, reader: nn.Module) -> None:
    """Raises if a layer has a sparse kernel, which `reader` would take for a dense array."""
    for path, leaf in jax.tree.leaves_with_path(layer.variables, is_leaf=_is_sparse):
        if _is_sparse(leaf):
            name = "/".join([*layer.path, path_name(path[1:])])
            raise TypeError(
                f"{type(reader).__name__} reads {name!r} itself, and so needs a dense kernel. "
                "Leave it out of reformat_model with where=, or use jaxsparse.rewrite."
            )


def _is_sparse(node: Any) -> bool:
    return isinstance(node, SparseMatrix | Pattern)


def _hint(value: Any) -> str | None:
    if not isinstance(value, SparseMatrix):
        return None
    return (
        f"That parameter is {unboxed(value)}. Wrap the function that applies the model in jaxsparse.rewrite "
        "or, if only Dense and DenseGeneral are sparse, apply it under jaxsparse.intercept()."
    )


compat.on_wrong_shape(_hint)


def _interceptor(
    call: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext
) -> Any:
    layer: Any = context.module
    if context.method_name == "__call__":
        if isinstance(layer, nn.SpectralNorm | nn.WeightNorm):
            _check_dense(layer.layer_instance, layer)
        elif isinstance(layer, nn.Einsum | nn.OptimizedLSTMCell):
            _check_dense(layer, layer)
    stock = any(
        isinstance(layer, cls) and type(layer).__call__ is cls.__call__ for cls in (nn.Dense, nn.DenseGeneral)
    )
    if not stock or context.method_name != "__call__":
        return call(*args, **kwargs)
    kernel = meta.unbox(layer.get_variable("params", "kernel"))
    if layer.has_variable("sparsity", "kernel"):
        kernel = merge(kernel, meta.unbox(layer.get_variable("sparsity", "kernel")))
    if not isinstance(kernel, SparseMatrix):
        return call(*args, **kwargs)
    name, features = f"{type(layer).__name__} at {'/'.join(layer.path)!r}", as_tuple(layer.features)
    if getattr(layer, "batch_dims", ()) != ():
        raise TypeError(f"{name} has batch_dims, and so needs a dense kernel, not {kernel}")
    if not has_stock_product(layer):
        raise TypeError(f"{name} has a dot_general of its own, and so needs a dense kernel, not {kernel}")
    if kernel.kernel_axes:
        raise TypeError(
            f"{name} has a kernel whose axes lie in another order, {kernel}. Use jaxsparse.rewrite."
        )
    if kernel.shape[1:] != (math.prod(features),):
        raise TypeError(f"{name} has {layer.features} features, but its kernel is {kernel}")
    y = _apply(layer, joined(args[0] if args else kwargs["inputs"], getattr(layer, "axis", -1)), kernel)
    return y.reshape(*y.shape[:-1], *features)


def intercept() -> AbstractContextManager[None]:
    """Returns a context in which stock `nn.Dense` and `nn.DenseGeneral`, and so attention, accept sparse kernels.

    A kernel may be a whole matrix in `params`, or split between `params` and `sparsity`.
    """
    return nn.intercept_methods(_interceptor)
