"""load_torch on files that torch and safetensors really write."""

import argparse
import collections
import datetime
import json
import subprocess
import sys
import zipfile
from pathlib import Path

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
    with pytest.warns(UserWarning, match="'w' was changed when cut"):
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
        ({"extra": "gone.safetensors"}, FileNotFoundError, "'extra' in the shard 'gone.safetensors', which"),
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
        lambda state: {
            "mine": {"best": state},
            "opt": {"state": {0: state}, "param_groups": []},
            "loss": state["fc.bias"][0],
        },
        lambda state: {
            "model": state,
            "args": argparse.Namespace(out=Path("runs"), sizes=range(3)),
            "best": np.float64(0.9),
            "history": collections.defaultdict(list, loss=np.ones(3)),
            "time": datetime.datetime(2020, 1, 1),
        },
        lambda state: {name: tensor.t().contiguous().t().requires_grad_() for name, tensor in state.items()},
        lambda state: state | {"fc.__weight_mma_mask": state["fc.weight"] != 0},
    ],
    ids=["plain", "wrappers", "checkpoint", "own key", "settings", "strides", "asp"],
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


def test_a_sparsifiers_masks_are_found_beside_the_model(torch, tmp_path):
    from torch.ao.pruning import WeightNormSparsifier

    model, sparsifier = (
        torch.nn.Sequential(torch.nn.Linear(32, 4, bias=False)),
        WeightNormSparsifier(1.0, (1, 4), 2),
    )
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    sparsifier.step()
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"model": state, "pruning": sparsifier.state_dict()}, tmp_path / "w.pt")
    assert_loaded(load_torch(tmp_path / "w.pt"), {"0.weight": model[0].weight.detach().numpy()}, ["0.weight"])


def test_a_users_own_mask_must_be_zeros_and_ones(tmp_path):
    weight, stem = WEIGHTS["fc.weight"], "fc.parametrizations.weight"
    original = {f"{stem}.original": np.where(weight != 0, weight, 5)}
    save_file(original | {f"{stem}.0.mask": (weight != 0).astype("float32")}, tmp_path / "w")
    assert_loaded(load_torch(tmp_path / "w"), {"fc.weight": weight})
    save_file(original | {f"{stem}.0.mask": weight}, tmp_path / "w")
    with pytest.raises(ValueError, match=r"'fc\.weight': its mask holds more than 0 and 1"):
        load_torch(tmp_path / "w")


def test_a_pickle_runs_no_code(torch, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for zipped in True, False:
        torch.save({"w": Trap()}, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
        with pytest.raises(ValueError, match="open', which is unknown code"):
            load_torch(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_that_was_zipped_again_under_another_name(state, torch, tmp_path):
    torch.save(state | {"tied": state["fc.weight"]}, tmp_path / "w.pt")
    path = tmp_path / "w.safetensors"
    with zipfile.ZipFile(tmp_path / "w.pt") as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for loaded in load_torch(path), load_torch(tmp_path / "w.pt"):
        assert loaded.pop("tied") is loaded["fc.weight"]
        assert_loaded(loaded)


PEAK = """
import re, sys, jax, jaxsparse
if sys.argv[2] == "pickle":
    import torch
jax.device_put(0)
memory = lambda field: 1024 * int(re.findall(field + r":\\s*(\\d+)", open("/proc/self/status").read())[0])
before = memory("VmRSS")
weights = jaxsparse.load_torch(sys.argv[1])
print(memory("VmHWM") - before - sum(weight.nbytes for weight in weights.values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["safetensors", "pickle"])
def test_memory_stays_under_the_result_and_three_tensors(kind, tmp_path, monkeypatch):
    tiles = pruned((512, 512)).T, normal((512, 512)) * (normal((512, 512), seed=1) > 1), normal((512, 512))
    weights = {str(i): np.ascontiguousarray(np.tile(tiles[i % 3], (4, 8))) for i in range(12)}
    if kind == "pickle":
        torch = pytest.importorskip("torch")
        torch.save({name: torch.from_numpy(weight) for name, weight in weights.items()}, tmp_path / "w")
    else:
        save_file(weights, tmp_path / "w")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert (
        int(subprocess.check_output([sys.executable, "-c", PEAK, tmp_path / "w", kind]))
        < 3 * weights["0"].nbytes
    )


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


def test_a_square_conv1d_weight_is_known_by_the_config(tmp_path):
    save_file({"attn.c_proj.weight": pruned((16, 16))}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}', encoding="utf-16")
    assert_loaded(load_torch(tmp_path), {"attn.c_proj.weight": pruned((16, 16)).T}, ["attn.c_proj.weight"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda torch, state: torch.nn.Linear(2, 2), r"torch.nn.modules.linear.Linear.*state_dict\(\)"),
        (lambda torch, state: state["fc.bias"], "holds a Tensor, not a state dict"),
        (lambda torch, state: {"epoch": 1}, "holds no tensors"),
        (lambda torch, state: {"generator": state, "critic": state}, "several sets of tensors"),
        (lambda torch, state: state | {"more": {"deep": state}}, "several sets of tensors"),
        (lambda torch, state: state | {"hook": print}, "'print', which is unknown code"),
        (
            lambda torch, state: {"fc.parametrizations.weight.original0": state["fc.bias"]},
            "other than a mask",
        ),
        (lambda torch, state: {"fc.parametrizations.weight.original": state["fc.weight"]}, "squash_mask"),
        (
            lambda torch, state: state | {"fc._packed_params._packed_params": (state["fc.bias"],)},
            "cannot decode",
        ),
        (lambda torch, state: {"w_orig": state["fc.weight"], "w_mask": state["fc.bias"]}, "its mask is"),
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
