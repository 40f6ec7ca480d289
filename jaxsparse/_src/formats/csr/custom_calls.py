"""The custom calls that ffi/csr/handlers.h lists. Operands have one float dtype, and none is empty."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import dtypes, native
from jaxsparse._src.core.custom_calls import broadcast_for_handlers, call
from jaxsparse._src.formats.csr.plan import Plan, Work

_NO_PLAN = Plan(0, 0)  # for a CPU


class Target(NamedTuple):
    platform: str
    portable: bool

    def attribute(self, plan: Plan) -> dict[str, Any]:
        return {name: np.int32(size) for name, size in plan._asdict().items()} | {"portable": self.portable}


def _flat(batch: tuple[int, ...], *leaves: jax.Array) -> list[jax.Array]:
    """Reshapes a pattern's leaves to `[patterns, size]`, for matrices with these batch dimensions."""
    return [broadcast_for_handlers(leaf, 1, batch).reshape(-1, leaf.shape[-1]) for leaf in leaves]


def spmm(
    target: Target,
    x: jax.Array,
    values: jax.Array,
    indptr: jax.Array,
    indices: jax.Array,
    dtype: Any,
    relu: bool,
) -> jax.Array:
    """Multiplies by x (SpMM, or SpMV for one token). x and the result are `[matrices, features, tokens]`."""
    (matrices, columns, tokens), (*batch, nse) = x.shape, values.shape
    work = Work(matrices, indptr.shape[-1] - 1, columns, nse, tokens, x.dtype.itemsize)
    if target.platform == "cpu":
        plan, scratch = _NO_PLAN, _cpu_scratch(work, sampled=False)
    else:
        plan = work.spmm()
        each = 2 * tokens * dtypes.acc_dtype(x.dtype).itemsize + 8
        scratch = 1 if plan.subwarp else _path_tiles(work, plan.path_tile) * each
    results = [((matrices, work.rows, tokens), dtype), ((scratch,), jnp.uint8)]
    operands = x, values.reshape(-1, nse), *_flat(tuple(batch), indptr, indices)
    return call("csr_spmm", results, *operands, plan=target.attribute(plan), relu=relu)[0]


def sddmm(
    target: Target,
    a: jax.Array,
    b: jax.Array,
    indptr: jax.Array,
    indices: jax.Array,
    dtype: Any,
    *winners: jax.Array,
) -> jax.Array:
    """Samples `a @ b.T` at the pattern (SDDMM). `a`, `b` and any `winners` are `[..., features, tokens]`."""
    batch, (columns, tokens) = b.shape[:-2], b.shape[-2:]
    work = Work(math.prod(batch), a.shape[-2], columns, indices.shape[-1], tokens, a.dtype.itemsize)
    plan, planes = (_NO_PLAN, 1) if target.platform == "cpu" else work.sddmm()
    scratch = _cpu_scratch(work, sampled=True) if target.platform == "cpu" and not winners else 1
    written = dtype if planes == 1 else dtypes.acc_dtype(a.dtype)
    results = [((work.matrices, planes, work.nse), written), ((scratch,), jnp.uint8)]
    operands = (
        a.reshape(-1, work.rows, tokens),
        b.reshape(-1, columns, tokens),
        *_flat(batch, indptr, indices),
        *(array.reshape(-1, work.rows, tokens) for array in winners),
    )
    parts = call(
        "csr_winners_sddmm" if winners else "csr_sddmm", results, *operands, plan=target.attribute(plan)
    )[0]
    return (parts[:, 0] if planes == 1 else parts.sum(1)).astype(dtype).reshape(*batch, work.nse)


def extremes(
    target: Target, x: jax.Array, values: jax.Array, indptr: jax.Array, indices: jax.Array, smallest: bool
) -> list[jax.Array]:
    """Returns the results and their winners. x is `[..., columns, tokens]`, with the batch dimensions of the values."""
    return _reduce("csr_extremes", target, x, values, [indptr, indices], None, smallest=smallest)


