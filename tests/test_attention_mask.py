import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsparse import AttentionMask, attention
from jaxsparse._src.attention.tiles import EMPTY, FULL


def assert_mask(mask, dense):
    """Its entries, and that no tile is partial which could be empty or full."""
    np.testing.assert_array_equal(mask.to_dense(), dense, strict=True)
    assert mask.shape == dense.shape
    for (*batch, row, column), code in np.ndenumerate(np.asarray(mask.tabulated().tiles)):
        tile = dense[tuple(batch)][128 * row :, 128 * column :][:128, :128]
        assert min(code, 0) == (FULL if tile.all() else 0 if tile.any() else EMPTY)


@pytest.mark.parametrize("shape", [(300, 513), (1, 1), (385, 256)])
def test_ready_made_masks(shape):
    q, k = np.indices(shape)
    assert_mask(AttentionMask.causal(shape), k <= q)
    for left, right in (0, 0), (127, 128), (129, 255), (10**12, 3):
        assert_mask(AttentionMask.window(shape, left, right), (q - left <= k) & (k <= q + right))
    for n in 0, 5, 128, 10**12:
        assert_mask(AttentionMask.global_tokens(shape, n), (q < n) | (k < n))


@pytest.mark.parametrize(
    "build", [AttentionMask.documents, jax.jit(AttentionMask.documents)], ids=["eager", "jit"]
)
def test_documents(build):
    ids = np.stack([np.repeat([7, -2, 9, 7], [130, 300, 1, 169]), np.arange(600) % 3, np.zeros(600, int)])
    assert_mask(build(ids), (ids[:, :, None] == ids[:, None])[:, None])
    assert_mask(build(ids[0]), ids[0][:, None] == ids[0])


def test_document_ids_keep_all_64_bits():
    assert_mask(AttentionMask.documents(np.array([1, 1 + 2**32])), np.eye(2, dtype=bool))


def test_documents_in_one_piece_fit_a_table_whatever_their_ids():
    """Too many tokens for the default capacity to hold every tile."""
    rng, count = np.random.default_rng(0), 1 << 14
    ids = rng.permutation(400)[np.searchsorted(np.sort(rng.integers(count, size=300)), np.arange(count))]
    mask = jax.jit(lambda ids: ~AttentionMask.documents(ids))(ids)
    mask.validate()
    assert mask.max_partial < mask.tiles.size


def test_interleaved_documents_need_no_table():
    count, ids = 1 << 14, np.arange(1 << 14) % 3

    @jax.jit
    def means(ids):
        mask = AttentionMask.documents(ids) & AttentionMask.causal((count, count))
        assert mask.max_partial == 0
        zeros = jnp.zeros((count, 1, 8), jnp.bfloat16)
        return attention(zeros, zeros, zeros + ids[:, None, None].astype(jnp.bfloat16), mask)

    np.testing.assert_array_equal(means(ids)[:, 0, 0], ids)


@pytest.mark.parametrize("traced", [False, True])
def test_windows_documents_and_tables_combine(traced):
    (q, k), first, second = (
        np.indices((300, 300)),
        np.arange(300) // np.array([[70], [200]]),
        np.arange(300) % 2,
    )
    parts = [
        (AttentionMask.documents(first), (first[:, :, None] == first[:, None])[:, None]),
        (AttentionMask.documents(second), second[:, None] == second),
        (AttentionMask.window((300, 300), 140, 9), (k >= q - 140) & (k <= q + 9)),
        (AttentionMask.causal((300, 300)), k <= q),
        (AttentionMask.global_tokens((300, 300), 131), (q < 131) | (k < 131)),
    ]
    masks, dense = zip(*parts, strict=True)
    for combine in lambda a, b, c, d, e: a & b & c & d & e, lambda a, b, c, d, e: (a & d | ~c) & (b | e):
        assert_mask((jax.jit(combine) if traced else combine)(*masks), combine(*dense))


def test_from_function():
    (q, k), widths = np.indices((260, 300)), jnp.array([0, 150, 400])
    per_head = lambda widths: AttentionMask.from_function(lambda q, k: abs(q - k) <= widths, (2, 3, 260, 300))
    dense = np.broadcast_to(abs(q - k) <= np.asarray(widths)[:, None, None], (2, 3, 260, 300))
    assert_mask(per_head(widths), dense)
    assert_mask(jax.jit(per_head)(widths), dense)
    each = lambda width: AttentionMask.from_function(lambda q, k: abs(q - k) <= width, (260, 300))
    assert_mask(jax.vmap(each)(widths), dense[0])
    assert jax.jit(lambda: each(0))().max_partial == 3


def test_a_function_sees_no_index_past_the_edge():
    ones = jnp.ones(130, bool)
    mask = AttentionMask.from_function(
        lambda q, k: ones.at[jnp.maximum(q, k)].get(mode="fill", fill_value=False), (130, 130)
    )
    assert (mask.tiles == FULL).all()


def test_from_dense_and_the_operators():
    rng = np.random.default_rng(0)
    a, b = (
        rng.random((*batch, 300, 260))
        < rng.choice([0, 0.5, 1], (*batch, 3, 3)).repeat(128, -1).repeat(128, -2)[..., :300, :260]
        for batch in ((2, 1), (3,))
    )
    first, second = AttentionMask.from_dense(a), jax.jit(AttentionMask.from_dense)(b.astype("float32"))
    assert_mask(first, a)
    assert_mask(second, b)
    assert_mask(first & second, a & b)
    assert_mask(jax.jit(lambda x, y: ~x | y)(first, second), ~a | b)
    assert_mask(first & ~first, np.zeros_like(a))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 3)])
