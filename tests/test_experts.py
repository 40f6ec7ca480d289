"""Mixtures of experts, written for dense weights: rewritten, pruned, and filled from torch's checkpoints."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from formats import VARIANTS
from helpers import as_dense, assert_trees_close, assert_trees_equal, normal, pruned, semi
from jax import P, lax
from meshes import each_kind, mesh_of, run
from models import correlated
from rewriting import assert_rewritten, count_products, densified, expansions
from safetensors.numpy import save_file

import jaxsparse
from jaxsparse import from_flax, load_torch, prune_model, reformat_model, rewrite, to_flax
from jaxsparse._src.pruning.calibration import FEWEST_TOKENS

X = jnp.asarray(normal((6, 16)))
SIZES = jnp.array([2, 0, 3, 0])
CHOSEN = jnp.array([[0, 2], [3, 2], [2, 2], [0, 3], [3, 0], [2, 0]])
FIRST = CHOSEN[:, 0]


def by_outputs_first(x, w, sizes):
    return lax.ragged_dot_general(
        x, w, sizes, lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
    )


FORMS = {
    "ragged": lambda w, x: lax.ragged_dot(x, w, SIZES),
    "ragged, transposed": lambda w, x: lax.ragged_dot(jnp.tile(x[:, :12], 2), w.mT, SIZES),
    "ragged, outputs first": lambda w, x: by_outputs_first(x, w.mT, SIZES),
    "ragged, in halves": lambda w, x: [lax.ragged_dot(x, half, SIZES) for half in jnp.split(w, 2, -1)],
    "ragged, some experts": lambda w, x: lax.ragged_dot(x, w[1:3], SIZES[::2]),
    "ragged, one expert": lambda w, x: lax.ragged_dot(x, w[3:], SIZES[:1]),
    "gathered": lambda w, x: jnp.einsum("ti,tcio->tco", x, w[CHOSEN]),
    "gathered and summed": lambda w, x: jnp.einsum("tci,tcio->to", jnp.stack([x, -x / 2], 1), w[CHOSEN]),
    "gathered, as a matmul": lambda w, x: x[:, None] @ w[FIRST],
    "gathered, weight first": lambda w, x: w.mT[FIRST] @ x[..., None],
    "gathered for all tokens": lambda w, x: jnp.einsum("ti,cio->cto", x, w[FIRST[:2]]),
    "gathered for sequences": lambda w, x: jnp.einsum("bti,bio->bto", x.reshape(2, 3, 16), w[FIRST[:2]]),
    "gathered and split": lambda w, x: [
        jnp.einsum("ti,tio->to", x, half) for half in jnp.split(w[FIRST], 2, -1)
    ],
    "second choice": lambda w, x: jnp.einsum("ti,tio->to", x, w[CHOSEN][:, 1]),
    "taken": lambda w, x: jnp.einsum("ti,tio->to", x, jnp.take(w, FIRST - 2, 0)),
    "taken, with misses": lambda w, x: jnp.nan_to_num(
        jnp.einsum("ti,tio->to", lax.stop_gradient(x), lax.stop_gradient(jnp.take(w, FIRST + 1, 0)))
    ),
    "taken, with zeros": lambda w, x: jnp.einsum("ti,tio->to", x, jnp.take(w, FIRST + 1, 0, fill_value=0)),
    "clipped": lambda w, x: jnp.einsum("ti,tio->to", x, jnp.take(w, FIRST + 1, 0, mode="clip")),
    "mapped": lambda w, x: jax.vmap(lambda row, i: row @ w[i])(x, FIRST),
    "two indices": lambda w, x: jnp.einsum("ti,tio->to", x, w.reshape(2, 2, 16, 24)[FIRST % 2, FIRST // 2]),
    "through remat": lambda w, x: jax.checkpoint(lambda own: jnp.einsum("ti,tio->to", x, own))(w[FIRST]),
}


@pytest.mark.parametrize("form", FORMS)
def test_experts_are_rerouted(form):
    assert_rewritten(FORMS[form], semi((4, 16, 24))[0] * 0.25, X)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("form", ["ragged", "gathered"])
def test_every_format_in_a_stack_of_layers(name, form):
    w = VARIANTS[name]((2, 4, 16, 24), "float32")[0]

    def fn(w, x):
        return FORMS[form](w[1], x), lax.scan(lambda _, layer: (None, FORMS[form](layer, x)), None, w)[1]

    assert_rewritten(fn, w, X / 4, sparse=2, gradients=not isinstance(w, jaxsparse.Quantized))


@pytest.mark.parametrize("name", ["semi", "semi_int8", "semi_int4", "bitmap"])
@pytest.mark.parametrize("form", ["ragged", "gathered"])
def test_the_experts_of_a_scanned_layer_are_read_where_they_lie(name, form):
    w = VARIANTS[name]((3, 4, 16, 24), "bfloat16")[0]
    fn = rewrite(lambda w, x: lax.scan(lambda _, layer: (None, FORMS[form](layer, x)), None, w)[1])
    text = jax.jit(fn).lower(w, X.astype("bfloat16")).compile().as_text()
    assert not re.search(r"\[(1,)?4,{}\]".format(",".join(map(str, w.values.shape[2:]))), text)


def test_gathered_experts_that_meet_no_product_are_expanded():
    fn, w = (lambda w: jnp.sin(jnp.take(w, CHOSEN + 1, 0).mT)), semi((4, 16, 24))[0]
    result, messages = expansions(lambda: rewrite(fn)(w))
    np.testing.assert_allclose(result, fn(w.to_dense()), 1e-6)
    assert len(messages) == 1


@each_kind
@pytest.mark.parametrize("spec", [P("model"), P(None, None, "model")])
def test_gathered_experts_on_a_mesh(kind, spec):
    def fn(w, x):
        out = P(None, None, *spec[1:]) if jax.sharding.get_abstract_mesh().explicit_axes else None
        return jnp.einsum("ti,tcio->tco", x, w.at[CHOSEN].get(out_sharding=out))

    _, moved = run(rewrite(fn), (semi((4, 16, 24))[0], X), (spec, P()), mesh_of(kind))
    assert all(
        re.fullmatch(r"f32\[12,24\]|\w+\[\d*\]", array) for arrays in moved.values() for array in arrays
    )


@pytest.mark.parametrize("spec", [P("model"), P(None, None, "model")])
def test_a_ragged_product_on_a_mesh(spec):
    _, moved = run(rewrite(FORMS["ragged"]), (semi((4, 16, 24))[0], X), (spec, P()), mesh_of("auto"))
    assert all(re.fullmatch(r"f32\[6,24\]", array) for arrays in moved.values() for array in arrays)


# Pruning.


def ragged(w, x, experts):
    order = jnp.argsort(experts)
    return lax.ragged_dot(x[order], w, jnp.bincount(experts, length=len(w)))[jnp.argsort(order)]


ROUTES = {
    "ragged": ragged,
    "gathered": lambda w, x, experts: jnp.einsum("ti,tio->to", x, jnp.take(w, experts, 0)),
    "in a scan": lambda w, x, experts: lax.scan(lambda _, w: (None, ragged(w, x, experts)), None, w[None])[1][
        0
    ],
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm"])
def test_each_expert_is_calibrated_on_its_own_tokens(route, method):
    """Expert 1 gets too few tokens and expert 3 none. Some tokens go to no expert."""
    w, counts = jnp.asarray(normal((4, 16, 24))), [300, FEWEST_TOKENS - 1, FEWEST_TOKENS + 40, 0, 5]
    experts = np.random.default_rng(0).permutation(np.repeat(np.arange(5), counts))
    x = np.asarray(correlated(len(experts), 16)) * np.exp(normal((5, 16)))[experts]
    data = [(x[:200], experts[:200]), (x[200:], experts[200:])]
    result = prune_model([w], method=method, apply=lambda p, batch: ROUTES[route](p[0], *batch), data=data)[0]
    for i in 0, 2:
        alone = prune_model([w[i]], method=method, apply=lambda p, x: x @ p[0], data=[x[experts == i]])[0]
        assert_trees_close(result[i], alone, 1e-3)
    assert_trees_equal(result[1::2], jaxsparse.prune(w[1::2]).to_dense())


def test_an_idle_expert_gets_its_share_of_a_global_amount():
    w, batch = jnp.asarray(normal((2, 16, 24))) / 100, (normal((64, 16)), np.zeros(64, int))
    options = {
        "method": "wanda",
        "scope": "global",
        "apply": lambda p, batch: ragged(p[0], *batch),
        "data": [batch],
    }
    np.testing.assert_allclose(
        (prune_model([w], "unstructured", 0.5, **options)[0] == 0).mean((1, 2)), 0.5, atol=0.05
    )


@pytest.mark.parametrize("route", ROUTES)
def test_a_mixture_becomes_sparse_and_keeps_its_router_and_tables(route):
    shapes = {"table": (9, 4, 16), "mix": (4, 16, 16), "router": (16, 4), "experts": (4, 16, 32)}
    params, ids = {name: jnp.asarray(normal(shape)) for name, shape in shapes.items()}, np.arange(90) % 9

    def apply(params, ids):
        x = jnp.einsum("thd,hdo->to", params["table"][ids], params["mix"])
        return ROUTES[route](params["experts"], x, jnp.argmax(x @ params["router"], -1))

    options = {"apply": apply, "data": [ids]}
    sparse = reformat_model(prune_model(params, **options), **options)
    assert {name for name, w in sparse.items() if isinstance(w, jaxsparse.SemiSparse)} == {"mix", "experts"}
    assert count_products(apply, sparse, ids) == (2, 1)
    assert_trees_close(rewrite(apply)(sparse, ids), apply(densified(sparse), ids))
    assert_trees_close(densified(prune_model(sparse, **options)), densified(sparse), 1e-4)


# Checkpoints.

STACK = pruned((3, 32, 24))


class Experts(nnx.Module):
    def __init__(self):
        self.experts = nnx.Dict(up=nnx.Param(jnp.zeros(STACK.shape)))


def loaded(folder, weights):
    save_file({name: np.ascontiguousarray(w) for name, w in weights.items()}, folder / "model.safetensors")
    return load_torch(folder)


FILES = {
    "numbered": {f"experts.{i}.up.weight": w.T for i, w in enumerate(STACK)},
    "fused": {"experts.up": STACK.mT},
    "fused, inputs first": {"experts.up": STACK},
}


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("leaf", ["kernel", "bare", "bare, outputs first", "nnx"])
def test_a_stack_is_filled_and_goes_back(file, leaf, tmp_path):
    expected, weights = STACK.mT if "outputs" in leaf else STACK, loaded(tmp_path, FILES[file])
    zeros = jnp.zeros(expected.shape)
    model = to_flax(
        weights,
        Experts() if leaf == "nnx" else {"experts": {"up": {"kernel": zeros} if leaf == "kernel" else zeros}},
    )
    stack = model.experts.up.matrix if leaf == "nnx" else model["experts"]["up"]
    stack = stack["kernel"] if leaf == "kernel" else stack
    assert isinstance(stack, jaxsparse.SemiSparse) and stack.pattern.transposed == ("outputs" in leaf)
    np.testing.assert_array_equal(stack.to_dense(), expected)
    assert_trees_equal(from_flax(model, weights), FILES[file])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("flips", [False, True])
def test_square_experts_lie_as_the_rest_of_their_mixture(fused, flips):
    stacks = {"up": pruned((3, 32, 32)), "down": STACK}
    saved = {f"experts.{name}": w.mT for name, w in stacks.items()}
    saved = (
        saved
        if fused
        else {
            f"{name}.weight".replace("experts", f"experts.{i}"): w[i]
            for name, w in saved.items()
            for i in range(3)
        }
    )
    expected = {"experts": {name: w if flips else w.mT for name, w in stacks.items()}}
    model = to_flax(saved, jax.tree.map(np.zeros_like, expected))
    assert_trees_equal(model, expected)
    assert_trees_equal(from_flax(model, saved), saved)


def test_a_stack_under_nested_keys_is_taken_as_it_is():
    w = semi((3, 32, 32))[0]
    assert_trees_equal(
        to_flax({"experts": {"up": w}}, {"experts": {"up": np.zeros(w.shape, np.float32)}}),
        {"experts": {"up": w}},
    )


@pytest.mark.parametrize("codes", ["int8", "int4"])
@pytest.mark.parametrize("form", ["ragged", "gathered", "plain"])
def test_quantised_weights_have_their_share_of_the_flops(codes, form):
    apply = lambda params, x: FORMS.get(form, lambda w, x: x @ w[0])(params["w"], x)
    model = {"w": jaxsparse.quantize(semi((4, 16, 24))[0], codes)}
    assert " 0.0%" not in str(jaxsparse.report(model, apply=apply, data=[X]))


def test_experts_of_scanned_layers_with_their_biases(tmp_path):
    w, bias = pruned((2, 11, 32, 24)) * (normal((2, 11, 32, 24), seed=3) > -1), normal((2, 11, 24))
    saved = {
        f"layers.{i}.experts.{j}.up.{name}": array[i, j].T
        for i, j in np.ndindex(2, 11)
        for name, array in (("weight", w), ("bias", bias))
    }
    rename, like = (
        (lambda name: (name[9:], int(name[7]))),
        {"experts": {"up": {"kernel": w * 0, "bias": bias * 0}}},
    )
    model = to_flax(loaded(tmp_path, saved), like, rename=rename)
    assert_trees_equal(densified(model), {"experts": {"up": {"kernel": w, "bias": bias}}})
    assert_trees_equal(from_flax(model, saved, rename=rename), saved)


def test_fused_experts_take_the_format_that_their_zeros_suit(tmp_path):
    dense = normal((3, 64, 64))
    saved = {
        "a.experts.w": dense * (abs(dense) > 0.6),
        "b.experts.w": dense,
        "c.experts.w": 0 * dense,
        "conv.weight": STACK,
    }
    weights = loaded(tmp_path, saved)
    assert [name for name, w in weights.items() if isinstance(w, jaxsparse.SparseMatrix)] == ["a.experts.w"]
    assert_trees_equal(
        jax.tree.map(abs, {name: as_dense(w) for name, w in weights.items()}), jax.tree.map(abs, saved)
    )


@pytest.mark.parametrize(
    ("weights", "like", "message"),
    [
        ({"experts.0.up.weight": np.eye(4)}, np.zeros((1, 4, 4)), "do not say whether"),
        ({"experts.up": np.eye(4)[None]}, {"kernel": np.zeros((1, 4, 4))}, "do not say whether"),
        ({"experts.1.up.weight": np.eye(4)}, {"kernel": np.zeros((2, 4, 4))}, r"got the experts \[1\]"),
    ],
)
def test_experts_that_are_missing_or_in_doubt_are_refused(weights, like, message):
    with pytest.raises(ValueError, match=message):
        to_flax(weights, {"experts": {"up": like}})


def mixtral(params, ids, config):
    def norm(x, layer):
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.rms_norm_eps) * layer["scale"]

    def rotated(x):
        a, b = jnp.split(x, 2, -1)
        angles = np.arange(len(x))[:, None, None] * 1e6 ** -(np.arange(a.shape[-1]) / a.shape[-1])
        return jnp.concatenate(
            [a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)], -1
        )

    x = params["model"]["embed_tokens"]["embedding"][ids]
    for layer in params["model"]["layers"].values():
        h, attention, experts = norm(x, layer["input_layernorm"]), layer["self_attn"], layer["mlp"]["experts"]
        q, k, v = ((h @ attention[f"{name}_proj"]["kernel"]).reshape(len(x), -1, 8) for name in "qkv")
        x += (
            jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True).reshape(x.shape)
            @ attention["o_proj"]["kernel"]
        )
        h = norm(x, layer["post_attention_layernorm"])
        gates, chosen = lax.top_k(h @ layer["mlp"]["gate"]["kernel"], 2)
        h, chosen = h.repeat(2, 0), chosen.ravel()
        up = [ragged(w["kernel"], h, chosen) for name, w in sorted(experts.items()) if name != "down_proj"]
        gate, up = jnp.split(jnp.concatenate(up, -1), 2, -1)
        y = ragged(experts["down_proj"]["kernel"], jax.nn.silu(gate) * up, chosen).reshape(len(x), 2, -1)
        x += (y * jax.nn.softmax(gates)[..., None]).sum(1)
    return norm(x, params["model"]["norm"]) @ params["lm_head"]["kernel"]


@pytest.mark.parametrize("fused", [False, True])
def test_a_mixtral_pruned_in_torch_gives_the_logits_of_transformers(fused, torch, transformers, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=50, num_hidden_layers=2, num_local_experts=4, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    theirs, ids = transformers.MixtralForCausalLM(config).eval(), np.arange(23) * 7 % 50
    with torch.no_grad():
        for name, w in theirs.named_parameters():
            if "experts" in name:
                groups = w.view(-1, 4)
                groups.scatter_(1, groups.abs().topk(2, largest=False).indices, 0)
        expected = theirs(torch.tensor(ids)[None]).logits[0].numpy()
    theirs.save_pretrained(tmp_path, save_original_format=not fused)

    def leaf(name, *shape):
        return {name: jax.ShapeDtypeStruct(shape, jnp.float32)}

    widths = {"gate_up_proj": 96} if fused else {"gate_proj": 48, "up_proj": 48}
    experts = {name: leaf("kernel", 4, 32, n) for name, n in widths.items()} | {
        "down_proj": leaf("kernel", 4, 48, 32)
    }
    layer = {
        "self_attn": {f"{name}_proj": leaf("kernel", 32, 32 if name in "qo" else 16) for name in "qkvo"},
        "mlp": {"gate": leaf("kernel", 32, 4), "experts": experts},
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], leaf("scale", 32)),
    }
    model = {
        "embed_tokens": leaf("embedding", 50, 32),
        "layers": {"0": layer, "1": layer},
        "norm": leaf("scale", 32),
    }
    names = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    rename = lambda name: ".".join(names.get(part, part) for part in name.split("."))
    params = to_flax(load_torch(tmp_path), {"model": model, "lm_head": leaf("kernel", 32, 50)}, rename=rename)
    assert all(
        isinstance(w["kernel"], jaxsparse.SemiSparse)
        for w in params["model"]["layers"]["1"]["mlp"]["experts"].values()
    )
    logits, messages = expansions(lambda: rewrite(lambda params: mixtral(params, ids, config))(params))
    assert messages == []
    assert_trees_close(logits, expected, 1e-5)
