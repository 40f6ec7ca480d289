"""`rewrite`, which adds to the rerouting of products what Flax's boxes and modules need."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxsparse._src.flax.annotations import dense_box
from jaxsparse._src.flax.boxes import has_boxes, unboxed
from jaxsparse._src.flax.replacements import with_replacements, with_stock_layers
from jaxsparse._src.flax.variables import is_node
from jaxsparse._src.ops.trees import is_matrix, key_of
from jaxsparse._src.transform.rewriting import rerouted
from jaxsparse._src.transform.static_leaves import check_static, jitted

_TRAINING = "To train, rewrite the loss alone, and take its gradient and update the model outside."


def rewrite(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn`, taking sparse matrices wherever in its arguments it took dense arrays.

    `fn` sees each matrix as the dense weight. Its products with that weight run sparse, however they are written.
    Any other use expands the weight, with a `SparseEfficiencyWarning`.

    The result is jitted, and traces `fn` once for each signature. Leaves that are not arrays, such as Python's
    numbers, are static. Changes to the variables of NNX modules among the arguments are kept, as under `nnx.jit`.

    Examples:
        >>> import jax.numpy as jnp, jaxsparse
        >>> w = jaxsparse.prune(jnp.array([[1.0], [-4.0], [2.0], [3.0]]))
        >>> jaxsparse.rewrite(lambda p, x: jnp.einsum("i,io->o", x, p["w"]))({"w": w}, jnp.ones(4)).tolist()
        [-1.0]
    """
    if not callable(fn):
        raise TypeError(f"rewrite takes a function, such as model.apply, not {type(fn).__name__}")

    run = jitted(functools.partial(_run, fn), getattr(fn, "__name__", "rewritten"))

    @functools.wraps(fn, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        nodes: list[Any] = []

        def prepared(leaf: Any) -> Any:
            if is_node(leaf):
                nodes.append(leaf)
                return _Place(len(nodes) - 1)
            if is_matrix(leaf) and has_boxes(leaf):
                return dense_box(leaf, unboxed(leaf)).replace_boxed(unboxed(leaf))
            return leaf

        arguments = jax.tree.map(
            prepared, (args, kwargs), is_leaf=lambda leaf: is_node(leaf) or is_matrix(leaf)
        )
        check_static(arguments, "rewrite")
        result, changed = run((arguments, nnx.split(nodes) if nodes else None))
        if changed is not None:
            nnx.update(nodes, changed)
        return _with_nodes(result, nodes) if nodes else result

    return rewritten


def _run(fn: Callable[..., Any], tree: Any) -> tuple[Any, nnx.State | None]:
    """Returns the result, and the variables that have changed. `fn` gets stock NNX layers in place of sparse ones."""
    arguments, graph = tree
    sparse = set()
    if graph:
        graph = nnx.split(nodes := with_stock_layers(nnx.merge(*graph), lambda matrix: matrix))
        sparse = {path for path, leaf in nnx.to_flat_state(graph[1]) if is_matrix(_value(leaf))}
        if sparse and any(isinstance(node, nnx.Optimizer) for node in nodes):
            raise TypeError(
                f"rewrite got an optimizer, whose state does not fit the dense weights that it shows. {_TRAINING}"
            )
    result, changed = rerouted(functools.partial(_call, fn), (arguments, graph), _name)
    for path, variable in changed.items():
        if path in sparse and not is_matrix(_value(variable)):
            raise TypeError(
                f"rewrite: the function changes the sparse weight {'/'.join(map(str, path[1:]))!r}. {_TRAINING}"
            )
    kept = {path: variable for path, variable in changed.items() if path not in sparse}
    return jax.tree.map(_with_holders, result, is_leaf=is_node), nnx.from_flat_state(kept) if kept else None


def _call(fn: Callable[..., Any], tree: Any) -> tuple[Any, dict[Any, Any]]:
    arguments, graph = tree
    nodes = nnx.merge(*graph) if graph else []
    before = {path: _value(leaf) for path, leaf in nnx.to_flat_state(graph[1])} if graph else {}
    args, kwargs = _with_nodes(arguments, nodes)
    places = {id(node): _Place(i) for i, node in enumerate(nodes)}
    result = jax.tree.map(lambda leaf: places.get(id(leaf), leaf), fn(*args, **kwargs), is_leaf=is_node)
    return result, collections.OrderedDict(
        (path, leaf)
        for path, leaf in nnx.to_flat_state(nnx.state(nodes))
        if path not in before or _value(leaf) is not before[path]
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands in the arguments for an NNX object. Those are split together, so that what they share stays shared."""

    number: int


def _with_nodes(tree: Any, nodes: list[Any]) -> Any:
    def is_unit(node: Any) -> bool:
        return isinstance(node, _Place) or is_node(node) or is_matrix(node)

    return jax.tree.map(
        lambda leaf: nodes[leaf.number] if isinstance(leaf, _Place) else leaf, tree, is_leaf=is_unit
    )


def _with_holders(node: Any) -> Any:
    """Gives a module that the function has made, or taken out of another, its sparse layers back."""
    if not isinstance(node, nnx.Module):
        return node
    values = {id(leaf): _value(leaf) for _, leaf in nnx.iter_graph(node) if isinstance(leaf, nnx.Variable)}
    return with_replacements(node, {key: value for key, value in values.items() if is_matrix(value)})


def _value(leaf: Any) -> Any:
    """A module's state has variables, and bare arrays."""
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


def _name(path: tuple[Any, ...]) -> str:
    """Names a weight by its path within its argument, or else by the argument."""
    keys = [str(key_of(step)) for step in path]
    inner = keys[3:-1] if keys[0] == "1" else keys[3:]
    return "/".join(inner) or f"argument {keys[2]}"
