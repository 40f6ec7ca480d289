"""What every operation that makes a new pattern shares: where it runs, its capacity, and how it fails."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.arguments import as_count
from jaxsparse._src.core.compressed import check_count, resized
from jaxsparse._src.core.constructors import constructed
from jaxsparse._src.core.diagnostics import eagerly, first_true, in_matrix
from jaxsparse._src.core.format import Matrix, unchecked, wrap
from jaxsparse._src.core.residence import fetched, is_readable, on_host, returned
from jaxsparse._src.core.sharding import is_sharded, mesh_of, placed, replicate, spec_of
from jaxsparse._src.core.validity import ensure_valid
from jaxsparse._src.formats.csr.assemble import with_room


def computed(fn: Callable[..., Matrix], matrices: Sequence[Matrix], caller: str, nse: Any = None) -> Matrix:
    """Runs `fn` on CSR or CSC matrices, whose leaves it gets as NumPy's arrays wherever they are concrete.

    The operands come with one batch shape, and no cached transposes. A concrete result is cut to what it needs,
    unless `nse` is given. `fn` may cut a traced one itself, and then leaves the true count at the end of its indptr,
    or any larger one.
    """
    nse, matrices = read_capacity(nse, caller), aligned(matrices, caller)
    if any(matrix.ndim > 2 for matrix in matrices) and is_sharded(map(jax.typeof, jax.tree.leaves(matrices))):
        return _gathered(fn, matrices, caller, nse)
    operands, flags = zip(*map(_prepared, matrices), strict=True)
    with np.errstate(all="ignore"):
        result = fn(*operands)
    values, pattern, bad = result.values, result.pattern, [flag for flag in flags if flag is not None]
    needed, capacity = pattern.indptr[..., -1], pattern.nse if nse is None else nse
    if not on_host(needed):
        bad.append(needed > min(capacity, pattern.nse))
    else:
        capacity = fitted_capacity(needed, nse, caller)
    if capacity != pattern.nse or not on_host(needed):
        result = wrap(resized(values, capacity), with_room(pattern, capacity))
    sources = [matrix.values for matrix in matrices]
    return finished(result, functools.reduce(operator.or_, bad) if bad else None, nse is not None, *sources)


def finished(matrix: Matrix, bad: Any, fixed_capacity: bool, *sources: Any) -> Matrix:
    """Puts a new matrix on the device of its sources, and marks those of the batch that are `bad`."""
    matrix = returned(matrix, *sources)
    if bad is None:
        return constructed(matrix, fixed_capacity)
    return matrix._failed(bad, f"the indices and capacity of {matrix} cannot be checked")


def read_capacity(capacity: Any, caller: str, name: str = "nse") -> int | None:
    if capacity is not None:
        check_count(capacity := as_count(capacity, name, caller))
    return capacity


def fitted_capacity(
    needed: np.ndarray, capacity: int | None, caller: str, name: str = "nse", things: str = "entries"
) -> int:
    """Returns the capacity if it holds what each matrix needs, and by default the least that does."""
    if capacity is None:
        return int(needed.max(initial=0))
    if (needed > capacity).any():
        at = first_true(needed > capacity)
        raise ValueError(
            f"{caller}: {name} is {capacity}, but there are {needed[at]} {things}{in_matrix(at)} to store"
        )
    return capacity


def aligned(matrices: Sequence[Matrix], caller: str) -> list[Matrix]:
    """Broadcasts the batch dimensions of the values, and gives all patterns the same ones."""
    if all(matrix.ndim == 2 for matrix in matrices):
        return list(matrices)
    try:
        batch = jnp.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
    except (TypeError, ValueError):
        names = " and ".join(map(str, matrices))
        raise ValueError(f"{caller}: the batch dimensions of {names} do not broadcast") from None
    matrices = [matrix._broadcast(batch) for matrix in matrices]
    shapes = itertools.zip_longest(*(matrix.pattern.batch_shape for matrix in matrices), fillvalue=1)
    shared = tuple(1 if set(sizes) == {1} else size for sizes, size in zip(shapes, batch, strict=False))

    def spread(matrix: Matrix) -> Matrix:
        with eagerly(matrix.pattern):
            return wrap(matrix.values, matrix.pattern.broadcast_to(shared))

    return [matrix if matrix.pattern.batch_shape == shared else spread(matrix) for matrix in matrices]


def oriented(matrix: Matrix, by_column: bool) -> Matrix:
    """Returns an operand of `computed` as a CSC or as a CSR."""
    return matrix if matrix.pattern.transposed == by_column else wrap(*matrix.pattern.switched(matrix.values))


def _gathered(fn: Callable[..., Matrix], matrices: Sequence[Matrix], caller: str, nse: int | None) -> Matrix:
    """Gathers stacks that Explicit axes shard, and shards the result's batch as theirs was."""
    mesh = mesh_of(map(jax.typeof, jax.tree.leaves(matrices)))
    result = computed(fn, jax.tree.map(replicate, matrices), caller, nse)
    batch = max((spec_of(matrix.values)[:-1] for matrix in matrices), key=any)
    pattern = result.pattern.map_index(lambda leaf: placed(leaf, spec_of(matrices[0].indptr)[:-1], mesh))
    return wrap(placed(result.values, batch, mesh), pattern)


def _prepared(matrix: Matrix) -> tuple[Matrix, Any]:
    """Returns the operand, and which matrices of its batch are broken, unless none can be."""
    matrix.__post_init__()
    valid, pattern = ensure_valid(matrix.pattern, matrix.dtype), matrix.pattern.bare()
    lists = pattern.indices, pattern.indptr
    indices, indptr = map(np.asarray, lists) if all(map(is_readable, lists)) else map(jnp.asarray, lists)
    pattern = type(pattern)(
        indices=indices, indptr=indptr, columns=pattern.columns, transposed=pattern.transposed
    )
    bad = None if valid else pattern.broken()
    if not on_host(pattern):
        return wrap(matrix.values, pattern), bad
    return unchecked(fetched(matrix.values), pattern if valid else pattern.unmarked()), bad


def standing_for(matrix: Matrix, other: Matrix) -> Matrix:
    """Gives a result the shape of the dense weight that an operand stands for."""
    return unchecked(matrix.values, matrix.pattern.standing_for(other.pattern))
