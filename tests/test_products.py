"""The three products of every format against float64, element by element. Every matrix has NaN in its padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formats import each_format, each_seam
from helpers import BACKENDS, FLOATS, assert_product, assert_sampled, normal, stored_positions, wide

from jaxsparse import matmul, sampled_matmul


@pytest.mark.parametrize("dtype", FLOATS)
@each_seam
def test_every_product_on_every_backend(seam, dtype, x64, strict):
    """The matrix and its transpose on either side, and the sampled product at the matrix and at a bare pattern."""
    m, k, n, make = seam
    w, dense = make((k, n), dtype)
    a, b = normal((m, k), dtype), normal((m, n), dtype)
    pairs = lambda w, a, b: [(a, w), (b, w.T), (w.T, a.T), (w, b.T)]

    def products(backend, w, a, b):
        sampled = (
            sampled_matmul(a.T, b, w, backend=backend),
            sampled_matmul(b.T, a, w.T.pattern, backend=backend),
        )
        return [matmul(*pair, backend=backend) for pair in pairs(w, a, b)], *sampled

    results = jax.jit(lambda *operands: [products(backend, *operands) for backend in BACKENDS])(w, a, b)
    for ys, sampled, transposed in results:
        for y, pair in zip(ys, pairs(dense, a, b), strict=True):
            assert y.dtype == dtype
            assert_product(y, *pair)
        assert_sampled(sampled, a.T, b, stored_positions(w, dense))
        assert_sampled(transposed, b.T, a, stored_positions(w, dense).T)


@pytest.mark.parametrize("backend", ["xla", "native"])
@pytest.mark.parametrize(
    "batches",
    [
        ((3,), (3,), (3,)), ((), (3,), (3,)), ((2, 3), (), ()), ((3,), (3,), ()), ((2, 3), (3,), (3,)),
        ((2, 1), (2, 3), (2,)), ((2, 3), (2, 3), (1, 3)), ((2, 3), (2, 1), (2, 1)), ((4, 2, 3), (1, 3), (1,)),
        ((4, 2, 3), (2, 3), (1, 3)), ((3,), (1,), (1,)),
    ],
    ids=str,
)  # fmt: skip
@each_format
def test_batches_broadcast(make, batches, backend):
    x_batch, values_batch, pattern_batch = batches
    w, _ = make((*pattern_batch, 22, 15), "bfloat16")
    values, pattern = (
        normal((*values_batch, *w.values.shape[len(pattern_batch) :]), "bfloat16"),
        jax.device_get(w.pattern),
    )
    dense, w = np.empty((*values_batch, 22, 15)), w.with_values(values)
    for index in np.ndindex(values_batch):
        own = tuple(min(i, size - 1) for i, size in zip(index, pattern_batch, strict=False))
        dense[index] = wide(
            type(w)(values[index], jax.tree.map(lambda a, own=own: a[own], pattern)).to_dense()
        )
    np.testing.assert_array_equal(wide(w.to_dense()), dense)
    x, b = normal((*x_batch, 17, 22), "bfloat16"), normal((17, 15), "bfloat16")
    assert_product(matmul(x, w, backend=backend), x, dense)
    cached = w.with_transpose() if hasattr(w, "with_transpose") else w
    assert_product(matmul(cached.mT, x.mT, backend=backend), dense.mT, x.mT)
    assert_product(matmul(w, b[0], backend=backend), dense, b[0])
    result = sampled_matmul(x.mT, b, w, backend=backend)
    assert_sampled(result, np.broadcast_to(x.mT, (*result.shape[:-1], 17)), b, dense != 0)


@each_format
def test_booleans_multiply_as_or_and_and(make):
    w, dense = make((20, 14))
    w, dense, x = w.map(lambda values: values > 0.5), dense > 0.5, normal((6, 20)) > 1
    assert (np.asarray(x @ w) == x @ dense).all() and (np.asarray(w @ x.T[:14]) == dense @ x.T[:14]).all()
    sampled = sampled_matmul(x.T, x[:, :14], w)
    assert (np.asarray(sampled.to_dense()) == (x.T @ x[:, :14]) & np.asarray(w.mask())).all()


@pytest.mark.parametrize("dtype", ["int8", "int32", "complex64", "float8_e4m3fn"])
@each_format
def test_other_dtypes(make, dtype):
    w, dense = make((20, 14))
    w, mask = w.with_values(jnp.round(jnp.nan_to_num(w.values, nan=3))).astype(dtype), dense != 0
    x, wanted = np.round(normal((3, 20)) * 3), "float32" if dtype.startswith("float8") else None
    y = matmul(x.astype(jnp.dtype(dtype)), w, preferred_element_type=wanted)
    assert (
        y.dtype == (wanted or dtype.replace("int8", "int32")) and (np.asarray(y) == x @ np.round(dense)).all()
    )
    a, b = x.T.astype(jnp.dtype(dtype)), x[:, :14].astype(jnp.dtype(dtype))
    result = sampled_matmul(a, b, w, preferred_element_type=wanted)
    assert result.dtype == y.dtype and (np.asarray(result.to_dense()) == x.T @ x[:, :14] * mask).all()


@each_format
def test_operators_defer_to_a_class_that_knows_better(make):
    class Theirs:
        __rmatmul__ = __rmul__ = __radd__ = __rsub__ = __rtruediv__ = lambda self, other: other

    w, theirs = make((8, 6))[0], Theirs()
    assert all(result is w for result in (w @ theirs, w * theirs, w + theirs, w - theirs, w / theirs))
    with pytest.raises(TypeError, match="needs a JAX or NumPy array"):
        w @ object()
