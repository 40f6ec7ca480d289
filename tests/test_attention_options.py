"""Attention's score function, dropout, decoding and derivatives, against their plain definitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, assert_trees_equal, normal, wide
from jax import P
from meshes import each_kind, mesh_of, run
from test_attention import ROUTES, TOLERANCES, patchy

from jaxsparse import CSR, AttentionMask, attention

HEADS = 4


def plainly(
    q,
    k,
    v,
    dense,
    scale=None,
    bias=0.0,
    alibi_slopes=None,
    logits_soft_cap=None,
    sinks=None,
    query_offset=0,
    key_lengths=None,
    kept=1.0,
):
    """Returns the result and the log-sum-exp, in float32 or wider. There is one batch dimension."""
    q, k, v = (
        jnp.repeat(x.astype(jnp.result_type(x, jnp.float32)), q.shape[2] // x.shape[2], 2) for x in (q, k, v)
    )
    rows = np.broadcast_to(query_offset, len(q))[:, None] + np.arange(q.shape[1])
    keys = np.arange(k.shape[1])
    whole = np.broadcast_to(dense, (len(q), q.shape[2], *dense.shape[-2:]))
    allowed = np.stack([own[:, places, : len(keys)] for own, places in zip(whole, rows, strict=True)])
    if key_lengths is not None:
        allowed = allowed & (keys < np.reshape(key_lengths, (-1, 1, 1, 1)))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    if logits_soft_cap:
        scores = logits_soft_cap * jnp.tanh(scores / logits_soft_cap)
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * abs(rows[:, None, :, None] - keys).astype(np.float32)
    weights = jnp.where(allowed, jnp.exp(scores + bias), 0)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[:, None, None])
    safe = jnp.where(total == 0, 1, total)
    return jnp.einsum("bhqk,bkhd->bqhd", kept * weights / safe, v), jnp.where(
        total == 0, -jnp.inf, jnp.log(safe)
    )[..., 0].mT


def ours(q, k, v, mask, **options):
    return attention(q, k, v, mask, **options, return_residual=True)


def qkv(queries, keys, dtype="float32", features=16, value_features=None, key_heads=2, batch=2):
    shapes = (
        (queries, HEADS, features),
        (keys, key_heads, features),
        (keys, key_heads, value_features or features),
    )
    return dict(
        zip("qkv", (normal((batch, *shape), dtype, i) for i, shape in enumerate(shapes)), strict=True)
    )


def with_gradients(fn, x):
    """Of every float in `x`, for a loss that reads both results."""
    (result, lse), pull = jax.vjp(lambda x: fn(**x), x)
    of_result = jnp.asarray(normal(result.shape, "bfloat16", 7), result.dtype)
    return (
        result,
        jnp.nan_to_num(lse, neginf=-9),
        pull((of_result, jnp.asarray(normal(lse.shape, seed=8), lse.dtype) * (lse > -np.inf)))[0],
    )


def assert_agrees(x, mask, dense, backend=None, **options):
    results = jax.jit(
        lambda x, mask: with_gradients(functools.partial(ours, mask=mask, backend=backend, **options), x)
    )(x, mask)
    expected = jax.jit(lambda x: with_gradients(functools.partial(plainly, dense=dense, **options), x))(
        jax.tree.map(np.float32, x)
    )
    tolerance = max(2e-5, TOLERANCES[x["q"].dtype.name]) + options.get("logits_soft_cap", 0) * 2**-11 * (
        x["q"].itemsize == 2
    )
    assert_trees_close(*(jax.tree.map(wide, tree) for tree in (results, expected)), tolerance)


SCORING = {
    "cap": lambda q, k: ({}, {"logits_soft_cap": 1.5}),
    "alibi": lambda q, k: ({"alibi_slopes": np.float32(2.0 ** -np.arange(2, 2 + HEADS)) / 8}, {}),
    "sinks": lambda q, k: ({"sinks": normal((HEADS,)) + 2}, {}),
    "bias": lambda q, k: ({"bias": normal((HEADS, q, k))}, {}),
    "bias of each item": lambda q, k: ({"bias": normal((2, 1, q, k), "bfloat16")}, {}),
    "bias of keys": lambda q, k: ({"bias": normal((k,))}, {}),
    "all": lambda q, k: (
        {
            "bias": normal((2, HEADS, q, k)),
            "sinks": normal((HEADS,)),
            "alibi_slopes": np.float32([0.01] * HEADS),
        },
        {"logits_soft_cap": 2.0, "scale": 0.3, "key_lengths": [k, k // 3]},
    ),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("scoring", SCORING)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_score_function(route, scoring, dtype):
    dense, (more, options) = patchy((140, 270)), SCORING[scoring](140, 270)
    if dtype == "float32":
        more = jax.tree.map(np.float32, more)
    assert_agrees(qkv(140, 270, dtype) | more, ROUTES[route](dense), dense, **options)


@pytest.mark.parametrize(
    ("features", "value_features"), [(8, 8), (40, 104), (96, 96), (192, 128), (256, 256)]
)
@pytest.mark.parametrize("queries", [3, 200])
def test_any_head_size(features, value_features, queries):
    mask = AttentionMask.window((300, 300), 150, 2)
    x = qkv(queries, 300, "bfloat16", features, value_features)
    assert_agrees(x, mask, np.asarray(mask.to_dense()), query_offset=77)


def masks_of(kind, length):
    shape, ids = (length, length), np.arange(length) // np.array([[90], [170]]) % 2
    window, causal = AttentionMask.window(shape, 140, 0), AttentionMask.causal(shape)
    mask = {
        "window": lambda: window,
        "documents": lambda: AttentionMask.documents(ids) & causal,
        "table": lambda: (window | AttentionMask.global_tokens(shape, 5)) & causal,
        "table for each head": lambda: AttentionMask.from_dense(patchy((HEADS, *shape))),
        "matrix": lambda: AttentionMask.from_dense(patchy(shape)),
    }[kind]()
    dense = np.asarray(mask.to_dense())
    return CSR.from_dense(dense) if kind == "matrix" else mask, dense


each_mask = pytest.mark.parametrize("kind", ["window", "documents", "table", "table for each head", "matrix"])


@each_mask
@pytest.mark.parametrize(
    ("queries", "keys", "offset"),
    [(1, 400, [399, 128]), (16, 400, 120), (5, 260, [0, 255]), (150, 400, [250, 37])],
)
@pytest.mark.parametrize("scoring", ["cap", "alibi", "all"])
def test_queries_at_an_offset(kind, queries, keys, offset, scoring):
    more, options = SCORING[scoring](queries, keys)
    assert_agrees(qkv(queries, keys, "bfloat16") | more, *masks_of(kind, 400), query_offset=offset, **options)


@each_mask
@pytest.mark.parametrize("queries", [1, 40])
def test_a_traced_offset_outside_the_mask_gives_nan(kind, queries):
    step = jax.jit(lambda x, offset, mask: attention(**x, mask=mask, query_offset=offset))
    for outside in -1, 201 - queries, 2**31 - 1:
        result = wide(
            step(qkv(queries, 200, "bfloat16"), np.int32([200 - queries, outside]), masks_of(kind, 200)[0])
        )
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


@each_mask
@pytest.mark.parametrize(("queries", "offset"), [(1, 150), (7, 150), (300, None)])
@pytest.mark.parametrize("rubbish", [np.nan, np.inf, 3e38])
def test_masked_keys_and_values_reach_nothing(kind, queries, offset, rubbish):
    (mask, dense), x, lengths = masks_of(kind, 300), qkv(queries, 300, "bfloat16"), np.array([290, 155])
    rows = np.broadcast_to(dense, (2, HEADS, 300, 300))[:, :, offset or 0 :][:, :, :queries]
    seen = rows.reshape(2, 2, -1, 300).any(2).mT & (np.arange(300) < lengths[:, None])[..., None]
    spoiled = x | {
        name: np.where(seen[..., None], x[name], np.asarray(rubbish, x[name].dtype)) for name in "kv"
    }
    fn = jax.jit(
        lambda x: with_gradients(
            functools.partial(ours, mask=mask, query_offset=offset, key_lengths=lengths), x
        )
    )
    assert_trees_close(*(jax.tree.map(wide, fn(each)) for each in (spoiled, x)), TOLERANCES["bfloat16"])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("queries", "offset"), [(12, 94), (200, None)])
def test_a_nan_value_reaches_just_the_queries_that_see_it(route, queries, offset):
    x, dense = qkv(queries, 200, "bfloat16"), np.tri(200, dtype=bool)
    x["v"][0, 100] = np.nan
    spoiled = np.isnan(wide(attention(**x, mask=ROUTES[route](dense), query_offset=offset)))
    expected = np.stack([np.arange(queries) + (offset or 0) >= 100, np.zeros(queries, bool)])
    np.testing.assert_array_equal(spoiled, np.broadcast_to(expected[..., None, None], spoiled.shape))


@pytest.mark.parametrize("route", ROUTES)
def test_a_bias_may_mask(route):
    x, dense = qkv(140, 140, "bfloat16"), patchy((140, 140)) | np.eye(140, dtype=bool)
    everything, expected = ROUTES[route](np.ones((140, 140), bool)), plainly(**x, dense=dense)[0]
    for lowest in -np.inf, np.finfo(np.float32).min, -1e9:
        result = attention(**x, mask=everything, bias=np.where(dense, 0, np.float32(lowest)))
        assert_trees_close(wide(result), wide(expected), TOLERANCES["bfloat16"])


def test_a_traced_matrix_with_a_negative_entry_gives_nan():
    assert np.isnan(jax.jit(lambda mask: attention(**qkv(4, 4), mask=mask))(CSR.from_dense(-np.eye(4)))).all()


def kept_by(key, queries, keys, rate, **options):
    """Reads the dropout's factors off attention to values that are one-hot."""
    v = np.broadcast_to(np.eye(keys, dtype=np.float32)[:, None], (2, keys, HEADS, keys))
    q, mask = np.zeros((2, queries, HEADS, 1), np.float32), AttentionMask.window((keys, keys), keys, keys)
    return keys * np.asarray(
        attention(q, v[..., :1], v, mask, dropout_rate=rate, dropout_key=key, backend="xla", **options)
    ).swapaxes(1, 2)


