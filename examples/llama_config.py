"""The sizes and options of a Llama-like model, and how Hugging Face's config.json gives them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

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
    # Gemma has GELU, scaled embeddings, norms after each half of a layer, and their scales less one.
    gemma: bool = False
    fused: bool = True  # which is faster, but would have pruning rank weights of different scales together
    mesh: jax.sharding.Mesh | None = None  # for tensor parallelism, with one Auto axis called "model"

    @classmethod
    def read(cls, hub: Mapping[str, Any]) -> "Config":
        """From the contents of a Hugging Face config.json."""
        family, activation = hub.get("model_type"), hub.get("hidden_activation") or hub.get("hidden_act")
        gemma = family in GEMMAS
        usual = "gelu_pytorch_tanh" if gemma else "silu"
        if family not in (*FAMILIES, *GEMMAS) or activation not in (None, usual):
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
        biased = ["qkv_proj"] if family == "qwen2" else []
        if hub.get("attention_bias"):
            biased = ["qkv_proj", "o_proj"]
        if hub.get("mlp_bias"):
            biased += ["gate_up_proj", "down_proj"]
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
            biased=tuple(biased),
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
