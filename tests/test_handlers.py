"""The handlers' own checks, on custom calls that Python would never make."""

import jax
import numpy as np
import pytest

import jaxsparse  # noqa: F401, which registers them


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
SQUARE = [zeros(8, 16), zeros(1, 16, dtype="uint16")]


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
def test_the_semi_product_handler_returns_errors(change, message):
    given = GOOD | change
    results = [given["y"], *[zeros(1 << 16, dtype="uint8")] * (jax.default_backend() == "cpu")]
    operands = [given[name] for name in ("x", "values", "meta", "bias") if name in given]
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call = jax.ffi.ffi_call("jaxsparse_semi_matmul", results)
        jax.block_until_ready(call(*operands, options=options(given["activation"], given.get("scales", 0))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 0}, "positive multiple of 32"),
        ({"size": 48}, "positive multiple of 32"),
        ({"scales": zeros(1, 4)}, "one for each group"),
        ({"scales": zeros(2, 2, 4)}, "one for each group"),
        ({"scales": zeros(2, 4, dtype="float16")}, "must be float32"),
        ({"values": zeros(24, 4, dtype="uint8")}, r"48 rows needs values\[..., 16, n\]"),
        ({"values": zeros(24, 4, dtype="float16")}, "groups need values of 8 or 4 bits"),
        ({"x": zeros(2, 48, dtype="int8")}, "one dtype"),
    ],
)
def test_the_handler_for_groups_returns_errors(change, message):
    given = {
        "size": 32,
        "scales": zeros(2, 4),
        "x": zeros(2, 48, dtype="float16"),
        "values": zeros(16, 4, dtype="uint8"),
    } | change
    results = [zeros(2, 4), *[zeros(1 << 16, dtype="uint8")] * (jax.default_backend() == "cpu")]
    operands = given["scales"], given["x"], given["values"], zeros(3, 4, dtype="uint16")
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call = jax.ffi.ffi_call("jaxsparse_semi_group_matmul", results)
        jax.block_until_ready(call(*operands, options=options(), group_size=np.int32(given["size"])))


