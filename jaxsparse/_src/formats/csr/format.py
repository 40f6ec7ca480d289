"""The record of the CSR format, of which CSC is the transposed view."""

import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxsparse._src.core.compressed import host_lists
from jaxsparse._src.core.format import Format, Variant, matrix_class
from jaxsparse._src.core.kernels import Kernels, Product
from jaxsparse._src.core.random_patterns import random_entries
from jaxsparse._src.core.sharding import replicate
from jaxsparse._src.core.structures import kept_entries
from jaxsparse._src.formats.csr import convert, host
from jaxsparse._src.formats.csr.dispatch import CsrKernels
from jaxsparse._src.formats.csr.matrix import CSC, CSR
from jaxsparse._src.formats.csr.pattern import CachedTransposePattern, CsrPattern
from jaxsparse._src.formats.csr.reference import Reference


def _variant_of(pattern: CsrPattern) -> str:
    return "csc" if pattern.transposed else "csr"


def _kernels(pattern: CsrPattern, product: Product, platform: str | None) -> Kernels:
    return Reference(pattern, product) if platform is None else CsrKernels(pattern, product, platform)


def _dense_from(pattern: CsrPattern) -> int | None:
    """Follows the times of large weights in docs/performance.md. One token has a kernel of its own, and is fastest."""
    density = pattern.nse / max(1, math.prod(pattern.shape[-2:]))
    if density < 0.008:
        return None
    return 1 if density > 0.2 else 2 if density > 0.08 else round(1.5 / density)


def _prune(w: jax.Array, structure: Any, amount: Any, scores: jax.Array | None) -> CSC | None:
    if not isinstance(structure, str):
        return None
    pattern = CsrPattern.from_mask(*kept_entries(w, structure, amount, scores), transposed=True)
    return CSC(pattern.gather(replicate(w, -2, -1).mT), pattern)


def _random_pattern(
    key: jax.Array, shape: tuple[int, int], layer: str, sparsity: float | None = None, nse: int | None = None
) -> CsrPattern:
    return CsrPattern.from_mask(*random_entries(key, shape, layer, sparsity, nse), transposed=True)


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
    dense_from=_dense_from,
    host_places=host_lists,
    decode=_decode,
)
