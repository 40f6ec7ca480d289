"""to_flax into Linen and NNX, sparse and stock layers alike."""

import difflib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from helpers import assert_product, assert_trees_close, assert_trees_equal, block, normal, pruned, semi
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxsparse
from jaxsparse import SemiSparse, SemiSparseDense, to_flax
from jaxsparse.nnx import SemiSparseLinear

KEY = jax.random.key(0)
IDS = np.array([3, 0, 6])
DENSE = {
    "embed.weight": normal((7, 20)),
    "layers.0.weight": pruned((20, 20)).T,
    "layers.0.bias": normal((20,)),
    "layers.1.weight": pruned((20, 20), seed=1).T,
    "layers.1.bias": normal((20,), seed=1),
    "norm.weight": normal((20,), seed=2),
}
SPARSE = DENSE | {
    name: SemiSparse.from_dense(DENSE[name], -1) for name in ("layers.0.weight", "layers.1.weight")
}


def expected():
    x = DENSE["embed.weight"][IDS]
    for i in range(2):
        x = x @ DENSE[f"layers.{i}.weight"].T + DENSE[f"layers.{i}.bias"]
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * DENSE["norm.weight"]


class Linen(nn.Module):
    layer: type = SemiSparseDense

    def setup(self):
        self.embed, self.layers, self.norm = nn.Embed(7, 20), [self.layer(20) for _ in range(2)], nn.RMSNorm()

    def __call__(self, ids):
        return self.norm(self.layers[1](self.layers[0](self.embed(ids))))


class Nnx(nnx.Module):
    def __init__(self, layer=SemiSparseLinear, **options):
        rngs = nnx.Rngs(0)
        self.embed, self.norm = nnx.Embed(7, 20, rngs=rngs), nnx.RMSNorm(20, rngs=rngs)
        self.layers = nnx.List([layer(20, 20, rngs=rngs, **options) for _ in range(2)])

    __call__ = Linen.__call__.__wrapped__


@pytest.mark.parametrize("weights", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("layer", [SemiSparseDense, nn.Dense])
def test_linen(layer, abstract, weights):
    model = Linen(layer)
    like = jax.eval_shape(model.init, KEY, IDS) if abstract else model.init(KEY, IDS)
    variables = to_flax(weights, like)
    assert isinstance(variables["params"]["layers_0"]["kernel"], SemiSparse) == (
        layer is nn.Dense and weights is SPARSE
    )
    with jaxsparse.intercept():
        assert_trees_close(model.apply(variables, IDS), expected())


@pytest.mark.parametrize("weights", [DENSE, SPARSE], ids=["dense", "sparse"])
@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize("layer", [SemiSparseLinear, nnx.Linear])
def test_nnx(layer, abstract, weights):
    like = nnx.eval_shape(lambda: Nnx(layer)) if abstract else Nnx(layer)
    before = jax.tree.leaves(nnx.state(like))
    model = to_flax(weights, like)
    assert type(model.layers[0]) is (SemiSparseLinear if weights is SPARSE else layer)
    assert_trees_close(nnx.jit(Nnx.__call__)(model, IDS), expected())
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(like)), strict=True))


def test_a_flax_tree_is_not_transposed():
    dense = to_flax(DENSE, Linen(nn.Dense).init(KEY, IDS))
    sparse = to_flax(dense, Linen().init(KEY, IDS))
    assert_trees_equal(sparse, to_flax(SPARSE, sparse))
    assert_trees_equal(to_flax(sparse, sparse), sparse)
    assert_trees_equal(to_flax(dense["params"], dense["params"]), dense["params"])
    assert_trees_close(to_flax(sparse, Nnx())(IDS), expected())


def test_leaves_take_the_dtype_and_sharding_of_like():
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])):
        for layer in SemiSparseLinear, nnx.Linear:
            like = nnx.eval_shape(lambda layer=layer: Nnx(layer, param_dtype=jnp.bfloat16, kernel_init=init))
            matrix = to_flax(jax.device_get(SPARSE), like).layers[1].matrix
            assert matrix.dtype == jnp.bfloat16
            assert [leaf.sharding.spec for leaf in jax.tree.leaves(matrix)] == [P(None, "model")] * 2


