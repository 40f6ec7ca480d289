"""Times `ragged_dot` beside `torch._grouped_mm` and `jax.lax.ragged_dot`, after checking every answer.

python benchmarks/experts.py few many training    Needs torch with CUDA. --tokens gives the rows for each expert.

Rows go to experts at random, and the most wanted expert has three times the chance of the least.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cases import Form, Row, Section, main
from timing import check, measure

import jaxsparse

EXPERTS = {"4096x14336": 8, "2048x1536": 128}
OTHER_EXPERTS = 32  # for any other shape
SECTIONS = {
    "few": Section(list(EXPERTS), [1, 8, 24, 64]),
    "many": Section(list(EXPERTS), [256, 1024]),
    "training": Section(list(EXPERTS), [256, 1024]),
}
FORMATS: dict[str, Callable[[jax.Array], Any]] = {
    "ours": jaxsparse.prune,
    "ours int8": lambda w: jaxsparse.quantize(jaxsparse.prune(w), jnp.int8),
    "ours int4": lambda w: jaxsparse.quantize(jaxsparse.prune(w), jnp.int4, group_size=128),
    "ours bitmap": lambda w: jaxsparse.prune(w, "unstructured", 0.5, format="bitmap"),
}
MOST_LAX_BYTES = 5e9  # jax.lax.ragged_dot holds all rows once for each expert
TOLERANCE = 5e-3


def group_sizes(experts: int, rows: int, multiple: int) -> jax.Array:
    random, chances = np.random.default_rng(rows), np.linspace(1, 3, experts)
    return jnp.asarray(
        multiple * random.multinomial(rows // multiple, random.permutation(chances / chances.sum())),
        jnp.int32,
    )


def forward(dot: Callable[..., jax.Array]) -> Callable[[Any, Any], Any]:
    return lambda operands, w: dot(operands[0], w, operands[1])


def with_backward(dot: Callable[..., jax.Array]) -> Callable[[Any, Any], Any]:
    def step(operands: Any, w: Any) -> tuple[jax.Array, ...]:
        (x, sizes, cotangent), (values, sparsity) = operands, jaxsparse.split(w)
        y, pull = jax.vjp(lambda x, values: dot(x, jaxsparse.merge(values, sparsity), sizes), x, values)
        return y, *pull(cotangent)

    return step


def run(section: str, k: int, n: int, tokens: Sequence[int]) -> Iterator[Row]:
    from torch_peers import GroupedMm

    experts, training = EXPERTS.get(f"{k}x{n}", OTHER_EXPERTS), section == "training"
    w = jax.random.normal(jax.random.key(0), (experts, k, n), jnp.bfloat16)
    names = list(FORMATS)[: {"few": 4, "many": 3, "training": 1}[section]]
    stacks = {name: jax.jit(lambda w, name=name: jax.lax.map(FORMATS[name], w))(w) for name in names}
    dense = {name: stack.to_dense() for name, stack in stacks.items()}
    peer, step = GroupedMm(dense["ours"]), with_backward if training else forward

    def program(form: Form, m: int) -> Any:
        return form.program(
            form.fn, form.x, form.weights, max(1, round(2e12 / (max(m, 250 * experts) * k * n)))
        )

    cases = {}
    for m in (rows * experts for rows in tokens):
        x, cotangent = (jax.random.normal(jax.random.key(size), (m, size), jnp.bfloat16) for size in (k, n))
        # torch's product for the gradient of the weights needs aligned groups.
        operands = (x, group_sizes(experts, m, 8 if training else 1), cotangent)[: 2 + training]
        cases[m] = {
            name: Form(step(jaxsparse.ragged_dot), operands, [stack]) for name, stack in stacks.items()
        }
        if 2 * experts * m * max(k, n) <= MOST_LAX_BYTES:
            cases[m]["lax"] = Form(step(jax.lax.ragged_dot), operands, [dense["ours"]])
    with ThreadPoolExecutor() as pool:  # compiling takes longer than timing
        made = {
            m: {name: pool.submit(program, form, m) for name, form in forms.items()}
            for m, forms in cases.items()
        }
    for m, forms in cases.items():
        operands = forms["ours"].x
        programs = {name: future.result() for name, future in made.pop(m).items()}
        programs |= {name: program(form, m) for name, form in peer.forms(*operands).items()}
        times = measure(programs, 7, 0.02 if m > 128 * experts else 0)
        for name in forms:
            expected = GroupedMm.answers(dense.get(name, dense["ours"]), *operands)
            if training and name in stacks:
                expected[2] = stacks[name].pattern.gather(expected[2])
            for result, answer in zip(jax.tree.leaves(programs[name].result()), expected, strict=True):
                check(f"{name} at {m} x {k} x {n}", result, answer, TOLERANCE)
        yield {"experts": experts, "m": m, "k": k, "n": n, **times}


if __name__ == "__main__":
    main(__doc__, "experts", SECTIONS, run)
