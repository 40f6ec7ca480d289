"""Which code a product lowers to, what it says when that is slow, and the handlers' own checks."""

import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_product, normal, semi

import jaxsparse
from jaxsparse import SparseEfficiencyWarning, matmul
from jaxsparse._src.core import diagnostics, native

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def lower(fn, platform, m=4, k=32, n=16, dtype="bfloat16"):
    """The custom calls of fn(x, w) on a platform, and the warnings raised on the way."""
    jax.clear_caches()
    w = jax.eval_shape(jaxsparse.prune, jax.ShapeDtypeStruct((k, n), dtype))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        text = (
            jax.jit(fn)
            .trace(jax.ShapeDtypeStruct((m, k), dtype), w)
            .lower(lowering_platforms=(platform,))
            .as_text()
        )
    calls = [name for name in ("matmul", "expand", "gather") if f"custom_call @jaxsparse_semi_{name}" in text]
    return calls, [str(w.message) for w in caught if w.category is SparseEfficiencyWarning]


@pytest.fixture(autouse=True)
def a_usable_gpu(monkeypatch):
    diagnostics.warn_slow.cache_clear()
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(native, "cuda_problem", lambda: "")
    yield
    jax.clear_caches()


def train(x, w):
    return jax.grad(lambda x, v: (matmul(x, w.with_values(v), activation="relu") ** 2).sum(), (0, 1))(
        x, w.values
    )


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_our_platforms_get_our_kernels(platform):
    assert lower(matmul, platform) == (["matmul"], [])
    assert lower(train, platform) == (["matmul", "expand", "gather"], [])
    assert lower(lambda x, w: matmul(x, w, backend="xla"), platform) == ([], [])


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_other_platforms_get_the_reference(platform):
    assert lower(train, platform) == ([], [])
    with pytest.raises(RuntimeError, match="only for CPUs and CUDA"):
        lower(lambda x, w: matmul(x, w, backend="native"), platform)


@pytest.mark.parametrize(
    ("fn", "sizes", "calls", "advice"),
    [
        (lambda x, w: x @ w.T, {"n": 32}, ["expand"], "axis that is summed over"),
        (matmul, {"m": 512, "dtype": "float32"}, ["expand"], "Cast both operands"),
        (matmul, {"k": 4096, "n": 4097}, ["matmul"], "multiples of 8"),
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
        native, "_local_gpus", lambda: [types.SimpleNamespace(compute_capability="10.0", local_hardware_id=0)]
    )
    assert [lower(matmul, "cuda", m=m) for m in (16, 4096)] == [(["matmul"], []), (["expand"], [])]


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


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def options(activation=0, scales=0):
    return {"activation": np.int32(activation), "scales": np.int32(scales), "portable": False}


GOOD = {
    "x": zeros(2, 16),
    "values": zeros(8, 4),
    "meta": zeros(1, 4, dtype="uint16"),
    "y": zeros(2, 4),
    "activation": 0,
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": zeros(2, 17)}, r"17 rows needs values\[..., 16, n\].*got values\[8,4\]"),
        ({"x": zeros(2, 16, dtype="float16")}, "one dtype"),
        ({"x": zeros(2, 0)}, "empty"),
        ({"meta": zeros(1, 4)}, "meta must be uint16"),
        ({"meta": zeros(1, 5, dtype="uint16")}, "needs values"),
        ({"meta": zeros(2, 1, 4, dtype="uint16")}, "number of patterns"),
        ({"values": zeros(3, 8, 4)}, "same number of rows"),
        ({"y": zeros(3, 4)}, "y must have"),
        ({"y": zeros(2, 4, dtype="float16")}, "result must have"),
        ({"bias": zeros(3)}, "one number per feature"),
        ({"activation": 9}, "unknown activation"),
        ({"scales": 1}, "after scales that suit"),
        ({"scales": 1, "bias": zeros(4)}, "after scales that suit"),
        ({"scales": 1, "bias": zeros(5), "values": zeros(8, 4, dtype="int8")}, "one per feature or token"),
    ],
)
def test_the_product_handler_returns_errors(change, message):
    given = GOOD | change
    results = [given["y"], *[zeros(1 << 16, dtype="uint8")] * (jax.default_backend() == "cpu")]
    operands = [given[name] for name in ("x", "values", "meta", "bias") if name in given]
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call = jax.ffi.ffi_call("jaxsparse_semi_matmul", results)
        jax.block_until_ready(call(*operands, options=options(given["activation"], given.get("scales", 0))))


def test_the_cpu_handler_checks_its_scratch():
    call = jax.ffi.ffi_call("jaxsparse_semi_matmul", [GOOD["y"], zeros(8, dtype="uint8")])
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises(jax.errors.JaxRuntimeError, match="bytes of scratch"),
    ):
        jax.block_until_ready(call(GOOD["x"], GOOD["values"], GOOD["meta"], options=options()))


@pytest.mark.parametrize(
    ("name", "operands", "results", "message"),
    [
        ("expand", [GOOD["values"], GOOD["meta"]], [zeros(16, 5)], "as many matrices and columns"),
        ("gather", [zeros(16, 4, dtype="float16"), GOOD["meta"]], [GOOD["values"]], "one dtype"),
        ("pack", [zeros(2, 16, 4)], [zeros(2, 8, 4), GOOD["meta"]], "one pattern for each"),
    ],
)
def test_the_conversion_handlers_return_errors(name, operands, results, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(jax.ffi.ffi_call(f"jaxsparse_semi_{name}", results)(*operands))
