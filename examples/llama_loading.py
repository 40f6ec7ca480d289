"""Loads a Hugging Face checkpoint into the model of llama_model.py, with its pruned weights compressed."""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from llama_config import FUSED, Config
from llama_model import Llama

import jaxsparse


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
