"""`ragged_dot` on every format, against a dense product for each group."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formats import VARIANTS, each_format
from helpers import BACKENDS, assert_product, assert_trees_close, bitmap, normal, semi, wide
from jax import P
from meshes import each_kind, mesh_of, run, with_gradients

import jaxsparse
from jaxsparse import ragged_dot

KERNELS = ["semi", "semi_int8", "semi_fp8", "semi_int4", "semi_int8_groups", "bitmap", "bitmap_int8"]
SIZES = np.array([3, 0, 7, 1], np.int32)


def assert_ragged(y, x, dense, sizes):
    ends = np.cumsum(sizes)
    for w, start, end in zip(dense, ends - sizes, ends, strict=True):
        assert_product(y[start:end], x[start:end], w)
    assert y.shape == (len(x), dense.shape[-1]) and not wide(y[ends[-1] :]).any()


def plainly(x, dense, sizes):
    groups = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right")
    return jnp.einsum("mk,mkn->mn", x, jnp.take(dense, groups, 0, fill_value=0))


def of_values(fn, w):
    return lambda x, values, *rest: fn(x, w.with_values(values), *rest)


def densely(x, w, sizes):
    return plainly(x, w.to_dense(), sizes)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("backend", [None, "xla"])
def test_every_variant(name, dtype, backend):
    (w, dense), x = VARIANTS[name]((4, 96, 80), dtype), normal((14, 96), dtype)
    x[11:] = np.nan
    y = jax.jit(lambda *args: ragged_dot(*args, backend=backend))(x, w, SIZES)
    assert y.dtype == dtype
    assert_ragged(np.asarray(y), x, dense, SIZES)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("sizes", "m", "k", "n"),
    [
        ([1], 1, 1, 1),
        ([0, 0, 0], 5, 32, 16),
        ([2, 9, 0, 4], 15, 67, 21),
        ([0, 1, 0, 0, 2] * 40, 130, 64, 48),
        ([17, 64, 1, 33], 120, 288, 272),
        ([300, 1, 0, 229, 516], 1100, 160, 528),
    ],
)
def test_seams(name, dtype, backend, sizes, m, k, n):
    (w, dense), x = VARIANTS[name]((len(sizes), k, n), dtype), normal((m, k), dtype)
    assert_ragged(np.asarray(ragged_dot(x, w, sizes, backend=backend)), x, dense, sizes)


@pytest.mark.parametrize("name", KERNELS)
def test_one_kernel_runs_all_groups(name):
    w, _ = VARIANTS[name]((4, 96, 80), "bfloat16")
    text = jax.jit(ragged_dot).lower(normal((14, 96), "bfloat16"), w, SIZES).compile().as_text()
    assert len(re.findall(r'custom_call_target="jaxsparse_\w+_ragged"', text)) == 1
    assert name == "semi" or not re.search(r"f(16|32)\[4,(48|96),80\]", text)


@each_format
def test_one_program_serves_any_sizes(make):
    (w, dense), x = make((4, 32, 24), "float32"), normal((12, 32))
    compiled = jax.jit(ragged_dot).lower(x, w, SIZES).compile()
    for sizes in np.array([[12, 0, 0, 0], [0, 0, 0, 12], [3, 3, 3, 3], [0, 0, 0, 0]], np.int32):
        assert_ragged(np.asarray(compiled(x, w, sizes)), x, dense, sizes)


@each_format
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_groups_do_not_touch_each_other(make, dtype):
    """An expert with no rows may hold anything, and so may the rows of another."""
    (w, dense), x = make((4, 32, 24), dtype), normal((14, 32), dtype)
    x[10:] = np.inf
    w = w.with_values(jnp.asarray(w.values).at[1].set(np.nan))
    y, pull = jax.vjp(lambda x, values: ragged_dot(x, w.with_values(values), SIZES), x, w.values)
    dx, dw = pull(jnp.ones_like(y).at[10:].set(np.nan))
    assert_ragged(np.asarray(y[:10]), x[:10], dense[:3], SIZES[:3])
    assert np.isfinite(wide(dx[:10])).all() and np.isfinite(wide(dw[:3])).all()
    assert not wide(dw[1]).any() and not wide(dx[11:]).any()


@pytest.mark.parametrize("make", [semi, bitmap])
@pytest.mark.parametrize("shape", [(0, 3, 8, 4), (5, 0, 8, 4), (5, 3, 0, 4), (5, 3, 8, 0)])
def test_empty_operands(make, shape):
    m, groups, k, n = shape
    w, sizes = make((groups, k, n))[0], np.zeros(groups, int)
    y, pull = jax.vjp(
        lambda x, values: ragged_dot(x, w.with_values(values), sizes), jnp.ones((m, k)), w.values
    )
    assert y.shape == (m, n) and not any(array.any() for array in (y, *pull(y + 1)))


def test_matrices_may_share_a_pattern():
    first, x = semi((32, 24))[0], normal((14, 32), "bfloat16")
    w = first.with_values(normal((4, *first.values.shape), "bfloat16"))
    assert_ragged(np.asarray(ragged_dot(x, w, SIZES)), x, np.asarray(w.to_dense()), SIZES)


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "wanted", "result"),
    [
        ("float32", "bfloat16", None, "float32"),
        ("bfloat16", "float32", None, "float32"),
        ("bfloat16", "bfloat16", "float32", "float32"),
        ("float16", "bfloat16", None, "float32"),
        ("float32", "float32", "bfloat16", "bfloat16"),
        ("int8", "int8", "float32", "float32"),
        ("int8", "int8", None, "int32"),
    ],
)
def test_dtypes(x_dtype, w_dtype, wanted, result):
    w, x = (semi((4, 32, 24))[0] * 9).astype(w_dtype), (9 * normal((14, 32))).astype(jnp.dtype(x_dtype))
    y = ragged_dot(x, w, SIZES, preferred_element_type=wanted)
    assert y.dtype == result
    assert_ragged(np.asarray(y, float if result == "int32" else None), x, np.asarray(w.to_dense()), SIZES)


def test_quantised_activations_round_as_in_a_plain_product():
    q, x = jaxsparse.quantize(semi((4, 32, 24))[0], jnp.int8, activations=True), normal((12, 32))
    assert_trees_close(ragged_dot(x, q, [3] * 4), (x.reshape(4, 3, 32) @ q).reshape(12, 24))


# Sizes that are not valid.

BAD = {
    "negative": np.array([3, -1, 7, 1], np.int32),
    "too many": np.array([3, 4, 7, 1], np.int32),
    "overflowing": np.array([2**31 - 1, 2**31 - 1, 2, 1], np.int32),
    "unsigned": np.array([2**32 - 1, 1, 0, 0], np.uint32),
}


@pytest.mark.parametrize("sizes", [*BAD.values(), [2**32, 0, 0, 0]])
def test_bad_concrete_sizes_raise(sizes):
    w = semi((4, 32, 24))[0]
    with pytest.raises(ValueError, match=r"group_sizes\[1\] is -1|sum to \d+, but x has 14 rows"):
        jax.jit(lambda x: ragged_dot(x, w, sizes))(normal((14, 32)))


@pytest.mark.parametrize("name", ["semi", "bitmap", "block_5x3", "csc"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("sizes", BAD)
def test_bad_traced_sizes_give_nan(name, dtype, sizes):
    w, x = VARIANTS[name]((4, 32, 24), dtype)[0], normal((14, 32), dtype)

    @jax.jit
    def results(sizes):
        y, pull = jax.vjp(lambda x, values: ragged_dot(x, w.with_values(values), sizes), x, w.values)
        return y, *pull(jnp.ones_like(y))

    assert all(np.isnan(wide(result)).all() for result in results(BAD[sizes]))


def test_bad_sizes_spoil_only_their_own_member_of_a_batch():
    (w, dense), x = semi((4, 32, 24)), normal((3, 14, 32))
    y = np.asarray(
        jax.vmap(ragged_dot, (0, None, 0))(x, w, np.stack([BAD["too many"], SIZES, BAD["negative"]]))
    )
    assert np.isnan(y[::2]).all()
    assert_ragged(y[1], x[1], dense, SIZES)


def test_a_broken_traced_pattern_gives_nan():
    w, x = semi((4, 32, 24), "bfloat16")[0], normal((14, 32), "bfloat16")

    @jax.jit
    def results(w):
        w = jax.tree.map(lambda leaf: leaf * 0 if leaf.dtype == jnp.uint16 else leaf, w)
        y, pull = jax.vjp(lambda x, values: ragged_dot(x, w.with_values(values), SIZES), x, w.values)
        dx, dw = pull(jnp.ones_like(y))
        return y[:11], dx[:11], dw[0]

    assert all(np.isnan(wide(result)).all() for result in results(w))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ragged_dot(x, w.to_dense(), SIZES), "Use jax.lax.ragged_dot"),
        (lambda x, w: ragged_dot(x[None], w, SIZES), r"takes x\[m, k\] and w\[groups, k, n\]"),
        (lambda x, w: ragged_dot(x, w.mT, SIZES), "its transpose"),
        (lambda x, w: ragged_dot(x, w, SIZES[:3]), "must be 4 integers"),
        (lambda x, w: ragged_dot(x, w, SIZES * 1.0), "must be 4 integers"),
        (lambda x, w: jax.jit(ragged_dot)(x.astype(np.int8), w.astype(np.int8), SIZES), "int32 has no NaN"),
    ],
)
def test_errors(call, message):
    with pytest.raises(TypeError, match=message):
        call(normal((14, 32)), semi((4, 32, 24))[0])


# Transformations.


@pytest.mark.parametrize(
    "name", ["semi", "semi_view", "transposable", "bitmap", "block_5x3", "csr", "bitmap_panels"]
)
def test_derivatives_to_second_order(name):
    w, x = VARIANTS[name]((4, 32, 24), "float32")[0], normal((14, 32))

    def derivatives(dot):
        loss = lambda x, values: jnp.sin(of_values(dot, w)(x, values, SIZES)).sum()
        gradient, at = jax.grad(loss, (0, 1)), (x, w.pattern.cleared(w.values))
        again = jax.grad(lambda *at: sum(jnp.square(each).sum() for each in gradient(*at)), (0, 1))
        return jax.jit(lambda: (jax.jvp(gradient, at, at), again(*at)))()

    assert_trees_close(derivatives(ragged_dot), derivatives(densely), 1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("sizes", "k", "n"), [([3, 0, 7, 1], 40, 24), ([300, 1, 0, 129, 64], 264, 520), ([2, 30], 67, 21)]
)
def test_gradients_round_once(dtype, backend, sizes, k, n):
    (w, dense), m = semi((len(sizes), k, n), dtype), sum(sizes) + 2
    x, ct = normal((m, k), dtype), normal((m, n), dtype, 1)
    dx, dw = jax.vjp(lambda x, v: ragged_dot(x, w.with_values(v), sizes, backend=backend), x, w.values)[1](ct)
    assert_ragged(np.asarray(dx), ct, dense.mT, sizes)
    for i, (mine, mask) in enumerate(
        zip(np.asarray(w.with_values(dw).to_dense()), np.asarray(w.mask()), strict=True)
    ):
        rows = slice(sum(sizes[:i]), sum(sizes[: i + 1]))
        assert_product(
            np.where(mask, mine, (wide(x[rows]).T @ wide(ct[rows])).astype(mine.dtype)), x[rows].T, ct[rows]
        )


@pytest.mark.parametrize("name", ["semi_int8", "semi_int4", "bitmap_int8", "block_int4", "semi_int4_view"])
def test_quantised_stacks_have_gradients_for_x_and_the_scales(name):
    q, x = VARIANTS[name]((4, 64, 24), "float32")[0], normal((14, 64))

    def gradient(dot):
        return jax.jit(
            jax.grad(lambda x, s: jnp.sin(dot(x, q.with_matrix(q.matrix, s), SIZES)).sum(), (0, 1))
        )(x, q.scale)

    assert_trees_close(gradient(ragged_dot), gradient(densely), 1e-4)


@pytest.mark.parametrize("name", ["semi", "semi_int4", "bitmap", "csc"])
@pytest.mark.parametrize("axes", [(1, None, None), (0, None, 0), (None, None, 0), (None, 0, None), (0, 0, 0)])
def test_vmap(name, axes):
    w = VARIANTS[name]((2,) * (axes[1] == 0) + (4, 32, 24), "float32")[0]
    x = normal({None: (14, 32), 0: (2, 14, 32), 1: (14, 2, 32)}[axes[0]])
    sizes = SIZES if axes[2] is None else np.stack([SIZES, [14, 0, 0, 0]])
    results = [
        jax.jit(with_gradients(lambda x, w, dot=dot: jax.vmap(dot, axes)(x, w, sizes)))(x, w)
        for dot in (ragged_dot, densely)
    ]
    assert_trees_close(*results, 1e-4)


def test_a_gradient_for_each_example():
    w, x = semi((4, 32, 24))[0], normal((3, 14, 32))

    def each(dot):
        return jax.vmap(jax.grad(lambda x, v: jnp.sin(of_values(dot, w)(x, v, SIZES)).sum(), 1), (0, None))(
            x, w.values
        )

    assert_trees_close(each(ragged_dot), each(densely), 1e-4)


@each_format
def test_scan_and_remat(make):
    layers, x, sizes = make((2, 4, 24, 24), "float32")[0], normal((14, 24)), np.stack([SIZES, SIZES[::-1]])

    def model(dot):
        layer = jax.checkpoint(lambda x, own: (jnp.tanh(dot(x, *own)), None))
        return jax.jit(with_gradients(lambda x, layers: jax.lax.scan(layer, x, (layers, sizes))[0]))(
            x, layers
        )

    assert_trees_close(model(ragged_dot), model(densely), 1e-4)


@pytest.mark.parametrize("name", ["semi", "bitmap", "csc"])
@pytest.mark.parametrize("backend", [None, "xla"])
def test_no_pass_holds_all_experts_dense_or_all_rows_for_each(name, backend):
    groups, m, k, n = 24, 120, 64, 56
    w = VARIANTS[name]((groups, k, n), "bfloat16")[0]
    fn = lambda x, w, sizes: with_gradients(lambda x, w: ragged_dot(x, w, sizes, backend=backend))(x, w)
    text = jax.jit(fn).lower(normal((m, k), "bfloat16"), w, np.zeros(groups, np.int32)).compile().as_text()
    assert (
        max(np.prod(list(map(int, shape.split(",")))) for shape in re.findall(r"f\d+\[([\d,]+)\]", text))
        < groups * k * n
    )


# Sharding.

SPECS = {
    "experts": P("model"),
    "outputs": P(None, None, "model"),
    "inputs": P(None, "model"),
    "both": P("model", None, "data"),
}


@pytest.mark.parametrize("kind", ["auto", "explicit", "mixed"])
@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, how) for name in ("semi", "semi_int4", "semi_int8") for how in SPECS),
        ("bitmap", "experts"), ("bitmap_int8", "experts"), ("block_5x3", "experts"), ("csc", "experts"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("x_spec", [P(), P("data"), P(None, "model")])
def test_sharding_moves_no_weights(kind, name, how, x_spec):
    w, sizes = VARIANTS[name]((8, 128, 24), "float32")[0], np.array([0, 0, 5, 1, 0, 9, 2, 3], np.int32)

    def fn(x, w, sizes):
        y, (gradients,) = with_gradients(lambda x, w: ragged_dot(x, w, sizes))(x, w)
        return y, jax.tree.map(lambda a, b: jnp.nan_to_num(a) - b, jaxsparse.split((x, w))[0], gradients)

    _, moved = run(fn, (normal((22, 128)), w, sizes), (x_spec, SPECS[how], P()), mesh_of(kind))
    assert all(
        re.fullmatch(r"\w+\[(22|11),\d+\]|f32\[8,(1,)?24\]", array)
        for arrays in moved.values()
        for array in arrays
    ), moved


@each_kind
def test_bad_sizes_on_one_device_spoil_the_whole_result(kind):
    w = semi((4, 32, 24))[0]
    with jax.set_mesh(mesh_of(kind)):
        w = jax.device_put(w, jaxsparse.shardings(w, P("model")))
        assert np.isnan(jax.jit(ragged_dot)(normal((14, 32)), w, BAD["negative"])).all()


@each_kind
def test_vmap_on_a_mesh(kind):
    fn = with_gradients(lambda x, w: jax.vmap(lambda x: ragged_dot(x, w, SIZES))(x))
    run(fn, (normal((2, 14, 32)), semi((4, 32, 24))[0]), (P("data"), P("model")), mesh_of(kind))


@each_kind
@pytest.mark.parametrize(
    ("name", "how"), [("semi", "experts"), ("semi", "outputs"), ("bitmap", "experts"), ("csc", "experts")]
)
def test_shard_map(kind, name, how):
    w, mesh, by_expert = VARIANTS[name]((8, 32, 24), "float32")[0], mesh_of(kind), how == "experts"
    x, sizes = normal((4, 6, 32)), np.array([[0, 6], [1, 2], [0, 0], [4, 2]], np.int32)
    if by_expert:  # each device has been sent the rows of its own experts
        args, specs, out = (
            (x.reshape(24, 32), w, sizes.ravel()),
            (P("model"), SPECS[how], P("model")),
            P("model"),
        )
        parts = lambda w: zip(x, w.to_dense().reshape(4, 2, 32, 24), sizes, strict=True)
        expected = lambda w: jnp.concatenate([plainly(*part) for part in parts(w)])
    else:
        args, specs, out = (x.reshape(24, 32), w, sizes.ravel()), (P(), SPECS[how], P()), P(None, "model")
        expected = lambda w: densely(args[0], w, args[2])
    answer = with_gradients(expected)(w)
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, jaxsparse.shardings(args, specs))
        in_specs = jax.tree.map(lambda leaf: leaf.sharding.spec, placed)
        mapped = jax.shard_map(ragged_dot, in_specs=in_specs, out_specs=out)
        result = jax.jit(lambda x, w, sizes: with_gradients(lambda w: mapped(x, w, sizes))(w))(*placed)
    assert_trees_close(result, answer, 1e-4)
