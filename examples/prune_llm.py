"""Prunes a Llama-family model, makes it sparse, fine-tunes it against the dense one, saves, reloads and generates.

    python examples/prune_llm.py
    python examples/prune_llm.py my/llama --text book.txt --pattern unstructured --method wanda --out pruned.safetensors

Needs the [llama] extra and optax. The default text is the language reference that comes with Python.
It computes in float32, and fine-tuning holds about five copies of the model.
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from flax import nnx
from rich.progress import track
from texts import read_text
from tokenizing import Tokenizer

import jaxsparse

WINDOW = 256  # tokens
BATCH = 4  # windows, to calibrate or evaluate on at once
HELD_OUT = 32  # windows at most, and a tenth of the text
LEARNING_RATE = 2e-4


def windows(tokens: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Those to learn from, shuffled, and those at the end of the text, which are held out."""
    count = len(tokens) // WINDOW
    if count < 2:
        raise ValueError(f"the text has {len(tokens)} tokens, and needs at least {2 * WINDOW}")
    cut, held = np.reshape(tokens[: count * WINDOW], (count, WINDOW)), min(HELD_OUT, math.ceil(count / 10))
    return np.random.default_rng(0).permutation(cut[:-held]), cut[-held:]


def in_batches(tokens: np.ndarray) -> list[np.ndarray]:
    return np.split(tokens, range(BATCH, len(tokens), BATCH))


@jax.jit
def hidden(model: llama.Llama, tokens: jax.Array) -> jax.Array:
    return model(tokens, model.empty_cache(*tokens.shape))[0]


@jax.jit
def surprise(model: llama.Llama, tokens: jax.Array) -> jax.Array:
    logits = model.logits(hidden(model, tokens))
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).sum()


def perplexity(model: llama.Llama, tokens: np.ndarray) -> float:
    return math.exp(sum(float(surprise(model, batch)) for batch in in_batches(tokens)) / tokens[:, 1:].size)


def fine_tuned(model: llama.Llama, teacher: llama.Llama, tokens: np.ndarray, steps: int) -> llama.Llama:
    """Trains the blocks to give the teacher's distribution of next tokens, on two windows a step."""
    graph, params, rest = nnx.split(model, nnx.All(nnx.Param, nnx.PathContains("layers")), ...)
    schedule = optax.warmup_cosine_decay_schedule(0.0, LEARNING_RATE, steps // 10, steps + 1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @jax.jit(donate_argnums=(0, 1))
    def step(params: Any, state: Any, rest: Any, teacher: llama.Llama, batch: jax.Array) -> tuple[Any, Any]:
        wanted = jax.nn.softmax(teacher.logits(hidden(teacher, batch)))

        def loss(params: Any) -> jax.Array:
            student = nnx.merge(graph, params, rest)
            return optax.softmax_cross_entropy(student.logits(hidden(student, batch)), wanted).mean()

        # Where no format pays, a kernel is still dense, and must be made to keep its zeros.
        gradients = jax.tree.map(lambda g, w: jnp.where(w == 0, 0, g), jax.grad(loss)(params), params)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state

    params, state = jax.tree.map(jnp.copy, params), optimizer.init(params)  # since each step donates them
    for i in track(range(steps), "Fine-tuning", transient=True, disable=not sys.stdout.isatty()):
        batch = tokens.take([2 * i, 2 * i + 1], 0, mode="wrap")
        params, state = jax.block_until_ready(step(params, state, rest, teacher, batch))
    return nnx.merge(graph, params, rest)


def timed(work: Callable[[], Any]) -> tuple[Any, str]:
    start = time.perf_counter()
    return jax.block_until_ready(work()), f"{time.perf_counter() - start:.0f} s"


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder, or a name on the hub",
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="to calibrate, fine-tune and evaluate on")
    parser.add_argument("--pattern", choices=["2:4", "unstructured"], default="2:4")
    parser.add_argument("--amount", type=float, default=0.5, help="the fraction dropped, if unstructured")
    parser.add_argument("--method", choices=["magnitude", "wanda", "sparsegpt"], default="sparsegpt")
    parser.add_argument(
        "--samples", type=int, default=128, help=f"windows of {WINDOW} tokens to calibrate on"
    )
    parser.add_argument("--steps", type=int, default=60, help="of fine-tuning")
    parser.add_argument("--out", type=Path, metavar="FILE", help="where to keep the result")
    parser.add_argument("--prompt", default="What is a Python generator?")
    args = parser.parse_args(arguments)
    if args.samples < 1 or args.steps < 0 or not args.prompt:
        parser.error("--samples must be at least 1, --steps at least 0, and --prompt not empty")
    if args.out and (args.out.is_dir() or not args.out.parent.is_dir()):
        parser.error(f"--out must be a file in a folder that exists, not {args.out}")
    return args


def run(args: argparse.Namespace, out: Path) -> None:
    text, folder = read_text(args.text), llama.find(args.model)
    tokenizer = Tokenizer(folder)
    seen, held_out = windows(tokenizer.encode(text, as_plain_text=True))
    dense = llama.load(folder, jnp.float32, fused=False)
    print(f"Perplexity on {held_out.size:,} held-out tokens, with {seen.size:,} to learn from:")
    print(f"  dense: {perplexity(dense, held_out):.2f}", flush=True)

    def in_a_block(path: str) -> bool:
        return path.startswith("layers/")

    options = {"apply": hidden, "data": in_batches(seen[: args.samples]), "where": in_a_block}
    pruned, seconds = timed(
        lambda: jaxsparse.prune_model(dense, args.pattern, args.amount, method=args.method, **options)
    )
    model = jaxsparse.reformat_model(pruned, **options)
    del pruned
    print(f"  {args.pattern} by {args.method}, in {seconds}: {perplexity(model, held_out):.2f}", flush=True)
    if args.steps:
        model, seconds = timed(lambda: fine_tuned(model, dense, seen, args.steps))
        print(f"  after {args.steps} steps of fine-tuning, in {seconds}: {perplexity(model, held_out):.2f}")

    jaxsparse.save(out, model)
    model = jaxsparse.load(
        out, like=nnx.eval_shape(lambda: llama.Llama(dense.config, jnp.float32, rngs=nnx.Rngs(0)))
    )
    lines = str(jaxsparse.report(model)).splitlines()
    print("", *lines[:9], "...", lines[-1], "", args.prompt, sep="\n")
    llama.answer(model, folder, tokenizer, args.prompt, 48)


def main(arguments: list[str] | None = None) -> None:
    args = parse(arguments)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            run(args, args.out or Path(scratch, "model.safetensors"))
    except (OSError, ValueError) as error:
        raise SystemExit(f"prune_llm: {error}") from None


if __name__ == "__main__":
    main()
