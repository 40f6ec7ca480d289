"""Reads a torch checkpoint's tensors as the weights that its model computed with."""

import collections
import os
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._src.core import progress as progress_bar
from jaxsparse._src.core.host_arrays import Rows, host_transpose
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.io.errors import blaming
from jaxsparse._src.ops import choose
from jaxsparse._src.torch import experts
from jaxsparse._src.torch.checkpoints import Checkpoint
from jaxsparse._src.torch.conv1d import conv1d_names
from jaxsparse._src.torch.key_groups import joined
from jaxsparse._src.torch.scales import finished
from jaxsparse._src.torch.sources import Config, Decoded, Source, Sources, Weight


def load_torch(
    path: str | os.PathLike[str], *, compress: bool = True, device: Any = None, progress: bool = True
) -> dict[str, jax.Array | SparseMatrix]:
    """Reads the weights of a PyTorch checkpoint, a tensor at a time.

    Masks are applied. Sparse and packed weights arrive in the matching format, and those of 8 or 4 bits with their
    scales as a `Quantized`. What that cannot hold becomes float32, with a warning.

    Args:
        path: A safetensors file, a file from `torch.save`, or a Hugging Face folder of either. A pickle needs
            torch 2.10 or later, and is read with `weights_only=True`.
        compress: Whether dense matrices with zeros become 2:4, blocks, a `Bitmap` or CSR, where that is smaller.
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
        conv1d = conv1d_names(self.sources, config, origin) if conv1d is None else conv1d
        self.conv1d = {self.sources[name] for name in conv1d if name in self.sources}
        self._notes: dict[str, list[str]] = collections.defaultdict(list)

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, compress: bool) -> "Reader":
        return cls(checkpoint.sources, lambda: checkpoint.config, checkpoint.path, compress)

    def each(self, fn: Callable[[Source], Any], progress: bool) -> dict[str, Any]:
        """Maps each weight's name to `fn` of its source. Tied names get one result."""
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
            if streams and (
                matrix := choose.compress_streamed(Rows(source.shape, jnp.dtype(source.dtype), streams))
            ):
                return matrix
            decoded = source.read()
            if flip and decoded.scales is None:
                decoded, flip = Decoded(_transposed(decoded.stored), None, decoded.assumed), False
            weight, unheld = finished(decoded, self.compress)
            if self.compress and isinstance(weight, np.ndarray) and experts.is_fused(name, weight):
                weight = weight if (stack := experts.compressed(weight)) is None else stack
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
    return host_transpose(weight) if isinstance(weight, np.ndarray) else weight.mT
