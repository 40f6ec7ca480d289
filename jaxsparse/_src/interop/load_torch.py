"""From a torch checkpoint's tensors to the weights that its model computed with."""

import collections
import os
import re
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.host import detect
from jaxsparse._src.host import progress as progress_bar
from jaxsparse._src.host.arrays import turned
from jaxsparse._src.interop.checkpoints import Checkpoint
from jaxsparse._src.interop.key_groups import joined
from jaxsparse._src.interop.scales import finished
from jaxsparse._src.interop.sources import Config, Decoded, Source, Sources, Weight, blaming

_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


def load_torch(
    path: str | os.PathLike[str], *, compress: bool = True, device: Any = None, progress: bool = True
) -> dict[str, jax.Array | SparseMatrix]:
    """Reads the weights of a PyTorch checkpoint, a tensor at a time.

    Masks are applied. Sparse and packed weights arrive in the matching format, and 8-bit ones with their scales as
    a `Quantized`. What that cannot hold becomes float32, with a warning.

    Args:
        path: A safetensors file, a file from `torch.save`, or a Hugging Face folder of either. A pickle needs
            torch, and is read with `weights_only=True`.
        compress: Whether dense matrices with zeros become 2:4, blocks or CSR, where that is smaller.
        device: Where to put the weights, as for `jax.device_put`.
        progress: Whether to show a bar, on a terminal or in a notebook.

    Returns:
        The weights by their torch names, in their saved dtypes. Linear weights are `[out, in]`, as in torch.

    Raises:
        ValueError: Names the file, the key and what is wrong with it.
    """
    reader = Reader.of_checkpoint(Checkpoint(Path(path).expanduser()), compress)
    return reader.each(lambda source: reader.place(source, reader.read(source), device), progress)


class Reader:
    """Reads weights into host memory, and gathers its warnings so that each is given once."""

    def __init__(
        self,
        sources: Sources,
        config: Config,
        origin: Any,
        compress: bool,
        conv1d: Collection[str] | None = None,
    ) -> None:
        self.sources, self.origin, self.compress = joined(sources, config, origin), origin, compress
        self._names = {source: name for name, source in reversed(self.sources.items())}
        conv1d = _conv1d(self.sources, config) if conv1d is None else conv1d
        self.conv1d = {self.sources[name] for name in conv1d if name in self.sources}
        self._notes: dict[str, list[str]] = collections.defaultdict(list)

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, compress: bool) -> "Reader":
        return cls(checkpoint.sources, lambda: checkpoint.config, checkpoint.path, compress)

    def each(self, fn: Callable[[Source], Any], progress: bool) -> dict[str, Any]:
        """`fn` of each weight's source, by name. Tied names get one result."""
        results = dict.fromkeys(self.sources.values())
        with progress_bar.bar("Reading", sum(source.nbytes for source in results), progress) as advance:
            for source in results:
                results[source] = fn(source)
                advance(source.nbytes)
        for note, names in self._notes.items():
            which = (
                f"{names[0]!r} was"
                if len(names) == 1
                else f"{len(names)} tensors, such as {names[0]!r}, were"
            )
            warnings.warn(f"{self.origin}: {which} {note}.", stacklevel=3)
        return {name: results[source] for name, source in self.sources.items()}

    def read(self, source: Source) -> Weight:
        name, flip = self._names[source], source in self.conv1d
        with blaming(self.origin, name):
            streams = source.rows if self.compress and not flip else None
            if streams and (semi := detect.streamed_semi(source.shape, jnp.dtype(source.dtype), streams)):
                return semi
            decoded = source.read()
            if flip and decoded.scales is None:
                decoded, flip = Decoded(_transposed(decoded.stored), None, decoded.assumed), False
            weight, unheld = finished(decoded, self.compress)
        if decoded.assumed:
            self._notes[decoded.assumed].append(name)
        if unheld:
            self._notes[f"quantised, and multiplied out to float32: a Quantized cannot hold {unheld}"].append(
                name
            )
        return _transposed(weight) if flip else weight

    def place(self, source: Source, weight: Weight, device: Any) -> Any:
        placed = jax.block_until_ready(jax.device_put(weight, device))
        for saved, leaf in zip(jax.tree.leaves(weight), jax.tree.leaves(placed), strict=True):
            if leaf.dtype != saved.dtype and not np.array_equal(leaf, saved, equal_nan=True):
                note = "changed when cut from 64 to 32 bits. Set jax_enable_x64 to keep them whole"
                self._notes[note].append(self._names[source])
        return placed


def _transposed(weight: Weight) -> Weight:
    if weight.ndim != 2:
        return weight
    return turned(weight) if isinstance(weight, np.ndarray) else weight.mT


def _conv1d(sources: Sources, config: Config) -> list[str]:
    """The names of GPT-2's `Conv1D` weights, which are `[in, out]`. Other models use them for linear layers."""
    names = [name for name in sources if re.search(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$", name)]
    for layer, ratios in ("c_attn", (2, 3)), ("c_fc", (4,)):
        for shape in (sources[name].shape for name in names if name.endswith(f"{layer}.weight")):
            if len(shape) == 2 and any(shape[1] == ratio * shape[0] for ratio in ratios):
                return names
            if len(shape) == 2 and layer == "c_attn":
                return []
    return names if names and config().get("model_type") in _CONV1D_MODELS else []
