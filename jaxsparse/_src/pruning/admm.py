"""Pruning by the alternating direction method of multipliers.

After Boža (arXiv 2401.02938), and ALPS (Meng and others, arXiv 2406.07831).

For `w[in, out]` and `H = x.T @ x`, it looks for the change D with the least `trace(D.T @ H @ D)` that gives `w + D` the
pattern. A free change and one that has the pattern take turns, and a growing penalty draws them together. All of it
works on changes, not on weights, so that a huge input costs the others no precision.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.pruning.compiling import untuned_jit
from jaxsparse._src.pruning.prune import Layout
from jaxsparse._src.pruning.scores import largest

_State = tuple[jax.Array, jax.Array, jax.Array]

_PENALTIES = np.geomspace(0.03, 10, 50)  # beside a diagonal of ones
_POLISHING = 20  # steps of conjugate gradients
_DAMPING = 0.01  # of each entry of H's diagonal
# More damping, as a share of what the median input adds to the outputs. Without it, an input that barely moved on the
# data would get huge weights.
_FLOOR = 0.001
_DEAD = 1e-8  # the scale of an input that was always zero, so that its weights go first


def by_admm(w: jax.Array, hessian: jax.Array, tokens: float, pattern: Layout, count: int) -> jax.Array:
    """Keeps `count` entries or blocks of `w[in, out]`, and adjusts them. Zeros stay zeros."""
    scales, hessian = _equilibrated(hessian, _row_sizes(w), float(max(1, tokens)))
    with jax.default_matmul_precision("highest"):
        return _solve(w, scales, hessian, *_eigh(hessian), np.uint32(count), pattern)


@untuned_jit
def _row_sizes(w: jax.Array) -> jax.Array:
    sizes = jnp.abs(w).astype(acc_dtype(w.dtype))
    return (sizes / jnp.count_nonzero(w, 1, keepdims=True).clip(1).astype(sizes.dtype)).sum(1)


@untuned_jit
def _equilibrated(hessian: jax.Array, sizes: jax.Array, tokens: float) -> tuple[jax.Array, jax.Array]:
    """Returns a scale for each row of the weight, and the damped H of the scaled rows, whose diagonal is all ones.

    Neither the result nor the damping depends on the units of an input, as long as its weights make up for them.
    """

    def or_one(divisor: jax.Array) -> jax.Array:
        return jnp.where(divisor > 0, divisor, 1)

    norms = jnp.sqrt(jnp.diagonal(hessian)).astype(sizes.dtype)
    shares = norms / or_one(norms.max()) * (sizes / or_one(sizes.max()))
    live = shares > 0
    shares /= or_one(jnp.nanmedian(jnp.where(live, shares, jnp.nan)))
    damped = jnp.hypot(shares * (1 + _DAMPING) ** 0.5, _FLOOR**0.5)
    scales = jnp.where(live, damped / or_one(sizes), _DEAD / or_one(sizes.max()))
    factors = shares / damped / or_one(norms)
    scaled = hessian.astype(sizes.dtype) * factors[None] * factors[:, None]
    # Independent inputs seem to correlate by chance, with a mean square of 1 / tokens. Weights that relied on it would
    # fail on new data, so correlations shrink by the share that chance explains, where the damping does not cover it.
    is_diagonal, strengths = jnp.eye(len(scaled), dtype=bool), jnp.square(shares / damped)
    by_chance = (jnp.square(strengths.sum()) - jnp.square(strengths).sum()) / tokens
    share = by_chance / or_one(jnp.square(jnp.where(is_diagonal, 0, scaled)).sum())
    trust = ((1 - share) * (1 + _DAMPING)).clip(0, 1)
    return scales[:, None], jnp.where(is_diagonal, 1, trust * scaled)


@untuned_jit
def _eigh(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(hessian, symmetrize_input=False)
    return values.clip(_DAMPING / 2)[:, None], vectors  # only rounding takes them lower


@untuned_jit(static_argnames="pattern")
def _solve(
    w: jax.Array,
    scales: jax.Array,
    hessian: jax.Array,
    values: jax.Array,
    vectors: jax.Array,
    count: jax.Array,
    pattern: Layout,
) -> jax.Array:
    scaled, allowed = w.astype(scales.dtype) * scales, w != 0

    def step(state: _State, penalty: Any) -> tuple[_State, None]:
        change, dual, _ = state
        free = vectors @ (vectors.T @ (penalty * change - dual) / (values + penalty))
        wanted = free + dual / penalty
        kept = allowed & largest(jnp.where(allowed, scaled + wanted, 0), pattern, count)
        change = jnp.where(kept, wanted, -scaled)
        return (change, dual + penalty * (free - change), kept), None

    zeros = jnp.zeros_like(scaled)
    (change, _, kept), _ = jax.lax.scan(step, (zeros, zeros, allowed), _PENALTIES.astype(scaled.dtype))
    # If the inputs are nearly independent, the largest entries are the best, and the steps only circle around them.
    plain = allowed & largest(scaled, pattern, count)
    dropped = jnp.where(plain, 0, -scaled)
    is_better = (change * (hessian @ change)).sum() < (dropped * (hessian @ dropped)).sum()
    change, kept = jnp.where(is_better, change, dropped), jnp.where(is_better, kept, plain)
    adjusted = w.astype(scales.dtype) + _polished(change, kept, hessian) / scales
    return jnp.where(kept, adjusted, 0).astype(w.dtype)


def _polished(change: jax.Array, kept: jax.Array, hessian: jax.Array) -> jax.Array:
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
    return jax.lax.fori_loop(0, _POLISHING, step, (change, residual, residual))[0]
