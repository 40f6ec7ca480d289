"""Prunes a Llama-family model, recovers it, converts and times it, and exports a folder that transformers loads.

    python examples/prune_llm.py --text book.txt
    python examples/prune_llm.py my/llama --text book.txt --pattern unstructured --amount 0.4 --out pruned

Needs the [llama] extra. It learns from the text and from what the dense model writes, or without --text from the latter
alone. Perplexities are those of the text's end, and of a second text. It learns from neither.
"""

import argparse
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import llama
import llama_loading
import llama_model
import mixture
import numpy as np
import optax
from llama_loading import own_name
from llama_model import Llama
from mixture import WINDOW
from texts import read_text
from tokenizing import Tokenizer

import jaxsparse

# The defaults on a CPU and on a GPU.
BUDGETS = {"samples": (64, 256), "steps": (60, 1000), "batch": (2, 32), "held_out": (16, 128)}
MOST_SAMPLED = 4096  # windows, which longer runs see more than once
TIMED = 32  # tokens


def split_text(tokens: list[int], most: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens to learn from, and the last windows: a quarter of all, but no more than `most`."""
    count = len(tokens) // WINDOW
    if count < 4:
        raise ValueError(f"the text has {len(tokens)} tokens, and needs at least {4 * WINDOW}")
    held_out = last_windows(tokens, min(most, count // 4))
    return np.array(tokens[: count * WINDOW - held_out.size], np.int32), held_out


def last_windows(tokens: list[int], most: int) -> np.ndarray:
    """The text is cut from its start, and a short last window is dropped."""
    if len(tokens) < WINDOW:
        raise ValueError(f"the second text has {len(tokens)} tokens, and needs at least {WINDOW}")
    return np.array(tokens[: len(tokens) // WINDOW * WINDOW], np.int32).reshape(-1, WINDOW)[-most:]


@jax.jit
def logits(model: Llama, tokens: jax.Array) -> jax.Array:
    return model.logits(model(tokens, model.empty_cache(*tokens.shape))[0])


@jax.jit
def surprise(model: Llama, tokens: jax.Array) -> jax.Array:
    predicted = logits(model, tokens).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(predicted[:, :-1], tokens[:, 1:]).sum()


def in_a_block(path: str) -> bool:
    return path.startswith("layers/")


class Job:
    """A dense model, with the texts that its pruned copies learn from and are judged on."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.folder = args, llama_loading.find(args.model)
        self.tokenizer = Tokenizer(self.folder)
        encode = functools.partial(self.tokenizer.encode, as_plain_text=True)
        self.text, self.held_out = np.zeros(0, np.int32), {}
        if args.text:
            self.text, self.held_out["the text's end"] = split_text(
                encode(read_text(args.text)), args.held_out
            )
        other = read_text(args.other) if args.other else "\n".join(topics.values())
        name = args.other.name if args.other else "Python's reference"
        self.held_out[name] = last_windows(encode(other), math.ceil(args.held_out / 2))
        learnt = self.text.tobytes()
        if any(window[1:-1].tobytes() in learnt for window in self.held_out[name]):
            raise ValueError(f"the text holds part of {name}, so name another second text with --other")
        self.dense = llama_loading.load(self.folder, jnp.dtype(args.dtype), fused=False)

    @functools.cached_property
    def written(self) -> np.ndarray:
        args = self.args
        windows = max(args.samples, args.steps * args.batch) + args.batch
        return mixture.sampled(
            self.dense, max(2 * args.batch, min(MOST_SAMPLED, windows // (2 if args.text else 1)))
        )

    def batches(self, seed: int) -> Iterator[np.ndarray]:
        return mixture.batches(self.text, self.written, self.args.batch, seed)

    def perplexities(self, model: Llama) -> list[float]:
        def perplexity(windows: np.ndarray) -> float:
            parts = np.split(windows, range(self.args.batch, len(windows), self.args.batch))
            return math.exp(sum(float(surprise(model, part)) for part in parts) / windows[:, 1:].size)

        return list(map(perplexity, self.held_out.values()))

    def pruned(
        self,
        pattern: str,
        amount: float | None,
        method: str,
        model: Llama | None = None,
        **rounding: Any,
    ) -> Llama:
        data = itertools.islice(self.batches(0), 1, 1 + math.ceil(self.args.samples / self.args.batch))
        options = {"method": method, "apply": logits, "data": data, "where": in_a_block}
        return jaxsparse.prune_model(model or self.dense, pattern, amount, **options, **rounding)

    def recovered(self, pruned: Llama) -> Llama:
        return jaxsparse.recover(
            pruned, self.dense, logits, self.batches(1), steps=self.args.steps, where=in_a_block
        )


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(work()), time.perf_counter() - start


def tokens_a_second(model: Llama) -> float:
    def decode() -> Any:
        return llama_model.decode(model, jnp.zeros(1, jnp.int32), model.empty_cache(1, TIMED), 0, TIMED)

    return TIMED / min(timed(decode)[1] for _ in range(4))  # the first call compiles


def arguments() -> argparse.ArgumentParser:
    """Those that a `Job` reads."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, on_gpu = parser.add_argument, jax.default_backend() != "cpu"
    add(
        "model",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder, or a name on the hub",
    )
    add("--text", type=Path, metavar="FILE", help="to learn from, apart from its end")
    add(
        "--other",
        type=Path,
        metavar="FILE",
        help="the second text; default: the language reference of Python",
    )
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16" if on_gpu else "float32")
    for name, least, meaning in [
        ("samples", 1, f"windows of {WINDOW} tokens to calibrate on"),
        ("steps", 0, "steps of recovery"),
        ("batch", 2, "windows in a step"),
        ("held_out", 1, "the most windows to evaluate on, and half as many of the second text"),
    ]:
        flag, default = f"--{name.replace('_', '-')}", BUDGETS[name][on_gpu]
        add(flag, type=functools.partial(count_from, least), default=default, help=f"{meaning} ({default})")
    return parser


def count_from(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"must be a whole number from {least} up, not {text}")
    return int(text)


def parse(given: list[str] | None) -> argparse.Namespace:
    parser = arguments()
    parser.add_argument("--pattern", default="2:4", help="2:4 or another N:M, or unstructured")
    parser.add_argument("--amount", type=float, help="the fraction dropped, if unstructured (0.5)")
    parser.add_argument("--method", choices=["magnitude", "wanda", "sparsegpt", "admm"], default="admm")
    parser.add_argument(
        "--out", type=Path, default=Path("pruned"), metavar="FOLDER", help="a new or empty one (pruned)"
    )
    parser.add_argument("--prompt", default="What is a Python generator?")
    args = parser.parse_args(given)
    if args.pattern == "unstructured" and args.amount is None:
        args.amount = 0.5
    if not args.prompt:
        parser.error("--prompt is empty")
    if not args.out.parent.is_dir() or (
        args.out.exists() and (args.out.is_file() or any(args.out.iterdir()))
    ):
        parser.error(f"--out must be a new or empty folder, in one that exists, not {args.out}")
    return args


def run(args: argparse.Namespace) -> None:
    jaxsparse.prune(jnp.ones((4, 4)), args.pattern, args.amount)  # refuses a bad pattern before the long work
    job = Job(args)

    def show(stage: str, model: Llama) -> None:
        print(f"  {stage}:", " / ".join(f"{each:.2f}" for each in job.perplexities(model)), flush=True)

    print(
        "Perplexity on", " / ".join(f"{name} ({each.size:,} tokens)" for name, each in job.held_out.items())
    )
    show("dense", job.dense)
    written, seconds = timed(lambda: job.written)
    print(
        f"  (learning from {job.text.size:,} tokens of text, and {written.size:,} sampled in {seconds:.0f} s)"
    )
    model, seconds = timed(lambda: job.pruned(args.pattern, args.amount, args.method))
    show(f"{args.pattern} by {args.method}, in {seconds:.0f} s", model)
    if args.steps:
        model, seconds = timed(lambda: job.recovered(model))
        show(f"after {args.steps} steps of recovery, in {seconds:.0f} s", model)

    model = jaxsparse.reformat_model(model)
    jaxsparse.save_torch(args.out, model, like=job.folder, rename=functools.partial(own_name, model.config))
    lines = str(jaxsparse.report(model)).splitlines()
    print("", *lines[:9], "...", lines[-1], f"\nExported to {args.out}", sep="\n", flush=True)

    del job.dense
    dense_speed = tokens_a_second(llama_loading.load(job.folder, model.dtype))
    model = llama_loading.load(args.out, model.dtype)  # which joins the projections that share an input
    print(f"It decodes {tokens_a_second(model):.1f} tokens a second, and the dense model {dense_speed:.1f}.")
    print(f"\n{args.prompt}")
    llama.answer(model, job.folder, job.tokenizer, args.prompt, 48)


def main(given: list[str] | None = None) -> None:
    args = parse(given)
    try:
        run(args)
    except (OSError, ValueError) as error:
        raise SystemExit(f"prune_llm: {error}") from None


if __name__ == "__main__":
    main()
