"""Times compressed-row products beside their peers, after checking every answer.

python benchmarks/csr.py graph balance pruned routes training    on a GPU; graph and pruned need torch with CUDA
python benchmarks/csr.py real --matrices FOLDER                  the same, on its .mtx.gz and .smtx.gz files
python benchmarks/csr.py cpu
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for torch

import graphs
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO, BCSR
from timing import HostLoop, JitLoop, check, command_line, measure, record

import jaxsparse

Function = Callable[[Any, Any], Any]
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


class Case(NamedTuple):
    """Each form is `fn(x, w)` and its `w`. Their answers are checked against `expected(x, w)` for ours."""

    labels: dict[str, Any]
    x: Any
    forms: Mapping[str, tuple[Function, Any]]
    expected: Function
    microseconds: float  # that a call of ours takes, roughly
    others: Callable[[int, int], Any] = lambda calls, rounds: {}  # programs outside JAX
    tolerance: float = 0


def product(x: jax.Array, w: Any, backend: str | None = None) -> jax.Array:
    return jaxsparse.matmul(w, x, backend=backend) if isinstance(w, jaxsparse.SparseMatrix) else w @ x


def sampled(operands: tuple[jax.Array, jax.Array], w: Any, backend: str | None = None) -> jax.Array:
    return jaxsparse.sampled_matmul(operands[0], operands[1].T, w, backend=backend).values


def softmax(_: Any, w: Any, backend: str | None = None) -> jax.Array:
    return jaxsparse.softmax(w, backend=backend).values


def scatter_then_gemm(x: jax.Array, coo: tuple[jax.Array, ...]) -> jax.Array:
    rows, columns, values = coo
    zeros = jnp.zeros((len(x), len(x)), values.dtype)
    return zeros.at[rows, columns].set(values, unique_indices=True, indices_are_sorted=True) @ x


def normal(shape: tuple[int, ...], dtype: str) -> jax.Array:
    """A vector in place of one column."""
    numbers = np.resize(
        np.random.default_rng(shape).standard_normal(1_000_003, np.float32).astype(jnp.dtype(dtype)), shape
    )
    return jnp.asarray(numbers[:, 0] if shape[1:] == (1,) else numbers)


def case(name: str, matrix: graphs.Matrix, fn: Any, dtype: str, m: int, cusparse: bool = True) -> Case:
    w, right = jaxsparse.asarray(matrix).astype(dtype), normal((matrix.shape[1], m), dtype)
    left = normal((matrix.shape[0], m), dtype)[::-1] if fn is sampled else None

    def others(calls: int, rounds: int) -> Any:
        from cusparse import programs

        return dict(programs(w, right, left, calls, rounds))

    labels = {"case": name, "op": fn.__name__, "dtype": dtype, "m": m}
    time = 5 + matrix.nnz * max(64, m * w.dtype.itemsize) / 7e6
    x, expected = right if left is None else (left, right), functools.partial(fn, backend="xla")
    made = Case(labels, x, {"ours": (fn, w)}, expected, time, tolerance=TOLERANCES[dtype])
    return made._replace(others=others) if cusparse else made


def also(made: Case, **forms: tuple[Function, Any]) -> Case:
    return made._replace(forms={**made.forms, **forms})


def graph_cases() -> Iterator[Case]:
    matrix = graphs.graph("power law")
    for dtype in "float32", "float16":
        yield case("power law", matrix, product, dtype, 1)
        for m, fn in itertools.product((32, 64, 128, 256), (product, sampled)):
            yield case("power law", matrix, fn, dtype, m)


def balance_cases() -> Iterator[Case]:
    """On whole numbers, since the reference rounds too much in a sum of a million others."""
    for kind in "even", "power law", "wide", "wide, long row":
        for fn, m in (product, 1), (product, 32), (sampled, 32), (softmax, 1):
            made = case(kind, graphs.graph(kind).rint(), fn, "float32", m, cusparse=False)
            yield made._replace(x=jax.tree.map(jnp.round, made.x))


def real_cases(folder: Path) -> Iterator[Case]:
    for (name, matrix), m in itertools.product(graphs.from_folder(folder), (1, 32, 128)):
        yield case(name, matrix, product, "float32", m)


def pruned_cases() -> Iterator[Case]:
    for zeros, m in itertools.product((0.7, 0.8, 0.9, 0.95, 0.98), (128, 1024)):
        made = case(f"{zeros:.0%} zeros", graphs.pruned(zeros), product, "float16", m)
        w = made.forms["ours"][1]
        made = also(made, scatter=(scatter_then_gemm, w.to_coo()), dense=(product, w.to_dense()))
        yield made._replace(microseconds=min(made.microseconds, 60))


def route_cases() -> Iterator[Case]:
    """Near where the rules change from gathers to a dense copy."""
    for dtype, zeros, m, fn in [
        ("bfloat16", 0.7, 16, product),
        ("bfloat16", 0.7, 32, product),
        ("bfloat16", 0.9, 64, product),
        ("bfloat16", 0.98, 256, product),
        ("bfloat16", 0.98, 512, product),
        ("bfloat16", 0.9, 128, sampled),
        ("bfloat16", 0.98, 1024, sampled),
        ("float32", 0.8, 128, product),
        ("float32", 0.8, 1024, product),
    ]:
        made = case(f"{zeros:.0%} zeros", graphs.pruned(zeros), fn, dtype, m, cusparse=False)
        yield also(made, gathers=(functools.partial(fn, backend="native"), made.forms["ours"][1]))


def training_cases() -> Iterator[Case]:
    """One step of gradient descent on a GCN of three layers: 128 features, 256 twice, and 40 classes."""
    matrix = abs(graphs.graph("power law"))
    matrix.data /= np.repeat(matrix.sum(1), np.diff(matrix.indptr))
    w, widths = jaxsparse.asarray(matrix), (128, 256, 256, 40)
    kernels = [normal(shape, "float32") / shape[0] ** 0.5 for shape in itertools.pairwise(widths)]
    labels = jnp.arange(graphs.NODES) % widths[-1]

    def step(operands: Any, w: Any, spread: Function = product, fused: bool = False) -> Any:
        def loss(kernels: list[jax.Array], h: jax.Array) -> jax.Array:
            for kernel in kernels[:-1]:
                h = h @ kernel
                h = jaxsparse.matmul(w, h, activation="relu") if fused else jax.nn.relu(spread(h, w))
            scores = jax.nn.log_softmax(spread(h @ kernels[-1], w))
            return -(scores * jax.nn.one_hot(labels, widths[-1])).sum(1).mean()

        return jnp.concatenate([0.1 * gradient.ravel() for gradient in jax.grad(loss)(*operands)])

    def by_segments(h: jax.Array, coo: tuple[jax.Array, ...]) -> jax.Array:
        rows, columns, values = coo
        return jax.ops.segment_sum(values[:, None] * h[columns], rows, len(h), indices_are_sorted=True)

    forms = {
        "ours": (functools.partial(step, fused=True), w),
        "ours, with_transpose": (functools.partial(step, fused=True), w.with_transpose()),
        "ours, relu apart": (step, w),
        "bcoo": (step, BCOO.from_scipy_sparse(matrix).sort_indices()),
        "segment_sum": (functools.partial(step, spread=by_segments), w.to_coo()),
    }
    expected = functools.partial(step, spread=functools.partial(product, backend="xla"))
    x = kernels, normal((graphs.NODES, widths[0]), "float32")
    whole = {"case": "power law", "op": "GCN step", "dtype": "float32", "m": 256}
    yield Case(whole, x, forms, expected, 4000, tolerance=2e-2)
    alone = functools.partial(step, spread=lambda h, _: jax.lax.optimization_barrier(h))
    yield Case(
        whole | {"op": "its dense layers alone"}, x, {"ours": (alone, ())}, alone, 2000, tolerance=2e-2
    )


def cpu_cases() -> Iterator[Case]:
    for zeros, m in itertools.product((0.9, 0.98), (1, 2, 4, 8, 16, 64, 256)):
        matrix = graphs.pruned(zeros)
        made = case(f"{zeros:.0%} zeros", matrix, product, "float32", m)
        made = also(
            made,
            bcsr=(product, BCSR.from_scipy_sparse(matrix)),
            dense=(product, jnp.asarray(matrix.toarray())),
        )
        call = functools.partial(matrix.dot, np.asarray(made.x))
        yield made._replace(
            microseconds=50 * made.microseconds,
            others=lambda calls, rounds, call=call: {"scipy": HostLoop(call, calls * rounds)},
        )


def compiled(made: Case) -> tuple[Case, dict[str, Any], Any, tuple[int, int]]:
    """A launch of ours takes a few milliseconds, and a round is long enough to hide the loop itself."""
    calls = max(2, min(24, round(600 / made.microseconds)))
    rounds = max(1, round(2500 / (calls * made.microseconds)))
    programs = {name: JitLoop(fn, made.x, [w] * calls, rounds) for name, (fn, w) in made.forms.items()}
    return (
        made,
        programs,
        jax.jit(made.expected).lower(made.x, made.forms["ours"][1]).compile(),
        (calls, rounds),
    )


def run(cases: Iterator[Case]) -> Iterator[dict[str, Any]]:
    with ThreadPoolExecutor() as pool:  # compiling takes longer than timing
        ready = list(pool.map(compiled, cases))
    while ready:
        made, programs, expected, counts = ready.pop(0)
        programs |= made.others(*counts)
        times, answer = measure(programs, 5), expected(made.x, made.forms["ours"][1])
        for name, program in programs.items():
            check(f"{name} on {made.labels}", program.result(), answer, made.tolerance)
        if theirs := [times["us"].pop(name) for name in programs if name.startswith("cusparse")]:
            times["us"]["cusparse"] = min(theirs)
        yield made.labels | times


def main() -> None:
    sections: dict[str, Any] = {
        "graph": graph_cases,
        "balance": balance_cases,
        "real": lambda: real_cases(args.matrices),
        "pruned": pruned_cases,
        "routes": route_cases,
        "training": training_cases,
        "cpu": cpu_cases,
    }
    parser = command_line(__doc__, sections)
    parser.add_argument("--matrices", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    if "cpu" in args.sections and len(args.sections) > 1:
        parser.error("run the cpu section on its own")
    if "real" in args.sections and not (args.matrices and any(args.matrices.glob("*mtx.gz"))):
        parser.error("the real section needs --matrices, a folder of .mtx.gz or .smtx.gz files")
    jax.config.update("jax_platforms", "cpu" if "cpu" in args.sections else "cuda")
    for name in args.sections:
        for row in run(sections[name]()):
            record(args.out, section=f"csr {name}", **row)


if __name__ == "__main__":
    main()