def test_the_index_of_a_layer_is_checked_and_stays_inside_the_stack():
    results = [GOOD["y"], *[zeros(1 << 16, dtype="uint8")] * (jax.default_backend() == "cpu")]
    values, meta = np.float32([1, 2, 3])[:, None, None] + GOOD["values"], np.full((3, 1, 4), 0x4444, "uint16")

    def call(layer, meta=meta):
        product = jax.ffi.ffi_call("jaxsparse_semi_layer_matmul", results)
        return float(product(layer, GOOD["x"] + 1, values, meta, options=options())[0][0, 0])

    assert [call(np.int32(layer)) for layer in (-5, 0, 1, 2, 2**31 - 1)] == [8, 8, 16, 24, 24]
    for arguments in [np.float32(0)], [np.int32([0, 1])], [np.int32(0), meta[:1]]:
        with pytest.raises(
            jax.errors.JaxRuntimeError, match="one int32 as its index, and a pattern of its own"
        ):
            call(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rest": [np.int32([1, 1, 0])]}, "an int32 size for each matrix"),
        ({"rest": [np.float32([1, 1])]}, "an int32 size for each matrix"),
        ({"all_groups": np.int32(1)}, "an int32 size for each matrix"),
        ({"all_groups": np.int32(4), "rest": [np.int32([1, 1])] * 2}, "at most one int32 start"),
        ({"layered": True, "rest": [np.int32([1, 1]), np.int32([0])]}, "one int32 as its index"),
        ({"dtype": "int8"}, "x in 16 bits or more"),
    ],
)
def test_the_ragged_handler_returns_errors(change, message):
    ragged = {
        "all_groups": np.int32(2),
        "layered": False,
        "group_size": np.int32(0),
        "rest": [np.int32([1, 1])],
    } | change
    dtype = ragged.pop("dtype", "float32")
    x, values = GOOD["x"].astype(dtype), zeros(2, 8, 4, dtype=dtype)
    operands = x, values, zeros(2, 1, 4, dtype="uint16"), *ragged.pop("rest")
    call = jax.ffi.ffi_call("jaxsparse_semi_ragged", [GOOD["y"], zeros(1 << 16, dtype="uint8")])
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(call(*operands, options=options(), ragged=ragged))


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
        ("sparsify", [zeros(16, 4)], [GOOD["values"], GOOD["meta"], *SQUARE], "multiples of 16"),
        ("sparsify", [zeros(13, 16)], SQUARE * 2, "whole words"),
        ("sparsify", [zeros(16, 16, dtype="float16")], SQUARE * 2, "one dtype"),
        ("transpose", [*SQUARE, SQUARE[1]], [zeros(2, 8, 16)], "as many matrices"),
        ("transpose", [*SQUARE, SQUARE[1]], [zeros(8, 16, dtype="float16")], "one dtype"),
    ],
)
def test_the_conversion_handlers_return_errors(name, operands, results, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(jax.ffi.ffi_call(f"jaxsparse_semi_{name}", results)(*operands))


# [2, 6] @ [6, 8], with 3 blocks of 2 x 4 listed by column.
BLOCKS = {
    "first": zeros(2, 6),
    "second": zeros(2, 8),
    "values": zeros(3, 2, 4),
    "indptr": zeros(3, dtype="int32"),
    "indices": zeros(3, dtype="int32"),
    "order": zeros(3, dtype="int32"),
    "scratch": zeros(1 << 16, dtype="uint8"),
}


def call_on_blocks(name, change):
    given = BLOCKS | change
    axes = {"by_column": True, "k_last": False, "first_tokens_last": False, "second_tokens_last": False}
    operand, result = ("values", "second") if name == "matmul" else ("second", "values")
    call = jax.ffi.ffi_call(f"jaxsparse_block_{name}", [given[result], given["scratch"]])
    settings = {"options": options()} if name == "matmul" else {"portable": False}
    return call(
        *(given[key] for key in ("first", operand, "indptr", "indices", "order")), axes=axes, **settings
    )[0]


@pytest.mark.parametrize("name", ["matmul", "sampled"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first": zeros(0, 6)}, "empty"),
        ({"first": zeros(3, 6)}, "same tokens"),
        ({"first": zeros(2, 6, dtype="float16")}, "one dtype"),
        ({"second": zeros(2, 9)}, r"indptr must have 4 entries.*indptr\[3\]"),
        ({"values": zeros(6, 4)}, "values must be"),
        ({"values": zeros(3, 3, 2, 4)}, "same number of tokens"),
        ({"indices": zeros(2, dtype="int32")}, "one entry for each block"),
        ({"order": zeros(2, 3, dtype="int32")}, "one entry for each block"),
        ({"indptr": zeros(3)}, "must be int32"),
        ({name: zeros(2, 3, dtype="int32") for name in ("indptr", "indices", "order")}, "number of patterns"),
    ],
)
def test_the_block_handlers_return_errors(name, change, message):
    assert not np.any(call_on_blocks(name, {}))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(call_on_blocks(name, change))


@pytest.mark.parametrize("name", ["matmul", "sampled"][: 2 if jax.default_backend() == "cpu" else 1])
def test_the_block_handlers_check_their_scratch(name):
    with pytest.raises(jax.errors.JaxRuntimeError, match="bytes of scratch"):
        jax.block_until_ready(call_on_blocks(name, {"scratch": zeros(1, dtype="uint8")}))


# [3, 5] with 4 entries, and 2 tokens.
ROWS = {
    "left": zeros(1, 3, 2),
    "right": zeros(1, 5, 2),
    "values": zeros(1, 4),
    "planes": zeros(1, 1, 4),
    "indptr": zeros(1, 4, dtype="int32"),
    "indices": zeros(1, 4, dtype="int32"),
    "order": zeros(1, 4, dtype="int32"),
    "of_left": zeros(1, 3, 2, dtype="int32"),
    "of_right": zeros(1, 5, 2, dtype="int32"),
    "scratch": zeros(1 << 16, dtype="uint8"),
}
SIGNATURES = {
    "spmm": (["right", "values", "indptr", "indices"], "left"),
    "sddmm": (["left", "right", "indptr", "indices"], "planes"),
    "softmax": (["values", "indptr"], "values"),
    "winners_spmm": (["right", "values", "indptr", "indices", "order", "of_right"], "left"),
    "winners_sddmm": (["left", "right", "indptr", "indices", "of_left"], "planes"),
}


def call_on_rows(name, change):
    given, (operands, result) = ROWS | change, SIGNATURES[name]
    plan = {
        "lanes": np.int32(given.get("lanes", 1)),
        "items_per_thread": np.int32(3),
        "subwarp": np.int32(0),
        "portable": False,
    }
    call = jax.ffi.ffi_call(f"jaxsparse_csr_{name}", [given[result], given["scratch"]])
    flags = {"spmm": {"relu": False}, "softmax": {"totals": False}}.get(name, {})
    return call(*(given[key] for key in operands), plan=plan, **flags)[0]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("spmm", {"left": zeros(1, 4, 2)}, r"y\[matrices, rows, m\]"),
        ("spmm", {"values": zeros(2, 4)}, "a divisor of matrices"),
        ("spmm", {"right": zeros(1, 0, 2)}, "every size from 1"),
        ("spmm", {"left": zeros(1, 3, 2, dtype="float16")}, "that of their sums"),
        ("spmm", {"indices": zeros(1, 3, dtype="int32")}, r"indices\[patterns, nse\]"),
        ("spmm", {"scratch": zeros(1, dtype="uint8")}, "bytes of scratch"),
        ("sddmm", {"left": zeros(1, 3, 3)}, r"a\[matrices, rows, m\]"),
        ("sddmm", {"indptr": zeros(1, 4)}, "int32 indptr"),
        ("winners_spmm", {"order": zeros(1, 3, dtype="int32")}, "number of an entry"),
        ("winners_spmm", {"of_right": zeros(1, 3, 2, dtype="int32")}, "number of an entry"),
        ("winners_sddmm", {"of_left": zeros(1, 3, 2)}, "number of an entry"),
        ("softmax", {"indptr": zeros(2, 4, dtype="int32")}, "must divide the matrices"),
        ("softmax", {"values": zeros(1, 4, dtype="int32")}, "must be floats"),
        ("softmax", {"scratch": zeros(1, dtype="uint8")}, "bytes of scratch"),
        *[("sddmm", {"lanes": 3}, "no plan of 3 lanes")] * (jax.default_backend() == "gpu"),
    ],
)
def test_the_compressed_row_handlers_return_errors(name, change, message):
    assert not np.any(call_on_rows(name, {}))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(call_on_rows(name, change))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="only a GPU has this handler")
