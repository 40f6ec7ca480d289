"""Operations on a mesh: their answers, and the collectives that they take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from helpers import assert_product, assert_trees_close, bitmap, block, csc, csr, normal, semi
from jax.sharding import PartitionSpec as P
from meshes import collectives, each_kind, mesh_of, run, with_gradients

import jaxsparse
from jaxsparse import AttentionMask, Panels, attention, matmul, quantize, shardings, sparsify
from jaxsparse._src.ops.panels import in_panels

M, K, N = 8, 128, 64
X, BIAS = normal((M, K)), normal((N,))

# Of x and of the kernel, and the sums over devices that the product takes.
PARALLEL = {
    "data": (P("data"), P(), 0),
    "column": (P(), P(None, "model"), 0),
    "row": (P(None, "model"), P("model"), 1),
    "data_column": (P("data"), P(None, "model"), 0),
    "data_row": (P("data", "model"), P("model"), 1),
}
WEIGHTS = {
    "semi": lambda: semi((K, N))[0],
    "int8": lambda: quantize(semi((K, N))[0], jnp.int8),
    "int8_both": lambda: quantize(semi((K, N))[0], jnp.int8, activations=True),
    "runtime": lambda: normal((K, N)),
}
LISTED = {
    "block": lambda shape=(K, N): block(shape, (8, 4))[0],
    "bitmap": lambda shape=(K, N): bitmap(shape)[0],
    "csr": lambda shape=(K, N): csr(shape)[0],
    "csc": lambda shape=(K, N): csc(shape)[0],
    "block_int8": lambda shape=(K, N): quantize(block(shape, (8, 4))[0], jnp.int8),
}
EVERY = LISTED | {"semi": lambda shape: semi(shape)[0]}
PANELED = {
    "bitmap_by_output": lambda shape: in_panels(bitmap(shape)[0], 4, -1),
    "csc_by_input": lambda shape: in_panels(csc(shape)[0], 4, -2),
    "block_by_output": lambda shape: in_panels(block(shape, (8, 4))[0], 4, -1),
}


def layer(x, w, bias):
    w = w if isinstance(w, jaxsparse.SparseMatrix) else sparsify(w)
    return matmul(x, w, bias=bias, activation="gelu")


def only_sums(found):
    assert set(found) <= {"all-reduce"}, found


@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("parallel", PARALLEL)
def test_a_semi_layer_gathers_nothing(kind, weight, parallel):
    x_spec, w_spec, sums = PARALLEL[parallel]
    args, specs = (X, WEIGHTS[weight](), BIAS), (x_spec, w_spec, P(*w_spec[1:]))
    _, found = run(layer, args, specs, mesh_of(kind))
    only_sums(found)
    assert len(found.get("all-reduce", [])) == sums * (2 if weight == "int8_both" else 1)  # and x's maxima
    only_sums(run(with_gradients(layer), args, specs, mesh_of(kind))[1])


@each_kind
def test_a_row_parallel_sum_is_float32_and_rounded_once(kind):
    (w, dense), x = semi((K, N), "bfloat16"), X.astype(jnp.bfloat16)
    y, found = run(layer, (x, w, BIAS), (P(None, "model"), P("model"), P()), mesh_of(kind), 2**-7)
    assert found == {"all-reduce": [f"f32[{M},{N}]"]}
    assert_product(y, x, dense, BIAS, "gelu")


@each_kind
@pytest.mark.parametrize("weight", ["semi", "int8"])
def test_fsdp_gathers_only_compressed_leaves(kind, weight):
    """With fewer tokens than rows of values, Auto axes would also pass the cotangents around."""

    def model(x, w, second):
        return layer(layer(x, w, BIAS), second, None)

    def gradients(x, *weights):
        y, ((_, *grads),) = with_gradients(model)(x, *weights)
        return y, grads

    second = semi((N, K))[0] if weight == "semi" else quantize(semi((N, K))[0], jnp.int8)
    args, dtype = (normal((K, K)), WEIGHTS[weight](), second), "f32" if weight == "semi" else "s8"
    leaves = {f"{dtype}[{k // 2},{n}]" for k, n in [(K, N), (N, K)]}
    leaves |= {f"u16[{k // 16},{n}]" for k, n in [(K, N), (N, K)]}
    for fn in model, gradients:
        _, found = run(fn, args, P("data"), mesh_of(kind))
        assert set(found.pop("all-gather")) == leaves
        assert set(found) <= {"all-reduce", "reduce-scatter"}, found


@each_kind
@pytest.mark.parametrize("w_spec", [P("model"), P(None, "model")])
def test_a_transposed_view_gathers_nothing(kind, w_spec):
    args, specs = (semi((K, N))[0].T, X.T), (w_spec, P(w_spec[1] if len(w_spec) > 1 else None, "data"))
    only_sums(run(with_gradients(matmul), args, specs, mesh_of(kind))[1])


@pytest.mark.parametrize("weight", ["semi", "int8", "runtime"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_column_and_a_row_layer_under_shard_map(weight, check_vma):
    def hidden(x, up, down):
        return layer(x, up, None) @ down

    args, specs = (X, WEIGHTS[weight](), semi((N, K))[0]), (P("data"), P(None, "model"), P("model"))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(with_gradients(hidden))(*(args := jax.device_get(args)))
    with jax.set_mesh(mesh_of("explicit")):
        specs = shardings(args, specs)
        mapped = jax.shard_map(
            lambda *args: jax.lax.psum(hidden(*args), "model"),
            in_specs=specs,
            out_specs=P("data"),
            check_vma=check_vma,
        )
        compiled = jax.jit(with_gradients(mapped)).lower(*(placed := jax.device_put(args, specs))).compile()
        assert_trees_close(compiled(*placed), expected)
    only_sums(collectives(compiled))


@each_kind
@pytest.mark.parametrize("weight", ["semi", "int8", "runtime"])
@pytest.mark.parametrize("shape", [(576, 24), (40, 24), (24, 8)])
@pytest.mark.parametrize("row", [True, False])
def test_a_split_through_a_group_or_a_word(kind, weight, shape, row):
    w = normal(shape) if weight == "runtime" else semi(shape)[0]
    args = normal((M, shape[0])), quantize(w, jnp.int8) if weight == "int8" else w, normal(shape[1:])
    specs = (P(None, "model"), P("model"), P()) if row else (P(), P(None, "model"), P("model"))
    result, _ = run(with_gradients(layer), args, specs, mesh_of(kind, (1, 8)))
    assert np.isfinite(result[0]).all()


@each_kind
@pytest.mark.parametrize("weight", LISTED)
def test_dense_operands_of_block_and_csr_split_with_no_gather(kind, weight):
    w, mesh, both = LISTED[weight](), mesh_of(kind), ("data", "model")
    assert run(layer, (X, w, BIAS), (P(both), P(), P()), mesh)[1] == {}
    only_sums(run(with_gradients(layer), (X, w, BIAS), (P(both), P(), P()), mesh)[1])
    only_sums(run(with_gradients(matmul), (w, normal((2, N, 8))), (P(), P("data", None, "model")), mesh)[1])
    run(with_gradients(matmul), (X, w), (P("data", "model"), P()), mesh)  # through the blocks


@each_kind
@pytest.mark.parametrize("weight", LISTED)
@pytest.mark.parametrize("axis", [-1, -2])
def test_panels_keep_each_part_on_its_device(kind, weight, axis):
    w = LISTED[weight]()
    panels, x = Panels.from_matrix(w, 4, axis), X if axis == -1 else normal((N, M))
    product = (lambda w, x: x @ w) if axis == -1 else (lambda w, x: w @ x)
    specs = (P(None, "model"), P("data")) if axis == -1 else (P("model"), P(None, "data"))
    y, found = run(product, (panels, x), specs, mesh_of(kind))
    assert found == {}
    assert y.sharding.shard_shape(y.shape) == ((M // 2, N // 4) if axis == -1 else (K // 4, M // 2))
    assert_trees_close(y, product(w, x))
    only_sums(run(with_gradients(product), (panels, x), specs, mesh_of(kind))[1])


@each_kind
@pytest.mark.parametrize("weight", LISTED)
@pytest.mark.parametrize("held", [Panels.from_matrix, in_panels], ids=["Panels", "as layers hold them"])
def test_a_tensor_parallel_pair_in_panels_takes_one_sum_and_no_gather(kind, weight, held):
    up, down = LISTED[weight]((K, N)), LISTED[weight]((N, K))
    pair = lambda x, up, down: jax.nn.gelu(x @ up) @ down
    args, specs = (X, held(up, 4, -1), held(down, 4, -2)), (P("data"), P(None, "model"), P("model"))
    y, found = run(pair, args, specs, mesh_of(kind))
    assert found == {"all-reduce": [f"f32[{M // 2},{K}]"]}
    assert_trees_close(y, pair(X, up.to_dense(), down.to_dense()))
    only_sums(run(with_gradients(pair), args, specs, mesh_of(kind))[1])


@each_kind
@pytest.mark.parametrize(
    ("pattern", "amount"), [("unstructured", 0.5), ("unstructured", 0.98), ((16, 16), 0.75)], ids=str
)
def test_a_sharded_model_stays_tensor_parallel_when_it_is_reformatted(kind, pattern, amount):
    rngs = nnx.Rngs(0)
    dense = nnx.Sequential(nnx.Linear(K, 256, rngs=rngs), jax.nn.gelu, nnx.Linear(256, K, rngs=rngs))
    dense = jaxsparse.prune_model(dense, pattern, amount)
    expected = np.asarray(dense(X))
    with jax.set_mesh(mesh_of(kind)):
        for layer, spec in (dense.layers[0], P(None, "model")), (dense.layers[2], P("model", None)):
            layer.kernel.set_value(jax.device_put(np.asarray(layer.kernel[...]), spec))
            layer.bias.set_value(jax.device_put(np.asarray(layer.bias[...]), P(spec[1])))
        sparse = jaxsparse.reformat_model(dense)
        compiled = jax.jit(lambda model, x: model(x)).lower(sparse, X).compile()
        assert_trees_close(compiled(sparse, X), expected)
    assert list(collectives(compiled)) == ["all-reduce"]
    for layer in sparse.layers[::2]:
        assert layer.matrix.values.addressable_shards[0].data.size * 4 == layer.matrix.values.size


@each_kind
def test_panels_whose_even_split_would_cut_a_block(kind):
    w, dense = block((K, 24), (8, 16))
    args, specs = (X, Panels.from_matrix(w, 4)), (P(), P(None, "model"))
    (y, _), _ = run(with_gradients(lambda x, w: x @ w), args, specs, mesh_of(kind))
    assert_product(y, X, dense)


@each_kind
@pytest.mark.parametrize("weight", EVERY)
@pytest.mark.parametrize("how", ["batched", "vmap", "shared_x"])
def test_experts_split_by_their_leading_axis(kind, weight, how):
    w, x = EVERY[weight]((4, 32, 16)), normal((M, 32) if how == "shared_x" else (4, M, 32))
    fn = jax.vmap(matmul) if how == "vmap" else matmul
    specs = P("data") if how == "shared_x" else P("model", "data"), P("model")
    y, found = run(fn, (x, w), specs, mesh_of(kind))
    assert (found, y.sharding.shard_shape(y.shape)) == ({}, (1, M // 2, 16))
    only_sums(run(with_gradients(fn), (x, w), specs, mesh_of(kind))[1])


@each_kind
@pytest.mark.parametrize("weight", ["csr", "csc", "block", "semi"])
def test_sampled_products_and_softmax_split_by_batch(kind, weight):
    def fn(a, b, w):
        return jaxsparse.softmax(jaxsparse.sampled_matmul(a, b, w)) @ b.mT

    args = normal((2, 4, 32, 8)), normal((2, 4, 8, 16)), EVERY[weight]((32, 16))
    specs = P("data", "model"), P("data", "model"), P()
    assert run(with_gradients(fn), args, specs, mesh_of(kind))[1] == {}
    run(with_gradients(fn), args, (P(None, None, None, "model"), P(None, None, "model"), P()), mesh_of(kind))


@each_kind
@pytest.mark.parametrize("mask", ["causal", "documents", "csr"])
@pytest.mark.parametrize("kv_heads", [4, 1])
def test_attention_splits_by_batch_and_head(kind, mask, kv_heads):
    q, k, v = (normal((2, 40, heads, 8), seed=i) for i, heads in enumerate((8, kv_heads, kv_heads)))
    made = {
        "causal": lambda: AttentionMask.causal((40, 40)),
        "documents": lambda: AttentionMask.documents(np.arange(80).reshape(2, 40) // 7),
        "csr": lambda: csr((40, 40))[0].map(abs),
    }[mask]()
    made, heads = jax.device_get(made), P("data", None, "model")
    specs = heads, *[heads if kv_heads > 1 else P("data")] * 2
    _, found = run(with_gradients(lambda *x: attention(*x, made)), (q, k, v), specs, mesh_of(kind))
    assert set(found) == (set() if kv_heads > 1 else {"all-reduce"})


OPERATIONS = {
    "to_dense": lambda w: w.to_dense(),
    "mask": lambda w: w.mask(),
    "to_coo": lambda w: w.to_coo(),
    "sum": lambda w: (w.sum(), w.sum(-1), w.sum(-2)),
    "arithmetic": lambda w: (
        w * 2 + w * w - w * jnp.arange(w.shape[-1]) / jnp.ones((w.shape[-2], 1))
    ).to_dense(),
    "quantize": lambda w: [quantize(w, jnp.int8, axis).to_dense() for axis in (-1, -2)],
    "softmax": lambda w: jaxsparse.softmax(w).to_dense(),
    "sparsify_like": lambda w: jaxsparse.sparsify_like(w.to_dense() * 2, w).to_dense(),
}


@each_kind
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("weight", "shape", "spec"),
    [
        ("semi", (64, 16), P("model", "data")),
        ("semi", (24, 16), P("model", "data")),
        ("semi", (4, 32, 16), P("model", None, "data")),
        ("block", (4, 32, 16), P("model")),
        ("csc", (4, 32, 16), P("model")),
        ("bitmap", (4, 32, 16), P("model")),
        ("bitmap_by_output", (32, 16), P(None, "model")),
        ("csc_by_input", (32, 16), P("model")),
        ("block_by_output", (32, 16), P(None, "model")),
    ],
)
def test_other_operations_take_sharded_matrices(kind, operation, weight, shape, spec):
    w = (EVERY | PANELED)[weight](shape)
    run(OPERATIONS[operation], (w.with_values(w.pattern.cleared(w.values)),), (spec,), mesh_of(kind))


@each_kind
@pytest.mark.parametrize("weight", PANELED)
@pytest.mark.parametrize("format", ["csr", "bitmap", "int8"])
@pytest.mark.parametrize("shape", [(64, 64), (96, 512)])
def test_sharded_panels_convert_outside_jit(kind, weight, format, shape):
    def converted(w):
        return quantize(w, jnp.int8) if format == "int8" else jaxsparse.asarray(w, format)

    w = PANELED[weight](shape)
    expected = np.asarray(converted(w).to_dense())
    with jax.set_mesh(mesh_of(kind)):
        w = jax.device_put(w, shardings(w, P("model") if "input" in weight else P(None, "model")))
        assert_trees_close(converted(w).to_dense(), expected)


@pytest.mark.parametrize("panels", [None, (1, 4)])
@pytest.mark.parametrize("format", ["bitmap", "csc"])
def test_an_annotated_linen_layer_runs_on_its_mesh(format, panels):
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    layer = jaxsparse.SparseDense(N, 0.5, format=format, panels=panels, kernel_init=init)
    with jax.set_mesh(mesh := mesh_of("auto")):
        variables = jax.jit(layer.init)(jax.random.key(0), X)
        variables = jax.device_put(variables, nn.get_sharding(variables, mesh))
        compiled = jax.jit(layer.apply).lower(variables, X).compile()
        y, whole = (
            compiled(variables, X),
            jaxsparse.merge(*(nn.unbox(variables)[c] for c in ("params", "sparsity"))),
        )
        assert_product(y, X, whole["kernel"].to_dense())
    assert collectives(compiled) == {}


@each_kind
@pytest.mark.parametrize("pattern", ["2:4", "3:6", "unstructured", (4, 4)])
@pytest.mark.parametrize("shape", [(64, 16), (24, 12)])
def test_prune_takes_a_sharded_array(kind, pattern, shape):
    amount = None if pattern == "2:4" else 0.5
    fn = lambda w: jaxsparse.prune(w, pattern, amount).to_dense()
    run(fn, (normal(shape),), (P("model", "data"),), mesh_of(kind))


@each_kind
def test_a_graph_from_sharded_edges(kind):
    def fn(nodes, weights):
        return jaxsparse.CSR.from_coo(nodes, nodes // 2, weights, (9, 9)) @ jnp.arange(9.0)

    run(fn, (np.arange(32) % 9, normal((32,))), P("model"), mesh_of(kind))


@each_kind
@pytest.mark.parametrize("options", [{"decay": 1e-3}, {"sparse_inputs": True}])
def test_a_run_time_layer_with_a_replicated_bias_gathers_only_its_gradient(kind, options):
    def fn(x, kernel, bias):
        return jaxsparse.RuntimeSparseDense(N, **options).apply(
            {"params": {"kernel": kernel, "bias": bias}}, x
        )

    specs = P("data"), P(None, "model"), P()
    _, found = run(with_gradients(fn), (X, normal((K, N)), BIAS), specs, mesh_of(kind))
    assert found.pop("all-gather", None) in (None, [f"f32[{N}]"])
    only_sums(found)


@each_kind
def test_eager_calls(kind):
    w, dense = semi((K, N))
    args = jax.device_get((X, w))
    specs = [jax.NamedSharding(mesh_of(kind), spec) for spec in PARALLEL["data_row"][:2]]
    x, w = jax.device_put(args, shardings(args, tuple(specs)))
    assert_product(x @ w, X, dense)
    np.testing.assert_array_equal(w.to_dense(), dense)
