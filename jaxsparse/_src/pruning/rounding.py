"""Rounds a pruned `w[in, out]` to values that `quantize` then stores exactly.

With a Hessian, the rounding has error feedback, as in GPTQ (Frantar and others, arXiv 2210.17323). Rows are rounded
some at a time, the costliest first, and the entries that are still free make up for the error. GPTQ's one factorisation
would let pruned entries do that too, so here conjugate gradients solve for each output's own entries.
"""

import jax
import jax.numpy as jnp

from jaxsparse._src.core import dtypes
from jaxsparse._src.core.grid import repeated
from jaxsparse._src.pruning.compiling import untuned_jit
from jaxsparse._src.pruning.least_squares import equilibrated, polished
from jaxsparse._src.quant.rounding import largest_in_groups, limits, round_to, scales_from

_ROUNDS, _STEPS = 16, 4  # of rounding, and of conjugate gradients after each
_INT4_RANGE = 0.92  # of a group's largest entry, which is clipped so that the rest get finer steps

_State = tuple[jax.Array, jax.Array]


def rounded(pruned: jax.Array, code_dtype: jnp.dtype, group_size: int | None) -> jax.Array:
    """Takes each entry to its nearest code."""
    return _nearest(*_with_scales(pruned, 1, code_dtype, group_size), code_dtype)


def rounded_with_feedback(
    w: jax.Array,
    pruned: jax.Array,
    hessian: jax.Array,
    tokens: float,
    code_dtype: jnp.dtype,
    group_size: int | None,
) -> jax.Array:
    """Keeps the outputs close to those of `w`, from which `pruned` was made."""
    reach = _INT4_RANGE if code_dtype == dtypes.INT4 else 1
    clipped, scales = _with_scales(pruned, reach, code_dtype, group_size)
    with jax.default_matmul_precision("highest"):
        return _feed_back(w, pruned, clipped, scales, *equilibrated(w, hessian, tokens), code_dtype)


def _with_scales(
    pruned: jax.Array, reach: float, code_dtype: jnp.dtype, group_size: int | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the weight times `reach`, and each entry's scale. Within one program, XLA might skip the rounding."""
    shrunk = pruned if reach == 1 else (pruned * reach).astype(pruned.dtype)
    return shrunk, _scales(shrunk, code_dtype, group_size)


@untuned_jit(static_argnums=(1, 2))
def _scales(w: jax.Array, code_dtype: jnp.dtype, group_size: int | None) -> jax.Array:
    size = group_size or len(w)
    scales = scales_from(w, lambda sizes: largest_in_groups(sizes, size, -2), code_dtype, group_size)
    return repeated(scales, size, -2, len(w))


def _codes(w: jax.Array, scales: jax.Array, code_dtype: jnp.dtype) -> jax.Array:
    codes = round_to(w.astype(jnp.float32) / scales, code_dtype)
    return jax.lax.optimization_barrier(codes).astype(
        dtypes.acc_dtype(w.dtype)
    )  # or XLA may skip a cast to fp8


@untuned_jit(static_argnums=2)
def _nearest(w: jax.Array, scales: jax.Array, code_dtype: jnp.dtype) -> jax.Array:
    return (_codes(w, scales, code_dtype) * scales).astype(w.dtype)


@untuned_jit(static_argnums=6)
def _feed_back(
    w: jax.Array,
    pruned: jax.Array,
    shrunk: jax.Array,
    scales: jax.Array,
    units: jax.Array,
    hessian: jax.Array,
    code_dtype: jnp.dtype,
) -> jax.Array:
    dense, (lowest, highest) = w.astype(units.dtype), limits(code_dtype)
    places = jnp.argsort(jnp.argsort(-(units * jnp.where(pruned != 0, scales, 0)).sum(1), stable=True))
    turns = (places // -(-len(w) // _ROUNDS))[:, None]

    def step(turn: jax.Array, state: _State) -> _State:
        values, free = state
        codes = _codes(values, scales, code_dtype)
        settles = free & ((turns <= turn) | (codes == lowest) | (codes == highest))
        values, free = jnp.where(settles, codes * scales, values), free & ~settles
        change = polished((values - dense) * units, free, hessian, _STEPS)
        return jnp.where(free, dense + change / units, values), free

    # The entries that set the scales keep their codes, so that the result has the same scales.
    codes = _codes(shrunk, scales, code_dtype)
    pinned = (codes == lowest) | (codes == highest)
    start = jnp.where(pinned, codes * scales, pruned.astype(units.dtype)), (pruned != 0) & ~pinned
    return jax.lax.fori_loop(0, _ROUNDS, step, start)[0].astype(w.dtype)
