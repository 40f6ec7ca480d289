"""A Llama-like model in stock NNX layers, with a KV cache and greedy decoding."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from llama_config import FUSED, Config

import jaxsparse

Cache = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values, as `Block.empty_cache` has them
Linear = Callable[..., nnx.Module]


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns `x[batch, tokens, heads, head_dim]` by `angles[tokens, head_dim / 2]`."""
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def attend_causally(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Runs on cuDNN if that takes these operands on this GPU, which JAX checks while tracing, and else on XLA."""
    attend = functools.partial(jax.nn.dot_product_attention, q, k, v, is_causal=True)
    if jax.default_backend() == "gpu" and q.dtype.itemsize == 2 and q.shape[1] % 64 == 0:
        # It may refuse the head size, the GPU or cuDNN's version.
        with contextlib.suppress(NotImplementedError, RuntimeError):
            return attend(implementation="cudnn")
    return attend()


def attend_to_cache(q: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array) -> jax.Array:
    batch, tokens, _, head_dim = q.shape
    q = q.reshape(batch, tokens, keys.shape[1], -1, head_dim)
    scores = jnp.einsum("bthgd,bhsd->bhtgs", q, keys, preferred_element_type=jnp.float32)
    scores /= math.sqrt(head_dim)
    seen = jnp.arange(keys.shape[2]) <= positions[:, None, None]
    weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf)).astype(q.dtype)
    return jnp.einsum("bhtgs,bhsd->bthgd", weights, values)


class ShiftedNorm(nnx.RMSNorm):
    """Gemma's, whose stored scale is one less than the one that it applies."""

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return (normed * (1 + self.scale[...].astype(jnp.float32))).astype(x.dtype)  # type: ignore[index]


def norm(config: Config, features: int, dtype: Any, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return (ShiftedNorm if config.gemma else nnx.RMSNorm)(
        features, epsilon=config.epsilon, param_dtype=dtype, rngs=rngs
    )


class Separate(nnx.Module):
    """Projections of one input, side by side."""

    def __init__(self, parts: Mapping[str, nnx.Module]) -> None:
        self.names = tuple(parts)
        for name, part in parts.items():
            setattr(self, name, part)


def project(layer: Any, x: jax.Array, ends: Sequence[int]) -> list[jax.Array]:
    """Each projection of `x`, whether they are separate, or fused and meet at `ends`."""
    if isinstance(layer, Separate):
        return [getattr(layer, name)(x) for name in layer.names]
    return jnp.split(layer(x), ends, -1)


class Block(nnx.Module):
    def __init__(
        self, config: Config, dtype: Any, linear: Linear, rngs: nnx.Rngs, window: int | None = None
    ) -> None:
        def projection(name: str, inputs: int, *outputs: int) -> nnx.Module:
            make = functools.partial(
                linear,
                inputs,
                use_bias=name in config.biased,
                param_dtype=dtype,
                rngs=rngs,
                **config.annotations(name),
            )
            if config.fused or name not in FUSED:
                return make(sum(outputs))
            return Separate(dict(zip(FUSED[name], map(make, outputs), strict=True)))

        self.config, self.window = config, window
        for name in "input", "post_attention", *("pre_feedforward", "post_feedforward") * config.gemma:
            setattr(self, f"{name}_layernorm", norm(config, config.width, dtype, rngs))
        if config.normed_heads:
            self.q_norm, self.k_norm = (norm(config, config.head_dim, dtype, rngs) for _ in range(2))
        # Plain attention is left to cuDNN and XLA, so that a dense and a pruned model differ only in their weights.
        self.is_plain = not (window or config.attention_cap or config.query_scale)
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.qkv_proj = projection("qkv_proj", config.width, queries, keys, keys)
        self.o_proj = projection("o_proj", queries, config.width)
        self.gate_up_proj = projection("gate_up_proj", config.width, config.hidden, config.hidden)
        self.down_proj = projection("down_proj", config.hidden, config.width)

    def empty_cache(self, batch: int, length: int, dtype: Any) -> tuple[jax.Array, jax.Array]:
        """Heads come before tokens for XLA's attention, and after them for ours."""
        config, shape, spec = self.config, [batch, length, self.config.head_dim], [None, None]
        shape.insert(2 - self.is_plain, config.kv_heads)
        by_head = config.mesh and jax.NamedSharding(config.mesh, jax.P(*spec[self.is_plain :], "model"))
        return jnp.zeros(shape, dtype, device=by_head), jnp.zeros(shape, dtype, device=by_head)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: Any, start: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        """Writes the new keys and values into the cache, and attends to all so far."""
        config, first = self.config, 0 if start is None else start
        if self.is_plain:
            cache = tuple(
                jax.lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, 2), first, 2)
                for old, new in zip(cache, (k, v), strict=True)
            )
            if start is None:
                return attend_causally(q, k, v), cache
            return attend_to_cache(q, *cache, start + jnp.arange(q.shape[1])), cache
        cache = tuple(
            jax.lax.dynamic_update_slice_in_dim(old, new, first, 1)
            for old, new in zip(cache, (k, v), strict=True)
        )
        k, v = (k, v) if start is None else cache
        length = k.shape[1]
        mask = jaxsparse.AttentionMask.window((length, length), (self.window or length) - 1, 0)
        options = {
            "scale": config.query_scale,
            "logits_soft_cap": config.attention_cap,
            "query_offset": start,
        }
        return jaxsparse.attention(q, k, v, mask, **options), cache

    def __call__(
        self, x: jax.Array, cache: tuple[jax.Array, jax.Array], start: jax.Array | None
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        config, (batch, tokens, _) = self.config, x.shape
        positions = jnp.arange(tokens) + (0 if start is None else start)
        angles = positions[:, None] * jnp.array(
            config.local_frequencies if self.window else config.frequencies
        )
        ends = [config.heads * config.head_dim, (config.heads + config.kv_heads) * config.head_dim]
        qkv = project(self.qkv_proj, self.input_layernorm(x), ends)
        q, k, v = (part.reshape(batch, tokens, -1, config.head_dim) for part in qkv)
        if config.normed_heads:
            q, k = self.q_norm(q), self.k_norm(k)
        attended, cache = self.attend(rotate(q, angles), rotate(k, angles), v, cache, start)
        y = self.o_proj(attended.reshape(batch, tokens, -1))
        if config.gemma:
            x += self.post_attention_layernorm(y)
            y = self.feed_forward(self.pre_feedforward_layernorm(x))
            return x + self.post_feedforward_layernorm(y), cache
        x += y
        return x + self.feed_forward(self.post_attention_layernorm(x)), cache

    def feed_forward(self, x: jax.Array) -> jax.Array:
        gate, up = project(self.gate_up_proj, x, [self.config.hidden])
        return self.down_proj((jax.nn.gelu if self.config.gemma else jax.nn.silu)(gate) * up)


class Llama(nnx.Module):
    def __init__(self, config: Config, dtype: Any, linear: Linear = nnx.Linear, *, rngs: nnx.Rngs) -> None:
        self.config, self.dtype = config, dtype
        self.embed_tokens = nnx.Embed(config.vocabulary, config.width, param_dtype=dtype, rngs=rngs)
        self.layers = nnx.List(
            Block(config, dtype, linear, rngs, window) for window in config.windows or [None] * config.layers
        )
        self.norm = norm(config, config.width, dtype, rngs)
        if not config.tied:
            self.lm_head = nnx.Linear(
                config.width, config.vocabulary, use_bias=False, param_dtype=dtype, rngs=rngs
            )

    def empty_cache(self, batch: int, length: int) -> Cache:
        return [layer.empty_cache(batch, length, self.dtype) for layer in self.layers]

    def __call__(
        self, tokens: jax.Array, cache: Cache, start: jax.Array | None = None
    ) -> tuple[jax.Array, Cache]:
        """The last layer's output for `tokens[batch, count]`, which follow `start` cached ones (None: a new text)."""
        x, updated = self.embed_tokens(tokens), []
        if self.config.gemma:
            x *= self.config.width**0.5
        for layer, old in zip(self.layers, cache, strict=True):
            x, new = layer(x, old, start)
            updated.append(new)
        return x, updated

    def logits(self, x: jax.Array) -> jax.Array:
        logits = self.embed_tokens.attend(self.norm(x)) if self.config.tied else self.lm_head(self.norm(x))
        return cap * jnp.tanh(logits / cap) if (cap := self.config.logits_cap) else logits


@functools.partial(jax.jit, donate_argnames="cache")
def prefill(model: Llama, prompt: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    """The likeliest next token of each `prompt[batch, count]`."""
    x, cache = model(prompt, cache)
    return model.logits(x[:, -1]).argmax(-1), cache


@functools.partial(jax.jit, static_argnames="steps", donate_argnames="cache")
def decode(model: Llama, token: jax.Array, cache: Cache, start: int, steps: int) -> tuple[jax.Array, Cache]:
    """The `[steps, batch]` likeliest tokens after `token[batch]`, which stands at position `start`."""

    def step(
        carry: tuple[jax.Array, Cache], position: jax.Array
    ) -> tuple[tuple[jax.Array, Cache], jax.Array]:
        x, cache = model(carry[0][:, None], carry[1], position)
        token = model.logits(x[:, 0]).argmax(-1)
        return (token, cache), token

    (_, cache), tokens = jax.lax.scan(step, (token, cache), start + jnp.arange(steps))
    return tokens, cache


def generate(model: Llama, prompt: Sequence[int], limit: int, chunk: int = 16) -> Iterator[int]:
    """Yields up to `limit` tokens greedily, decoding `chunk` of them a call."""
    token, cache = prefill(model, jnp.array([prompt]), model.empty_cache(1, len(prompt) + limit + chunk))
    tokens, done = token[None], 0
    while True:
        yield from tokens[: limit - done, 0].tolist()
        done += len(tokens)
        if done >= limit:
            return
        tokens, cache = decode(model, tokens[-1], cache, len(prompt) + done - 1, chunk)
