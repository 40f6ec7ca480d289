"""Times a model that is written with einsums and a scan: under rewrite, while it is traced, and as it is calibrated.

python benchmarks/any_model.py run        at Llama-3-8B's shapes, on a GPU with 50 GB
python benchmarks/any_model.py trace depth
"""

import functools
import itertools
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import einsum_llama as llama
import jax
import jax.numpy as jnp
from timing import check, command_line, measure, record

import jaxsparse

PROMPT, STEPS = 2048, 8
SMALL = llama.Sizes(width=256, hidden=896, heads=4, kv_heads=2, vocabulary=1000, dtype=jnp.float32)


def converted(params: llama.Params, sizes: llama.Sizes) -> llama.Params:
    """The head stays dense, since an argmax follows it."""

    def apply(params: llama.Params, tokens: jax.Array) -> jax.Array:
        return llama.prefill(params, tokens, sizes.empty_cache(tokens.shape[1]))[0]

    return jaxsparse.reformat_model(params, jaxsparse.prune, apply=apply, data=[jnp.zeros((1, 64), int)])


class Step:
    """`fn(params, tokens, cache)`, compiled, with a cache of its own."""

    def __init__(
        self, fn: Callable[..., Any], params: Any, tokens: jax.Array, cache: Any, calls: int, triton: bool
    ) -> None:
        jitted = jax.jit(fn, donate_argnums=2, compiler_options={"xla_gpu_enable_triton_gemm": triton})
        self.calls, self.cache, self.operands = calls, cache, (params, tokens)
        self.program = jitted.lower(params, tokens, cache).compile()

    def launch(self) -> None:
        self.tokens, self.cache = self.program(*self.operands, self.cache)

    def wait(self) -> None:
        self.tokens.block_until_ready()

    def result(self) -> jax.Array:
        """The last layer's values for the first token that this step saw, which depend on all before."""
        return self.cache[1][-1, :, 0 if self.calls == 1 else PROMPT]


def copies(program: Any, sparse: llama.Params) -> list[str]:
    """Lists the instructions that make an array with the shape of a sparse weight's leaf, or of a layer of one."""
    matrices = [w for w in sparse["layers"].values() if isinstance(w, jaxsparse.SparseMatrix)]
    shapes = {sides for leaf in jax.tree.leaves(matrices) for sides in itertools.permutations(leaf.shape[1:])}
    made = re.findall(r"(\S+) = \w+\[([\d,]+)\]\S* ([\w-]+)\(", program.as_text())
    return [
        name
        for name, shape, operation in made
        if operation in ("copy", "copy-start", "transpose", "slice", "dynamic-slice")
        and tuple(map(int, shape.split(",")))[-2:] in shapes
    ]


def run(out: Path | None) -> None:
    sizes = llama.Sizes()
    sparse = converted(sizes.random_params(), sizes)
    dense = jaxsparse.to_dense_model(sparse)
    prompt = jax.random.randint(jax.random.key(0), (1, PROMPT), 0, sizes.vocabulary)
    works = {
        "prefill": (llama.prefill, prompt, 1),
        "decode": (functools.partial(llama.decode, start=PROMPT, steps=STEPS), prompt[:, 0], STEPS),
    }

    def step(work: str, form: str) -> Step:
        fn, tokens, calls = works[work]
        fn, params = (jaxsparse.rewrite(fn), sparse) if form == "ours" else (fn, dense)
        return Step(fn, params, tokens, sizes.empty_cache(PROMPT + 128), calls, triton=form != "cublas")

    forms = "ours", "xla", "cublas"
    with ThreadPoolExecutor() as pool:  # compiling takes longer than timing
        compiling = {work: {form: pool.submit(step, work, form) for form in forms} for work in works}
    programs = {work: {form: each.result() for form, each in own.items()} for work, own in compiling.items()}
    for work, steps in programs.items():
        for form, each in steps.items():  # decoding goes on from the prompt
            each.cache = programs["prefill"][form].cache
        times = measure(steps, repeats=5, rest=0.05)
        check(work, steps["ours"].result(), steps["xla"].result(), 0.05)  # bfloat16 rounds at every layer
        record(
            out,
            section="llama with einsums",
            work=work,
            copies=copies(steps["ours"].program, sparse),
            **times,
        )


def seconds(work: Callable[[], Any], repeats: int) -> float:
    """The median, with nothing left in JAX's caches of traces and programs."""
    times = []
    for _ in range(repeats):
        jax.clear_caches()
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return round(statistics.median(times), 3)


def trace(_: Path | None) -> None:
    sparse = converted(SMALL.random_params(), SMALL)
    operands = jnp.zeros((1, 64), int), SMALL.empty_cache(64)
    dense = jaxsparse.to_dense_model(sparse)

    def lowered(wrap: Callable[..., Any], params: Any, unroll: bool) -> Any:
        return jax.jit(wrap(functools.partial(llama.prefill, unroll=unroll))).lower(params, *operands)

    for unroll in False, True:
        ours, theirs = (
            seconds(functools.partial(lowered, *form, unroll), 5)
            for form in ((jaxsparse.rewrite, sparse), (lambda fn: fn, dense))
        )
        record(
            None,
            layers="in a loop" if unroll else "in a scan",
            ours=ours,
            dense=theirs,
            ratio=round(ours / theirs, 2),
        )


def depth(_: Path | None) -> None:
    data = list(jax.random.randint(jax.random.key(0), (16, 1, 512), 0, SMALL.vocabulary))

    def pruned(params: llama.Params, sizes: llama.Sizes, unroll: bool) -> llama.Params:
        def apply(params: llama.Params, tokens: jax.Array) -> Any:
            return llama.prefill(params, tokens, sizes.empty_cache(512), unroll)[0]

        return jaxsparse.prune_model(params, method="sparsegpt", apply=apply, data=data, progress=False)

    for unroll in False, True:
        models = [SMALL._replace(layers=layers) for layers in (8, 32)]
        shallow, deep = (
            seconds(functools.partial(pruned, each.random_params(), each, unroll), 3) for each in models
        )
        record(
            None,
            layers="in a loop" if unroll else "in a scan",
            of_8=shallow,
            of_32=deep,
            ratio=round(deep / shallow, 2),
        )


def main() -> None:
    sections = {fn.__name__: fn for fn in (run, trace, depth)}
    args = command_line(__doc__, sections).parse_args()
    for name in args.sections:
        sections[name](args.out)


if __name__ == "__main__":
    main()
