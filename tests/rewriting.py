"""Compares a rewritten function on sparse matrices with the function itself on their dense forms."""

import warnings

import jax
import jax.numpy as jnp
from helpers import assert_trees_close
from jax.extend.core import jaxprs_in_params

import jaxsparse
from jaxsparse._src.core.diagnostics import warn_slow


def is_matrix(node):
    return isinstance(node, jaxsparse.SparseMatrix)


def densified(tree):
    def dense(w):
        return w.to_dense().reshape(w.weight_shape) if is_matrix(w) else w

    return jax.tree.map(dense, tree, is_leaf=is_matrix)


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from primitives(inner)


def count_products(fn, *args):
    """Returns how many products in the rewritten function are sparse, and how many dense."""
    names = list(primitives(jax.make_jaxpr(jaxsparse.rewrite(fn))(*args).jaxpr))
    sparse = sum(map(names.count, ["jaxsparse_matmul", "jaxsparse_fused", "jaxsparse_ragged_matmul"]))
    return sparse, sum(map(names.count, ["dot_general", "conv_general_dilated", "ragged_dot_general"]))


def expansions(call):
    """Returns the result of `call()`, and its warnings of expanded weights."""
    warn_slow.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, [str(warning.message) for warning in caught if "is expanded for" in str(warning.message)]


def assert_same_gradients(fn, weights, *args):
    values, sparsity = jaxsparse.split(weights)

    def gradient(run):
        def loss(values, x):
            results = run(jaxsparse.merge(values, sparsity), x, *args[1:])
            return sum(jnp.sin(result).sum() for result in jax.tree.leaves(results))

        return jax.jit(jax.grad(loss, (0, 1)))(values, args[0])

    assert_trees_close(
        gradient(jaxsparse.rewrite(fn)), gradient(lambda w, *rest: fn(densified(w), *rest)), 1e-4
    )


def assert_rewritten(fn, weights, *args, sparse=1, gradients=True, tolerance=1e-5):
    """Checks the result, that so many products are sparse and no weight is expanded, and the gradients."""
    result, messages = expansions(lambda: jaxsparse.rewrite(fn)(weights, *args))
    assert messages == []
    assert_trees_close(result, jax.jit(fn)(densified(weights), *args), tolerance)
    assert count_products(fn, weights, *args) == (sparse, 0)
    if gradients:
        assert_same_gradients(fn, weights, *args)
