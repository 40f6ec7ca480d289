"""`load_torch` gives the weights that the model computed with, or says why it cannot tell what they were."""

import argparse
import json
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import as_dense, normal, pruned
from safetensors.numpy import save_file

import jaxsparse
from jaxsparse import from_torch, load_torch
from jaxsparse._src.torch.load_torch import Reader

pytestmark = pytest.mark.filterwarnings("ignore:.*multiplied out to float32")

CODES = np.ascontiguousarray(np.round(pruned((192, 16)).T * 3))


@pytest.fixture
def load(tmp_path):
    def load(tensors, config=None):
        save_file(
            {name: np.ascontiguousarray(t) for name, t in tensors.items()}, tmp_path / "model.safetensors"
        )
        (tmp_path / "config.json").write_text(json.dumps(config or {}))
        return {name: as_dense(weight) for name, weight in load_torch(tmp_path).items()}

    return load


def scheme(**weights):
    return {"quantization_config": {"config_groups": {"group_0": {"weights": weights}}}}


@pytest.mark.parametrize(
    ("shape", "bias", "model_type", "conv1d"),
    [
        ((16, 36), None, "gpt2", True),
        ((16, 12), None, "gpt2", True),
        ((16, 48), None, "gpt_bigcode", False),
        ((16, 36), 36, None, True),
        ((16, 36), 36, "someone_elses", True),
        ((16, 48), 16, None, False),
    ],
)
def test_the_config_and_the_biases_overrule_shapes(shape, bias, model_type, conv1d, load):
    saved = {"h.0.attn.c_attn.weight": normal(shape), "h.0.attn.c_proj.weight": normal((16, 16))}
    biases = {"h.0.attn.c_attn.bias": normal((bias,))} if bias else {}
    loaded = load(saved | biases, {"model_type": model_type})
    for name, w in saved.items():
        np.testing.assert_array_equal(loaded[name], w.T if conv1d else w)


def test_a_conv1d_that_nothing_settles_is_refused(load):
    with pytest.raises(ValueError, match="its shape does not say which"):
        load({"h.0.attn.c_attn.weight": normal((16, 36))})


def test_mxfp8_scales_are_exponents(load):
    exponents = np.arange(120, 126, dtype=np.uint8) + np.zeros((16, 1), np.uint8)
    saved = {"fc.weight": CODES.astype(jnp.float8_e4m3fn), "fc.weight_scale": exponents}
    expected = CODES * 2.0 ** (exponents.repeat(32, 1) - 127.0)
    for config in None, scheme(group_size=32):
        np.testing.assert_array_equal(load(saved, config)["fc.weight"], expected)


@pytest.mark.parametrize(
    "config",
    [
        scheme(block_structure=[12, 128]),
        scheme(block_structure="12x128"),
        {"quantization_config": {"weight_block_size": [12, 128]}},
    ],
)
def test_blocks_of_scales_follow_the_config(config, load):
    scale = normal((2, 2))
    saved = {"fc.weight": CODES.astype(np.int8), "fc.weight_scale": scale}
    np.testing.assert_array_equal(
        load(saved, config)["fc.weight"], CODES * scale.repeat(12, 0).repeat(128, 1)[:16, :192]
    )
    with pytest.raises(ValueError, match="2 scales do not divide 192 entries in just one way"):
        load(saved)
    with pytest.raises(ValueError, match=r"do not match one of the groups of \[64\]"):
        load(saved, scheme(group_size=64))


def test_a_scale_beside_a_weight_of_any_name(load):
    codes, scale = np.stack([CODES, -CODES]), normal((2, 16, 1))
    loaded = load({"experts.up": codes.astype(np.int8), "experts.up_scale": scale})
    assert list(loaded) == ["experts.up"]
    np.testing.assert_array_equal(loaded["experts.up"], codes * scale)
    with pytest.raises(ValueError, match="along which axes"):
        load({"experts.up": codes.astype(np.int8), "experts.up_scale": scale[0, :, 0]})


@pytest.mark.parametrize(
    ("weight", "scales"),
    [
        ("fc.weight", ["fc.scale"]),
        ("fc.weight", ["fc.scales"]),
        ("fc.weight", ["fc.scale_weight"]),
        ("fc.weight", ["fc.weight_scaler"]),
        ("fc.weight", ["fc.weight.scale"]),
        ("fc.weight", ["fc.weight_scale", "fc.weight_scale_2"]),
        ("fc.weight", ["fc.weight_scale", "fc.pre_quant_scale"]),
        ("fc.weight._data", ["fc.weight._scale"]),
        ("experts.up_blocks", ["experts.up_scales"]),
    ],
)
def test_a_scale_that_no_rule_knows_is_not_passed_over(weight, scales, load):
    with pytest.raises(ValueError, match=f"'{scales[-1]}' seems to scale it"):
        load({weight: CODES.astype(np.int8)} | dict.fromkeys(scales, normal((16, 1))))


