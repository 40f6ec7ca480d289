"""Stacking matrices, and keeping their patterns out of an optimizer's way."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import jax

from jaxsparse._src.core.diagnostics import describe
from jaxsparse._src.core.format import wrap
from jaxsparse._src.core.matrix import SparseMatrix
from jaxsparse._src.core.pattern import Pattern
from jaxsparse._src.core.sharding import if_explicit
from jaxsparse._src.quant.quantized import Quantized
from jaxsparse._src.quant.scheme import scheme_of

Matrix = TypeVar("Matrix", bound=SparseMatrix)


def is_matrix(node: Any) -> bool:
    return isinstance(node, SparseMatrix)


def is_fixed(node: Any) -> bool:
    """Whether `split` sets it aside."""
    return isinstance(node, Pattern) or (is_matrix(node) and not node._trains)


def key_of(entry: Any) -> Any:
    """Returns the dictionary key, attribute or index that a step of JAX's key path holds."""
    return next((getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name)), entry)


def path_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def stack(matrices: Iterable[Matrix]) -> Matrix:
    """Joins matrices of one format, orientation and shape along a new leading axis, for `scan` or `vmap`.

    Those that store less than the largest are padded.
    """
    matrices = list(matrices)
    if not matrices:
        raise ValueError("stack needs at least one matrix")
    for i, matrix in enumerate(matrices):
        if not is_matrix(matrix):
            raise TypeError(f"stack takes sparse matrices, but item {i} is {describe(matrix)}")
        if not matrix.pattern.is_like(matrices[0].pattern) or matrix.shape != matrices[0].shape:
            raise ValueError(
                f"stack needs one format, orientation and shape, but item 0 is {matrices[0]} and item {i} is {matrix}"
            )
    kinds = [(scheme, matrix.dtype) if (scheme := scheme_of(matrix)) else None for matrix in matrices]
    for i, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ValueError(
                f"stack needs matrices quantised alike, but item 0 is {matrices[0]} and item {i} is {matrices[i]}"
            )
    return cast(Matrix, matrices[0]._stack(matrices, stack))


def split(tree: Any) -> tuple[Any, Any]:
    """Separates what trains from what must not change.

    Returns:
        `params`, the tree with each matrix replaced by its values, and `sparsity`, with each pattern at
        the same path. A `Quantized` goes wholly to `sparsity`. Dictionaries omit what the other tree holds;
        other containers hold None there.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> params, sparsity = jaxsparse.split({"w": jaxsparse.prune(jnp.ones((16, 3))), "b": jnp.ones(3)})
        >>> params["w"].shape, sparsity
        ((8, 3), {'w': SemiPattern(semi_meta=uint16[1,3])})
        >>> jaxsparse.merge(params, sparsity)["w"]
        SemiSparse(float32[16,3], nse=24)
    """

    def trained(leaf: Any) -> Any:
        return leaf if not is_matrix(leaf) else leaf.values if leaf._trains else None

    def fixed(leaf: Any) -> Any:
        return None if not is_matrix(leaf) else leaf.pattern if leaf._trains else leaf

    params, sparsity = (jax.tree.map(fn, tree, is_leaf=is_matrix) for fn in (trained, fixed))
    sparsity = _without_gaps(sparsity, lambda path: True)
    return _without_gaps(params, lambda path: _holds(sparsity, path)), sparsity


def _holds(tree: Any, path: tuple[Any, ...]) -> bool:
    return not path or (path[0] in tree and _holds(tree[path[0]], path[1:]))


def _without_gaps(tree: Any, may_go: Callable[[tuple[Any, ...]], bool], path: tuple[Any, ...] = ()) -> Any:
    if not isinstance(tree, Mapping):
        return tree
    kept = {
        key: _without_gaps(node, may_go, (*path, key))
        for key, node in tree.items()
        if jax.tree.leaves(node, is_leaf=is_fixed) or not may_go((*path, key))
    }
    return kept if isinstance(tree, dict) else cast(Any, type(tree))(kept)


