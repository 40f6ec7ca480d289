"""Every format, dtype and backend under every transform, at random sizes beside the kernels' tile edges.

Each element is held to its own bound around the float64 answer. JAXSPARSE_TEST_SEEDS draws more sizes.
"""

import functools
import os
import zlib

import jax
import numpy as np
import pytest
from formats import VARIANTS
from helpers import (
    ACTIVATIONS,
    BACKENDS,
    assert_product,
    assert_sampled,
    normal,
    stored_positions,
)

from jaxsparse import Quantized, matmul, sampled_matmul

EDGES = (8, 16, 32, 64, 128, 256)
STACK = 2


def expected_mask(format, stack, dense):
    """`sparsify` chooses among zeros by its own rule, so there the input's pattern says where they are."""
    return (
        stack.with_values(stack.values).mask() if format == "transposable" else stored_positions(stack, dense)
    )


def sizes(rng):
    """Half of the time all are on an edge, where the fastest kernels apply."""
    beside = rng.integers(2)
    m, k, n = (int(rng.choice(EDGES) * rng.integers(1, 3) + beside * rng.integers(-1, 2)) for _ in range(3))
    return (1 if rng.random() < 0.15 else m), k, n


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXSPARSE_TEST_SEEDS", 1))))
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("format", VARIANTS)
def test_products_under_transforms(format, dtype, backend, seed):
    rng = np.random.default_rng([seed, zlib.crc32(f"{format} {dtype} {backend}".encode())])
    (m, k, n), activation, first = sizes(rng), rng.choice(list(ACTIVATIONS)), rng.random() < 0.3
    print(f"{m} tokens, a matrix of {k} x {n}, {activation}, {'w.T @ x.T' if first else 'x @ w'}")
    stack, dense = VARIANTS[format]((STACK, k, n), dtype)
    xs, ct, bias = normal((STACK, m, k), dtype), normal((m, n), dtype, 1), normal((n,), dtype, 2)
    trains, product = not isinstance(stack, Quantized), functools.partial(matmul, backend=backend)

    def layer(x, w, **options):
        return product(w.mT, x.mT, **options).mT if first else product(x, w, **options)

    @jax.jit
    def transformed(xs, stack, ct, bias):
        x, w = jax.tree.map(lambda leaf: leaf[0], (xs, stack))
        results = {
            "fused": layer(x, w, bias=bias[:, None] if first else bias, activation=activation),
            "vmap over x": jax.vmap(layer, (0, None))(xs, w),
            "vmap over both": jax.vmap(layer)(xs, stack),
            "scan": jax.lax.map(lambda pair: layer(*pair), (xs, stack)),
            "jvp": jax.jvp(lambda x: layer(x, w), (x,), (xs[1],))[1],
            "grad of x": jax.vjp(lambda x: layer(x, w), x)[1](ct)[0],
        }
        if trains:
            (values,) = jax.vjp(lambda values: layer(x, w.with_values(values)), w.values)[1](ct)
            results["grad of values"] = w.with_values(values)
            results["sampled"] = sampled_matmul(x.T, ct, w, backend=backend)
        return results

    results = transformed(xs, stack, ct, bias)
    assert {leaf.dtype.name for leaf in results.values()} == {dtype}
    assert_product(results["fused"], xs[0], dense[0], bias, activation)
    assert_product(results["vmap over x"], xs, dense[0])
    assert_product(results["vmap over both"], xs, dense)
    assert_product(results["scan"], xs, dense)
    assert_product(results["jvp"], xs[1], dense[0])
    assert_product(results["grad of x"], ct, dense[0].T)
    for name in ("grad of values", "sampled") if trains else ():
        assert_sampled(results[name], xs[0].T, ct, expected_mask(format, stack, dense)[0])
