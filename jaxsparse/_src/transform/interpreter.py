"""The walk through a jaxpr that follows weights to their products. Subclasses say what happens there."""

import abc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jax.extend import core, source_info_util

from jaxsparse._src.core.compat import open_jaxpr
from jaxsparse._src.transform.contractions import Contraction, as_contraction
from jaxsparse._src.transform.views import followed, is_view

source_info_util.register_exclusion(str(Path(__file__).parents[1]))  # so that lines are the user's, not ours

Values = Sequence[Any]  # views, and whatever a subclass takes for arrays
Step = Callable[[core.JaxprEqn, Values], Values]
Test = Callable[[core.JaxprEqn], bool]


class Interpreter(abc.ABC):
    def __init__(self, callers: Sequence[core.JaxprEqn] = ()) -> None:
        self.callers = list(callers)  # the equations that are being run, from the outermost on

    def run(self, jaxpr: Any, arguments: Values) -> list[Any]:
        def step(equation: core.JaxprEqn, inputs: Values) -> Values:
            self.callers.append(equation)
            results = self.step(equation, inputs)
            self.callers.pop()
            return results

        return evaluate(jaxpr, arguments, step, self.is_needed)

    def step(self, equation: core.JaxprEqn, inputs: Values) -> Values:
        if not any(map(is_view, inputs)):
            return self.other(equation, inputs)
        if views := followed(equation, inputs):
            return views
        if contraction := self.contraction(equation, inputs):
            return self.product(equation, inputs, contraction)
        return self.other(equation, inputs)

    def contraction(self, equation: core.JaxprEqn, inputs: Values) -> Contraction | None:
        return as_contraction(equation, inputs)

    def is_needed(self, equation: core.JaxprEqn) -> bool:
        """Whether to run an equation even if nothing uses its results."""
        return bool(equation.effects)

    def line(self) -> str:
        """Says where in the user's code the current equation comes from."""
        lines = (source_info_util.summarize(equation.source_info) for equation in reversed(self.callers))
        return next(filter(None, lines), "an unknown line")

    @abc.abstractmethod
    def product(self, equation: core.JaxprEqn, inputs: Values, contraction: Contraction) -> Values: ...

    @abc.abstractmethod
    def other(self, equation: core.JaxprEqn, inputs: Values) -> Values:
        """Runs any equation that neither multiplies by a view nor only makes new ones."""


def evaluate(jaxpr: Any, arguments: Values, step: Step, is_needed: Test = lambda _: False) -> list[Any]:
    """Runs a jaxpr, with `step(equation, inputs)` for each equation that is live."""
    jaxpr, constants = open_jaxpr(jaxpr)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in live(jaxpr, is_needed):
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
            results = step(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def live(jaxpr: core.Jaxpr, is_needed: Test = lambda _: False) -> list[core.JaxprEqn]:
    """Leaves out the equations on which nothing depends that is returned or needed."""
    needed, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, equation.outvars)) or is_needed(equation):
            kept.append(equation)
            needed.update(map(id, equation.invars))
    return kept[::-1]


def is_inlined(equation: core.JaxprEqn) -> bool:
    """Whether a jitted function is too short to be worth a trace of its own."""
    return len(equation.params["jaxpr"].eqns) <= 16
