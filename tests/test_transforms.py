"""The products under JAX's transformations, against the same functions of a dense matrix."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formats import FORMATS
from helpers import assert_trees_close, normal, random_mask
from jax.test_util import check_grads

import jaxsparse
from jaxsparse import BlockSparse, SemiSparse, SparseMatrix, matmul, sampled_matmul
from jaxsparse._src.core.epilogue import ACTIVATIONS
from jaxsparse._src.core.format import wrap
from jaxsparse._src.formats.semi import layout

K, N = 22, 9


@pytest.fixture(params=FORMATS)
def make(request):
    """Builds a matrix of each format, and its dense form."""
    return FORMATS[request.param].make


def dense_of(w):
    """Plain XLA, so JAX differentiates and batches it with none of our rules."""
    if not isinstance(w, SemiSparse):
        return w.to_dense()
    dense = layout.expand(w.values, w.meta, w.pattern.k)
    return dense.mT if w.pattern.transposed else dense


def dense_matmul(a, b, bias=None, activation=None):
    a, b = (dense_of(operand) if isinstance(operand, SparseMatrix) else operand for operand in (a, b))
    return ACTIVATIONS[activation](a @ b if bias is None else a @ b + bias)


# The shapes of x and the bias, and the function.
FORMS = {
    "x @ w": ((2, 3, K), (), lambda mm, x, w, b: mm(x, w) * b),
    "x @ w.T": ((3, N), (), lambda mm, x, w, b: mm(x, w.mT) * b),
    "w @ x": ((2, N, 3), (), lambda mm, x, w, b: mm(w, x) * b),
    "w.T @ vector": ((K,), (), lambda mm, x, w, b: mm(w.mT, x) * b),
    "fused": ((3, K), (N,), lambda mm, x, w, b: mm(x, w, bias=b, activation="gelu")),
    "fused w.T @ x": ((K, 3), (N, 1), lambda mm, x, w, b: mm(w.mT, x, bias=b, activation="silu")),
    "fused relu": ((K, 3), (), lambda mm, x, w, b: mm(w.mT, x, activation="relu") * b),
    "unfused bias": ((3, K), (3, N), lambda mm, x, w, b: mm(x, w, bias=b, activation="gelu_exact")),
}


def setup(make, form, batch=(), dtype="float32"):
    """Our function and the dense one of (x, values, bias, pattern), and those arguments."""
    x_shape, bias_shape, fn = FORMS[form]
    w, _ = make((*batch, K, N), dtype)
    functions = [lambda x, v, b, p, mm=mm: fn(mm, x, wrap(v, p), b) for mm in (matmul, dense_matmul)]
    return *functions, (
        normal((*batch, *x_shape), dtype),
        w.values,
        normal((*batch, *bias_shape), dtype),
        w.pattern,
    )


def gradient(fn):
    return jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1, 2))


@pytest.mark.parametrize("form", FORMS)
def test_derivatives_to_second_order_by_finite_differences(make, form, x64):
    ours, _, (*args, pattern) = setup(make, form, dtype="float64")
    check_grads(jax.jit(lambda *args: ours(*args, pattern)), [jnp.nan_to_num(a) for a in args], order=2)


@pytest.mark.parametrize("form", FORMS)
def test_derivatives_equal_the_dense_ones(make, form):
    *functions, (x, values, bias, pattern) = setup(make, form)

    def derivatives(with_pattern):
        fn = lambda *args: with_pattern(*args, pattern)
        args = x, values, bias  # as tangents too, so NaN padding must not reach those either
        return gradient(fn)(*args), jax.jvp(fn, args, args), jax.jvp(gradient(fn), args, args)

    assert_trees_close(*(jax.jit(functools.partial(derivatives, fn))() for fn in functions), 1e-4)


@pytest.mark.parametrize("form", ["x @ w", "w @ x", "fused", "fused w.T @ x"])
@pytest.mark.parametrize("mapped", ["x", "v", "b", "p", "vp", "xv", "xvbp"])
def test_vmap_over_any_operand(make, form, mapped):
    *functions, args = setup(make, form, batch=(4,))
    if ("v" in mapped) != ("p" in mapped):  # one pattern's padding is another's entry
        args = (args[0], jnp.nan_to_num(args[1]), *args[2:])
    axes = tuple((0 if name == "b" else 1) if name in mapped else None for name in "xvbp")
    args = [
        jax.tree.map(lambda a, axis=axis: a[0] if axis is None else jnp.moveaxis(a, 0, axis), arg)
        for arg, axis in zip(args, axes, strict=True)
    ]

    def mapped_results(fn):
        return (
            jax.vmap(fn, axes)(*args),
            jax.vmap(gradient(fn), axes)(*args),
            gradient(jax.vmap(fn, axes))(*args),
        )

    assert_trees_close(*(jax.jit(functools.partial(mapped_results, fn))() for fn in functions), 1e-4)


@pytest.mark.parametrize(
    ("outer", "inner"), list(itertools.permutations([(0, None, None), (None, 0, None), (None, None, 0)], 2))
)
def test_nested_vmap(make, outer, inner):
    w, _ = make((3, K, N))
    args = [
        arg if 0 in axes else jax.tree.map(lambda a: a[0], arg)
        for arg, *axes in zip(
            (normal((3, 2, K)), jnp.nan_to_num(w.values), w.pattern), outer, inner, strict=True
        )
    ]

    def results(mm):
        fn = jax.vmap(jax.vmap(lambda x, v, p: mm(x, wrap(v, p)), inner), outer)
        return fn(*args), jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))(*args)

    assert_trees_close(*(jax.jit(functools.partial(results, mm))() for mm in (matmul, dense_matmul)), 1e-4)


def test_gradients_of_a_stack_that_shares_patterns(make):
    w, _ = make((2, K, N))
    x, values = normal((4, 1, 3, 5, K)), normal((2, 3, *w.values.shape[1:]))
    loss = lambda mm, x, v: jnp.sin(mm(x, w.with_values(v))).sum()
    assert_trees_close(*(jax.grad(loss, (1, 2))(mm, x, values) for mm in (matmul, dense_matmul)), 1e-4)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("width", [9, 24])  # slices of the first are not aligned
def test_scan_over_a_stack(make, remat, width):
    w = jaxsparse.stack(make((width, width), seed=seed)[0] for seed in range(3))

    def loss(mm, x, values):
        step = lambda x, w: (mm(x, w, activation="gelu") / 3, None)
        return jax.lax.scan(jax.checkpoint(step) if remat else step, x, w.with_values(values))[0].sum()

    run = jax.jit(jax.value_and_grad(loss, (1, 2)), static_argnums=0)
    assert_trees_close(*(run(mm, normal((2, width)), w.values) for mm in (matmul, dense_matmul)), 1e-4)


def test_hessian_and_linear_transpose(make):
    (w, dense), x = make((6, 3)), normal((2, 6))
    hessian = lambda mm: jax.hessian(lambda x, v: (mm(x, w.with_values(v)) ** 3).sum(), (0, 1))(x, w.values)
    assert_trees_close(hessian(matmul), hessian(dense_matmul), 1e-4)
    cotangent = normal((2, 3))
    assert_trees_close(jax.linear_transpose(lambda x: x @ w, x)(cotangent), (cotangent @ dense.T,))


@pytest.mark.parametrize("preferred", [None, "float32"])
def test_bfloat16_gradients(make, preferred, strict):
    (w, dense), x, bias = make((40, 24), "bfloat16"), normal((700, 40), "bfloat16"), normal((24,), "bfloat16")
    cotangent = normal((700, 24), preferred or "bfloat16", seed=1)
    _, pull = jax.vjp(
        lambda x, v, b: matmul(x, w.with_values(v), bias=b, preferred_element_type=preferred),
        x,
        w.values,
        bias,
    )
    by_x, by_values, by_bias = pull(cotangent)
    x, dense, cotangent = (a.astype(np.float32) for a in (x, dense, cotangent))
    expected = cotangent @ dense.T, x.T @ cotangent * np.asarray(w.mask()), cotangent.sum(0)
    actual = by_x, w.with_values(by_values).to_dense(), by_bias
    assert_trees_close(actual, tuple(a.astype(jnp.bfloat16) for a in expected), 2**-7)


def test_complex_gradients(make):
    w, _ = make((K, N))
    x, values = normal((3, K)) * (1 + 2j), jnp.nan_to_num(w.values) * (2 - 1j)
    loss = lambda mm, x, v: abs(mm(x, w.with_values(v))).sum()
    assert_trees_close(*(jnp.imag(jax.grad(loss, 2)(mm, x, values)) for mm in (matmul, dense_matmul)), 1e-4)


@pytest.mark.parametrize(
    "build",
    [
        jaxsparse.prune,
        lambda w: jaxsparse.prune(w, scores=-abs(w)),
        lambda w: SemiSparse.from_dense(w, mask=random_mask((K, N))),
        lambda w: jaxsparse.prune(w, (4, 2), 0.6),
        lambda w: BlockSparse.from_dense(w, (4, 2), mask=random_mask((K, N))),
        lambda w: jaxsparse.prune(w, "unstructured", 0.6),
        lambda w: jaxsparse.CSR.from_dense(w, mask=random_mask((K, N))),
    ],
    ids=["prune", "scores", "mask", "blocks", "masked blocks", "unstructured", "masked csr"],
)
def test_constructors_differentiate_and_batch(build):
    dense = normal((3, K, N))
    kept = np.asarray(build(dense).to_dense()) != 0
    by_dense = jax.jit(jax.vmap(jax.grad(lambda w: (build(w).to_dense() ** 2).sum())))(dense)
    assert_trees_close(by_dense, 2 * dense * kept)
    assert_trees_close(jax.jvp(lambda w: build(w).to_dense(), (dense,), (dense,))[1], dense * kept)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_sampled_product_under_transforms(make, transposed, x64):
    w, _ = make((2, K, N), "float64")
    w = w.mT if transposed else w
    a, b = normal((2, w.shape[1], 5), "float64"), normal((5, w.shape[2]), "float64")
    check_grads(jax.jit(lambda a, b: sampled_matmul(a, b, w).values), (a, b), order=2)

    def results(fn):
        gradient = jax.grad(lambda a, b, w: jnp.sin(fn(a, b, w)).sum(), (0, 1))
        return (
            gradient(a, b, w),
            jax.vmap(gradient, (0, None, 0))(a, b, w),
            jax.vmap(fn, (None, None, 0))(a[0], b, w),
        )

    functions = lambda a, b, w: sampled_matmul(a, b, w).to_dense(), lambda a, b, w: a @ b * w.mask()
    assert_trees_close(*(jax.jit(functools.partial(results, fn))() for fn in functions), 1e-12)
