"""Our own file: a tree of arrays and matrices in safetensors."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsparse._src.core import progress
from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.flax import modules
from jaxsparse._src.flax.variables import values_without_pattern
from jaxsparse._src.io import near_matches, safetensors_files
from jaxsparse._src.io.errors import blaming
from jaxsparse._src.io.open_files import OpenFile
from jaxsparse._src.io.tree_codec import Decoder, Encoder, Stored, is_whole, name_of
from jaxsparse._src.ops.conform import as_kernel, labelled, standing_like
from jaxsparse._src.ops.panels import Panels
from jaxsparse._src.ops.placing import place_like, place_matrix
from jaxsparse._src.ops.trees import key_of

VERSION = 2  # and every earlier one opens


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a pytree of arrays and sparse matrices to one safetensors file, bit for bit.

    Leaves may also be patterns, PRNG keys, Python numbers and strings. A file that was at `path` stays whole until
    the new one is.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"save takes a path and then a tree, but its first argument is a {type(path).__name__}"
        )
    if (name := values_without_pattern(tree)) is not None:
        raise ValueError(
            f"save: {name!r} holds the stored values of a sparse layer, which mean nothing without its pattern. "
            "Save the model, or all of nnx.state(model)."
        )
    encoder = Encoder()
    text = json.dumps(encoder.encode(tree), separators=(",", ":"))
    metadata = {"format": "jaxsparse", "format_version": str(VERSION), "tree": text, "tree_crc32": _crc(text)}
    safetensors_files.write(Path(path).expanduser(), encoder.arrays, metadata)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads what `save` wrote, and checks every index and checksum.

    Arrays come back as JAX's, but for 64-bit ones that JAX would narrow, which stay NumPy's.

    Args:
        path: The file.
        like: A tree, real or from `eval_shape`, whose structure and shardings the result takes. Without it,
            containers other than dictionaries, lists, tuples, named tuples and `Panels` come back as
            dictionaries. A saved matrix takes the place of the dense weight that it stands for. In an NNX module, a
            stock linear layer then becomes a sparse layer, and any other parameter a `SparseParam`.

    Raises:
        ValueError: The file is damaged, is of a newer version, or does not fit `like`.

    Examples:
        >>> import tempfile, jax.numpy as jnp, jaxsparse
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxsparse.save(f"{folder}/w", {"w": [jaxsparse.prune(jnp.ones((16, 3)))], "step": 7})
        ...     jaxsparse.load(f"{folder}/w")
        {'w': [SemiSparse(float32[16,3], nse=24)], 'step': 7}
    """
    path = Path(path).expanduser()
    tree = open_tree(path)
    if like is None:
        read = read_each(path, tree, lambda _, leaf: _placed(leaf))
        return _rebuilt(tree, lambda steps, _: read[steps])

    def opened(node: Any) -> Any:
        return modules.as_tree(node, modules.StockKernel) if modules.is_module(node) else node

    def closed(node: Any, values: Any) -> Any:
        return modules.filled(node, values) if modules.is_module(node) else values

    def is_unit(node: Any) -> bool:
        return modules.is_module(node) or is_whole(node)

    return jax.tree.map(
        closed, like, _read_like(path, tree, jax.tree.map(opened, like, is_leaf=is_unit)), is_leaf=is_unit
    )


def _read_like(path: Path, tree: Any, like: Any) -> Any:
    wanted, structure = jax.tree.flatten_with_path(like, is_leaf=is_whole)
    likes, problems = {tuple(map(key_of, steps)): leaf for steps, leaf in wanted}, []

    def fit(steps: tuple[Any, ...], leaf: Any) -> Any:
        if steps not in likes:
            return None
        is_stock = isinstance(mine := likes[steps], modules.StockKernel)
        mine = mine.array if is_stock else mine
        if _stands_for(leaf, mine):
            matrix = standing_like(as_kernel(leaf), leaf) if is_stock and not leaf.kernel_axes else leaf
            return place_matrix(labelled(matrix, name_of(steps)), mine)
        if isinstance(mine, SparseMatrix):
            mine = mine._as_saved()
        if not _fits(leaf, mine):
            problems.append(f"{name_of(steps)!r} is {_show(leaf)}, but like has {_show(mine)}")
            return None
        return _placed(leaf, mine)

    saved = _panel_splits(tree)
    for steps, cut in _panel_splits(like).items():
        if saved.get(steps, cut) != cut:
            problems.append(f"{name_of(steps)!r} has Panels of {saved[steps]}, but like has {cut}")
    read = read_each(path, tree, fit, share=False)
    missing = sorted(name_of(steps) for steps in likes.keys() - read.keys())
    extra = [name_of(steps) for steps in read if steps not in likes]
    problems += near_matches.left_over({name: name for name in extra}, missing)
    if problems := problems + [f"{name!r} is missing" for name in missing]:
        raise ValueError(f"{path} does not fit like:\n  " + "\n  ".join(problems))
    return jax.tree.unflatten(structure, [read[steps] for steps in likes])


