"""Traces a model again as one flat program, which returns the inputs of the products with some of its weights.

Calls, scans and branches that use those weights are opened, so that the program can be run one layer at a time.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jaxsparse._src.core import compat, sharding
from jaxsparse._src.core.dense_weights import Roles
from jaxsparse._src.core.diagnostics import is_traced
from jaxsparse._src.transform import records, shard_maps
from jaxsparse._src.transform.contractions import Contraction, by_row
from jaxsparse._src.transform.interpreter import Values
from jaxsparse._src.transform.observer import CALLS, PLACEMENTS, Observer
from jaxsparse._src.transform.records import Record
from jaxsparse._src.transform.views import View, followed, is_view

_FOLDED = 1024  # integers, up to which a constant is computed at once, since it may index a stack
# A weight that is normalised, masked or rounded by these on its way to a product still has that product's inputs.
_RESCALINGS = "mul", "div", "add", "sub", "round", "clamp", "max", "min", "select_n"


def unrolled(
    jaxpr: Any, weights: Mapping[str, Any], wanted: Mapping[str, Roles], diagonal: bool
) -> tuple[Any, list[Record]]:
    """Takes a jaxpr as `find` does. Returns one with the same arguments, whose results are the records' leaves."""

    def flat(*arguments: Any) -> list[Record]:
        views = [View.of(array, name, array.shape) for name, array in zip(weights, arguments, strict=False)]
        unroller = _Unroller(weights, wanted, diagonal)
        unroller.run(jaxpr, [*views, *arguments[len(views) :]])
        for name in unroller.misfits.keys() - {record.name for record in unroller.records}:
            taken = (
                "[out, in]"
                if wanted[name].is_transpose
                else f"a weight whose inputs are the axes {wanted[name].inputs}"
            )
            raise ValueError(
                f"prune_model: {name!r} is taken for {taken}, but the product at {unroller.misfits[name]} sums over "
                "other axes. Pass apply= and data=, from which the axes are learnt, or leave it out with where=."
            )
        return unroller.records

    types = map(compat.type_of, compat.open_jaxpr(jaxpr)[0].invars)
    return jax.make_jaxpr(flat, return_shape=True)(*types)


def _arrays(values: Values) -> list[Any]:
    return [value.source if is_view(value) else value for value in values]


def _varying(array: jax.Array) -> jax.Array:
    """Makes an array differ between all the devices of any `shard_map` around it."""
    missing = set(jax.sharding.get_abstract_mesh().manual_axes) - jax.typeof(array).mat.varying
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def _layer(stack: Any, i: int, axis: int = 0) -> Any:
    """Slices by an operand, where `stack[i]` would have a parameter, so that all layers have the same equations."""
    with (
        contextlib.nullcontext()
        if is_traced(stack) or stack.size > _FOLDED
        else jax.ensure_compile_time_eval()
    ):
        return jax.lax.dynamic_index_in_dim(stack, np.int32(i), axis, False, allow_negative_indices=False)


