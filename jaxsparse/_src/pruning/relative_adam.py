"""Adam with steps in proportion to the weights, so that one rate suits models of any scale and width."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse._src.core.dense_weights import Roles

# The steps of a row add up in each output, so a kernel's rate falls with the root of its count of inputs.
_KERNEL_RATE, _MOST_RATE = 0.1, 0.02
_OTHER_RATE = 0.005
_WARM_UP = 0.05  # of the steps


def relative_adam(roles: Mapping[str, Roles], steps: int) -> optax.GradientTransformation:
    """For a dictionary of parameters, of which the kernels have `roles`. Its rate falls to zero over `steps`."""
    adam, warm_up = optax.scale_by_adam(0.9, 0.95, eps=1e-15), math.ceil(_WARM_UP * steps)

    def init(params: Mapping[str, jax.Array]) -> Any:
        return {path: _rates(w, roles.get(path)) for path, w in params.items()}, adam.init(params)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        rates, moments = state
        done = moments.count.astype(jnp.float32)
        share = jnp.minimum((done + 1) / warm_up, (steps - done) / (steps - warm_up + 1))
        directions, moments = adam.update(
            {path: math.prod(rates[path], start=gradient) for path, gradient in gradients.items()}, moments
        )
        updates = {
            path: math.prod(rates[path], start=-share.astype(each.dtype) * each)
            for path, each in directions.items()
        }
        return updates, (rates, moments)

    return optax.GradientTransformation(init, update)


@jax.jit(static_argnums=1)
def _rates(w: jax.Array, roles: Roles | None) -> tuple[jax.Array, ...]:
    """Returns factors of each entry's rate. A kernel has one for each input and one for each output."""
    if roles is None:
        return (_OTHER_RATE * jnp.abs(w),)

    def typical(sizes: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        count = jnp.count_nonzero(w, axes, keepdims=True).astype(w.dtype)
        return jnp.where(count > 0, sizes.sum(axes, keepdims=True) / count, 1)

    by_input = typical(jnp.abs(w), roles.outputs)
    rate = min(_MOST_RATE, _KERNEL_RATE / math.sqrt(roles.matrix_shape(w.shape)[-2]))
    return by_input, rate * typical(jnp.abs(w) / by_input, roles.inputs)
