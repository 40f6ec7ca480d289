"""Runs a jaxpr that was traced on dense weights with views of sparse matrices in their place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jaxsparse._src.core import compat
from jaxsparse._src.core.diagnostics import warn_slow
from jaxsparse._src.transform import matrix_views
from jaxsparse._src.transform.contractions import Contraction
from jaxsparse._src.transform.interpreter import Interpreter, Values, is_inlined
from jaxsparse._src.transform.shard_maps import shard_map_like
from jaxsparse._src.transform.sparse_products import SparseProducts, summed_axis
from jaxsparse._src.transform.views import View, is_view


class Rerouter(Interpreter):
    """Serves one trace. `_inner` makes another for each body that JAX traces apart."""

    def __init__(self, parent: "Rerouter | None" = None) -> None:
        super().__init__(parent.callers if parent else ())
        self._products = SparseProducts()
        self._casts: dict[Any, tuple[Any, Values]] = {}
        self._warned: set[str] = parent._warned if parent else set()
        self._jitted: dict[int, tuple[Any, Callable[..., Any]]] = parent._jitted if parent else {}

    def dense(self, values: Values, variables: Sequence[Any], use: str) -> list[Any]:
        """Expands each view to the type of its variable, and warns that `use` has caused that."""
        for view in filter(is_view, values):
            if (name := view.label.name) not in self._warned:
                self._warned.add(name)
                line = f" at {self.line()}" if self.callers else ""
                warn_slow(
                    f"jaxsparse: the weight {name} is expanded for {use}{line}, which is slower than keeping it "
                    "dense. To keep it so, leave it out of reformat_model with where=. "
                    "To train, rewrite the loss alone."
                )
        return [
            matrix_views.expanded(value, variable.aval) if is_view(value) else value
            for value, variable in zip(values, variables, strict=True)
        ]

    def product(self, equation: JaxprEqn, inputs: Values, contraction: Contraction) -> Values:
        if (summed := summed_axis(contraction)) is None:
            use = "a product that sums over neither its rows nor its columns"
            return self._as_it_is(equation, inputs, "a convolution" if contraction.has_window else use)
        other, precision = 1 - contraction.side, equation.params["precision"]
        (x,) = self.dense([inputs[other]], [equation.invars[other]], "a product with another sparse weight")
        if isinstance(precision, tuple) and other:
            precision = precision[::-1]
        return [self._products.compute(contraction, summed, x, precision, equation.outvars[0].aval)]

    def other(self, equation: JaxprEqn, inputs: Values) -> Values:
        name = equation.primitive.name
        if any(map(is_view, inputs)):
            rule = _RULES.get(name)
            return rule(self, equation, inputs) if rule else self._as_it_is(equation, inputs, name)
        if name != "convert_element_type":
            return compat.bind(equation, inputs)
        # The parts of a fused weight share a product only if their inputs are one array, even after a cast.
        if (key := (id(inputs[0]), *equation.params.values())) not in self._casts:
            self._casts[key] = inputs, compat.bind(equation, inputs)
        return self._casts[key][1]

    def _as_it_is(self, equation: JaxprEqn, inputs: Values, use: str) -> Values:
        return compat.bind(equation, self.dense(inputs, equation.invars, use))

    def _inner(self, jaxpr: Any, arguments: Values, use: str = "") -> list[Any]:
        """Runs a body. If a `use` is named, views cannot leave it."""
        inner = Rerouter(self)
        results = inner.run(jaxpr, arguments)
        return inner.dense(results, compat.open_jaxpr(jaxpr)[0].outvars, use) if use else results

    def _jit(self, equation: JaxprEqn, inputs: Values) -> Values:
        jaxpr = equation.params["jaxpr"]
        inputs = list(map(_with_sharding, inputs, equation.params["in_shardings"]))
        if is_inlined(equation):
            results = self.run(jaxpr, inputs)
        else:
            if id(jaxpr) not in self._jitted:
                body = functools.partial(self._inner, jaxpr)
                body.__name__ = equation.params["name"]  # type: ignore[attr-defined]
                self._jitted[id(jaxpr)] = jaxpr, jax.jit(body)
            results = self._jitted[id(jaxpr)][1](inputs)
        return list(map(_with_sharding, results, equation.params["out_shardings"]))

    def _call(self, equation: JaxprEqn, inputs: Values) -> Values:
        return self.run(equation.params["call_jaxpr"], inputs)

    def _remat(self, equation: JaxprEqn, inputs: Values) -> Values:
        params = equation.params
        prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))
        body = functools.partial(self._inner, params["jaxpr"])
        return jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])(inputs)

    def _scan(self, equation: JaxprEqn, inputs: Values) -> Values:
        params, (first, last) = equation.params, compat.scan_carry(equation)
        carry = self.dense(inputs[first:last], equation.invars[first:last], "the carry of a scan")
        stacks, makers = [], []
        for value, variable in zip(inputs[last:], equation.invars[last:], strict=True):
            layers = matrix_views.as_layers(value) if is_view(value) else None
            stacks.append(
                layers[0] if layers else self.dense([value], [variable], "a scan through its matrices")[0]
            )
            makers.append(layers[1] if layers else lambda part: part)

        def body(carry: list[Any], parts: Values) -> tuple[list[Any], Values]:
            slices = [make(part) for make, part in zip(makers, parts, strict=True)]
            results = self._inner(params["jaxpr"], [*inputs[:first], *carry, *slices], "the result of a scan")
            return results[: len(carry)], results[len(carry) :]

        carry, stacked = jax.lax.scan(
            body, carry, stacks, params["length"], params["reverse"], params["unroll"]
        )
        return [*carry, *stacked]

    def _while(self, equation: JaxprEqn, inputs: Values) -> Values:
        params, use = equation.params, "the carry of a loop"
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return jax.lax.while_loop(
            lambda carry: self._inner(params["cond_jaxpr"], [*inputs[:first], *carry], use)[0],
            lambda carry: self._inner(params["body_jaxpr"], [*inputs[first:last], *carry], use),
            self.dense(inputs[last:], equation.invars[last:], use),
        )

    def _cond(self, equation: JaxprEqn, inputs: Values) -> Values:
        branches = [
            functools.partial(self._inner, jaxpr, inputs[1:], "the result of a cond")
            for jaxpr in equation.params["branches"]
        ]
        if platforms := equation.params.get("branches_platforms"):
            named = {
                name: run
                for names, run in zip(platforms, branches, strict=True)
                for name in names or ["default"]
            }
            return jax.lax.platform_dependent(**named)
        return jax.lax.switch(inputs[0], branches)

    def _custom_derivative(self, equation: JaxprEqn, inputs: Values) -> Values:
        """Runs the function sparse. Its author's rule knows only dense weights, so the derivative expands them."""
        use = "a custom derivative"

        @jax.custom_jvp
        def function(values: Values) -> Values:
            return self._inner(equation.params["call_jaxpr"], values, use)

        def dense(values: Values) -> Values:
            inner = Rerouter(self)
            inner.callers = callers
            return inner._as_it_is(equation, values, use)

        callers = list(self.callers)
        function.defjvp(functools.partial(jax.jvp, dense))
        return function(inputs)

    def _shard_map(self, equation: JaxprEqn, inputs: Values) -> Values:
        params, prepared = equation.params, []
        mesh = params["mesh"]
        for value, variable, spec in zip(inputs, equation.invars, params["in_specs"], strict=True):
            shards = matrix_views.as_shards(value, spec, mesh) if is_view(value) else None
            if shards is None:
                use = "a shard_map whose shards its format cannot hold"
                shards = self.dense([value], [variable], use)[0], spec, lambda part: part
            elif mesh.explicit_axes:
                shards = _resharded(shards[0], compat.type_of(variable).sharding), *shards[1:]
            prepared.append(shards)
        operands, specs, menders = zip(*prepared, strict=True)

        def body(*parts: Any) -> tuple[Any, ...]:
            arguments = [mend(part) for mend, part in zip(menders, parts, strict=True)]
            return tuple(self._inner(params["jaxpr"], arguments, "the result of a shard_map"))

        return shard_map_like(equation, body, specs, params["out_specs"])(*operands)

    def _barrier(self, equation: JaxprEqn, inputs: Values) -> Values:
        return jax.lax.optimization_barrier(inputs)

    def _device_put(self, equation: JaxprEqn, inputs: Values) -> Values:
        def put(value: Any, place: Any) -> Any:
            if is_view(value) and isinstance(place, NamedSharding):
                return _placed(value, place, jax.device_put).replace(origin=None)
            if place is None:
                return value
            # The stack that a layer came from may lie in other memory.
            return jax.device_put(
                matrix_views.restacked(value).replace(origin=None) if is_view(value) else value, place
            )

        return list(map(put, inputs, equation.params["devices"]))


