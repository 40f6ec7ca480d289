"""The product of a layer that keeps a dense kernel and prunes it, or its inputs, at every call."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxsparse._src.core import sharding
from jaxsparse._src.core.epilogue import bias_tangent
from jaxsparse._src.formats.semi.sparsify import sparsify
from jaxsparse._src.formats.semi.transposable import TransposableSemiSparse
from jaxsparse._src.ops.matmul import matmul


def with_sparse_inputs(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, **options: Any) -> jax.Array:
    """Prunes each token of x on its own, and multiplies them all by the dense kernel."""
    tokens = sparsify(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), -1, transposable=False)
    return matmul(tokens, kernel, bias=bias, **options).reshape(*x.shape[:-1], kernel.shape[-1])


@jax.jit(static_argnames=("precision", "preferred_element_type"))
def with_sparse_kernel(
    x: jax.Array, kernel: jax.Array, pruned: TransposableSemiSparse, bias: jax.Array | None, **options: Any
) -> jax.Array:
    """Computes `x @ pruned + bias`. The gradient that a dense `pruned` would get goes to `kernel`."""
    return _product(tuple(options.items()), x, kernel, pruned, bias)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(
    options: Any, x: jax.Array, kernel: jax.Array, pruned: TransposableSemiSparse, bias: Any
) -> jax.Array:
    return matmul(x, pruned.as_packed(), bias=bias, **dict(options))


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _(options: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, _, pruned, bias), (x_dot, kernel_dot, _, bias_dot) = primals, tangents
    y, terms = _product(options, *primals), []
    if not isinstance(x_dot, SymbolicZero):
        terms.append(matmul(x_dot, pruned.as_packed(), **dict(options)))
    if not isinstance(kernel_dot, SymbolicZero):
        terms.append(jnp.tensordot(x, kernel_dot, 1, out_sharding=sharding.if_explicit(y), **dict(options)))
    if bias is not None and not isinstance(bias_dot, SymbolicZero):
        terms.append(sharding.placed_like(bias_tangent(bias_dot, y, -1), jax.typeof(y)))
    return y, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(y)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def decayed(decay: float, kernel: jax.Array, kept: jax.Array) -> jax.Array:
    """Returns the kernel unchanged, and adds `decay` times each pruned entry to its gradient (SR-STE)."""
    return kernel


decayed.defvjp(
    lambda decay, kernel, kept: (kernel, (kernel, kept)),
    lambda decay, saved, gradient: (gradient + jnp.where(saved[1], 0, decay * saved[0]), None),
)
