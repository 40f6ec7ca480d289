"""Computes a contraction with a view of a sparse matrix as one of our products."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.row_groups import in_order_of_groups
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.ops.matmul import matmul
from jaxsparse._src.ops.ragged_dot import ragged_dot
from jaxsparse._src.transform.contractions import Contraction
from jaxsparse._src.transform.layouts import Named, typed_like
from jaxsparse._src.transform.matrix_views import (
    as_experts,
    for_product,
    nan_if_outside,
    restacked,
    stack_factors,
    with_misses,
)
from jaxsparse._src.transform.views import PICKS, View, size_of


def summed_axis(contraction: Contraction) -> int | None:
    """Returns -2 if the contraction sums over the matrix's rows, -1 if over its columns, and else None."""
    view, roles = contraction.weight, [set[tuple[bool, bool]](), set()]
    rows = len(view.sizes) - 2
    if contraction.has_window or (
        contraction.group_sizes is not None and set(view.dims[0]) != set(stack_factors(view))
    ):
        return None
    for dim, name in zip(view.dims, contraction.weight_names, strict=True):
        for factor in dim:
            if factor.axis >= rows:
                roles[factor.axis - rows].add((name in contraction.x_names, name in contraction.result_names))
    for i in 0, 1:
        if roles[i] <= {(True, False)} and roles[1 - i] <= {(False, True)} and view.has_all(rows + i):
            return i - 2
    return None


class SparseProducts:
    """Remembers the products of one trace, so that the parts of a fused weight share one."""

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Any, jax.Array]] = {}

    def compute(
        self, contraction: Contraction, summed: int, operand: jax.Array, precision: Any, aval: Any
    ) -> jax.Array:
        """Returns a result of type `aval`. `operand` is the equation's other input."""
        view = restacked(contraction.weight)
        inputs, outputs = (len(view.sizes) + i for i in (summed, -3 - summed))
        sizes = contraction.group_sizes
        stack = view.shown(range(len(view.sizes) - 2)) if sizes is None else ()
        dims = dict(zip(contraction.weight_names, view.dims, strict=True))
        x = Named(contraction.prepare(operand), tuple(map(str, contraction.x_names)))
        for name in sorted(dims.keys() & set(contraction.x_names)):
            x = x.split(str(name), dims[name])
        # The last axis of tokens follows the stack's axes, and the others broadcast in front of them.
        *leading, last = [str(name) for name in contraction.x_names if name not in dims] or ["none"]
        names = (*leading, *stack, last)
        kept = {factor for name in contraction.result_names for factor in dims.get(name, ())}
        over_stack = [factor for factor in stack if factor not in kept]
        dtype = acc_dtype(aval.dtype) if over_stack else aval.dtype

        original = contraction.weight
        order = (*names, *view.factors(inputs))
        layout = [x.names.index(name) if name in x.names else None for name in order]
        key = (
            *_identity(original),
            summed,
            id(operand),
            id(sizes),
            contraction.prepare,
            *layout,
            precision,
            dtype,
        )
        if key not in self._made:
            rows = x.grouped([*([name] for name in names), view.factors(inputs)])
            self._made[key] = (
                (original, operand, sizes),
                _product(rows, view, sizes, summed, precision, dtype),
            )
        y = Named(self._made[key][1], (*names, outputs)).selected(view, outputs)
        groups = [dims.get(name, [str(name)]) for name in contraction.result_names]
        result = y.grouped([*groups, [*over_stack, "none"]])
        result = result.sum(-1, dtype) if over_stack else jnp.squeeze(result, -1)
        return typed_like(nan_if_outside(view, result).astype(aval.dtype), aval)


def _identity(view: View) -> tuple[Hashable, ...]:
    """Tells which matrices a view shows, whatever their rows and columns."""
    picks = id(view.picks), view.picked, view.factors(PICKS)
    return (
        id(view.source),
        stack_factors(view),
        view.starts[:-2],
        *map(id, view.offsets[:-2]),
        view.casts,
        *picks,
    )


def _product(
    rows: jax.Array, view: View, sizes: Any, summed: int, precision: Any, dtype: jnp.dtype
) -> jax.Array:
    options = {"precision": precision, "preferred_element_type": dtype}

    def oriented(matrix: SparseMatrix) -> SparseMatrix:
        return matrix if summed == -2 else matrix.mT

    if sizes is not None:
        return ragged_dot(rows, oriented(as_experts(view, view.dims[0])), sizes, **options)
    if not view.picks:
        return matmul(rows, oriented(for_product(view)), **options)
    # Rows are sorted by the matrix that they have picked, so that no matrix is copied.
    stack = stack_factors(view)
    experts, count = oriented(as_experts(view, stack)), size_of(stack)
    numbers = Named(jnp.arange(count, dtype=jnp.int32).reshape([factor.size for factor in stack]), stack)
    groups = numbers.picked(view, lambda picked, outside: jnp.where(outside, count, picked)).array[..., None]
    shape = *rows.shape[: -1 - groups.ndim], *groups.shape[:-1], *rows.shape[-2:]
    rows = jnp.broadcast_to(replicate(rows, *range(rows.ndim - 1)), shape)
    y = in_order_of_groups(lambda x, sizes: ragged_dot(x, experts, sizes, **options), rows, groups, count)
    return (
        y
        if view.picks.is_outside is None
        else with_misses(view, y, jnp.broadcast_to(groups == count, shape[:-1])[..., None])
    )
