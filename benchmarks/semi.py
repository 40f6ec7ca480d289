"""Times 2:4 products beside their peers, after checking every answer.

python benchmarks/semi.py product sustained portable training float32 loop    on a GPU; the first three need torch
python benchmarks/semi.py cpu
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from cases import Form, Row, Section, compare, main, training_forms
from draws import published
from timing import JitLoop, enough

import jaxsparse

SHAPES = ["4096x4096", "4096x14336", "14336x4096", "8192x8192"]
SECTIONS = {
    "product": Section(published(), 9),
    "sustained": Section(SHAPES[1:3], [16, 400, 4096]),
    "portable": Section(SHAPES, [1, 8, 16]),
    "training": Section(SHAPES, [4096]),
    "float32": Section(SHAPES, [1, 8, 16]),
    "loop": Section(SHAPES[:1], [1]),
    "cpu": Section(SHAPES[:1], [1, 2, 4, 8, 16, 32, 64, 256, 1024]),
}


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_weight(seed: int, shape: tuple[int, int], dtype: Any) -> jaxsparse.SemiSparse:
    return jaxsparse.prune(jax.random.normal(jax.random.key(seed), shape).astype(dtype))


def lone_product(fn: Any, x: jax.Array, weights: Sequence[Any], _: int) -> JitLoop:
    """A loop with one product in each turn, whose pace the host sets."""
    return JitLoop(fn, x, weights[:1], 500)


def run(section: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    dtype = jnp.dtype({"cpu": "float32", "float32": "float32", "loop": "float16"}.get(section, "bfloat16"))
    sparse = enough(lambda seed: random_weight(seed, (k, n), dtype))
    dense = [w.to_dense() for w in sparse]
    peers = []
    if section in ("product", "sustained", "portable"):
        from torch_peers import Cublas, Cusparselt

        peers = [Cublas(dense), Cusparselt(dense)]

    def forms(m: int) -> dict[str, Form]:
        x = jax.random.normal(jax.random.key(m), (m, k), dtype)
        if section == "training":
            return training_forms(x, sparse, dense)
        ours = functools.partial(jaxsparse.matmul, backend="portable" if section == "portable" else None)
        theirs = {name: form for peer in peers for name, form in peer.forms(x).items()}
        program = lone_product if section == "loop" else JitLoop
        return {"ours": Form(ours, x, sparse, program), "xla": Form(jnp.matmul, x, dense, program), **theirs}

    return compare(
        {m: forms(m) for m in tokens},
        k,
        n,
        {"cpu": 1e-5, "float32": 1e-3}.get(section, 5e-3),
        section == "sustained",
    )


if __name__ == "__main__":
    main(__doc__, "2:4", SECTIONS, run)
