"""What a long-running or ahead-of-time program relies on: threads, repeats, `jax.export` and the persistent cache."""

import concurrent.futures
import os
import re
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_product, assert_same_bits, block, csr, normal, semi

from jaxsparse import AttentionMask, attention, matmul, quantize, softmax, sparsify


def operands(side, seed=0):
    makers = semi, lambda shape, dtype: block(shape, (16, 16), dtype), csr
    matrices = [make((side, side), "bfloat16")[0] for make in makers]
    return jnp.asarray(normal((side, side), "bfloat16", seed)), matrices, AttentionMask.causal((side, side))


@jax.jit
def every_operation(x, matrices, mask):
    results = [x @ sparsify(x), x @ quantize(matrices[0], jnp.int8, activations=True), softmax(matrices[2])]
    for w in matrices:
        y, pull = jax.vjp(lambda x, values, w=w: x @ w.with_values(values), x, w.values)
        results += [y, pull(y), w @ x[0]]
    y, pull = jax.vjp(lambda q: attention(q, q, q, mask), x.reshape(len(x), -1, 64))
    return results, y, pull(y)


def test_many_threads_give_the_same_bits():
    inputs = [operands(256, seed) for seed in range(2)]
    expected = [every_operation(*each) for each in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda i: jax.device_get(every_operation(*inputs[i % 2])), range(64))
        for i, result in enumerate(results):
            assert_same_bits(result, expected[i % 2])


def test_ten_thousand_repeats_give_the_same_bits_in_flat_memory():
    def in_use():
        on_device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
        with open("/proc/self/statm") as sizes:
            return on_device, int(sizes.read().split()[1]) * resource.getpagesize()

    @jax.jit
    def as_bytes(*inputs):
        leaves = jax.tree.leaves(every_operation(*inputs))
        return jnp.concatenate([leaf.ravel().view(jnp.uint8) for leaf in leaves])

    if sys.platform != "linux":
        pytest.skip("reads /proc")
    inputs = operands(64)
    first = np.asarray(as_bytes(*inputs)).tobytes()

    def growth():
        before = in_use()
        for _ in range(5000):
            assert np.asarray(as_bytes(*inputs)).tobytes() == first
        return max(now - then for now, then in zip(in_use(), before, strict=True))

    # XLA itself takes some 30 MB more, at a pace that depends on the load, and then stops. A leak never does.
    growths = [growth(), growth()]
    while growths[-1] >= 2**22 and len(growths) < 12:
        growths.append(growth())
    assert growths[-1] < 2**22, growths


@pytest.mark.parametrize("make", [semi, block, csr])
@pytest.mark.parametrize("backend", [None, "xla"])
def test_export(make, backend):
    (w, dense), x = make((32, 24)), normal((3, 32))
    fn = jax.jit(lambda x, w: matmul(x, w, backend=backend))
    targets = set(re.findall(r"@(jaxsparse_\w+)", fn.lower(x, w).as_text()))
    assert bool(targets) == (backend is None)
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    assert_product(jax.export.export(fn, disabled_checks=checks)(x, w).call(x, w), x, dense)
    closed = jax.export.export(jax.jit(lambda x: fn(x, w)), disabled_checks=checks)(x)
    assert_product(jax.export.deserialize(closed.serialize()).call(x), x, dense)


CACHED = """
import jax, jax.numpy as jnp, numpy as np, jaxsparse
from jax.sharding import NamedSharding
w, x = jaxsparse.SemiSparse.from_dense(np.eye(64, dtype="float32")), np.ones((2, 64), "float32")
mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu"))
sharded = jax.device_put(w, jaxsparse.shardings(w, NamedSharding(mesh, jax.P("model"))))
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
assert all((np.asarray(jax.jit(jaxsparse.matmul)(x, each)) == 1).all() for each in (w, sharded))
print(events.count("cache_hits"))
"""


def test_the_persistent_cache_serves_another_process(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_NUM_CPU_DEVICES": "2",
    }
    hits = [
        subprocess.check_output([sys.executable, "-c", CACHED], env=os.environ | settings, text=True).strip()
        for _ in range(2)
    ]
    assert hits == ["0", "2"]
