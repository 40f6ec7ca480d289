"""Writes weights for torch: one safetensors file, or a folder like one of Hugging Face's."""

import collections
import filecmp
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.io import folders, near_matches, safetensors_files
from jaxsparse._src.ops.trees import is_matrix
from jaxsparse._src.torch import from_flax
from jaxsparse._src.torch.casts import cast_loses_values
from jaxsparse._src.torch.checkpoints import Checkpoint
from jaxsparse._src.torch.conv1d import conv1d_names
from jaxsparse._src.torch.flax_names import in_own_order
from jaxsparse._src.torch.key_groups import joined
from jaxsparse._src.torch.slots import Layers, Rename

_METADATA = {"format": "pt"}  # without which transformers refuses a file
_EXPORTED = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_INDEX = "model.safetensors.index.json"
# What belongs to a model beside its weights: its config, tokenizer, code, card and licence.
_COMPANIONS = (
    ".json",
    ".txt",
    ".model",
    ".jinja",
    ".tiktoken",
    ".spm",
    ".codes",
    ".tokenizer",
    ".py",
    ".md",
    "",
)


def save_torch(
    path: str | os.PathLike[str],
    weights: Any,
    *,
    like: str | os.PathLike[str] | None = None,
    rename: Rename | None = None,
    layers: Layers | None = None,
) -> None:
    """Writes weights as safetensors under torch's names, dense and with their zeros. It needs no torch.

    What was at `path` stays whole until all that is new has been written.

    Args:
        path: The file, or the folder if `like` is one.
        weights: Torch's names and layouts, as from `load_torch` or `from_flax`; or an NNX model or Linen variables,
            which go through `from_flax`.
        like: A checkpoint whose names, orientations, dtypes and shards the result takes. From a Hugging Face folder
            the config and the tokenizer are copied too, so that `transformers` loads the result.
        rename: For a Flax model, as in `to_flax`. A tensor that it skips is copied from `like`.
        layers: For Linen variables, as in `to_flax`.

    Raises:
        ValueError: Lists everything that is missing, left over or of the wrong shape.

    Examples:
        >>> import tempfile, jax.numpy as jnp, jaxsparse
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxsparse.save_torch(f"{folder}/w", {"fc": {"kernel": jaxsparse.prune(jnp.ones((64, 8)))}})
        ...     jaxsparse.load_torch(f"{folder}/w")
        {'fc.weight': SemiSparse(float32[8,64], nse=256, transposed)}
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"save_torch takes a path and then weights, but its first argument is a {type(path).__name__}"
        )
    if not isinstance(like, str | os.PathLike | None):
        raise TypeError(f"save_torch: like must be the path of a checkpoint, not a {type(like).__name__}")
    path, is_named = Path(path).expanduser(), _is_named(weights)
    if is_named and (rename or layers):
        raise TypeError(
            "save_torch: rename and layers are for a Flax model, and these weights have torch's names"
        )
    if like is None:
        found = (
            _given(weights) if is_named else from_flax.readers(weights, None, rename, layers, "save_torch")
        )
        return _write(path, {name: _on_host(name, read()) for name, read in found.items()})
    if not (like := Path(like).expanduser()).exists():
        raise FileNotFoundError(
            f"save_torch: like is {like}, which does not exist. For a model on the hub, pass the folder that "
            "huggingface_hub.snapshot_download gives."
        )
    model = _Model(like)
    found = (
        model.matched(weights)
        if is_named
        else from_flax.readers(weights, model.shapes, rename, layers, "save_torch")
    )
    if not like.is_dir():
        return _write(path, {name: model.tensor(name, found) for name in model.shapes})
    companions, shards = _companions(like), model.shards()

    def may_go(name: Path) -> bool:
        """Allows the weights of an earlier export, and what is copied again as it is."""
        if name in companions:
            return filecmp.cmp(path / name, like / name, shallow=False)
        return str(name) in (*shards, model.index) or bool(_EXPORTED.fullmatch(str(name)))

    with folders.replacing(path, may_go) as draft:
        for name in companions:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(like / name, draft / name)
        size = 0
        for file, names in shards.items():
            _write(draft / file, arrays := {name: model.tensor(name, found) for name in names})
            size += sum(array.nbytes for array in arrays.values())
            del arrays
        if model.is_sharded:
            files = {name: file for file, names in shards.items() for name in names}
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (draft / model.index).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _is_named(weights: Any) -> bool:
    """Whether these are torch's names and layouts. A flat dictionary with a `kernel` is one Linen layer."""
    return (
        isinstance(weights, Mapping)
        and not isinstance(weights, nnx.Module | nnx.State)
        and "kernel" not in weights
        and not any(isinstance(weight, Mapping) for weight in weights.values())
    )


def _given(weights: Mapping[Any, Any]) -> from_flax.Readers:
    for name, weight in weights.items():
        if not isinstance(name, str) or not (
            is_matrix(weight) or isinstance(weight, jax.Array | np.ndarray | np.generic)
        ):
            raise TypeError(
                f"save_torch takes names with arrays or matrices, but {name!r} has a {type(weight).__name__}. "
                "Convert torch's tensors with jaxsparse.from_torch."
            )
    return {name: (lambda weight=weight: weight) for name, weight in weights.items()}  # type: ignore[misc]