class _Unroller(Observer):
    """The `source` of each view is the array that the view shows."""

    def __init__(
        self,
        weights: Mapping[str, Any],
        wanted: Mapping[str, Roles],
        diagonal: bool,
        callers: Sequence[JaxprEqn] = (),
    ) -> None:
        super().__init__(weights, callers)
        self.records: list[Record] = []
        self.misfits: dict[str, str] = {}  # the line of a product that sums over other axes, by weight
        self._wanted, self._diagonal = wanted, diagonal
        self._made: dict[Any, tuple[Any, Any]] = {}  # so that weights with one input share its statistics

    def _is_wanted(self, value: Any) -> bool:
        return is_view(value) and value.label.name in self._wanted

    def _once(self, operand: Any, key: Any, make: Any) -> Any:
        if (id(operand), key) not in self._made:
            self._made[id(operand), key] = operand, make()
        return self._made[id(operand), key][1]

    def step(self, equation: JaxprEqn, inputs: Values) -> Values:
        name = equation.primitive.name
        if name == "optimization_barrier":
            return inputs
        if any(map(is_view, inputs)):
            views: Any = inputs if name in PLACEMENTS else followed(equation, inputs)
            if views:
                arrays = self._moved(equation, _arrays(inputs))
                return [
                    view.replace(source=y) if is_view(view) else y
                    for view, y in zip(views, arrays, strict=True)
                ]
        if any(map(self._is_wanted, inputs)):
            if name in CALLS:
                return self.run(equation.params[CALLS[name]], inputs)
            if name in ("scan", "while", "cond", "shard_map"):
                return getattr(self, f"_{name}")(equation, inputs)
            wanted = [value if self._is_wanted(value) else _arrays([value])[0] for value in inputs]
            view = next(filter(is_view, wanted))
            if name in _RESCALINGS and view.shape == compat.type_of(equation.outvars[0]).shape:
                return [view.replace(source=compat.bind(equation, _arrays(inputs))[0])]
            if (contraction := self.contraction(equation, wanted)) and not self.is_in_backward_pass():
                return self.product(equation, _arrays(inputs), contraction)
        return self.other(equation, _arrays(inputs))

    def _moved(self, equation: JaxprEqn, arrays: Values) -> Values:
        name, params = equation.primitive.name, equation.params
        if name == "unstack":
            return [_layer(arrays[0], i, params["axis"]) for i in range(len(equation.outvars))]
        if name == "slice" and params["strides"] is None:
            starts, shape = map(np.int32, params["start_indices"]), compat.type_of(equation.outvars[0]).shape
            return [jax.lax.dynamic_slice(arrays[0], list(starts), shape, allow_negative_indices=False)]
        return compat.bind(equation, arrays)

    def product(self, equation: JaxprEqn, inputs: Values, contraction: Contraction) -> Values:
        if contraction.group_sizes is not None:
            contraction = by_row(contraction, compat.type_of(equation.outvars[0]).shape[0])
        view, x = contraction.weight, inputs[1 - contraction.side]
        name, roles = view.label.name, self._wanted[view.label.name]
        if not records.fits(contraction, roles):
            self.misfits.setdefault(name, self.line())
            return compat.bind(equation, inputs)
        # What `arranged` reads, but for the sizes of the outputs.
        dims = tuple(tuple(factor for factor in dim if factor.axis not in roles.outputs) for dim in view.dims)
        key = dims, view.shards, roles[:2], *contraction[2:4], contraction.prepare
        rows = self._once(x, key, lambda: records.arranged(contraction, roles, x))
        self.records.append(Record(name, rows, *records.numbers_of(view, roles), is_routed=bool(view.picks)))
        return compat.bind(equation, inputs)

    def other(self, equation: JaxprEqn, inputs: Values) -> Values:
        if equation.primitive.name == "convert_element_type" and is_traced(*inputs):
            return self._once(
                inputs[0], tuple(equation.params.values()), lambda: compat.bind(equation, inputs)
            )
        types = map(compat.type_of, equation.outvars)
        folds = not (
            equation.effects or is_traced(*inputs) or jax.sharding.get_abstract_mesh().manual_axes
        ) and all(
            (jnp.issubdtype(each.dtype, jnp.integer) or each.dtype == bool) and each.size <= _FOLDED
            for each in types
        )
        with jax.ensure_compile_time_eval() if folds else contextlib.nullcontext():
            return compat.bind(equation, inputs)

    def _inner(self, jaxpr: Any, arguments: Values) -> tuple[list[Any], list[Record]]:
        inner = _Unroller(self.weights, self._wanted, self._diagonal, self.callers)
        inner.misfits = self.misfits
        return _arrays(inner.run(jaxpr, arguments)), inner.records

    def _scan(self, equation: JaxprEqn, inputs: Values) -> Values:
        params, (first, last) = equation.params, compat.scan_carry(equation)
        if not params["length"]:
            return self.other(equation, _arrays(inputs))

        def layer(stack: Any, i: int) -> Any:
            if not is_view(stack):
                return _layer(stack, i)
            array, part = _layer(stack.source, i), stack.sliced(0, i, 1)
            return part.replace(source=array, dims=part.dims[1:]) if part else array

        carry, stacked, step = inputs[first:last], [], -1 if params["reverse"] else 1
        for i in range(params["length"])[::step]:
            results = self.run(
                params["jaxpr"], [*inputs[:first], *carry, *(layer(xs, i) for xs in inputs[last:])]
            )
            carry = results[: len(carry)]
            stacked.append(_arrays(results[len(carry) :]))
        return [*carry, *(jnp.stack(each) for each in zip(*stacked[::step], strict=True))]

    def _cond(self, equation: JaxprEqn, inputs: Values) -> Values:
        """Runs every branch, and counts the inputs of the one that is taken."""
        branches, index = equation.params["branches"], inputs[0]
        if platforms := equation.params.get("branches_platforms"):
            here = jax.devices()[0].client.platform_version.split()[0], jax.default_backend()
            index = next(i for i, names in enumerate(platforms) if not names or set(names) & set(here))
        if not is_traced(index):
            return self.run(branches[int(index)], inputs[1:])
        results = []
        for i, branch in enumerate(branches):
            arrays, made = self._inner(branch, inputs[1:])
            results.append(arrays)
            self.records += [record.only_if(index == i) for record in made]
        return [jax.lax.select_n(index, *map(jnp.asarray, each)) for each in zip(*results, strict=True)]

    def _while(self, equation: JaxprEqn, inputs: Values) -> Values:
        """A loop of unknown length cannot be opened. So a copy of it sums up the statistics of all its weights."""
        params = equation.params
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        turn, start = inputs[first:last], _arrays(inputs[last:])

        def zeros(record: Record) -> tuple[jax.Array, jax.Array]:
            shape = getattr(self.weights[record.name], "shape", ())
            count = math.prod(shape[axis] for axis in self._wanted[record.name].batch)
            sums = jax.eval_shape(self._sums, record)
            return _varying(jnp.zeros((count, *sums.shape[1:]), sums.dtype)), _varying(jnp.zeros(count, bool))

        def body(state: Any) -> Any:
            (carry, made), totals = self._inner(params["body_jaxpr"], [*turn, *state[0]]), dict(state[1])
            for record in made:
                sums, is_seen = totals[record.name]
                totals[record.name] = (
                    sums.at[record.numbers].add(self._sums(record).astype(sums.dtype), mode="drop"),
                    is_seen.at[record.numbers].set(True, mode="drop"),
                )
            return carry, totals

        kinds = jax.eval_shape(lambda: self._inner(params["body_jaxpr"], [*turn, *start])[1])
        _, totals = jax.lax.while_loop(
            lambda state: self._inner(params["cond_jaxpr"], [*inputs[:first], *state[0]])[0][0],
            body,
            (start, {record.name: zeros(record) for record in kinds}),
        )
        for name in dict.fromkeys(record.name for record in kinds):
            sums, is_seen = totals[name]
            every = np.arange(len(sums), dtype=np.int32)
            self.records.append(
                Record(
                    name,
                    sums,
                    every,
                    tuple(every.tolist()),
                    True,
                    any(record.is_routed for record in kinds if record.name == name),
                ).only_if(is_seen)
            )
        return self.other(equation, _arrays(inputs))

    def _sums(self, record: Record) -> jax.Array:
        return record.x if record.is_summed else records.statistics(record.x, self._diagonal)

    def _shard_map(self, equation: JaxprEqn, inputs: Values) -> Values:
        """Each device's inputs come out as if they were those of another matrix, with the same number."""
        params, axes = equation.params, shard_maps.manual_axes(equation)
        views = [
            is_view(value) and value.on_one_device(spec, params["mesh"])
            for value, spec in zip(inputs, params["in_specs"], strict=True)
        ]

        def body(*shards: Any) -> tuple[tuple[Any, ...], list[Record]]:
            arguments = [
                view.replace(source=shard) if view else shard
                for view, shard in zip(views, shards, strict=True)
            ]
            results, made = self._inner(params["jaxpr"], arguments)
            return tuple(results), jax.tree.map(_varying, [record.spread() for record in made])

        mapped = shard_maps.shard_map_like(
            equation, body, params["in_specs"], (params["out_specs"], PartitionSpec(axes))
        )
        jaxpr, shapes = jax.make_jaxpr(mapped, return_shape=True)(*_arrays(inputs))
        results, made = jax.tree.unflatten(
            jax.tree.structure(shapes), shard_maps.in_pieces(jaxpr, _arrays(inputs))
        )
        self.records += jax.tree.map(lambda leaf: sharding.replicate(leaf, 0), made)
        return results
