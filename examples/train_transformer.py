"""Trains a small transformer twice, dense and with run-time 2:4 in its feed-forward layers, and plots both losses.

    python examples/train_transformer.py
    python examples/train_transformer.py --text book.txt --width 2048 --batch 64 --plot book.png

Both start from the same weights and see the same batches of bytes. Needs optax and the [plot] extra. The default
text is the language reference that comes with Python. Only a wide model on a GPU can gain speed.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from rich.progress import track
from texts import read_text

from jaxsparse.nnx import RuntimeSparseLinear

WINDOW = 128  # bytes
HEAD = 32  # features
HELD_OUT = 128  # windows at most, and a tenth of the text
DTYPE = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


class Block(nnx.Module):
    def __init__(self, width: int, linear: Callable[..., nnx.Linear], rngs: nnx.Rngs) -> None:
        self.norms = nnx.List([nnx.RMSNorm(width, dtype=DTYPE, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(width // HEAD, width, decode=False, dtype=DTYPE, rngs=rngs)
        self.up = linear(width, 4 * width, dtype=DTYPE, rngs=rngs)
        self.down = linear(4 * width, width, dtype=DTYPE, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norms[0](x), mask=jnp.tri(x.shape[-2], dtype=bool))
        return x + self.down(jax.nn.gelu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, width: int, layers: int, linear: Callable[..., nnx.Linear], rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(256, width, dtype=DTYPE, rngs=rngs)
        self.recent = nnx.Conv(
            width, width, 4, padding="CAUSAL", dtype=DTYPE, rngs=rngs
        )  # tells positions apart
        self.blocks = nnx.List([Block(width, linear, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, dtype=DTYPE, rngs=rngs)

    def __call__(self, text: jax.Array) -> jax.Array:
        x = self.recent(self.embed(text))
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(self.norm(x)).astype(jnp.float32)


@jax.jit
def loss(model: Transformer, text: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(text[:, :-1]), text[:, 1:]).mean()


class Run(NamedTuple):
    losses: list[float]
    held_out: float
    milliseconds: float  # of the median step


def train(name: str, model: Transformer, text: np.ndarray, steps: int, batch: int) -> Run:
    held = min(HELD_OUT, len(text) // (WINDOW + 1) // 10) * (WINDOW + 1)
    windows = np.lib.stride_tricks.sliding_window_view(text[:-held], WINDOW + 1)
    peak = 0.4 / model.embed.features
    schedule = optax.warmup_cosine_decay_schedule(0.0, peak, steps // 10, steps + 1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1))

    @jax.jit(donate_argnums=(0, 1))
    def step(model: Transformer, state: Any, text: jax.Array) -> tuple[Transformer, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(model, text)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, value

    state, rng, losses, seconds = optimizer.init(model), np.random.default_rng(0), [], []
    for _ in track(range(steps), name, transient=True, disable=not sys.stdout.isatty()):
        chosen, start = windows[rng.integers(len(windows), size=batch)], time.perf_counter()
        model, state, value = step(model, state, chosen)
        losses.append(float(value))
        seconds.append(time.perf_counter() - start)
    return Run(
        losses, float(loss(model, text[-held:].reshape(-1, WINDOW + 1))), 1e3 * statistics.median(seconds)
    )


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        span = max(1, len(run.losses) // 50)
        means = np.convolve(run.losses, np.ones(span) / span, "valid")
        axes.plot(np.arange(len(means)) + span, means, label=f"{name}: {run.held_out:.3f} held out")
    axes.set(xlabel="step", ylabel="training loss, nats a byte")
    axes.legend(frameon=False)
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--plot", type=Path, default=Path("losses.png"))
    parser.add_argument("--decay", type=float, default=6e-5, help="of the pruned weights (SR-STE)")
    sizes = {"width": 128, "layers": 4, "batch": 16, "steps": 1000}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(arguments)
    if min(getattr(args, name) for name in sizes) < 1 or args.width % HEAD or not 0 <= args.decay < 1:
        parser.error(
            f"sizes must be 1 or more, the width a multiple of {HEAD}, and the decay from 0 to below 1"
        )
    if args.plot.suffix.lower() not in (".png", ".svg", ".pdf") or not args.plot.parent.is_dir():
        parser.error(f"--plot must be a .png, .svg or .pdf file in a folder that exists, not {args.plot}")
    try:
        text = np.frombuffer(read_text(args.text).encode(), np.uint8).astype(np.int32)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(text) < 10 * (WINDOW + 1):
        parser.error(f"the text has {len(text)} bytes, and needs at least {10 * (WINDOW + 1)}")

    linears = {"dense": nnx.Linear, "run-time 2:4": functools.partial(RuntimeSparseLinear, decay=args.decay)}
    runs = {}
    for name, linear in linears.items():
        model = Transformer(args.width, args.layers, linear, nnx.Rngs(0))
        runs[name] = run = train(name, model, text, args.steps, args.batch)
        last = statistics.mean(run.losses[-max(1, args.steps // 20) :])
        print(
            f"{name}: loss {last:.3f} in training and {run.held_out:.3f} held out, {run.milliseconds:.1f} ms a step"
        )
    plot(runs, args.plot)
    print(f"Drew the losses in {args.plot}")


if __name__ == "__main__":
    main()
