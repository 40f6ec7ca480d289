"""Times every format at many token counts, to find a product that takes longer than one with more tokens.

python benchmarks/sweep.py drawn    on a GPU
"""

import os
from collections.abc import Callable, Iterator, Sequence

import bitmap
import block
import jax
import jax.numpy as jnp
import numpy as np
import semi
from cases import Form, Row, Section, main, time_alone
from timing import enough

import jaxsparse

SECTIONS = {"drawn": Section(["5120x13824", "18944x3584"], 32)}
FORMATS: dict[str, Callable[[int, tuple[int, int]], jaxsparse.SparseMatrix]] = {
    "2:4": lambda seed, shape: semi.random_weight(seed, shape, jnp.bfloat16),
    "int8 2:4": lambda seed, shape: jaxsparse.quantize(
        semi.random_weight(seed, shape, jnp.bfloat16), jnp.int8
    ),
    "int4 2:4": lambda seed, shape: jaxsparse.quantize(
        semi.random_weight(seed, shape, jnp.bfloat16), jnp.int4, group_size=128
    ),
    "block 64 at 90%": lambda seed, shape: block.random_weight(seed, shape, jnp.bfloat16, 64, 0.9, False),
    "bitmap at 50%": lambda seed, shape: jaxsparse.Bitmap.from_dense(
        bitmap.random_weight(seed, shape, jnp.bfloat16, 0.5, False)
    ),
    "unstructured at 98%": lambda seed, shape: jaxsparse.prune(
        jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16), "unstructured", 0.98
    ),
}


def run_format(name: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    sparse = enough(lambda seed: FORMATS[name](seed, (k, n)))
    rows = np.random.default_rng(0).standard_normal((max(tokens), k), np.float32).astype(jnp.bfloat16)
    expected = np.asarray(jnp.matmul(rows, sparse[0].to_dense()))  # fewer tokens are its first rows
    forms = {m: Form(jaxsparse.matmul, jax.device_put(rows[:m]), sparse) for m in tokens}
    return time_alone(forms, k, n, expected, 5e-3)


def run(_: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    for name in FORMATS:
        for row in run_format(name, k, n, tokens):
            yield {"case": name, **row}


if __name__ == "__main__":
    # CSR's dense route takes cuBLAS, because tuning XLA's own kernels for every count of tokens takes too long.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}"
    main(__doc__, "sweep", SECTIONS, run)
