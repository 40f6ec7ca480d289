"""Decides from a weight's products which of its axes are inputs, outputs, and those of a stack."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxsparse._src.core.dense_weights import Roles
from jaxsparse._src.transform.finder import Product
from jaxsparse._src.transform.views import View, size_of

# A product with part of the outputs computes them all, so those that share an input must need about as many.
_NEEDED = 0.9


class Decision(NamedTuple):
    roles: Roles | None
    problem: str | None = None  # why there are none, or else why a matrix with these would be slow


def decide(shape: Sequence[int], products: Sequence[Product]) -> Decision:
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    kinds = [[_kinds(product, axis) for axis in range(len(shape))] for product in products]
    summed = [tuple(axis for axis in axes if "input" in own[axis]) for own in kinds]
    for product, own, mine in zip(products, kinds, summed, strict=True):
        if mine != summed[0]:
            return Decision(
                None,
                f"it is contracted along {_axes(summed[0])} at {products[0].line}, and along {_axes(mine)} at "
                f"{product.line}: give each product its own copy to make it sparse",
            )
        for axis in axes:
            if len(own[axis]) > 1 or (
                axis in mine and _size(product.contraction.weight, [axis]) < shape[axis]
            ):
                return Decision(
                    None,
                    f"the product at {product.line} divides its axis {axis}: store the parts along an axis of "
                    "their own",
                )
    if not (inputs := list(summed[0])):
        return Decision(None, f"the product at {products[0].line} sums over none of its axes")

    free = [axis for axis in axes if axis not in inputs and not any("batch" in own[axis] for own in kinds)]
    outputs: list[int] = []
    for axis in sorted(free, key=lambda axis: -_least_share(shape, products, [axis])):
        if _is_needed(shape, products, inputs, [*outputs, axis]):
            outputs.append(axis)
    problem = None
    if not outputs:
        outputs = [axis for axis in free if any("output" in own[axis] for own in kinds)][-1:]
        problem = "each of its inputs needs only part of its outputs" if outputs else None
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    if not (outputs := outputs or ones[-1:]):
        return Decision(None, "each product takes one vector of it")
    for (
        axis
    ) in ones:  # which join the axis before them, so that the order of the others stays as plain as it is
        for side in inputs, outputs:
            if axis - 1 in side and axis not in outputs:
                side.append(axis)
    batch = tuple(axis for axis in range(len(shape)) if axis not in inputs + outputs)
    return Decision(Roles(batch, tuple(sorted(inputs)), tuple(sorted(outputs))), problem)


def _axes(axes: Sequence[int]) -> str:
    return f"axis {axes[0]}" if len(axes) == 1 else f"the axes {tuple(axes)}"


def _kinds(product: Product, axis: int) -> set[str]:
    """Says what the parts of an axis are to one product. An axis that is indexed has none.

    If each device has one place of an axis, nothing tells whether they have one input, so it is a stack's.
    """
    contraction = product.contraction
    kinds = {(True, False): "input", (False, True): "output"}
    return {
        kinds.get((name in contraction.x_names, name in contraction.result_names), "batch")
        for dim, name in zip(contraction.weight.dims, contraction.weight_names, strict=True)
        if any(factor.axis == axis for factor in dim)
    } or ({"batch"} if _size(contraction.weight, [axis]) > 1 else set())


def _size(view: View, axes: Sequence[int]) -> int:
    """Counts the places along some axes that a view has, on all devices together."""
    dims = (*view.dims, *(dim for _, dim in view.shards))
    return size_of(factor for dim in dims for factor in dim if factor.axis in axes)


def _least_share(shape: Sequence[int], products: Sequence[Product], axes: Sequence[int]) -> float:
    sizes = (_size(product.contraction.weight, axes) for product in products)
    return min(sizes) / math.prod(shape[axis] for axis in axes)


def _is_needed(
    shape: Sequence[int], products: Sequence[Product], inputs: Sequence[int], outputs: Sequence[int]
) -> bool:
    """Whether each array that meets the weight needs nearly all of these outputs, in one product or in several."""
    stack = [axis for axis in range(len(shape)) if axis not in (*inputs, *outputs)]
    parts: dict[Any, dict[Any, int]] = collections.defaultdict(dict)
    for product in products:
        view = product.contraction.weight
        together = id(product.x), *(view.starts[axis] for axis in stack)
        parts[together][view.starts] = _size(view, outputs)
    return all(
        sum(own.values()) >= _NEEDED * math.prod(shape[axis] for axis in outputs) for own in parts.values()
    )
