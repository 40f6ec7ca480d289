import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_same_bits, assert_trees_close, normal, pruned
from models import KINDS, WIDTH, X, case

import jaxsparse
from jaxsparse import CSC, CSR, BlockSparse, SemiSparse, prune, prune_model, quantize, reformat_model, report

PATTERNS = {
    "2:4": ("2:4",),
    "block": ((16, 16), 0.5),
    "bitmap": ("unstructured", 0.5),
    "csc": ("unstructured", 0.97),
}


def int8(w):
    return quantize(SemiSparse.from_dense(w), jnp.int8)


def count(model, format):
    return sum(row.format.startswith(format) for row in report(model).rows)


@pytest.mark.parametrize("format", PATTERNS)
@pytest.mark.parametrize("kind", KINDS)
def test_results_do_not_change(kind, format):
    model, run, kernels, options = case(kind)
    dense = prune_model(model, *PATTERNS[format], **options)
    before = jax.tree.map(np.array, dense)
    sparse = reformat_model(dense, **options)
    assert_same_bits(dense, before)
    assert type(sparse) is type(dense) and count(sparse, format) == kernels
    assert_trees_close(jax.jit(run)(sparse, X), jax.jit(run)(dense, X))
    assert_same_bits(reformat_model(sparse), sparse)


