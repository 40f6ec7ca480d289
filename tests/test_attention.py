import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import linen as nn
from flax import nnx
from helpers import assert_trees_close, assert_trees_equal, normal, wide
from jax.sharding import PartitionSpec as P

import jaxsparse
from jaxsparse import CSR, AttentionMask, attention, attention_fn

ON_GPU = jax.default_backend() == "gpu"
# Of the largest entry. A 16-bit gradient is rounded in the result, the scores' gradient, and itself.
TOLERANCES = {"bfloat16": 3 * 2**-8, "float16": 3 * 2**-11, "float32": 5e-6, "float64": 1e-13}
ROUTES = {"tiles": AttentionMask.from_dense, "csr": CSR.from_dense}


def operands(batch, queries, keys, heads, key_heads, depth, dtype="float32"):
    """q, k, v and a cotangent."""
    shapes = [(*batch, queries, heads, depth), (*batch, keys, key_heads, depth)]
    return [normal(shapes[i], dtype, seed) for seed, i in enumerate((0, 1, 1, 0))]


def patchy(shape):
    """Tiles of each kind, and a second query and key that meet nothing."""
    rng = np.random.default_rng(shape)
    chances = rng.choice([0, 0.1, 0.6, 1], (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128)))
    chances[..., 0, 0] = 0.7
    dense = rng.random(shape) < chances.repeat(128, -1).repeat(128, -2)[..., : shape[-2], : shape[-1]]
    dense[..., 1:2, :] = dense[..., 1:2] = False
    return dense


def exact(x, dense, scale=None):
    """The result and the three gradients, in float64."""
    q, k, v, cotangent = (wide(array).swapaxes(-2, -3) for array in x)
    group, scale = q.shape[-3] // k.shape[-3], q.shape[-1] ** -0.5 if scale is None else scale
    k, v = k.repeat(group, -3), v.repeat(group, -3)
    weights = dense * scipy.special.softmax(np.where(dense, scale * q @ k.mT, -1e300), -1)
    of_weights = cotangent @ v.mT
    of_scores = scale * weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
    shared = (
        a.reshape(*a.shape[:-3], -1, group, *a.shape[-2:]).sum(-3)
        for a in (of_scores.mT @ q, weights.mT @ cotangent)
    )
    return [array.swapaxes(-2, -3) for array in (weights @ v, of_scores @ k, *shared)]


def with_gradients(x, mask, fn=attention, **options):
    result, pull = jax.vjp(lambda *qkv: fn(*qkv, mask, **options), *x[:3])
    return [result, *pull(x[3])]


def assert_attends(x, mask, dense, **options):
    results = jax.jit(functools.partial(with_gradients, **options))(x, mask)
    assert {result.dtype for result in results} == {x[0].dtype}
    expected = exact(x, dense, options.get("scale"))
    assert_trees_close(list(map(wide, results)), expected, TOLERANCES[x[0].dtype.name])
    return results


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("sizes", "masks", "dtype"),
    [
        (((2,), 300, 270, 4, 2, 64), (), "bfloat16"),
        (((2,), 129, 385, 4, 2, 128), (2, 4), "float16"),
        (((3,), 256, 128, 3, 1, 20), (3,), "float32"),
        (((2, 2), 5, 200, 2, 2, 64), (2, 1), "bfloat16"),
        (((), 140, 3, 2, 2, 7), (), "float64"),
    ],
)
def test_values_and_gradients(route, sizes, masks, dtype):
    with jax.enable_x64(dtype == "float64"):
        dense = patchy((*masks, *sizes[1:3]))
        for array in assert_attends(operands(*sizes, dtype), ROUTES[route](dense), dense):
            assert not wide(array)[..., 1, :, :].any()


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("backend", ["native", "portable", "xla"])
@pytest.mark.parametrize(("depth", "dtype"), [(128, "bfloat16"), (64, "float16")])
def test_kernels_on_long_lines_repeat_bit_for_bit(backend, depth, dtype):
    shape = 4200, 4300
    mask = AttentionMask.window(shape, 200, 100) | AttentionMask.global_tokens(shape, 70)
    x = operands((1,), *shape, 2, 1, depth, dtype)
    results = assert_attends(x, mask, np.asarray(mask.to_dense()), backend=backend)
    assert_trees_equal(jax.jit(functools.partial(with_gradients, backend=backend))(x, mask), results)