def winners_spmm(
    target: Target,
    x: jax.Array,
    values: jax.Array,
    indptr: jax.Array,
    indices: jax.Array,
    order: jax.Array,
    winners: jax.Array,
) -> jax.Array:
    """Multiplies by a cotangent x. The pattern is that of the transpose, with the `order` of its values."""
    return _reduce("csr_winners_spmm", target, x, values, [indptr, indices, order], winners)[0]


def _reduce(
    name: str,
    target: Target,
    x: jax.Array,
    values: jax.Array,
    lists: list[jax.Array],
    winners: Any,
    **attributes: Any,
) -> list[jax.Array]:
    (*batch, columns, tokens), rows = x.shape, lists[0].shape[-1] - 1
    work = Work(math.prod(batch), rows, columns, values.shape[-1], tokens, x.dtype.itemsize)
    plan, scratch = _NO_PLAN, 1
    if target.platform != "cpu":
        plan = work.merge_path(gathered=1 if winners is None else 2)
        scratch = _path_tiles(work, plan.path_tile) * (4 * tokens * x.dtype.itemsize + 8)
    shape = work.matrices, rows, tokens
    results = [(shape, x.dtype), ((scratch,), jnp.uint8), *[(shape, jnp.int32)] * (winners is None)]
    x, *given = (array.reshape(-1, columns, tokens) for array in (x, winners) if array is not None)
    operands = x, values.reshape(-1, work.nse), *_flat(tuple(batch), *lists), *given
    arrays = call(name, results, *operands, plan=target.attribute(plan), **attributes)
    return [array.reshape(*batch, rows, tokens) for array in arrays[::2]]


def softmax(target: Target, values: jax.Array, indptr: jax.Array, totals: bool) -> jax.Array:
    *batch, nse = values.shape
    work = Work(math.prod(batch), indptr.shape[-1] - 1, 1, nse, 1, values.dtype.itemsize)
    plan = _NO_PLAN if target.platform == "cpu" else work.rowwise()
    path_tiles = _path_tiles(work, native.cpu.csr_path_tile if target.platform == "cpu" else plan.path_tile)
    scratch = path_tiles * 6 * dtypes.acc_dtype(values.dtype).itemsize
    results = [((work.matrices, nse), values.dtype), ((scratch,), jnp.uint8)]
    operands = values.reshape(-1, nse), *_flat(tuple(batch), indptr)
    result = call("csr_softmax", results, *operands, plan=target.attribute(plan), totals=totals)[0]
    return result.reshape(values.shape)


def expand(values: jax.Array, indptr: jax.Array, indices: jax.Array, columns: int) -> jax.Array:
    *batch, nse = values.shape
    shape = (indptr.shape[-1] - 1, columns)
    operands = values.reshape(-1, nse), *_flat(tuple(batch), indptr, indices)
    return call("csr_expand", [((math.prod(batch), *shape), values.dtype)], *operands)[0].reshape(
        *batch, *shape
    )


def pick(dense: jax.Array, indptr: jax.Array, indices: jax.Array) -> jax.Array:
    batch, nse = dense.shape[:-2], indices.shape[-1]
    operands = dense.reshape(-1, *dense.shape[-2:]), *_flat(batch, indptr, indices)
    return call("csr_pick", [((math.prod(batch), nse), dense.dtype)], *operands)[0].reshape(*batch, nse)


def sort(rows: jax.Array, columns: jax.Array, height: int) -> list[jax.Array]:
    *batch, nse = rows.shape
    results = [((math.prod(batch), size), jnp.int32) for size in (nse, height + 1)]
    arrays = call("csr_sort", results, rows.reshape(-1, nse), columns.reshape(-1, nse))
    return [array.reshape(*batch, -1) for array in arrays]


def _path_tiles(work: Work, path_tile: int) -> int:
    return work.matrices * -(-(work.rows + work.nse) // path_tile)


def _cpu_scratch(work: Work, sampled: bool) -> int:
    sizes = work.matrices, work.rows, work.columns, work.nse, work.tokens, work.itemsize
    return native.cpu.csr_scratch_bytes(*sizes, sampled)