@pytest.mark.parametrize(
    ("codes", "scale", "message"),
    [("uint8", "float32", "no zero points"), ("int8", "int32", "are no floats")],
)
def test_codes_or_scales_of_unknown_meaning_are_refused(codes, scale, message, load):
    with pytest.raises(ValueError, match=message):
        load({"fc.weight": abs(CODES).astype(codes), "fc.weight_scale": np.ones((16, 1), scale)})


@pytest.mark.parametrize(
    "key",
    ["fc.weight_mask", "fc.mask", "fc.mask_weight", "fc.weight.mask", "fc.pruning_mask", "masks.fc.weight"],
)
def test_a_mask_under_any_name_is_applied(key, load):
    w, causal = normal(CODES.shape), np.tri(16, dtype=np.float32)
    loaded = load({"fc.weight": w, key: CODES != 0, "attention.mask": causal})
    assert sorted(loaded) == ["attention.mask", "fc.weight"]
    np.testing.assert_array_equal(loaded["fc.weight"], w * (CODES != 0))


@pytest.mark.parametrize("key", ["attn.causal_mask", "attn.dropout_mask", "attn.routing_mask", "attn_mask"])
def test_a_mask_that_may_have_another_use_is_refused(key, load):
    w, mask = normal((8, 8)), np.tri(8, dtype=np.float32)
    with pytest.raises(ValueError, match=rf"{key}.*rename it to 'attn\.weight_mask'"):
        load({"attn.weight": w, key: mask})
    np.testing.assert_array_equal(load({"attn.weight": w, key: mask[:4, :4]})["attn.weight"], w)


@pytest.mark.parametrize("key", ["attn.weight_mask", "attn.sparsity_mask", "masks.attn", "masks.attn.weight"])
def test_an_attention_layer_can_have_a_mask_for_its_weight(key, load):
    w, mask = normal((8, 8)), np.tri(8, dtype=np.float32)
    np.testing.assert_array_equal(load({"attn.weight": w, key: mask})["attn.weight"], w * mask)


def test_weights_beside_the_state_dict_are_kept(torch, tmp_path):
    body, head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)
    optimizer = torch.optim.Adam(body.parameters())
    body(torch.ones(8)).sum().backward(), optimizer.step()
    saved = {
        "model": body.state_dict(prefix="module."),
        "score": head.state_dict(prefix="module."),
        "logit_scale": torch.tensor(2.5),
        "mask_heads": [head.state_dict()],
        "model_ema": body.state_dict(),
        "adam": optimizer.state_dict(),
        "val_acc": torch.tensor(0.9),
        "loss": torch.tensor(0.1),
        "generator": torch.get_rng_state(),
    }
    torch.save(saved, tmp_path / "w.pt")
    expected = body.state_dict() | head.state_dict(prefix="score.") | {"logit_scale": 2.5}
    expected |= head.state_dict(prefix="mask_heads.0.")
    for loaded in load_torch(tmp_path / "w.pt"), from_torch(saved):
        assert loaded.keys() == expected.keys()
        for name, weight in loaded.items():
            np.testing.assert_array_equal(weight, expected[name])
    with pytest.raises(ValueError, match="names clash"):
        from_torch({"model": body.state_dict(prefix="head."), "head": head.state_dict()})


def test_scores_and_inverted_masks_are_refused(load):
    with pytest.raises(ValueError, match="more than 0 and 1"):
        load({"fc.weight": CODES, "fc.mask_scores": normal(CODES.shape)})
    with pytest.raises(ValueError, match="zero wherever its mask is set"):
        load({"fc.weight": CODES, "fc.mask": CODES == 0})


@pytest.mark.parametrize("key", ["fc", "fc.weight", "module.fc.weight_mask"])
def test_masks_in_a_dictionary_of_their_own(key, torch, tmp_path):
    w = normal(CODES.shape)
    torch.save(
        {"model": {"fc.weight": torch.tensor(w)}, "masks": {key: torch.tensor(CODES != 0)}}, tmp_path / "w"
    )
    np.testing.assert_array_equal(as_dense(load_torch(tmp_path / "w")["fc.weight"]), w * (CODES != 0))


