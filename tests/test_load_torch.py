"""load_torch on files that torch and safetensors really write."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, pruned, wide
from safetensors.numpy import save_file

from jaxsparse import SemiSparse, load_torch

WEIGHTS = {
    "fc.weight": np.ascontiguousarray(pruned((40, 12)).T),
    "fc.bias": normal((12,)),
    "head.weight": normal((3, 12)),
}


def assert_loaded(loaded, expected=WEIGHTS, sparse=("fc.weight",)):
    assert sorted(loaded) == sorted(expected)
    for name, weight in loaded.items():
        assert isinstance(weight, SemiSparse) == (name in sparse)
        assert weight.dtype == expected[name].dtype
        np.testing.assert_array_equal(
            wide(weight.to_dense() if name in sparse else weight), wide(expected[name])
        )


@pytest.fixture
def state(torch):
    return {name: torch.tensor(weight) for name, weight in WEIGHTS.items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_safetensors_needs_no_torch(dtype, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    weights = {name: weight.astype(jnp.dtype(dtype)) for name, weight in WEIGHTS.items()}
    save_file(weights, tmp_path / "any.name")
    assert_loaded(load_torch(tmp_path / "any.name"), weights)
    assert_loaded(load_torch(str(tmp_path / "any.name"), compress=False), weights, sparse=())


def test_device(tmp_path):
    save_file(WEIGHTS, tmp_path / "w.safetensors")
    device = jax.devices("cpu")[1]
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(load_torch(tmp_path, device=device)))


def test_what_is_not_pruned_or_would_grow_stays_dense(tmp_path):
    weights = {
        "zeros": np.zeros((8, 32), np.float32),
        "narrow": normal((8, 2)),
        "conv": pruned((2, 16, 16)),
        "ids": np.eye(16, dtype=np.int32),
        "scalar": normal(()),
    }
    save_file(weights, tmp_path / "w")
    assert_loaded(load_torch(tmp_path / "w"), weights, sparse=())


def test_narrowing_to_32_bits_warns(tmp_path):
    save_file({"steps": np.array([7]), "w": normal((3,), "float64")}, tmp_path / "w")
    with pytest.warns(UserWarning, match="1 tensors, such as 'w'"):
        load_torch(tmp_path / "w")


def test_shards(tmp_path):
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(WEIGHTS)}
    for file in set(files.values()):
        save_file({name: WEIGHTS[name] for name in files if files[name] == file}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")
    assert_loaded(load_torch(tmp_path))
    for change, error, message in [
        ({"extra": "part-0.safetensors"}, ValueError, "does not hold it"),
        ({"extra": "gone.safetensors"}, FileNotFoundError, "'gone.safetensors', which is missing"),
        ({"extra": "../part-0.safetensors"}, ValueError, "not the name of a shard"),
    ]:
        index.write_text(json.dumps({"weight_map": files | change}))
        with pytest.raises(error, match=message):
            load_torch(tmp_path)
    index.write_text("{}")
    with pytest.raises(ValueError, match="no index of shards"):
        load_torch(tmp_path)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {f"module._orig_mod.{name}": tensor for name, tensor in state.items()},
        lambda state: {
            "epoch": 3,
            "loss": state["fc.bias"][0],
            "model_state_dict": state,
            "optimizer": {"state": {0: state}},
        },
        lambda state: {"net": state, "epoch": 3},
        lambda state: {name: tensor.t().contiguous().t().requires_grad_() for name, tensor in state.items()},
        lambda state: state | {"fc.__weight_mma_mask": state["fc.weight"] != 0},
    ],
    ids=["plain", "wrappers", "checkpoint", "own key", "strides", "asp"],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_pickles_as_users_save_them(wrap, zipped, state, torch, tmp_path):
    torch.save(wrap(state), tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    assert_loaded(load_torch(tmp_path / "w.pt"))


def test_a_bfloat16_pickle(state, torch, tmp_path):
    torch.save({name: tensor.bfloat16() for name, tensor in state.items()}, tmp_path / "pytorch_model.bin")
    assert_loaded(
        load_torch(tmp_path), {name: weight.astype(jnp.bfloat16) for name, weight in WEIGHTS.items()}
    )


def test_a_mask_that_was_never_removed_is_applied(state, torch, tmp_path):
    from torch.nn.utils import prune

    layer = prune.custom_from_mask(torch.nn.Linear(40, 12, bias=False), "weight", state["fc.weight"] != 0)
    torch.save(layer.state_dict(), tmp_path / "w.pt")
    assert_loaded(load_torch(tmp_path / "w.pt"), {"weight": layer.weight.detach().numpy()}, ["weight"])


def test_tied_names_come_back(tmp_path):
    save_file(WEIGHTS, tmp_path / "w", metadata={"tied.weight": "head.weight", "format": "pt"})
    assert_loaded(load_torch(tmp_path / "w"), WEIGHTS | {"tied.weight": WEIGHTS["head.weight"]})


@pytest.mark.parametrize("conv1d", [True, False])
def test_gpt2_weights_become_out_by_in(conv1d, tmp_path):
    weights = {"h.0.attn.c_attn.weight": pruned((16, 48)).T, "h.0.attn.c_proj.weight": pruned((16, 16)).T}
    save_file(
        {name: np.ascontiguousarray(w.T if conv1d else w) for name, w in weights.items()}, tmp_path / "w"
    )
    assert_loaded(load_torch(tmp_path / "w"), weights, weights)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda torch, state: torch.nn.Linear(2, 2), r"torch.nn.modules.linear.Linear.*state_dict\(\)"),
        (lambda torch, state: state["fc.bias"], "holds a Tensor, not a state dict"),
        (lambda torch, state: {"epoch": 1}, "holds no tensors"),
        (lambda torch, state: {"generator": state, "critic": state}, "several sets of tensors"),
        (lambda torch, state: {"w": state["fc.weight"].to_sparse()}, "'w' is torch.sparse_coo"),
        (lambda torch, state: {"fc.parametrizations.weight.original": state["fc.weight"]}, "squash_mask"),
        (lambda torch, state: state | {"fc.weight_scale": state["fc.bias"]}, "packed or quantised"),
        (lambda torch, state: {"w_orig": state["fc.weight"], "w_mask": state["fc.bias"]}, "its mask has"),
    ],
)
def test_pickles_that_cannot_be_loaded_say_why(make, message, state, torch, tmp_path):
    torch.save(make(torch, state), tmp_path / "w.pt")
    with pytest.raises(ValueError, match=rf"w\.pt.*{message}"):
        load_torch(tmp_path / "w.pt")


def test_a_cut_pickle_and_a_pickle_without_torch(state, torch, tmp_path, monkeypatch):
    path = tmp_path / "w.pt"
    torch.save(state, path)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(ValueError, match="damaged or truncated"):
        load_torch(path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"\[torch\] extra"):
        load_torch(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5], "damaged or truncated"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><html>", "neither a safetensors file"),
    ],
)
def test_damaged_files_say_why(damage, message, tmp_path):
    path = tmp_path / "w.safetensors"
    save_file(WEIGHTS, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"w\.safetensors.*{message}"):
        load_torch(path)


def test_a_folder_without_a_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="holds none of"):
        load_torch(tmp_path)
