"""Workarounds for JAX: for what differs between its versions, and for what it offers only in a roundabout way."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.interpreters import partial_eval
from jax.sharding import Mesh

from jaxsparse._src.core.sharding import Axes

# These parameters of an equation hold derivative rules, which are made anew at every trace.
DERIVATIVE_PARAMETERS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")


def open_jaxpr(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> tuple[core.Jaxpr, Sequence[Any]]:
    """Returns a jaxpr and its constants. Older versions of JAX have a separate class for one that has constants."""
    return jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr, getattr(jaxpr, "consts", ())


def register_dead_code_rule(primitive: core.Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """Registers `rule(used, equation)`. Newer versions of JAX pass another argument between those two."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


@functools.cache
def callback_effects() -> Any:
    """Returns the effects of `jax.debug.callback`, which JAX does not export."""
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def spec_on(mesh: Mesh, array: Any) -> list[Axes]:
    """Returns the axes that shard each dimension. JAX's own reading fails where XLA has used only part of an axis."""
    spec: list[dict[str, int]] = [{} for _ in array.shape]
    if array.sharding is not None:
        shards = array.sharding.devices_indices_map((mesh.size,) * len(spec))
        for dim, steps in enumerate(spec):
            starts = np.reshape(
                [shards[device][dim].start or 0 for device in mesh.devices.flat], mesh.axis_sizes
            )
            for i, axis in enumerate(mesh.axis_names):
                if len(step := np.unique(np.diff(starts, axis=i))) == 1 and step[0] > 0:
                    steps[axis] = step[0]
    return [tuple(sorted(steps, key=steps.__getitem__, reverse=True)) for steps in spec]


class _Marker(tuple[Any, ...]):
    def __repr__(self) -> str:
        return "..."


def _marker() -> _Marker:
    fn = custom_partitioning(lambda x: x)
    fn.def_partition(None, sharding_rule="i -> i")
    return _Marker([jax.make_jaxpr(fn)(jax.ShapeDtypeStruct((1,), np.float32))])


# JAX tells a lowering its devices only if it finds `custom_partitioning` in the program, so each equation shows it one.
PARTITIONING_MARKER = _marker()
