"""The public constructors of banded matrices."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxsparse._src.core.arguments import as_count, as_host_values, as_integer, as_sizes
from jaxsparse._src.core.compressed import check_count
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.residence import namespace
from jaxsparse._src.formats.csr.matrix import CSC, CSR


def eye(n: int, m: int | None = None, k: int = 0, dtype: DTypeLike | None = None, format: str = "csr") -> Any:
    """Returns `n` rows and `m` columns, by default `n`, with ones on diagonal `k`.

    Examples:
        >>> import jaxsparse
        >>> jaxsparse.eye(3)
        CSR(float32[3,3], nse=3)
    """
    shape = as_count(n, "n", "eye"), as_count(n if m is None else m, "m", "eye")
    return diags(
        np.ones((), dtype), min(max(as_integer(k, "k", "eye"), -shape[0]), shape[1]), shape, format=format
    )


def diags(
    diagonals: ArrayLike | Sequence[ArrayLike],
    offsets: int | Sequence[int] = 0,
    shape: tuple[int, int] | None = None,
    *,
    dtype: DTypeLike | None = None,
    format: str = "csr",
) -> Any:
    """Builds a matrix from its diagonals, as SciPy does. Their values may be traced, and the pattern stays concrete.

    Args:
        diagonals: One for each offset, or just one if `offsets` is an integer. Each is a vector, of which the start
            is used if it is too long, or a scalar that fills its diagonal.
        offsets: Where each lies: 0 is the main diagonal, and positive ones are above it.
        shape: By default, the square that the first diagonal fits.
        dtype: By default, that of the diagonals.
        format: `"csr"` or `"csc"`.

    Examples:
        >>> import jaxsparse
        >>> jaxsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (3, 3)).to_dense().tolist()
        [[2.0, -1.0, 0.0], [-1.0, 2.0, -1.0], [0.0, -1.0, 2.0]]
    """
    if format not in ("csr", "csc"):
        raise ValueError(f"format must be 'csr' or 'csc', not {format!r}. Convert with jaxsparse.asarray.")
    given: Any = diagonals
    several = isinstance(offsets, Sequence) or np.ndim(offsets) > 0
    places = [as_integer(k, "an offset", "diags") for k in (offsets if several else [offsets])]  # type: ignore[union-attr]
    if not several and not (isinstance(given, list | tuple) and len(given) == 1 and np.ndim(given[0])):
        given = [given]
    if (
        not hasattr(given, "__len__")
        or len(given) != len(places)
        or not places
        or len(set(places)) < len(places)
    ):
        raise ValueError(
            f"diags needs one diagonal for each offset, and no offset twice, but the offsets are {places}"
        )
    lines = [as_host_values(line, "diags") for line in given]
    if any(line.ndim > 1 for line in lines):
        raise ValueError(
            f"diags needs vectors or scalars, not {', '.join(map(describe, lines))}. Use vmap for a batch."
        )
    if shape is None and not lines[0].ndim:
        raise ValueError("diags needs a shape if its first diagonal is a scalar")
    height, width = as_sizes(
        (len(lines[0]) + abs(places[0]),) * 2 if shape is None else shape, "shape", "diags", 0
    )
    lengths = [min(height + min(k, 0), width - max(k, 0)) for k in places]
    check_count(sum(lengths))
    for k, line, length in zip(places, lines, lengths, strict=True):
        if length < 0 or line.size < length * (line.size != 1):
            problem = "lies outside it" if length < 0 else f"needs {length} values, not {line.size}"
            raise ValueError(f"diags: the shape is {(height, width)}, so diagonal {k} {problem}")
    if dtype is None:
        dtype = jnp.result_type(
            *(one if isinstance(one, int | float) else line for one, line in zip(given, lines, strict=True))
        )
    xp, dtype = namespace(lines), jax.dtypes.canonicalize_dtype(dtype)
    values = [
        xp.broadcast_to(line.reshape(-1)[:n], (n,)).astype(dtype)
        for line, n in zip(lines, lengths, strict=True)
    ]
    rows = np.concatenate([np.arange(n) - min(k, 0) for k, n in zip(places, lengths, strict=True)])
    cls = CSR if format == "csr" else CSC
    return cls.from_coo(rows, rows + np.repeat(places, lengths), xp.concatenate(values), (height, width))