def test_it_equals_jax():
    x, mask = operands((2,), 150, 150, 4, 2, 16), AttentionMask.window((150, 150), 20, 3)
    theirs = lambda q, k, v, mask: jax.nn.dot_product_attention(q, k, v, local_window_size=(20, 3))
    assert_trees_close(
        with_gradients(x, mask), jax.jit(functools.partial(with_gradients, fn=theirs))(x, None)
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda dense: jaxsparse.BlockSparse.from_dense(dense, (4, 8)),
        lambda dense: jaxsparse.CSC.from_dense(3 * dense, nse=200),
        jaxsparse.SemiSparse.from_dense,
        lambda dense: jaxsparse.quantize(jaxsparse.SemiSparse.from_dense(dense), "int8"),
    ],
    ids=["block", "csc", "2:4", "quantized"],
)
def test_a_matrix_allows_its_nonzeros_and_not_its_stored_zeros(convert):
    dense = patchy((18, 21)) & (np.indices((18, 21)).sum(0) % 2 == 0)
    assert_attends(operands((2,), 18, 21, 2, 1, 5), convert(dense.astype("float32")), dense)


def test_a_traced_matrix_that_did_not_fit_gives_nan():
    x = jnp.ones((4, 1, 2))
    assert jnp.isnan(
        jax.jit(lambda dense: attention(x, x, x, CSR.from_dense(dense, nse=3)))(jnp.eye(4))[0]
    ).all()


@pytest.mark.parametrize("route", ROUTES)
def test_any_scale(route):
    x, dense = operands((), 9, 12, 2, 2, 4), patchy((9, 12))
    mask = ROUTES[route](dense)
    for scale in 0, -0.7, 3.0:
        assert_attends(x, mask, dense, scale=scale)
    slope = jax.grad(lambda scale: (attention(*x[:3], mask, scale=scale) * x[3]).sum())(0.5)
    assert slope == pytest.approx((exact(x, dense, 0.5)[1] * x[0]).sum() / 0.5, rel=1e-4)


@pytest.mark.parametrize("route", ROUTES)
def test_large_scores_and_masked_nan_keys_do_no_harm(route):
    (q, k, v, _), dense = operands((), 130, 260, 1, 1, 64, "bfloat16"), patchy((130, 260))
    expected = exact([512 * q, k, v, q], dense)[0]
    result = attention(512 * jnp.asarray(q), jnp.asarray(k).at[1].set(jnp.nan), v, ROUTES[route](dense))
    assert_trees_close(wide(result), expected, TOLERANCES["bfloat16"])


@pytest.mark.parametrize("route", ROUTES)
def test_a_nan_score_spoils_its_row(route):
    q, k, v, _ = map(jnp.asarray, operands((), 300, 300, 1, 1, 64, "bfloat16"))
    result = attention(
        q.at[7].set(jnp.nan), k.at[200].set(jnp.nan), v, ROUTES[route](np.tri(300, dtype=bool))
    )
    assert np.flatnonzero(np.isnan(wide(result)).all((1, 2))).tolist() == [7, *range(200, 300)]


def test_empty_tiles_are_never_read():
    x = operands((), 256, 384, 1, 1, 64, "bfloat16")
    mask = AttentionMask.causal((256, 384))
    spoiled = [x[0], *(jnp.asarray(array).at[256:].set(jnp.nan) for array in x[1:3]), x[3]]
    assert_trees_equal(with_gradients(spoiled, mask), with_gradients(x, mask))


