"""examples/prune_llm.py, and the methods on real weights."""

import itertools
import json
import re

import jax
import jax.numpy as jnp
import llama_loading
import mixture
import numpy as np
import prune_llm
import pytest
import safetensors.numpy
from flax import nnx
from helpers import assert_trees_close, normal
from plain_pruning import error, plain_sparsegpt
from tokenizing import Tokenizer

import jaxsparse

tokenizers = pytest.importorskip("tokenizers")

TEXT = "Zoë's cat sat on the mat.\n\nA dog didn't.\n" * 60


@pytest.fixture
def folder(tmp_path):
    """One block of random weights, with a token for each byte."""
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **heads}))
    attention = {"q": (32, 32), "k": (16, 32), "v": (16, 32), "o": (32, 32)}
    shapes = {
        **{f"model.layers.0.self_attn.{name}_proj": shape for name, shape in attention.items()},
        **{f"model.layers.0.mlp.{name}_proj": (48, 32) for name in ("gate", "up")},
        **{
            f"model.{name}norm": (32,)
            for name in ("", "layers.0.input_layer", "layers.0.post_attention_layer")
        },
        "model.layers.0.mlp.down_proj": (32, 48),
        "model.embed_tokens": (256, 32),
        "lm_head": (256, 32),
    }
    weights = {f"{name}.weight": normal(shape, seed=i) / 3 for i, (name, shape) in enumerate(shapes.items())}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(),
        tokenizers.decoders.ByteLevel(),
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text(TEXT, "utf-8")
    return tmp_path


def test_separate_projections_give_what_fused_ones_do(folder):
    fused, separate = (llama_loading.load(folder, jnp.float32, fused=fused) for fused in (True, False))
    tokens = np.arange(24).reshape(2, 12)
    assert_trees_close(prune_llm.logits(separate, tokens), prune_llm.logits(fused, tokens))


@pytest.mark.parametrize(
    ("pattern", "format", "has_text"), [("2:4", "2:4", True), ("unstructured", "bitmap", False)]
)
def test_the_whole_example(pattern, format, has_text, folder, capsys, transformers, torch):
    out, text = folder / "pruned", ["--text", str(folder / "text")] * has_text
    budget = ["--samples", "4", "--steps", "20", "--held-out", "2"]
    prune_llm.main([str(folder), *text, *budget, "--pattern", pattern, "--out", str(out)])
    figures = re.findall(r"^  .*: ([\d. /]+)$", capsys.readouterr().out, re.MULTILINE)
    assert [len(line.split("/")) for line in figures] == [1 + has_text] * 3

    ours, tokens = llama_loading.load(out, jnp.float32, fused=False), np.arange(24).reshape(2, 12)
    rows = jaxsparse.report(ours).rows
    assert [(row.format, row.density) for row in rows] == [("dense", 1), *[(format, 0.5)] * 7, ("dense", 1)]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)(torch.tensor(tokens)).logits
    assert_trees_close(prune_llm.logits(ours, tokens), theirs.detach().numpy(), 1e-4)


def test_the_second_text_may_not_be_learnt_from(folder):
    with pytest.raises(SystemExit, match="name another second text"):
        prune_llm.main([str(folder), "--text", str(folder / "text"), "--other", str(folder / "text")])


def test_a_folder_that_holds_anything_is_not_written_over(folder):
    with pytest.raises(SystemExit):
        prune_llm.main([str(folder), "--out", str(folder)])
    assert (folder / "text").read_text("utf-8") == TEXT


@pytest.mark.parametrize(("tokens", "size"), [(3 * 512, 2), (3 * 512, 9), (20_000, 8), (0, 3)])
def test_the_batch_to_hold_back_shares_no_token_with_the_others(tokens, size):
    written = -1 - np.arange(2 * size * 512).reshape(-1, 512)
    first, *others = itertools.islice(mixture.batches(np.arange(tokens), written, size, 0), 20)
    assert not np.isin(first, others).any()
    for batch in first, *others:
        assert batch.shape == (size, 512) and (batch[:, 0] >= 0).sum() == (size // 2 if tokens else 0)


def test_the_held_out_windows_are_the_last_whole_ones():
    seen, held_out = prune_llm.split_text(list(range(9 * 512 + 100)), 128)
    np.testing.assert_array_equal(np.concatenate([seen, held_out.ravel()]), np.arange(9 * 512))
    assert held_out.shape == (2, 512)


def test_sampled_tokens_follow_the_model(folder):
    model = llama_loading.load(folder, jnp.float32)
    windows = mixture.sampled(model, 8)
    logs = jax.nn.log_softmax(prune_llm.logits(model, windows))[:, :-1]
    entropy = -(np.exp(logs) * logs).sum()
    assert float(prune_llm.surprise(model, windows)) == pytest.approx(float(entropy), rel=0.01)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_text_as_people_save_it(encoding, newline, folder):
    (folder / "other").write_text(TEXT, encoding, newline=newline)
    assert prune_llm.read_text(folder / "other") == prune_llm.read_text(folder / "text") == TEXT.rstrip()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("cp1252"), "not UTF-8 text, at byte 2"),
        (b"Too short.", "needs at least 2048"),
        (None, "No such file"),
    ],
    ids=["cp1252", "short", "missing"],
)
def test_bad_text(data, message, folder):
    if data:
        (folder / "other").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        prune_llm.main([str(folder), "--text", str(folder / "other")])


def test_the_default_text_holds_no_paragraph_twice():
    paragraphs = [part.strip() for part in prune_llm.read_text(None).split("\n\n") if len(part) > 200]
    assert len(paragraphs) > 500 and len(set(paragraphs)) > 0.97 * len(paragraphs)


def test_real_layers_are_within_2_percent_of_float64(real_model):
    model, inputs = llama_loading.load(real_model, jnp.float32, fused=False), {}
    tokens = prune_llm.last_windows(Tokenizer(real_model).encode(prune_llm.read_text(None)), 4)
    model.layers = nnx.List(model.layers[:3])
    block = model.layers[-1]
    layers = {"o_proj": block.o_proj, "down_proj": block.down_proj}
    for name, layer in layers.items():
        setattr(block, name, lambda x, name=name, layer=layer: layer(inputs.setdefault(name, x)))
    model(tokens, model.empty_cache(*tokens.shape))
    for name, layer in layers.items():
        w, x = layer.kernel[...], inputs[name].reshape(tokens.size, -1)
        for pattern in "2:4", "unstructured":
            ours = jaxsparse.prune_model(
                layer, pattern, 0.5, method="sparsegpt", calibrate=lambda m, x=x: m(x)
            )
            ratio = error(x, w, ours.kernel[...]) / error(x, w, plain_sparsegpt(w, x, pattern, 0.5))
            print(f"{name}, {pattern}: {ratio - 1:+.1e} relative to float64")
            assert ratio == pytest.approx(1, abs=0.02)
            best = jaxsparse.prune_model(layer, pattern, 0.5, apply=lambda m, x: m(x), data=[x])
            assert error(x, w, best.kernel[...]) < 0.9 * error(x, w, ours.kernel[...])