def _placed(view: View, sharding: NamedSharding, place: Callable[[Any, Any], Any]) -> View:
    return matrix_views.constrained(
        view, sharding.spec, sharding.mesh, lambda leaf, spec: place(leaf, sharding.update(spec=spec))
    )


def _resharded(view: View, sharding: NamedSharding) -> View:
    return _placed(view, sharding, jax.reshard)


def _with_sharding(value: Any, sharding: Any) -> Any:
    if not isinstance(sharding, NamedSharding):
        return value
    place = jax.reshard if sharding.mesh.are_all_axes_explicit else jax.lax.with_sharding_constraint
    return _placed(value, sharding, place) if is_view(value) else place(value, sharding)


_RULES: dict[str, Callable[[Rerouter, JaxprEqn, Values], Values]] = {
    "jit": Rerouter._jit,
    "closed_call": Rerouter._call,
    "remat2": Rerouter._remat,
    "scan": Rerouter._scan,
    "while": Rerouter._while,
    "cond": Rerouter._cond,
    "custom_jvp_call": Rerouter._custom_derivative,
    "custom_vjp_call": Rerouter._custom_derivative,
    "shard_map": Rerouter._shard_map,
    "optimization_barrier": Rerouter._barrier,
    "device_put": Rerouter._device_put,
    "sharding_constraint": lambda _, equation, inputs: [
        _with_sharding(inputs[0], equation.params["sharding"])
    ],
    "reshard": lambda _, equation, inputs: [_resharded(inputs[0], equation.params["dst_sharding"])],
}