def test_memory_follows_the_tokens():
    def scratch(tokens):
        x = [jax.ShapeDtypeStruct((tokens, 2, 32), jnp.float32)] * 4
        program = jax.jit(with_gradients).lower(x, AttentionMask.window((tokens, tokens), 64, 64)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(40960) < 11 * scratch(4096)


def test_vmap_over_the_operands_the_mask_or_both():
    x, ids = operands((3, 2), 140, 140, 2, 1, 64, "bfloat16"), np.arange(140) // np.array([[50], [131], [9]])
    dense = (ids[:, :, None] == ids[:, None])[:, None, None]
    one = lambda x, ids: with_gradients(x, AttentionMask.documents(ids))
    firsts = [np.broadcast_to(array[:1], array.shape) for array in x]
    for axes, arguments, expected in [
        ((0, 0), (x, ids), exact(x, dense)),
        ((0, None), (x, ids[0]), exact(x, dense[0])),
        ((None, 0), ([array[0] for array in x], ids), exact(firsts, dense)),
    ]:
        assert_trees_close(
            list(map(wide, jax.jit(jax.vmap(one, axes))(*arguments))), expected, TOLERANCES["bfloat16"]
        )


def test_under_scan_and_remat_with_strict_promotion(strict):
    x, mask = operands((), 20, 20, 2, 2, 4), AttentionMask.causal((20, 20))

    def twice(q, k, v, fn):
        return jax.lax.scan(jax.checkpoint(lambda q, _: (fn(q, k, v), None)), q, length=2)[0]

    ours = with_gradients(x, lambda *qkv: attention(*qkv, mask), twice)
    csr = with_gradients(x, lambda *qkv: attention(*qkv, CSR.from_dense(np.tri(20, dtype="float32"))), twice)
    assert_trees_close(ours, csr)


def test_under_shard_map():
    x, mesh = operands((2,), 20, 20, 2, 2, 4), jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    ids = jnp.arange(20) // jnp.array([[6], [11]])

    def fn(x, ids):
        near = AttentionMask.from_function(lambda q, k: abs(q - k) < 9, (20, 20))
        own = AttentionMask.from_function(
            lambda q, k: (ids[:, q] == ids[:, k])[:, None], (len(ids), 1, 20, 20)
        )
        return with_gradients(x, AttentionMask.documents(ids) & AttentionMask.causal((20, 20)) & near & own)

    with jax.set_mesh(mesh):
        spread = jax.device_put((x, ids), P("data"))
        results = (
            jax.jit(jax.shard_map(fn, out_specs=P("data")))(*spread),
            jax.jit(fn)(jax.device_put(x, P()), spread[1]),
        )
    for result in results:
        assert_trees_close(result, fn(x, ids))


@pytest.mark.parametrize("sizes", [((0,), 3, 3, 1, 1, 2), ((1,), 0, 3, 1, 1, 2), ((1,), 3, 0, 1, 1, 2)])
def test_empty_operands(sizes):
    x = operands(*sizes)
    assert_trees_equal(with_gradients(x, AttentionMask.causal(sizes[1:3])), [0 * x[i] for i in (0, 0, 1, 2)])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": AttentionMask.causal((6, 5))}, ValueError, r"shape \(6, 5\), but must end in \(5, 6\)"),
        ({"mask": CSR.from_dense(np.ones((2, 5, 6)))}, ValueError, r"broadcast to .* \(2, 4, 5, 6\)"),
        ({"mask": np.ones((5, 6), bool)}, TypeError, "AttentionMask.from_dense"),
        ({"k": np.ones((2, 6, 3, 8)), "v": np.ones((2, 6, 3, 8))}, ValueError, "a multiple of those of k"),
        ({"v": np.ones((2, 7, 2, 8))}, ValueError, "same tokens and heads"),
        ({"q": np.ones((2, 5, 4, 8), int)}, TypeError, "real floats"),
        ({"scale": np.ones(2)}, TypeError, "one real number"),
        ({"backend": "native"}, TypeError, "a multiple of 8 features"),
        ({"mask": CSR.from_dense(-np.eye(5, 6))}, ValueError, "negative entries.*as bias"),
        ({"mask": AttentionMask.causal((6, 6))}, ValueError, "as query_offset"),
        (
            {"mask": AttentionMask.causal((6, 6)), "query_offset": [0, 2]},
            ValueError,
            r"from 0 to 1, but is \[0, 2\]",
        ),
        ({"key_lengths": np.ones(3, int)}, ValueError, "batch shape"),
        ({"key_lengths": 2.0}, TypeError, "must be integers"),
        ({"bias": np.ones((5, 6), bool)}, TypeError, "bias must be an array of real floats"),
        ({"sinks": np.ones(2)}, ValueError, "does not broadcast"),
        ({"logits_soft_cap": 0}, ValueError, "positive"),
        ({"dropout_rate": 0.1}, TypeError, "needs a dropout_key"),
        ({"dropout_rate": 1.0}, ValueError, "not including 1"),
    ],
)
def test_bad_input_raises_before_anything_runs(change, error, message):
    given = dict(zip("qkv", operands((2,), 5, 6, 4, 2, 8), strict=False), mask=AttentionMask.causal((5, 6)))
    with pytest.raises(error, match=message):
        jax.jit(lambda: attention(**given | change)).lower()


