"""The record of the CSR format, of which CSC is the transposed view."""

import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxsparse._src.core.compressed import host_lists
from jaxsparse._src.core.dtypes import magnitudes
from jaxsparse._src.core.format import Format, Variant, matrix_class
from jaxsparse._src.core.kernels import Kernels, Product
from jaxsparse._src.core.random_patterns import initial_capacity, initial_count, random_mask
from jaxsparse._src.core.ranking import count_kept, highest
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.formats.csr import convert, host
from jaxsparse._src.formats.csr.dispatch import CsrKernels
from jaxsparse._src.formats.csr.matrix import CSC, CSR
from jaxsparse._src.formats.csr.pattern import CachedTransposePattern, CsrPattern
from jaxsparse._src.formats.csr.reference import Reference


def _variant_of(pattern: CsrPattern) -> str:
    return "csc" if pattern.transposed else "csr"


def _kernels(pattern: CsrPattern, product: Product, platform: str | None) -> Kernels:
    return Reference(pattern, product) if platform is None else CsrKernels(pattern, product, platform)


def _prune(w: jax.Array, structure: Any, amount: Any, scores: jax.Array | None) -> CSC | None:
    if structure != "unstructured":
        return None
    w, scores = jax.tree.map(lambda array: replicate(array, -2, -1), (w, scores))
    count = count_kept(math.prod(w.shape[-2:]), amount, "prune: amount")
    ranked = magnitudes(jax.lax.stop_gradient(w)) if scores is None else scores
    pattern = CsrPattern.from_mask(highest(ranked, count), count, transposed=True)
    return CSC(pattern.gather(w.mT), pattern)


def _random_pattern(
    key: jax.Array, shape: tuple[int, int], layer: str, sparsity: float | None = None, nse: int | None = None
) -> CsrPattern:
    count = initial_count(sparsity, nse, "nse", layer, math.prod(shape))
    if count > math.prod(shape):
        raise ValueError(f"{layer}: a kernel of shape {shape} has {math.prod(shape)} entries, not {count}")
    return CsrPattern.from_mask(random_mask(key, shape, count), initial_capacity(count, nse), transposed=True)


def _decode(fields: dict[str, Any], shape: tuple[int, int], node: Mapping[str, Any]) -> CsrPattern:
    return (CachedTransposePattern if "order_t" in fields else CsrPattern)(**fields, columns=shape[1])


CSR_FORMAT = Format(
    name="csr",
    variants={"csr": Variant(CSR, convert.to_csr), "csc": Variant(CSC, convert.to_csc)},
    variant_of=_variant_of,
    kernels=_kernels,
    options=("nse",),
    capacity_option="nse",
    compress_like=lambda dense, pattern: matrix_class(pattern).from_dense(dense, pattern.nse),
    common_options=lambda patterns: {"format": "csc"},
    standard_layout=_variant_of,
    panels=convert.panels,
    prune=_prune,
    random_pattern=_random_pattern,
    candidate=host.candidate,
    host_places=host_lists,
    decode=_decode,
)
