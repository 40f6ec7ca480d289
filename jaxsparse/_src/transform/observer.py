"""The base of the walks that learn how a model uses its weights, dense or already sparse."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.transform import contractions
from jaxsparse._src.transform.contractions import Contraction
from jaxsparse._src.transform.interpreter import Interpreter, Values
from jaxsparse._src.transform.views import is_view

# The parameter that holds the body, for each primitive that just calls it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# Each result of these has the entries of the input in its place.
PLACEMENTS = "optimization_barrier", "device_put", "sharding_constraint", "reshard"


class Observer(Interpreter):
    """A view's label is its key in `weights`. For a sparse weight, it is a view of the stored values."""

    def __init__(self, weights: Mapping[str, Any], callers: Sequence[JaxprEqn] = ()) -> None:
        super().__init__(callers)
        self.weights = weights

    def is_needed(self, equation: JaxprEqn) -> bool:
        """A function that runs a model for calibration need not return anything."""
        return has_products(equation)

    def contraction(self, equation: JaxprEqn, inputs: Values) -> Contraction | None:
        if equation.primitive.name in contractions.OUR_PRODUCTS:
            matrix: Any = is_view(inputs[1]) and self.weights[inputs[1].label.name]
            return contractions.with_stored_values(equation, inputs, matrix) if is_matrix(matrix) else None
        found = super().contraction(equation, inputs)
        return None if found is None or is_matrix(self.weights[found.weight.label.name]) else found

    def is_in_backward_pass(self) -> bool:
        return any("transpose(" in str(equation.source_info.name_stack) for equation in self.callers)


def has_products(equation: JaxprEqn) -> bool:
    return any(inner.primitive.name in contractions.PRODUCTS for inner in _within(equation))


def _within(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    yield equation
    for jaxpr in jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield from _within(inner)
