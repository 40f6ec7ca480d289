"""Reads `dot_general`, `ragged_dot`, a convolution and our own products as the same kind of product."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxsparse._src.core.compat import type_of
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.row_groups import group_of_each
from jaxsparse._src.transform.views import Picks, View, is_view

OUR_PRODUCTS = "jaxsparse_matmul", "jaxsparse_fused", "jaxsparse_ragged_matmul"
PRODUCTS = "dot_general", "conv_general_dilated", "ragged_dot_general", *OUR_PRODUCTS


class Contraction(NamedTuple):
    """A product of a weight and an array `x`, whose dimensions are named by numbers as in `jnp.einsum`."""

    side: int  # which input of the equation the weight is
    weight: View
    weight_names: tuple[int, ...]
    x_names: tuple[int, ...]
    result_names: tuple[int, ...]
    prepare: Callable[[jax.Array], jax.Array] = lambda x: x  # makes `x` of the equation's other input
    has_window: bool = False  # it is a convolution of several taps, whose dimensions `x` and the result lack
    # In a ragged product, the sizes of the groups of rows. The weight's first dimension has a matrix for each.
    group_sizes: Any = None


def as_contraction(equation: JaxprEqn, inputs: Sequence[Any]) -> Contraction | None:
    """Of two weights that meet, the larger counts as the weight, unless it was gathered, as embeddings are."""
    if equation.primitive.name == "conv_general_dilated":
        return _convolution(equation, inputs[1]) if is_view(inputs[1]) else None
    if equation.primitive.name == "ragged_dot_general":
        return _ragged(equation, inputs[1], inputs[2]) if is_view(inputs[1]) else None
    if equation.primitive.name != "dot_general":
        return None
    side = max(
        (1, 0), key=lambda i: math.prod(inputs[i].shape) * (not inputs[i].picks) if is_view(inputs[i]) else -1
    )
    summed, batch = equation.params["dimension_numbers"]
    left, right = (type_of(variable).ndim for variable in equation.invars)
    shared = dict(zip((*batch[1], *summed[1]), (*batch[0], *summed[0]), strict=True))
    names = tuple(range(left)), tuple(shared.get(i, left + i) for i in range(right))
    free = [name for name in (*names[0], *names[1]) if name not in shared.values()]
    return Contraction(side, inputs[side], names[side], names[1 - side], (*batch[0], *free))


def _ragged(equation: JaxprEqn, weight: View, sizes: Any) -> Contraction | None:
    """Takes the form that has a matrix for each group of rows, and no batch dimensions."""
    numbers, rank = equation.params["ragged_dot_dimension_numbers"], type_of(equation.invars[0]).ndim
    (summed, batch), groups = numbers.dot_dimension_numbers, list(numbers.rhs_group_dimensions)
    if rank != 2 or len(summed[0]) != 1 or batch[0] or len(groups) != 1 or weight.picks or is_view(sizes):
        return None
    if equation.params["group_offset"] is not None or type_of(equation.invars[2]).ndim != 1:
        return None
    outputs = [i for i in range(len(weight.dims)) if i not in (*groups, *summed[1])]
    names = tuple(range(3, 3 + len(outputs)))
    return Contraction(
        side=1,
        weight=weight.transposed((*groups, *summed[1], *outputs)),
        weight_names=(2, 1, *names),
        x_names=(0, 1) if summed[0][0] else (1, 0),
        result_names=(0, *names),
        group_sizes=sizes,
    )


def by_row(contraction: Contraction, rows: int) -> Contraction:
    """Reads a ragged product as one in which each row has picked its matrix."""
    groups, count = group_of_each(contraction.group_sizes, rows), contraction.weight.shape[0]
    return contraction._replace(
        weight=contraction.weight.picking([0], Picks(jnp.minimum(groups, count - 1), groups == count)),
        weight_names=(contraction.result_names[0], *contraction.weight_names[1:]),
        group_sizes=None,
    )


def _convolution(equation: JaxprEqn, weight: View) -> Contraction | None:
    params = equation.params
    # Each lists the batch or the outputs, then the features, then space.
    of_x, of_weight, of_result = params["dimension_numbers"]
    if params["feature_group_count"] * params["batch_group_count"] > 1:
        return None
    window = [i for i in of_weight[2:] if weight.shape[i] > 1]

    def sampled(x: jax.Array) -> jax.Array:
        padding, steps = [(0, 0, 0)] * x.ndim, [1] * x.ndim
        for i, edges, dilation, step in zip(
            of_x[2:], params["padding"], params["lhs_dilation"], params["window_strides"], strict=True
        ):
            padding[i], steps[i] = (*edges, dilation - 1), step
        if any(map(any, padding)):
            x = jax.lax.pad(x, jnp.zeros((), x.dtype), padding)
        return jax.lax.slice(x, [0] * x.ndim, x.shape, steps)

    outputs, rank = len(of_x), range(len(of_x))
    return Contraction(
        side=1,
        weight=weight.transposed((*of_weight[:2], *window)),
        weight_names=(outputs, 1, *range(outputs + 1, outputs + 1 + len(window))),
        x_names=tuple(of_x.index(i) for i in rank),
        result_names=tuple(outputs if i == of_result[1] else of_result.index(i) for i in rank),
        prepare=(lambda x: x) if window else sampled,
        has_window=bool(window),
    )


def with_stored_values(equation: JaxprEqn, inputs: Sequence[Any], matrix: SparseMatrix) -> Contraction | None:
    """Reads one of our own products, given a view of the matrix's values, as one with a view of the matrix."""
    values = inputs[1]
    core, flipped = matrix.pattern.values_ndim, matrix.pattern.transposed
    batch_ndim, stack = len(values.sizes) - core, values.dims[:-core]
    if values.dims[-core:] != View.of(None, "", values.sizes).dims[-core:]:
        return None
    whole = View.of(None, values.label.name, matrix.shape)
    sides = whole.dims[-2:][:: -1 if flipped != equation.params["transposed"] else 1]  # inputs, then outputs
    weight = values.replace(
        sizes=matrix.shape,
        dims=(*stack, *sides),
        starts=(*values.starts[:batch_ndim], 0, 0),
        offsets=(*values.offsets[:batch_ndim], None, None),
    )
    if equation.primitive.name == "jaxsparse_ragged_matmul":
        return (
            None
            if values.picks
            else Contraction(1, weight, (2, 1, 3), (0, 1), (0, 3), group_sizes=inputs[-2])
        )
    names = tuple(range(type_of(equation.invars[0]).ndim))
    summed = names[equation.params["product"].sides(equation.params["transposed"])[0]]
    kept = (*(name for name in names if name != summed), len(names))
    return Contraction(1, weight, (*names[: len(stack)], summed, len(names)), names, kept)


def flops_of(equation: JaxprEqn) -> int:
    """Counts the operations of a product as if it were dense. Any other equation has none."""
    if equation.primitive.name not in PRODUCTS:
        return 0
    (first, second), params = (type_of(variable).shape for variable in equation.invars[:2]), equation.params
    if equation.primitive.name in OUR_PRODUCTS:
        terms = first[params["product"].sides(params["transposed"])[0]]
    elif equation.primitive.name == "conv_general_dilated":
        terms = math.prod(second[i] for i in params["dimension_numbers"][1][1:])
    else:
        numbers = (
            params.get("dimension_numbers") or params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        )
        terms = math.prod(first[i] for i in numbers[0][0])
    return 2 * terms * math.prod(type_of(equation.outvars[0]).shape)