def linen_layer(x, fn=nn.dot_product_attention, dropout_rate=0.0, **call):
    layer = nn.MultiHeadAttention(2, attention_fn=fn, dropout_rate=dropout_rate, deterministic=False)
    return layer.apply(nn.MultiHeadAttention(2).init(jax.random.key(0), x), x, rngs=jax.random.key(1), **call)


def nnx_layer(x, fn=nnx.dot_product_attention, dropout_rate=0.0, **call):
    options = {"attention_fn": fn, "dropout_rate": dropout_rate, "deterministic": False, "decode": False}
    return nnx.MultiHeadAttention(2, x.shape[-1], rngs=nnx.Rngs(0), **options)(x, **call)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("layer", [linen_layer, nnx_layer])
def test_flax_layers_apply_both_masks(layer, route):
    x, band = normal((2, 12, 8)), np.tri(12, k=2, dtype=bool)
    padding = np.float32(np.arange(12) < np.array([[9], [12]]))[:, None, None]
    run = lambda fn, padding: jax.value_and_grad(lambda x: (fn(x, padding) ** 2).sum())(x)
    ours = lambda x, padding: layer(x, attention_fn(ROUTES[route](band)), mask=padding)
    theirs = lambda x, padding: layer(x, mask=band & (padding > 0))
    assert_trees_close(*(jax.jit(run, static_argnums=0)(fn, padding) for fn in (ours, theirs)))