def test_dropout_is_even_and_independent():
    kept = kept_by(jax.random.key(0), 256, 256, 0.25)
    np.testing.assert_allclose(np.unique(kept.round(4)), [0, 4 / 3], 1e-4)
    centred = (kept == 0) - 0.25
    others = [np.roll(centred, 1, axis) for axis in range(4)] + [
        centred.mT * ~np.eye(256, dtype=bool),
        (kept_by(jax.random.key(1), 256, 256, 0.25) == 0) - 0.25,
    ]
    assert abs(centred.mean()) < 3e-3 and all(abs((centred * other).mean()) < 1.5e-3 for other in others)
    np.testing.assert_array_equal(
        kept_by(jax.random.key(0), 3, 256, 0.25, query_offset=130), kept[:, :, 130:133]
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_route_drops_the_same_weights_in_both_directions(route, dtype):
    key, dense = jax.random.key(3), patchy((150, 150))
    x = qkv(150, 150, dtype) | {"bias": normal((150, 150))}
    fn = jax.jit(
        lambda x: with_gradients(
            functools.partial(ours, mask=ROUTES[route](dense), dropout_rate=0.3, dropout_key=key), x
        )
    )
    expected = with_gradients(
        functools.partial(plainly, dense=dense, kept=kept_by(key, 150, 150, 0.3)), jax.tree.map(np.float32, x)
    )
    assert_trees_close(
        *(jax.tree.map(wide, tree) for tree in (fn(x), expected)), max(2e-5, TOLERANCES[dtype])
    )
    assert_trees_equal(fn(x), fn(x))


def loss_of(fn):
    def loss(x):
        result, lse = fn(**x, logits_soft_cap=2.0)
        return jnp.sin(result).sum() + jnp.sin(lse).sum()

    return loss


ORDERS = {
    "forward": lambda loss, x: jax.jvp(loss, (x,), (x,)),
    "forward over reverse": lambda loss, x: jax.jvp(jax.grad(loss), (x,), (x,))[1],
    "reverse over reverse": lambda loss, x: jax.grad(
        lambda x: sum(jnp.square(g).sum() for g in jax.tree.leaves(jax.grad(loss)(x)))
    )(x),
    "reverse over forward": lambda loss, x: jax.grad(lambda y: jax.jvp(loss, (y,), (x,))[1])(x),
    "hessian": lambda loss, x: jax.hessian(lambda slopes: loss(x | {"alibi_slopes": slopes}))(
        x["alibi_slopes"]
    ),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("order", ORDERS)
def test_higher_derivatives(route, order):
    dense, x = patchy((130, 140)), qkv(130, 140, features=4) | SCORING["all"](130, 140)[0]
    results = (
        jax.jit(functools.partial(ORDERS[order], loss_of(fn)))(x)
        for fn in (
            functools.partial(ours, mask=ROUTES[route](dense)),
            functools.partial(plainly, dense=dense),
        )
    )
    assert_trees_close(*results, 1e-4)


def test_a_gradient_of_a_shared_bias_for_each_example():
    x, bias, dense = (
        jax.tree.map(lambda array: array[:, None], qkv(20, 20, batch=3)),
        normal((HEADS, 20, 20)),
        np.tri(20, dtype=bool),
    )

    def each(fn):
        return jax.vmap(jax.grad(lambda bias, x: loss_of(fn)(x | {"bias": bias})), (None, 0))(bias, x)

    assert_trees_close(
        each(functools.partial(ours, mask=AttentionMask.causal((20, 20)))),
        each(functools.partial(plainly, dense=dense)),
        1e-4,
    )


def test_a_bias_that_only_some_batch_dimensions_share():
    x, mask = qkv(20, 20, batch=6) | {"bias": normal((2, 1, 1, 20, 20))}, AttentionMask.causal((20, 20))
    nested = lambda bias, **x: ours(
        **{name: array.reshape(2, 3, *array.shape[1:]) for name, array in x.items()}, mask=mask, bias=bias
    )
    flat = lambda bias, **x: ours(**x, mask=mask, bias=jnp.repeat(bias[:, 0], 3, 0))
    assert_trees_close(
        *(jax.grad(loss_of(lambda logits_soft_cap, fn=fn, **x: fn(**x)))(x) for fn in (nested, flat))
    )


@each_kind
@pytest.mark.parametrize("order", ["gradient", "forward over reverse"])
def test_on_a_mesh(kind, order):
    x = qkv(6, 140, key_heads=HEADS) | SCORING["all"](6, 140)[0] | {"bias": normal((6, 140))}
    options = {
        "mask": masks_of("table", 140)[0],
        "query_offset": [3, 130],
        "dropout_rate": 0.2,
        "dropout_key": jax.random.key(0),
    }
    fn = functools.partial(
        ORDERS.get(order, lambda loss, x: jax.grad(loss)(x)),
        loss_of(
            functools.partial(
                ours,
                **jax.tree.map(
                    lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) and leaf.ndim else leaf,
                    options,
                ),
            )
        ),
    )
    _, moved = run(
        fn,
        (x,),
        ({name: P("data", None, "model") if name in "qkv" else P() for name in x},),
        mesh_of(kind),
        1e-4,
    )
    assert order != "gradient" or set(moved) == {"all-reduce"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("first_counted", [0, 10])
def test_rows_that_see_only_additive_padding(dtype, low, first_counted):
    """Scores vanish beside such a bias, so these rows weigh their keys evenly, and their derivatives must too."""
    x, mask = qkv(140, 140, dtype), AttentionMask.causal((140, 140))
    x["bias"] = np.where(np.arange(140) < 10, low, 0).astype(np.float32)

    def dense(q, k, v, bias):
        k, v = (jnp.repeat(array, 2, 2) for array in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4 + bias
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=np.tri(140, dtype=bool)), v)

    def derivatives(fn, x):
        def loss(x):
            return (fn(**x)[:, first_counted:].astype(np.float32) ** 2).sum()

        gradients = jax.grad(loss)(x)
        along = jax.tree.map(jnp.zeros_like, x) | {"v": x["v"]}
        return (
            gradients,
            jax.jvp(lambda x: fn(**x), [x], [along])[1],
            jax.jvp(jax.grad(loss), [x], [along])[1],
        )

    results = jax.jit(functools.partial(derivatives, functools.partial(attention, mask=mask)))(x)
    expected = derivatives(dense, jax.tree.map(np.float32, x))
    assert_trees_close(
        *(jax.tree.map(wide, tree) for tree in (results, expected)), max(2e-5, TOLERANCES[dtype])
    )
