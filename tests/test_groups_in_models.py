"""4-bit codes and group scales in layers, whole models, meshes and files."""

import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from formats import grouped
from helpers import (
    assert_product,
    assert_same_bits,
    assert_trees_close,
    assert_trees_equal,
    normal,
    semi,
)
from jax import P
from meshes import each_kind, mesh_of, run

import jaxsparse
from jaxsparse import Quantized, prune_model, quantize, reformat_model
from jaxsparse._src.cli.main import main

INT4 = {"quantize": jnp.int4, "group_size": 32}


def test_layers_start_quantised_and_keep_their_scheme():
    layer, x = jaxsparse.nnx.SemiSparseLinear(80, 24, **INT4, rngs=nnx.Rngs(0)), normal((3, 80))
    assert (layer.matrix.code_dtype, layer.matrix.scale.shape) == (jnp.int4, (3, 24))
    assert list(nnx.state(layer, nnx.Param)) == ["bias"]
    layer.matrix = w = semi((80, 24))[0]
    assert_trees_equal(layer.matrix.to_dense(), quantize(w, jnp.int4, group_size=32).to_dense())
    assert_product(nnx.jit(lambda layer: layer(x))(layer), x, layer.matrix.to_dense())
    linen = jaxsparse.SemiSparseDense(24, **INT4)
    variables = linen.init(jax.random.key(0), x)
    assert_product(linen.apply(variables, x), x, variables["sparsity"]["kernel"].to_dense())
    with pytest.raises(ValueError, match="group_size needs quantize="):
        jaxsparse.SemiSparseDense(24, group_size=32).init(jax.random.key(0), x)


@pytest.mark.parametrize("code", [jnp.int4, jnp.int8])
@pytest.mark.parametrize("size", [32, 64, None])
def test_a_layer_keeps_the_codes_that_it_can_hold(code, size):
    layer = jaxsparse.nnx.SemiSparseLinear(160, 8, quantize=code, group_size=32, rngs=nnx.Rngs(0))
    layer.matrix, dense = grouped(semi, jnp.int4, size)((160, 8), "float32")
    assert (layer.matrix.code_dtype, layer.matrix.group_size) == (code, 32)
    np.testing.assert_array_equal(layer.matrix.to_dense(), dense)


def mlp(dtype=jnp.float32):
    return nnx.Sequential(
        nnx.Linear(80, 96, param_dtype=dtype, rngs=nnx.Rngs(0)),
        jax.nn.gelu,
        nnx.Linear(96, 40, param_dtype=dtype, rngs=nnx.Rngs(1)),
    )


def call(model, x):
    return model(x)


def correlated(seed, dtype="float32"):
    return (
        normal((600, 20), seed=seed) @ normal((20, 80), seed=9) / 4 + normal((600, 80), seed=seed) / 4
    ).astype(jnp.dtype(dtype))


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt", "admm"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("code", "size"),
    [
        ("int4", 32),
        ("int4", None),
        ("int8", 64),
        ("int8", None),
        ("float8_e4m3fn", 32),
        ("float8_e4m3fn", None),
    ],
)
def test_what_prune_model_rounds_is_stored_exactly(method, dtype, code, size):
    options = {"quantize": code, "group_size": size}
    pruned = prune_model(mlp(dtype), method=method, apply=call, data=[correlated(0, dtype)], **options)
    stored = reformat_model(pruned, **options)
    for mine, theirs in zip(stored.layers[::2], pruned.layers[::2], strict=True):
        assert (mine.matrix.code_dtype, mine.matrix.group_size, mine.matrix.pattern.format) == (
            code,
            size,
            "semi",
        )
        assert_trees_equal(mine.matrix.to_dense(), theirs.kernel[...])
    assert_trees_equal(jaxsparse.to_dense_model(stored), pruned)


@pytest.mark.parametrize("method", ["sparsegpt", "admm"])
@pytest.mark.parametrize(("pattern", "amount"), [("2:4", None), ("unstructured", 0.5)])
def test_error_feedback_beats_plain_rounding_on_new_data(method, pattern, amount):
    model, x = mlp(), correlated(1)
    prune = lambda **options: prune_model(
        model, pattern, amount, method=method, apply=call, data=[correlated(0)], **options
    )
    error = lambda other: float(jnp.square(other(x) - model(x)).mean())
    unrounded = prune()
    plain = jaxsparse.to_dense_model(reformat_model(unrounded, **INT4))
    assert error(prune(**INT4)) - error(unrounded) < 0.7 * (error(plain) - error(unrounded))


def test_a_model_that_is_sparse_already_is_quantised_too():
    sparse = reformat_model(prune_model(mlp()))
    assert_trees_equal(reformat_model(sparse, **INT4), reformat_model(prune_model(mlp()), **INT4))
    with pytest.raises(ValueError, match="'layers/0/kernel' is int8 already"):
        reformat_model(reformat_model(sparse, quantize=jnp.int8), **INT4)
    assert_trees_equal(reformat_model(reformat_model(sparse, **INT4), **INT4), reformat_model(sparse, **INT4))
    assert "2:4, int4 in groups of 32" in str(jaxsparse.report(reformat_model(sparse, **INT4)))


def test_what_gains_no_speed_or_no_memory_is_named():
    bitmaps = reformat_model(prune_model(mlp(), "unstructured", 0.5), **INT4)
    assert {row.dense_from for row in jaxsparse.report(bitmaps).rows} == {1}
    with pytest.warns(UserWarning, match="quantised nothing"):
        reformat_model(mlp(), **INT4)


