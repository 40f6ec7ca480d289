"""From a torch checkpoint's tensors to the weights that its model computed with."""

import functools
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.interop.torch_files import Tensors, open_tensors
from jaxsparse._src.semi import layout
from jaxsparse._src.semi.matrix import keep_largest, overfull_groups

# Tensors that are not the weight that their name suggests. Loading them as they are would give a wrong model.
_REFUSED = {
    r"(^|\.)parametrizations\.\w+\.original\d*$": (
        "is a parametrization's input, such as a weight before pruning. Call the sparsifier's squash_mask() "
        "or torch.nn.utils.parametrize.remove_parametrizations before saving."
    ),
    r"\.(bitmask|weight_packed|qweight|weight_scale)$": (
        "belongs to a packed or quantised weight. Only dense weights with zeros can be loaded."
    ),
}


def load_torch(
    path: str | os.PathLike[str], *, compress: bool = True, device: Any = None
) -> dict[str, jax.Array | SparseMatrix]:
    """Reads the weights of a PyTorch checkpoint, a tensor at a time.

    Args:
        path: A safetensors file, a file from `torch.save`, or a Hugging Face folder of either. A pickle needs
            torch, and is read with `weights_only=True`.
        compress: Whether float matrices that are 2:4 along their input become `SemiSparse`.
        device: Where to put the weights, as for `jax.device_put`.

    Returns:
        The weights by their torch names, in their saved dtypes. Linear weights are `[out, in]`, as in torch.
    """
    path = Path(path).expanduser()
    tensors = _without_wrappers(open_tensors(path))
    for name in tensors:
        for pattern, reason in _REFUSED.items():
            if re.search(pattern, name):
                raise ValueError(f"{path}: {name!r} {reason}")
    weights: dict[str, jax.Array | SparseMatrix] = {}
    narrowed = []
    for name, read in _as_linear(_with_masks_applied(tensors, path)).items():
        saved = read()
        array = jax.device_put(saved, device)
        if array.dtype != saved.dtype and not np.array_equal(array, saved, equal_nan=True):
            narrowed.append(name)
        weights[name] = _compressed(array) if compress else array
    if narrowed:
        warnings.warn(
            f"{path}: {len(narrowed)} tensors, such as {narrowed[0]!r}, changed when cut from 64 to 32 bits. "
            "Set jax_enable_x64 to keep them whole.",
            stacklevel=2,
        )
    return weights


def _without_wrappers(tensors: Tensors) -> Tensors:
    """Drops what `torch.compile` puts into names, and `DataParallel` in front of them."""
    names = [re.sub(r"(^|(?<=\.))_orig_mod\.", "", name) for name in tensors]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return dict(zip(names, tensors.values(), strict=True)) if len(set(names)) == len(names) else tensors


def _with_masks_applied(tensors: Tensors, path: Path) -> Tensors:
    """Joins `torch.nn.utils.prune`'s pairs, and drops the masks of ASP, whose weights hold zeros already."""

    def masked(name: str) -> np.ndarray:
        original, mask = tensors[f"{name}_orig"](), tensors[f"{name}_mask"]()
        if original.shape != mask.shape:
            raise ValueError(f"{path}: {name!r} has shape {original.shape}, but its mask has {mask.shape}")
        return original * mask.astype(original.dtype)

    result: Tensors = {}
    for name, read in tensors.items():
        stem = name[: -len("_orig")]
        if name in (f"{stem}_orig", f"{stem}_mask") and {f"{stem}_orig", f"{stem}_mask"} <= tensors.keys():
            result[stem] = functools.partial(masked, stem)
        elif not re.search(r"__\w+_mma_(mask|pruned_p)$", name):
            result[name] = read
    return result


def _as_linear(tensors: Tensors) -> Tensors:
    """Transposes GPT-2's `Conv1D` weights, which are `[in, out]`. A `c_attn` gives them away by being wide."""
    attention = next((read() for name, read in tensors.items() if name.endswith("c_attn.weight")), None)
    if attention is None or attention.ndim != 2 or attention.shape[1] != 3 * attention.shape[0]:
        return tensors

    def transposed(read: Callable[[], np.ndarray]) -> np.ndarray:
        return read().T

    conv1d = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")
    return {
        name: functools.partial(transposed, read) if conv1d.search(name) else read
        for name, read in tensors.items()
    }


def _compressed(weight: jax.Array) -> jax.Array | SparseMatrix:
    """`weight[out, in]` as 2:4, if that is exact and smaller. A matrix of zeros is untrained, not pruned."""
    if weight.ndim != 2 or not jnp.issubdtype(weight.dtype, jnp.floating):
        return weight
    size = weight.dtype.itemsize
    if layout.words(weight.shape[1]) * (8 * size + 2) >= weight.shape[1] * size or not _is_pruned(weight):
        return weight
    return keep_largest(weight.T).T


@jax.jit
def _is_pruned(weight: jax.Array) -> jax.Array:
    return ~overfull_groups(weight.T).any() & (weight != 0).any()
