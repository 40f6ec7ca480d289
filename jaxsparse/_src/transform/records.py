"""The inputs that one product gives to the matrices of a weight."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import sharding
from jaxsparse._src.core.dense_weights import Roles
from jaxsparse._src.core.diagnostics import is_traced
from jaxsparse._src.core.dtypes import acc_dtype
from jaxsparse._src.transform.contractions import Contraction
from jaxsparse._src.transform.layouts import Named
from jaxsparse._src.transform.views import View, size_of

NO_MATRIX = 2**30  # in place of a matrix's number, for inputs that count for none


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["x", "numbers"],
    meta_fields=["name", "possible", "is_summed", "is_routed"],
)
@dataclasses.dataclass(frozen=True)
class Record:
    name: str  # of the weight
    x: Any  # [matrices or 1, tokens, features], or if `is_summed` the statistics of each matrix
    numbers: Any  # [matrices], their places in the flattened stack
    possible: tuple[int, ...]  # all that those numbers may turn out to be
    is_summed: bool = False
    is_routed: bool = False  # the data chooses the matrices, so some may get few inputs or none

    def spread(self) -> "Record":
        """Gives each matrix a row of `x`."""
        return dataclasses.replace(self, x=jnp.broadcast_to(self.x, (len(self.numbers), *self.x.shape[1:])))

    def only_if(self, condition: jax.Array) -> "Record":
        return dataclasses.replace(self, numbers=jnp.where(condition, self.numbers, NO_MATRIX))


def statistics(x: jax.Array, diagonal: bool) -> jax.Array:
    """Returns `x.mT @ x` of `x[..., tokens, features]`, or only its diagonal."""
    x = x.astype(jnp.result_type(x, float))
    if diagonal:
        return jnp.square(x.astype(acc_dtype(x.dtype))).sum(-2)
    return jnp.matmul(x.mT, x, precision="highest", preferred_element_type=acc_dtype(x.dtype))


def fits(contraction: Contraction, roles: Roles) -> bool:
    """Whether the product sums over all of the weight's inputs, and over none of its outputs."""
    view = contraction.weight
    summed = [
        factor
        for dim, name in zip(view.dims, contraction.weight_names, strict=True)
        if name in contraction.x_names and name not in contraction.result_names
        for factor in dim
    ]
    sharded = [factor for _, dim in view.shards for factor in dim]
    inputs = size_of(factor for factor in (*summed, *sharded) if factor.axis in roles.inputs)
    whole = math.prod(view.sizes[axis] for axis in roles.inputs)
    return inputs == whole and not any(factor.axis in roles.outputs for factor in summed)


def arranged(contraction: Contraction, roles: Roles, operand: jax.Array) -> jax.Array:
    """Returns the `x` of a record, given the product's other operand."""
    view, array = contraction.weight, contraction.prepare(jnp.asarray(operand))
    x = Named(sharding.replicate(array, *range(array.ndim)), contraction.x_names)
    for dim, name in zip(view.dims, contraction.weight_names, strict=True):
        x = x.split(name, dim) if name in contraction.x_names else x
    for axis, dim in view.shards:
        if any(factor.axis in roles.inputs for factor in dim):
            x = Named(jax.lax.all_gather(x.array, axis), ("devices", *x.names)).split("devices", dim)
    whole = view.replace(dims=(*view.dims, *(dim for _, dim in view.shards)))
    features = [factor for axis in roles.inputs for factor in whole.factors(axis)]
    stack = view.shown(roles.batch)
    tokens = [name for name in x.names if name not in (*stack, *features)]
    rows = x.grouped([*([factor] for factor in stack), tokens, features])
    if any(factor in x.names for factor in stack):
        rows = jnp.broadcast_to(rows, (*(factor.size for factor in stack), *rows.shape[-2:]))
    return rows.reshape(math.prod(rows.shape[:-2]), *rows.shape[-2:])


def numbers_of(view: View, roles: Roles) -> tuple[Any, tuple[int, ...]]:
    """Returns the `numbers` of a record, and those that are possible."""
    numbers: Any = np.zeros((), np.int32)
    for axis in roles.batch:
        places: Any = np.int32(view.starts[axis])
        if view.offsets[axis] is not None:
            places = places + view.offsets[axis]
        for name, dim in view.shards:
            for i, factor in enumerate(dim):
                if factor.axis == axis:
                    places = (
                        places
                        + jax.lax.axis_index(name) // size_of(dim[i + 1 :]) % factor.size * factor.stride
                    )
        numbers = numbers * view.sizes[axis] + places
        for factor in view.factors(axis):
            numbers = numbers[..., None] + factor.stride * np.arange(factor.size, dtype=np.int32)
    if view.picks:
        stack = tuple(factor for axis in roles.batch for factor in view.factors(axis))
        numbers = (
            Named(jnp.asarray(numbers), stack)
            .picked(view, lambda picked, outside: jnp.where(outside, NO_MATRIX, picked))
            .array
        )
    count = math.prod(view.sizes[axis] for axis in roles.batch)
    return numbers.ravel(), tuple(range(count) if is_traced(numbers) else numbers.ravel().tolist())