@pytest.mark.filterwarnings("ignore:.*(deprecated|will be removed)")
@pytest.mark.parametrize("kind", ["per tensor", "per channel", "float16"])
def test_dynamically_quantised_linear_layers(kind, torch, tmp_path):
    from torch.ao import quantization

    model = torch.nn.Sequential(torch.nn.Linear(192, 16), torch.nn.Linear(16, 4, bias=False))
    model[0].weight.data = torch.tensor(CODES / 7)
    config = {
        "per tensor": quantization.default_dynamic_qconfig,
        "per channel": quantization.per_channel_dynamic_qconfig,
        "float16": quantization.float16_dynamic_qconfig,
    }[kind]
    model = quantization.quantize_dynamic(model, {torch.nn.Linear: config})
    torch.save(model.state_dict(), tmp_path / "w.pt")
    for loaded in load_torch(tmp_path / "w.pt"), from_torch(model):
        assert sorted(loaded) == ["0.bias", "0.weight", "1.weight"]
        assert isinstance(loaded["0.weight"], jaxsparse.Quantized) == (kind != "float16")
        np.testing.assert_array_equal(loaded["0.bias"], model[0].bias().detach())
        for i in range(2):
            np.testing.assert_allclose(
                as_dense(loaded[f"{i}.weight"]), model[i].weight().dequantize(), rtol=1e-6
            )
    lstm = quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.LSTM(4, 4), torch.nn.Linear(4, 4)))
    torch.save(lstm.state_dict(), tmp_path / "lstm.pt")
    for read, source in (from_torch, lstm), (load_torch, tmp_path / "lstm.pt"):
        with pytest.raises(ValueError, match="only torch can read"):
            read(source)


def write(path, value=0):
    save_file({f"w{i}": np.full(4, value, np.float32) for i in range(3)}, path)


def write_index(folder, name, shard):
    (folder / name).write_text(json.dumps({"weight_map": {f"w{i}": shard for i in range(3)}}))


def test_files_are_chosen_in_the_order_of_transformers(tmp_path):
    order = [
        "named.safetensors",
        "model.safetensors",
        "model-1",
        "pytorch_model.bin",
        "pytorch_model-1",
        "other.pt",
    ]
    for value, name in enumerate([*order, "adapter_model.safetensors", "training_args.bin"]):
        write(tmp_path / name, value)
    write_index(tmp_path, "model.safetensors.index.json", "model-1")
    write_index(tmp_path, "pytorch_model.bin.index.json", "pytorch_model-1")
    (tmp_path / "config.json").write_text('{"transformers_weights": "named.safetensors"}')
    entries = [
        "config.json",
        order[1],
        "model.safetensors.index.json",
        order[3],
        "pytorch_model.bin.index.json",
        order[5],
    ]
    for value, entry in enumerate(entries):
        assert load_torch(tmp_path)["w0"][0] == value
        (tmp_path / entry).unlink(), (tmp_path / order[value]).unlink(missing_ok=True)
    with pytest.raises(ValueError, match=r"'adapter_model\.safetensors', which is an adapter"):
        load_torch(tmp_path)


def test_a_lone_shard_is_no_model(tmp_path):
    write(shard := tmp_path / "model-00001-of-00003.safetensors")
    with pytest.raises(ValueError, match="neither the rest of its 3 shards nor their index"):
        load_torch(tmp_path)
    assert len(load_torch(shard)) == 3
    shard.rename(tmp_path / "model-00001-of-00001.safetensors")
    assert len(load_torch(tmp_path)) == 3


@pytest.mark.parametrize("kind", ["safetensors", "pickle", "shards"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_that_changes_during_a_load_gives_no_mixture(in_place, kind, tmp_path, monkeypatch):
    def save(path, value):
        tensors = {f"w{i}": np.full(1 << 17, value, np.float32) for i in range(3)}
        if kind == "pickle":
            torch = pytest.importorskip("torch")
            return torch.save({name: torch.tensor(array) for name, array in tensors.items()}, path)
        return save_file(tensors, path)

    def read_and_change(self, source, read=Reader.read):
        weight = read(self, source)
        save(tmp_path / "draft", 1)
        if in_place:
            path.write_bytes((tmp_path / "draft").read_bytes())
            os.utime(path, (0, 0))  # the clock of a file system may be coarse
        else:
            os.replace(tmp_path / "draft", path)
        return weight

    save(path := tmp_path / "weights.bin", 0)
    if kind == "shards":
        write_index(tmp_path, "model.safetensors.index.json", path.name)
    monkeypatch.setattr(Reader, "read", read_and_change)
    if in_place:
        with pytest.raises(ValueError, match="was written to while it was read"):
            load_torch(tmp_path)
    else:
        assert not any(weight.any() for weight in load_torch(tmp_path).values())


def test_pickles_load_in_several_threads(torch, tmp_path):
    weights = {f"w{i}": torch.ones(4) for i in range(50)} | {"s": torch.eye(4).to_sparse()}
    torch.save({"model": weights, "args": argparse.Namespace(rate=1)}, tmp_path / "w")
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: len(load_torch(tmp_path / "w")), range(16))) == [51] * 16
    assert warnings.filters == filters


@pytest.mark.parametrize("version", ["2.9.1+cu128", "2.10.0a0+git1234"])
def test_an_unsafe_torch_unpickles_nothing(version, torch, tmp_path, monkeypatch):
    torch.save({"w": torch.ones(4)}, tmp_path / "w")
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch, "load", lambda *args, **options: pytest.fail("it was unpickled"))
    with pytest.raises(ImportError, match=r"needs torch 2\.10 or later"):
        load_torch(tmp_path / "w")
