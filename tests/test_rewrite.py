"""`rewrite`, `dot_general` and `einsum`: however a product is written, it runs sparse and gives the dense answer."""

import dataclasses
import functools
import re
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from formats import VARIANTS
from helpers import assert_trees_close, csc, normal, semi
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType
from rewriting import assert_rewritten, assert_same_gradients, count_products, densified, expansions

import jaxsparse
from jaxsparse import rewrite

X = jnp.asarray(normal((3, 16)))


def weight(*shape):
    return semi(shape)[0] * 0.25


@pytest.mark.parametrize("name", VARIANTS)
def test_every_format_is_rerouted_on_either_side_and_in_a_stack(name):
    w = VARIANTS[name]((2, 16, 24), "float32")[0]

    def fn(w, x):
        y = jnp.einsum("bi,io->ob", x, w[0])
        return jnp.dot(w[1], y)

    assert_rewritten(fn, w, X, sparse=2, gradients=not isinstance(w, jaxsparse.Quantized))


FORMS = {
    "heads out": lambda w, x: jnp.einsum("bi,ihd->hbd", x, w.reshape(16, 4, 6)),
    "heads in": lambda w, x: jnp.einsum("bdh,hdo->bo", x.reshape(3, 8, 2), w.reshape(2, 8, 24)),
    "transposed heads": lambda w, x: jnp.einsum("hid,bi->bdh", w.reshape(16, 4, 6).transpose(1, 0, 2), x),
    "transposed and joined": lambda w, x: x @ w.reshape(16, 4, 6).transpose(0, 2, 1).reshape(16, 24),
    "inputs in another order": lambda w, x: x @ w.reshape(2, 8, 24).swapaxes(0, 1).reshape(16, 24),
    "weight first": lambda w, x: w.T @ x.T,
    "vector": lambda w, x: w.T @ x[0],
    "mapped": lambda w, x: jax.vmap(lambda row: w.T @ row)(x),
    "axes of one": lambda w, x: x[None] @ w[None],
    "many axes of tokens": lambda w, x: jnp.einsum("aibc,io->cboa", jnp.stack([x.T, 2 * x.T])[..., None], w),
    "tensordot": lambda w, x: jnp.tensordot(x.T, w, (0, 0)),
    "copied and named": lambda w, x: x @ checkpoint_name(jax.device_put(jnp.array(w)), "w"),
    "stopped": lambda w, x: x @ lax.stop_gradient(w),
    "barrier": lambda w, x: x @ lax.optimization_barrier(w),
    "some outputs": lambda w, x: x @ w[:, 5:11],
    "every third output": lambda w, x: x @ w[:, 1::3],
    "split": lambda w, x: [x @ part for part in jnp.split(w, 3, 1)],
    "interleaved parts": lambda w, x: [
        jnp.tensordot(x, w.reshape(16, 4, 3, 2)[:, :, i], 1) for i in range(3)
    ],
    "unstacked parts": lambda w, x: [x @ part for part in jnp.unstack(w.reshape(16, 2, 12), axis=1)],
    "within one part": lambda w, x: x @ w.reshape(16, 4, 6).mT.reshape(16, 24)[:, 5:7],
    "traced outputs": lambda w, x: x @ lax.dynamic_slice_in_dim(w, jnp.argmax(x[0]) + 9, 12, 1),
    "jitted": lambda w, x: jax.jit(lambda w, x: functools.reduce(lambda y, _: jnp.sin(y), range(20), x @ w))(
        w, x
    ),
    "remat": lambda w, x: jax.checkpoint(lambda w, x: jnp.tanh(x @ w))(w, x),
    "closed over by a scan": lambda w, x: lax.scan(lambda c, row: (c + row @ w, c), jnp.zeros(24), x),
    "cond": lambda w, x: lax.cond(x[0, 0] > x[0, 0] - 1, lambda: x @ w, lambda: jnp.zeros((3, 24))),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_is_followed_to_one_sparse_product(form):
    assert_rewritten(FORMS[form], weight(16, 24), X)


def layer(x, w):
    return jnp.tanh(jnp.einsum("bi,io->bo", x, w)), x


STACKS = {
    "scan": (lambda w, x: lax.scan(layer, x, w), 1),
    "reversed scan": (lambda w, x: lax.scan(layer, x, w, reverse=True, unroll=3), 1),
    "part of a stack": (lambda w, x: lax.scan(layer, x, w[1::2]), 1),
    "nested scans": (
        lambda w, x: lax.scan(lambda x, w: lax.scan(layer, x, w), x, w.reshape(2, 2, 16, 16)),
        1,
    ),
    "shuffled": (
        lambda w, x: lax.scan(layer, x, w.reshape(2, 2, 16, 16).swapaxes(0, 1).reshape(4, 16, 16)),
        1,
    ),
    "unrolled": (lambda w, x: functools.reduce(lambda x, w: layer(x, w)[0], w, x), 4),
    "traced index": (lambda w, x: lax.fori_loop(0, 4, lambda i, x: layer(x, w[-i])[0], x), 1),
    "clamped index": (lambda w, x: x @ w[jnp.argmax(x[0]) + 9], 1),
    "take": (lambda w, x: x @ jnp.take(w, jnp.argmax(x[0]) % 4, axis=0), 1),
    "experts on all tokens": (lambda w, x: jnp.einsum("bi,eio->beo", x, w), 1),
    "experts on their own": (lambda w, x: jnp.einsum("bei,eio->ebo", x[:, None] * x[0, :4, None], w), 1),
    "sum of experts": (lambda w, x: jnp.einsum("bei,eio->bo", x[:, None] * x[0, :4, None], w), 1),
    "ensemble": (lambda w, x: jax.vmap(layer, (None, 0))(x, w), 1),
    "each layer jitted": (lambda w, x: [jax.jit(FORMS["jitted"])(w[i], x) for i in range(2)], 2),
}


@pytest.mark.parametrize("form", STACKS)
def test_a_stack_is_followed_to_its_products(form):
    fn, sparse = STACKS[form]
    assert_rewritten(fn, weight(4, 16, 16), X, sparse=sparse)


def test_a_stack_may_share_one_pattern():
    w = weight(16, 16)
    assert_rewritten(STACKS["scan"][0], w.with_values(jnp.stack([w.values, -w.values])), X)


def test_an_index_that_misses_the_stack_gives_nan_as_in_jax():
    assert jnp.isnan(rewrite(lambda w, i: X @ jnp.take(w, i, axis=0))(weight(4, 16, 16), jnp.int32(4))).all()


def test_a_while_loop_may_multiply_in_its_test_and_its_body():
    def fn(w, x):
        return lax.while_loop(lambda c: (c[1] < 3) & jnp.isfinite(c[0] @ w).all(),
                              lambda c: (jnp.tanh(c[0] @ w), c[1] + 1), (x, 0))  # fmt: skip

    assert_rewritten(fn, weight(16, 16), X, sparse=2, gradients=False)


@pytest.mark.parametrize(
    "options",
    [{}, {"strides": 2}, {"padding": ((1, 2), (0, -1))}, {"input_dilation": 2, "padding": ((0, 0), (0, 0))}],
)
def test_a_pointwise_convolution_is_a_product(options):
    conv, x = nn.Conv(24, (1, 1), use_bias=False, **options), jnp.asarray(normal((2, 5, 4, 16)))
    assert_rewritten(lambda w, x: conv.apply({"params": {"kernel": w[None, None]}}, x), weight(16, 24), x)


def test_a_convolution_may_have_its_channels_first():
    x = jnp.asarray(normal((2, 16, 5)))
    assert_rewritten(lambda w, x: lax.conv(x, w.T[..., None], (2,), "SAME"), weight(16, 24), x)


def test_casts_round_the_weight_as_they_would_a_dense_one():
    def fn(w, x):
        w = w.astype(jnp.bfloat16)
        return [
            jnp.dot(x.astype(w.dtype), part, preferred_element_type=jnp.float32)
            for part in jnp.split(w, 2, 1)
        ]

    assert_rewritten(fn, weight(16, 24), X, gradients=False)
    assert_rewritten(
        lambda w, x: x @ w.astype(jnp.bfloat16).astype(jnp.float32), weight(16, 24), X, gradients=False
    )


@jax.custom_jvp
def with_jvp(w, x):
    return x @ w


with_jvp.defjvp(lambda primals, dots: (with_jvp(*primals), 3 * dots[1] @ primals[0] + primals[1] @ dots[0]))


@jax.custom_vjp
def with_vjp(w, x):
    return x @ w


with_vjp.defvjp(lambda w, x: (x @ w, (w, x)), lambda kept, g: (2 * kept[1].T @ g, -g @ kept[0].T))


@pytest.mark.parametrize("fn", [with_jvp, with_vjp], ids=["jvp", "vjp"])
def test_a_custom_derivative_is_kept_and_its_function_is_sparse(fn):
    assert_rewritten(fn, weight(16, 24), X)


OTHER_USES = {
    "mul": lambda w, x: x @ (w * 2),
    "gather": lambda w, x: w[jnp.array([3, 1])] + x[0, 0],
    "neither its rows nor its columns": lambda w, x: x[:, :8] @ w[4:12],
    "reshape": lambda w, x: x[:, :6] @ w.reshape(6, 64),
    "the carry of a scan": lambda w, x: lax.scan(lambda w, _: (w / 2, x @ w), w, length=2),
    "a scan through its matrices": lambda w, x: lax.scan(
        lambda c, row: (c + row, None), x[0, 0] + jnp.zeros(24), w
    ),
    "a result": lambda w, x: (w.T, x),
    "a convolution": lambda w, x: lax.conv(x.reshape(1, 8, 6), w.T.reshape(24, 8, 2), (1,), "SAME"),
}


@pytest.mark.parametrize("use", OTHER_USES)
def test_any_other_use_is_right_and_warns_once_with_the_name_and_the_line(use):
    def fn(params, x):
        return [OTHER_USES[use](params["mlp"]["up"], x) for _ in range(2)]

    params = {"mlp": {"up": weight(16, 24)}}
    result, (message,) = expansions(lambda: rewrite(fn)(params, X))
    assert "'mlp/up'" in message and use in message and (use == "a result" or "test_rewrite.py:" in message)
    assert_trees_close(result, fn(densified(params), X))
    assert_same_gradients(fn, params, X)


def test_of_two_sparse_weights_that_meet_the_smaller_is_expanded():
    params = {"a": weight(16, 24), "b": weight(24, 8)}
    result, (message,) = expansions(lambda: rewrite(lambda p: p["a"] @ p["b"])(params))
    assert "'b'" in message
    assert_trees_close(result, params["a"].to_dense() @ params["b"].to_dense())


def test_a_use_that_no_result_needs_expands_nothing():
    assert_rewritten(lambda w, x: (jnp.abs(w).max(), x @ w)[1], weight(16, 24), X, gradients=False)


def test_random_chains_of_moves_give_the_dense_answer():
    random, w = np.random.default_rng(0), weight(2, 3, 8, 12)

    def moved(array, random):
        for _ in range(4):
            kind, axis = random.integers(4), random.integers(array.ndim)
            size = array.shape[axis]
            if kind == 0:
                array = array.transpose(random.permutation(array.ndim))
            elif kind == 1:
                part = random.choice([i for i in range(1, size + 1) if size % i == 0])
                array = array.reshape(*array.shape[:axis], part, -1, *array.shape[axis + 1 :])
            elif kind == 2:
                array = lax.collapse(array, axis, axis + 2) if array.ndim > 2 else array
            else:
                start = random.integers(size)
                array = lax.slice_in_dim(
                    array, start, random.integers(start, size) + 1, random.integers(1, 3), axis
                )
        return array

    def fn(w, seed):
        random = np.random.default_rng(seed)
        array = moved(w, random)
        roles = random.choice(["summed", "batch", "free"], array.ndim, p=[0.35, 0.15, 0.5])
        shared = random.permutation(np.flatnonzero(roles != "free")).tolist()
        x = normal((2, *(array.shape[i] for i in shared)))
        return jnp.einsum(
            x, [20, *shared], array, range(array.ndim), [*np.flatnonzero(roles != "summed").tolist(), 20]
        )

    seeds = random.integers(1 << 30, size=60).tolist()
    every = lambda w: [fn(w, seed) for seed in seeds]
    assert_trees_close(rewrite(every)(w), jax.jit(every)(w.to_dense()))
    assert count_products(every, w)[0] >= 3


def test_it_traces_once_for_each_signature_and_keeps_other_leaves_static():
    traces = []

    @rewrite
    def fn(w, x, *, power, name="y"):
        traces.append(power)
        return {"name": name, "y": functools.reduce(jnp.matmul, [w] * power, x)}

    for w, x, power in [(weight(16, 16), X, 2), (-weight(16, 16), 2 * X, 2), (weight(16, 16), X, 1)]:
        result = fn(w, x, power=power)
        assert result["name"] == "y"
        assert_trees_close(result["y"], x @ jnp.linalg.matrix_power(w.to_dense(), power))
    assert traces == [2, 1]


def test_it_composes_with_vmap_jvp_and_donation_and_returns_an_untouched_weight_as_it_came():
    w, fn = weight(2, 16, 24), rewrite(lambda w, x: (w, jnp.dot(x, w)))
    dense = w.to_dense()
    assert_trees_close(
        jax.jvp(lambda x: jax.vmap(fn, (0, None))(w, x)[1], (X,), (-X,)), (X @ dense, -X @ dense)
    )
    returned, _ = jax.jit(jax.vmap(fn, (0, None)), donate_argnums=0)(w, X)
    assert isinstance(returned, jaxsparse.SemiSparse)
    np.testing.assert_array_equal(returned.to_dense(), dense)


def test_a_corrupt_pattern_raises():
    with pytest.raises(ValueError, match="Arithmetic on every leaf"):
        rewrite(jnp.dot)(X, jax.tree.map(lambda leaf: leaf * 0, weight(16, 24)))


def test_linen_variables_need_no_interceptor_and_keep_their_boxes():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "heads", None))
    model = nn.MultiHeadDotProductAttention(2, kernel_init=init)
    axes = lambda path, kernel: (0, 2, 1) if "out" in path else (0, 1, 2)
    pruned = jaxsparse.prune_model(nn.unbox(model.init(jax.random.key(0), X)), axes=axes)
    boxed = nn.meta.replace_boxed(jax.eval_shape(model.init, jax.random.key(0), X), pruned)
    sparse = jaxsparse.reformat_model(boxed, jaxsparse.SemiSparse.from_dense, axes=axes)
    assert_trees_close(rewrite(model.apply)(sparse, X), model.apply(pruned, X))
    assert count_products(model.apply, sparse, X) == (4, 2)


