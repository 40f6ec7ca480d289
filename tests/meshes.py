"""Meshes of eight CPU devices, and the collectives in a program compiled for one."""

import re

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_trees_close
from jax.sharding import AxisType

from jaxsparse import merge, shardings, split

KINDS = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
each_kind = pytest.mark.parametrize("kind", ["auto", "explicit"])

_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\(")


def mesh_of(kind, shape=(2, 4)):
    return jax.make_mesh(shape, ("data", "model"), KINDS[kind], devices=jax.devices("cpu"))


def collectives(compiled):
    """The arrays, such as "f32[4,8]", that each kind of collective gives."""
    found = {}
    for result, name in _COLLECTIVE.findall(compiled.as_text()):
        found.setdefault(name, []).extend(re.findall(r"\w+\[[\d,]*\]", result))
    return found


def run(fn, args, specs, mesh, tolerance=1e-5):
    """Checks the sharded result against that of one device. Returns it, and the collectives that it took."""
    args = jax.device_get(args)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(fn)(*args)
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, shardings(args, specs))
        compiled = jax.jit(fn).lower(*placed).compile()
        result = compiled(*placed)
    assert_trees_close(result, expected, tolerance)
    return result, collectives(compiled)


def with_gradients(fn):
    """Of every array and of every matrix's values. Its sum is never worked out, so needs no collective."""

    def both(*args):
        params, fixed = split(args)
        y, pull = jax.vjp(lambda params: fn(*merge(params, fixed)), params)
        return y, pull(jnp.cos(y))

    return both