def _with_gaps(params: Any, sparsity: Any) -> Any:
    """Puts None wherever `params` omits a `Quantized`."""
    if not isinstance(params, Mapping) or not isinstance(sparsity, Mapping):
        return params
    filled = {key: _with_gaps(node, sparsity.get(key)) for key, node in params.items()}
    for key in sparsity.keys() - params.keys():
        if any(map(is_matrix, jax.tree.leaves(sparsity[key], is_leaf=is_fixed))):
            filled[key] = jax.tree.map(lambda _: None, sparsity[key], is_leaf=is_fixed)
    return filled if isinstance(params, dict) else cast(Any, type(params))(filled)


def _is_box(node: Any) -> bool:
    """Whether it is one of the boxes in which Linen keeps an annotation."""
    return hasattr(type(node), "replace_boxed")


def _is_boxed_pattern(node: Any) -> bool:
    return _is_box(node) and isinstance(getattr(node, "value", None), Pattern)


def merge(params: Any, sparsity: Any) -> Any:
    """Undoes `split`, by joining each pattern with the values at its path."""

    def steps(path: tuple[Any, ...]) -> tuple[str, ...]:
        return tuple(str(key_of(step)) for step in path)

    def is_unit(node: Any) -> bool:
        return is_fixed(node) or _is_boxed_pattern(node)

    patterns = {steps(path): leaf for path, leaf in jax.tree.leaves_with_path(sparsity, is_leaf=is_unit)}

    def join(path: tuple[Any, ...], values: Any) -> Any:
        if steps(path) not in patterns:
            return values
        pattern, name = patterns.pop(steps(path)), path_name(path)
        if _is_boxed_pattern(pattern):  # whose box, like that of the values, stays inside the matrix
            patterns[steps(path)] = pattern.value
            return type(join(path, values.value if _is_box(values) else values))._unflatten(
                None, (values, pattern)
            )
        if not is_fixed(pattern):
            raise TypeError(f"merge: sparsity holds {describe(pattern)} at {name!r}, where a pattern belongs")
        if is_matrix(pattern):
            if values is not None:
                raise ValueError(
                    f"merge: at {name!r}, params holds {describe(values)} and sparsity a whole {pattern}"
                )
            return pattern
        try:
            return wrap(values, pattern)
        except TypeError as error:
            raise TypeError(f"merge: at {name!r}, {error}") from None

    def is_values(path: tuple[Any, ...], node: Any) -> bool:
        return node is None or (_is_box(node) and steps(path) in boxed)

    boxed = {path for path, pattern in patterns.items() if _is_boxed_pattern(pattern)}
    tree = jax.tree.map_with_path(
        join, _with_gaps(params, sparsity), is_leaf=is_values, is_leaf_takes_path=True
    )
    if patterns:
        raise ValueError(
            f"merge: params has no values for {', '.join(repr('/'.join(path)) for path in patterns)}. "
            "If sparsity came from a checkpoint, restore it with a target, so that its patterns keep their class."
        )
    return tree


def one_matrix(batch: SparseMatrix, index: tuple[Any, ...]) -> SparseMatrix:
    """Returns the matrix at an index for each batch dimension. A `Quantized` gives its codes."""
    at = tuple(i if size > 1 else 0 for i, size in zip(index, batch.pattern.batch_shape, strict=False))
    values = batch.matrix.values if isinstance(batch, Quantized) else batch.values
    return wrap(at_index(values, index), batch.pattern.map_index(lambda leaf: at_index(leaf, at)))


def at_index(array: Any, index: tuple[Any, ...]) -> Any:
    """Returns `array[index]`, even if an Explicit mesh shards an axis that is indexed."""
    if isinstance(array, jax.Array) and index and (sharding := if_explicit(array)):
        return array.at[index].get(out_sharding=sharding.update(spec=jax.P()))
    return array[index]
