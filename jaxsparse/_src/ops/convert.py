"""Conversion between formats, by way of lists of entries."""

from typing import Any, cast

import jax.numpy as jnp

from jaxsparse._src.core.constructors import constructed
from jaxsparse._src.core.diagnostics import (
    eagerly,
)
from jaxsparse._src.core.format import FORMATS, Format, format_of, wrap
from jaxsparse._src.core.matrix import DENSE, SparseMatrix
from jaxsparse._src.core.validity import ensure_valid
from jaxsparse._src.ops.foreign import from_foreign
from jaxsparse._src.ops.panels import as_matrix
from jaxsparse._src.quant.scheme import scheme_of


def convertible() -> dict[str, Format]:
    """Returns the formats that a matrix can be converted to, by the names that users pass."""
    return {
        name: each for each in FORMATS.values() for name, variant in each.variants.items() if variant.convert
    }


def asarray(obj: Any, format: str | None = None, **options: Any) -> Any:
    """Converts a dense array, a matrix of SciPy's or `jax.experimental.sparse`, or one of ours, to one of our formats.

    It drops no value, and expands no sparse matrix. Stored zeros stay stored, as far as 2:4 can hold them. A
    `Quantized` stays quantised. Under `jit`, pass the size that the format's `from_dense` would need.

    Args:
        obj: A matrix, or a batch of them.
        format: `"2:4"`, `"block"`, `"bitmap"`, `"csr"` or `"csc"`. By default ours keep theirs, SciPy's CSC and BSR
            become `CSC` and `BlockSparse`, and the rest `CSR`.
        **options: Those of the format's `from_dense`: `axis`; `block_shape` and `nblocks`; `nse` and `axis`; or `nse`.
            A dense array also takes `mask`.

    Raises:
        ValueError: The matrix does not fit. If it is traced, its values become NaN instead.

    Examples:
        >>> import scipy.sparse, jaxsparse
        >>> jaxsparse.asarray(scipy.sparse.eye_array(4, dtype="float32"), "block", block_shape=(2, 2))
        BlockSparse(float32[4,4], 2 blocks of 2x2)
    """
    formats = convertible()
    if format not in (None, *formats):
        raise ValueError(f"asarray: format must be one of {', '.join(map(repr, formats))}, not {format!r}")
    obj = as_matrix(obj) if format else obj
    if scheme_of(obj):
        return obj._map_storage(lambda codes: asarray(codes, format, **options))
    if isinstance(obj, SparseMatrix) and format is None and not options:
        obj.__post_init__()
        return obj
    with eagerly(obj):
        matrix = obj if isinstance(obj, SparseMatrix) else from_foreign(obj)
    if matrix is None and not isinstance(obj, (*DENSE, list, tuple)):
        raise TypeError(
            f"asarray takes an array, or a sparse matrix of SciPy's, JAX's or ours, not a {type(obj).__name__}"
        )
    format = format or ("csr" if matrix is None else format_of(matrix.pattern).variant_of(matrix.pattern))
    if format not in formats:
        raise TypeError(f"asarray: to convert {obj}, name a format")
    target = formats[format]
    cls, convert = cast(Any, target.variants[format])
    if unknown := options.keys() - {*target.options, *["mask"] * (matrix is None)}:
        raise TypeError(f"asarray: {format!r} takes {' and '.join(target.options)} here, not {min(unknown)}")
    if (missing := set(target.required_options) - options.keys()) and not isinstance(matrix, cls):
        raise TypeError(f"asarray: {format!r} needs {min(missing)}=")
    if matrix is None:
        return cls.from_dense(obj, **options)
    matrix.__post_init__()
    if isinstance(matrix, cls) and not options:
        return matrix
    valid, result = ensure_valid(matrix.pattern, matrix.dtype), convert(matrix, **options)
    if valid:
        return constructed(result, fixed_capacity=options.get(target.capacity_option or "") is not None)
    broken = matrix.pattern.broken()
    broken = jnp.expand_dims(broken, range(broken.ndim, len(result.pattern.batch_shape)))
    return wrap(result.values, result.pattern.marked(jnp.broadcast_to(broken, result.pattern.batch_shape)))
