"""A converted model shares no memory with its source, so changing or donating one leaves the other as it was."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from helpers import assert_trees_equal, normal, pruned

import jaxsparse
from jaxsparse import from_torch, prune_model, reformat_model, to_flax, to_torch

X = normal((2, 16))


def module():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(16, 16, rngs=rngs), nnx.LayerNorm(16, rngs=rngs), nnx.Dropout(0.0, rngs=rngs)
    return nnx.Sequential(*layers, jaxsparse.nnx.SemiSparseLinear(16, 8, rngs=rngs))


def variables():
    return nn.Sequential([nn.Dense(16), nn.LayerNorm(), jaxsparse.SemiSparseDense(8)]).init(
        jax.random.key(0), X
    )


def addresses(*trees):
    is_key = lambda leaf: jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    arrays = [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(trees)]
    return {a.ctypes.data if isinstance(a, np.ndarray) else a.unsafe_buffer_pointer() for a in arrays}


@pytest.mark.parametrize("make", [module, variables, lambda: {"w": pruned((16, 8)), "b": normal((8,))}])
@pytest.mark.parametrize("convert", [prune_model, reformat_model])
def test_pruned_and_reformatted_models(convert, make):
    source = make()
    assert not addresses(source) & addresses(convert(source))


@pytest.mark.parametrize("make", [module, variables])
def test_filled_models(make):
    weights, like = make(), make()
    assert not addresses(weights, like) & addresses(to_flax(weights, like))


def test_a_model_filled_from_numpy_does_not_follow_it():
    aligned = np.from_dlpack(jax.device_put(np.zeros(1024, np.float32), jax.devices("cpu")[0]))
    assert not addresses(aligned) & addresses(to_flax({"table": aligned}, {"table": jnp.ones(1024)}))


def test_exported_layers():
    layer, linen = jaxsparse.nnx.RuntimeSparseLinear(16, 8, rngs=nnx.Rngs(0)), jaxsparse.RuntimeSparseDense(8)
    assert not addresses(layer) & addresses(layer.export())
    dense = linen.init(jax.random.key(0), X)
    assert not addresses(dense) & addresses(linen.export(dense))


def test_torch_may_go_on_training(torch):
    theirs = torch.nn.Linear(16, 8)
    weights = from_torch(theirs)
    before = jax.tree.map(np.array, weights)
    for tensor in *theirs.parameters(), *to_torch(weights).values():
        tensor.data += 1
    assert_trees_equal(weights, before)
