"""Tells whether two traced programs compute the same, so that they can share one compiled program."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jaxsparse._src.core import compat


def structure_of(inputs: Iterable[Any], equations: Iterable[core.JaxprEqn], outputs: Sequence[Any]) -> Any:
    """Returns a hashable value that is equal for two programs only if they compute the same.

    A literal that is among the inputs counts as a variable.
    """
    numbers: dict[int, int] = {}

    def numbered(atom: Any) -> Any:
        return atom.aval, numbers.setdefault(id(atom), len(numbers))

    def name(atom: Any) -> Any:
        if isinstance(atom, core.Literal) and id(atom) not in numbers:
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbered(atom)

    first = tuple(map(numbered, inputs))
    steps = tuple(
        (
            equation.primitive,
            tuple(
                (key, _of_parameter(value))
                for key, value in equation.params.items()
                if key not in compat.DERIVATIVE_PARAMETERS
            ),
            tuple(map(name, (*equation.invars, *equation.outvars))),
        )
        for equation in equations
    )
    return first, steps, tuple(map(name, outputs))


def structure_of_jaxpr(jaxpr: core.Jaxpr) -> Any:
    return structure_of((*jaxpr.constvars, *jaxpr.invars), jaxpr.eqns, jaxpr.outvars)


def _of_parameter(node: Any) -> Any:
    if isinstance(node, tuple | list):
        return tuple(map(_of_parameter, node))
    if not isinstance(node, core.Jaxpr | core.ClosedJaxpr):
        return node
    # An inner function's own constants may be large or traced, so it is equal only to itself.
    jaxpr, constants = compat.open_jaxpr(node)
    return node if len(constants) else structure_of_jaxpr(jaxpr)
