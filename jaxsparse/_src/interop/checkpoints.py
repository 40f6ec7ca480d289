"""Finds the tensors of a torch checkpoint: a safetensors file, a pickle, or a folder of either."""

import functools
import json
from pathlib import Path
from typing import Any

from jaxsparse._src.interop import store
from jaxsparse._src.interop.pickles import Pickles
from jaxsparse._src.interop.safetensors_files import DTYPES, Tensor, kind_of, read_header
from jaxsparse._src.interop.sources import Decoded, Source, Sources

# The first of these that a folder has is its checkpoint.
_ENTRIES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "*.index.json",
    "*.safetensors",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.bin",
)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = entry_of(path)
        self.files: list[Path] = []
        self._pickles = Pickles()
        self.sources = self._open(self.path)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        path = self.path.with_name("config.json")
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is not a JSON object: {error}") from None

    def _open(self, path: Path) -> Sources:
        self.files.append(path)
        if (kind := kind_of(path)) == "safetensors":
            return _open_safetensors(path)
        if kind != "other":
            return self._pickles.open(path, zipped=kind == "zip")
        if path.name.endswith(".index.json"):
            return self._open_shards(path)
        raise ValueError(f"{path} is neither a safetensors file nor one from torch.save, or is damaged")

    def _open_shards(self, index: Path) -> Sources:
        try:
            files = dict(json.loads(index.read_bytes())["weight_map"])
            names = dict.fromkeys(files.values())
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{index} is no index of shards with a weight_map: {error!r}") from None
        if not names:
            raise ValueError(f"{index} lists no tensors")
        for name in names:
            if not isinstance(name, str) or Path(name).name != name or name.endswith(".json"):
                raise ValueError(f"{index} lists {name!r}, which is not the name of a shard beside it")
            if not (index.parent / name).is_file():
                key = next(key for key in files if files[key] == name)
                raise FileNotFoundError(f"{index} puts {key!r} in the shard {name!r}, which is missing")
        sources: Sources = {}
        for name in names:
            shard = self._open(index.parent / name)
            sources |= {key: source for key, source in shard.items() if files.get(key, name) == name}
        if missing := [key for key in files if key not in sources]:
            raise ValueError(f"{index} puts {missing[0]!r} in {files[missing[0]]!r}, which does not hold it")
        return sources


def entry_of(folder: Path) -> Path:
    """The file that a folder's checkpoint starts from, or else the path itself."""
    if not folder.is_dir():
        return folder
    found = (
        sorted(path for path in folder.glob(entry) if not path.name.startswith(".")) for entry in _ENTRIES
    )
    entries = next(filter(None, found), [])
    if not entries:
        raise ValueError(
            f"{folder} holds none of {', '.join(_ENTRIES[4:])}. Name the checkpoint file itself."
        )
    if len(entries) > 1:
        raise ValueError(
            f"{folder} holds {entries[0].name!r} and {entries[1].name!r}, and no one index of shards. "
            "Name the checkpoint file itself."
        )
    return entries[0]


def _open_safetensors(path: Path) -> Sources:
    def source(tensor: Tensor) -> Source:
        rows = tensor.rows if tensor.dtype in DTYPES.values() else None
        return Source(tensor.shape, tensor.dtype, tensor.nbytes, lambda: Decoded(tensor.read()), rows)

    tensors, metadata = read_header(path)
    if store.is_ours(metadata):
        raise ValueError(f"{path} was written by jaxsparse, not by torch. Open it with jaxsparse.load.")
    sources = {name: source(tensor) for name, tensor in tensors.items()}
    # safetensors.torch.save_model keeps one of several tied names, and notes the others.
    tied = {name: sources[kept] for name, kept in metadata.items() if kept in sources and name != "format"}
    return tied | sources
