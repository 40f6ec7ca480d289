"""Times 2:4 products with group scales beside their peers, after checking every answer.

python benchmarks/groups.py few many drawn    int4 in groups of 128. Needs torch with CUDA.
python benchmarks/groups.py others            other group sizes and codes, and the portable kernel
python benchmarks/groups.py cpu               int4 beside XLA's float32
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from cases import Form, Row, Section, compare, main
from draws import published
from semi import SHAPES, random_weight
from timing import enough

import jaxsparse

SECTIONS = {
    "few": Section(SHAPES, [1, 8, 16]),
    "many": Section(SHAPES, [32, 64, 128, 512, 4096]),
    "drawn": Section(published(least_entries=16_000_000), 9),
    "others": Section(["4096x14336"], [1, 16, 128, 4096]),
    "cpu": Section(["4096x4096"], [1, 4, 16, 64, 256]),
}
OTHERS = [("int4", 32, None), ("int8", 128, None), ("float8_e4m3fn", 128, None), ("int4", 128, "portable")]


def run_case(
    section: str, k: int, n: int, tokens: Sequence[int], code_dtype: str, group_size: int, backend: str | None
) -> Iterator[Row]:
    dtype = jnp.float32 if section == "cpu" else jnp.bfloat16
    sparse = enough(
        lambda seed: jaxsparse.quantize(random_weight(seed, (k, n), dtype), code_dtype, group_size=group_size)
    )
    dense = enough(lambda i: sparse[i].to_dense())
    cublas = packed = None
    if section != "cpu":
        from torch_peers import Cublas, Int4Pack

        cublas, packed = Cublas(dense), Int4Pack(sparse) if section == "few" else None

    def forms(m: int) -> dict[str, Form]:
        x = jax.random.normal(jax.random.key(m), (m, k), dtype)
        ours = Form(functools.partial(jaxsparse.matmul, backend=backend), x, sparse)
        peers = filter(None, [cublas, packed])
        theirs = {name: form for peer in peers for name, form in peer.forms(x).items()}
        return {"ours": ours, "xla": Form(jnp.matmul, x, dense), **theirs}

    return compare({m: forms(m) for m in tokens}, k, n, 1e-5 if section == "cpu" else 5e-3)


def run(section: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    for code_dtype, size, backend in OTHERS if section == "others" else [("int4", 128, None)]:
        for row in run_case(section, k, n, tokens, code_dtype, size, backend):
            yield {"case": f"{code_dtype} in groups of {size}{', portable' * bool(backend)}", **row}


if __name__ == "__main__":
    main(__doc__, "groups", SECTIONS, run)