def test_a_layer_takes_an_attention_mask_at_each_call():
    x, mask = normal((2, 12, 8)), AttentionMask.documents(np.arange(12) // np.array([[5], [7]]))
    assert_trees_close(linen_layer(x, attention_fn(), mask=mask), linen_layer(x, mask=mask.to_dense()))
    expected = nnx_layer(x, mask=mask.to_dense(), is_causal=True)
    assert_trees_close(nnx_layer(x, attention_fn(), mask=mask, is_causal=True), expected)


@pytest.mark.parametrize("layer", [linen_layer, nnx_layer])
def test_what_a_layer_cannot_have_raises(layer):
    x, fn = normal((2, 12, 8)), attention_fn(AttentionMask.causal((12, 12)))
    with pytest.raises(NotImplementedError, match="sow_weights"):
        layer(x, fn, sow_weights=True)
    with pytest.raises(ValueError, match="must broadcast"):
        layer(x, fn, mask=np.ones((12, 11)))


@pytest.mark.parametrize("layer", [linen_layer, nnx_layer])
def test_a_layer_takes_dropout_and_a_bias(layer):
    x, bias = np.tile(normal((1, 12, 8)), (2, 1, 1)), normal((2, 12, 12))
    fn = functools.partial(attention_fn(), bias=bias)
    assert_trees_close(
        layer(x, fn),
        layer(
            x,
            functools.partial(nn.dot_product_attention, bias=bias)
            if layer is linen_layer
            else functools.partial(nnx.dot_product_attention, bias=bias),
        ),
    )
    dropped = layer(x, fn, dropout_rate=0.5)
    assert_trees_equal(dropped[0], dropped[1])  # Flax drops the same weights in each item
    assert abs(dropped - layer(x, fn)).max() > 0.1


@pytest.mark.parametrize("route", ROUTES)
def test_a_layer_takes_a_short_sequence_as_the_start_of_its_mask(route):
    x, band, padding = normal((2, 12, 8)), abs(np.arange(40)[:, None] - np.arange(40)) < 3, np.arange(12) != 5
    fn = attention_fn(ROUTES[route](band))
    assert_trees_close(linen_layer(x, fn), linen_layer(x, mask=band[:12, :12]))
    assert_trees_close(
        nnx_layer(x, fn, mask=padding), nnx_layer(x, mask=(band[:12, :12] & padding)[None, None])
    )


def decoded_in_nnx(fn, x, mask, **call):
    whole, layer = (
        nnx.MultiHeadAttention(2, 16, attention_fn=fn, decode=flag, rngs=nnx.Rngs(0))
        for flag in (False, True)
    )
    layer.init_cache(x.shape)
    step = nnx.jit(lambda layer, token: layer(token, mask=mask, **call))
    return whole(x, mask=mask, **call), [step(layer, x[:, i : i + 1]) for i in range(x.shape[1])]


def decoded_in_linen(fn, x, mask):
    whole, layer = (nn.MultiHeadAttention(2, attention_fn=fn, decode=flag) for flag in (False, True))
    variables, steps = layer.init(jax.random.key(0), x), []
    step = jax.jit(lambda variables, token: layer.apply(variables, token, mask=mask, mutable="cache"))
    for i in range(x.shape[1]):
        y, cache = step(variables, x[:, i : i + 1])
        variables, steps = variables | cache, [*steps, y]
    return whole.apply({"params": variables["params"]}, x, mask=mask), steps


@pytest.mark.parametrize("decoded", [decoded_in_linen, decoded_in_nnx])
@pytest.mark.parametrize("kind", ["window", "table", "matrix"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_layer_decodes_with_the_mask_that_it_trained_with(decoded, kind, padded):
    window = AttentionMask.window((12, 12), 3, 0)
    table = window | AttentionMask.global_tokens((12, 12), 1) & AttentionMask.causal((12, 12))
    mask = {"window": window, "table": table, "matrix": CSR.from_dense(table.to_dense())}[kind]
    padding = (np.arange(12) >= np.array([[0], [2]]))[:, None, None] if padded else None
    whole, steps = decoded(attention_fn(mask), normal((2, 12, 16)), padding)
    assert_trees_close(jnp.concatenate(steps, 1), whole)


@pytest.mark.parametrize("decoded", [decoded_in_linen, decoded_in_nnx])
def test_a_decoded_token_keeps_its_place_when_the_mask_hides_it(decoded):
    fn, hidden = attention_fn(AttentionMask.window((12, 12), 3, 0)), np.isin(np.arange(12), [4, 5, 9])
    whole, steps = decoded(
        lambda q, k, v, mask, **_: fn(q, k, v, mask=mask), normal((2, 12, 16)), ~hidden[None, None, None]
    )
    assert_trees_close(jnp.concatenate(steps, 1), whole)


@pytest.mark.parametrize("decoded", [decoded_in_linen, decoded_in_nnx])
def test_a_jitted_attention_fn_does_not_keep_the_place_of_its_first_token(decoded):
    fn = jax.jit(attention_fn(AttentionMask.window((12, 12), 3, 0)))
    whole, steps = decoded(lambda q, k, v, mask, **_: fn(q, k, v, mask=mask), normal((2, 12, 16)), None)
    assert_trees_close(jnp.concatenate(steps, 1), whole)


@pytest.mark.parametrize("mask", [None, AttentionMask.window((12, 12), 3, 3)])
def test_a_causal_layer_decodes(mask):
    whole, steps = decoded_in_nnx(attention_fn(mask), normal((2, 12, 16)), None, is_causal=True)
    assert_trees_close(jnp.concatenate(steps, 1), whole)


def test_a_mask_of_one_query_cannot_decode():
    layer = nnx.MultiHeadAttention(
        2, 16, attention_fn=attention_fn(AttentionMask.causal((1, 12))), decode=True, rngs=nnx.Rngs(0)
    )
    layer.init_cache((2, 12, 16))
    with pytest.raises(ValueError, match="mask of the whole sequence"):
        layer(normal((2, 1, 16)))
