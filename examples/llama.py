"""Runs a Llama, Mistral, Qwen or Gemma checkpoint in Flax NNX with a KV cache, and pruned weights on our kernels.

    python examples/llama.py HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

Needs the [llama] extra. The model is written with stock layers: `to_flax` swaps in a sparse one for each sparse weight.
With --devices, each device holds a share of the heads and of the hidden features (tensor parallelism).
"""

import argparse
import contextlib
import dataclasses
import datetime
import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tokenizing import Tokenizer

import jaxsparse

Cache = list[tuple[jax.Array, jax.Array]]  # each layer's keys and values, as `Block.empty_cache` has them
Linear = Callable[..., nnx.Module]

FAMILIES, GEMMAS = ("llama", "mistral", "qwen2", "qwen3"), ("gemma2", "gemma3_text")
# Projections of one input run as one wider product.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    frequencies: tuple[float, ...]  # of the rotary embedding, one for each pair of a head's features
    epsilon: float = 1e-5
    tied: bool = False
    biased: tuple[str, ...] = ()  # the projections that have a bias
    windows: tuple[int | None, ...] = ()  # how many keys a query sees in each layer, if not all
    local_frequencies: tuple[float, ...] = ()  # in the layers that have a window, if they differ
    query_scale: float | None = None
    attention_cap: float | None = None
    logits_cap: float | None = None
    normed_heads: bool = False  # queries and keys have a norm of their own
    gemma: bool = (
        False  # it has GELU, scaled embeddings, norms after each half of a layer, and their scales less one
    )
    fused: bool = True  # which is faster, but would have pruning rank weights of different scales together
    mesh: jax.sharding.Mesh | None = None  # for tensor parallelism, with one Auto axis called "model"

    @classmethod
    def read(cls, hub: Mapping[str, Any]) -> "Config":
        """From the contents of a Hugging Face config.json."""
        family, activation = hub.get("model_type"), hub.get("hidden_activation") or hub.get("hidden_act")
        gemma = family in GEMMAS
        if family not in (*FAMILIES, *GEMMAS) or activation not in (
            None,
            "gelu_pytorch_tanh" if gemma else "silu",
        ):
            raise ValueError(
                f"this example runs {', '.join((*FAMILIES, *GEMMAS))} with their usual activations, "
                f"not {family} with {activation}"
            )
        if hub.get("use_bidirectional_attention"):
            raise ValueError("this example has only causal attention")
        heads = hub["num_attention_heads"]
        head_dim = hub.get("head_dim") or hub["hidden_size"] // heads
        given = hub.get("rope_parameters") or hub.get("rope_scaling") or {}
        rope = {"rope_theta": hub.get("rope_theta", 1e4)} | given.get("full_attention", given)
        local = (
            given.get("sliding_attention", {"rope_theta": hub.get("rope_local_base_freq", 1e4)})
            if family == "gemma3_text"
            else rope
        )
        biased = (
            ("qkv_proj", "o_proj")
            if hub.get("attention_bias")
            else ("qkv_proj",)
            if family == "qwen2"
            else ()
        )
        return cls(
            vocabulary=hub["vocab_size"],
            width=hub["hidden_size"],
            hidden=hub["intermediate_size"],
            layers=hub["num_hidden_layers"],
            heads=heads,
            kv_heads=hub.get("num_key_value_heads") or heads,
            frequencies=rotary_frequencies(head_dim, rope),
            epsilon=hub["rms_norm_eps"],
            tied=hub.get("tie_word_embeddings", gemma),
            biased=biased + (("gate_up_proj", "down_proj") if hub.get("mlp_bias") else ()),
            windows=windows_of(hub),
            local_frequencies=rotary_frequencies(head_dim, local),
            query_scale=hub["query_pre_attn_scalar"] ** -0.5 if gemma else None,
            attention_cap=hub.get("attn_logit_softcapping"),
            logits_cap=hub.get("final_logit_softcapping"),
            normed_heads=family in ("qwen3", "gemma3_text"),
            gemma=gemma,
        )

    def __post_init__(self) -> None:
        if self.mesh and (self.kv_heads % self.mesh.size or self.hidden % self.mesh.size):
            raise ValueError(
                f"{self.mesh.size} devices cannot share {self.kv_heads} key heads and {self.hidden} hidden features"
            )

    @property
    def head_dim(self) -> int:
        return 2 * len(self.frequencies)

    def annotations(self, name: str) -> dict[str, Any]:
        """A projection that widens is cut by output, and the next by input, so that the pair takes one sum."""
        if self.mesh is None:
            return {}
        spec = (None, "model") if name in FUSED else ("model", None)
        return {"kernel_metadata": {"out_sharding": spec}, "bias_metadata": {"out_sharding": spec[1:]}}