def test_changes_to_an_nnx_module_are_kept():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(24, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def fn(w, model, again, x):
        assert model is again
        model.inputs = nnx.Intermediate(x)
        return model(x @ w)

    w, mine, theirs = weight(16, 24), make(), make()
    for _ in range(2):
        assert_trees_close(rewrite(fn)(w, mine, mine, X), fn(w.to_dense(), theirs, theirs, X))
    for kind in nnx.BatchStat, nnx.Intermediate:
        assert_trees_close(jax.tree.leaves(nnx.state(mine, kind)), jax.tree.leaves(nnx.state(theirs, kind)))


SPECS = [P(None, "a"), P("a", None), P("b", "a"), P()]


def mesh_of(kind):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices()[:4])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.parametrize("quantized", [False, True])
def test_a_shard_map_gets_shards_of_the_matrix(kind, spec, quantized):
    mesh, (rows, columns) = mesh_of(kind), (*spec, None, None)[:2]

    def fn(w, x):
        if kind == AxisType.Explicit:
            w, x = jax.reshard((w, x), (spec, P(None, rows)))
        local = lambda w, x: lax.psum(jnp.dot(x, w), rows or ())
        return jax.shard_map(local, in_specs=(spec, P(None, rows)), out_specs=P(None, columns))(w, x)

    w = jaxsparse.quantize(weight(32, 24), jnp.int8) if quantized else weight(32, 24)
    with jax.set_mesh(mesh):
        assert_rewritten(fn, w, jnp.asarray(normal((3, 32))), gradients=not quantized)


