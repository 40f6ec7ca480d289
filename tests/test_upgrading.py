"""The changelog's way to restore Orbax checkpoints that hold the formats which version 0.1.0 chose."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import assert_trees_close, assert_trees_equal, normal
from safetensors.numpy import save_file

import jaxsparse
from jaxsparse import CSC, CSR, Bitmap, BlockSparse, Quantized, SemiSparse, load_torch, prune, reformat_model

ROOT = Path(__file__).parents[1]


@pytest.fixture
def restored(tmp_path):
    """Saves a tree, and restores it into the target that `make` builds with the changelog's functions."""

    def restore(old, make):
        names = {"folder": tmp_path / "old"}
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(names["folder"], old)
            checkpointer.wait_until_finished()
            exec(re.search(r"```py\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL)[1], names)
            return checkpointer.restore(names["folder"], make(names))

    return restore


def zeros_at(*pattern, seed=0, shape=(64, 64)):
    return prune(jax.random.normal(jax.random.key(seed), shape), *pattern).to_dense()


def test_a_model(restored):
    old_formats = {
        ("2:4",): SemiSparse.from_dense,
        ("1:4",): CSC.from_dense,
        ("unstructured", 0.5): lambda w: None,
        ("unstructured", 0.92): CSC.from_dense,
        ((8, 8), 0.8): lambda w: BlockSparse.from_dense(w, (8, 8)),
    }

    def layers(seed):
        for pattern in old_formats:
            layer = nnx.Linear(64, 64, rngs=nnx.Rngs(seed))
            layer.kernel[...] = zeros_at(*pattern, seed=seed)
            yield layer

    old = nnx.Sequential(*map(reformat_model, layers(0), old_formats.values()))
    state = restored(
        nnx.state(old), lambda names: nnx.state(reformat_model(nnx.Sequential(*layers(7)), names["as_saved"]))
    )
    assert_trees_equal(state, nnx.state(old))
    new = reformat_model(jaxsparse.to_dense_model(nnx.merge(nnx.graphdef(old), state)))
    assert [type(layer.matrix) for layer in new.layers] == [
        SemiSparse,
        SemiSparse,
        Bitmap,
        Bitmap,
        BlockSparse,
    ]
    assert_trees_close(new(normal((3, 64))), old(normal((3, 64))))


def test_a_plain_tree(restored):
    pruned = {
        "weight": zeros_at("2:4"),
        "stack": zeros_at("unstructured", 0.8, shape=(2, 64, 32)),
        "bias": jnp.ones(64),
    }
    old = pruned | {
        "weight": SemiSparse.from_dense(pruned["weight"]),
        "stack": CSC.from_dense(pruned["stack"]),
    }
    assert_trees_equal(restored(old, lambda names: jax.tree.map(names["leaf_as_saved"], pruned)), old)


def from_torch_file(path):
    return lambda names: {key: names["leaf_as_saved"](w) for key, w in load_torch(path).items()}


def test_torch_weights_that_are_now_bitmaps(restored, tmp_path):
    half, few = (np.asarray(zeros_at("unstructured", amount)) for amount in (0.4, 0.7))
    codes, scale = (few * 30).astype(np.int8), np.ones((64, 1), np.float32)
    tensors = {"a.weight": half, "b.weight": few, "c.weight": codes, "c.weight_scale": scale}
    save_file(tensors, path := tmp_path / "model.safetensors")
    old = {
        "a.weight": jnp.asarray(half),
        "b.weight": CSR.from_dense(few),
        "c.weight": Quantized(CSR.from_dense(codes), scale),
    }
    assert_trees_equal(restored(old, from_torch_file(path)), old)


@pytest.mark.parametrize("name", ["ct_marlin24_group", "ct_marlin24_channel"])
def test_torch_weights_that_now_stay_in_4_bits(name, restored):
    def widened(w):
        return w.dequantize() if w.group_size else Quantized(w.matrix, w.scale)

    path = ROOT / f"tests/data/torch/{name}.safetensors"
    old = {key: widened(w) if isinstance(w, Quantized) else w for key, w in load_torch(path).items()}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(old)} <= {"float32", "float16", "int8", "uint16"}
    assert_trees_equal(restored(old, from_torch_file(path)), old)
