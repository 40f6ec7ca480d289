"""Times block-sparse products beside their peers, after checking every answer.

python benchmarks/block.py drawn product decode skewed training int8    on a GPU; all but training need torch with CUDA
python benchmarks/block.py cpu
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from cases import Form, Row, Section, compare, main, training_forms
from draws import published
from quantized import as_codes
from timing import enough

import jaxsparse

SHAPES = ["4096x14336", "14336x4096"]
SECTIONS = {
    "drawn": Section(published(least_entries=16_000_000), 9),
    "product": Section(SHAPES, [4096]),
    "decode": Section(SHAPES, [1, 8, 16]),
    "skewed": Section(SHAPES, [16, 4096]),
    "training": Section(SHAPES, [4096]),
    "int8": Section(SHAPES, [4096]),
    "cpu": Section(SHAPES, [1, 16, 256]),
}
# The side of a block, and the fraction of blocks that are zero.
BLOCKS = {
    "product": [(side, zeros) for side in (128, 64, 32) for zeros in (0.5, 0.8, 0.9)],
    "cpu": [(32, 0.9)],
}


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def random_weight(
    seed: int, shape: tuple[int, int], dtype: Any, side: int, zeros: float, skewed: bool
) -> jaxsparse.BlockSparse:
    """If `skewed`, the lengths of the block columns follow a power law: a few are full, and most nearly empty."""
    values, places, ranks = jax.random.split(jax.random.key(seed), 3)
    grid = shape[0] // side, shape[1] // side
    scores = 1 / jax.random.uniform(places, grid, minval=1e-9)
    if skewed:
        scores /= 1 + jax.random.permutation(ranks, grid[1])
    scores = scores.repeat(side, 0).repeat(side, 1)
    return jaxsparse.prune(jax.random.normal(values, shape).astype(dtype), (side, side), zeros, scores=scores)


def run_blocks(section: str, k: int, n: int, tokens: Sequence[int], side: int, zeros: float) -> Iterator[Row]:
    dtype = jnp.dtype("float32" if section == "cpu" else "bfloat16")

    def weight(seed: int) -> jaxsparse.SparseMatrix:
        w = random_weight(seed, (k, n), dtype, side, zeros, section == "skewed")
        if section != "int8":
            return w
        return jaxsparse.Quantized(
            w.with_values(as_codes(w.values, jnp.int8)), jnp.ones((1, n)), dtype=dtype, activations=True
        )

    sparse = enough(weight)
    dense = enough(lambda seed: sparse[seed % len(sparse)].to_dense())
    peers = []
    if section not in ("cpu", "training"):
        from torch_peers import Cublas, TritonBsr

        peers = [Cublas(dense), *([] if section == "drawn" else [TritonBsr(sparse)])]

    def forms(m: int) -> dict[str, Form]:
        x = jax.random.normal(jax.random.key(m), (m, k), dtype)
        if section == "training":
            return training_forms(x, sparse, dense)
        extra = {}
        if section == "product":  # the layout that Triton's search prefers
            extra = {"ours, tokens last": Form(lambda x, w: w.T @ x, x.T, sparse)}
        if section == "int8":
            x = as_codes(x, jnp.int8).at[:, 0].set(127).astype(dtype)  # which quantises exactly
            extra = {"ours, rows already int8": Form(jaxsparse.matmul, x.astype(jnp.int8), sparse)}
        theirs = {name: form for peer in peers for name, form in peer.forms(x).items()}
        return {
            "ours": Form(jaxsparse.matmul, x, sparse),
            **extra,
            "xla": Form(jnp.matmul, x, dense),
            **theirs,
        }

    return compare({m: forms(m) for m in tokens}, k, n, 1e-5 if section == "cpu" else 5e-3)


def run(section: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    for side, zeros in BLOCKS.get(section, [(64, 0.9)]):
        for row in run_blocks(section, k, n, tokens, side, zeros):
            yield {"case": f"block {side} at {zeros:.0%}", **row}


if __name__ == "__main__":
    main(__doc__, "block", SECTIONS, run)
