"""The bitmap matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsparse._src.core.arguments import as_count, as_mask, is_transposed
from jaxsparse._src.core.constructors import as_matrices, constructed, pattern_leaf
from jaxsparse._src.core.diagnostics import describe, eagerly, first_true, in_matrix, is_traced
from jaxsparse._src.core.dtypes import nonzeros
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.formats.bitmap import layout
from jaxsparse._src.formats.bitmap.pattern import BitmapPattern


class Bitmap(SparseMatrix):
    """A matrix `[..., k, n]` that stores any entries, with a bit for each that says whether it is stored.

    It suits weights with 30 to 95% zeros. It is oriented like a Flax kernel, `[in, out]`, and `x @ w` is its fast
    side. Its leaves are `values[..., nse]`, uint16 `bits[..., k / 16, n]` and int32 `offsets[..., tiles + 1]`.
    """

    pattern: BitmapPattern

    bits, offsets = map(pattern_leaf, BitmapPattern.index_names)

    @classmethod
    def from_dense(
        cls, w: ArrayLike, nse: int | None = None, axis: int = -2, *, mask: ArrayLike | None = None
    ) -> "Bitmap":
        """Stores each nonzero. To drop entries, use `jaxsparse.prune`.

        Works under `jit`, `vmap` and `grad`, given `nse` or a concrete `mask`.

        Args:
            w: Array of shape `[..., rows, columns]`.
            nse: The capacity in entries, below 2^31. The default is what the fullest matrix of the batch needs.
            axis: The axis that products sum over: -2 for Flax's `[in, out]`, -1 for torch's `[out, in]`.
            mask: The positions to store, in place of the nonzero ones. Entries outside it are dropped.

        Raises:
            ValueError: `nse` is too small. If `w` is traced, that matrix's values become NaN instead.

        Examples:
            >>> import jax.numpy as jnp, jaxsparse
            >>> jaxsparse.Bitmap.from_dense(jnp.tri(4))
            Bitmap(float32[4,4], nse=10)
        """
        caller = "Bitmap.from_dense"
        with eagerly(w):
            w = replicate(as_matrices(w, caller), -2, -1)
        transposed = is_transposed(axis, w, caller)
        with eagerly(w if mask is None else mask):
            stored = nonzeros(w) if mask is None else replicate(as_mask(mask, w, caller), -2, -1)
            if is_traced(stored) and nse is None:
                raise TypeError(
                    f"{caller} cannot count the nonzeros of {describe(w)} while tracing. Pass nse."
                )
            stored = stored.mT if transposed else stored
            pattern = fitted(layout.bits_of(stored), stored.shape[-2], nse, caller)
        matrix = cls(pattern.gather(w.mT if transposed else w), pattern)
        matrix = checked(matrix, w.shape[-2] * w.shape[-1], fixed_capacity=nse is not None)
        return matrix.mT if transposed else matrix


def fitted(bits: jax.Array, k: int, nse: Any, caller: str) -> BitmapPattern:
    """Returns the pattern of these bits, by default with the capacity that it needs. Raises if they do not fit."""
    nse = None if nse is None else as_count(nse, "nse", caller)
    if is_traced(bits):
        if nse == 0 and bits.size:
            raise ValueError(f"{caller}: with nse=0, nothing could show that a traced matrix did not fit")
        return BitmapPattern.from_bits(bits, k, nse)
    needed = np.bitwise_count(np.asarray(bits)).sum((-2, -1), dtype=np.int64)
    if nse is not None and (needed > nse).any():
        batch = first_true(needed > nse)
        raise ValueError(
            f"{caller}: nse is {nse}, but there are {needed[batch]} entries{in_matrix(batch)} to store. "
            "To drop entries, use jaxsparse.prune."
        )
    return BitmapPattern.from_bits(bits, k, int(needed.max(initial=0)) if nse is None else nse)


def checked(matrix: Bitmap, most: int, fixed_capacity: bool) -> Bitmap:
    """Finishes a matrix of at most so many entries. If its pattern is traced, it becomes NaN where they do not fit."""
    offsets = matrix.pattern.offsets
    if not is_traced(offsets) or matrix.nse >= most:
        return constructed(matrix, fixed_capacity)
    overfull = jnp.any((offsets > matrix.nse) | (offsets < 0), -1)
    return matrix._failed(overfull, f"{describe(matrix)} cannot be checked to fit {matrix.nse} entries")
