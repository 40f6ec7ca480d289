"""Times the algebra of CSR matrices beside its peers, after checking every answer.

python benchmarks/algebra.py aggregate sum growth              on a GPU; growth also runs on a CPU
python benchmarks/algebra.py eager --matrices FOLDER           on the CPU, on its pubmed.mtx.gz too
"""

import functools
import operator
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import graphs
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO
from timing import HostLoop, JitLoop, check, command_line, measure, record

import jaxsparse

FEATURES = 128
Rows = Iterator[dict[str, Any]]


def renumbered(matrix: graphs.Matrix) -> graphs.Matrix:
    """Another graph with the same degrees, and one row fewer of entries, so that their capacities differ."""
    order = np.random.default_rng(3).permutation(matrix.shape[0])
    other = matrix[order][:, order]
    other.data[: other.indptr[other.indptr > 0][0]] = 0
    other.eliminate_zeros(), other.sort_indices()
    return other


def features(nodes: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (nodes, FEATURES))


def by_kernels(x: jax.Array, values: jax.Array, a: jaxsparse.CSR) -> jax.Array:
    return jaxsparse.aggregate(a.with_values(values), x, "max")


def by_segments(x: jax.Array, values: jax.Array, a: jaxsparse.CSR, edges: Any) -> jax.Array:
    result = jax.ops.segment_max(values[:, None] * x[edges[1]], edges[0], len(x), indices_are_sorted=True)
    return jnp.where(result == -jnp.inf, 0, result)


def differentiated(fn: Callable[..., jax.Array], by: tuple[int, ...]) -> Callable[..., list[jax.Array]]:
    def compute(x: jax.Array, given: tuple[Any, ...]) -> list[jax.Array]:
        def loss(x: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
            return ((result := fn(x, values, *given)) ** 2).sum(), result

        if not by:
            return [fn(x, given[0].values, *given)]
        gradients, result = jax.grad(loss, by, has_aux=True)(x, given[0].values)
        return [result, *gradients]

    return compute


def megabytes(fn: Callable[..., Any], *operands: Any) -> int:
    return round(jax.jit(fn).lower(*operands).compile().memory_analysis().temp_size_in_bytes / 1e6)


def aggregation() -> Rows:
    a, x = jaxsparse.asarray(graphs.graph("power law")), features(graphs.NODES)
    forms = {
        "ours": (by_kernels, (a,)),
        "ours, with_transpose": (by_kernels, (a.with_transpose(),)),
        "segment_max": (by_segments, (a, a.to_coo()[:2])),
    }
    for work, by in {"forward": (), "with x's gradient": (0,), "with both gradients": (0, 1)}.items():
        programs = {
            name: JitLoop(differentiated(fn, by), x, [given] * 2, 2) for name, (fn, given) in forms.items()
        }
        times = measure(programs, 5)
        for name, program in programs.items():
            for result, answer in zip(program.result(), programs["segment_max"].result(), strict=True):
                check(f"{name}, {work}", result, answer, 1e-3)
        memory = " / ".join(str(megabytes(differentiated(fn, by), x, given)) for fn, given in forms.values())
        yield {"case": "power law", "op": work, "m": FEATURES, "MB": memory, **times}


def sums() -> Rows:
    first = graphs.graph("power law")
    pair, probe = (first, renumbered(first)), features(graphs.NODES)[:, 0]
    theirs = [BCOO.from_scipy_sparse(matrix).sort_indices() for matrix in pair]
    ours, nse = list(map(jaxsparse.asarray, pair)), sum(matrix.nnz for matrix in pair)
    programs = {
        "ours": JitLoop(operator.add, ours[0], [ours[1]] * 2, 2),
        "bcoo": JitLoop(
            lambda a, b: (a + b).sum_duplicates(nse, remove_zeros=False), theirs[0], [theirs[1]] * 2, 2
        ),
    }
    times = measure(programs, 5)
    for name, program in programs.items():
        check(name, program.result() @ probe, (pair[0] + pair[1]) @ np.asarray(probe), 1e-5)
    yield {"case": "power law", "op": "a + b", "m": 0, **times}


def operations(matrix: graphs.Matrix) -> dict[str, Callable[[Any, Any], Any]]:
    rows = np.random.default_rng(4).integers(0, matrix.shape[0], matrix.shape[0] // 2)
    return {"a + b": operator.add, "a[rows]": lambda a, b: a[rows], "a @ a": lambda a, b: a @ a}


def eager(folder: Path | None) -> Rows:
    """The power-law graph's square has too many entries to time."""
    found = {"power law": graphs.graph("power law")} | dict(graphs.from_folder(folder) if folder else ())
    for name in [name for name in ("pubmed", "power law") if name in found]:
        theirs = found[name], renumbered(found[name])
        ours, probe = list(map(jaxsparse.asarray, theirs)), np.asarray(features(theirs[0].shape[1])[:, 0])
        for work, fn in operations(theirs[0]).items():
            if (name, work) == ("power law", "a @ a"):
                continue
            calls = 2 if work == "a @ a" or name == "power law" else 30
            check(f"{work} on {name}", fn(*ours) @ probe, fn(*theirs) @ probe, 1e-5)
            programs = {
                "ours": HostLoop(lambda fn=fn, ours=ours: fn(*ours).block_until_ready(), calls),
                "scipy": HostLoop(functools.partial(fn, *theirs), calls),
            }
            yield {"case": name, "op": work, "m": 0, **measure(programs, 15)}


def growth() -> Rows:
    """Each operation on a graph, and on one with a tenth of its nodes and edges. A product takes an even graph."""
    for share in 10, 1:
        skewed, even = (graphs.graph(kind, share) for kind in ("power law", "even"))
        a, b, c = map(jaxsparse.asarray, (skewed, other := renumbered(skewed), even))
        if jax.default_backend() == "cpu":
            for work, fn in operations(skewed).items():
                call = functools.partial(fn, c if work == "a @ a" else a, b)
                tracemalloc.start()
                call()
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                theirs = functools.partial(fn, even if work == "a @ a" else skewed, other)
                times = measure({"ours": HostLoop(call, share), "scipy": HostLoop(theirs, share)}, 5)
                yield {
                    "case": f"eager {work}",
                    "op": f"{a.nse} entries",
                    "m": 0,
                    "MB": round(peak / 1e6, 1),
                    **times,
                }
            continue
        rows = jnp.arange(0, a.shape[0], 2)
        jitted = {
            "a + b": (operator.add, a, b),
            "take": (functools.partial(jaxsparse.take, nse=a.nse), a, rows),
            "a @ a": (functools.partial(jaxsparse.matmul, nse=15 * c.nse), c, c),
            "aggregate": (differentiated(by_kernels, (0, 1)), features(a.shape[0]), (a,)),
        }
        for work, (fn, first, second) in jitted.items():
            times = measure({"ours": (program := JitLoop(fn, first, [second], 2))}, 3)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(program.result())):
                raise RuntimeError(f"{work} did not fit")
            memory = megabytes(fn, first, second)
            yield {"case": f"jitted {work}", "op": f"{a.nse} entries", "m": 0, "MB": memory, **times}


def main() -> None:
    sections = {
        "aggregate": aggregation,
        "sum": sums,
        "eager": lambda: eager(args.matrices),
        "growth": growth,
    }
    parser = command_line(__doc__, sections)
    parser.add_argument("--matrices", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    if "eager" in args.sections:
        jax.config.update("jax_platforms", "cpu")
    for name in args.sections:
        for row in sections[name]():
            record(args.out, section=f"csr {name}", **row)


if __name__ == "__main__":
    main()
