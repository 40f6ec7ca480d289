"""Workarounds for JAX: for what differs between its versions, and for what it offers only in a roundabout way."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.sharding import Mesh

from jaxsparse._src.core.sharding import Axes

# These parameters of an equation hold derivative rules, which are made anew at every trace.
DERIVATIVE_PARAMETERS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")


def open_jaxpr(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> tuple[core.Jaxpr, Sequence[Any]]:
    """Returns a jaxpr and its constants. Older versions of JAX have a separate class for one that has constants."""
    return jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr, getattr(jaxpr, "consts", ())


def type_of(atom: Any) -> Any:
    """Returns the type of a jaxpr's variable or literal, which JAX's annotations do not know to be an array's."""
    return atom.aval


def bind(equation: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Runs an equation on other inputs."""
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def scan_carry(equation: core.JaxprEqn) -> tuple[int, int]:
    """Returns where a scan's carry starts and ends among its inputs. Newer versions of JAX keep a tree of them."""
    params = equation.params
    constants, carry, *_ = (
        map(len, params["ft_in"].unpack())
        if "ft_in" in params
        else (params["num_consts"], params["num_carry"])
    )
    return constants, constants + carry


def is_jnp_converting() -> bool:
    """Whether the caller's caller is `jax.numpy`, about to take an object for an array.

    It asks for `__jax_array__`, but so do the operators, which a matrix needs to defer to its own.
    """
    return sys._getframe(2).f_globals.get("__name__") in ("jax._src.numpy.util", "jax._src.numpy.einsum")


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
