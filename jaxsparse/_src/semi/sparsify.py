"""Pruning to 2:4 at run time."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.core.matrix import as_matrices
from jaxsparse._src.semi import convert, layout
from jaxsparse._src.semi.matrix import SemiSparse, is_transposed, keep_largest
from jaxsparse._src.semi.pattern import SemiPattern
from jaxsparse._src.semi.two_way import TwoWaySemiSparse


def sparsify(x: ArrayLike, axis: int = -2, transposable: bool = True) -> SemiSparse:
    """Prunes `x` to 2:4 by magnitude, fast enough to do at every step. Works under `jit`, `vmap` and `grad`.

    Only the entries that are kept get a gradient. NaN and infinity are kept before any number.

    Args:
        x: Array of shape `[..., rows, columns]`.
        axis: The axis cut into groups of 4: -2 for a kernel `[in, out]`, -1 for activations `[tokens, features]`.
        transposable: Whether each 4x4 tile keeps the best pattern that has 2 entries in every row and column. The
            matrix then holds a packing for each axis, and products along either are sparse. Activations need False:
            a tile spans four tokens, so it would let a causal model see the future.

    Example:
        >>> import jax.numpy as jnp, jaxsparse
        >>> kept = jaxsparse.sparsify(jnp.arange(32.0).reshape(4, 8)).mask()
        >>> kept.sum(0).tolist(), kept.sum(1).tolist()
        ([2, 2, 2, 2, 2, 2, 2, 2], [4, 4, 4, 4])
    """
    x = as_matrices(x, "sparsify")
    transposed = is_transposed(axis, x, "sparsify")
    if not transposable:
        return keep_largest(x.mT).mT if transposed else keep_largest(x)
    first, second = _both_packings(x)[:: -1 if transposed else 1]
    matrix = TwoWaySemiSparse(
        first.values, first.pattern, second.with_values(jax.lax.stop_gradient(second.values))
    )
    return matrix.mT if transposed else matrix


@jax.jit(inline=True)
def _both_packings(x: jax.Array) -> tuple[SemiSparse, SemiSparse]:
    """Of `x` and of its transpose. Tiles at the edges are filled with zeros."""
    (k, n), word = x.shape[-2:], layout.WORD
    padded = layout.pad_columns(layout.pad_rows(x, word * layout.words(k)), word)
    values, meta, values_t, meta_t = convert.sparsify(padded)
    if k % 4 or n % 4:
        return _with_short_groups(x, SemiPattern(meta=meta, pad=0).ones().to_dense()[..., :k, :n])
    return (
        SemiPattern(meta=meta[..., :n], pad=-k % word).holding(values[..., :n]),
        SemiPattern(meta=meta_t[..., :k], pad=-n % word).holding(values_t[..., :k]),
    )


def _with_short_groups(x: jax.Array, kept: jax.Array) -> tuple[SemiSparse, SemiSparse]:
    """A group stores real entries before padding, so one that is short may have to store some pruned ones, as zeros.

    The second packing takes other ones than the first where it can, and the matrix keeps what both store.
    """
    first = SemiPattern.from_scores(kept)
    stored = first.ones().to_dense()
    second = SemiPattern.from_scores(jnp.where(kept, 2, jnp.where(stored, 0, 1)).astype(jnp.uint8).mT)
    x = jnp.where(stored & second.ones().to_dense().mT, x, jnp.zeros((), x.dtype))
    return first.holding(first.gather(x)), second.holding(second.gather(x.mT))
