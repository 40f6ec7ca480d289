"""Pruning one matrix."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import as_matrices
from jaxsparse._src.semi.matrix import SemiSparse, keep_largest
from jaxsparse._src.semi.pattern import SemiPattern


def prune(
    w: ArrayLike, pattern: str = "2:4", amount: float | None = None, *, scores: ArrayLike | None = None
) -> SemiSparse:
    """Keeps the two largest of every four consecutive rows, in each column of `w[..., in, out]`.

    The earlier row wins a tie, and NaN is always kept. Works under `jit`, `vmap` and `grad`.

    Args:
        w: The dense matrix. For torch's `[out, in]`, use `prune(w.mT).mT`.
        pattern: `"2:4"`.
        amount: The fraction dropped, which for 2:4 can only be 0.5.
        scores: Real numbers shaped like `w`. The highest are kept, in place of the largest magnitudes.

    Example:
        >>> import jax.numpy as jnp, jaxsparse
        >>> jaxsparse.prune(jnp.array([[1.0], [-4.0], [2.0], [3.0]])).to_dense().ravel().tolist()
        [0.0, -4.0, 0.0, 3.0]
    """
    if pattern != "2:4":
        raise ValueError(f"prune: the pattern must be '2:4', not {pattern!r}")
    if amount not in (None, 0.5):
        raise ValueError(f"prune: 2:4 always drops half of the entries, so amount cannot be {amount!r}")
    w = as_matrices(w, "prune")
    if scores is None:
        return keep_largest(w)
    scores = jnp.asarray(scores)
    if scores.shape != w.shape or jnp.iscomplexobj(scores):
        raise ValueError(
            f"prune: scores must be real and shaped like w, {describe(w)}, not {describe(scores)}"
        )
    kept = SemiPattern.from_scores(jax.lax.stop_gradient(scores))
    return kept.holding(kept.gather(w))
