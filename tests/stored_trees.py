"""A tree with every kind of node that a file can hold. tests/data/version_1.safetensors holds it: never change it."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.core import FrozenDict

import jaxsparse
from jaxsparse._src.ops.conform import with_kernel_shape


@functools.cache
def every_kind():
    dense = jnp.asarray((np.arange(18 * 6) * 37 % 109 - 54).reshape(18, 6) / 8, jnp.float32)
    semi, blocks = jaxsparse.prune(dense.astype(jnp.bfloat16)), jaxsparse.prune(dense, (4, 4), 0.6)
    columns = jaxsparse.prune(dense.astype(jnp.float16), "unstructured", 0.8)
    scale = jnp.arange(6.0)[None] / 4
    return {
        "matrices": {
            "semi": semi,
            "semi.T": semi.T,
            "heads": with_kernel_shape(semi, (18, 2, 3)),
            "block": blocks,
            "block.T": blocks.T,
            "stack": jaxsparse.stack([blocks, jaxsparse.prune(dense, (4, 4), 0.9)]),
            "csc": columns,
            "csr": columns.T.with_transpose(),
            "int8": jaxsparse.Quantized(semi.astype(jnp.int8), scale, dtype=jnp.bfloat16, activations=True),
            "fp8": jaxsparse.Quantized(columns.astype(jnp.float8_e4m3fn), scale).T,
        },
        "split": jaxsparse.split({"w": blocks}),
        "arrays": [
            jnp.array([np.nan, -0.0, np.inf], jnp.bfloat16),
            jnp.zeros((0, 3), bool),
            jnp.array([-3, 2], jnp.int4),
            np.array(2**40 + 1),
            np.array([0.1 + 2j]),
            jax.random.wrap_key_data(jnp.array([1, 2], jnp.uint32)),
        ],
        "python": (None, True, 7, 0.1, float("-inf"), 1j, "tëxt\n", [], {}),
        "keys": [{3: dense[0], -1: 1}, {("a", 0): 1}, {"a/b": dense[1], "a": {"b": dense[2]}, "": dense[3]}],
        "containers": [
            collections.OrderedDict(z=1, a=2),
            FrozenDict(a={"b": dense[4]}),
            optax.ScaleByScheduleState(jnp.int32(5)),
        ],
        "__metadata__": dense[5],
    }
