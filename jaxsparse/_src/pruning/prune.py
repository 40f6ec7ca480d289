"""Pruning one matrix."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.core.arguments import as_sizes
from jaxsparse._src.core.constructors import as_matrices, constructed
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.format import FORMATS
from jaxsparse._src.core.grid import check_block_count
from jaxsparse._src.core.ranking import count_kept
from jaxsparse._src.core.structures import group_of
from jaxsparse._src.ops.convert import asarray, convertible

Layout = str | tuple[int, int]  # "N:M", "unstructured" or the sides of a block


def prune(
    w: ArrayLike,
    pattern: Layout = "2:4",
    amount: float | None = None,
    *,
    scores: ArrayLike | None = None,
    format: str | None = None,
) -> Any:
    """Keeps the largest entries or blocks of `w[..., in, out]`, in each matrix of a batch.

    The earlier one wins a tie, and NaN counts as largest. Works under `jit`, `vmap` and `grad`.

    Args:
        w: The dense matrix. For torch's `[out, in]`, use `prune(w.mT).mT`.
        pattern: `"2:4"` keeps two of every four consecutive rows in each column, as a `SemiSparse`.
            Any other `"N:M"` keeps N of every M in the same way, as a `Bitmap`.
            `"unstructured"` keeps entries anywhere, as a `CSC`.
            A block shape `(h, w)` keeps blocks by their Frobenius norm, as a `BlockSparse`.
        amount: The fraction dropped. Exactly `round((1 - amount) * count)` entries or blocks stay.
            N:M needs none.
        scores: Real numbers shaped like `w`, to rank by in place of magnitudes. A block's score is their sum.
        format: Another format to store the result in, as for `asarray`. `"bitmap"` suits unstructured weights.

    Examples:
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
    if format == "block" and isinstance(pattern, str):
        raise ValueError(f"prune: format 'block' needs a block shape as the pattern, not {pattern!r}")
    if format is None and pattern == "unstructured":
        format = "csc"
    asked = sorted(FORMATS.values(), key=lambda each: format not in each.variants)
    offers = (each.prune(w, pattern, amount, scores) for each in asked)
    matrix = constructed(next(matrix for matrix in offers if matrix is not None), fixed_capacity=False)
    if format not in (None, *(names := convertible())):
        raise ValueError(f"prune: format must be one of {', '.join(map(repr, names))}, not {format!r}")
    return asarray(matrix, format)


def as_pattern(pattern: Any, amount: Any, caller: str) -> Layout:
    """Checks both."""
    if group := group_of(pattern):
        kept, size = group
        if kept > size:
            raise ValueError(f"{caller}: {pattern} cannot keep {kept} of every {size} entries")
        if amount is not None and count_kept(10**6, amount, f"{caller}: amount") != round(
            10**6 * kept / size
        ):
            share = "half" if 2 * kept == size else f"{1 - kept / size:.4g}"
            raise ValueError(
                f"{caller}: {pattern} always drops {share} of the entries, so amount cannot be {amount!r}"
            )
        return pattern
    if not isinstance(pattern, str | numbers.Number):
        check_block_count(1, pattern := as_sizes(pattern, "a block shape", caller, least=1))
    elif pattern != "unstructured":
        raise ValueError(
            f"{caller}: the pattern must be '2:4' or another 'N:M', 'unstructured' or a block shape such as (64, 64), "
            f"not {pattern!r}"
        )
    count_kept(0, amount, f"{caller}: amount")
    return pattern
