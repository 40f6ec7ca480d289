"""Lists what a traced model does with each of its weights. It computes nothing, and enters each loop once."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jaxsparse._src.core.compat import open_jaxpr, scan_carry, type_of
from jaxsparse._src.transform.contractions import OUR_PRODUCTS, Contraction, flops_of
from jaxsparse._src.transform.interpreter import Values, is_inlined
from jaxsparse._src.transform.observer import CALLS, PLACEMENTS, Observer
from jaxsparse._src.transform.views import View, is_view

_CHOICES = "top_k", "approx_top_k", "argmax", "argmin", "sort"
_MOVES = "reshape", "squeeze", "broadcast_in_dim", "transpose", "convert_element_type", *PLACEMENTS


@dataclasses.dataclass(frozen=True, eq=False)
class Signal:
    """Stands for an array. Two products that get the same signal could be one."""

    makers: int = 0  # a bit for each weight whose product reaches it, with no other weight's product between
    is_indicator: bool = False  # it was cast from booleans, as one-hot rows are


class Product(NamedTuple):
    contraction: Contraction
    x: Any
    line: str


@dataclasses.dataclass
class Uses:
    products: list[Product] = dataclasses.field(default_factory=list)
    others: list[str] = dataclasses.field(default_factory=list)  # each as "what at where"
    flops: int = 0
    is_gathered: bool = False
    is_router: bool = False


class Findings(NamedTuple):
    uses: dict[str, Uses]
    flops: int  # of all products, as if they were dense
    sparse_flops: int  # of those that are sparse, counted in the same way


def find(jaxpr: Any, weights: Mapping[str, Any]) -> Findings:
    """Takes a jaxpr whose first arguments are these weights or, for those that are sparse, their values."""
    finder = _Finder(weights)
    variables = open_jaxpr(jaxpr)[0].invars
    views = [View.of(None, name, type_of(at).shape) for name, at in zip(weights, variables, strict=False)]
    finder.run(jaxpr, [*views, *(Signal() for _ in variables[len(views) :])])
    return Findings(finder.uses, finder.flops, finder.sparse_flops)


def _makers(*values: Any) -> int:
    return functools.reduce(operator.or_, (value.makers for value in values if isinstance(value, Signal)), 0)


def _apart(values: Values) -> list[Any]:
    """Returns the values as a body that is traced apart sees them."""
    return [dataclasses.replace(value) if isinstance(value, Signal) else value for value in values]


class _Finder(Observer):
    """Counts as another use whatever makes the `Rerouter` expand a weight."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        super().__init__(weights)
        self.uses = {name: Uses() for name in weights}
        self.flops = self.sparse_flops = 0
        self._bits = {name: 1 << i for i, name in enumerate(weights)}
        self._repeats = 1  # how often the current equation runs
        self._casts: dict[Any, Values] = {}

    def step(self, equation: JaxprEqn, inputs: Values) -> Values:
        flops = self._repeats * flops_of(equation)
        self.flops += flops
        self.sparse_flops += flops * (equation.primitive.name in OUR_PRODUCTS)
        if equation.primitive.name in OUR_PRODUCTS and not is_view(
            inputs[1]
        ):  # it has a quantised weight's codes
            for view in list(filter(is_view, inputs[2:]))[:1]:
                self.uses[view.label.name].flops += flops
        if equation.primitive.name in ("dynamic_slice", "gather") and is_view(inputs[0]):
            # To the weight's axes, any one index is as good as another.
            inputs = [
                np.zeros(type_of(variable).shape, np.int32) if isinstance(value, Signal) else value
                for value, variable in zip(inputs, equation.invars, strict=True)
            ]
        return super().step(equation, inputs)

    def product(self, equation: JaxprEqn, inputs: Values, contraction: Contraction) -> Values:
        name, x = contraction.weight.label.name, inputs[1 - contraction.side]
        uses = self.uses[name]
        uses.flops += self._repeats * flops_of(equation)
        if is_view(x) and x.picks:
            (x,) = self._expanded([x], "a product with another weight")
        if is_view(x):
            self._expanded(inputs[:2], "a product with another weight")
        elif self._repeats and not self.is_in_backward_pass():
            uses.products.append(Product(contraction, x, self.line()))
            uses.is_gathered |= isinstance(x, Signal) and x.is_indicator
        return [Signal(self._bits[name])]

    def other(self, equation: JaxprEqn, inputs: Values) -> Values:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            inlined = name == "closed_call" or (name == "jit" and is_inlined(equation))
            results = self.run(params[CALLS[name]], inputs if inlined else _apart(inputs))
            return self._expanded(results, "a custom derivative") if name.startswith("custom") else results
        if name in PLACEMENTS:
            return _apart(inputs)
        if name in ("scan", "while", "cond", "shard_map"):
            return getattr(self, f"_{name}")(equation, inputs)
        if name == "gather" and is_view(inputs[0]):
            self.uses[inputs[0].label.name].is_gathered = True
        if name in _CHOICES:
            chosen = _makers(*inputs[: params.get("num_keys", 1)])
            for weight, bit in self._bits.items():
                self.uses[weight].is_router |= bool(chosen & bit)
        grouped = params.get("feature_group_count", 1) > 1
        self._expanded(inputs, "a grouped convolution" if grouped else name)
        is_indicator = name in _MOVES and (
            type_of(equation.invars[0]).dtype == bool or getattr(inputs[0], "is_indicator", False)
        )
        makers = 0 if flops_of(equation) and any(map(is_view, inputs)) else _makers(*inputs)
        results = [Signal(makers, is_indicator) for _ in equation.outvars]
        if name == "convert_element_type" and isinstance(inputs[0], Signal):
            return self._casts.setdefault((inputs[0], params["new_dtype"]), results)
        return results

    def _expanded(self, values: Values, use: str) -> list[Any]:
        for view in filter(is_view, values):
            self.uses[view.label.name].others.append(f"{use} at {self.line()}")
            self.uses[view.label.name].is_gathered |= bool(view.picks)
        return [Signal() if is_view(value) else value for value in values]

    def _repeated(self, count: int, jaxpr: Any, arguments: Values, use: str) -> list[Any]:
        before, self._repeats = self._repeats, self._repeats * count
        results = self._expanded(self.run(jaxpr, _apart(arguments)), use)
        self._repeats = before
        return results

    def _loop(self, count: int, jaxpr: Any, before: Values, carry: Values, after: Values) -> list[Any]:
        """Goes round until all that a turn hands to the next is known. Only the first turn's products count."""
        carry = self._expanded(carry, "the carry of a loop")
        while True:
            results = self._repeated(count, jaxpr, [*before, *carry, *after], "the result of a loop")
            joined = [Signal(_makers(*pair)) for pair in zip(carry, results, strict=False)]
            if list(map(_makers, joined)) == list(map(_makers, carry)):
                return [*joined, *results[len(carry) :]]
            carry, count = joined, 0

    def _scan(self, equation: JaxprEqn, inputs: Values) -> Values:
        (first, last), params = scan_carry(equation), equation.params

        def layer(value: Any) -> Any:
            part = is_view(value) and params["length"] and value.sliced(0, 0, 1)
            return part.replace(dims=part.dims[1:]) if part else self._expanded([value], "a scan")[0]

        layers = [layer(value) if is_view(value) else Signal(_makers(value)) for value in inputs[last:]]
        return self._loop(params["length"], params["jaxpr"], inputs[:first], inputs[first:last], layers)

    def _while(self, equation: JaxprEqn, inputs: Values) -> Values:
        params = equation.params
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = self._loop(1, params["body_jaxpr"], inputs[first:last], inputs[last:], [])
        self.run(params["cond_jaxpr"], _apart([*inputs[:first], *carry]))
        return carry

    def _cond(self, equation: JaxprEqn, inputs: Values) -> Values:
        branches = equation.params["branches"]
        results = [self._repeated(1, jaxpr, inputs[1:], "the result of a cond") for jaxpr in branches]
        return [Signal(_makers(inputs[0], *each)) for each in zip(*results, strict=True)]

    def _shard_map(self, equation: JaxprEqn, inputs: Values) -> Values:
        params, mesh = equation.params, equation.params["mesh"]
        parts = [
            (is_view(value) and value.on_one_device(spec, mesh)) or self._expanded([value], "a shard_map")[0]
            for value, spec in zip(inputs, params["in_specs"], strict=True)
        ]
        devices = math.prod(mesh.shape[axis] for axis in params["newly_manual_axes"])
        return self._repeated(devices, params["jaxpr"], parts, "the result of a shard_map")
