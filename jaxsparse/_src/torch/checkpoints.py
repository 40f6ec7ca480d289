"""Finds the tensors of a torch checkpoint: a safetensors file, a pickle, or a folder of either."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from jaxsparse._src.io import store
from jaxsparse._src.io.open_files import OpenFile
from jaxsparse._src.io.safetensors_files import DTYPES, Tensor, kind_of, read_header
from jaxsparse._src.torch.pickles import Pickles
from jaxsparse._src.torch.sources import Decoded, Source, Sources

# The first of these that a folder has is its checkpoint. The order is that of transformers, which leaves old
# shards behind when it saves one file over them.
_STANDARD = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_OTHERS = "*.index.json", "*.safetensors", "*.pt", "*.pth", "*.ckpt", "*.bin"
_NO_MODEL = re.compile(
    r"\.|adapter_model\b|\w*lora_weights\b|(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\."
)
_SHARD = re.compile(r"-\d+-of-0*(\d+)\.")


class Checkpoint:
    """Opens all of a checkpoint's files at once, so that it reads one version even if they are replaced later."""

    def __init__(self, path: Path) -> None:
        self.path = entry_of(path)
        self.files: list[Path] = []
        self.file_of: dict[str, Path] = {}  # of each tensor
        self._pickles = Pickles()
        self._config = _config_bytes(self.path.parent)
        self.sources = self._open(OpenFile(self.path))
        self.file_of = dict.fromkeys(self.sources, self.path) | self.file_of

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return _parsed(self._config, self.path.parent)

    def _open(self, file: OpenFile) -> Sources:
        self.files.append(file.path)
        if (kind := kind_of(file)) == "safetensors":
            return _open_safetensors(file)
        if kind != "other":
            return self._pickles.open(file, zipped=kind == "zip")
        if file.path.name.endswith(".index.json"):
            return self._open_shards(file)
        raise ValueError(f"{file.path} is neither a safetensors file nor one from torch.save, or is damaged")

    def _open_shards(self, listing: OpenFile) -> Sources:
        index = listing.path
        try:
            with listing.stream() as stream:
                files = dict(json.load(stream)["weight_map"])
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
        shards = {name: OpenFile(index.parent / name) for name in names}
        if any(file.is_replaced() for file in (listing, *shards.values())):
            raise ValueError(
                f"{index} or its shards were being replaced. Load it once its writer has finished."
            )
        sources: Sources = {}
        for name, file in shards.items():
            shard = self._open(file)
            own = {key: source for key, source in shard.items() if files.get(key, name) == name}
            sources |= own
            self.file_of |= dict.fromkeys(own, file.path)
        if missing := [key for key in files if key not in sources]:
            raise ValueError(f"{index} puts {missing[0]!r} in {files[missing[0]]!r}, which does not hold it")
        return sources


def _config_bytes(folder: Path) -> bytes:
    path = folder / "config.json"
    return path.read_bytes() if path.is_file() else b"{}"


def _parsed(config: bytes, folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(config))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{folder / 'config.json'} is not a JSON object: {error}") from None


def entry_of(folder: Path) -> Path:
    """Returns the file that a folder's checkpoint starts from, or else the path itself."""
    if not folder.is_dir():
        return folder
    if (named := _parsed(_config_bytes(folder), folder).get("transformers_weights")) is not None:
        if not isinstance(named, str) or Path(named).name != named:
            raise ValueError(
                f"{folder / 'config.json'} names {named!r} as its weights, which is no file beside it"
            )
        return folder / named
    if standard := [folder / name for name in _STANDARD if (folder / name).exists()]:
        return standard[0]
    found = [sorted(folder.glob(pattern)) for pattern in _OTHERS]
    entries = next(
        filter(None, ([path for path in paths if not _NO_MODEL.match(path.name)] for paths in found)), []
    )
    if not entries:
        if others := [path.name for paths in found for path in paths if not path.name.startswith(".")]:
            raise ValueError(
                f"{folder} holds {others[0]!r}, which is an adapter or a trainer's state, and no model. Merge an "
                "adapter into its base model first, or name the file itself."
            )
        raise ValueError(f"{folder} holds none of {', '.join(_OTHERS)}. Name the checkpoint file itself.")
    if (unsharded := folder / entries[0].name.removesuffix(".index.json")) != entries[
        0
    ] and unsharded.exists():
        entries.append(unsharded)
    if len(entries) > 1:
        raise ValueError(
            f"{folder} holds {entries[0].name!r} and {entries[1].name!r}, and no one index of shards. "
            "Name the checkpoint file itself."
        )
    if (shard := _SHARD.search(entries[0].name)) and shard[1] != "1":
        raise ValueError(
            f"{folder} holds {entries[0].name!r}, but neither the rest of its {shard[1]} shards nor their index. "
            "Fetch those, or name the file itself."
        )
    return entries[0]


def _open_safetensors(file: OpenFile) -> Sources:
    def source(tensor: Tensor) -> Source:
        rows = tensor.rows if tensor.dtype in DTYPES.values() else None
        return Source(tensor.shape, tensor.dtype, tensor.nbytes, lambda: Decoded(tensor.read()), rows)

    tensors, metadata = read_header(file)
    if store.is_ours(metadata):
        raise ValueError(f"{file.path} was written by jaxsparse, not by torch. Open it with jaxsparse.load.")
    sources = {name: source(tensor) for name, tensor in tensors.items()}
    # safetensors.torch.save_model keeps one of several tied names, and notes the others.
    tied = {name: sources[kept] for name, kept in metadata.items() if kept in sources and name != "format"}
    return tied | sources
