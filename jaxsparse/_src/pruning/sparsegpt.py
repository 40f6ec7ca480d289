"""SparseGPT: Frantar and Alistarh, "Massive Language Models Can Be Accurately Pruned in One-Shot", 2023.

The rows of `w[in, out]` are settled in order, and the rows after each one make up for its error. Let `H = x.T @ x`,
and `inv(H) = U.T @ U` with U upper triangular. Dropping `w[i, j]` costs `e^2`, for `e = w[i, j] / U[i, i]`, and takes
`e * U[i, i:]` from the column. So in the end `w - result = U.T @ E`.

U is never formed. Its inverse R is the upper triangular factor in `H = R @ R.T`, and `E = R.T @ (w - result)`. So a
panel of rows `p` starts from `w[p] + U[p, p].T @ R[:, p].T @ (w - result so far)`, where `U[p, p]` is the inverse of
`R[p, p]`. That takes one factorisation in place of two and an inverse, which is also kinder to float32.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.core.grid import grid_of, in_blocks
from jaxsparse._src.core.ranking import highest
from jaxsparse._src.pruning.prune import Layout
from jaxsparse._src.pruning.scores import over_entries, shares, sides_of

_DAMPING = 0.01  # of the mean of H's diagonal
_PANEL = 128  # rows, whose entries or blocks are chosen together
_GROUP = 4
_DEAD = 1e-12  # on the diagonal for a feature that was always zero, so that its weights go first


def by_sparsegpt(w: jax.Array, hessian: jax.Array, pattern: Layout, count: int) -> jax.Array:
    """Keeps `count` entries or blocks of `w[in, out]`, and adjusts them. Zeros stay zeros."""
    (h, _), (rows, _) = sides_of(pattern), grid_of(w.shape, sides_of(pattern))
    step = math.lcm(h, _GROUP)
    panel = step * max(1, min(_PANEL // step, -(-len(w) // step)))
    counts = shares(count, np.diff([*range(0, rows, panel // h), rows]))
    # Rounding can leave the sums of many identical features slightly indefinite, and then more damping is needed.
    for damping in _DAMPING * 10.0 ** np.arange(4):
        factor, finite = _factor(hessian.astype(acc_dtype(w.dtype)), float(damping), panel)
        if finite:
            break
    with jax.default_matmul_precision("highest"):
        return _settle(w, factor, counts.astype(np.uint32), pattern, panel)


@jax.jit(static_argnums=2)
def _factor(hessian: jax.Array, damping: float, panel: int) -> tuple[jax.Array, jax.Array]:
    """Computes the factor R of H, after scaling H to a mean diagonal of one and filling it up to whole panels."""
    scale = (jnp.diagonal(hessian) / len(hessian)).sum()
    hessian = jnp.pad(hessian / jnp.where(scale > 0, scale, 1), (0, -len(hessian) % panel))
    damped = hessian + jnp.diag(jnp.where(jnp.diagonal(hessian) > 0, damping, _DEAD).astype(hessian.dtype))
    factor = jnp.flip(jax.lax.linalg.cholesky(jnp.flip(damped), symmetrize_input=False))
    return factor, jnp.isfinite(jnp.diagonal(factor)).all()


@jax.jit(static_argnums=(3, 4))
def _settle(w: jax.Array, factor: jax.Array, counts: jax.Array, pattern: Layout, panel: int) -> jax.Array:
    padded = jnp.pad(w, [(0, len(factor) - len(w)), (0, 0)])

    def settle(change: jax.Array, at: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, count = at
        columns = jax.lax.dynamic_slice_in_dim(factor, start, panel, 1)
        inverse = jax.lax.linalg.triangular_solve(
            jax.lax.dynamic_slice_in_dim(columns, start, panel),
            jnp.eye(panel, dtype=factor.dtype),
            left_side=True,
        )
        old = jax.lax.dynamic_slice_in_dim(padded, start, panel).astype(factor.dtype)
        new = _settle_panel(old + inverse.T @ (columns.T @ change), old != 0, inverse, pattern, count)
        return jax.lax.dynamic_update_slice_in_dim(change, old - new, start, 0), new.astype(w.dtype)

    starts = jnp.arange(0, len(factor), panel)
    _, panels = jax.lax.scan(settle, jnp.zeros(padded.shape, factor.dtype), (starts, counts))
    return panels.reshape(padded.shape)[: len(w)]


def _settle_panel(
    w: jax.Array, allowed: jax.Array, u: jax.Array, pattern: Layout, count: jax.Array
) -> jax.Array:
    """Prunes a panel by groups of rows. 2:4 chooses when it reaches a group, and other patterns at the start."""
    pivots = jnp.diagonal(u)[:, None]
    if pattern != "2:4":
        costs = jnp.where(allowed, jnp.abs(w / pivots), 0)
        if isinstance(pattern, tuple):
            costs = in_blocks(jnp.square(costs / jnp.where(costs.any(), costs.max(), 1)), pattern).sum((1, 3))
        allowed &= over_entries(highest(costs, count), sides_of(pattern), w.shape)

    def settle(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        def part(array: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(array, start, _GROUP)

        lower, keep = part(u.T), part(allowed)
        rows, near = part(w) - lower @ errors, part(lower.T).T
        if pattern == "2:4":
            keep &= _two_highest(jnp.where(keep, jnp.abs(rows / part(pivots)), -1))
        settled: list[jax.Array] = []
        made: list[jax.Array] = []
        for i in range(_GROUP):
            row = rows[i] - sum(near[i, j] * made[j] for j in range(i))
            settled.append(jnp.where(keep[i], row, 0))
            made.append(jnp.where(keep[i], 0, row / near[i, i]))
        return jax.lax.dynamic_update_slice_in_dim(errors, jnp.stack(made), start, 0), jnp.stack(settled)

    return jax.lax.scan(settle, jnp.zeros_like(w), jnp.arange(0, len(w), _GROUP))[1].reshape(w.shape)


def _two_highest(costs: jax.Array) -> jax.Array:
    """Marks the two highest costs in each column of `[4, n]`. The earlier wins a tie."""
    mine, theirs, earlier = costs[:, None], costs[None], np.tri(_GROUP, k=-1, dtype=bool)[..., None]
    return ((theirs > mine) | (theirs == mine) & earlier).sum(1) < 2
