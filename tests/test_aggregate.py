"""`aggregate`, beside JAX's segment reductions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, assert_trees_equal, multigraph, normal
from jax.sharding import PartitionSpec as P
from meshes import KINDS, mesh_of, run

import jaxsparse
from jaxsparse import CSC, CSR, aggregate


def by_segments(a, x, reduce):
    if a.ndim > 2:
        return jax.vmap(lambda a: by_segments(a, x, reduce))(a)
    if x.ndim != 2:
        return (
            jax.vmap(lambda x: by_segments(a, x, reduce))(x)
            if x.ndim > 2
            else by_segments(a, x[:, None], reduce)[:, 0]
        )
    rows, columns, values, live = a.to_coo(return_mask=True)
    rows = jnp.where(live, rows, a.shape[0])
    counts = jax.ops.segment_sum(live.astype(int), rows, a.shape[0])[:, None]
    segments = getattr(jax.ops, f"segment_{reduce.replace('mean', 'sum')}")
    result = segments(values[:, None] * x[columns], rows, a.shape[0])
    return (
        result / counts.clip(1) if reduce == "mean" else jnp.where(counts > 0, result, jnp.zeros_like(result))
    )


def to_second_order(fn, a, x):
    def loss(values, x):
        return jnp.sin(fn(a.with_values(values), x)).sum()

    operands = jnp.nan_to_num(a.values), x
    return fn(a, x), jax.jvp(jax.grad(loss, (0, 1)), operands, operands)


@pytest.mark.parametrize("reduce", ["max", "min", "mean", "sum"])
@pytest.mark.parametrize("cls", [CSR, CSC])
@pytest.mark.parametrize("backend", ["native", "portable", "xla"])
@pytest.mark.parametrize(
    ("batch", "features"), [((), (11,)), ((), (11, 8)), ((2,), (11, 37)), ((), (3, 11, 2))], ids=str
)
def test_results_and_derivatives(reduce, cls, backend, batch, features):
    a, x = multigraph(cls, (*batch, 40, 11), 90), normal(features)
    ours, theirs = (
        functools.partial(fn, reduce=reduce)
        for fn in (functools.partial(aggregate, backend=backend), by_segments)
    )
    assert_trees_close(*(jax.jit(to_second_order, static_argnums=0)(fn, a, x) for fn in (ours, theirs)), 1e-4)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_long_rows_a_cached_transpose_and_vmap(backend, x64):
    a, x = multigraph(CSR, (5, 3000), 20_000).astype(float).with_transpose(), normal((2, 3000, 70), "float64")
    ours = jax.vmap(functools.partial(aggregate, reduce="max", backend=backend), (None, 0))
    theirs = functools.partial(by_segments, reduce="max")
    assert_trees_close(
        *(jax.jit(to_second_order, static_argnums=0)(fn, a, x) for fn in (ours, theirs)), 1e-10
    )


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_nan_wins_and_the_first_of_equals_gets_the_derivative(backend):
    a = CSR.from_coo([0, 0, 0, 1, 1, 2, 2, 2], [0, 1, 2, 3, 5, 1, 4, 2], 1.0, (4, 6))
    x = jnp.array([-2.0, -1.0, -1.0, -np.inf, np.nan, -np.inf])
    result, pull = jax.vjp(lambda x: aggregate(a, x, "max", backend=backend), x)
    np.testing.assert_array_equal(result, [-1, -np.inf, np.nan, 0])
    np.testing.assert_array_equal(pull(jnp.array([1.0, 2.0, 3.0, np.nan]))[0], [0, 1, 0, 2, 3, 0])


@pytest.mark.parametrize("dtype", ["bfloat16", "int32", "uint32", "bool"])
@pytest.mark.parametrize("reduce", ["max", "min"])
def test_other_dtypes_are_exact(dtype, reduce):
    a, x = (
        multigraph(CSR, (40, 11), 90).map(jnp.ones_like).astype(dtype),
        (2**29 * normal((11, 3))).astype(np.int32),
    )
    x = x > 0 if dtype == "bool" else jnp.asarray(x).astype(dtype)
    assert_trees_equal(aggregate(a, x, reduce), by_segments(a, x, reduce))


@pytest.mark.parametrize(("shape", "features"), [((0, 3), 2), ((3, 0), 2), ((3, 3), 0), ((3, 3), 2)])
@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_nothing_to_reduce(shape, features, reduce):
    a = CSR.from_coo([], [], 1.0, shape)
    assert_trees_equal(aggregate(a, jnp.ones((shape[1], features)), reduce), jnp.zeros((shape[0], features)))


@pytest.mark.parametrize("kind", KINDS)
def test_sharded_by_batch_and_features(kind):
    a = multigraph(CSR, (40, 11), 90)
    gradient = jax.grad(lambda x, a: jnp.sin(aggregate(a, x, "max")).sum())
    run(gradient, (normal((2, 11, 8)), a), (P("data", None, "model"), P()), mesh_of(kind))


def test_no_array_has_entries_times_features():
    a, x = multigraph(CSR, (1000, 1000), 100_000), normal((1000, 64))
    gradients = jax.grad(lambda values, x, a: aggregate(a.with_values(values), x, "max").sum(), (0, 1))
    used = jax.jit(gradients).lower(a.values, x, a).compile().memory_analysis().temp_size_in_bytes
    assert used < a.nse * 64 * 4 / 5


def test_bad_input():
    a = jaxsparse.eye(3)
    with pytest.raises(ValueError, match="reduce must be one of"):
        aggregate(a, jnp.ones(3), "amax")
    with pytest.raises(TypeError, match="4 features where the sparse one needs 3"):
        aggregate(a, jnp.ones(4), "max")
    with pytest.raises(TypeError, match="real terms"):
        aggregate(a, jnp.ones(3, complex), "min")
    with pytest.raises(TypeError, match="asarray"):
        aggregate(jaxsparse.prune(jnp.ones((4, 4))), jnp.ones(4), "max")