@pytest.mark.parametrize("options", [{}, INT4], ids=["float", "int4"])
def test_to_flax_fills_abstract_annotated_variables_on_a_mesh(options):
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    layer, x = jaxsparse.SemiSparseDense(8, kernel_init=init, **options), normal((2, 64))
    w, dense = grouped(semi, jnp.int4)((64, 8), "float32")
    with jax.set_mesh(mesh_of("auto")):
        like = jax.eval_shape(layer.init, jax.random.key(0), x)
        variables = jaxsparse.to_flax({"params": {"kernel": w, "bias": np.zeros(8, np.float32)}}, like)
        assert_product(jax.jit(layer.apply)(variables, x), x, dense)


@pytest.mark.parametrize("subscripts", ["bi,io->bo", "bi,oi->bo"])
def test_a_scanned_stack_is_read_where_it_lies(subscripts):
    def apply(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(jnp.einsum(subscripts, x, w)), None), x, params["w"])[0]

    x, params = normal((2, 128), "bfloat16"), {"w": normal((3, 128, 128), "bfloat16") / 8}
    traced = {"apply": apply, "data": [x], **INT4}
    pruned = prune_model(params, method="magnitude", **traced)
    stored = reformat_model(pruned, **traced)
    compiled = jax.jit(jaxsparse.rewrite(apply)).lower(stored, x).compile()
    assert set(re.findall(r'target="jaxsparse_(\w+)', compiled.as_text())) == {"semi_layer_group_matmul"}
    assert not re.search(r"\[(1,)*(4|32|64),128\]\S* (copy|fusion|dynamic-slice|slice)", compiled.as_text())
    assert_trees_close(compiled(stored, x), apply(pruned, x), 3e-2)


@each_kind
@pytest.mark.parametrize("code", [jnp.int4, jnp.int8])
@pytest.mark.parametrize(("k", "size"), [(256, 32), (384, 64), (640, 256), (128, None)])
def test_a_tensor_parallel_pair_gathers_no_weight(kind, code, k, size):
    up, down = (grouped(semi, code, size)(shape, "float32")[0] for shape in [(96, k), (k, 40)])

    def pair(x, up, down):
        return jnp.tanh(x @ up) @ down

    _, found = run(pair, (normal((4, 96)) / 9, up, down), (P(), P(None, "model"), P("model")), mesh_of(kind))
    assert list(found) == ["all-reduce"]


@each_kind
@pytest.mark.parametrize("k", [72, 192, 256])
@pytest.mark.parametrize("spec", [P("model", "data"), P("data", "model")], ids=str)
def test_any_sharding_gives_the_same_results(kind, k, spec):
    (q, _), x = grouped(semi, jnp.int4, 64)((k, 24), "float32"), normal((4, k))

    def everything(x, q, w):
        gradient = jax.grad(lambda x: jnp.sin(x @ q).sum())(x)
        return x @ q, gradient, q.to_dense(), quantize(w, jnp.int4, group_size=64).to_dense()

    run(everything, (x, q, q.dequantize()), (P(), spec, spec), mesh_of(kind))


@pytest.mark.parametrize(("k", "size"), [(256, 64), (448, 128), (160, None), (384, 128)])
def test_a_shard_map_cannot_cut_a_group(k, size):
    (q, dense), x, mesh = grouped(semi, jnp.int4, size)((k, 8), "float32"), normal((2, k)), mesh_of("auto")
    product = lambda x, w: jax.lax.psum(x @ w, "data")
    with jax.set_mesh(mesh):
        specs = jaxsparse.shardings(q, P("data"))
        by_hand = jax.shard_map(product, in_specs=(P(None, "data"), specs), out_specs=P())
        if k == 256:
            assert_product(by_hand(x, q), x, dense)
        else:
            with pytest.raises((TypeError, ValueError), match=r"cut within|for groups of"):
                by_hand(x, q)
        written_for_dense = jax.shard_map(product, in_specs=(P(None, "data"), P("data")), out_specs=P())
        assert_product(jaxsparse.rewrite(written_for_dense)(x, q), x, dense)


def test_checkpoints_hold_the_packed_codes(tmp_path, capsys):
    q = grouped(semi, jnp.int4)((2, 80, 24), "bfloat16")[0]
    tree = {"q": q, "view": q.mT}
    like = jax.eval_shape(lambda: tree)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", tree)
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "orbax", tree), tree)
    assert_same_bits(serialization.from_bytes(like, serialization.to_bytes(tree)), tree)
    with pytest.raises(ValueError, match="packed"):
        serialization.from_bytes(Quantized(q.matrix, q.scale, group_size=32), serialization.to_bytes(q))
    by_64, by_96 = (quantize(semi((128, 8))[0], jnp.int4, group_size=size) for size in (64, 96))
    with pytest.raises(ValueError, match="scale_per_96"):
        serialization.from_bytes(by_96, serialization.to_bytes(by_64))
    jaxsparse.save(tmp_path / "file", tree)
    assert_same_bits(jaxsparse.load(tmp_path / "file"), tree)
    main(["inspect", str(tmp_path / "file"), "--json", "--plot", str(tmp_path / "plot.png")])
    facts = json.loads(capsys.readouterr().out)[0]
    assert (facts["dtype"], facts["group_size"], facts["bytes"]) == ("int4", 32, q.nbytes)


def test_bench_takes_groups(capsys):
    main(
        ["bench", "--shape", "256x64", "--tokens", "1", "--quantize", "int4", "--group-size", "128", "--json"]
    )
    assert json.loads(capsys.readouterr().out)["sparse_bytes"] == 256 * 64 * 3.25 / 8
