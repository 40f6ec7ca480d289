"""Pruning one matrix."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.block.pattern import BlockPattern, check_size, grid_of, in_blocks
from jaxsparse._src.core.arguments import as_sizes
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.dtypes import magnitudes
from jaxsparse._src.core.matrix import as_matrices
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.ranking import highest
from jaxsparse._src.core.sharding import whole
from jaxsparse._src.csr.pattern import CsrPattern
from jaxsparse._src.semi.matrix import keep_largest
from jaxsparse._src.semi.pattern import SemiPattern

Layout = str | tuple[int, int]  # "2:4", "unstructured" or the sides of a block


def prune(
    w: ArrayLike,
    pattern: Layout = "2:4",
    amount: float | None = None,
    *,
    scores: ArrayLike | None = None,
) -> Any:
    """Keeps the largest entries or blocks of `w[..., in, out]`, in each matrix of a batch.

    The earlier one wins a tie, and NaN counts as largest. Works under `jit`, `vmap` and `grad`.

    Args:
        w: The dense matrix. For torch's `[out, in]`, use `prune(w.mT).mT`.
        pattern: `"2:4"` keeps two of every four consecutive rows in each column, as a `SemiSparse`.
            `"unstructured"` keeps entries anywhere, as a `CSC`.
            A block shape `(h, w)` keeps blocks by their Frobenius norm, as a `BlockSparse`.
        amount: The fraction dropped. Exactly `round((1 - amount) * count)` entries or blocks stay.
            For 2:4 it can only be 0.5.
        scores: Real numbers shaped like `w`, to rank by in place of magnitudes. A block's score is their sum.

    Example:
        >>> import jax.numpy as jnp, jaxsparse
        >>> w = jnp.array([[1.0], [-4.0], [2.0], [3.0]])
        >>> jaxsparse.prune(w).to_dense().ravel().tolist()
        [0.0, -4.0, 0.0, 3.0]
        >>> jaxsparse.prune(w, (2, 1), 0.5).to_dense().ravel().tolist()
        [1.0, -4.0, 0.0, 0.0]
    """
    pattern = as_pattern(pattern, amount, "prune")
    w = as_matrices(w, "prune")
    if scores is not None:
        scores = jax.lax.stop_gradient(jnp.asarray(scores))
        if scores.shape != w.shape or jnp.iscomplexobj(scores):
            raise ValueError(
                f"prune: scores must be real and shaped like w, {describe(w)}, not {describe(scores)}"
            )
    if pattern != "2:4":
        w, scores = jax.tree.map(lambda array: whole(array, -2, -1), (w, scores))
    kept: Pattern
    if pattern == "unstructured":
        count = count_kept(math.prod(w.shape[-2:]), amount, "prune: amount")
        ranked = magnitudes(jax.lax.stop_gradient(w)) if scores is None else scores
        kept = CsrPattern.from_mask(highest(ranked, count), count, transposed=True)
    elif isinstance(pattern, str):
        if scores is None:
            return keep_largest(w)
        kept = SemiPattern.from_scores(scores)
    else:
        count = count_kept(math.prod(grid_of(w.shape, pattern)), amount, "prune: amount")
        totals = block_scores(jax.lax.stop_gradient(w) if scores is None else scores, pattern, scores is None)
        kept = BlockPattern.from_scores(totals, count, w.shape[-2:], pattern)
    return kept.holding(kept.gather(w.mT if kept.transposed else w))


def as_pattern(pattern: Any, amount: Any, caller: str) -> Layout:
    """Checks both."""
    if not isinstance(pattern, str | numbers.Number):
        check_size(1, pattern := as_sizes(pattern, "a block shape", caller, least=1))
    elif pattern not in ("2:4", "unstructured"):
        raise ValueError(
            f"{caller}: the pattern must be '2:4', 'unstructured' or a block shape such as (64, 64), not {pattern!r}"
        )
    if pattern != "2:4":
        count_kept(0, amount, f"{caller}: amount")
    elif amount not in (None, 0.5):
        raise ValueError(f"{caller}: 2:4 always drops half of the entries, so amount cannot be {amount!r}")
    return pattern


def count_kept(count: int, amount: Any, name: str) -> int:
    if getattr(amount, "shape", None) == () and not isinstance(amount, jax.core.Tracer):
        amount = amount.item()
    if not isinstance(amount, numbers.Real) or not 0 <= float(amount) <= 1:
        raise ValueError(
            f"{name} is the fraction dropped, a static number from 0 to 1, so cannot be {amount!r}"
        )
    return round((1 - float(amount)) * count)


@functools.partial(jax.jit, static_argnums=(1, 2))
def block_scores(scores: jax.Array, block_shape: tuple[int, int], norms: bool) -> jax.Array:
    scores = jnp.abs(scores) if jnp.iscomplexobj(scores) else scores
    scores = scores.astype(scores.dtype if scores.dtype == jnp.float64 else jnp.float32)
    # Dividing by a power of two is exact, and keeps sums and squares in range.
    largest = jnp.abs(scores).max((-2, -1), keepdims=True, initial=0, where=jnp.isfinite(scores))
    scaled = scores * jnp.ldexp(jnp.ones((), scores.dtype), -jnp.frexp(largest)[1].clip(-126, 126))
    return in_blocks(scaled * scaled if norms else scaled, block_shape).sum((-3, -1))
