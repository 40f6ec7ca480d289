"""Flax Linen layers."""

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
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.layers.initializers import initial_values, random_semi_pattern
from jaxsparse._src.ops.matmul import matmul


def _apply(layer: Any, inputs: jax.Array, matrix: SparseMatrix, activation: str | None = None) -> jax.Array:
    """What `nn.Dense` does once it has its kernel."""
    bias = (
        layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype) if layer.use_bias else None
    )
    inputs, values, bias = layer.promote_dtype(inputs, matrix.values, bias, dtype=layer.dtype)
    return matmul(
        inputs, matrix.with_values(values), bias=bias, activation=activation, precision=layer.precision
    )


class SemiSparseDense(nn.Module):
    """`nn.Dense` with a 2:4 kernel, which starts at a random pattern that training does not change.

    `params/kernel` holds the stored values and `sparsity/kernel` their pattern: pass both collections to
    `apply`, and lift both in `nn.scan` and `nn.vmap`.

    Attributes:
        activation: An activation of `jaxsparse.matmul`, to fuse into the product. The others are `nn.Dense`'s.

    Example:
        >>> import jax, jax.numpy as jnp, jaxsparse
        >>> layer, x = jaxsparse.SemiSparseDense(8), jnp.ones((2, 32))
        >>> variables = layer.init(jax.random.key(0), x)
        >>> variables["params"]["kernel"].shape, layer.apply(variables, x).shape
        ((16, 8), (2, 8))
    """

    features: int
    use_bias: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    kernel_init: Callable[..., Any] = nn.initializers.lecun_normal()
    bias_init: Callable[..., Any] = nn.initializers.zeros_init()
    promote_dtype: Callable[..., Any] = promote_dtype
    activation: str | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        shape = (jnp.shape(inputs)[-1], self.features)
        pattern = self._pattern(shape)

        def init(key: jax.Array) -> Any:
            kernel = self.kernel_init(key, shape, self.param_dtype)
            return meta.replace_boxed(kernel, initial_values(meta.unbox(kernel), pattern))

        return _apply(self, inputs, pattern.holding(self.param("kernel", init)), self.activation)

    def _pattern(self, shape: tuple[int, int]) -> Pattern:
        name = f"{type(self).__name__} at {'/'.join(self.path)!r}"
        if self.has_variable("params", "kernel") and not self.has_variable("sparsity", "kernel"):
            raise ValueError(
                f"{name} has values but no pattern. Pass the 'sparsity' collection that init returned beside "
                "'params', and list it in the variable_axes of any nn.scan or nn.vmap."
            )

        def init() -> Any:
            key = self.make_rng("params")
            annotations = jax.eval_shape(lambda: self.kernel_init(key, shape, self.param_dtype))
            pattern = random_semi_pattern(key, *shape)
            return (
                annotations.replace_boxed(pattern) if isinstance(annotations, meta.AxisMetadata) else pattern
            )

        pattern = self.variable("sparsity", "kernel", init).value
        if not isinstance(pattern, Pattern):
            raise TypeError(
                f"{name} found {describe(pattern)} where its pattern belongs. Restore checkpoints with a target, "
                "such as the jax.eval_shape of init."
            )
        if problem := pattern.problem():
            raise TypeError(f"{name}: {problem}")
        if pattern.shape != shape:
            raise TypeError(f"{name} needs a kernel of shape {shape}, but its pattern is for {pattern.shape}")
        return pattern


class TrainState(train_state.TrainState):
    """Flax's `TrainState` with the patterns beside the values, so that a checkpoint holds both.

    Create it with `TrainState.create(apply_fn=model.apply, tx=tx, **variables)`.
    """

    sparsity: Any


def _interceptor(
    call: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext
) -> Any:
    layer = context.module
    if (
        isinstance(layer, nn.Dense)
        and type(layer).__call__ is nn.Dense.__call__
        and context.method_name == "__call__"
    ):
        kernel = meta.unbox(layer.get_variable("params", "kernel"))
        if layer.has_variable("sparsity", "kernel"):
            kernel = meta.unbox(layer.get_variable("sparsity", "kernel")).holding(kernel)
        if isinstance(kernel, SparseMatrix):
            inputs = args[0] if args else kwargs["inputs"]
            if kernel.shape[1:] != (layer.features,):
                raise TypeError(
                    f"Dense at {'/'.join(layer.path)!r} has {layer.features} features, but its kernel is {kernel}"
                )
            return _apply(layer, inputs, kernel)
    return call(*args, **kwargs)


def intercept() -> AbstractContextManager[None]:
    """A context in which stock `nn.Dense` layers accept sparse kernels.

    A kernel may be a whole matrix in `params`, or split between `params` and `sparsity`.
    """
    return nn.intercept_methods(_interceptor)
