"""A tree of arrays and matrices as JSON and named tensors, and back. docs/formats.md specifies it."""

import collections
import dataclasses
import functools
import math
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict

from jaxsparse._src.attention.mask import AttentionMask
from jaxsparse._src.core.arguments import as_count, as_sizes
from jaxsparse._src.core.diagnostics import describe, is_traced
from jaxsparse._src.core.format import FORMATS, wrap
from jaxsparse._src.core.host_arrays import as_bytes
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.flax import modules
from jaxsparse._src.io.safetensors_files import DTYPES, Tensor
from jaxsparse._src.ops.panels import Panels
from jaxsparse._src.ops.trees import key_of
from jaxsparse._src.quant.packed import Packed
from jaxsparse._src.quant.quantized import Quantized
from jaxsparse._src.quant.scheme import Groups, as_group_size, scale_key, scheme_of

Node = dict[str, Any]

_SCALARS: dict[str, Any] = {"bool": bool, "int": int, "float": float, "complex": complex, "str": str}
_STATIC = "transposed", "kernel_shape", "kernel_axes", "block_shape", "capacity", "axis"  # of the patterns
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": collections.OrderedDict, "frozen_dict": FrozenDict}


def is_whole(node: Any) -> bool:
    """Whether it is a matrix or a pattern of bare arrays. An NNX layer boxes each in a variable."""
    parts = jax.tree.leaves(node, is_leaf=lambda part: not isinstance(part, SparseMatrix | Pattern))
    bare = all(isinstance(part, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for part in parts)
    return isinstance(node, SparseMatrix | Pattern) and bare


def _kind(table: Mapping[str, Any], node: Any) -> str | None:
    return next((name for name, cls in table.items() if type(node) is cls), None)


class Encoder:
    """Gathers `arrays` as it encodes. One that a tree holds twice is stored once."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._seen: dict[int, tuple[Any, Node]] = {}

    def encode(self, node: Any, path: tuple[Any, ...] = ()) -> Node:
        if isinstance(node, jax.Array | np.ndarray | np.generic) or is_whole(node):
            if id(node) not in self._seen:
                self._seen[id(node)] = node, self._leaf(node, path)
            return self._seen[id(node)][1]
        if modules.is_module(node):
            return self.encode(modules.as_tree(node), path)
        if isinstance(node, AttentionMask):
            raise TypeError(f"save: {name_of(path)!r} is an AttentionMask, which is rebuilt and never stored")
        if isinstance(node, Panels):
            parts = self.encode(node.parts, (*path, "parts"))
            return {"type": "panels", "axis": node.axis, "size": node.size, "parts": parts}
        if node is None:
            return {"type": "none"}
        if kind := _kind(_SCALARS, node):
            return {"type": kind, "value": node if kind in ("bool", "str") else repr(node)}
        if kind := _kind(_SEQUENCES, node):
            return {"type": kind, "items": [self.encode(item, (*path, i)) for i, item in enumerate(node)]}
        if kind := _kind(_MAPPINGS, node):
            return {"type": kind, "items": self._items(node.items(), path)}
        children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        if children and children[0][1] is node:
            raise TypeError(
                f"save: {name_of(path)!r} is a {type(node).__name__}, and a file holds arrays, matrices, numbers, "
                "strings and pytrees of them"
            )
        items = self._items([(key_of(steps[0]), child) for steps, child in children], path)
        return {"type": "node", "class": [type(node).__module__, type(node).__qualname__], "items": items}

    def _items(self, pairs: Any, path: tuple[Any, ...]) -> list[list[Node]]:
        return [[self._key(key, path), self.encode(child, (*path, key))] for key, child in pairs]

    def _key(self, key: Any, path: tuple[Any, ...]) -> Node:
        key = key.item() if isinstance(key, np.generic) else key
        if type(key) is tuple:
            return {"type": "tuple", "items": [self._key(item, path) for item in key]}
        if key is not None and not _kind(_SCALARS, key):
            raise TypeError(
                f"save: {name_of(path)!r} has the key {key!r}, which is no string, number or tuple"
            )
        return self.encode(key)

    def _leaf(self, node: Any, path: tuple[Any, ...]) -> Node:
        if is_traced(*jax.tree.leaves(node)):
            raise TypeError(f"save: {name_of(path)!r} is traced. Save outside jit, vmap and grad.")
        if not isinstance(node, SparseMatrix | Pattern):
            return self._array(node, path)
        try:
            _validate(node)
        except (ValueError, TypeError) as error:
            raise ValueError(f"save: {name_of(path)!r} could not be loaded again: {error}") from None

        def parts(*names: str) -> Node:
            return {name: self.encode(getattr(node, name), (*path, name)) for name in names}

        if scheme := scheme_of(node):
            settings = {"dtype": cast(SparseMatrix, node).dtype.name, "activations": scheme.activations}
            groups = (
                {"group_size": scheme.groups.size, "group_axis": scheme.groups.axis} if scheme.groups else {}
            )
            return {"type": "quantized", **settings, **groups, **parts(*cast(SparseMatrix, node)._children)}
        if isinstance(node, SparseMatrix):
            return {"type": "packed" if isinstance(node, Packed) else "matrix", **parts("values", "pattern")}
        static = {name: getattr(node, name) for name in _STATIC if hasattr(node, name)}
        return {
            "type": "pattern",
            "format": node.format,
            "stored_shape": [int(size) for size in node.stored_shape],
            **static,
            "leaves": parts(*node.index_names),
        }

    def _array(self, array: Any, path: tuple[Any, ...]) -> Node:
        if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            data = self._array(jax.random.key_data(array), path)
            return {"type": "key", "impl": str(jax.random.key_impl(array)), "data": data}
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool) or array.dtype.kind == "m":
            raise TypeError(f"save: {name_of(path)!r} is {describe(array)}, which holds no numbers")
        array = np.asarray(
            array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), order="C"
        )
        name = name_of(path).encode(errors="backslashreplace").decode()
        while name in self.arrays or name in ("", "__metadata__"):
            name += "~"
        self.arrays[name] = array if array.dtype.name in DTYPES.values() else as_bytes(array)
        crc = zlib.crc32(as_bytes(array).data)
        return {
            "type": "array",
            "tensor": name,
            "dtype": array.dtype.name,
            "shape": array.shape,
            "crc32": crc,
        }


def name_of(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def _validate(node: SparseMatrix | Pattern) -> None:
    if isinstance(node, Pattern) and (problem := node.problem()):
        raise ValueError(problem)
    node.validate()


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """An array, a matrix or a pattern that is not read yet."""

    nbytes: int
    read: Callable[[], Any]  # with NumPy leaves


class Decoder:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._seen: dict[str, Stored] = {}

    def decode(self, node: Node) -> Any:
        """Returns the tree, with a `Stored` for each leaf that is in the tensors."""
        kind = node["type"]
        if kind == "none":
            return None
        if kind == "panels":
            if node["axis"] not in (-2, -1):
                raise ValueError(f"Panels cannot have the axis {node['axis']!r}")
            return Panels(self.decode(node["parts"]), node["axis"], as_count(node["size"], "size", "Panels"))
        if kind in _SCALARS:
            return _SCALARS[kind](node["value"])
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self.decode, node["items"]))
        if kind in (*_MAPPINGS, "node"):
            items = {self.decode(key): self.decode(child) for key, child in node["items"]}
            return _MAPPINGS[kind](items) if kind in _MAPPINGS else _named_tuple(items, *node["class"])
        nbytes = sum(self._tensors[array["tensor"]].nbytes for array in _arrays_in(node))
        return self._seen.setdefault(repr(node), Stored(nbytes, functools.partial(self._read, node)))

    def _read(self, node: Node) -> Any:
        """Reads and checks a leaf. Checksums come last, since a pattern can say more about where it is broken."""
        arrays = {array["tensor"]: self._array(array) for array in _arrays_in(node)}
        leaf = _built(node, arrays)
        if isinstance(leaf, SparseMatrix | Pattern):
            _validate(leaf)
        for array in _arrays_in(node):
            if zlib.crc32(as_bytes(arrays[array["tensor"]]).data) != array["crc32"]:
                raise ValueError(f"the tensor {array['tensor']!r} is damaged: its checksum is wrong")
        return leaf

    def _array(self, node: Node) -> np.ndarray:
        tensor, dtype, shape = self._tensors[node["tensor"]], jnp.dtype(node["dtype"]), tuple(node["shape"])
        if dtype.name not in DTYPES.values():
            return tensor.read().view(dtype).reshape(shape)
        if (tensor.dtype, tensor.shape) != (dtype.name, shape):
            raise ValueError(
                f"the tensor {node['tensor']!r} is {describe(tensor)}, but was saved as {dtype}{list(shape)}"
            )
        return tensor.read()


def _arrays_in(node: Node) -> list[Node]:
    if node.get("type") == "array":
        return [node]
    return [array for child in node.values() if isinstance(child, dict) for array in _arrays_in(child)]


def _built(node: Node, arrays: Mapping[str, np.ndarray]) -> Any:
    def part(name: str) -> Any:
        return _built(node[name], arrays)

    match node["type"]:
        case "array":
            return arrays[node["tensor"]]
        case "key":
            return jax.random.wrap_key_data(part("data"), impl=node["impl"])
        case "matrix":
            return wrap(part("values"), part("pattern"))
        case "packed":
            return Packed(part("values"), part("pattern"))
        case "quantized":
            stored, groups = part("packed" if "packed" in node else "matrix"), None
            if size := as_group_size(node.get("group_size"), "load"):
                if node["group_axis"] not in (-2, -1):
                    raise ValueError(f"groups cannot have the axis {node['group_axis']!r}")
                groups = Groups.of(size, node["group_axis"], stored.shape)
            # Its constructor would canonicalise the dtype, and cast and broadcast the scale.
            static = bool(node["activations"]), jnp.dtype(node["dtype"]), groups
            return Quantized._unflatten(static, (stored, part(scale_key(size))))
        case "pattern":
            return _pattern(node, {name: _built(leaf, arrays) for name, leaf in node["leaves"].items()})
    raise ValueError(f"its type {node['type']!r} is unknown")


def _pattern(node: Node, leaves: dict[str, Any]) -> Pattern:
    shape = as_sizes(node["stored_shape"], "stored_shape", "load", least=0)
    fields: dict[str, Any] = leaves | {"transposed": bool(node["transposed"]), **_weight_fields(node, shape)}
    if not isinstance(name := node["format"], str) or name not in FORMATS:
        raise ValueError(f"its format {name!r} is unknown")
    pattern = FORMATS[name].decode(fields, shape, node)
    if pattern.problem() or pattern.stored_shape != shape:
        raise ValueError(f"its shape {shape} does not fit its data, {pattern}")
    return pattern


def _weight_fields(node: Node, stored_shape: tuple[int, ...]) -> dict[str, Any]:
    """Reads what a pattern says of the weight that it stands for. Version 1 has no `kernel_axes`."""
    shape, axes = (
        field and tuple(map(int, field)) for field in (node["kernel_shape"], node.get("kernel_axes"))
    )
    if shape is not None and math.prod(shape) != math.prod(stored_shape):
        raise ValueError(f"its kernel_shape {shape} does not fit its shape {stored_shape}")
    if axes is not None and not (
        shape and len(set(axes)) == len(axes) == len(shape) and -64 <= min(axes) <= max(axes) < 0
    ):
        raise ValueError(f"its kernel_axes {axes} do not place the axes of its kernel_shape {shape}")
    return {"kernel_shape": shape, "kernel_axes": axes}


def _named_tuple(items: dict[Any, Any], module: str, name: str) -> Any:
    """Rebuilds a named tuple whose class is already imported, or else returns the dictionary. It runs no user code."""
    cls = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if isinstance(cls, type) and issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(items):
        return tuple.__new__(cls, items.values())
    return items
