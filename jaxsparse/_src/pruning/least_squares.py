"""What the solvers that adjust weights by `trace(D.T @ H @ D)` share: a well-scaled H, and conjugate gradients."""

import jax
import jax.numpy as jnp

from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.pruning.compiling import untuned_jit

_State = tuple[jax.Array, jax.Array, jax.Array]

DAMPING = 0.01  # of each entry of H's diagonal
# More damping, as a share of what the median input adds to the outputs. Without it, an input that barely moved on the
# data would get huge weights.
_FLOOR = 0.001
_DEAD = 1e-8  # the scale of an input that was always zero, so that its weights go first


def equilibrated(w: jax.Array, hessian: jax.Array, tokens: float) -> tuple[jax.Array, jax.Array]:
    """Returns a scale for each row of the weight, and the damped H of the scaled rows, whose diagonal is all ones.

    Neither the result nor the damping depends on the units of an input, as long as its weights make up for them.
    """
    return _equilibrated(hessian, _row_sizes(w), float(max(1, tokens)))


@untuned_jit
def _row_sizes(w: jax.Array) -> jax.Array:
    sizes = jnp.abs(w).astype(acc_dtype(w.dtype))
    return (sizes / jnp.count_nonzero(w, 1, keepdims=True).clip(1).astype(sizes.dtype)).sum(1)


@untuned_jit
def _equilibrated(hessian: jax.Array, sizes: jax.Array, tokens: float) -> tuple[jax.Array, jax.Array]:
    def or_one(divisor: jax.Array) -> jax.Array:
        return jnp.where(divisor > 0, divisor, 1)

    norms = jnp.sqrt(jnp.diagonal(hessian)).astype(sizes.dtype)
    shares = norms / or_one(norms.max()) * (sizes / or_one(sizes.max()))
    live = shares > 0
    shares /= or_one(jnp.nanmedian(jnp.where(live, shares, jnp.nan)))
    damped = jnp.hypot(shares * (1 + DAMPING) ** 0.5, _FLOOR**0.5)
    scales = jnp.where(live, damped / or_one(sizes), _DEAD / or_one(sizes.max()))
    factors = shares / damped / or_one(norms)
    scaled = hessian.astype(sizes.dtype) * factors[None] * factors[:, None]
    # Independent inputs seem to correlate by chance, with a mean square of 1 / tokens. Weights that relied on it would
    # fail on new data, so correlations shrink by the share that chance explains, where the damping does not cover it.
    is_diagonal, strengths = jnp.eye(len(scaled), dtype=bool), jnp.square(shares / damped)
    by_chance = (jnp.square(strengths.sum()) - jnp.square(strengths).sum()) / tokens
    share = by_chance / or_one(jnp.square(jnp.where(is_diagonal, 0, scaled)).sum())
    trust = ((1 - share) * (1 + DAMPING)).clip(0, 1)
    return scales[:, None], jnp.where(is_diagonal, 1, trust * scaled)


def polished(change: jax.Array, kept: jax.Array, hessian: jax.Array, steps: int) -> jax.Array:
    """Improves the change of the kept entries by conjugate gradients, with a step size for each output."""

    def ratio(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(b > jnp.finfo(b.dtype).tiny, a / b, 0)

    def step(_: jax.Array, state: _State) -> _State:
        change, residual, direction = state
        curved, before = jnp.where(kept, hessian @ direction, 0), jnp.square(residual).sum(0, keepdims=True)
        size = ratio(before, (direction * curved).sum(0, keepdims=True))
        residual -= size * curved
        return (
            change + size * direction,
            residual,
            residual + ratio(jnp.square(residual).sum(0, keepdims=True), before) * direction,
        )

    residual = jnp.where(kept, -(hessian @ change), 0)
    return jax.lax.fori_loop(0, steps, step, (change, residual, residual))[0]
