"""The entries of one matrix at the pattern of another."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse._src.core.arguments import as_values
from jaxsparse._src.core.compressed import find
from jaxsparse._src.core.diagnostics import describe, spoil
from jaxsparse._src.core.format import format_of, wrap
from jaxsparse._src.core.matrix import DENSE, SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.validity import ensure_valid
from jaxsparse._src.formats.csr.assemble import arrange


def sparsify_like(x: SparseMatrix | ArrayLike, pattern: SparseMatrix | Pattern) -> Any:
    """Returns the entries of `x` at a pattern, as a matrix of that format. Works under `jit`, `vmap` and `grad`.

    The other entries of `x` are dropped, and those that it does not store are zeros. A sparse `x` is expanded only
    if it or the pattern is 2:4 or a `Bitmap`. At a matrix that has both packings, so has the result.

    Args:
        x: A dense array or a matrix of any format, `[..., rows, columns]`.
        pattern: A matrix, whose values are ignored and whose batch dimensions broadcast as in `jnp.matmul`;
            or a `matrix.pattern`, whose batch dimensions start those of the result.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> diagonal = jaxsparse.CSR.from_dense(jnp.eye(2))
        >>> jaxsparse.sparsify_like(jnp.array([[1.0, 2.0], [3.0, 4.0]]), diagonal).values.tolist()
        [1.0, 4.0]
    """
    if not isinstance(pattern, SparseMatrix | Pattern):
        raise TypeError(f"sparsify_like needs a sparse matrix or its pattern, not {describe(pattern)}")
    if not isinstance(x, (SparseMatrix, *DENSE)):
        raise TypeError(
            f"sparsify_like takes the entries of an array or a matrix, not of a {type(x).__name__}"
        )
    source: Any = x._plain() if isinstance(x, SparseMatrix) else as_values(x, "sparsify_like")
    if isinstance(pattern, SparseMatrix):
        least, at = pattern.shape[:-2], pattern.pattern
    else:
        least, at = (*pattern.batch_shape, *[1] * (source.ndim - 2 - len(pattern.batch_shape))), pattern
    if problem := at.problem():
        raise TypeError(f"sparsify_like: {problem}")
    try:
        batch = jnp.broadcast_shapes(source.shape[:-2], least)
    except (TypeError, ValueError):
        batch = None
    if batch is None or source.shape[-2:] != at.shape:
        raise ValueError(
            f"sparsify_like: x is {describe(source)}, but the pattern is for shape {(*least, *at.shape)}"
        )
    ensure_valid(at, source.dtype)
    if isinstance(source, SparseMatrix):
        source._check()
    if at.batch_shape and len(batch) > len(least):
        with jax.ensure_compile_time_eval():  # so that a constant pattern stays one
            at = at.map_index(lambda leaf: jnp.expand_dims(leaf, range(len(batch) - len(least))))
    matrix = wrap(_values(source, at, batch), at)
    return pattern._in_step(matrix) if isinstance(pattern, SparseMatrix) else matrix


@jax.jit(static_argnums=2)
def _values(x: Any, at: Any, batch: tuple[int, ...]) -> jax.Array:
    if isinstance(x, SparseMatrix) and 0 in (x.nse, at.nse, *x.shape):
        return jnp.zeros((*batch, *at.values_shape), x.dtype)
    if isinstance(x, SparseMatrix) and not any(format_of(each).expands_cheaply for each in (x.pattern, at)):
        x = x._broadcast(batch)
        values = at.over_batch(_look_up, len(batch), wrap(x.values, x.pattern.broadcast_to(batch)))
        values = spoil(spoil(values, x.pattern.broken()), at.broken())
    else:
        dense = jnp.broadcast_to(x.to_dense() if isinstance(x, SparseMatrix) else x, (*batch, *at.shape))
        values = at.gather(dense.mT if at.transposed else dense)
    return at.without_repeats(values)


def _look_up(at: Any, x: Any) -> jax.Array:
    """Returns the values of a single matrix at a single pattern."""
    x = x.mT if at.transposed else x
    if (values := format_of(at).look_up(x, at)) is not None:
        return values
    rows, columns, values = x.to_coo()
    entries = arrange(rows, columns, x._ones().to_coo()[2], x.shape, True)
    rows, columns, _ = at.entries(jnp.zeros(at.values_shape, bool))
    return at.cleared(find(entries.store(values), entries.pattern, rows, columns).reshape(at.values_shape))
