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

from jaxsparse._src.pruning.compiling import untuned_jit
from jaxsparse._src.pruning.least_squares import DAMPING, equilibrated, polished
from jaxsparse._src.pruning.prune import Layout
from jaxsparse._src.pruning.scores import largest

_State = tuple[jax.Array, jax.Array, jax.Array]

_PENALTIES = np.geomspace(0.03, 10, 50)  # beside a diagonal of ones
_POLISHING = 20  # steps of conjugate gradients


def by_admm(w: jax.Array, hessian: jax.Array, tokens: float, pattern: Layout, count: int) -> jax.Array:
    """Keeps `count` entries or blocks of `w[in, out]`, and adjusts them. Zeros stay zeros."""
    scales, hessian = equilibrated(w, hessian, tokens)
    with jax.default_matmul_precision("highest"):
        return _solve(w, scales, hessian, *_eigh(hessian), np.uint32(count), pattern)


@untuned_jit
def _eigh(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(hessian, symmetrize_input=False)
    return values.clip(DAMPING / 2)[:, None], vectors  # only rounding takes them lower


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
    adjusted = w.astype(scales.dtype) + polished(change, kept, hessian, _POLISHING) / scales
    return jnp.where(kept, adjusted, 0).astype(w.dtype)