def test_masks_of_nothing(shape):
    mask = AttentionMask.from_dense(np.zeros(shape, bool))
    assert (mask | AttentionMask.causal(shape[-2:])).to_dense().shape == shape


def test_too_little_room_raises_or_gives_nan():
    dense, x = np.eye(384, dtype=bool), jnp.ones((384, 1, 64), jnp.bfloat16)
    with pytest.raises(ValueError, match="max_partial is 2, but this mask needs 3"):
        AttentionMask.from_dense(dense, max_partial=2)
    mask = jax.jit(lambda dense: AttentionMask.from_dense(dense, max_partial=2))(dense)
    for spoiled in mask, ~~mask & AttentionMask.causal((384, 384)):
        result, pull = jax.vjp(lambda *qkv, mask=spoiled: attention(*qkv, mask), x, x, x)
        assert (result[:256] == 1).all()
        assert all(jnp.isnan(array[256:]).all() for array in (result, *pull(x)))
        with pytest.raises(ValueError, match="query 256 and key 256: its max_partial was too small"):
            spoiled.to_dense()


def test_an_additive_mask_is_not_read_upside_down():
    bias, x = np.float32([[0, -np.inf], [0, 0]]), jnp.ones((2, 1, 4))
    with pytest.raises(ValueError, match=r"holds -inf at \[0, 1\]"):
        AttentionMask.from_dense(bias)
    assert jnp.isnan(attention(x, x, x, jax.jit(AttentionMask.from_dense)(bias))).all()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: AttentionMask.causal(8), TypeError, "shape must be two integers"),
        (lambda: AttentionMask.causal((1 << 29, 1 << 29)), ValueError, r"2\^28 tiles"),
        (lambda: AttentionMask.window((8, 8), -1, 0), ValueError, "left cannot be -1"),
        (lambda: AttentionMask.global_tokens((8, 8), 0.5), TypeError, "n must be a static integer"),
        (lambda: AttentionMask.documents(np.ones(8)), TypeError, "segment_ids must be integers"),
        (lambda: AttentionMask.documents(3), ValueError, r"\[..., tokens\]"),
        (lambda: AttentionMask.from_dense(np.ones(8)), TypeError, r"\(..., queries, keys\)"),
        (lambda: AttentionMask.from_dense("causal"), TypeError, "needs an array"),
        (lambda: AttentionMask.from_function(lambda q, k: q - k, (8, 8)), TypeError, "must give bools"),
        (
            lambda: AttentionMask.from_function(lambda q, k: jnp.ones(2, bool), (8, 8)),
            TypeError,
            "broadcast to",
        ),
        (lambda: AttentionMask.causal((8, 8)) & AttentionMask.causal((8, 9)), ValueError, "shapes differ"),
        (lambda: np.ones((8, 8), bool) | AttentionMask.causal((8, 8)), TypeError, "from_dense"),
        (
            lambda: AttentionMask.causal((8, 8)) and AttentionMask.causal((8, 8)),
            TypeError,
            "Combine masks with &",
        ),
        (lambda: jax.jit(AttentionMask.to_dense)(AttentionMask.causal((8, 8))), TypeError, "outside jit"),
        (lambda: ~jax.tree.map(lambda leaf: leaf[0], AttentionMask.causal((8, 8))), ValueError, "leaves"),
    ],
)
def test_bad_input(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_128k_tokens_build_in_under_a_gigabyte():
    program = """
import jax, jax.numpy as jnp, pathlib, re
from jaxsparse import AttentionMask
shape = (1 << 17, 1 << 17)
mask = AttentionMask.from_function(lambda q, k: abs(q - k) <= 300, shape) | AttentionMask.global_tokens(shape, 64)
ids = jnp.arange(shape[0]) // 5000
mask = jax.jit(lambda ids: mask & AttentionMask.causal(shape) & AttentionMask.documents(ids))(ids)
mask.validate()
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    # JAX loads its CUDA plugin's libraries even for a program on the CPU.
    program = "import sys; sys.modules['jax_plugins'] = None" + program
    optimised = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    assert 1024 * int(subprocess.check_output([sys.executable, "-c", program], env=optimised)) < 1e9


def test_an_equal_function_compiles_nothing_and_another_one_is_not_mistaken_for_it(caplog):
    def build(ids, reach):
        return AttentionMask.from_function(
            lambda q, k: (ids[q] == ids[k]) & (abs(q - k) % 200 < reach), (200, 200)
        )

    first, second = jnp.arange(200) // 70, jnp.arange(200) // 50
    build(first, 9)
    with jax.log_compiles():
        mask = build(second, 9)
    assert "Compiling" not in caplog.text
    ids, apart = np.asarray(second), abs(np.arange(200) - np.arange(200)[:, None])
    np.testing.assert_array_equal(mask.to_dense(), (ids == ids[:, None]) & (apart < 9))
    np.testing.assert_array_equal(build(second, 20).to_dense(), (ids == ids[:, None]) & (apart < 20))