@pytest.mark.parametrize("make", [csc, semi], ids=["csc", "shards that cut a word"])
def test_a_shard_map_that_the_format_cannot_follow_is_right_and_warns(make):
    local = lambda w, x: lax.psum(x @ w, "a")
    fn = jax.shard_map(local, mesh=mesh_of(AxisType.Auto), in_specs=(P("a"), P(None, "a")), out_specs=P())
    w, dense = make((16, 24))
    result, (message,) = expansions(lambda: rewrite(fn)(w, X))
    assert "shard_map" in message
    assert_trees_close(result, X @ dense)


def test_it_runs_inside_a_shard_map():
    w, spec = weight(16, 24), P(None, "a")
    fn = rewrite(lambda w, x: lax.scan(lambda c, row: (c + row @ w, None), 0 * (x[0] @ w), x)[0])
    result = jax.shard_map(fn, mesh=mesh_of(AxisType.Auto), in_specs=(spec, P()), out_specs=P("a"))(w, X)
    assert_trees_close(result, X.sum(0) @ w.to_dense())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_block_keeps_its_shardings_and_gathers_nothing(kind):
    mesh, specs = mesh_of(kind), {"up": P(None, None, "a"), "down": P(None, "a")}
    explicit = kind == AxisType.Explicit

    def block(x, w):
        up = w["up"].reshape(16, 4, 8)
        up = up if explicit else lax.with_sharding_constraint(up, P(None, "a"))
        hidden = jnp.tanh(jnp.einsum("bi,ihd->bhd", x, up))
        down = w["down"].reshape(4, 8, 16)
        return jnp.einsum("bhd,hdo->bo", hidden, down, out_sharding=P("b") if explicit else None), None

    fn = lambda w, x: lax.scan(block, x, w)[0]
    with jax.set_mesh(mesh):
        w = {"up": weight(2, 16, 32), "down": weight(2, 32, 16)}
        dense = jax.device_put(densified(w), specs)
        w, x = jax.device_put(w, jaxsparse.shardings(w, specs)), jax.device_put(normal((4, 16)), P("b"))
        result, messages = expansions(lambda: rewrite(fn)(w, x))
        assert messages == [] and jax.typeof(result) == jax.typeof(fn(dense, x))
        assert_trees_close(result, fn(dense, x))
        assert "all-gather" not in jax.jit(rewrite(fn)).lower(w, x).compile().as_text()
        assert_same_gradients(fn, w, x)


