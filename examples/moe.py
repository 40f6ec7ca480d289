"""Trains a small mixture of experts, prunes its experts to 2:4, and times it beside the dense model.

    python examples/moe.py

The model predicts the next byte of Python's language reference from the bytes before it. It is written for dense
weights, with `jax.lax.ragged_dot`, and `jaxsparse.rewrite` runs it on the sparse ones. Needs Optax.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsparse

CONTEXT = 8  # bytes
CHOSEN = 2  # experts for each token
Params = dict[str, Any]


def initial(key: jax.Array, experts: int, width: int, hidden: int) -> Params:
    shapes = {
        "embedding": (CONTEXT * 256, width),
        "router": (width, experts),
        "up": (experts, width, hidden),
        "down": (experts, hidden, width),
        "head": (width, 256),
    }
    keys = jax.random.split(key, len(shapes))
    return {
        name: jax.random.normal(key, shape) / shape[-2] ** 0.5
        for key, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def normalised(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def mixture(params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The experts' output for `x[tokens, width]`, and a penalty that is 1 if they share the tokens evenly."""
    chances = jax.nn.softmax(x @ params["router"])
    gates, chosen = jax.lax.top_k(chances, CHOSEN)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=chances.shape[1])
    hidden = jax.nn.gelu(jax.lax.ragged_dot(x[order // CHOSEN], params["up"], sizes))
    y = jax.lax.ragged_dot(hidden, params["down"], sizes)[jnp.argsort(order)].reshape(len(x), CHOSEN, -1)
    return (y * gates[..., None]).sum(1), len(sizes) * (chances.mean(0) * sizes).sum() / chosen.size


def predict(params: Params, windows: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = normalised(params["embedding"][windows[:, :CONTEXT] + 256 * jnp.arange(CONTEXT)].sum(1))
    y, imbalance = mixture(params, x)
    return normalised(x + y) @ params["head"], imbalance


def loss(params: Params, windows: jax.Array, balance: float = 0.0) -> jax.Array:
    logits, imbalance = predict(params, windows)
    nats = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), windows[:, CONTEXT])
    return nats.mean() + balance * imbalance


def trained(params: Params, draw: Callable[[], np.ndarray], steps: int, rate: float) -> Params:
    """Trains dense weights, and the stored values of sparse ones."""
    values, sparsity = jaxsparse.split(params)
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    @jax.jit
    def step(values: Params, sparsity: Params, state: Any, windows: jax.Array) -> tuple[Params, Any]:
        gradient = jax.grad(
            lambda values: jaxsparse.rewrite(loss)(jaxsparse.merge(values, sparsity), windows, 0.01)
        )(values)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(values, updates), state

    state = optimizer.init(values)
    for _ in range(steps):
        values, state = step(values, sparsity, state, draw())
    return jaxsparse.merge(values, sparsity)


def milliseconds(params: Params, windows: np.ndarray) -> float:
    """The median time of a forward pass, in bfloat16 on a GPU."""
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    cast = {name: weight.astype(dtype) for name, weight in params.items()}
    run, times = functools.partial(jax.jit(jaxsparse.rewrite(predict)), cast, jnp.asarray(windows)), []
    for _ in range(21):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"experts": 8, "width": 128, "hidden": 512, "steps": 400}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    windows, random = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1), np.random.default_rng(0)
    seen, held_out = windows[:-8192], windows[-4096:]

    def draw() -> np.ndarray:
        return seen[random.integers(len(seen), size=256)]

    dense = trained(initial(jax.random.key(0), args.experts, args.width, args.hidden), draw, args.steps, 3e-3)
    options: dict[str, Any] = {
        "apply": loss,
        "data": [draw() for _ in range(32)],
        "where": lambda path: path in ("up", "down"),
    }
    pruned = jaxsparse.reformat_model(jaxsparse.prune_model(dense, "2:4", **options), **options)
    tuned = trained(pruned, draw, max(1, args.steps // 4), 3e-4)
    print(f"{'':20}held-out loss   MB of experts   ms for 16 tokens   for 1024")
    for name, params in {"dense": dense, "2:4": pruned, "2:4, trained on": tuned}.items():
        nats, size = (
            jax.jit(jaxsparse.rewrite(loss))(params, held_out),
            params["up"].nbytes + params["down"].nbytes,
        )
        few, many = (milliseconds(params, held_out[:tokens]) for tokens in (16, 1024))
        print(f"{name:20}{nats:13.3f}{size / 1e6:16.2f}{few:19.2f}{many:11.2f}")


if __name__ == "__main__":
    main()
