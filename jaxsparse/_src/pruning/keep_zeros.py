"""An Optax transformation that trains only the entries that are not zero."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class KeepZerosState(NamedTuple):
    masks: Any  # shaped like the parameters, and true where an entry trains
    inner_state: Any


def keep_zeros(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an Optax optimizer, so that every entry that is zero when `init` sees it stays exactly zero.

    That holds for all parameters, also for a bias that starts at zero. `tx` sees zero gradients at those entries, so
    they do not count towards a norm that it clips.

    Examples:
        >>> import jax.numpy as jnp, optax, jaxsparse
        >>> w, tx = jnp.array([0.0, 3.0]), jaxsparse.keep_zeros(optax.sgd(1.0))
        >>> updates, state = tx.update(jnp.ones(2), tx.init(w))
        >>> optax.apply_updates(w, updates).tolist()
        [0.0, 2.0]
    """
    inner = as_optimizer(tx, "keep_zeros")

    def init(params: Any) -> KeepZerosState:
        return KeepZerosState(jax.tree.map(lambda w: jnp.asarray(w) != 0, params), inner.init(params))

    def update(
        updates: Any, state: KeepZerosState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, KeepZerosState]:
        gradients = jax.tree.map(masked, updates, state.masks)
        updates, inner_state = inner.update(gradients, state.inner_state, params, **extra_args)
        return jax.tree.map(masked, updates, state.masks), KeepZerosState(state.masks, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def masked(update: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, update, jnp.zeros_like(update))


def as_optimizer(tx: Any, caller: str) -> optax.GradientTransformationExtraArgs:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"{caller} takes an Optax transformation, such as optax.adam(1e-3), not {tx!r:.80}")
    return optax.with_extra_args_support(tx)
