"""Times 8-bit 2:4 products beside their peers, after checking every answer. Needs torch with CUDA.

python benchmarks/quantized.py weights both    with 8-bit weights and bfloat16 rows; with both operands in 8 bits
python benchmarks/quantized.py drawn           int8 weights of published shapes, at token counts that are drawn
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from cases import Form, Row, Section, compare, main
from draws import published
from semi import random_weight
from timing import enough

import jaxsparse

SHAPES = ["4096x14336", "14336x4096"]
SECTIONS = {
    "drawn": Section(published(least_entries=16_000_000), 9),
    "weights": Section(SHAPES, [1, 8, 16, 64, 4096]),
    "both": Section(SHAPES, [32, 4096]),
}


def as_codes(normal: jax.Array, dtype: Any) -> jax.Array:
    """Spreads normal numbers over an 8-bit type. bfloat16 holds them exactly, so every peer has the same operands."""
    return jnp.round(32 * normal).clip(-127, 127).astype(dtype) if dtype == jnp.int8 else normal.astype(dtype)


def run_dtype(section: str, k: int, n: int, tokens: Sequence[int], dtype: Any) -> Iterator[Row]:
    from torch_peers import Cublas, Cusparselt

    def weight(seed: int) -> jaxsparse.Quantized:
        w = random_weight(seed, (k, n), jnp.bfloat16)
        return jaxsparse.Quantized(w.with_values(as_codes(w.values, dtype)), jnp.ones((1, n)), dtype=w.dtype)

    sparse = enough(weight)
    dense = [w.to_dense() for w in sparse]
    peers = [Cublas(dense), *([Cusparselt(dense, dtype.name)] if section == "both" else [])]

    def forms(m: int) -> dict[str, Form]:
        x = jax.random.normal(jax.random.key(m), (m, k), jnp.bfloat16)
        rows = as_codes(x, dtype) if section == "both" else x
        x = rows.astype(x.dtype)
        ours = Form(jaxsparse.matmul, rows, sparse)
        theirs = {name: form for peer in peers for name, form in peer.forms(x).items()}
        return {"ours": ours, "xla": Form(jnp.matmul, x, dense), **theirs}

    return compare({m: forms(m) for m in tokens}, k, n, 5e-3)


def run(section: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    for dtype in map(jnp.dtype, ["int8"] if section == "drawn" else ["int8", "float8_e4m3fn"]):
        for row in run_dtype(section, k, n, tokens, dtype):
            yield {"case": dtype.name, **row}


if __name__ == "__main__":
    main(__doc__, "8-bit", SECTIONS, run)
