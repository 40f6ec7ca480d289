"""Cuts a flat program into the pieces that compute what is asked for next, and tells which values can then go."""

import bisect
import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from jaxsparse._src.core import compat
from jaxsparse._src.core.jaxprs import structure_of
from jaxsparse._src.pruning.compiling import untuned_jit
from jaxsparse._src.transform.interpreter import live
from jaxsparse._src.transform.observer import has_products

Compiled = dict[Any, Callable[..., Any]]  # by structure, so that equal layers share one


class Piece(NamedTuple):
    run: Callable[..., Any]
    inputs: list[Any]  # variables, and literals
    outputs: list[Any]
    spent: list[Any]  # the variables that nothing reads afterwards


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _is_integer(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.integer)


class Schedule:
    """Each result of the jaxpr is to be asked for once, and then released.

    What depends only on `weights` is computed again by each piece that needs it, since the weights change in between.
    """

    def __init__(self, jaxpr: core.Jaxpr, weights: Collection[Any], compiled: Compiled) -> None:
        self._equations, self._compiled = live(jaxpr), compiled
        self._makers = {variable: i for i, each in enumerate(self._equations) for variable in each.outvars}
        self._readers = collections.Counter(_variables(jaxpr.outvars))
        self._cuts = sorted(self._makers[variable] for variable in self._readers if variable in self._makers)
        self._done: set[int] = set()
        self._repeated: set[int] = set()
        of_weights, results = set(weights), set(self._readers)
        for i, equation in enumerate(self._equations):
            inputs = _variables(equation.invars)
            if (
                of_weights.issuperset(inputs)
                and results.isdisjoint(equation.outvars)
                and not has_products(equation)
            ):
                of_weights.update(equation.outvars)
                self._repeated.add(i)
            else:
                self._readers.update(inputs)

    def is_made(self, atom: Any) -> bool:
        return isinstance(atom, core.Literal) or atom not in self._makers or self._makers[atom] in self._done

    def pieces_for(self, results: Iterable[Any]) -> list[Piece]:
        """Counts the pieces as done. Each ends at the next result, so one that is needed early is no larger."""
        needed = self._ancestors(results, lambda i: i not in self._done and i not in self._repeated)
        parts = itertools.groupby(needed, lambda i: bisect.bisect_left(self._cuts, i))
        return [self._piece(list(part)) for _, part in parts]

    def released(self, atoms: Iterable[Any]) -> list[Any]:
        """Takes one reader from each, and returns those that have none left."""
        self._readers.subtract(variables := _variables(atoms))
        return [variable for variable in dict.fromkeys(variables) if not self._readers[variable]]

    def _ancestors(self, atoms: Iterable[Any], counts: Callable[[int], bool]) -> list[int]:
        found, left = set(), _variables(atoms)
        while left:
            i = self._makers.get(left.pop())
            if i is not None and i not in found and counts(i):
                found.add(i)
                left += _variables(self._equations[i].invars)
        return sorted(found)

    def _piece(self, own: list[int]) -> Piece:
        read = [atom for i in own for atom in self._equations[i].invars]
        order = [*self._ancestors(read, self._repeated.__contains__), *own]
        equations = [self._equations[i] for i in order]
        made = {variable for equation in equations for variable in equation.outvars}
        # Integer literals are inputs, since a layer's index is one.
        inputs = {
            id(atom): atom
            for equation in equations
            for atom in equation.invars
            if (_is_integer(atom) if isinstance(atom, core.Literal) else atom not in made)
        }
        self._done.update(own)
        spent = self.released(read)
        outputs = [
            variable for i in own for variable in self._equations[i].outvars if self._readers[variable]
        ]
        key = structure_of(inputs.values(), equations, outputs)
        if key not in self._compiled:
            self._compiled[key] = _jitted(list(inputs.values()), equations, outputs)
        return Piece(self._compiled[key], list(inputs.values()), outputs, spent)


def _jitted(inputs: Sequence[Any], equations: Sequence[core.JaxprEqn], outputs: Sequence[Any]) -> Any:
    def calibration_piece(*arguments: Any) -> list[Any]:
        values = dict(zip(map(id, inputs), arguments, strict=True))
        for equation in equations:
            operands = [values.get(id(atom), getattr(atom, "val", None)) for atom in equation.invars]
            with equation.ctx.manager:
                values.update(zip(map(id, equation.outvars), compat.bind(equation, operands), strict=True))
        return [values[id(variable)] for variable in outputs]

    return untuned_jit(calibration_piece)