@pytest.mark.parametrize(
    ("x", "codes", "scales", "message"),
    [
        (zeros(2, 8), zeros(2, 8), zeros(2), "8-bit codes"),
        (zeros(2, 8), zeros(2, 8, dtype="int8"), zeros(3), "a scale for each row"),
        (zeros(2, 8), zeros(1, 8, dtype="int8"), zeros(2), "a code for each element"),
        (zeros(2, 9), zeros(2, 9, dtype="int8"), zeros(2), r"vectors of 8.*x\[2,9\]"),
    ],
)
def test_the_row_handler_returns_errors(x, codes, scales, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(jax.ffi.ffi_call("jaxsparse_rows_quantize", [codes, scales])(x))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": zeros(1, 5, 2, 32, dtype="float16")}, "a multiple of 8 features"),
        ({"v": zeros(1, 131, 1, 64, dtype="float16")}, "a multiple of 8 features"),
        ({"tiles": zeros(1, 1, 1, 1, dtype="int32")}, "does not suit.*tiles"),
        ({"bits": zeros(1, 1, 0, 128, 4, dtype="uint32")}, "does not suit.*bits"),
        ({"bias": zeros(1, 3, 5, 130)}, "does not suit.*bias"),
        ({"lse": zeros(1, 2, 5)}, "results do not suit"),
        ({"scratch": zeros(16, dtype="uint8")}, "bytes of scratch"),
    ],
)
@pytest.mark.parametrize("name", ["forward", "decode"])
def test_the_attention_handlers_return_errors(name, change, message):
    q, k = zeros(1, 5, 2, 64, dtype="float16"), zeros(1, 130, 1, 64, dtype="float16")
    mask = {"tiles": zeros(1, 1, 1, 2, dtype="int32"), "bits": zeros(1, 1, 1, 128, 4, dtype="uint32")}
    results = {"result": q, "lse": zeros(1, 2, 128), "scratch": zeros(8192, dtype="uint8")}
    given = list(
        ({"q": q, "k": k, "v": k} | mask | {"bias": zeros(1, 1, 5, 130)} | results | change).values()
    )
    numbers = {"scale": np.float32(1), "cap": np.float32(0), "dropped": np.int64(0), "length": np.int32(5)}
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call = jax.ffi.ffi_call(f"jaxsparse_attention_{name}", given[6:])
        jax.block_until_ready(
            call(*given[:6], settings=numbers | {"given": np.int32(0b10000011), "portable": False})
        )