@pytest.mark.parametrize("subscripts", ["...i,eio->e...o", "eio,bi", "eio,bi->b", "bi,eio->bo"])
def test_einsum_agrees_with_jax(subscripts):
    w = weight(2, 16, 24)
    operands = (w, X) if subscripts.startswith("e") else (X, w)
    assert_trees_close(jaxsparse.einsum(subscripts, *operands), jnp.einsum(subscripts, *densified(operands)))


@pytest.mark.parametrize(
    ("dtype", "wanted"), [("bfloat16", None), ("bfloat16", "float32"), ("int8", "int32"), ("int8", None)]
)
def test_dot_general_has_the_dtypes_of_jax(dtype, wanted):
    w, x = (
        weight(2, 16, 24).map(lambda v: jnp.round(8 * v)).astype(dtype),
        jnp.round(jnp.stack([X, -X])).astype(dtype),
    )
    numbers = ([1], [2]), ([0], [0])
    result = jaxsparse.dot_general(w, x, numbers, preferred_element_type=wanted)
    with jax.default_device(jax.devices("cpu")[0]):  # XLA's int8 product is wrong at this shape on a GPU
        expected = lax.dot_general(*jax.device_get((w.to_dense(), x)), numbers, preferred_element_type=wanted)
    assert_trees_close(result, expected, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: jaxsparse.einsum("bi,io", X, X.T), TypeError, "Use jnp.einsum"),
        (lambda w: jaxsparse.einsum("bi,io", w, w), TypeError, "two sparse matrices"),
        (lambda w: jaxsparse.einsum(X, "bi", w), TypeError, "subscripts first"),
        (lambda w: jaxsparse.einsum("bi,oi", X, w), ValueError, "Size of label 'i'"),
        (lambda w: jaxsparse.dot_general(X, w, (([1], [1]), ([], []))), TypeError, "contracting dimensions"),
        (lambda w: rewrite({"w": w}), TypeError, "takes a function"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(weight(16, 24))


def custom_calls(fn, *args):
    text = jax.jit(jaxsparse.rewrite(fn)).lower(*args).compile().as_text()
    return re.findall(r'custom_call_target="jaxsparse_(\w+)"', text)


def through_a_scan(w, x):
    return lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, w)[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: lax.scan(lambda x, pair: (jnp.tanh(x @ pair[1]), None), x, w, reverse=True)[0],
        lambda w, x: lax.scan(jax.checkpoint(lambda x, pair: (through_a_scan(pair, x), None)), x, w[1:])[0],
        lambda w, x: lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x @ w[i, 1 - i % 2]), x),
        lambda w, x: jax.vmap(lambda x: x @ w[2, 0])(x),
    ],
    ids=["scan", "nested", "index", "static"],
)
@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize(
    ("pattern", "handler", "values"),
    [("2:4", "semi_layer_matmul", "64,128"), ("4:8", "bitmap_matmul", "8192")],
)
def test_a_layer_of_a_stack_is_read_where_it_lies(fn, quantised, pattern, handler, values):
    w, x = jaxsparse.prune(normal((3, 2, 128, 128), "bfloat16") / 8, pattern), normal((2, 128), "bfloat16")
    w = jaxsparse.quantize(w, jnp.int8) if quantised else w
    assert set(custom_calls(fn, w, x)) == {handler}
    compiled = jax.jit(jaxsparse.rewrite(fn)).lower(w, x).compile()
    assert not re.search(rf"\[(1,)*{values}\]\S* (copy|fusion|dynamic-slice|slice)", compiled.as_text())
    assert_trees_close(compiled(w, x), fn(densified(w), x), 3e-2)


