"""The distances between two models' outputs that `recover` can shorten."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.dtypes import acc_dtype

Loss = Callable[[Any, Any], jax.Array]  # of the pruned model's output and the dense one's


def as_loss(loss: str | Loss) -> Loss:
    """Returns a function that gives a scalar."""
    if callable(loss):
        return lambda output, wanted: _widened(jnp.asarray(loss(output, wanted))).mean()
    if loss not in ("kl", "mse"):
        raise ValueError(f"recover: loss must be 'kl', 'mse' or a function of both outputs, not {loss!r}")
    return functools.partial(_summed, _divergence if loss == "kl" else _squared_error)


def _summed(distance: Loss, output: Any, wanted: Any) -> jax.Array:
    """Adds up the mean distances of all floating-point outputs."""
    ours, theirs = ([leaf for leaf in jax.tree.leaves(tree) if _is_float(leaf)] for tree in (output, wanted))
    if not ours:
        raise TypeError("recover: apply must return the model's output, but it gave no floating-point array")
    if [leaf.shape for leaf in ours] != [leaf.shape for leaf in theirs]:
        raise ValueError(
            f"recover: apply gives {', '.join(map(describe, ours))} for the pruned model, but "
            f"{', '.join(map(describe, theirs))} for the dense one"
        )
    return functools.reduce(
        jnp.add, (distance(_widened(a), _widened(b)).mean() for a, b in zip(ours, theirs, strict=True))
    )


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(acc_dtype(array.dtype))


def _squared_error(output: jax.Array, wanted: jax.Array) -> jax.Array:
    return jnp.square(output - wanted)


def _divergence(logits: jax.Array, wanted: jax.Array) -> jax.Array:
    """The Kullback-Leibler divergence from the wanted distribution. A class may be ruled out by minus infinity."""
    if logits.ndim == 0 or logits.shape[-1] < 2:
        raise ValueError(
            f"recover: loss='kl' takes logits, with two or more classes on the last axis, but apply gave "
            f"{describe(logits)}. Use loss='mse', or a function."
        )
    ours, theirs = jax.nn.log_softmax(logits), jax.nn.log_softmax(wanted)
    return (jnp.exp(theirs) * jnp.where(jnp.isneginf(theirs), 0, theirs - ours)).sum(-1)
