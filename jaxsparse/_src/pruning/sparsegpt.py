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
from jaxsparse._src.core.structures import group_of, highest_in_groups
from jaxsparse._src.pruning.compiling import untuned_jit
from jaxsparse._src.pruning.prune import Layout
from jaxsparse._src.pruning.scores import over_entries, shares, sides_of

_DAMPING = 0.01  # of the mean of H's diagonal
_PANEL = 128  # rows, whose entries or blocks are chosen together
_GROUP = 4  # the most rows that one step settles
_DEAD = 1e-12  # on the diagonal for a feature that was always zero, so that its weights go first


def by_sparsegpt(w: jax.Array, hessian: jax.Array, pattern: Layout, count: int) -> jax.Array:
    """Keeps `count` entries or blocks of `w[in, out]`, and adjusts them. Zeros stay zeros."""
    (h, _), (rows, _) = sides_of(pattern), grid_of(w.shape, sides_of(pattern))
    step = math.lcm(h, _GROUP)
    if group := group_of(pattern):
        size = min(group[1], len(w))  # a group needs no more rows than the matrix has
        pattern, step = f"{min(group[0], size)}:{size}", math.lcm(size, _GROUP)
    panel = step * max(1, min(_PANEL // step, -(-len(w) // step)))
    counts = shares(count, np.diff([*range(0, rows, panel // h), rows]))
    # Rounding can leave the sums of many identical features slightly indefinite, and then more damping is needed.
    for damping in _DAMPING * 10.0 ** np.arange(4):
        factor, finite = _factor(hessian.astype(acc_dtype(w.dtype)), float(damping), panel)
        if finite:
            break
    with jax.default_matmul_precision("highest"):
        return _settle(w, factor, counts.astype(np.uint32), pattern, panel)


@untuned_jit(static_argnums=2)
def _factor(hessian: jax.Array, damping: float, panel: int) -> tuple[jax.Array, jax.Array]:
    """Computes the factor R of H, after scaling H to a mean diagonal of one and filling it up to whole panels."""
    scale = (jnp.diagonal(hessian) / len(hessian)).sum()
    hessian = jnp.pad(hessian / jnp.where(scale > 0, scale, 1), (0, -len(hessian) % panel))
    damped = hessian + jnp.diag(jnp.where(jnp.diagonal(hessian) > 0, damping, _DEAD).astype(hessian.dtype))
    factor = jnp.flip(jax.lax.linalg.cholesky(jnp.flip(damped), symmetrize_input=False))
    return factor, jnp.isfinite(jnp.diagonal(factor)).all()


@untuned_jit(static_argnums=(3, 4))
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
    """Prunes a panel a few rows at a time. N:M chooses when it reaches a group, and other patterns at the start."""
    pivots, group = jnp.diagonal(u)[:, None], group_of(pattern)

    def costs_of(rows: jax.Array, allowed: jax.Array, pivots: jax.Array) -> jax.Array:
        return jnp.where(allowed, jnp.abs(rows / pivots), -1)

    def settle_rows(errors: jax.Array, start: jax.Array, keep: jax.Array) -> tuple[jax.Array, jax.Array]:
        lower = jax.lax.dynamic_slice_in_dim(u.T, start, len(keep))
        rows = jax.lax.dynamic_slice_in_dim(w, start, len(keep)) - lower @ errors
        near = jax.lax.dynamic_slice_in_dim(lower, start, len(keep), 1)
        settled: list[jax.Array] = []
        made: list[jax.Array] = []
        for i in range(len(keep)):
            row = rows[i] - sum(near[i, j] * made[j] for j in range(i))
            settled.append(jnp.where(keep[i], row, 0))
            made.append(jnp.where(keep[i], 0, row / near[i, i]))
        return jax.lax.dynamic_update_slice_in_dim(errors, jnp.stack(made), start, 0), jnp.stack(settled)

    def settle(errors: jax.Array, start: jax.Array, keep: jax.Array) -> tuple[jax.Array, jax.Array]:
        step = math.gcd(len(keep), _GROUP)
        steps = start + jnp.arange(0, len(keep), step), keep.reshape(-1, step, w.shape[1])
        return jax.lax.scan(lambda errors, at: settle_rows(errors, *at), errors, steps)

    if group is None:
        costs = costs_of(w, allowed, pivots).clip(0)
        if isinstance(pattern, tuple):
            costs = in_blocks(jnp.square(costs / jnp.where(costs.any(), costs.max(), 1)), pattern).sum((1, 3))
        keep = allowed & over_entries(highest(costs, count), sides_of(pattern), w.shape)
        return settle(jnp.zeros_like(w), jnp.int32(0), keep)[1].reshape(w.shape)

    def choose_and_settle(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        def part(array: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(array, start, group[1])

        costs = costs_of(part(w) - part(u.T) @ errors, part(allowed), part(pivots))
        return settle(errors, start, part(allowed) & highest_in_groups(costs, *group))

    return jax.lax.scan(choose_and_settle, jnp.zeros_like(w), jnp.arange(0, len(w), group[1]))[1].reshape(
        w.shape
    )