def test_a_layer_that_is_cast_mapped_or_sharded_is_sliced_first():
    w, x = jaxsparse.prune(normal((3, 32, 32)) / 4), normal((2, 32))
    rounded = lambda w, x: through_a_scan(w.astype(jnp.bfloat16).astype(jnp.float32), x)
    assert_trees_close(jaxsparse.rewrite(rounded)(w, x), rounded(w.to_dense(), x))
    both = jnp.stack([w.values, -w.values])
    mapped = jax.vmap(lambda values: jaxsparse.rewrite(through_a_scan)(w.with_values(values), x))(both)
    assert_trees_close(mapped, jnp.stack([through_a_scan(sign * w.to_dense(), x) for sign in (1, -1)]))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "model")
    sharded = jax.device_put(w, jax.NamedSharding(mesh, jax.P(None, None, "model")))
    assert set(custom_calls(through_a_scan, sharded, x)) == {"semi_matmul"}
    assert_trees_close(jaxsparse.rewrite(through_a_scan)(sharded, x), through_a_scan(w.to_dense(), x))


def test_an_argument_that_could_change_in_place_is_refused():
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        scale: float

    class Plain:
        scale = 1.0

    fn, w = (
        jaxsparse.rewrite(lambda w, x, settings: x @ w * settings.scale),
        jaxsparse.prune(jnp.ones((4, 1))),
    )
    assert [float(fn(w, jnp.ones(4), Frozen(scale))[0]) for scale in (1.0, 0.5)] == [2, 1]
    for settings in Plain(), types.SimpleNamespace(scale=1.0):
        with pytest.raises(TypeError, match=f"got a {type(settings).__name__}, which is no pytree"):
            fn(w, jnp.ones(4), settings)


def test_panels_pass_through():
    w, x = jaxsparse.prune(normal((32, 32)), "unstructured", 0.8), normal((3, 32))
    assert_trees_close(jaxsparse.rewrite(lambda w, x: x @ w)(jaxsparse.Panels.from_matrix(w, 2), x), x @ w)
