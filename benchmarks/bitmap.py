"""Times bitmap products beside dense ones, after checking every answer.

python benchmarks/bitmap.py few zeros many uneven transposed int8 float32 portable csc    on a GPU, with torch
python benchmarks/bitmap.py cpu
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from cases import Form, Row, Section, compare, main
from semi import SHAPES
from timing import enough

import jaxsparse

SECTIONS = {
    "few": Section(SHAPES, [1, 8, 16, 32]),
    "zeros": Section(SHAPES[1:2], [1]),
    "many": Section(SHAPES, [33, 70, 140, 270, 520, 900, 1600, 4096]),
    "uneven": Section(SHAPES[1:2], [1, 140]),
    "transposed": Section(SHAPES[1:2], [1, 16, 4096]),
    "int8": Section(SHAPES[1:2], [1, 16]),
    "float32": Section(SHAPES[1:2], [1, 8]),
    "portable": Section(SHAPES[1:2], [1, 16]),
    "csc": Section(SHAPES[1:2], [1, 4, 16, 64]),
    "cpu": Section(SHAPES[:1], [1, 4, 8, 16, 25, 64, 256]),
}
ZEROS = {"zeros": [0.2, 0.25, 0.3, 0.4, 0.6, 0.8, 0.9], "csc": [0.9, 0.95, 0.98]}


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def random_weight(seed: int, shape: tuple[int, int], dtype: Any, zeros: float, uneven: bool) -> jax.Array:
    """In an uneven weight, each square of 256 is either full or empty."""
    values, places = jax.random.split(jax.random.key(seed))
    side = 256 if uneven else 1
    kept = jax.random.uniform(places, [size // side for size in shape]) >= zeros
    return jnp.where(kept.repeat(side, 0).repeat(side, 1), jax.random.normal(values, shape).astype(dtype), 0)


def run_zeros(section: str, k: int, n: int, tokens: Sequence[int], zeros: float) -> Iterator[Row]:
    dtype = jnp.dtype("float32" if section in ("cpu", "float32") else "bfloat16")
    first = jaxsparse.Bitmap.from_dense(random_weight(0, (k, n), dtype, zeros, section == "uneven"))
    first = jaxsparse.quantize(first, jnp.int8) if section == "int8" else first

    def copies(w: Any) -> list[Any]:
        return enough(lambda _: jax.tree.map(jnp.copy, w.mT if section == "transposed" else w))

    sparse, dense = copies(first), copies(first.to_dense())
    by_column = copies(jaxsparse.CSC.from_dense(dense[0])) if section == "csc" else None
    peer = None
    if dtype.itemsize == 2:
        from torch_peers import Cublas

        peer = Cublas(dense)

    def forms(m: int) -> dict[str, Form]:
        x = jax.random.normal(jax.random.key(m), (m, len(dense[0])), dtype)
        ours = functools.partial(jaxsparse.matmul, backend="portable" if section == "portable" else None)
        csc = {"ours, CSC": Form(ours, x, by_column)} if by_column else {}
        return {
            "ours": Form(ours, x, sparse),
            **csc,
            "xla": Form(jnp.matmul, x, dense),
            **(peer.forms(x) if peer else {}),
        }

    return compare({m: forms(m) for m in tokens}, k, n, {"cpu": 1e-5, "float32": 1e-3}.get(section, 5e-3))


def run(section: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    for zeros in ZEROS.get(section, [0.5]):
        for row in run_zeros(section, k, n, tokens, zeros):
            yield {"case": f"{zeros:.0%}", **row}


if __name__ == "__main__":
    main(__doc__, "bitmap", SECTIONS, run)
