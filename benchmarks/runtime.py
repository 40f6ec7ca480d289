"""Times run-time 2:4 beside XLA's dense products, after checking every answer against a masked dense one.

python benchmarks/runtime.py sparsify training activations    on a GPU
python benchmarks/runtime.py cpu
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from cases import Row, Section, main
from flax import linen as nn
from timing import JitLoop, check, enough, measure

import jaxsparse
from jaxsparse._src.formats.semi import tiles

SECTIONS = {
    "sparsify": Section(["8192x8192", "4096x14336"], [0]),
    "training": Section(["4096x14336"], [8192]),
    "activations": Section(["4096x14336"], [8192]),
    "cpu": Section(["1024x4096"], [256]),
}


def normal(seed: int, shape: tuple[int, int], dtype: Any) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def dense(x: jax.Array, kernel: jax.Array, cls: Any = nn.Dense, **options: Any) -> jax.Array:
    return cls(kernel.shape[1], use_bias=False, **options).apply({"params": {"kernel": kernel}}, x)


def step(layer: Callable[..., jax.Array], operands: Any, kernels: Any) -> Any:
    """A feed-forward block's result, and the gradients of its input and both kernels."""
    x, cotangent = operands
    y, pull = jax.vjp(lambda x, up, down: layer(jax.nn.gelu(layer(x, up)), down), x, *kernels)
    return y, *pull(cotangent)


def squared_relu(layer: Callable[..., jax.Array], x: jax.Array, kernels: Any) -> jax.Array:
    return layer(jax.nn.relu(x @ kernels[0]) ** 2, kernels[1])


def masked_inputs(h: jax.Array, kernel: jax.Array) -> jax.Array:
    return jaxsparse.prune(h.T).T.to_dense() @ kernel


def pruning(k: int, n: int, dtype: Any) -> Row:
    weights = enough(lambda seed: normal(seed, (k, n), dtype))
    forms = {"ours": lambda _, w: jaxsparse.sparsify(w), "a copy": lambda _, w: -w}
    programs = {name: JitLoop(fn, (), weights, 4) for name, fn in forms.items()}
    times = measure(programs)
    results, expected = jax.tree.leaves(programs["ours"].result()), jax.jit(tiles.sparsify)(weights[0])
    if not all(map(jnp.array_equal, results, expected)):
        raise RuntimeError(f"sparsify differs from its reference at {k} x {n}")
    return {"case": f"{k} x {n}", "op": "sparsify", "dtype": dtype.__name__, "m": 0, **times}


def feed_forward(training: bool, m: int, k: int, n: int, dtype: Any) -> Row:
    kernels = [normal(i, shape, dtype) / shape[0] ** 0.5 for i, shape in enumerate([(k, n), (n, k)])]
    x: Any = normal(2, (m, k), dtype)
    ours = functools.partial(dense, cls=jaxsparse.RuntimeSparseDense, sparse_inputs=not training)
    if training:
        x, block = (x, normal(3, (m, k), dtype)), step
        expected = jax.jit(step, static_argnums=0)(
            dense, x, [jaxsparse.sparsify(w).to_dense() for w in kernels]
        )
    else:
        block, expected = squared_relu, jax.jit(squared_relu, static_argnums=0)(masked_inputs, x, kernels)
    layers = {"ours": ours, "xla": dense}
    programs = {
        name: JitLoop(functools.partial(block, layer), x, [kernels], 2) for name, layer in layers.items()
    }
    times, case = measure(programs, 21, rest=0.02), "forward and backward" if training else "2:4 activations"
    for result, answer in zip(*map(jax.tree.leaves, (programs["ours"].result(), expected)), strict=True):
        check(case, result, answer, 1e-5 if dtype == jnp.float32 else 1e-2)
    return {"case": f"{k} x {n} x {k}", "op": case, "dtype": dtype.__name__, "m": m, **times}


def run(section: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    dtype = jnp.float32 if section == "cpu" else jnp.bfloat16
    if section in ("sparsify", "cpu"):
        yield pruning(k, n, dtype)
    for m in tokens:
        if section in ("training", "cpu"):
            yield feed_forward(True, m, k, n, dtype)
        if section in ("activations", "cpu"):
            yield feed_forward(False, m, k, n, dtype)


if __name__ == "__main__":
    main(__doc__, "run-time", SECTIONS, run)
