"""Times functions beside each other on operands that do not stay in cache. The benchmarks use it too."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

_ROTATED_BYTES = 250e6  # of each form's weights: several times any cache


class Program(Protocol):
    calls: int  # that one launch makes

    def launch(self) -> None: ...

    def wait(self) -> None: ...

    def result(self) -> jax.Array:
        """Returns the result of the first call."""


Function = Callable[[Any, Any], Any]


def _behind_barriers(fn: Function, rounds: int, x: Any, weights: list[Any], results: list[Any]) -> list[Any]:
    def body(_: int, results: list[Any]) -> list[Any]:
        for i, w in enumerate(weights):
            (x_, w), results = jax.lax.optimization_barrier(((x, w), results))
            results[i] = fn(x_, w)
        return results

    return jax.lax.fori_loop(0, rounds, body, results)


def _in_branches(fn: Function, rounds: int, x: Any, weights: list[Any], results: list[Any]) -> list[Any]:
    """Puts each call in a branch of its own, because XLA drops barriers on a CPU.

    The first weight comes last, to leave its result. A spare branch stops XLA from inlining a lone one.
    """
    branches = [
        *(lambda w=w: [fn(x, w)] for w in weights[::-1]),
        lambda: jax.tree.map(jnp.zeros_like, results),
    ]
    order = jax.lax.optimization_barrier(jnp.arange(rounds * len(weights)) % len(weights))
    return jax.lax.fori_loop(0, len(order), lambda i, _: jax.lax.switch(order[i], branches), results)


class JitLoop:
    """One `jax.jit` program that calls `fn(x, w)` on each of `weights` in turn, `rounds` times over.

    XLA must not merge the calls, overlap them or hoist them out of the loop.
    """

    def __init__(self, fn: Function, x: Any, weights: Sequence[Any], rounds: int) -> None:
        on_cpu = jax.default_backend() == "cpu"
        loop = functools.partial(_in_branches if on_cpu else _behind_barriers, fn, rounds)
        self.calls, self.operands = rounds * len(weights), (x, list(weights))
        self.shapes = [jax.eval_shape(fn, x, weights[0])] * (1 if on_cpu else len(weights))
        self.program = jax.jit(loop, donate_argnums=2).lower(*self.operands, self.shapes).compile()
        self.results: Any = None

    def launch(self) -> None:
        self.results = self.program(*self.operands, self.results or jax.tree.map(jnp.zeros_like, self.shapes))

    def wait(self) -> None:
        jax.block_until_ready(self.results)

    def result(self) -> Any:
        return self.results[0]


def _seconds(program: Program, launches: int, rest: float) -> float:
    time.sleep(rest)
    start = time.perf_counter()
    for _ in range(launches):
        program.launch()
    program.wait()
    return time.perf_counter() - start


def measure(programs: Mapping[str, Program], repeats: int = 7, rest: float = 0.0) -> dict[str, Any]:
    """Microseconds per call of each program, and the widest interquartile range as a fraction of its median.

    A sample is the time of three launches less that of one, which cancels the cost of dispatch and of waiting.
    Programs take turns, and `rest` seconds between samples keep one from inheriting another's throttled clock.
    """
    samples: dict[str, list[float]] = {name: [] for name in programs}
    for program in programs.values():
        _seconds(program, 3, rest)
    for _ in range(repeats):
        for name, program in programs.items():
            extra = _seconds(program, 3, rest) - _seconds(program, 1, rest)
            samples[name].append(1e6 * extra / (2 * program.calls))
    quartiles = {name: statistics.quantiles(times, method="inclusive") for name, times in samples.items()}
    spread = max((high - low) / middle for low, middle, high in quartiles.values())
    return {
        "us": {name: round(middle, 2) for name, (_, middle, _) in quartiles.items()},
        "spread": round(spread, 3),
    }


def check(name: str, result: jax.Array, expected: jax.Array, tolerance: float) -> None:
    error = float(_relative_error(result, expected))
    if not error < tolerance:
        raise RuntimeError(f"{name} is wrong by {error:.2g} of the answer's norm")


@jax.jit
def _relative_error(result: jax.Array, expected: jax.Array) -> jax.Array:
    expected = expected.astype(jnp.float32)
    return jnp.linalg.norm(result.astype(jnp.float32) - expected) / jnp.linalg.norm(expected)


def enough(make: Callable[[int], Any]) -> list[Any]:
    """Returns `make(0)`, `make(1)` and so on, until together they outgrow the caches."""
    first = make(0)
    return [first, *map(make, range(1, min(64, max(4, round(_ROTATED_BYTES / max(1, first.nbytes))))))]
