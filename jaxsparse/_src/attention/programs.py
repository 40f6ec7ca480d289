"""A traced function as a static argument of `jit`, so that equal functions share one compiled program."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jaxsparse._src.core.jaxprs import structure_of_jaxpr

# program(constants, *arguments), where the constants are the arrays that the function closed over.
Program = Callable[..., jax.Array]


def program_of(fn: Callable[..., Any], jaxpr: core.Jaxpr) -> Program:
    # Under shard_map a jaxpr takes only arguments that vary over the same axes as those it was traced with.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return lambda constants, *arguments: fn(*arguments)
    return _Replay(jaxpr, structure_of_jaxpr(jaxpr))


@dataclasses.dataclass(frozen=True)
class _Replay:
    """A jaxpr with one result. Its constants are arguments, and so may change."""

    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    structure: Any

    def __call__(self, constants: list[jax.Array], *arguments: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, constants, *arguments)[0]
