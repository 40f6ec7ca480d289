"""What a pruned language model learns from: half the user's text, and half text sampled from the dense model.

A model that has seen only one kind of text stays good at that kind alone. Sampled text covers what else it knew.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from llama_model import Cache, Llama

WINDOW = 512  # tokens
CACHE_BYTES = 8 << 30  # the most for the keys and values of the windows that are sampled together


@jax.jit(static_argnums=2)
def _sampled(model: Llama, key: jax.Array, count: int) -> jax.Array:
    def step(
        carry: tuple[jax.Array, Cache], position: jax.Array
    ) -> tuple[tuple[jax.Array, Cache], jax.Array]:
        x, cache = model(carry[0][:, None], carry[1], position)
        logits = model.logits(x[:, 0]).astype(jnp.float32)
        return (jax.random.categorical(jax.random.fold_in(key, position), logits), cache), carry[0]

    first = jax.random.randint(jax.random.fold_in(key, WINDOW), (count,), 0, model.config.vocabulary)
    return jax.lax.scan(step, (first, model.empty_cache(count, WINDOW)), jnp.arange(WINDOW))[1].T


def sampled(model: Llama, count: int) -> np.ndarray:
    """At least `count` windows that the model writes, each from a random first token."""
    window_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(model.empty_cache(1, WINDOW)))
    rounds = min(count, -(-count * window_bytes // CACHE_BYTES))
    return np.concatenate([_sampled(model, jax.random.key(i), -(-count // rounds)) for i in range(rounds)])


def batches(text: np.ndarray, written: np.ndarray, size: int, seed: int) -> Iterator[np.ndarray]:
    """Endless batches of `size` windows, from the tokens of `text` and from the windows `written`, in turn.

    No later batch has a token of the first, so that one is fit to be held back. `text` may be empty.
    """
    random = np.random.default_rng(seed)
    of_text = size // 2 if len(text) else 0
    cut, taken = min(of_text * WINDOW, len(text) // 2), size - of_text

    def windows(tokens: np.ndarray) -> list[np.ndarray]:
        return [tokens[at : at + WINDOW] for at in random.integers(len(tokens) - WINDOW + 1, size=of_text)]

    yield np.stack([*(windows(text[:cut]) if of_text else ()), *written[:taken]])
    while True:
        for rows in random.permutation(np.arange(taken, len(written) // taken * taken)).reshape(-1, taken):
            yield np.stack([*(windows(text[cut:]) if of_text else ()), *written[rows]])
