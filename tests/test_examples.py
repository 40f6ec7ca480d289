"""The examples, against torch and transformers."""

import gzip
import os
import re
import shutil
import sys

import gcn
import jax
import jax.numpy as jnp
import llama
import llama_loading
import llama_model
import long_attention
import moe
import numpy as np
import pytest
import quickstart
import train_transformer
from flax import nnx
from helpers import assert_product, normal
from llama_config import Config
from llama_loading import join_outputs
from llama_model import Llama, attend_causally
from meshes import collectives

import jaxsparse
from jaxsparse.nnx import SemiSparseLinear


def test_quickstart(capsys):
    quickstart.run_the_checkpoint()
    quickstart.compare_with_dense(width=256)
    output = capsys.readouterr().out
    assert "SemiSparse(bfloat16[256,256]" in output and "256 of 256 predictions equal" in output
    assert "memory" in output and "1 token " in output


def test_both_graph_networks_learn_from_neighbours(capsys):
    gcn.main(["--nodes", "900", "--steps", "30"])
    alone, convolution, attention = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert alone < 75 and convolution > 95 and attention > 85


PATH = "%%MatrixMarket matrix coordinate pattern general\n% Zoë's graph\n3 3 2\n1 2\n3 2"


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(PATH.encode()),
        PATH.encode("cp1252"),
        PATH.replace("\n", "\r\n").encode("utf-8-sig"),
        PATH.encode("utf-16"),
    ],
    ids=["gzip", "cp1252", "crlf", "utf-16"],
)
def test_a_graph_from_a_file(data, tmp_path):
    (tmp_path / "graph.mtx").write_bytes(data)
    graph, labels = gcn.read(tmp_path / "graph.mtx", np.random.default_rng(0))
    assert graph.adjacency().mask().tolist() == [[1, 1, 0], [1, 1, 1], [0, 1, 1]] and labels.shape == (3,)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3 3 2", "3 4 2", "square"),
        ("3 3 2", "3 3 9999999999", "up to"),
        ("1 2", "1 7", "Line 4"),
        ("%%", "", "banner"),
    ],
)
def test_a_bad_graph_file(old, new, message, tmp_path):
    (tmp_path / "graph.mtx").write_bytes(PATH.replace(old, new).encode())
    with pytest.raises(SystemExit, match=rf"graph\.mtx: .*{message}"):
        gcn.main([str(tmp_path / "graph.mtx")])


def prune_in_torch(model, folder, group=4):
    from torch.ao.pruning import WeightNormSparsifier

    sparsifier = WeightNormSparsifier(
        sparsity_level=1.0, sparse_block_shape=(1, group), zeros_per_block=group // 2
    )
    sparsifier.prepare(
        model, [{"tensor_fqn": name} for name, _ in model.named_parameters() if name.endswith("_proj.weight")]
    )
    sparsifier.step()
    sparsifier.squash_mask()
    model.requires_grad_(False).eval().save_pretrained(folder)


def logits_error(model, reference, torch, count=24, prompt=14):
    """The worst relative error of any token's logits, with all but the first `prompt` tokens decoded one by one."""
    tokens = np.random.default_rng(0).integers(model.config.vocabulary, size=(2, count))
    expected = reference(torch.tensor(tokens)).logits.numpy()
    step = jax.jit(Llama.__call__)
    x, cache = step(model, tokens[:, :prompt], model.empty_cache(2, count))
    outputs = [x]
    for position in range(prompt, count):
        x, cache = step(model, tokens[:, position, None], cache, position)
        outputs.append(x)
    logits = np.asarray(model.logits(jnp.concatenate(outputs, 1)), np.float32)
    return (abs(logits - expected).max(-1) / abs(expected).max(-1)).max()


LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
        (
            "mistral",
            {
                "sliding_window": 5,
                "head_dim": 24,
                "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
            },
        ),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 24, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
        (
            "gemma2",
            {"head_dim": 24, "sliding_window": 5, "query_pre_attn_scalar": 9, "attn_logit_softcapping": 3.0},
        ),
        (
            "gemma3_text",
            {"head_dim": 24, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        ),
    ],
)
@pytest.mark.parametrize(("devices", "group"), [(1, 4), (2, 4), (1, 8), (2, 8)])
def test_small_llamas_match_transformers(family, options, devices, group, torch, transformers, tmp_path):
    if devices > jax.device_count():
        pytest.skip("needs a second device")
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 50,
        "hidden_size": 64,
        "intermediate_size": 88 if devices == 1 else 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    reference = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes, **options)
    )
    for parameter in reference.parameters():
        parameter.data.normal_(std=0.3)
    prune_in_torch(reference, tmp_path, group)
    model = llama_loading.load(tmp_path, jnp.float32, devices=devices)
    assert logits_error(model, reference, torch) < 1e-4
    formats = [row.format.split()[0] for row in jaxsparse.report(model).rows]
    assert formats.count("2:4" if group == 4 else "bitmap") == (8 if devices == 1 else 14)
    if devices > 1:
        words = jax.tree.leaves(model.layers[0].down_proj.matrix.pattern)[0]
        assert words.addressable_shards[0].data.shape[-2:] == (3, 64)
        cache, token = model.empty_cache(1, 8), jnp.array([3])
        for call in (
            llama_model.prefill.lower(model, token[None], cache),
            llama_model.decode.lower(model, token, cache, 1, 2),
        ):
            assert {name: len(sums) for name, sums in collectives(call.compile()).items()} == {
                "all-reduce": 4
            }

    tokens = [3, 1, 4]
    for _ in range(11):
        tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert list(llama_model.generate(model, tokens[:3], 11, chunk=4)) == tokens[3:]


