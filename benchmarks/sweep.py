"""Times every format at many token counts, to find a product that takes longer than one with more tokens.

python benchmarks/sweep.py drawn    on a GPU
"""

from collections.abc import Callable, Iterator, Sequence

import block
import jax
import jax.numpy as jnp
import semi
from cases import Form, Row, Section, compare, main
from timing import enough

import jaxsparse

SECTIONS = {"drawn": Section(["5120x13824", "18944x3584"], 32)}
FORMATS: dict[str, Callable[[int, tuple[int, int]], jaxsparse.SparseMatrix]] = {
    "2:4": lambda seed, shape: semi.random_weight(seed, shape, jnp.bfloat16),
    "int8 2:4": lambda seed, shape: jaxsparse.quantize(
        semi.random_weight(seed, shape, jnp.bfloat16), jnp.int8
    ),
    "block 64 at 90%": lambda seed, shape: block.random_weight(seed, shape, jnp.bfloat16, 64, 0.9, False),
    "unstructured at 98%": lambda seed, shape: jaxsparse.prune(
        jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16), "unstructured", 0.98
    ),
}


def run_format(name: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    sparse = enough(lambda seed: FORMATS[name](seed, (k, n)))
    dense = enough(lambda seed: sparse[seed % len(sparse)].to_dense())

    def forms(m: int) -> dict[str, Form]:
        x = jax.random.normal(jax.random.key(m), (m, k), jnp.bfloat16)
        return {"ours": Form(jaxsparse.matmul, x, sparse), "xla": Form(jnp.matmul, x, dense)}

    return compare({m: forms(m) for m in tokens}, k, n, 5e-3)


def run(_: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    for name in FORMATS:
        for row in run_format(name, k, n, tokens):
            yield {"case": name, **row}


if __name__ == "__main__":
    main(__doc__, "sweep", SECTIONS, run)
