"""Small models of each kind that prune_model and reformat_model take, written with no thought of jaxsparse."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from helpers import normal

import jaxsparse

WIDTH = 32


def correlated(tokens, features, seed=0):
    """Inputs with a few strong directions and uneven scales, as in trained models."""
    mixed = normal((tokens, features // 4 + 1), seed=seed) @ normal((features // 4 + 1, features), seed=99)
    return (mixed / 3 + normal((tokens, features), seed=seed + 1) / 2) * np.exp(
        normal((features,), seed=98) / 2
    )


X = correlated(96, WIDTH).reshape(8, 12, WIDTH)


class Block(nnx.Module):
    def __init__(self, rngs):
        biased = {"bias_init": nnx.initializers.normal(), "rngs": rngs}
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, **biased)
        self.up, self.down = nnx.Linear(WIDTH, 64, **biased), nnx.Linear(64, WIDTH, **biased)

    def __call__(self, x):
        x += self.attention(self.norm(x))
        return x + self.down(jax.nn.gelu(self.up(x)))


class Transformer(nnx.Module):
    def __init__(self, depth=2):
        rngs = nnx.Rngs(0)
        self.positions = nnx.Embed(12, WIDTH, rngs=rngs)
        self.layers = nnx.List(Block(rngs) for _ in range(depth))

    def __call__(self, x):
        x += self.positions(jnp.arange(x.shape[-2]))
        for layer in self.layers:
            x = layer(x)
        return x


class Scanned(nnx.Module):
    def __init__(self, blocks):
        self.layers = jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(2, bias_init=nn.initializers.normal())(nn.LayerNorm()(x))
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(64, kernel_init=boxed)(x))), None


class LinenTransformer(nn.Module):
    scanned: bool = False

    @nn.compact
    def __call__(self, x):
        x += nn.Embed(12, WIDTH)(jnp.arange(x.shape[-2])) + self.param(
            "token", nn.initializers.ones, (1, 1, WIDTH)
        )
        if not self.scanned:
            return LinenBlock()(x)[0]
        options = {"split_rngs": {"params": True}, "length": 2, "metadata_params": {nn.PARTITION_NAME: None}}
        return nn.scan(nn.remat(LinenBlock), variable_axes={"params": 0}, **options)(name="layers")(x, None)[
            0
        ]


def linen_axes(path, kernel):
    batch = int(path.startswith("layers/"))
    return (batch, 1, 1) if "Dense" in path else (batch, 2, 1) if "/out/" in path else (batch, 1, 2)


def plain(params, x):
    x = jnp.tanh((x + params["pos_embed"]) @ params["w"] + params["b"])
    return jax.lax.scan(
        lambda x, layer: (x + jnp.tanh(x @ layer["w1"] + layer["b1"]), None), x, params["stack"]
    )[0]


class Case(NamedTuple):
    model: Any
    run: Callable
    kernels: int
    options: dict


def case(kind):
    if kind in ("nnx", "nnx scan"):
        model = Transformer()
        return Case(*((model, _call, 12) if kind == "nnx" else (Scanned(model.layers), _call, 6)), {})
    if kind == "plain":
        stack = {"w1": normal((3, WIDTH, WIDTH)) / 6, "b1": normal((3, WIDTH))}
        params = {"pos_embed": normal((12, WIDTH)), "w": normal((WIDTH, WIDTH)) / 6, "b": normal((WIDTH,))}
        return Case(jax.device_put(params | {"stack": stack}), plain, 2, {})
    module = LinenTransformer(scanned=kind == "linen scan")

    def run(variables, x):
        with jaxsparse.intercept():
            return module.apply(variables, x)

    return Case(jax.jit(module.init)(jax.random.key(0), X), run, 6, {"axes": linen_axes})


def _call(model, x):
    return model(x)


KINDS = ["nnx", "nnx scan", "linen", "linen scan", "plain"]
