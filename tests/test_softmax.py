"""The softmax of every format, against that of a dense matrix with -inf in the gaps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import BACKENDS, FLOATS, assert_trees_close, block, csc, csr, normal, semi, wide
from jax.test_util import check_grads

import jaxsparse
from jaxsparse import CSR, softmax


def transposed(make):
    return lambda shape, *args: tuple(m.mT for m in make((*shape[:-2], shape[-1], shape[-2]), *args))


def blocks(shape, *args):
    return block(shape, (4, 3), *args)


MAKERS = {
    "csr": csr,
    "csc": csc,
    "block": blocks,
    "block.T": transposed(blocks),
    "2:4": semi,
    "2:4.T": transposed(semi),
}
each_format = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def expected(dense, mask):
    scores = np.where(mask, wide(dense), -np.inf)
    with np.errstate(invalid="ignore"):
        return np.where(np.isneginf(scores).all(-1, keepdims=True), 0, scipy.special.softmax(scores, -1))


def assert_softmax(result, dense, mask):
    info = jnp.finfo(result.dtype)
    tolerance = float(info.eps) * (0.51 if info.bits == 16 else 16)
    np.testing.assert_allclose(
        wide(result.to_dense()), expected(dense, mask), rtol=tolerance, atol=float(info.smallest_subnormal)
    )
    assert not wide(result.values)[
        ~np.broadcast_to(result.pattern.live(result.values.ndim), result.values.shape)
    ].any()


@each_format
@pytest.mark.parametrize("backend", ["native", "xla"])
def test_every_format(make, backend, strict):
    s, dense = make((2, 22, 19))
    result = softmax(s, backend=backend)
    assert result.pattern is s.pattern
    assert_softmax(result, dense, np.asarray(s.mask()))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_rows_that_cross_spans_and_hold_infinities(dtype, backend, x64):
    s, dense = csr((9, 13_000), dtype, 0.05)
    mask, row = dense != 0, np.arange(9)[:, None]
    # The full row starts with a whole span of -inf, and row 4 holds nothing else.
    dense = np.where((row == 4) | (row == 2) & (np.arange(13_000) < 9000), -np.inf, dense).astype(dense.dtype)
    assert_softmax(softmax(s.with_values(s.values.at[:-2].set(dense[mask])), backend=backend), dense, mask)


@pytest.mark.parametrize("backend", BACKENDS)
def test_extreme_scores(backend):
    huge = np.finfo(np.float32).max
    dense = np.float32(
        [[1e4, 1e4 - 1, -1e4], [-huge, -huge, -np.inf], [huge, -huge, 1], [np.nan, 1, 2], [np.inf, 1, 2]]
    )
    result = softmax(CSR.from_dense(dense), backend=backend).to_dense()
    np.testing.assert_allclose(result, expected(dense, True), rtol=1e-6)
    assert np.isnan(result[3:]).all()


@each_format
def test_derivatives_to_second_order(make, x64):
    s, _ = make((10, 7), "float64")
    fn = jax.jit(lambda values: softmax(s.with_values(values)).values)
    check_grads(fn, (jnp.nan_to_num(s.values),), order=2)
    tangent = jax.jvp(fn, (s.values,), (s.values,))[1]  # whose padding is NaN
    assert np.isfinite(tangent).all() and np.isfinite(jax.vjp(fn, s.values)[1](s.values)[0]).all()


def test_minus_infinity_has_no_gradient_and_only_the_result_is_kept():
    s = CSR.from_dense(np.float32([[1, -np.inf, 2], [-np.inf, 0, -np.inf], [0, 0, 0]]))
    result, pull = jax.vjp(lambda values: softmax(s.with_values(values)).values, s.values)
    slope = result[0] * result[2]
    assert_trees_close(pull(jnp.arange(5.0))[0], np.float32([-2 * slope, 0, 2 * slope, 0, 0]))
    kept = [leaf for leaf in jax.tree.leaves(pull) if leaf.dtype == "float32" and leaf.ndim and leaf.any()]
    assert kept and all(leaf.tolist() == result.tolist() for leaf in kept)


@pytest.mark.parametrize("make", [csr, csc, blocks], ids=["csr", "csc", "block"])
def test_attention_with_heads_that_share_a_mask_under_vmap(make):
    masks, _ = make((2, 11, 14))
    q, k, v = (normal((2, 3, length, 5), seed=seed) for seed, length in enumerate([11, 14, 14]))

    def ours(q, k, v, mask):
        return softmax(jaxsparse.sampled_matmul(q, k.mT, mask)) @ v

    def dense(q, k, v, mask):
        return jax.nn.softmax(q @ k.mT, where=mask.mask()) @ v

    def results(fn):
        return jax.value_and_grad(lambda *qkv: jnp.sin(jax.vmap(fn)(*qkv, masks)).sum(), (0, 1, 2))(q, k, v)

    assert_trees_close(*(jax.jit(results, static_argnums=0)(fn) for fn in (ours, dense)), 1e-4)


def test_other_dtypes_and_bad_operands():
    s = CSR.from_dense(np.array([[3, 3, 0]]))
    for other in s, s.astype("float8_e4m3fn"), jaxsparse.quantize(s.astype("float32"), "int8"):
        assert softmax(other).to_dense().tolist() == [[0.5, 0.5, 0]]
    with pytest.raises(TypeError, match="real values"):
        softmax(s.astype("complex64"))
    with pytest.raises(TypeError, match=r"jax\.nn\.softmax"):
        softmax(jnp.ones((2, 2)))
    with pytest.raises(ValueError, match="backend must be"):
        softmax(s, backend="cuda")
