"""The 2:4 matrix."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.core.arguments import as_mask, is_transposed
from jaxsparse._src.core.constructors import as_matrices, constructed
from jaxsparse._src.core.diagnostics import describe, first_true, is_traced, poison
from jaxsparse._src.core.dtypes import magnitudes
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.formats.semi import layout, primitives
from jaxsparse._src.formats.semi.pattern import SemiPattern, name_group


class SemiSparse(SparseMatrix):
    """A matrix `[..., k, n]` that stores 2 of every 4 consecutive rows in each column.

    It is oriented like a Flax kernel, `[in, out]`, and `x @ w` is its fast side. Its leaves are
    `values[..., k / 2, n]` and uint16 `meta[..., k / 16, n]`, with `k` padded to a multiple of 16.
    """

    pattern: SemiPattern

    @property
    def meta(self) -> jax.Array:
        return self.pattern.meta

    @classmethod
    def from_dense(cls, w: ArrayLike, axis: int = -2, *, mask: ArrayLike | None = None) -> "SemiSparse":
        """Compresses a matrix that is already 2:4. To make one so, use `jaxsparse.prune`.

        A group with fewer than two nonzeros also stores its first zeros. Works under `jit`, `vmap` and `grad`.

        Args:
            w: Array of shape `[..., rows, columns]`.
            axis: The axis that is divided into groups of 4: -2 for Flax's `[in, out]`, -1 for torch's `[out, in]`.
            mask: The positions to store, in place of the nonzero ones. Entries outside it are dropped.

        Raises:
            ValueError: A group holds more than two. If `w` is traced, that group's column becomes NaN instead.

        Examples:
            >>> import jax.numpy as jnp, jaxsparse
            >>> w = jaxsparse.SemiSparse.from_dense(jnp.array([[0.0, 2, 0, 3]]), axis=-1)
            >>> w @ jnp.arange(4.0)
            Array([11.], dtype=float32)
        """
        caller = "SemiSparse.from_dense"
        with jax.ensure_compile_time_eval():  # so that constants are checked even inside jit
            w = as_matrices(w, caller)
            transposed = is_transposed(axis, w, caller)
            keep = None if mask is None else as_mask(mask, w, caller)
            if transposed:
                w, keep = w.mT, None if keep is None else keep.mT
            stored = jax.lax.stop_gradient(w) if keep is None else keep
            overfull = checked_groups(stored, transposed, keep is not None, caller)
        if keep is None:
            matrix = keep_largest(w)
        else:
            pattern = SemiPattern.from_scores(keep)
            matrix = cls(pattern.gather(jnp.where(keep, w, jnp.zeros((), w.dtype))), pattern)
        matrix = constructed(poison_groups(matrix, overfull), fixed_capacity=True)
        return matrix.mT if transposed else matrix


def keep_largest(w: jax.Array) -> SemiSparse:
    """Keeps the two largest magnitudes of each group of `w[..., k, n]`."""
    values, meta = primitives.pack(w)
    pattern = SemiPattern(meta=meta, pad=-w.shape[-2] % layout.WORD)
    return constructed(SemiSparse(values, pattern), fixed_capacity=True)


def _nonzeros(w: jax.Array) -> jax.Array:
    return sum(jnp.unstack((layout.in_groups(magnitudes(w)) != 0).astype(jnp.uint8), axis=-2), jnp.uint8(0))


@jax.jit
def overfull_groups(w: jax.Array) -> jax.Array:
    """Returns `[..., groups, n]`: whether each group of `w[..., k, n]` holds more than two nonzeros."""
    return _nonzeros(w) > 2


def checked_groups(stored: jax.Array, transposed: bool, masked: bool, caller: str) -> jax.Array:
    """Returns `overfull_groups`, and raises if they are concrete and any is true."""
    overfull = overfull_groups(stored)
    if not is_traced(overfull) and overfull.any():
        raise ValueError(f"{caller}: {_explain(stored, first_true(overfull), transposed, masked)}")
    return overfull


def poison_groups(matrix: SemiSparse, overfull: jax.Array) -> SemiSparse:
    if not is_traced(overfull):
        return matrix
    bad = jnp.repeat(overfull, 2, axis=-2)
    values = poison(matrix.values, bad, f"{describe(matrix)} cannot be checked to be 2:4")
    return SemiSparse(values, matrix.pattern.with_marked_columns(overfull.any(-2, keepdims=True)))


def _explain(stored: jax.Array, index: tuple[int, ...], transposed: bool, masked: bool) -> str:
    axis, other = (-1, -2) if transposed else (-2, -1)
    call = "jaxsparse.prune(w.mT).mT" if transposed else "jaxsparse.prune(w)"
    advice = f"To keep the 2 largest of each group, use {call}."
    if not overfull_groups(stored.mT).any():
        advice = f"It is 2:4 along the other axis: pass axis={other}."
    return (
        f"each group of 4 along axis {axis} may hold at most 2 "
        f"{'positions of the mask' if masked else 'nonzeros'}, but {name_group(index, stored.shape[-2], transposed)} "
        f"hold {int(_nonzeros(stored)[index])}. {advice}"
    )
