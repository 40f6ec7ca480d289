"""The formats that the format-wide suites run on. A new format adds one entry to `FORMATS`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import bitmap, block, csc, csr, normal, paneled, semi, wide

from jaxsparse import Quantized, sparsify


class Cases(NamedTuple):
    # make(shape, dtype) gives a matrix whose padding is NaN, and its dense form. `x @ w` is a fast side of it.
    make: Callable
    # Each is (m, k, n, make), around the seams of vectors, tiles, pipelines and each choice of kernel.
    seams: list
    # By name, makers like `make` of each layout, orientation and quantisation, for the tests of properties.
    variants: dict


def blocks(*block_shape):
    return lambda shape, dtype="float32", **options: block(shape, block_shape, dtype, **options)


def rows(density):
    return lambda shape, dtype: csr(shape, dtype, density)


def transposable(shape, dtype):
    w = jax.jit(sparsify)(normal(shape, dtype))
    return w, np.asarray(w.to_dense())


def view(make):
    def made(shape, dtype):
        w, dense = make((*shape[:-2], shape[-1], shape[-2]), dtype)
        return w.mT, dense.mT

    return made


def bits(density):
    return lambda shape, dtype: bitmap(shape, dtype, density)


def quantized(make, bits):
    """Its scales are powers of two, so that every float dtype holds the dense form exactly."""

    def made(shape, dtype):
        w, dense = make(shape, "float32")
        rounded = lambda array: (np.nan_to_num(np.asarray(array)) * 16).round().clip(-127, 127).astype(bits)
        scale = 2.0 ** -(np.arange(shape[-1]) % 3 + 4)[None]
        matrix = Quantized(w.with_values(rounded(w.values)), scale, dtype=dtype)
        return matrix, (wide(rounded(dense)) * scale).astype(jnp.dtype(dtype))

    return made


def grouped(make, bits, size=32):
    """Has scales for groups of rows, or for whole columns, which are powers of two as well."""

    def made(shape, dtype):
        w, dense = make(shape, "float32")
        rounded = lambda array: (
            (np.nan_to_num(np.asarray(array), nan=5) * 3).round().clip(-8, 7).astype(np.int8)
        )
        *_, k, n = shape
        scale = 2.0 ** -((np.arange(n) + np.arange(-(-k // (size or k)))[:, None]) % 3 + 1)
        codes = w.with_values(rounded(w.values))
        matrix = Quantized(codes, scale, dtype=dtype, group_size=size, code_dtype=bits)
        return matrix, (rounded(dense) * scale[np.arange(k) // (size or k)]).astype(jnp.dtype(dtype))

    return made


FORMATS = {
    "semi": Cases(semi, [
        (*sizes, semi) for sizes in [
            (1, 1, 1), (2, 2, 3), (3, 7, 9), (1, 16, 8), (4, 17, 63), (5, 64, 64), (8, 72, 136), (9, 130, 65),
            (16, 1032, 264), (17, 63, 129), (33, 2120, 72), (64, 576, 192), (65, 200, 2056), (129, 1536, 576),
            (257, 67, 130), (600, 520, 1032),
        ]
    ], {
        "semi": semi, "semi_view": view(semi), "transposable": transposable, "semi_int8": quantized(semi, jnp.int8),
        "semi_fp8": quantized(semi, jnp.float8_e4m3fn), "semi_int4": grouped(semi, jnp.int4),
        "semi_int8_groups": grouped(semi, jnp.int8, 64), "semi_int4_view": view(grouped(semi, jnp.int4, None)),
    }),
    "block": Cases(blocks(4, 2), [
        (1, 1, 1, blocks(1, 1)), (2, 7, 9, blocks(2, 3)), (7, 33, 21, blocks(1, 1)), (3, 5, 3, blocks(8, 8)),
        (4, 70, 150, blocks(5, 37)), (6, 200, 64, blocks(67, 8)), (16, 128, 96, blocks(16, 16)),
        (17, 330, 190, blocks(48, 16)), (1, 640, 384, blocks(64, 64)), (40, 300, 420, blocks(32, 64)),
        (137, 400, 390, blocks(160, 96)), (520, 304, 336, blocks(32, 32)), (600, 576, 400, blocks(64, 128)),
    ], {
        "block_5x3": blocks(5, 3), "block_16x32": blocks(16, 32), "block_64x64": blocks(64, 64),
        "block_int8": quantized(blocks(64, 64), jnp.int8), "block_int4": grouped(blocks(5, 3), jnp.int4),
    }),
    "bitmap": Cases(bitmap, [
        (1, 1, 1, bits(1)), (2, 17, 63, bits(0.5)), (1, 1032, 136, bits(0.5)), (8, 96, 200, bits(1)),
        (9, 130, 65, bits(0.1)), (16, 2120, 72, bits(0.7)), (23, 80, 70, bits(0.5)), (33, 544, 192, bits(0.5)),
        (70, 67, 530, bits(0.3)), (300, 520, 264, bits(0.5)), (1700, 72, 136, bits(0.5)),
    ], {"bitmap": bitmap, "bitmap_view": view(bitmap), "bitmap_int8": quantized(bitmap, jnp.int8)}),
    "csr": Cases(csc, [
        (1, 1, 1, rows(1)), (1, 300, 210, rows(0.3)), (2, 40, 9, rows(0.5)), (3, 9000, 7, rows(0.02)),
        (16, 130, 90, rows(0.5)), (24, 5, 9000, rows(0.3)), (47, 200, 150, rows(0.2)), (80, 60, 8400, rows(0.03)),
        (136, 64, 200, rows(0.4)),
    ], {"csr": csr, "csc": csc, "csc_int8": quantized(csc, jnp.int8)}),
    "panels": Cases(paneled(csc, 2, -2), [
        (3, 70, 50, paneled(bitmap, 1, -1)), (20, 64, 130, paneled(bitmap, 3, -2)), (5, 40, 30, paneled(csr, 4, -1)),
    ], {
        "bitmap_panels": paneled(bitmap, 3, -1), "block_panels_view": view(paneled(blocks(5, 3), 2, -1)),
        "csc_panels_int8": quantized(paneled(csc, 2, -2), jnp.int8),
        "bitmap_panels_int4": grouped(paneled(bitmap, 2, -2), jnp.int4),
    }),
}  # fmt: skip

VARIANTS = {name: make for cases in FORMATS.values() for name, make in cases.variants.items()}
each_format = pytest.mark.parametrize("make", [cases.make for cases in FORMATS.values()], ids=list(FORMATS))
each_seam = pytest.mark.parametrize(
    "seam",
    [
        pytest.param(seam, id="{}-{}x{}x{}".format(name, *seam))
        for name, cases in FORMATS.items()
        for seam in cases.seams
    ],
)
