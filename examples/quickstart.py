"""Runs a model that was trained and pruned in torch (see train_waves.py) on jaxsparse's 2:4 kernels."""

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxsparse

HERE = Path(__file__).parent


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = jaxsparse.SemiSparseDense(256, activation="relu", param_dtype=x.dtype, name="fc1")(x)
        x = jaxsparse.SemiSparseDense(256, activation="relu", param_dtype=x.dtype, name="fc2")(x)
        return nn.Dense(4, param_dtype=x.dtype, name="head")(x)


def run_the_checkpoint() -> None:
    weights = jaxsparse.load_torch(HERE / "waves.safetensors")
    test = jaxsparse.load_torch(HERE / "waves_test.safetensors", compress=False)
    print("fc2.weight loads as", weights["fc2.weight"])

    model = Classifier()
    variables = jaxsparse.to_flax(weights, jax.eval_shape(model.init, jax.random.key(0), test["inputs"]))
    logits = jax.jit(model.apply)(variables, test["inputs"])

    same = int((logits.argmax(1) == test["logits"].argmax(1)).sum())
    print(f"{same} of {len(logits)} predictions equal torch's")
    if same < len(logits):
        raise SystemExit("the predictions differ")


def microseconds(fn: Callable[..., jax.Array], x: jax.Array, layers: list[Any], calls: int = 5) -> float:
    """Per call of `x = fn(x, layers)`, with the next one dispatched while the last runs."""
    x, times = x.copy(), []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(calls):
            x = fn(x, layers)
        x.block_until_ready()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[1:]) / calls


def compare_with_dense(width: int = 4096) -> None:
    """That model is too small to time, so this takes layers as wide as a language model's."""
    on_cpu = jax.default_backend() == "cpu"
    dtype, count, passes = (jnp.float32, 3, 1) if on_cpu else (jnp.bfloat16, 16, 8)
    # Pruning keeps 86% of the variance, so this scale keeps the activations steady from layer to layer.
    initializer = jax.jit(nn.initializers.variance_scaling(1.16, "fan_in", "normal"), static_argnums=(1, 2))
    sparse = [jaxsparse.prune(initializer(jax.random.key(i), (width, width), dtype)) for i in range(count)]
    dense = [w.to_dense() for w in sparse]

    @functools.partial(jax.jit, donate_argnums=0)
    def forward(x: jax.Array, layers: list[Any]) -> jax.Array:
        for w in layers * passes:
            x = x @ w
        return x

    print(f"\nOne {width} x {width} {dense[0].dtype} layer on {jax.devices()[0].device_kind}:")
    print(f"{'':12}{'dense':>12}{'2:4':>12}{'gain':>8}")
    rows = [("memory", "MB", dense[0].nbytes / 1e6, sparse[0].nbytes / 1e6)]
    for tokens in 1, 64 if on_cpu else 2048:
        x = jax.random.normal(jax.random.key(0), (tokens, width), dtype)
        times = (microseconds(forward, x, layers) / (count * passes) for layers in (dense, sparse))
        rows.append((f"{tokens} token{'s' * (tokens > 1)}", "us", *times))
    for name, unit, theirs, ours in rows:
        print(f"{name:12}{theirs:9.1f} {unit}{ours:9.1f} {unit}{theirs / ours:7.2f}x")


if __name__ == "__main__":
    run_the_checkpoint()
    compare_with_dense()