def windows_of(hub: Mapping[str, Any]) -> tuple[int | None, ...]:
    """Older files have no `layer_types`, and each family then has a rule of its own."""
    family, layers = hub["model_type"], range(hub["num_hidden_layers"])
    if hub.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in hub["layer_types"]]
    elif family in GEMMAS:
        slides = [
            (i + 1) % hub.get("sliding_window_pattern", 2 if family == "gemma2" else 6) > 0 for i in layers
        ]
    else:
        slides = [
            family == "mistral" or (hub.get("use_sliding_window") and i >= hub["max_window_layers"])
            for i in layers
        ]
    return tuple(hub.get("sliding_window") if flag else None for flag in slides)


def rotary_frequencies(head_dim: int, rope: Mapping[str, Any]) -> tuple[float, ...]:
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":  # slows the waves that the original context saw few turns of
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        frequencies *= np.interp(
            turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
        )
    elif kind != "default":
        raise ValueError(f"this example has no {kind!r} rotary scaling")
    return tuple(frequencies.tolist())


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Turns `x[batch, tokens, heads, head_dim]` by `angles[tokens, head_dim / 2]`."""
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def attend_causally(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Runs on cuDNN if that takes these operands on this GPU, which JAX checks while tracing, and else on XLA."""
    attend = functools.partial(jax.nn.dot_product_attention, q, k, v, is_causal=True)
    if jax.default_backend() == "gpu" and q.dtype.itemsize == 2 and q.shape[1] % 64 == 0:
        with contextlib.suppress(
            NotImplementedError, RuntimeError
        ):  # for the head size, the GPU or cuDNN's version
            return attend(implementation="cudnn")
    return attend()


def attend_to_cache(q: jax.Array, keys: jax.Array, values: jax.Array, positions: jax.Array) -> jax.Array:
    batch, tokens, _, head_dim = q.shape
    q = q.reshape(batch, tokens, keys.shape[1], -1, head_dim)
    scores = jnp.einsum("bthgd,bhsd->bhtgs", q, keys, preferred_element_type=jnp.float32) / math.sqrt(
        head_dim
    )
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
            return attend_causally(q, k, v) if start is None else attend_to_cache(
                q, *cache, start + jnp.arange(q.shape[1])
            ), cache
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
            return x + self.post_feedforward_layernorm(
                self.feed_forward(self.pre_feedforward_layernorm(x))
            ), cache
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


def has_scales_by_output(weight: Any) -> bool:
    if not isinstance(weight, jaxsparse.Quantized):
        return False
    return weight.scale.shape[1] == -(-weight.shape[1] // (weight.group_size or weight.shape[1]))


def join_outputs(parts: Sequence[Any]) -> Any:
    """Joins torch weights `[out, in]`, or biases, along `out`. That is the last axis of both 2:4 leaves."""
    if (
        all(map(has_scales_by_output, parts))
        and len({(part.code_dtype, part.group_size) for part in parts}) == 1
    ):
        matrix = join_outputs([part.matrix for part in parts])
        if isinstance(matrix, jaxsparse.SparseMatrix):
            scales = [jnp.broadcast_to(part.scale, (part.shape[0], part.scale.shape[1])) for part in parts]
            return parts[0].with_matrix(matrix, jnp.concatenate(scales))
    if all(isinstance(part, jaxsparse.SemiSparse) and part.pattern.transposed for part in parts):
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, -1), *parts)
    dense = jnp.concatenate(
        [part.to_dense() if isinstance(part, jaxsparse.SparseMatrix) else part for part in parts]
    )
    if any(isinstance(getattr(part, "matrix", part), jaxsparse.Bitmap) for part in parts):
        return jaxsparse.Bitmap.from_dense(dense, axis=-1)
    return dense


