"""An Optax transformation that prunes while it trains, and may move the pattern as it goes.

The cubic schedule is from Zhu and Gupta (2017). Regrowth at random is SET (Mocanu and
others, 2018), and by the gradient RigL (Evci and others, 2020).
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsparse._src.core.dense_weights import Roles
from jaxsparse._src.core.ranking import count_kept
from jaxsparse._src.core.sharding import if_explicit, replicate
from jaxsparse._src.ops.trees import is_matrix, path_name
from jaxsparse._src.pruning import names
from jaxsparse._src.pruning.keep_zeros import as_optimizer, masked
from jaxsparse._src.pruning.masks import first_mask, next_mask
from jaxsparse._src.pruning.prune import Layout, as_pattern
from jaxsparse._src.pruning.tree_models import TreeModel, has_collections, is_whole, value_of
from jaxsparse._src.pruning.weights import Axes, Where, chosen, with_axes

_CALLER = "pruning_schedule"


class PruningState(NamedTuple):
    step: jax.Array  # the count of updates so far
    masks: dict[str, jax.Array]  # of the kernels by their paths, and true where an entry is kept
    inner_state: Any


def pruning_schedule(
    tx: optax.GradientTransformation,
    pattern: Layout = "2:4",
    amount: float | None = None,
    *,
    begin: int,
    end: int,
    every: int,
    regrow: str | None = None,
    where: Where | None = None,
    axes: Axes | None = None,
    drop_fraction: float = 0.3,
    key: jax.Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an Optax optimizer, so that it prunes the linear kernels by magnitude while it trains them.

    Each matrix goes from the zeros that `init` sees to the pattern, along a cubic curve, and has it after `end`
    updates. Kernels stay dense arrays with exact zeros, so a jitted step is compiled once. `update` needs `params`.

    Args:
        tx: The optimizer. It sees zero gradients where a kernel is pruned.
        pattern: `"2:4"` or another `"N:M"`, `"unstructured"` or a block shape, as in `prune`.
        amount: The fraction of entries or blocks that is dropped in the end. N:M needs none. A matrix that starts with
            more zeros keeps that many.
        begin: The number of updates before pruning starts.
        end: The number after which the pattern no longer changes.
        every: The number between two changes.
        regrow: With `"gradient"` (RigL) or `"random"` (SET), each change also drops some of the smallest weights, and
            lets as many others train from zero: those with the largest gradients, or any.
        where: Picks kernels by their paths, as in `prune_model`. It can pick convolutions too.
        axes: Counts the `(batch, in, out)` axes of a kernel that has more than two, as in `prune_model`. Without it,
            unstructured pruning takes such a kernel for a stack, whose matrices are its last two axes.
        drop_fraction: The share of the kept weights that regrowth moves at first. It falls to zero along a cosine.
        key: A random key, for `regrow="random"`. The default is `jax.random.key(0)`.

    Examples:
        >>> import jax.numpy as jnp, optax, jaxsparse
        >>> tx = jaxsparse.pruning_schedule(optax.sgd(0.0), "2:4", begin=0, end=10, every=2)
        >>> params = {"w": jnp.array([[1.0], [4.0], [2.0], [3.0]])}
        >>> state = tx.init(params)
        >>> for _ in range(10):
        ...     updates, state = tx.update({"w": jnp.ones((4, 1))}, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> params["w"].ravel().tolist()
        [0.0, 4.0, 0.0, 3.0]
    """
    inner, pattern = as_optimizer(tx, _CALLER), as_pattern(pattern, amount, _CALLER)
    steps = _Steps(begin, end, every)
    if regrow not in (None, "gradient", "random"):
        raise ValueError(f"{_CALLER}: regrow must be None, 'gradient' or 'random', not {regrow!r}")
    count_kept(0, drop_fraction, f"{_CALLER}: drop_fraction")

    def init(params: Any) -> PruningState:
        count, arrays = jnp.zeros((), jnp.int32), _by_path(params)
        # Optax passes an empty tree to find what in a state is shaped like the parameters. The masks are not.
        if not arrays:
            return PruningState(count, count, inner.init(params))  # type: ignore[arg-type]
        masks = {
            path: _on_matrices(functools.partial(first_mask, pattern), roles, arrays[path])
            for path, roles in _kernels(params, pattern, where, axes).items()
        }
        return PruningState(count, masks, inner.init(params))

    def update(
        updates: Any, state: PruningState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, PruningState]:
        if params is None:
            raise ValueError(f"{_CALLER} ranks the parameters, so call update(gradients, state, params)")
        kernels, count = _kernels(params, pattern, where, axes), optax.safe_increment(state.step)
        weights, gradients = _by_path(params), _by_path(updates)
        updates = _with_kernels(
            updates, {path: masked(gradients[path], state.masks[path]) for path in kernels}
        )
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        moves = {
            path: masked(move, state.masks[path])
            for path, move in _by_path(updates).items()
            if path in kernels
        }

        def changed() -> dict[str, jax.Array]:
            left, masks = steps.left(count), {}
            moved = None if regrow is None else drop_fraction * steps.cosine(count)
            change = functools.partial(next_mask, pattern, amount, left, moved)
            seed = jax.random.fold_in(jax.random.key(0) if key is None else key, count)
            for i, (path, roles) in enumerate(kernels.items()):
                w, promise = weights[path] + moves[path], gradients[path]
                if regrow == "random":
                    promise = jax.random.uniform(jax.random.fold_in(seed, i), w.shape)
                masks[path] = _on_matrices(change, roles, w, state.masks[path], promise)
            return masks

        masks = jax.lax.cond(steps.changes(count), changed, lambda: state.masks)
        final = {
            path: jnp.where(
                masks[path], move, -weights[path].astype(jnp.promote_types(move.dtype, weights[path].dtype))
            )
            for path, move in moves.items()
        }
        return _with_kernels(updates, final), PruningState(count, masks, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


@dataclasses.dataclass(frozen=True)
class _Steps:
    """When the pattern changes, by the count of updates, of which the first is 1."""

    begin: int
    end: int
    every: int

    def __post_init__(self) -> None:
        whole = all(isinstance(count, numbers.Integral) for count in (self.begin, self.end, self.every))
        if not (whole and 0 <= self.begin <= self.end < 2**31 and 1 <= self.every < 2**31):
            raise ValueError(
                f"{_CALLER} counts updates, so it needs whole numbers with 0 <= begin <= end and every >= 1, not "
                f"begin={self.begin!r}, end={self.end!r} and every={self.every!r}"
            )

    def changes(self, count: jax.Array) -> jax.Array:
        between = (count > self.begin) & (count < self.end) & ((count - self.begin) % self.every == 0)
        return between | (count == max(self.end, 1))

    def left(self, count: jax.Array) -> jax.Array:
        """Returns the share that a change leaves of the entries which are still to go."""
        to_go = self._to_go(count)
        return (to_go / (to_go + self.every)) ** 3

    def cosine(self, count: jax.Array) -> jax.Array:
        return (1 - jnp.cos(math.pi * (self._to_go(count) / max(1, self.end - self.begin)))) / 2

    def _to_go(self, count: jax.Array) -> jax.Array:
        return (self.end - count).clip(0).astype(jnp.float32)


def _kernels(params: Any, pattern: Layout, where: Where | None, axes: Axes | None) -> dict[str, Roles]:
    """Returns the roles of the axes of each kernel to prune, by its path."""
    # Two leaves that happen to be one array before the first step are two kernels under jit.
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), params)
    weights = [
        dataclasses.replace(weight, linear=True) if where and names.is_kernel(weight.path) else weight
        for weight in TreeModel(shapes).weights
    ]
    kernels = {}
    for weight in chosen(weights, where, axes, _CALLER):
        if is_matrix(weight.value):
            raise TypeError(f"{_CALLER} takes dense kernels, but {weight.path!r} is a sparse matrix")
        if 0 in weight.value.shape:
            continue
        if pattern == "unstructured" and axes is None and weight.roles is None:
            kernels[weight.path] = Roles.counted(weight.value.ndim - 2, 1, 1)
        elif roles := (with_axes(weight, axes, _CALLER) if weight.takes_axes else weight).roles:
            kernels[weight.path] = roles
    return kernels