def _on_host(name: str, weight: Any, dtype: Any = None) -> np.ndarray:
    if is_traced(*jax.tree.leaves(weight)):
        raise TypeError(f"save_torch: {name!r} is traced. Save outside jit, vmap and grad.")
    weight = in_own_order(weight) if is_matrix(weight) else weight
    array = np.asarray(weight.to_dense() if is_matrix(weight) else weight)
    dtype = jnp.dtype(dtype or array.dtype.newbyteorder("="))
    if dtype.name not in safetensors_files.DTYPES.values():
        raise TypeError(f"save_torch: safetensors has no dtype for {name!r}, which is {describe(array)}")
    with np.errstate(over="ignore", invalid="ignore"):
        if cast_loses_values(array, dtype):
            raise ValueError(
                f"save_torch: {name!r} is {array.dtype}, and holds values that like's {dtype} cannot"
            )
    return np.asarray(array, dtype, order="C")


def _write(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    if not arrays:
        raise ValueError("save_torch: there are no weights to write")
    safetensors_files.write(path, arrays, _METADATA)


def _holds_weights(name: Path) -> bool:
    return name.name.endswith((".safetensors", ".safetensors.index.json"))


def _companions(folder: Path) -> list[Path]:
    """Leaves out hidden files, indexes of weights, and subfolders with other weights, such as exports to ONNX."""

    def belongs(file: Path) -> bool:
        return file.is_file() and file.suffix in _COMPANIONS and not file.name.endswith(".index.json")

    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    inner = [own for entry in entries if entry.is_dir() and all(map(belongs, own := list(entry.iterdir())))]
    files = [
        *filter(belongs, entries),
        *(file for own in inner for file in own if not file.name.startswith(".")),
    ]
    return sorted(file.relative_to(folder) for file in files)


class _Model:
    """The checkpoint to imitate."""

    def __init__(self, path: Path) -> None:
        self._checkpoint = checkpoint = Checkpoint(path)
        self._sources = sources = checkpoint.sources
        plain = joined(sources, lambda: checkpoint.config, checkpoint.path)
        odd = next((name for name, source in sources.items() if plain.get(name) is not source), None)
        if odd is not None or checkpoint.config.get("quantization_config"):
            raise ValueError(
                f"save_torch: {path} is quantised, masked or wrapped{f', as {odd!r} shows' * bool(odd)}, and "
                "only plain weights are written. Pass the original model as like."
            )
        self._conv1d = set(conv1d_names(sources, lambda: checkpoint.config, checkpoint.path))
        types = {
            source: jax.ShapeDtypeStruct(source.shape[:: -1 if name in self._conv1d else 1], source.dtype)
            for name, source in sources.items()
        }
        self.shapes = {name: types[source] for name, source in sources.items()}  # as load_torch gives them
        self.is_sharded = checkpoint.path.name.endswith(".index.json")
        self.index = checkpoint.path.name if _holds_weights(checkpoint.path) else _INDEX

    def shards(self) -> dict[str, list[str]]:
        """Names each file's tensors. Pickles become the safetensors files that transformers would write."""
        files = collections.defaultdict(list)
        for name, file in self._checkpoint.file_of.items():
            files[file].append(name)
        if all(map(_holds_weights, files)):
            return {file.name: names for file, names in files.items()}
        numbers = [f"-{i + 1:05}-of-{len(files):05}" * self.is_sharded for i in range(len(files))]
        return {
            f"model{number}.safetensors": files[file]
            for number, file in zip(numbers, sorted(files), strict=True)
        }

    def matched(self, weights: Mapping[str, Any]) -> from_flax.Readers:
        """A name that `like` lacks may only repeat another weight, as a head that is tied to the embedding does."""
        found, known = _given(weights), {id(weights[name]) for name in self.shapes if name in weights}
        missing = [name for name in self.shapes if name not in weights]
        extra = [
            name for name, weight in weights.items() if name not in self.shapes and id(weight) not in known
        ]
        problems = near_matches.left_over({name: name for name in extra}, missing)
        problems += [f"{name!r} is missing" for name in missing]
        problems += [
            f"{name!r} is {describe(weights[name])}, but like's has the shape {like.shape}"
            + ", as load_torch transposes a Conv1D's" * (name in self._conv1d)
            for name, like in self.shapes.items()
            if name in weights and weights[name].shape != like.shape
        ]
        if problems:
            raise ValueError("save_torch: the weights do not fit like.\n  " + "\n  ".join(problems))
        return found

    def tensor(self, name: str, found: Mapping[str, Callable[[], Any]]) -> np.ndarray:
        source = self._sources[name]
        if name not in found:
            return _on_host(name, source.array())
        array = _on_host(name, found[name](), source.dtype)
        return np.ascontiguousarray(array.T) if name in self._conv1d else array
