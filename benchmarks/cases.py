"""What the benchmarks of single products share: their operands' rotation, the comparison and the command line."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for torch

import jax
from draws import token_counts
from timing import JitLoop, check, command_line, measure, record

import jaxsparse

Row = dict[str, Any]

_LOAD_SECONDS = 2  # by which the GPU's clock has settled at its power limit


class Form(NamedTuple):
    """One way to compute a product: `fn(x, w)` on each of `weights` in turn."""

    fn: Callable[[Any, Any], Any]
    x: Any
    weights: Sequence[Any]
    program: Callable[..., Any] = JitLoop


class Section(NamedTuple):
    shapes: Sequence[str]  # in x out
    tokens: Sequence[int] | int  # the counts, or how many to draw for each shape


def forward_and_backward(operands: tuple[jax.Array, jax.Array], w: Any) -> tuple[jax.Array, ...]:
    x, cotangent = operands
    values, sparsity = jaxsparse.split(w)
    y, pull = jax.vjp(lambda x, values: x @ jaxsparse.merge(values, sparsity), x, values)
    return y, *pull(cotangent)


def training_forms(x: jax.Array, sparse: Sequence[Any], dense: Sequence[jax.Array]) -> dict[str, Form]:
    cotangent = jax.random.normal(jax.random.key(len(x)), (len(x), dense[0].shape[1]), x.dtype)
    return {
        "ours": Form(forward_and_backward, (x, cotangent), sparse),
        "xla": Form(forward_and_backward, (x, cotangent), dense),
    }


def _program(form: Form, m: int, k: int, n: int) -> Any:
    """A launch takes a few milliseconds. At few tokens a round is long enough to hide the loop itself."""
    fn, x, weights, program = form
    if jax.default_backend() == "cpu":
        return program(fn, x, weights, 1)
    weights = [*weights] * (24 // len(weights) + 1 if m <= 512 else 1)
    work = len(weights) * max(m, 250) * k * n * min(1, 2 * getattr(weights[0], "density", 1))
    return program(fn, x, weights, max(1, round(1.5e12 / work)))


def _rest(tokens: int) -> float:
    """The seconds between samples, which keep the GPU below its power limit."""
    return 0.02 if tokens > 128 else 0


def _under_load(programs: Mapping[str, Any]) -> Row:
    results = []
    for name, program in programs.items():
        start = time.perf_counter()
        while time.perf_counter() - start < _LOAD_SECONDS:
            program.launch()
            program.launch()
            program.wait()
        results.append(measure({name: program}))
    times = {name: us for result in results for name, us in result["us"].items()}
    return {"us": times, "spread": max(result["spread"] for result in results)}


def compare(
    cases: Mapping[int, Mapping[str, Form]], k: int, n: int, tolerance: float, sustained: bool = False
) -> Iterator[Row]:
    """Times the forms of each count of tokens, and checks their answers against that of "xla".

    Under `sustained` load, each form is timed alone and with no rest, after it has run for a while.
    """
    in_jax = [(m, name) for m in cases for name, form in cases[m].items() if form.program is JitLoop]
    with ThreadPoolExecutor() as pool:  # compiling takes longer than timing
        programs = pool.map(lambda key: _program(cases[key[0]][key[1]], key[0], k, n), in_jax)
        compiled = dict(zip(in_jax, programs, strict=True))
    for m, forms in cases.items():
        programs = {name: compiled.pop((m, name), None) or _program(forms[name], m, k, n) for name in forms}
        training = forms["xla"].fn is forward_and_backward
        times = _under_load(programs) if sustained else measure(programs, 21 if training else 7, _rest(m))
        expected = jax.tree.leaves(programs["xla"].result())
        if training:
            expected[2] = forms["ours"].weights[0].pattern.gather(expected[2])
        for name in programs.keys() - {"xla"}:
            for result, answer in zip(jax.tree.leaves(programs[name].result()), expected, strict=True):
                result = result.T if name.endswith("tokens last") else result
                check(f"{name} at {m} x {k} x {n}", result, answer, tolerance)
        yield {"m": m, "k": k, "n": n, **times}


def time_alone(forms: Mapping[int, Form], k: int, n: int, expected: Any, tolerance: float) -> Iterator[Row]:
    """Times one form for each count of tokens, whose answer must be the first rows of `expected`."""
    with ThreadPoolExecutor() as pool:
        programs = dict(zip(forms, pool.map(lambda m: _program(forms[m], m, k, n), forms), strict=True))
        rows, results = [], {}
        for m in forms:
            program = programs.pop(m)
            rows.append({"m": m, "k": k, "n": n, **measure({"ours": program}, 7, _rest(m))})
            results[m] = program.result()
        list(pool.map(lambda m: check(f"{m} x {k} x {n}", results[m], expected[:m], tolerance), forms))
    return iter(rows)


def main(
    about: str,
    prefix: str,
    sections: Mapping[str, Section],
    run: Callable[[str, int, int, Sequence[int]], Iterator[Row]],
) -> None:
    parser = command_line(about, sections)
    parser.add_argument("--shapes", nargs="+", metavar="INxOUT")
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--seed", type=int, default=2, help="of the token counts that are drawn")
    args = parser.parse_args()
    if "cpu" in args.sections and len(args.sections) > 1:
        parser.error("run the cpu section on its own")
    jax.config.update("jax_platforms", "cpu" if "cpu" in args.sections else "cuda")
    for name in args.sections:
        for shape in args.shapes or sections[name].shapes:
            k, n = map(int, shape.split("x"))
            tokens = args.tokens or sections[name].tokens
            for row in run(
                name, k, n, token_counts(args.seed, (k, n), tokens) if isinstance(tokens, int) else tokens
            ):
                record(args.out, section=f"{prefix} {name}", **row)
