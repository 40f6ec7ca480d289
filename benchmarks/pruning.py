"""Times prune_model with each method that calibrates, on one layer of Llama-8B's size, each way round.

The time includes gathering the statistics. The first outputs are checked against the tests' float64 version.
"""

import argparse
import itertools
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from timing import record

import jaxsparse

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from plain_pruning import error, plain_sparsegpt

CASES = [("wanda", "2:4"), *itertools.product(["sparsegpt", "admm"], ["2:4", "unstructured"])]
CHECKED = 64  # outputs, each of which 2:4 prunes apart from the others


def operands(k: int, n: int, tokens: int) -> tuple[jax.Array, jax.Array]:
    """The inputs are correlated, and uneven in scale."""
    shapes = (k, n), (tokens, k), (tokens, 256), (256, k), (k,)
    w, noise, left, right, scales = (
        jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate(shapes)
    )
    return w.astype(jnp.bfloat16), ((noise + left @ right / 16) * jnp.exp(scales / 2)).astype(jnp.bfloat16)


def timed(w: jax.Array, x: jax.Array, method: str, pattern: str) -> tuple[float, jax.Array]:
    start = time.perf_counter()
    (pruned,) = jaxsparse.prune_model(
        [w], pattern, 0.5, method=method, apply=lambda p, x: x @ p[0], data=[x], progress=False
    )
    pruned.block_until_ready()
    return round(time.perf_counter() - start, 3), pruned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sides", type=int, nargs=2, default=(4096, 14336))
    parser.add_argument("--tokens", type=int, default=8192)
    args = parser.parse_args()
    for k, n in args.sides, args.sides[::-1]:
        w, x = jax.block_until_ready(operands(k, n, args.tokens))
        least = error(x, w[:, :CHECKED], plain_sparsegpt(w[:, :CHECKED], x, "2:4", None))
        for method, pattern in CASES:
            first, pruned = timed(w, x, method, pattern)
            seconds = timed(w, x, method, pattern)[0]
            ratio = round(float(error(x, w[:, :CHECKED], pruned[:, :CHECKED]) / least), 4)
            record(None, k=k, n=n, method=method, pattern=pattern, first=first, seconds=seconds, error=ratio)
            if method != "wanda" and not ratio < 1.02:
                raise RuntimeError(
                    f"the error of {method} is {ratio} times that of 2:4 by SparseGPT in float64"
                )


if __name__ == "__main__":
    main()
