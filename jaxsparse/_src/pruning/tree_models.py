"""Finds, replaces and taps the kernels of Linen variables, or of any other pytree of parameters."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx, struct
from flax.core import meta

from jaxsparse._src.flax.annotations import boxed, dense_box
from jaxsparse._src.flax.boxes import unboxed
from jaxsparse._src.flax.features import joined
from jaxsparse._src.flax.linen import SparseDense
from jaxsparse._src.ops.trees import is_fixed, is_matrix, merge, path_name, split
from jaxsparse._src.pruning import names
from jaxsparse._src.pruning.statistics import Tap
from jaxsparse._src.pruning.weights import Weight


def _is_whole(node: Any) -> bool:
    return is_matrix(node) or is_fixed(node) or isinstance(node, meta.AxisMetadata | nnx.Variable)


def _unboxed(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else unboxed(leaf)


class TreeModel:
    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._collections = isinstance(tree, Mapping) and any(
            isinstance(tree.get(name), Mapping) for name in ("params", "sparsity")
        )
        params, self._fixed = (
            {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(part, is_leaf=_is_whole)}
            for part in ((tree.get("params"), tree.get("sparsity")) if self._collections else (tree, None))
        )
        self._boxes = {}
        found: dict[Any, tuple[list[str], Any]] = {}
        for path in params | self._fixed:
            held = value = _unboxed(stored := params.get(path, self._fixed.get(path)))
            if path in params and path in self._fixed:
                value = merge(value, _unboxed(self._fixed[path]))
            if getattr(value, "ndim", 0) >= 2 and path.rpartition("/")[2] != "bias":
                identity = jax.tree.structure(held), *map(id, jax.tree.leaves(held))
                found.setdefault(identity, ([], value))[0].append(path)
                self._boxes[path] = dense_box(stored, value)
        flax = any(names.is_kernel(path) for paths, _ in found.values() for path in paths)
        stacks = {value.shape[:-2] for _, value in found.values()}
        self.weights = [_weight(paths, value, flax, stacks) for paths, value in found.values()]
        if flax:
            self.weights = names.with_experts(self.weights)
        self._outputs_first = {weight.path for weight in self.weights if weight.outputs_first}
        self._first = {path: weight.path for weight in self.weights for path in weight.paths}

    def leaves(self) -> list[Any]:
        return jax.tree.leaves(self._tree)

    def rebuilt(self, values: Mapping[str, Any], taps: Mapping[str, Tap] | None = None) -> Any:
        """Returns a copy with these kernels, by path. One that was split between two collections is split again."""

        def replace(keys: tuple[Any, ...], leaf: Any) -> Any:
            collection = path_name(keys[:1]) if self._collections else "params"
            path = path_name(keys[self._collections :])
            if collection not in ("params", "sparsity") or (first := self._first.get(path)) is None:
                return leaf
            if first in values:
                value = boxed(self._boxes[path], values[first])
                part = split(value)[collection == "sparsity"] if path in self._fixed else value
                leaf = leaf.replace(part) if isinstance(leaf, nnx.Variable) else part
            return (
                Calibrating(leaf, taps[first], first in self._outputs_first)
                if taps and first in taps and collection == "params"
                else leaf
            )

        return jax.tree.map_with_path(replace, self._tree, is_leaf=_is_whole)

    @contextlib.contextmanager
    def tapped(self, values: Mapping[str, Any], taps: Mapping[str, Tap]) -> Iterator[Any]:
        with nn.intercept_methods(_interceptor):
            try:
                yield self.rebuilt(values, taps)
            except (TypeError, AttributeError) as error:
                if Calibrating.__name__ in str(error):
                    error.add_note(
                        "While prune_model calibrates, kernels work in Linen layers and as x @ w. "
                        "Leave the others out with where=."
                    )
                raise


def _weight(paths: list[str], value: Any, flax: bool, stacks: set[tuple[int, ...]]) -> Weight:
    """Describes a leaf. `flax` says that the tree has leaves called "kernel", which then are its only linear ones."""
    vectors = value.shape[-2] == 1 or value.shape[:-1] in stacks

    def is_linear(path: str) -> bool:
        return (
            names.is_kernel(path) and not names.is_convolution(path)
            if flax
            else names.may_be_linear(path, vectors)
        )

    outputs_first = not flax and names.has_outputs_first(paths[0])
    known = value.ndim == 2 or is_matrix(value)
    assumed = (
        not known and not flax and not outputs_first
    )  # a larger `weight` may be a convolution or a stack
    return Weight(
        tuple(paths),
        value,
        linear=all(map(is_linear, paths)) and jnp.issubdtype(value.dtype, jnp.floating),
        axes=(value.ndim - 2, 1, 1) if known or assumed else None,
        outputs_first=outputs_first,
        assumed_axes=assumed,
    )


class Calibrating(struct.PyTreeNode, meta.AxisMetadata):
    """A kernel with its tap. To Linen it is a box around the kernel, and `x @ w` records `x`.

    One that has its outputs first records `x` in `x @ w.T` and in `w @ x`.
    """

    kernel: Any  # in its own box, if it had one
    tap: Tap
    outputs_first: bool = struct.field(pytree_node=False, default=False)

    __array_ufunc__ = None  # makes NumPy's `@` defer to ours

    def unbox(self) -> Any:
        return meta.unbox(self.kernel)

    def replace_boxed(self, val: Any) -> "Calibrating":
        return self.replace(kernel=meta.replace_boxed(self.kernel, val))

    def add_axis(self, index: int, params: dict[Any, Any]) -> "Calibrating":
        return self.replace(kernel=meta.add_axis(self.kernel, index, params))

    def remove_axis(self, index: int, params: dict[Any, Any]) -> "Calibrating":
        return self.replace(kernel=meta.remove_axis(self.kernel, index, params))

    def __rmatmul__(self, x: Any) -> jax.Array:
        if self.outputs_first:
            raise ValueError(
                f"prune_model: {self.tap.path!r} is taken for [out, in] because of its name, as in torch and Equinox, "
                "but the model computes x @ w. Give an [in, out] kernel another name."
            )
        stack = self.tap.digits.shape[:-1]
        batch = jnp.broadcast_shapes(jnp.shape(x)[:-2], stack)
        rows = jnp.broadcast_to(x, (*batch, *jnp.atleast_2d(x).shape[-2:]))
        axes = range(len(batch) - len(stack), len(batch))
        digits = jnp.broadcast_to(self.tap.digits, (*batch[axes.start :], self.tap.digits.shape[-1]))
        Tap(digits, self.tap.path, self.tap.recorder).record(rows, axes)
        return x @ self.unbox()

    def __matmul__(self, x: Any) -> jax.Array:
        if not self.outputs_first:
            return NotImplemented
        return x @ self.mT if jnp.ndim(x) == 1 else (x.mT @ self.mT).mT

    @property
    def mT(self) -> Any:
        if not self.outputs_first:
            return self.unbox().mT
        return self.replace_boxed(self.unbox().mT).replace(outputs_first=False)

    @property
    def T(self) -> Any:
        return self.mT if self.unbox().ndim == 2 else self.unbox().T

    def astype(self, dtype: Any) -> "Calibrating":
        return self.replace_boxed(self.unbox().astype(dtype))

    def __getitem__(self, index: Any) -> Any:
        """Indexes the kernel. A layer of a stack keeps its tap."""
        if (
            self.tap.digits.ndim > 1
            and not isinstance(index, tuple)
            and index is not None
            and index is not ...
        ):
            return jax.tree.map(lambda leaf: leaf[index], self)
        return self.unbox()[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "dtype"):
            return getattr(self.unbox(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


_STOCK_CALLS = [inspect.unwrap(cls.__call__) for cls in (nn.Dense, nn.DenseGeneral, SparseDense)]


def _interceptor(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer, y = context.module, call(*args, **kwargs)
    if inspect.unwrap(context.orig_method.func) in _STOCK_CALLS and isinstance(
        kernel := layer.get_variable("params", "kernel"), Calibrating
    ):
        x = joined(args[0] if args else kwargs["inputs"], getattr(layer, "axis", -1))
        # It hangs on y, because nn.scan refuses a body with effects that outlive its results.
        (y,) = kernel.tap.record(x, range(len(getattr(layer, "batch_dims", ()))), y)
    return y
