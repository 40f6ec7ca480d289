"""Runs a `shard_map` as one for each equation of its body, so that the body can be stopped half way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.sharding import PartitionSpec

from jaxsparse._src.core import compat
from jaxsparse._src.transform.interpreter import evaluate


class _Shards(NamedTuple):
    """Holds a value of the body. One that the body made has a new first axis, with each device's own."""

    array: Any
    spec: PartitionSpec
    is_stacked: bool = False

    def opened(self, shard: jax.Array) -> jax.Array:
        return shard[0] if self.is_stacked else shard


def shard_map_like(equation: core.JaxprEqn, body: Any, in_specs: Any, out_specs: Any) -> Any:
    params = equation.params
    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


def manual_axes(equation: core.JaxprEqn) -> tuple[Any, ...]:
    return tuple(
        axis for axis in equation.params["mesh"].axis_names if axis in equation.params["newly_manual_axes"]
    )


def in_pieces(jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
    """Runs the trace of a function from `jax.shard_map`."""
    return evaluate(jaxpr, arguments, _split)


def _split(equation: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    if equation.primitive.name != "shard_map":
        return compat.bind(equation, inputs)
    params, axes = equation.params, manual_axes(equation)
    body = compat.open_jaxpr(params["jaxpr"])[0]
    held = dict(zip(body.invars, map(_Shards, inputs, params["in_specs"]), strict=True))

    def mapped(fn: Any, atoms: Sequence[Any], specs: Sequence[PartitionSpec]) -> Any:
        given = [
            _Shards(atom.val, PartitionSpec()) if isinstance(atom, core.Literal) else held[atom]
            for atom in atoms
        ]

        def on_shards(*shards: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(fn(list(map(_Shards.opened, given, shards))))

        return shard_map_like(equation, on_shards, tuple(each.spec for each in given), tuple(specs))(
            *(each.array for each in given)
        )

    def spec_of(variable: Any) -> PartitionSpec:
        varying = compat.type_of(variable).mat.varying if params["check_vma"] else axes
        return PartitionSpec(tuple(axis for axis in axes if axis in varying) or None)

    for inner in body.eqns:
        specs = list(map(spec_of, inner.outvars))
        results = mapped(
            lambda shards, inner=inner: (jax.lax.expand_dims(y, [0]) for y in compat.bind(inner, shards)),
            inner.invars,
            specs,
        )
        held.update(
            zip(
                inner.outvars,
                (_Shards(*pair, True) for pair in zip(results, specs, strict=True)),
                strict=True,
            )
        )
    return [
        mapped(lambda shards: map(jax.numpy.asarray, shards), [atom], [spec])[0]
        for atom, spec in zip(body.outvars, params["out_specs"], strict=True)
    ]
