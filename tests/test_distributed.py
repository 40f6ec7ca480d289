"""Two processes over loopback. This file is also the program that each runs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from helpers import assert_trees_close, block, normal, semi
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse

SPECS = {"up": P(None, "model"), "down": P("model"), "head": P(None, "model")}


def loss(weights, x):
    return jnp.sin(jax.nn.relu(x @ weights["up"]) @ weights["down"] @ weights["head"] / 64).sum()


@jax.jit
def step(weights, x):
    params, sparsity = jaxsparse.split(weights)
    gradients = jax.grad(lambda params: loss(jaxsparse.merge(params, sparsity), x))(params)
    return jaxsparse.merge(jax.tree.map(lambda p, g: p - g / 8, params, gradients), sparsity)


def spread(tree, specs, mesh):
    """Abstract, with the shardings on that mesh."""
    own = jaxsparse.shardings(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    return jax.tree.map(lambda leaf, s: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=s), tree, own)


def work(port, rank, folder):
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}")
    weights = {
        "up": semi((32, 64))[0],
        "down": jaxsparse.quantize(semi((64, 32))[0], jnp.int8),
        "head": jaxsparse.Panels.from_matrix(block((32, 16), (4, 4))[0], 4),
    }
    weights, x = jax.device_get(weights), normal((4, 32))
    once = step(weights, x)
    twice = step(once, x)

    def put(tree, specs, mesh):
        return jax.tree.map(
            lambda leaf, like: jax.make_array_from_callback(leaf.shape, like.sharding, leaf.__getitem__),
            tree,
            spread(tree, specs, mesh),
        )

    first = jax.make_mesh((2, 2), ("model", "data"), (AxisType.Auto,) * 2)
    second = jax.make_mesh((1, 4), ("data", "model"), (AxisType.Explicit,) * 2)
    trained = step(put(weights, SPECS, first), put(x, P("data"), first))
    assert not trained["up"].values.is_fully_addressable
    assert_trees_close(process_allgather(trained, tiled=True), once)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", trained)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(folder / "checkpoint", spread(weights, SPECS, second))
    assert restored["down"].meta.addressable_shards[0].data.shape == (1, 32)
    with jax.set_mesh(second):
        trained = step(restored, put(x, P("data"), second))
    assert_trees_close(process_allgather(trained, tiled=True), twice)
    assert not np.array_equal(twice["up"].values, once["up"].values)


def test_train_save_and_restore_onto_another_mesh(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    processes = [
        subprocess.Popen([sys.executable, __file__, str(port), str(rank), tmp_path], env=env)
        for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    work(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
