"""A traced function as a static argument of `jit`, so that equal functions share one compiled program."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxsparse._src.core import compat

# program(constants, *arguments), where the constants are the arrays that the function closed over.
Program = Callable[..., jax.Array]


def program_of(fn: Callable[..., Any], jaxpr: core.Jaxpr) -> Program:
    # Under shard_map a jaxpr takes only arguments that vary over the same axes as those it was traced with.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return lambda constants, *arguments: fn(*arguments)
    return _Replay(jaxpr, _equations(jaxpr))


@dataclasses.dataclass(frozen=True)
class _Replay:
    """A jaxpr with one result. Its constants are arguments, and so may change."""

    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    structure: Any

    def __call__(self, constants: list[jax.Array], *arguments: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, constants, *arguments)[0]


def _structure(node: Any) -> Any:
    """Returns a hashable value that is equal for two jaxprs only if they compute the same."""
    if isinstance(node, tuple | list):
        return tuple(map(_structure, node))
    if not isinstance(node, core.Jaxpr | core.ClosedJaxpr):
        return node
    # An inner function's own constants may be large or traced, so it is equal only to itself.
    jaxpr, constants = compat.open_jaxpr(node)
    return node if len(constants) else _equations(jaxpr)


def _equations(jaxpr: core.Jaxpr) -> Any:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    steps = tuple(
        (
            equation.primitive,
            tuple(
                (key, _structure(value))
                for key, value in equation.params.items()
                if key not in compat.DERIVATIVE_PARAMETERS
            ),
            tuple(map(name, (*equation.invars, *equation.outvars))),
        )
        for equation in jaxpr.eqns
    )
    return inputs, steps, tuple(map(name, jaxpr.outvars))