def test_linen_annotations_are_kept():
    layer = SemiSparseDense(
        20, kernel_init=nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    )
    like = layer.init(KEY, normal((1, 20)))
    variables = to_flax({"weight": SPARSE["layers.0.weight"], "bias": DENSE["layers.0.bias"]}, like)
    assert jax.tree.structure(variables) == jax.tree.structure(like)
    assert_trees_close(
        layer.apply(variables, np.eye(20)), DENSE["layers.0.weight"].T + DENSE["layers.0.bias"]
    )


def test_rename_skips_and_fills_a_stack():
    like = nnx.vmap(lambda key: SemiSparseLinear(20, 20, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 2))

    def rename(name):
        first, *rest = name.split(".")
        return (rest[1], int(rest[0])) if first == "layers" else None

    layers = to_flax(SPARSE | {"layers.1.weight": DENSE["layers.1.weight"]}, like, rename=rename)
    np.testing.assert_array_equal(layers.matrix.to_dense(), [DENSE[f"layers.{i}.weight"].T for i in range(2)])
    with pytest.raises(ValueError, match=r"got the layers \[0\]"):
        to_flax(SPARSE, like, rename=lambda name: None if ".1." in name else rename(name))


def test_batch_statistics():
    weights = {
        name: abs(normal((4,), seed=i))
        for i, name in enumerate(["weight", "bias", "running_mean", "running_var"])
    }
    x = normal((3, 4))
    answer = (x - weights["running_mean"]) / np.sqrt(weights["running_var"] + 1e-5) * weights[
        "weight"
    ] + weights["bias"]
    weights["num_batches_tracked"] = np.array(9)
    norm = nn.BatchNorm(use_running_average=True)
    assert_trees_close(norm.apply(to_flax(weights, norm.init(KEY, x)), x), answer)
    assert_trees_close(
        to_flax(weights, nnx.BatchNorm(4, use_running_average=True, rngs=nnx.Rngs(0)))(x), answer
    )


def test_one_error_lists_every_problem():
    weights = DENSE | {
        "layers.0.weight": normal((20, 20)),
        "layers.1.weight": np.eye(20, dtype=np.int8),
        "layers.1.bias": normal((19,)),
        "embed.embedding": DENSE["embed.weight"],
    }
    weights["nrom.weight"] = weights.pop("norm.weight")
    with pytest.raises(ValueError) as error:
        to_flax(weights, Nnx())
    for problem in [
        "'nrom.weight' is left over (is it 'norm/scale'?)",
        "'norm/scale' is missing",
        "'layers.0.weight', as [in, out], does not fit 'layers/0/kernel': SemiSparse.from_dense",
        "'layers.1.weight' is int8",
        "'layers.1.bias' gives shape (19,), but 'layers/1/bias' needs (20,)",
        "'embed.weight' and 'embed.embedding' both go to",
    ]:
        assert problem in str(error.value)


def test_a_layer_that_cannot_take_a_sparse_weight_says_so():
    with pytest.raises(ValueError, match=r"the Own that holds 'layers/1/kernel' needs a dense one"):
        to_flax(SPARSE, Nnx(type("Own", (nnx.Linear,), {})))


def test_a_dense_nnx_model_or_its_state_goes_into_sparse_layers():
    dense = to_flax(DENSE, Nnx(nnx.Linear))
    restored = jax.tree.map(lambda leaf: {"value": leaf}, nnx.to_pure_dict(nnx.state(dense)))
    for source in dense, nnx.state(dense), restored, to_flax(SPARSE, Nnx()):
        assert_trees_close(to_flax(source, Nnx())(IDS), expected())


