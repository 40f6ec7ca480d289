"""Finds the tensors in a torch checkpoint: a safetensors file, a pickle, or a folder of either."""

import functools
import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

Tensors = dict[str, Callable[[], np.ndarray]]  # each is read when called

_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model")
_FOLDER_ENTRIES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)


def open_tensors(path: Path) -> Tensors:
    """Goes by a file's contents, since its ending means nothing."""
    if path.is_dir():
        return open_tensors(_entry_of(path))
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.")
    if start[8:9] == b"{" and not any(start[4:8]):
        return _open_safetensors(path)
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return _open_pickle(path, zipped=start.startswith(b"PK"))
    if path.name.endswith(".index.json"):
        return _open_shards(path)
    raise ValueError(
        f"{path} is {'neither a safetensors file nor one from torch.save' if start else 'empty'}"
    )


def _entry_of(folder: Path) -> Path:
    entries = [folder / name for name in _FOLDER_ENTRIES if (folder / name).exists()][:1]
    entries = entries or sorted(folder.glob("*.safetensors"))
    if len(entries) != 1:
        raise ValueError(
            f"{folder} holds none of {', '.join(_FOLDER_ENTRIES)}. Name the checkpoint file itself."
        )
    return entries[0]


def _open_shards(index: Path) -> Tensors:
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{index} is no index of shards with a weight_map: {error!r}") from None
    tensors: Tensors = {}
    for name in dict.fromkeys(files.values()):
        if not isinstance(name, str) or Path(name).name != name or name.endswith(".json"):
            raise ValueError(f"{index} lists {name!r}, which is not the name of a shard beside it")
        if not (index.parent / name).is_file():
            raise FileNotFoundError(f"{index} lists the shard {name!r}, which is missing")
        shard = open_tensors(index.parent / name)
        tensors |= {key: read for key, read in shard.items() if files.get(key, name) == name}
    if missing := [key for key in files if key not in tensors]:
        raise ValueError(f"{index} puts {missing[0]!r} in {files[missing[0]]!r}, which does not hold it")
    return tensors


def _open_safetensors(path: Path) -> Tensors:
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is a damaged or truncated safetensors file: {error}") from None

    def read(key: str) -> np.ndarray:
        dtype = file.get_slice(key).get_dtype()
        if dtype.startswith(("F8_", "F6_", "F4")):
            raise ValueError(f"{path}: {key!r} is {dtype}, and quantised weights cannot be loaded")
        return file.get_tensor(key)

    keys = set(file.keys())
    tensors: Tensors = {key: functools.partial(read, key) for key in sorted(keys)}
    # safetensors.torch.save_model keeps one of several tied names, and notes the others.
    return {name: tensors[kept] for name, kept in (file.metadata() or {}).items() if kept in keys} | tensors


def _open_pickle(path: Path, zipped: bool) -> Tensors:
    try:
        import torch
    except ImportError:
        raise ImportError(
            f"{path} is a pickle, and reading it needs torch: install jaxsparse's [torch] extra"
        ) from None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        listed = f" ({', '.join(sorted(names))})" if names else ""
        raise ValueError(
            f"{path} is damaged or holds objects other than plain tensors{listed}, and "
            "loading those could run code. Save model.state_dict(), with dense weights."
        ) from None
    except Exception as error:  # torch's readers raise nearly every kind on a cut file
        raise ValueError(f"{path} is a damaged or truncated torch file: {error!r}") from error

    def read(key: str, tensor: Any) -> np.ndarray:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            kind = "quantised" if tensor.is_quantized else "without data" if tensor.is_meta else tensor.layout
            raise ValueError(f"{path}: {key!r} is {kind}, and only plain dense tensors can be loaded")
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
        dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
        return flat.view(torch.uint8).numpy().view(dtype).reshape(tensor.shape).copy()

    state = _state_dict(saved, path, torch.is_tensor)
    return {key: functools.partial(read, key, tensor) for key, tensor in state.items()}


def _state_dict(saved: Any, path: Path, is_tensor: Callable[[Any], bool]) -> dict[str, Any]:
    """The weights of a training checkpoint, without its optimizer's state and counters."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not a state dict")
    nested = [
        key
        for key, value in saved.items()
        if isinstance(value, Mapping) and any(map(is_tensor, value.values()))
    ]
    tensors = {str(key): value for key, value in saved.items() if is_tensor(value)}
    named = [key for key in _WEIGHT_KEYS if isinstance(saved.get(key), Mapping)]
    if len(named) == 1:
        return _state_dict(saved[named[0]], path, is_tensor)
    if len(nested) == 1 and not tensors:
        return _state_dict(saved[nested[0]], path, is_tensor)
    if nested:
        raise ValueError(
            f"{path} holds several sets of tensors, among them {nested}. Save the model's state dict alone."
        )
    if not tensors:
        raise ValueError(f"{path} holds no tensors under {list(saved)[:8]}")
    return tensors