def test_a_real_model_pruned_in_torch_matches_transformers(real_model, torch, transformers, tmp_path):
    reference = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    prune_in_torch(reference, tmp_path / "pruned")
    model = llama_loading.load(tmp_path / "pruned", jnp.float32)
    half = llama_loading.load(tmp_path / "pruned", jnp.bfloat16)
    shutil.rmtree(tmp_path / "pruned")
    assert (
        sum(isinstance(node, SemiSparseLinear) for _, node in nnx.iter_modules(model))
        == 4 * model.config.layers
    )
    error = logits_error(model, reference, torch)
    print(f"float32 logits differ by {error:.2g}")
    assert error < 1e-3

    # In bfloat16, which the tensor cores take, each real layer rounds once.
    for layer in (
        node for _, node in nnx.iter_modules(half.layers[-1]) if isinstance(node, SemiSparseLinear)
    ):
        for tokens in 1, 100, 2000:
            x = normal((tokens, layer.in_features), "bfloat16")
            assert_product(layer(x), x, layer.matrix.to_dense())


@pytest.mark.skipif("JAXSPARSE_TEST_LLAMA" in os.environ, reason="needs the whole default model")
def test_llama_answers_a_question(real_model, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", ["llama.py", str(real_model), "What is the capital of France?", "--tokens", "16"]
    )
    llama.main()
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "not gemma"),
        ({"use_bidirectional_attention": True}, "only causal"),
        ({"rope_scaling": {"type": "yarn"}}, "'yarn'"),
    ],
)
def test_llama_refuses_what_it_would_get_wrong(change, message):
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"], 8)
    with pytest.raises(ValueError, match=message):
        Config.read({"model_type": "llama", "num_attention_heads": 2, **sizes, **change})


def test_both_transformers_learn(capsys, tmp_path):
    (tmp_path / "text").write_text("Sparse or dense, Zoë's model learns this sentence. " * 60, "utf-8")
    sizes = ["--width=32", "--layers=1", "--batch=2", "--steps=60"]
    train_transformer.main([*sizes, f"--text={tmp_path / 'text'}", f"--plot={tmp_path / 'losses.svg'}"])
    dense, sparse = map(float, re.findall(r"([\d.]+) held out", capsys.readouterr().out))
    assert dense != sparse and max(dense, sparse) < 0.5
    assert "run-time 2:4" in (tmp_path / "losses.svg").read_text()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--width=50", "multiple of 32"),
        ("--plot=no/such.png", "folder that exists"),
        ("--text=short", "has 2 bytes"),
    ],
)
def test_the_transformer_example_refuses_bad_input_before_training(
    option, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path), (tmp_path / "short").write_text("hi")
    with pytest.raises(SystemExit):
        train_transformer.main([option])
    assert message in capsys.readouterr().err


def test_a_pruned_mixture_is_smaller_and_still_predicts(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["moe.py", "--experts=4", "--width=32", "--hidden=32", "--steps=80"])
    moe.main()
    dense, *sparse = (
        list(map(float, line.split()[-4:])) for line in capsys.readouterr().out.splitlines()[1:]
    )
    assert len(sparse) == 2 and all(
        loss < 1.1 * dense[0] < 4 and size < dense[1] for loss, size, *_ in sparse
    )


def test_only_global_tokens_carry_a_symbol_far(capsys, tmp_path):
    long_attention.main(["--tokens=120", "--window=8", "--globals=4", f"--plot={tmp_path / 'mask.svg'}"])
    alone, with_global = map(int, re.findall(r": (\d+)% right", capsys.readouterr().out))
    assert alone < 30 and with_global > 90
    assert "attention mask" in (tmp_path / "mask.svg").read_text()


@pytest.mark.parametrize(("code", "size"), [(jnp.int8, None), (jnp.int4, None), (jnp.int4, 32)])
def test_llama_joins_quantised_weights_without_expanding_them(code, size):
    parts = [
        jaxsparse.quantize(jaxsparse.prune(normal((80, n))).T, code, axis=-1, group_size=size)
        for n in (16, 8, 8)
    ]
    joined = join_outputs(parts)
    assert isinstance(joined.matrix, jaxsparse.SemiSparse) and joined.code_dtype == code
    np.testing.assert_array_equal(joined.to_dense(), np.concatenate([part.to_dense() for part in parts]))


@pytest.mark.parametrize("head_dim", [20, 64, 512])
def test_llama_attends_without_cudnn_where_that_would_raise(head_dim, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    q = normal((1, 64, 2, head_dim), "bfloat16")
    expected = jax.nn.dot_product_attention(*[q.astype(np.float32)] * 3, is_causal=True)
    np.testing.assert_allclose(jax.jit(attend_causally)(q, q, q).astype("float32"), expected, atol=0.05)
