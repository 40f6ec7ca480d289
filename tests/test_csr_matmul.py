"""What is particular to the CSR products. Padding here holds NaN."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import (
    BACKENDS,
    assert_product,
    assert_sampled,
    csc,
    csr,
    csr_of,
    normal,
    wide,
)

import jaxsparse
from jaxsparse import CSR, matmul, sampled_matmul
from jaxsparse._src.core import native
from jaxsparse._src.core.format import wrap
from jaxsparse._src.formats.csr.plan import Work


def test_the_gpu_kernels_take_every_plan_that_the_rules_choose():
    sides, lengths = (1, 256, 2304, 20_000, 170_000), (0.01, 1, 14, 50, 200, 460, 5000)
    for matrices, rows, columns, length, tokens, itemsize in itertools.product(
        (1, 6), sides, sides, lengths, (1, 2, 7, 32, 40, 128, 4096), (2, 4, 8)
    ):
        work = Work(matrices, rows, columns, int(rows * length) + 1, tokens, itemsize)
        assert native.cpu.csr_gpu_takes(*work.spmm(), tokens == 1), work
        assert native.cpu.csr_gpu_takes(*work.sddmm()[0], False), work
        assert native.cpu.csr_gpu_takes(*work.rowwise(), True), work


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_all_three_products_are_exact_where_a_gpu_expands(dtype, batch):
    k, n, m = 1100, 1032, 520
    assert Work(1, k, n, k * n // 2, m, jnp.dtype(dtype).itemsize).faster_dense(False, False, False)
    mask, dense = normal((k, n)) > 0, np.round(normal((*batch, k, n), seed=1) * 3)
    w = csr_of(mask, dense[(0,) * len(batch)])
    w = w.with_values(jnp.pad(dense[..., mask], [*[(0, 0)] * len(batch), (0, 2)], constant_values=np.nan))
    x, cotangent = np.round(normal((*batch, m, k))), np.round(normal((*batch, m, n)))
    if dtype == "float32":
        x[..., 0] = 4097  # which TF32 cannot hold
    with jax.default_matmul_precision(None):
        y, pull = jax.vjp(
            lambda x, values: x @ w.with_values(values), x.astype(dtype), w.values.astype(dtype)
        )
        by_x, by_values = pull(cotangent.astype(dtype))
    expected = x @ (dense * mask), cotangent @ (dense * mask).mT, x.mT @ cotangent * mask
    for mine, theirs in zip((y, by_x, w.with_values(by_values).to_dense()), expected, strict=True):
        np.testing.assert_array_equal(wide(mine), wide(theirs.astype(dtype)))


def test_repeated_entries_add_up_on_every_route():
    rows, columns = np.random.default_rng(0).integers(600, size=(2, 400_000))
    values, x = np.round(normal((400_000,))), np.round(normal((600, 512)))
    w = CSR.from_coo(rows, columns, values.astype(jnp.bfloat16), (600, 600), sum_duplicates=False)
    expected = scipy.sparse.coo_array((values, (rows, columns))) @ x
    for backend in None, "native", "xla":
        y = matmul(w, x.astype(jnp.bfloat16), preferred_element_type="float32", backend=backend)
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("m", [1, 20])
def test_one_row_of_a_million_entries_among_empty_ones(m, backend):
    size = 1_000_000
    indptr = np.repeat([0, 3, size + 3, size + 5], [70_000, 10, 9_000, 2])
    indices = np.concatenate([np.arange(3), np.arange(size), [7, size - 1]])
    theirs = scipy.sparse.csr_array((np.round(normal((size + 5,))), indices, indptr), (len(indptr) - 1, size))
    x, cotangent = np.round(normal((size, m))), np.round(normal((theirs.shape[0], m)))
    w = jaxsparse.asarray(theirs)
    y, pull = jax.vjp(lambda x, values: matmul(w.with_values(values), x, backend=backend), x, w.values)
    by_x, by_values = pull(cotangent)
    np.testing.assert_array_equal(y, theirs @ x)
    np.testing.assert_array_equal(by_x, theirs.T @ cotangent)
    np.testing.assert_array_equal(by_values, (cotangent[theirs.tocoo().row] * x[indices]).sum(1))


@pytest.mark.parametrize("backend", [None, "xla"])
def test_bias_and_activation_reach_empty_columns_too(backend):
    (w, dense), x, bias = csc((96, 50), "bfloat16"), normal((5, 96), "bfloat16"), normal((50,), "bfloat16")
    assert not dense[:, 1].any()
    assert_product(matmul(x, w, bias=bias, activation="gelu", backend=backend), x, dense, bias, "gelu")
    y = matmul(w.T, x.T, bias=bias[:, None], preferred_element_type="float32", backend=backend)
    assert_product(y, dense.T, x.T, bias[:, None])


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [
        (1, 300, 210, "float16"),
        (1, 40000, 5, "float32"),
        (47, 200, 150, "float64"),
        (24, 9000, 6, "bfloat16"),
    ],
)
def test_relu_applies_to_whole_rows_and_passes_nan(m, k, n, dtype, x64):
    (w, dense), x = csr((n, k), dtype), normal((k, m), dtype)
    layer = jax.jit(lambda w: matmul(w, x, activation="relu", backend="native"))
    assert_product(layer(w), dense, x, activation="relu")
    assert np.isnan(wide(layer(w.with_values(w.values * np.nan)))[dense.any(1)]).all()


def test_integer_results_have_no_kernel():
    with pytest.raises(TypeError, match="no CSR kernel"):
        matmul(csr((4, 4))[0].astype("int8"), jnp.ones(4, "int8"), backend="native")


@pytest.mark.parametrize("activations", [False, True])
def test_quantised_weights(activations):
    q = jaxsparse.quantize(csc((70, 30))[0], jnp.int8, activations=activations)
    x = np.round(normal((6, 70)) * 20)
    x[:, 0] = 127  # so that rows quantise exactly
    assert np.abs(q.values).max() == 127
    assert_product(matmul(x, q, bias=x[0, :30]), x, q.to_dense(), x[0, :30])


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (5, 4)], ids=str)
def test_an_empty_matrix(shape):
    w = CSR.from_coo([], [], [], shape)
    loss = lambda x, values: (w.with_values(values) @ x).sum()
    value, (by_x, by_values) = jax.value_and_grad(loss, (0, 1))(jnp.ones((shape[1], 3)), w.values)
    assert value == 0 and not by_x.any() and by_values.tolist() == [0] * w.nse
    assert not jaxsparse.softmax(w.T).values.any() and not w.with_transpose().sum(0).any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("m", [1, 20])
def test_nan_in_x_meets_only_stored_entries(m, backend):
    (w, dense), x = csr((60, 50)), normal((50, m))
    x[0, 0] = np.nan  # which is the column that padding names
    y = np.asarray(matmul(w, x, backend=backend))
    assert np.isnan(y[:, 0]).tolist() == (dense[:, 0] != 0).tolist() and not np.isnan(y[:, 1:]).any()


@pytest.mark.parametrize("m", [1, 20, 600])
def test_a_corrupt_pattern_stays_inside_its_buffers(m):
    """What a sanitizer would report is the point. Without one, the process must live, and the next result be right."""
    (w, dense), x, rng = csr((700, 90), "bfloat16"), normal((90, m), "bfloat16"), np.random.default_rng(m)

    @jax.jit
    def everything(pattern):
        y, pull = jax.vjp(lambda x, values: wrap(values, pattern) @ x, x, w.values)
        return y, pull(y), jaxsparse.softmax(wrap(w.values, pattern)).values

    for pattern in w.pattern, w.with_transpose().pattern:
        for low, high in (-(2**31), 2**31), (-3, 2 * w.nse), (0, 4):
            noise = {
                name: rng.integers(low, high, getattr(pattern, name).shape, np.int32)
                for name in pattern.index_names
            }
            jax.block_until_ready(everything(dataclasses.replace(pattern, **noise)))
        assert_product(everything(pattern)[0], dense, x)


@pytest.mark.parametrize("backend", [None, "xla"])
def test_the_gradient_of_a_large_graph_stays_sparse(backend):
    size, edges = 110_000, 860_000
    rows, columns = np.random.default_rng(0).integers(size, size=(2, edges))
    w = CSR.from_coo(rows, columns, np.ones(edges, np.float32), (size, size), sum_duplicates=False)
    loss = lambda x, values, pattern: (matmul(wrap(values, pattern), x, backend=backend) ** 2).sum() / 2
    arguments = jnp.ones((size, 200)), w.values, w.pattern
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*arguments).compile()
    used = program.memory_analysis()
    assert used.temp_size_in_bytes + used.argument_size_in_bytes + used.output_size_in_bytes < 1e9
    by_x, by_values = program(*arguments)
    degrees = np.bincount(rows, minlength=size)
    np.testing.assert_array_equal(by_x[:, -1], np.bincount(columns, degrees[rows], size))
    np.testing.assert_array_equal(by_values, 200 * degrees[np.sort(rows)])


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="takes 9 GB")
def test_dense_operands_over_4_gb():
    size, m = 2**20 + 8, 1056
    at = np.array([0, size // 2, size - 1])
    w = CSR.from_coo(at[::-1], at, [1.0, 2.0, 3.0], (size, size))
    x = jax.jit(lambda: jnp.arange(size, dtype="float32")[:, None] + jnp.arange(m) % 2)()
    assert x.nbytes > 2**32
    y = w @ x
    np.testing.assert_array_equal(y[at[::-1]], x[at] * np.array([[1], [2], [3]]))
    dots = jax.jit(lambda x: sampled_matmul(x, jnp.sign(x.T), w).values)(x)
    np.testing.assert_allclose(dots, (wide(x[at]) * np.sign(x[at[::-1]])).sum(1), rtol=1e-5)


def test_a_dense_copy_is_bounded(monkeypatch):
    monkeypatch.setattr(jaxsparse._src.core.native, "cuda_problem", lambda: "")

    def targets(size):
        nse, struct = size * size // 4, jax.ShapeDtypeStruct
        pattern = dataclasses.replace(
            csr((1, 1))[0].pattern,
            indices=struct((nse,), "int32"),
            indptr=struct((size + 1,), "int32"),
            columns=size,
        )
        operands = wrap(struct((nse,), "bfloat16"), pattern), struct((size, 512), "bfloat16")
        return jax.jit(matmul).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()

    assert "jaxsparse_csr_expand" in targets(4096)
    with pytest.warns(jaxsparse.SparseEfficiencyWarning, match="over 1 GiB"):
        assert "jaxsparse_csr_expand" not in targets(30_000)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("edges", [300, 30_000])
@pytest.mark.parametrize("m", [1, 2, 5, 16, 67, 160])
def test_long_dense_operands_are_read_where_they_lie(m, edges, backend, dtype, x64):
    rows, columns = np.random.default_rng(m).integers([[40], [9000]], size=(2, edges))
    rows[0], columns[0] = 39, 8999  # so that a vector would run past the end of each operand
    theirs = scipy.sparse.coo_array((np.round(normal((edges,))), (rows, columns)), (40, 9000)).tocsr()
    theirs.sum_duplicates()
    w, a, x = jaxsparse.asarray(theirs).astype(dtype), normal((40, m), dtype), normal((9000, m), dtype)
    x[np.setdiff1d(np.arange(9000), columns)] = np.nan  # which no stored entry meets
    assert_product(matmul(w, x, backend=backend), theirs.toarray(), np.nan_to_num(wide(x)))
    assert_sampled(
        sampled_matmul(a, x.T, w, backend=backend), a, np.nan_to_num(wide(x.T)), np.asarray(w.mask())
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU kernels")
@pytest.mark.parametrize(
    ("dtype", "m", "edges"), [("bfloat16", 256, 1), ("float16", 100, 2_000_000), ("float32", 100, 1000)]
)
def test_a_long_dense_operand_is_not_copied(dtype, m, edges):
    struct = jax.ShapeDtypeStruct
    build = lambda at, values: CSR.from_coo(at, at, values, (2, 10**6))
    w = jax.eval_shape(build, struct((edges,), "int32"), struct((edges,), dtype))
    loss = lambda values, pattern, x: (CSR(values, pattern) @ x).astype("float32").var()
    program = jax.jit(jax.grad(loss)).lower(w.values, w.pattern, struct((10**6, m), dtype)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 32 << 20
