"""Describes a model's weights by what a trace shows of their use, whatever their names and classes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._src.core.dense_weights import Roles
from jaxsparse._src.core.sharding import axes_of
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.pruning.weights import Weight
from jaxsparse._src.transform.finder import Findings, Uses
from jaxsparse._src.transform.roles import decide


def as_used(weights: Sequence[Weight], findings: Findings) -> list[Weight]:
    return [_described(weight, findings.uses.get(weight.path, Uses())) for weight in weights]


def _described(weight: Weight, uses: Uses) -> Weight:
    value = weight.value
    described = Weight(weight.paths, value, linear=False)
    if not uses.products or not jnp.issubdtype(value.dtype, jnp.floating):
        return dataclasses.replace(described, spared=_why_not_linear(value, uses))
    roles, problem = decide(value.shape, uses.products)
    if roles is None:
        return dataclasses.replace(described, spared=problem)
    if is_matrix(value):
        roles, problem = (
            Roles.counted(value.ndim - 2, 1, 1, outputs_first=value.ndim - 1 in roles.inputs),
            None,
        )
    elif not weight.takes_axes and _agree(value.shape, weight.known_roles, roles):
        roles = weight.known_roles
    else:
        roles = _sharded_first(weight, roles)
    spared = None
    if any(product.contraction.has_window for product in uses.products):
        problem = "a convolution with a window runs dense"
        spared = f"{problem}, and is pruned only if where= picks it"
    elif uses.is_gathered:
        spared = "it is gathered too, as a tied embedding is: pick it with where= to overrule that"
    elif uses.is_router:
        spared = (
            "a choice such as top_k follows its product, as a router's: pick it with where= to overrule that"
        )
    elif uses.others:
        spared = (
            f"it also meets {uses.others[0]}, which would expand it: pick it with where= to overrule that"
        )
    return dataclasses.replace(described, linear=True, roles=roles, obstacle=problem, spared=spared)


def _why_not_linear(value: Any, uses: Uses) -> str:
    if uses.is_gathered:
        return "it is gathered, as an embedding is"
    if uses.others:
        return f"it meets {uses.others[0]}, and no product directly"
    return f"it is {value.dtype}" if uses.products else "apply does not use it"


def _agree(shape: Sequence[int], declared: Roles, found: Roles) -> bool:
    """Whether a layer's own axes suit the trace. They may differ in axes of size 1, and by a stack with one input."""

    def real(axes: Sequence[int]) -> set[int]:
        return {axis for axis in axes if shape[axis] > 1}

    return real(declared.inputs) == real(found.inputs) and real(found.batch) <= real(declared.batch)


def _sharded_first(weight: Weight, roles: Roles) -> Roles:
    """Puts sharded output axes first, so that each device's part of the weight is whole columns of the matrix."""
    shardings = getattr(weight.value, "sharding", None), weight.annotation
    specs = [getattr(sharding, "spec", sharding) for sharding in shardings]
    entries = [dict(enumerate(spec)) for spec in specs if isinstance(spec, tuple | list | jax.P)]
    outputs = sorted(roles.outputs, key=lambda axis: [not axes_of(own.get(axis)) for own in entries])
    return roles._replace(outputs=tuple(outputs))
