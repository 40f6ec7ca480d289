"""A picture of a pattern."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.attention.mask import AttentionMask
from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.core.format import format_name, wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.ops.panels import as_matrix
from jaxsparse._src.ops.trees import one_matrix
from jaxsparse._src.pruning.picture import occupancy

_FAINTEST = 0.2  # the shade of a cell that holds anything


def spy(w: Any, *, index: int | tuple[int, ...] | None = None, cells: int = 256, ax: Any = None) -> Any:
    """Draws where a matrix stores entries, or where a dense array has nonzeros. Needs the `[plot]` extra.

    A sparse matrix is never expanded. Where one cell stands for many entries, it is darker the more of them are
    stored, and white only if none is.

    Args:
        w: A sparse matrix, its pattern, an `AttentionMask`, or an array.
        index: Which matrix of a batch. By default the first.
        cells: The most on each side of the picture.
        ax: Matplotlib axes to draw on, in place of a new figure.

    Returns:
        The axes. `spy(w).figure.savefig("w.png")` writes the picture.
    """
    try:
        from matplotlib import pyplot, ticker
    except ImportError:
        raise ImportError("spy needs matplotlib: install jaxsparse's [plot] extra") from None
    w = as_matrix(w)
    if len(getattr(w, "shape", ())) < 2 or not isinstance(
        w, SparseMatrix | Pattern | AttentionMask | jax.Array | np.ndarray
    ):
        raise TypeError(
            f"spy draws a sparse matrix, its pattern, a mask or a dense matrix, not {describe(w)}"
            + f" in a {type(w).__name__}. Use jaxsparse.asarray." * hasattr(w, "todense")
        )
    if is_traced(*jax.tree.leaves(w)):
        raise TypeError("spy reads the pattern, so call it outside jit and vmap")
    if not isinstance(cells, int) or not 1 <= cells <= 8192:
        raise ValueError(f"spy: cells must be from 1 to 8192, not {cells!r}")
    batch, (m, k) = w.batch_shape if isinstance(w, Pattern) else w.shape[:-2], w.shape[-2:]
    at = (0,) * len(batch) if index is None else tuple(np.atleast_1d(index).tolist())
    if len(at) != len(batch) or not all(-size <= i < size for i, size in zip(at, batch, strict=True)):
        raise ValueError(f"spy: there is no matrix {list(at)} in a batch of shape {batch}")

    pattern = w if isinstance(w, Pattern) else getattr(w, "pattern", None)
    kind = "dense" if pattern is None else format_name(pattern)
    if isinstance(w, AttentionMask):
        one: Any = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, batch + leaf.shape[len(batch) :])[at], w)
        kind = "attention mask"
        one.validate()
    elif pattern is None:
        one = np.asarray(cast(Any, w)[at])
    else:
        ones = np.broadcast_to(True, (*batch, *pattern.values_shape))
        (one := one_matrix(wrap(ones, jax.tree.map(np.asarray, pattern)), at)).validate()
    shares = occupancy(one, cells) if m and k else np.zeros((1, 1))
    shades = np.where(shares > 0, _FAINTEST + (1 - _FAINTEST) * shares / (shares.max() or 1), 0)

    ax = pyplot.subplots()[1] if ax is None else ax
    bottom, right = (
        count * -(-max(1, size) // cells) - 0.5 for count, size in zip(shares.shape, (m, k), strict=True)
    )
    aspect = "equal" if max(m, k) <= 8 * min(m, k) else "auto"
    ax.imshow(
        shades,
        cmap="Greys",
        vmin=0,
        vmax=1,
        extent=(-0.5, right, bottom, -0.5),
        aspect=aspect,
        interpolation="none",
    )
    title = f"{m} x {k}, {kind}" + f", matrix {list(at)}" * bool(at)
    ax.set(xlim=(-0.5, max(1, k) - 0.5), ylim=(max(1, m) - 0.5, -0.5), title=title)
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
    return ax