@pytest.mark.parametrize("kind", KINDS)
def test_stock_optax_trains_only_the_stored_values(kind):
    model, run, _, options = case(kind)
    dense = prune_model(model, **options)
    sparse, tx = reformat_model(dense, **options), optax.adamw(1e-2, weight_decay=0.1)
    if isinstance(sparse, nnx.Module):
        optimizer = nnx.Optimizer(sparse, tx, wrt=nnx.Param)
        patterns = jax.tree.map(np.array, nnx.state(sparse, jaxsparse.nnx.Pattern))

        @nnx.jit
        def step(model, optimizer):
            loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(X)).mean())(model)
            optimizer.update(model, gradients)
            return loss

        losses, state = [step(sparse, optimizer) for _ in range(5)], optimizer.opt_state
        assert_same_bits(nnx.state(sparse, jaxsparse.nnx.Pattern), patterns)
    else:
        (params, sparsity), losses = jaxsparse.split(sparse), []
        gradient = jax.jit(
            jax.value_and_grad(lambda p: jnp.square(run(jaxsparse.merge(p, sparsity), X)).mean())
        )
        state = tx.init(params)
        for _ in range(5):
            loss, gradients = gradient(params)
            updates, state = tx.update(gradients, state, params)
            params, losses = optax.apply_updates(params, updates), [*losses, loss]
    assert losses[-1] < 0.9 * losses[0]
    stored = sum(leaf.size // (1 + (np.mean(leaf != 0) == 0.5)) for leaf in jax.tree.leaves(dense))
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == 2 * stored + 1


@pytest.mark.parametrize("kind", KINDS)
def test_func_can_quantise_dense_kernels_or_sparse_ones(kind):
    model, run, kernels, options = case(kind)
    dense, shapes = prune_model(model, **options), set()
    small = reformat_model(dense, lambda w: shapes.add(w.shape[-2:]) or int8(w), **options)
    assert shapes <= {(32, 32), (32, 64), (64, 32)} and count(small, "2:4, int8") == kernels
    assert_trees_close(jax.jit(run)(small, X), jax.jit(run)(dense, X), 0.02)
    assert_same_bits(
        jax.tree.leaves(reformat_model(reformat_model(dense, **options), int8)), jax.tree.leaves(small)
    )
    assert_same_bits(reformat_model(small), small)


@pytest.mark.parametrize(
    ("w", "outcome"),
    [
        (pruned((70, 9), "bfloat16"), "2:4"),
        (pruned((2, 3, 64, 9), "float16"), "2:4"),
        (pruned((64, 32)).T, "bitmap"),
        (
            prune(normal((64, 64)), "unstructured", 0.25).to_dense(),
            "bitmap would store 75%, and is faster only up to 70%",
        ),
        (prune(normal((64, 64)), "unstructured", 0.3).to_dense(), "bitmap"),
        (prune(normal((64, 64)), "unstructured", 0.94).to_dense(), "bitmap"),
        (prune(normal((64, 64)), "unstructured", 0.95).to_dense(), "csc"),
        (prune(normal((128, 96)), (32, 16), 0.5).to_dense(), "block 32x16"),
        (
            prune(normal((128, 96)), (16, 16), 0.125).to_dense(),
            "block 16x16 would store 88%, and is faster only up to 55%",
        ),
        (prune(normal((70, 50)), (8, 8), 0.8).to_dense(), "block 8x8"),
        (prune(normal((64, 64)), (8, 8), 0.5).to_dense(), "bitmap"),
        (prune(normal((64, 64)), (4, 4), 0.8).to_dense(), "bitmap"),
        (normal((16, 16)), "not pruned"),
        (np.zeros((16, 16), np.float32), "all zeros"),
        (pruned((4, 1)), "too small for 2:4 to save bytes"),
        (np.zeros((0, 16, 4), np.float32), "empty"),
        (pruned((64, 8), "float8_e4m3fn"), "float8_e4m3fn needs its scales"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_default_choice(w, outcome):
    (result,) = reformat_model([w])
    (row,) = report([result]).rows
    if row.format == "dense":
        assert_same_bits(result, w)
        assert row.reason.startswith(outcome)
    else:
        result.validate()
        assert row.format == outcome and result.dtype == w.dtype and result.nbytes < w.nbytes
        np.testing.assert_array_equal(result.to_dense(), w)


def test_nan_and_subnormals_are_kept():
    w = pruned((64, 8))
    w[w != 0] = np.resize([np.nan, 1e-42, np.inf, 1.0], 256)
    assert np.asarray(reformat_model([w])[0].to_dense()).tobytes() == w.tobytes()


@pytest.mark.parametrize(
    ("patterns", "outcome"),
    [
        ([("unstructured", 0.96), ("unstructured", 0.99), ("unstructured", 1)], "csc"),
        ([((32, 16), 0.5), ((16, 48), 0.75), ((16, 16), 1)], "block 16x16"),
        ([("2:4",), ("unstructured", 0.999)], "2:4"),
        ([("2:4",), ("unstructured", 0.9)], "bitmap"),
        ([("2:4",), ("unstructured", 0.1)], "dense"),
    ],
)
def test_a_stack_gets_one_format_that_holds_every_layer(patterns, outcome):
    w = jnp.stack(
        [prune(normal((128, 96), seed=i), *pattern).to_dense() for i, pattern in enumerate(patterns)]
    )
    (result,) = reformat_model([w])
    assert report([result]).rows[0].format == outcome
    if outcome != "dense":
        result.validate()
        np.testing.assert_array_equal(result.to_dense(), w)


@pytest.mark.parametrize("format", PATTERNS)
def test_converting_needs_less_than_one_layer_beyond_the_result(format):
    layer = prune(normal((2048, 1024)), *PATTERNS[format]).to_dense()
    with jax.default_device(jax.devices("cpu")[0]):
        model = {
            "stack": jnp.array(np.stack([layer] * 6)),
            "layers": [jnp.array(np.array(layer)) for _ in range(3)],
        }
        tracemalloc.start()  # which sees NumPy, where the work is done
        result = reformat_model(model)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert count(result, format) == 4 and peak - report(result).nbytes < layer.nbytes


def test_what_was_shared_is_still_shared(tmp_path):
    first, second = (
        nnx.Linear(WIDTH, WIDTH, bias_init=nnx.initializers.normal(), rngs=nnx.Rngs(i)) for i in (0, 1)
    )
    second.kernel = first.kernel
    dense = prune_model(nnx.Sequential(first, second, first))
    jaxsparse.save(tmp_path / "model", sparse := reformat_model(dense))
    filled = jaxsparse.to_flax(
        {
            "layers/0/kernel": sparse.layers[0].matrix,
            "layers/0/bias": first.bias[...],
            "layers/1/bias": second.bias[...],
        },
        dense,
    )
    for model in (
        sparse,
        jaxsparse.load(tmp_path / "model", dense),
        jaxsparse.load(tmp_path / "model", sparse),
        filled,
    ):
        a, b, c = model.layers
        assert a is c and a is not b and a.kernel is b.kernel and a.pattern.meta is b.pattern.meta
        assert_trees_close(model(X), dense(X))
        assert report(model).nbytes == 16 * 32 * 4 + 2 * 32 * 2 + 2 * 32 * 4
    w = pruned((WIDTH, 8))
    tree = reformat_model({"encoder": w, "decoder": w})
    assert tree["encoder"] is tree["decoder"] and isinstance(tree["encoder"], SemiSparse)


@pytest.mark.parametrize("func", [None, int8, lambda w: BlockSparse.from_dense(w, (8, 8))])
@pytest.mark.parametrize("kind", ["nnx", "nnx scan"])
def test_a_converted_module_loads_from_its_dense_class(kind, func, tmp_path):
    model = case(kind).model
    jaxsparse.save(tmp_path / "model", sparse := reformat_model(prune_model(model), func))
    assert_same_bits(jaxsparse.load(tmp_path / "model", nnx.eval_shape(lambda: model)), sparse)
    with pytest.raises(ValueError, match=r"up/kernel' is .*, but like has float16"):
        jaxsparse.load(tmp_path / "model", jax.tree.map(lambda leaf: leaf.astype(jnp.float16), model))


def test_settings_carry_over():
    layer = prune_model(nnx.Linear(WIDTH, 8, dtype=jnp.bfloat16, use_bias=False, rngs=nnx.Rngs(0)))
    assert_trees_close(reformat_model(layer)(X), layer(X), 2**-7)
    layer = jaxsparse.nnx.SemiSparseLinear(WIDTH, 8, activation="relu", rngs=nnx.Rngs(0))
    other = reformat_model(layer, CSR.from_dense)
    assert isinstance(other.matrix, CSC)
    assert_trees_close(other(X), layer(X))


def doubled(*args, **kwargs):
    return 2 * jax.lax.dot_general(*args, **kwargs)


def test_a_layer_with_a_product_of_its_own_stays_dense():
    layers = [
        nnx.Linear(WIDTH, 8, dot_general=doubled, rngs=nnx.Rngs(0)),
        nnx.LoRALinear(WIDTH, 8, lora_rank=2, rngs=nnx.Rngs(0)),
    ]
    result = reformat_model(prune_model(layers))
    reasons = [row.reason for row in report(result).rows if row.path.endswith("kernel")]
    assert reasons == [f"this {name} has a product of its own" for name in ("Linear", "LoRALinear")]
    variables = reformat_model({"params": {"kernel": pruned((WIDTH, 8))}})
    with jaxsparse.intercept(), pytest.raises(TypeError, match="a dot_general of its own"):
        nn.Dense(8, use_bias=False, dot_general=doubled).apply(variables, X)


@pytest.mark.parametrize("wrapper", [nnx.SpectralNorm, nnx.WeightNorm])
@pytest.mark.parametrize("pattern", [("2:4",), ("unstructured", 0.9)], ids=str)
def test_a_normalised_nnx_kernel_stays_dense(wrapper, pattern):
    rngs = nnx.Rngs(0)
    shared, free = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2))
    model = nnx.Sequential(shared, wrapper(nnx.Sequential(shared), rngs=rngs), free)
    model = prune_model(model, *pattern, method="wanda", calibrate=lambda model: model(X))
    result = reformat_model(model)
    reasons = [row.reason for row in report(result).rows if row.path.endswith("kernel")]
    assert reasons[0] == f"a {wrapper.__name__} reads it" and not reasons[1]
    assert_trees_close(result(X), model(X))

    one = wrapper(nnx.Linear(WIDTH, 8, use_bias=False, rngs=rngs), rngs=rngs)
    weights = nnx.to_pure_dict(nnx.state(one, nnx.Any(nnx.Param, nnx.BatchStat)))
    weights["layer_instance"]["kernel"] = prune(one.layer_instance.kernel[...], *pattern)
    with pytest.raises(ValueError, match=f"'layer_instance/kernel' is inside a {wrapper.__name__}"):
        jaxsparse.to_flax(weights, one)


class InSetup(nn.Module):
    def setup(self):
        self.first = nn.SpectralNorm(nn.Dense(WIDTH))

    def __call__(self, x):
        return self.first(x, update_stats=False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda x: nn.SpectralNorm(nn.Dense(WIDTH))(x, update_stats=False),
            "SpectralNorm reads 'Dense_0/kernel'",
        ),
        (lambda x: InSetup()(x), "SpectralNorm reads 'InSetup_0/first/layer_instance/kernel'"),
        (lambda x: nn.WeightNorm(nn.Dense(WIDTH))(x), "WeightNorm reads 'Dense_0/kernel'"),
        (lambda x: nn.Einsum((WIDTH, WIDTH), "...i,io->...o")(x), "Einsum reads 'Einsum_0/kernel'"),
        (
            lambda x: nn.OptimizedLSTMCell(WIDTH)((x, x), x)[1],
            "OptimizedLSTMCell reads 'OptimizedLSTMCell_0/h./kernel'",
        ),
    ],
)
def test_linen_modules_that_read_a_kernel_refuse_a_sparse_one(body, message):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(8, name="head")(body(x))

    with jaxsparse.intercept():
        variables = prune_model(Model().init(jax.random.key(0), X), "unstructured", 0.9)
        with pytest.raises(TypeError, match=message):
            Model().apply(reformat_model(variables), X)
        rest = reformat_model(variables, where=lambda path: path == "head/kernel")
        assert_trees_close(Model().apply(rest, X), Model().apply(variables, X))


