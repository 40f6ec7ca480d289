"""Trains a graph convolutional network and a graph-attention layer to classify the nodes of a graph.

python examples/gcn.py                   on a generated graph of communities
python examples/gcn.py cora.mtx.gz       on a square Matrix Market file, whose entries are the edges

The task is made up for the graph: neighbours tend to share a class, and a node's features show its class through
so much noise that a model must consult the neighbours.
"""

import argparse
import gzip
import io
import json
import zlib
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.io
import scipy.sparse
from flax import nnx

import jaxsparse

CLASSES, FEATURES, NOISE = 6, 24, 3.0
MOST_NODES, MOST_EDGES = 10**7, 10**8


class Graph(NamedTuple):
    """Edges in both directions, and a loop at each node."""

    receivers: jax.Array
    senders: jax.Array
    nodes: int

    def adjacency(self, keep: jax.Array | None = None) -> jaxsparse.CSR:
        """Each row averages a node's neighbours, over the edges to `keep`, which may change at every step."""
        keep = jnp.ones(len(self.senders), bool) if keep is None else keep | (self.senders == self.receivers)
        order = jnp.argsort(~keep)
        edges = self.receivers[order], self.senders[order], jnp.ones(len(order))
        a = jaxsparse.CSR.from_coo(*edges, (self.nodes, self.nodes), count=keep.sum())
        return a / a.sum(1)[:, None]


class GCN(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 32) -> None:
        self.first, self.second = (
            nnx.Linear(FEATURES, width, rngs=rngs),
            nnx.Linear(width, CLASSES, rngs=rngs),
        )

    def __call__(self, a: jaxsparse.CSR, x: jax.Array) -> jax.Array:
        return a @ self.second(jaxsparse.matmul(a, self.first(x), activation="relu"))


class GraphAttention(nnx.Module):
    """Each head weighs a node's neighbours by a softmax of dot products. The heads share one pattern."""

    def __init__(self, rngs: nnx.Rngs, heads: int = 4, width: int = 8) -> None:
        self.project = nnx.LinearGeneral(FEATURES, (3, heads, width), rngs=rngs)
        self.classify = nnx.LinearGeneral((heads, width), CLASSES, axis=(1, 2), rngs=rngs)

    def __call__(self, a: jaxsparse.CSR, x: jax.Array) -> jax.Array:
        queries, keys, values = self.project(x).transpose(1, 2, 0, 3)
        scores = jaxsparse.sampled_matmul(queries, keys.mT, a) / queries.shape[-1]
        return self.classify((jaxsparse.softmax(scores) @ values).swapaxes(0, 1))


def undirected(rows: np.ndarray, columns: np.ndarray, nodes: int) -> Graph:
    loops = np.arange(nodes)
    ends = np.concatenate([rows, columns, loops]), np.concatenate([columns, rows, loops])
    receivers, senders, _ = jaxsparse.CSR.from_coo(
        *ends, np.ones(len(ends[0]), bool), (nodes, nodes)
    ).to_coo()
    return Graph(receivers, senders, nodes)


def generate(nodes: int, rng: np.random.Generator) -> tuple[Graph, np.ndarray]:
    """Degrees follow a power law, and four edges in five stay within a class."""
    senders = (nodes * rng.random(8 * nodes) ** 2).astype(int)
    receivers = rng.integers(nodes // CLASSES, size=len(senders)) * CLASSES
    receivers += (
        np.where(rng.random(len(senders)) < 0.8, senders, rng.integers(CLASSES, size=len(senders))) % CLASSES
    )
    return undirected(receivers, senders, nodes), np.arange(nodes) % CLASSES


def read(path: Path, rng: np.random.Generator) -> tuple[Graph, np.ndarray]:
    """Classes come from noise that has spread along the edges."""
    data = path.read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    text = io.StringIO(data.decode(json.detect_encoding(data), "replace"), newline=None).read().strip() + "\n"
    rows, columns, entries, *_ = scipy.io.mminfo(io.StringIO(text))
    if rows != columns or not 2 <= rows <= MOST_NODES or entries > MOST_EDGES:
        raise ValueError(
            f"it is {rows} x {columns} with {entries} entries, but a graph needs a square matrix "
            f"of 2 to {MOST_NODES:,} rows and up to {MOST_EDGES:,} entries"
        )
    matrix = scipy.sparse.coo_array(scipy.io.mmread(io.StringIO(text), spmatrix=False))
    graph, field = undirected(matrix.row, matrix.col, rows), rng.standard_normal((rows, CLASSES), np.float32)
    a = graph.adjacency()
    for _ in range(10):
        field = a @ field
    return graph, np.argmax(field - field.mean(0), axis=1)


def train(model: nnx.Module, graph: Graph, x: jax.Array, labels: jax.Array, steps: int) -> float:
    """On half of the nodes, dropping a tenth of the edges at each step. Returns the accuracy on the rest."""
    optimizer, seen = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param), held_out(graph.nodes) == 0

    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer, key: jax.Array, edges: tuple, x: jax.Array) -> None:
        a = Graph(*edges, len(x)).adjacency(jax.random.bernoulli(key, 0.9, edges[0].shape))

        def loss(model: nnx.Module) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(model(a, x), labels).mean(where=seen)

        optimizer.update(model, nnx.grad(loss)(model))

    for i in range(steps):
        step(model, optimizer, jax.random.key(i), graph[:2], x)
    return float((model(graph.adjacency(), x).argmax(1) == labels).mean(where=~seen))


def held_out(nodes: int) -> np.ndarray:
    return np.random.default_rng(1).permutation(nodes) % 2


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="Matrix Market, gzipped or not")
    parser.add_argument("--nodes", type=int, default=20_000, help="of the generated graph")
    parser.add_argument("--steps", type=int, default=60)
    args, rng = parser.parse_args(arguments), np.random.default_rng(0)
    if not CLASSES <= args.nodes <= MOST_NODES:
        parser.error(f"--nodes must be from {CLASSES} to {MOST_NODES:,}")
    try:
        graph, labels = generate(args.nodes, rng) if args.file is None else read(args.file, rng)
    except (OSError, EOFError, ValueError, OverflowError, zlib.error) as error:
        raise SystemExit(f"cannot read {args.file}: {error}") from None

    means = rng.standard_normal((CLASSES, FEATURES))
    x = means[labels] + NOISE * rng.standard_normal((graph.nodes, FEATURES))
    nearest = (x @ means.T - (means**2).sum(1) / 2).argmax(1)
    print(f"{graph.nodes} nodes and {len(graph.senders)} edges. Accuracy on the half that is held out:")
    print(f"  features alone: {(nearest == labels)[held_out(graph.nodes) == 1].mean():.1%}")
    for model in GCN(nnx.Rngs(0)), GraphAttention(nnx.Rngs(0)):
        accuracy = train(model, graph, jnp.asarray(x, jnp.float32) / NOISE, jnp.asarray(labels), args.steps)
        print(f"  {type(model).__name__}: {accuracy:.1%}")


if __name__ == "__main__":
    main()