def test_a_weight_takes_the_format_of_its_layer():
    rows = {
        name: jaxsparse.asarray(w, "csr") if isinstance(w, SemiSparse) else w for name, w in SPARSE.items()
    }
    assert_trees_close(to_flax(rows, Nnx())(IDS), expected())
    assert_trees_close(to_flax(SPARSE, Nnx(jaxsparse.nnx.SparseLinear, sparsity=0.5))(IDS), expected())


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        def body(layer, x, _):
            return layer(x).reshape(x.shape), None

        scan = nn.scan(body, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return scan(nn.DenseGeneral((4, 5), name="heads"), x, None)[0]


@pytest.mark.parametrize(
    ("formats", "cls"),
    [
        ([{"format": "2:4", "axis": -1}, {"format": "csr"}], SemiSparse),
        (
            [{"format": "block", "block_shape": (4, 10)}, {"format": "block", "block_shape": (2, 4)}],
            jaxsparse.BlockSparse,
        ),
        ([{"format": "csr"}, {"format": "block", "block_shape": (2, 4)}], jaxsparse.CSC),
        ([{"format": "bitmap", "axis": -1}, {"format": "bitmap"}], jaxsparse.Bitmap),
    ],
)
def test_layers_in_different_formats_fill_a_scanned_stack_with_heads(formats, cls):
    weights = {name: w for name, w in DENSE.items() if name.startswith("layers")}
    weights |= {
        f"layers.{i}.weight": jaxsparse.asarray(DENSE[f"layers.{i}.weight"], **formats[i]) for i in range(2)
    }
    x = answer = normal((3, 20))
    like = jax.eval_shape(Scanned().init, KEY, x)
    variables = to_flax(
        weights, like, rename=lambda name: (f"heads/{name.split('.')[2]}", int(name.split(".")[1]))
    )
    kernel = variables["params"]["heads"]["kernel"]
    assert isinstance(kernel, cls) and (kernel.shape, kernel.kernel_shape) == ((2, 20, 20), (20, 4, 5))
    for i in range(2):
        answer = answer @ DENSE[f"layers.{i}.weight"].T + DENSE[f"layers.{i}.bias"]
    with jaxsparse.intercept():
        assert_trees_close(Scanned().apply(variables, x), answer)


def test_a_general_layer_on_other_axes_refills_and_trains():
    def general():
        return nnx.LinearGeneral((4, 8), (2, 3), axis=(2, 0), rngs=nnx.Rngs(0))

    dense, x = general(), normal((4, 5, 8))
    dense.kernel[...] = pruned((32, 6)).reshape(4, 8, 2, 3)
    weights = {"weight": SemiSparse.from_dense(pruned((32, 6))).T, "bias": jnp.zeros(6)}
    sparse = to_flax(weights, nnx.eval_shape(general))
    assert_trees_close(sparse(x), dense(x))
    assert_trees_close(to_flax(dense, sparse)(x), dense(x))
    gradients = nnx.grad(lambda layer: layer(x).sum())(sparse)
    assert (gradients.kernel.shape, gradients.bias.shape) == ((16, 6), (2, 3))


def filled(style, name, weight, *arguments, **options):
    """The kernel of one 18 x 10 layer filled with a torch weight, and a function that applies the layer."""
    options["use_bias"] = False
    if style == "nnx":
        layer = nnx.Linear if name is None else getattr(jaxsparse.nnx, f"{name}Linear")
        like = nnx.eval_shape(lambda: nnx.Sequential(layer(18, 10, *arguments, **options, rngs=nnx.Rngs(0))))
        model = jaxsparse.to_flax({"layers.0.weight": weight}, like)
        return model.layers[0].matrix, model
    model = nn.Sequential(
        [(nn.Dense if name is None else getattr(jaxsparse, f"{name}Dense"))(10, *arguments, **options)]
    )
    variables = jaxsparse.to_flax(
        {"layers.0.weight": weight}, jax.eval_shape(model.init, jax.random.key(0), jnp.ones(18))
    )
    whole = jaxsparse.merge(variables.get("params", {}), variables.get("sparsity"))
    return whole["layers_0"]["kernel"], jaxsparse.intercept()(lambda x: model.apply(variables, x))


@pytest.mark.parametrize("style", ["linen", "nnx"])
@pytest.mark.parametrize("source", ["dense", "block", "quantised"])
def test_block_layers_take_any_weight_that_fits(style, source):
    w, dense = block((10, 18), (2, 4))
    q = jaxsparse.quantize(w, jnp.int8, axis=-1)
    weight, dense = {"dense": (dense, dense), "block": (w, dense), "quantised": (q, q.to_dense())}[source]
    kernel, apply = filled(style, "BlockSparse", weight, (4, 2), nblocks=24)
    kernel.validate()
    assert (kernel.nblocks, kernel.dtype) == (24, jnp.float32)
    assert_product(apply(np.eye(18, dtype=np.float32)), np.eye(18), dense.T)
    with pytest.raises(ValueError, match=r"does not fit.*room"):
        filled(style, "BlockSparse", weight, (4, 2), nblocks=3)


@pytest.mark.parametrize("style", ["linen", "nnx"])
@pytest.mark.parametrize("name", [None, "BlockSparse", "SemiSparse"])
def test_quantised_weights_stay_so_and_quantised_layers_round_float_ones(style, name):
    w = semi((18, 10))[0].T if name == "SemiSparse" else block((10, 18), (2, 4))[0]
    q = jaxsparse.quantize(w, jnp.int8, axis=-1)
    arguments, options = ((4, 2), 0) if name == "BlockSparse" else (), {"quantize": jnp.int8} if name else {}
    for weight in (q, w) if name else (q,):
        kernel, apply = filled(style, name, weight, *arguments, **options)
        assert isinstance(kernel, jaxsparse.Quantized)
        np.testing.assert_array_equal(kernel.to_dense(), q.to_dense().T)
        assert_product(apply(np.eye(18, dtype=np.float32)), np.eye(18), q.to_dense().T)


@pytest.mark.parametrize(
    "nest",
    [
        lambda w: {"a": {"fc.weight": w}},
        lambda w: {"a": {"fc": {"weight": w}}},
        lambda w: {"params": {"a.fc.weight": w}},
    ],
)
def test_nested_torch_weights_are_transposed(nest):
    like = {"a": {"fc": {"kernel": jnp.zeros((6, 6))}}}
    np.testing.assert_array_equal(to_flax(nest(normal((6, 6))), like)["a"]["fc"]["kernel"], normal((6, 6)).T)


def test_a_flax_parameter_called_weight_is_not_taken_for_a_kernel():
    with pytest.raises(ValueError, match="'weight' is left over"):
        to_flax({"params": {"weight": normal((6, 6))}}, {"kernel": jnp.zeros((6, 6))})


def test_collections_that_repeat_a_path_stay_apart():
    params = nn.Dense(4).init(KEY, jnp.ones(4))["params"]
    like = {"params": params, "ema": params, "constants": {"table": jnp.zeros(3)}}
    with pytest.raises(ValueError, match="'kernel' is missing"):
        to_flax({"bias": jnp.ones(4)}, like)
    filled = to_flax({"weight": normal((4, 4)), "bias": jnp.ones(4), "table": jnp.ones(3)}, like)
    assert_trees_equal(filled["ema"], params)
    assert_trees_equal(filled["params"], {"kernel": normal((4, 4)).T, "bias": jnp.ones(4)})
    assert filled["constants"]["table"].all()
    assert_trees_equal(to_flax(filled, jax.eval_shape(lambda: like)), filled)


def test_the_buffers_of_an_nnx_model_come_along():
    make = lambda value: nnx.Dict(table=nnx.Variable(jnp.full(3, value)), w=nnx.Param(jnp.full(3, value)))
    assert to_flax(make(2.0), make(0.0)).table[...].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.3, "int8"), (300, "int8"), (-1, "uint32"), (2, "bool"), (1e6, "float16"), (1j, "float32")],
)
@pytest.mark.parametrize("name", ["kernel", "table"])
def test_a_cast_that_would_lose_values_is_refused(name, value, dtype):
    with pytest.raises(ValueError, match=f"holds values that the {dtype} of '{name}' cannot"):
        to_flax({name: jnp.full((2, 2), value)}, {name: jnp.zeros((2, 2), dtype)})


def test_whole_numbers_fit_an_integer_leaf():
    assert to_flax({"ids": np.float32([3, -4])}, {"ids": jnp.zeros(2, "int8")})["ids"].tolist() == [3, -4]


def test_hints_take_few_comparisons_however_large_the_model(monkeypatch):
    compared, close = [], difflib.get_close_matches
    counting = lambda word, candidates, **options: (
        compared.extend(candidates) or close(word, candidates, **options)
    )
    monkeypatch.setattr(difflib, "get_close_matches", counting)
    leaf = np.zeros(1, np.float32)
    like = {f"block_{i}": {name: {"bias": leaf} for name in ("query", "up", "down")} for i in range(400)}
    weights = {f"h.{i}.{name}.bias": leaf for i in range(400) for name in ("query", "up", "down")}
    with pytest.raises(ValueError, match=r"'h.7.up.bias' is left over \(is it 'block_7/up/bias'"):
        to_flax(weights, like)
    assert len(compared) < len(weights)