def _stands_for(leaf: Any, like: Any) -> bool:
    """Whether a saved leaf is a matrix that stands for the dense weight `like`."""
    is_dense = isinstance(like, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return (
        is_dense
        and isinstance(leaf, SparseMatrix)
        and (leaf.weight_shape, leaf.dtype) == (like.shape, like.dtype)
    )


def _panel_splits(tree: Any) -> dict[tuple[Any, ...], str]:
    """Describes the axis and size of each `Panels` in a tree, which its parts do not show."""
    return {
        tuple(map(key_of, steps)): f"axis={node.axis} and size={node.size}"
        for steps, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, Panels))
        if isinstance(node, Panels)
    }


def is_ours(metadata: Mapping[str, str]) -> bool:
    return metadata.get("format") == "jaxsparse"


def is_our_file(path: Path) -> bool:
    file = OpenFile(path)
    return safetensors_files.kind_of(file) == "safetensors" and is_ours(
        safetensors_files.read_header(file)[1]
    )


def open_tree(path: Path) -> Any:
    """Reads a file's tree, with a `Stored` in place of each array and matrix."""
    file = OpenFile(path)
    if safetensors_files.kind_of(file) != "safetensors":
        raise ValueError(
            f"{path} is no safetensors file, or is damaged. For torch's, use jaxsparse.load_torch."
        )
    tensors, metadata = safetensors_files.read_header(file)
    if not is_ours(metadata):
        raise ValueError(f"{path} was not written by jaxsparse.save. For torch's, use jaxsparse.load_torch.")
    if (version := metadata.get("format_version", "")) not in map(str, range(1, VERSION + 1)):
        newer = version.isdecimal() and version.lstrip("0")
        advice = "which is newer. Upgrade jaxsparse" if newer else "so it is damaged"
        raise ValueError(f"{path} has format version {version!r} in place of {VERSION}, {advice}.")
    text = metadata.get("tree", "")
    if _crc(text) != metadata.get("tree_crc32"):
        raise ValueError(f"{path} is damaged: the checksum of its tree is wrong")
    try:
        return Decoder(tensors).decode(json.loads(text))
    except KeyError as error:
        raise ValueError(f"{path} is damaged: {error} is missing") from None
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its tree cannot be read: {error!r}") from None


def read_each(
    path: Path, tree: Any, fn: Callable[[tuple[Any, ...], Any], Any], share: bool = True
) -> dict[tuple[Any, ...], Any]:
    """Reads one leaf at a time, and maps its path to `fn(path, leaf)`. With `share`, tied leaves get one result."""
    leaves: dict[tuple[Any, ...], Any] = {}
    _rebuilt(tree, leaves.__setitem__)
    results, done = {}, {}
    nbytes = sum(leaf.nbytes for leaf in leaves.values() if isinstance(leaf, Stored))
    with progress.bar("Reading", nbytes) as advance:
        for steps, leaf in leaves.items():
            if not isinstance(leaf, Stored):
                results[steps] = fn(steps, leaf)
                continue
            if leaf not in done or not share:
                with blaming(path, name_of(steps)):
                    whole = leaf.read()
                done[leaf] = fn(steps, whole)
            results[steps] = done[leaf]
            advance(leaf.nbytes)
    return results


def _rebuilt(node: Any, fn: Callable[[tuple[Any, ...], Any], Any], steps: tuple[Any, ...] = ()) -> Any:
    """Works like `jax.tree.map_with_path`, but keeps the keys of each dictionary in their order."""
    if isinstance(node, Mapping):
        items = {key: _rebuilt(child, fn, (*steps, key)) for key, child in node.items()}
        return items if type(node) is dict else type(node)(items)  # type: ignore[call-arg]
    if isinstance(node, list | tuple):
        keys = getattr(node, "_fields", range(len(node)))
        children = [_rebuilt(child, fn, (*steps, key)) for key, child in zip(keys, node, strict=True)]
        return children if isinstance(node, list) else tuple.__new__(type(node), children)
    if isinstance(node, Panels):
        return node.replace(parts=_rebuilt(node.parts, fn, (*steps, "parts")))
    return None if node is None else fn(steps, node)


def _crc(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def _fits(leaf: Any, like: Any) -> bool:
    """Whether a leaf fits `like`. A matrix may store more or less, and a Python number stands for any scalar."""

    def kind(node: Any) -> Any:
        dtypes = [array.dtype for array in jax.tree.leaves(node)]
        return (jax.tree.structure(node), node.shape, dtypes) if is_whole(node) else (node.shape, dtypes)

    if hasattr(leaf, "shape") and hasattr(like, "shape"):
        return kind(leaf) == kind(like)
    return getattr(leaf, "shape", ()) == getattr(like, "shape", ())


def _show(leaf: Any) -> str:
    if not is_whole(leaf):
        return describe(leaf)
    return f"{leaf} at {leaf.pattern}" if isinstance(leaf, SparseMatrix) else str(leaf)


def _placed(leaf: Any, like: Any = None) -> Any:
    def place(array: Any, like: Any = None) -> Any:
        if isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            return array
        return jax.block_until_ready(place_like(array, like)) if hasattr(array, "shape") else array

    arrays, structure = jax.tree.flatten(leaf)
    return jax.tree.unflatten(structure, map(place, arrays, jax.tree.leaves(like) or [None] * len(arrays)))
