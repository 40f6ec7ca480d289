"""Trains a small encoder with window-plus-global attention to fetch a symbol from far away, and draws its mask.

    python examples/long_attention.py
    python examples/long_attention.py --tokens 65536 --plot long.png    on a GPU

Each sequence is noise, but for a stretch of one marked symbol, which the last token must name. A window alone cannot
carry it that far. Global tokens read it in the first layer, and every token reads them in the second. Needs optax and
the [plot] extra.
"""

import argparse
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxsparse
from jaxsparse import AttentionMask

SYMBOLS, WIDTH, BATCH = 8, 64, 8
DTYPE = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16  # a GPU's kernels take 16 bits


class Encoder(nnx.Module):
    def __init__(self, mask: AttentionMask, rngs: nnx.Rngs) -> None:
        options = {
            "attention_fn": jaxsparse.attention_fn(mask),
            "decode": False,
            "dtype": DTYPE,
            "rngs": rngs,
        }
        self.embed = nnx.Embed(2 * SYMBOLS, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, use_scale=False, rngs=rngs)
        self.layers = nnx.List([nnx.MultiHeadAttention(1, WIDTH, **options) for _ in range(2)])
        self.head = nnx.Linear(WIDTH, SYMBOLS, rngs=rngs)

    def __call__(self, text: jax.Array) -> jax.Array:
        x = self.embed(text)
        for layer in self.layers:
            x += layer(self.norm(x))
        return self.head(self.norm(x[:, -1]))


def examples(key: jax.Array, tokens: int) -> tuple[jax.Array, jax.Array]:
    """The marked stretch is the second quarter."""
    noise, symbol = jax.random.split(key)
    text = jax.random.randint(noise, (BATCH, tokens), 0, SYMBOLS)
    answers = jax.random.randint(symbol, (BATCH,), 0, SYMBOLS)
    return text.at[:, tokens // 4 : tokens // 2].set(SYMBOLS + answers[:, None]), answers


def train(mask: AttentionMask, steps: int) -> tuple[float, float]:
    """The accuracy over the last tenth of the steps, each of which has new sequences, and a step's seconds."""
    model = Encoder(mask, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(3e-3, steps)), wrt=nnx.Param)

    @nnx.jit
    def step(model: Encoder, optimizer: nnx.Optimizer, key: jax.Array) -> jax.Array:
        text, answers = examples(key, mask.shape[-1])

        def loss(model: Encoder) -> tuple[jax.Array, jax.Array]:
            logits = model(text)
            return optax.softmax_cross_entropy_with_integer_labels(logits, answers).mean(), logits

        gradients, logits = nnx.grad(loss, has_aux=True)(model)
        optimizer.update(model, gradients)
        return (logits.argmax(-1) == answers).mean()

    accuracies, seconds = [], []
    for i in range(steps):
        start = time.perf_counter()
        accuracies.append(float(step(model, optimizer, jax.random.key(i))))
        seconds.append(time.perf_counter() - start)
    return statistics.mean(accuracies[-max(1, steps // 10) :]), statistics.median(seconds)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    sizes = {"tokens": 1024, "window": 32, "globals": 16, "steps": 100}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--plot", type=Path, default=Path("mask.png"))
    args = parser.parse_args(arguments)
    if min(getattr(args, name) for name in sizes) < 1 or not 4 <= args.tokens <= 1 << 20:
        parser.error("sizes must be 1 or more, and --tokens from 4 to 2^20")
    if args.plot.suffix.lower() not in (".png", ".svg", ".pdf") or not args.plot.parent.is_dir():
        parser.error(f"--plot must be a .png, .svg or .pdf file in a folder that exists, not {args.plot}")

    shape = args.tokens, args.tokens
    window = AttentionMask.window(shape, args.window, args.window)
    mask = window | AttentionMask.global_tokens(shape, args.globals)
    jaxsparse.spy(mask).figure.savefig(args.plot)
    print(f"Drew the mask in {args.plot}. Guessing would get {1 / SYMBOLS:.0%} right.")
    for name, chosen in ("window alone", window), ("window and global tokens", mask):
        accuracy, seconds = train(chosen, args.steps)
        print(f"{name}: {accuracy:.0%} right, {1e3 * seconds:.1f} ms a step")


if __name__ == "__main__":
    main()