def _by_path(tree: Any) -> dict[str, jax.Array]:
    own = tree.get("params") if has_collections(tree) else tree
    return {
        path_name(keys): value_of(node) for keys, node in jax.tree.leaves_with_path(own, is_leaf=is_whole)
    }


def _with_kernels(tree: Any, kernels: dict[str, jax.Array]) -> Any:
    prefix = "params/" if has_collections(tree) else ""
    replaced = {prefix + path: kernel for path, kernel in kernels.items()}
    return jax.tree.map_with_path(
        lambda keys, node: jax.tree.map(lambda leaf: replaced.get(path_name(keys), leaf), node),
        tree,
        is_leaf=is_whole,
    )


def _on_matrices(fn: Callable[..., jax.Array], roles: Roles, w: jax.Array, *others: jax.Array) -> jax.Array:
    """Maps a function over the matrices of a kernel and of arrays like it. The result is sharded as the kernel is."""
    w = jnp.asarray(w)
    stacks = [roles.as_matrices(replicate(array, *range(w.ndim))) for array in (w, *others)]
    results = jax.vmap(fn)(*(stack.reshape(-1, *stack.shape[-2:]) for stack in stacks))
    result, sharding = roles.as_weight(results, w.shape), if_explicit(w)
    return result if sharding is None else jax.sharding.reshard(result, sharding)
