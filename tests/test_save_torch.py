"""Weights go back to torch's names and layouts, and to a folder that transformers loads."""

import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same_bits, assert_trees_equal, normal
from safetensors import safe_open

import jaxsparse
from jaxsparse import from_flax, load_torch, prune_model, reformat_model, save_torch, to_flax
from jaxsparse._src.io import safetensors_files


def tensors(**shapes):
    return {
        name.replace("__", "."): jnp.asarray(normal(shape, seed=i))
        for i, (name, shape) in enumerate(shapes.items())
    }


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.table, self.norm = nnx.Embed(10, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.conv, self.up = nnx.Conv(4, 4, (3, 2), rngs=rngs), nnx.ConvTranspose(4, 4, (3,), rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.stack = nnx.vmap(lambda key: nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0))
        )


WEIGHTS = tensors(
    table__weight=(10, 16),
    **{f"norm__{name}": (16,) for name in ("weight", "bias", "running_mean", "running_var")},
    norm__num_batches_tracked=(),
    conv__weight=(4, 4, 3, 2),
    conv__bias=(4,),
    up__weight=(4, 4, 3),
    up__bias=(4,),
    attention__in_proj_weight=(48, 16),
    attention__in_proj_bias=(48,),
    attention__out_proj__weight=(16, 16),
    attention__out_proj__bias=(16,),
    h__0__weight=(16, 16),
    h__1__weight=(16, 16),
    pooler__weight=(3, 3),
)


def rename(name):
    if match := re.fullmatch(r"h\.(\d)\.weight", name):
        return "stack/kernel", int(match[1])
    return None if "pooler" in name else name


def layers(path):
    return {"conv/kernel": nn.Conv(1, 1), "up/kernel": nn.ConvTranspose(1, 1)}.get(path)


def filled(style):
    like = nnx.eval_shape(Net)
    return to_flax(
        WEIGHTS, like if style == "nnx" else nnx.to_pure_dict(nnx.state(like)), rename=rename, layers=layers
    )


@pytest.mark.parametrize("style", ["nnx", "linen"])
def test_from_flax_undoes_to_flax(style):
    assert_same_bits(from_flax(filled(style), WEIGHTS, rename=rename, layers=layers), WEIGHTS)


def test_a_bitmap_goes_out_with_its_zeros_and_comes_back(tmp_path):
    w = jaxsparse.prune(normal((48, 80)), "unstructured", 0.5, format="bitmap")
    save_torch(tmp_path / "w.safetensors", {"fc.weight": w.T})
    assert_same_bits(load_torch(tmp_path / "w.safetensors")["fc.weight"], w.T)


def test_a_converted_model_gives_its_zeros_along_torch_s_inputs():
    pruned = prune_model(filled("nnx"))
    weights = from_flax(reformat_model(pruned), WEIGHTS, rename=rename)
    assert_trees_equal(weights, from_flax(pruned, WEIGHTS, rename=rename))
    for name in "h.1.weight", "attention.in_proj_weight", "attention.out_proj.weight":
        assert_trees_equal(weights[name], jaxsparse.prune(WEIGHTS[name].T).to_dense().T)


def test_what_rewrite_needs_goes_out_as_the_dense_weight(tmp_path, torch):
    model = nnx.Dict(w=nnx.Param(jnp.asarray(normal((2, 32, 8)))))
    options = {"apply": lambda m, x: jnp.einsum("d,ndh->nh", x, m.w[...]), "data": [np.ones(32)]}
    pruned = prune_model(model, **options)
    sparse, expected = reformat_model(pruned, **options), {"w": pruned.w[...]}
    save_torch(tmp_path / "w", sparse)
    assert_trees_equal(load_torch(tmp_path / "w"), expected)
    assert_trees_equal(from_flax(sparse, expected), expected)
    assert_trees_equal(jaxsparse.from_torch(jaxsparse.to_torch(sparse)), expected)
    assert_trees_equal(jaxsparse.from_torch(jaxsparse.to_torch({"w": sparse.w.matrix})), expected)
    assert_trees_equal(to_flax(sparse, model), pruned)
    with pytest.raises(TypeError, match="Fill the dense model"):
        to_flax(expected, sparse)


def test_without_like_names_follow_the_paths():
    kernel = jnp.asarray(normal((16, 4)))
    variables = {
        "params": {"fc": {"kernel": kernel}, "ln": {"scale": kernel[0]}},
        "batch_stats": {"ln": {"mean": kernel[1]}},
    }
    assert_same_bits(
        from_flax(variables), {"fc.weight": kernel.T, "ln.weight": kernel[0], "ln.running_mean": kernel[1]}
    )
    model = filled("nnx")
    assert_same_bits(to_flax(from_flax(model), model), model)
    with pytest.raises(ValueError, match=r"'attention/key/kernel' has the shape \(16, 2, 8\).* Pass like="):
        from_flax(filled("linen"))


def test_one_error_lists_all_that_does_not_fit():
    like = {name: w for name, w in WEIGHTS.items() if name not in ("h.1.weight", "conv.bias")}
    with pytest.raises(ValueError) as caught:
        from_flax(filled("nnx"), like | tensors(conv__bais=(4,), up__bias=(5,)), rename=rename)
    for words in (
        "'conv.bais' is left over (is it 'conv/bias'?)",
        "all of 'stack/kernel'",
        "'up.bias' is float32[5]",
    ):
        assert words in str(caught.value)


def tiny(transformers, torch, kind):
    torch.manual_seed(0)
    if kind == "gpt2":  # whose attention's c_proj is square, so that only its values tell its orientation
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2)
        )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).to(torch.bfloat16)