def own_name(config: Config, name: str) -> str | None:
    """What the model calls a tensor of the checkpoint, or None if it has no use for it."""
    if name.endswith("inv_freq") or (config.tied and name == "lm_head.weight"):
        return None
    for whole, parts in FUSED.items():
        name = re.sub(rf"\.({'|'.join(parts)})\.", rf".{whole}.\1.", name)
    return re.sub(r"^model\.|self_attn\.|mlp\.", "", name)


def load(folder: Path, dtype: Any, prune: bool = False, fused: bool = True, devices: int = 1) -> Llama:
    if not 1 <= devices <= jax.device_count():
        raise ValueError(f"it cannot run on {devices} devices, since JAX has {jax.device_count()}")
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "model") if devices > 1 else None
    fused = fused and not mesh  # an even cut of joined projections would mix queries with keys
    config = Config.read(json.loads((folder / "config.json").read_bytes()))
    config = dataclasses.replace(config, fused=fused, mesh=mesh)
    weights = jaxsparse.load_torch(folder, device=mesh and jax.devices("cpu")[0])
    for name in list(weights):
        if prune and name.endswith("_proj.weight") and isinstance(weights[name], jax.Array):
            weights[name] = jaxsparse.prune(weights[name].T).T
    for whole, parts in FUSED.items() if fused else ():
        for name in [name for name in weights if f".{parts[0]}." in name]:
            found = [weights.pop(name.replace(parts[0], part)) for part in parts]
            weights[name.replace(parts[0], whole)] = join_outputs(found)

    def make() -> Llama:
        return Llama(config, dtype, rngs=nnx.Rngs(0))

    like = nnx.merge(*nnx.get_abstract_model(make, mesh)) if mesh else nnx.eval_shape(make)
    return jaxsparse.to_flax(weights, like, rename=functools.partial(own_name, config))


def find(name: str) -> Path:
    """A folder as it is, or a hub model's files."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def as_chat(folder: Path, text: str) -> str | None:
    """`text` as a user's turn, if the model has a chat template."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    settings, file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
    if not isinstance(template, str):
        return None
    special = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        messages=[{"role": "user", "content": text}],
        add_generation_prompt=True,
        strftime_now=datetime.date.today().strftime,
        **special,
    )


def answer(model: Llama, folder: Path, tokenizer: Tokenizer, question: str, limit: int) -> None:
    """Prints up to `limit` tokens as they come."""
    chat = as_chat(folder, question)
    prompt = tokenizer.encode(chat or question, add_special_tokens=chat is None)
    if not prompt:
        raise ValueError("the prompt is empty")
    ends = (read_json(folder / "config.json") | read_json(folder / "generation_config.json")).get(
        "eos_token_id"
    )
    text_of = tokenizer.decoder()
    for token in generate(model, prompt, limit):
        if token in np.atleast_1d(ends):
            break
        print(text_of(token), end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="default: float32 on a CPU, else bfloat16"
    )
    parser.add_argument(
        "--prune", action="store_true", help="prune dense weights by magnitude, which costs much accuracy"
    )
    parser.add_argument("--devices", type=int, default=1, help="how many share each layer")
    args = parser.parse_args()
    try:
        folder = find(args.model)
        model = load(
            folder,
            jnp.dtype(args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")),
            args.prune,
            devices=args.devices,
        )
        tokenizer = Tokenizer(folder)
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot load {args.model}: {error}\n")
    sparse = sum(hasattr(node, "matrix") for _, node in nnx.iter_modules(model))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    print(f"{sparse} layers are sparse; the weights take {size / 1e6:.0f} MB\n")

    try:
        answer(model, folder, tokenizer, args.prompt, args.tokens)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
