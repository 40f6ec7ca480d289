"""Times 2:4 products beside their peers, after checking every answer.

python benchmarks/semi.py product portable training float32    on a GPU; product needs torch with CUDA
python benchmarks/semi.py cpu
"""

import argparse
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for torch

import jax
import jax.numpy as jnp
from timing import JitLoop, check, measure, record

import jaxsparse

SHAPES = ["4096x4096", "4096x14336", "14336x4096", "8192x8192"]  # in x out
TOKENS = {
    "product": [1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192],
    "portable": [1, 8, 16],
    "training": [4096],
    "float32": [1, 8, 16],
    "cpu": [1, 2, 4, 8, 16, 32, 64, 256, 1024],
}
ROTATED_BYTES = 250e6  # of sparse weights: several times any cache
Row = dict[str, Any]


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_weight(seed: int, shape: tuple[int, int], dtype: Any) -> tuple[jaxsparse.SemiSparse, jax.Array]:
    w = jaxsparse.prune(jax.random.normal(jax.random.key(seed), shape).astype(dtype))
    return w, w.to_dense()


def forward_and_backward(operands: tuple[jax.Array, jax.Array], w: Any) -> tuple[jax.Array, ...]:
    x, cotangent = operands
    values, sparsity = jaxsparse.split(w)
    y, pull = jax.vjp(lambda x, values: x @ jaxsparse.merge(values, sparsity), x, values)
    return y, *pull(cotangent)


def run(section: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    dtype = jnp.dtype("float32" if section in ("cpu", "float32") else "bfloat16")
    count = max(4, round(ROTATED_BYTES / (k * n * (dtype.itemsize / 2 + 1 / 8))))
    sparse, dense = zip(*(random_weight(seed, (k, n), dtype) for seed in range(count)), strict=True)
    forms: Mapping[str, tuple[Callable[..., Any], Sequence[Any]]] = {
        "ours": (jaxsparse.matmul, sparse),
        "xla": (jnp.matmul, dense),
    }
    if section == "training":
        forms = {"ours": (forward_and_backward, sparse), "xla": (forward_and_backward, dense)}
    if section == "portable":
        forms = {**forms, "ours": (functools.partial(jaxsparse.matmul, backend="portable"), sparse)}
    peers = None
    if section in ("product", "portable"):
        from torch_peers import Peers

        peers = Peers(dense)

    def prepare(m: int) -> tuple[Any, list[int], int, dict[str, Any]]:
        x, cotangent = (jax.random.normal(jax.random.key(m), (m, size), dtype) for size in (k, n))
        # A launch takes a few milliseconds. At few tokens a round is long enough to hide the loop itself.
        order = [
            i % count for i in range(count * (24 // count + 1) if m <= 512 and section != "cpu" else count)
        ]
        rounds = 1 if section == "cpu" else max(1, round(1.5e12 / (len(order) * max(m, 250) * k * n)))
        operand = (x, cotangent) if section == "training" else x
        return (
            x,
            order,
            rounds,
            {name: JitLoop(fn, operand, [ws[i] for i in order], rounds) for name, (fn, ws) in forms.items()},
        )

    with ThreadPoolExecutor() as pool:  # compiling takes longer than timing
        prepared = list(pool.map(prepare, tokens))
    for m in tokens:
        x, order, rounds, programs = prepared.pop(0)
        programs |= peers.programs(x, order, rounds) if peers else {}
        times = measure(programs, 21 if section == "training" else 7, rest=0.02 if m > 128 else 0)
        expected = jax.tree.leaves(programs["xla"].result())
        if section == "training":
            expected[2] = sparse[0].pattern.gather(expected[2])
        for name in programs.keys() - {"xla"}:
            for result, answer in zip(jax.tree.leaves(programs[name].result()), expected, strict=True):
                check(
                    f"{name} at {m} x {k} x {n}",
                    result,
                    answer,
                    {"cpu": 1e-5, "float32": 1e-3}.get(section, 5e-3),
                )
        yield {"section": section, "m": m, "k": k, "n": n, **times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="+", choices=TOKENS)
    parser.add_argument("--shapes", nargs="+", metavar="INxOUT")
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--out", type=Path, help="a JSON-lines file to append to, for report.py")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu" if "cpu" in args.sections else "cuda")
    for section in args.sections:
        for shape in args.shapes or (SHAPES[:1] if section == "cpu" else SHAPES):
            k, n = map(int, shape.split("x"))
            for row in run(section, k, n, args.tokens or TOKENS[section]):
                record(args.out, **row)


if __name__ == "__main__":
    main()