def test_where_and_none_leave_a_kernel_dense():
    params = {"a": pruned((WIDTH, 8)), "c": pruned((WIDTH, 4))}
    for result in (
        reformat_model(params, where=lambda path: path == "a"),
        reformat_model(params, lambda w: SemiSparse.from_dense(w) if w.shape[1] == 8 else None),
    ):
        assert isinstance(result["a"], SemiSparse)
        assert_same_bits(result["c"], params["c"])


@pytest.mark.parametrize(
    ("func", "error", "message"),
    [
        (SemiSparse.from_dense, ValueError, "at most 2"),
        (lambda w: w, TypeError, "must give a sparse matrix or None"),
        (lambda w: prune(w[:4]), ValueError, "for a kernel of shape"),
        (lambda w: prune(w.T).T, ValueError, "along its output"),
        (lambda w: prune(w).astype(jnp.int8), TypeError, "has no scales"),
    ],
)
def test_a_bad_func_names_the_layer(func, error, message):
    with pytest.raises(error, match=f"(?s){message}.*converting 'mlp/w'"):
        reformat_model({"mlp": {"w": normal((8, 8))}}, func)


def test_ambiguous_axes_raise():
    with pytest.raises(ValueError, match="Pass axes="):
        reformat_model(case("linen scan").model)
