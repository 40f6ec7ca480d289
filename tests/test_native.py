"""Which code a product lowers to, and what it says when that is slow."""

import itertools
import re
import types
import warnings

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_product, normal, semi

import jaxsparse
from jaxsparse import SparseEfficiencyWarning, matmul
from jaxsparse._src.core import diagnostics, native

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def blocks(side=16):
    return lambda w: jaxsparse.prune(w, (side, side), 0.5)


def in_8_bits(make, **options):
    return lambda w: jaxsparse.quantize(make(w), jnp.int8, **options)


def lower(fn, platform, m=4, k=32, n=16, dtype="bfloat16", make=jaxsparse.prune):
    """The custom calls of fn(x, w) on a platform, and the warnings raised on the way."""
    jax.clear_caches()
    w = jax.eval_shape(make, jax.ShapeDtypeStruct((k, n), dtype))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        text = (
            jax.jit(fn)
            .trace(jax.ShapeDtypeStruct((m, k), dtype), w)
            .lower(lowering_platforms=(platform,))
            .as_text()
        )
    found = re.findall(r"custom_call @jaxsparse_[a-z]+_(\w+)", text)
    calls = [name for name in ("matmul", "sampled", "expand", "gather", "quantize") if name in found]
    return calls, [str(w.message) for w in caught if w.category is SparseEfficiencyWarning]


@pytest.fixture(autouse=True)
def a_usable_gpu(monkeypatch):
    diagnostics.warn_slow.cache_clear()
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(native, "cuda_problem", lambda: "")
    yield
    jax.clear_caches()


def train(x, w):
    loss = lambda x, v: (matmul(x, w.with_values(v), activation="relu") ** 2).sum()
    return jax.grad(loss, (0, 1))(x, w.values)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_our_platforms_get_our_kernels(platform):
    assert lower(matmul, platform) == (["matmul"], [])
    assert lower(train, platform) == (["matmul", "expand", "gather"], [])
    assert lower(lambda x, w: matmul(x, w, backend="xla"), platform) == ([], [])


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_blocks_and_8_bit_values_have_kernels(platform):
    assert lower(train, platform, make=blocks()) == (["matmul", "sampled"], [])
    for make, activations in itertools.product([jaxsparse.prune, blocks()], [False, True]):
        calls = ["matmul", "quantize"] if activations and platform == "cuda" else ["matmul"]
        make = in_8_bits(make, activations=activations)
        assert lower(matmul, platform, make=make) == (calls, [])
        assert lower(lambda x, w: matmul(x, w, backend="xla"), platform, make=make) == ([], [])


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_other_platforms_get_the_reference(platform):
    assert lower(train, platform) == ([], [])
    assert lower(train, platform, make=blocks()) == ([], [])
    assert lower(matmul, platform, make=in_8_bits(jaxsparse.prune, activations=True)) == ([], [])
    with pytest.raises(RuntimeError, match="only for CPUs and CUDA"):
        lower(lambda x, w: matmul(x, w, backend="native"), platform)


@pytest.mark.parametrize(
    ("fn", "sizes", "calls", "advice"),
    [
        (lambda x, w: x @ w.T, {"n": 32}, ["expand"], "axis that is summed over"),
        (matmul, {"m": 512, "dtype": "float32"}, ["expand"], "Cast both operands"),
        (matmul, {"k": 4096, "n": 4097}, ["matmul"], "multiples of 8"),
        (matmul, {"m": 512, "k": 512, "n": 512, "make": blocks(8)}, ["matmul"], "multiples of 16"),
        (
            matmul,
            {"m": 512, "k": 512, "n": 512, "make": blocks(), "dtype": "float32"},
            ["matmul"],
            "bfloat16",
        ),
        (matmul, {"make": in_8_bits(jaxsparse.prune), "dtype": "float32"}, ["matmul"], "widened in memory"),
    ],
)
def test_a_slow_gpu_product_says_so_once(fn, sizes, calls, advice):
    found, (message,) = lower(fn, "cuda", **sizes)
    assert found == calls and advice in message
    assert lower(fn, "cuda", **sizes) == (calls, [])


def test_few_float32_tokens_have_a_gpu_kernel():
    assert lower(matmul, "cuda", dtype="float32") == (["matmul"], [])


def test_blackwell_expands_for_many_tokens(monkeypatch):
    monkeypatch.setattr(
        native, "local_gpus", lambda: [types.SimpleNamespace(compute_capability="10.0", local_hardware_id=0)]
    )
    assert [lower(matmul, "cuda", m=m) for m in (16, 4096)] == [(["matmul"], []), (["expand"], [])]


@pytest.mark.parametrize(
    ("capability", "backend", "m", "k", "expected"),
    [
        ("9.0", None, 400, 4096, 114 * 4 * (256 * 192 + 12)),
        ("9.0", None, 16, 4096, 0),
        ("9.0", None, 65536, 4096, 0),
        ("9.0", None, 400, 256, 0),
        ("9.0", "portable", 400, 4096, 0),
        ("8.0", None, 400, 4096, 0),
    ],
)
def test_only_products_that_may_divide_tiles_get_scratch(monkeypatch, capability, backend, m, k, expected):
    gpu = types.SimpleNamespace(compute_capability=capability, local_hardware_id=0, core_count=114)
    monkeypatch.setattr(native, "local_gpus", lambda: [gpu])
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((m, k), (k, 14336)))
    traced = jax.jit(lambda x, w: matmul(x, w, backend=backend)).trace(x, jax.eval_shape(jaxsparse.prune, w))
    (call,) = re.findall("@jaxsparse_semi_matmul.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert sum(map(int, re.findall(r"tensor<(\d+)xui8>", call))) == expected


def test_a_gpu_without_our_kernels_gets_the_reference_and_one_warning(monkeypatch):
    monkeypatch.setattr(native, "cuda_problem", lambda: "the driver is too old")
    calls, (message,) = lower(train, "cuda")
    assert calls == [] and "the driver is too old" in message
    assert lower(matmul, "cuda") == ([], [])
    with pytest.raises(RuntimeError, match="the driver is too old"):
        lower(lambda x, w: matmul(x, w, backend="native"), "cuda")


def test_a_module_built_with_newer_headers_is_refused(monkeypatch):
    monkeypatch.setattr(native.cpu, "jaxlib_version", "99.0.0")
    with pytest.raises(ImportError, match=r"built against jaxlib 99\.0\.0"):
        native._load("jaxsparse._src._cpu", "cpu")


@on_gpu
def test_this_gpu_runs_our_kernels():
    assert native.cuda_problem() == ""
    assert "compute capability" not in native.cuda.device_problem(0)
    assert native.cuda.device_problem(999) == "invalid device ordinal"


@on_gpu
@pytest.mark.parametrize("backend", ["native", "portable"])
def test_offsets_past_32_bits(backend):
    m, (w, dense) = 2**24 + 5, semi((264, 264), "bfloat16")
    tail = normal((9, 264), "bfloat16")
    last = jax.jit(lambda tail: matmul(jnp.pad(tail, ((m - 9, 0), (0, 0))), w, backend=backend)[-9:])
    assert_product(last(tail), tail, dense)