def headers(folder):
    found = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in list(file.keys())}
            found[path.name] = {name: (each.get_shape(), each.get_dtype()) for name, each in slices.items()}
    return found


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("storage", ["one file", "shards", "pickle"])
def test_transformers_loads_a_folder_like_its_own(kind, storage, transformers, torch, tmp_path):
    source, out, model = tmp_path / "source", tmp_path / "out", tiny(transformers, torch, kind).eval()
    model.save_pretrained(source, max_shard_size="20KB" if storage == "shards" else "1GB")
    if storage == "pickle":
        (source / "model.safetensors").unlink()
        torch.save(model.state_dict(), source / "pytorch_model.bin")
    for name in (
        "tokenizer.json",
        "LICENSE",
        "1_Pooling/config.json",
        "onnx/model.onnx",
        "onnx/config.json",
        ".env",
        "tf_model.h5",
    ):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")

    weights = {name: w.astype(jnp.float32) for name, w in load_torch(source, progress=False).items()}
    save_torch(
        out, reformat_model(prune_model(weights, where=lambda name: re.search(r"\.\d\.", name))), like=source
    )
    for name, layer in model.named_modules():
        if re.search(r"\.\d\.", name) and getattr(layer, "weight", torch.ones(1)).ndim == 2:
            w = layer.weight.data.T if kind == "gpt2" else layer.weight.data
            order = w.reshape(len(w), -1, 4).abs().argsort(dim=-1, descending=True, stable=True)
            w *= (order.argsort(-1) < 2).reshape(w.shape)
    loaded, info = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(info.values()) and loaded.dtype == model.dtype
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    files = {
        str(file.relative_to(out))
        for file in out.rglob("*")
        if file.is_file() and "safetensors" not in file.name
    }
    assert files == {
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "LICENSE",
        "1_Pooling/config.json",
    }
    assert headers(out) == headers(source) or list(headers(out)) == ["model.safetensors"] * (
        storage == "pickle"
    )
    if storage == "shards":
        ours, theirs = (
            json.loads((folder / "model.safetensors.index.json").read_text()) for folder in (out, source)
        )
        assert ours["weight_map"] == theirs["weight_map"] and len(headers(out)) > 1
        assert ours["metadata"]["total_size"] == theirs["metadata"]["total_size"]


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    (folder / "config.json").write_text("{}")
    save_torch(folder / "model.safetensors", {name: w.astype(jnp.float16) for name, w in WEIGHTS.items()})
    return folder


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_flax_model_is_written_with_the_same_rename(source, tmp_path):
    save_torch(tmp_path / "out", filled("nnx"), like=source, rename=rename)
    assert contents(tmp_path / "out") == contents(source)
    save_torch(
        tmp_path / "file", filled("linen"), like=source / "model.safetensors", rename=rename, layers=layers
    )
    assert (tmp_path / "file").read_bytes() == (source / "model.safetensors").read_bytes()


def test_a_folder_is_replaced_whole_or_not_at_all(source, tmp_path, monkeypatch):
    out, doubled = tmp_path / "out", {name: 2 * w for name, w in WEIGHTS.items()}
    save_torch(out, WEIGHTS, like=source)
    (out / "model-00001-of-00002.safetensors").write_text("stale")
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(safetensors_files, "write", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        save_torch(out, doubled, like=source)
    with pytest.raises(
        ValueError, match=r"'up\.bias' is float32, and holds values that like's float16 cannot"
    ):
        save_torch(out, doubled | {"up.bias": jnp.full(4, 1e6)}, like=source)
    assert contents(tmp_path) == before
    save_torch(out, doubled, like=source)
    assert sorted(map(str, contents(out))) == ["config.json", "model.safetensors"]
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["out", "source"]
    assert_trees_equal(load_torch(out)["up.bias"], doubled["up.bias"].astype(jnp.float16))
    for name in "notes.pdf", "sparse.safetensors", "config.json":
        (out / name).write_text("mine")
        with pytest.raises(FileExistsError, match=f"'{name}', which would be lost"):
            save_torch(out, WEIGHTS, like=source)
        (out / name).unlink()


def test_bad_arguments(source, tmp_path):
    out, fewer = tmp_path / "out", {name: w for name, w in WEIGHTS.items() if name != "up.bias"}
    for args, options, error, message in [
        ((WEIGHTS, out), {}, TypeError, "a path and then weights"),
        ((out, {}), {}, ValueError, "no weights"),
        ((out, {"w": [1.0]}), {}, TypeError, "'w' has a list"),
        ((out, WEIGHTS), {"like": WEIGHTS}, TypeError, "like must be the path"),
        ((out, WEIGHTS), {"like": tmp_path / "none"}, FileNotFoundError, "none.*snapshot_download"),
        ((out, WEIGHTS), {"like": source, "rename": rename}, TypeError, "are for a Flax model"),
        ((out, fewer), {"like": source}, ValueError, r"'up\.bias' is missing"),
        ((out, WEIGHTS | {"more": jnp.ones(1)}), {"like": source}, ValueError, "'more' is left over"),
        ((out, fewer | {"up.bias": jnp.ones(5)}), {"like": source}, ValueError, r"has the shape \(4,\)"),
        ((source / "config.json", WEIGHTS), {"like": source}, NotADirectoryError, "is a file"),
    ]:
        with pytest.raises(error, match=message):
            save_torch(*args, **options)
    (source / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    with pytest.raises(ValueError, match="is quantised"):
        save_torch(out, WEIGHTS, like=source)
    assert not out.exists()
