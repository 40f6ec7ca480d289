"""A Llama that is written as many JAX models are: einsums on a dictionary of stacked weights, in a scan."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Params = dict[str, Any]
Cache = tuple[jax.Array, jax.Array]  # keys and values, [layers, batch, length, heads, width]


class Sizes(NamedTuple):
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    dtype: Any = jnp.bfloat16

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def empty_cache(self, length: int) -> Cache:
        shape = self.layers, 1, length, self.kv_heads, self.head_width
        return jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)

    def random_params(self) -> Params:
        keys = iter(jax.random.split(jax.random.key(0), 6))

        def normal(inputs: int, *shape: int) -> jax.Array:
            return jax.jit(lambda key: jax.random.normal(key, shape, self.dtype) / inputs**0.5)(next(keys))

        count, width, hidden = self[:3]
        layers = {
            "qkv": normal(width, count, width, self.heads + 2 * self.kv_heads, self.head_width),
            "out": normal(width, count, self.heads, self.head_width, width),
            "gate_up": normal(width, count, width, 2, hidden),
            "down": normal(hidden, count, hidden, width),
            "gains": jnp.ones((count, 2, width), self.dtype),
        }
        return {
            "table": normal(1, self.vocabulary, width),
            "layers": layers,
            "head": normal(width, width, self.vocabulary),
        }


def normalised(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def rotated(x: jax.Array, positions: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 5e5 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def hidden(
    params: Params, tokens: jax.Array, cache: Cache, start: Any = None, unroll: bool = False
) -> tuple[jax.Array, Cache]:
    """The last layer's output for `tokens[1, count]`, which follow `start` cached ones (None: a new text)."""
    first, kv_heads = 0 if start is None else start, cache[0].shape[-2]
    positions = first + jnp.arange(tokens.shape[1])

    def layer(carry: tuple[jax.Array, Cache], at: tuple[jax.Array, Params]) -> tuple[Any, None]:
        (x, cache), (i, w) = carry, at
        qkv = jnp.einsum("btd,dnh->btnh", normalised(x) * w["gains"][0], w["qkv"])
        q, k, v = jnp.split(qkv, [qkv.shape[2] - 2 * kv_heads, qkv.shape[2] - kv_heads], 2)
        q, k = rotated(q, positions), rotated(k, positions)
        cache = tuple(
            jax.lax.dynamic_update_slice(old, new[None], (i, 0, first, 0, 0))
            for old, new in zip(cache, (k, v), strict=True)
        )
        if start is None:
            fused = "cudnn" if jax.default_backend() == "gpu" else None
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=fused)
        else:
            seen = jnp.arange(cache[0].shape[2]) <= positions[:, None]
            mixed = jax.nn.dot_product_attention(q, cache[0][i], cache[1][i], mask=seen)
        x += jnp.einsum("btnh,nhd->btd", mixed, w["out"])
        both = jnp.einsum("btd,dgf->btgf", normalised(x) * w["gains"][1], w["gate_up"])
        return (
            x + jnp.einsum("btf,fd->btd", jax.nn.silu(both[:, :, 0]) * both[:, :, 1], w["down"]),
            cache,
        ), None

    carry, count = (params["table"][tokens], cache), len(cache[0])
    if not unroll:
        return jax.lax.scan(layer, carry, (jnp.arange(count), params["layers"]))[0]
    for i in range(count):
        carry, _ = layer(carry, (i, {name: stack[i] for name, stack in params["layers"].items()}))
    return carry


def next_token(params: Params, x: jax.Array) -> jax.Array:
    return jnp.einsum("bd,dv->bv", normalised(x[:, -1]), params["head"]).argmax(-1)


def prefill(params: Params, prompt: jax.Array, cache: Cache, unroll: bool = False) -> tuple[jax.Array, Cache]:
    x, cache = hidden(params, prompt, cache, unroll=unroll)
    return next_token(params, x), cache


def decode(params: Params, token: jax.Array, cache: Cache, start: int, steps: int) -> tuple[jax.Array, Cache]:
    def step(carry: tuple[jax.Array, Cache], position: jax.Array) -> tuple[Any, None]:
        x, cache = hidden(params, carry[0][:, None], carry[1], position)
        return (next_token(params, x), cache), None

    return jax.lax.scan(step, (token, cache), start + jnp.arange(steps))[0]
