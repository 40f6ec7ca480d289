"""Computes a contraction with a view of a sparse matrix as one of our products."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.ops.matmul import matmul
from jaxsparse._src.transform.contractions import Contraction
from jaxsparse._src.transform.layouts import Named, typed_like
from jaxsparse._src.transform.matrix_views import for_product, nan_if_outside, restacked, stack_factors
from jaxsparse._src.transform.views import View


def summed_axis(contraction: Contraction) -> int | None:
    """Returns -2 if the contraction sums over the matrix's rows, -1 if over its columns, and else None."""
    view, roles = contraction.weight, [set[tuple[bool, bool]](), set()]
    rows = len(view.sizes) - 2
    if contraction.has_window:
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
        stack, inputs, outputs = stack_factors(view), *(len(view.sizes) + i for i in (summed, -3 - summed))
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
        key = (*_identity(original), summed, id(operand), contraction.prepare, *layout, precision, dtype)
        if key not in self._made:
            rows = x.grouped([*([name] for name in names), view.factors(inputs)])
            self._made[key] = (original, operand), _product(rows, view, summed, precision, dtype)
        y = Named(self._made[key][1], (*names, outputs)).selected(view, outputs)
        groups = [dims.get(name, [str(name)]) for name in contraction.result_names]
        result = y.grouped([*groups, [*over_stack, "none"]])
        result = result.sum(-1, dtype) if over_stack else jnp.squeeze(result, -1)
        return typed_like(nan_if_outside(view, result).astype(aval.dtype), aval)


def _identity(view: View) -> tuple[Hashable, ...]:
    """Tells which matrices a view shows, whatever their rows and columns."""
    return id(view.source), stack_factors(view), view.starts[:-2], *map(id, view.offsets[:-2]), view.casts


def _product(rows: jax.Array, view: View, summed: int, precision: Any, dtype: jnp.dtype) -> jax.Array:
    matrix = for_product(view)
    return matmul(
        rows, matrix if summed == -2 else matrix.mT, precision=precision, preferred_element_type=dtype
    )
