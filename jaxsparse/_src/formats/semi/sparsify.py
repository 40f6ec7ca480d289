"""Pruning to 2:4 at run time."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.core.arguments import is_transposed
from jaxsparse._src.core.constructors import as_matrices
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.validity import trust
from jaxsparse._src.formats.semi import layout, primitives
from jaxsparse._src.formats.semi.matrix import SemiSparse, keep_largest
from jaxsparse._src.formats.semi.pattern import SemiPattern
from jaxsparse._src.formats.semi.transposable import TransposableSemiSparse


def sparsify(x: ArrayLike, axis: int = -2, transposable: bool | None = None) -> SemiSparse:
    """Prunes `x` to 2:4 by magnitude, fast enough to do at every step. Works under `jit`, `vmap` and `grad`.

    Only the entries that are kept get a gradient. NaN and infinity are kept before any number.

    Args:
        x: Array of shape `[..., rows, columns]`.
        axis: The axis in groups of 4: -2 for a kernel `[in, out]`, -1 for activations `[tokens, features]`.
        transposable: Whether each 4x4 tile keeps the best pattern that has 2 entries in every row and column. The
            matrix then holds a packing for each axis, and products along either are sparse. The default is True for
            axis -2. It is False for axis -1, where a tile would span four tokens and let each depend on the others.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> kept = jaxsparse.sparsify(jnp.arange(32.0).reshape(4, 8)).mask()
        >>> kept.sum(0).tolist(), kept.sum(1).tolist()
        ([2, 2, 2, 2, 2, 2, 2, 2], [4, 4, 4, 4])
    """
    x = as_matrices(x, "sparsify")
    transposed = is_transposed(axis, x, "sparsify")
    if transposable is None:
        transposable = not transposed
    if not transposable:
        return keep_largest(x.mT).mT if transposed else keep_largest(x)
    first, second = _both_packings(x)[:: -1 if transposed else 1]
    matrix = TransposableSemiSparse(
        first.values, first.pattern, second.with_values(jax.lax.stop_gradient(second.values))
    ).as_packed()
    trust(matrix.pattern)
    return matrix.mT if transposed else matrix


@jax.jit(inline=True)
def _both_packings(x: jax.Array) -> tuple[SemiSparse, SemiSparse]:
    """Returns the packings of `x` and of its transpose. Tiles at the edges are filled with zeros."""
    (k, n), word = x.shape[-2:], layout.WORD
    padded = layout.pad_columns(layout.pad_rows(x, word * layout.words(k)), word)
    values, meta, values_t, meta_t = primitives.sparsify(padded)
    if k % 4 or n % 4:
        return _with_short_groups(x, _mask(SemiPattern(meta=meta, pad=0))[..., :k, :n])
    return (
        wrap(values[..., :n], SemiPattern(meta=meta[..., :n], pad=-k % word)),
        wrap(values_t[..., :k], SemiPattern(meta=meta_t[..., :k], pad=-n % word)),
    )


def _mask(pattern: SemiPattern) -> jax.Array:
    return pattern.expand(pattern.ones())


def _with_short_groups(x: jax.Array, kept: jax.Array) -> tuple[SemiSparse, SemiSparse]:
    """Packs both ways where a last group is short, and so may have to store some pruned entries as zeros.

    The second packing takes other ones than the first where it can, and the matrix keeps what both store.
    """
    first = SemiPattern.from_scores(kept)
    stored = _mask(first)
    second = SemiPattern.from_scores(jnp.where(kept, 2, jnp.where(stored, 0, 1)).astype(jnp.uint8).mT)
    x = jnp.where(stored & _mask(second).mT, x, jnp.zeros((), x.dtype))
    return wrap(first.gather(x), first), wrap(second.gather(x.mT), second)
