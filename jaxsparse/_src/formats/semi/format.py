"""The record of the 2:4 format."""

from typing import Any

import jax

from jaxsparse._src.core.format import Format, Variant
from jaxsparse._src.formats.semi import host, layout
from jaxsparse._src.formats.semi.coded import SemiCoded
from jaxsparse._src.formats.semi.convert import to_semi
from jaxsparse._src.formats.semi.dispatch import SemiKernels
from jaxsparse._src.formats.semi.matrix import SemiSparse, keep_largest
from jaxsparse._src.formats.semi.pattern import SemiInStack, SemiPattern
from jaxsparse._src.formats.semi.ragged import SemiRaggedKernels


def _layout_options(pattern: SemiPattern) -> dict[str, Any]:
    return {"axis": -1 if pattern.transposed else -2}


def _prune(w: jax.Array, structure: Any, amount: Any, scores: jax.Array | None) -> SemiSparse | None:
    if structure != "2:4":
        return None
    if scores is None:
        return keep_largest(w)
    pattern = SemiPattern.from_scores(scores)
    return SemiSparse(pattern.gather(w), pattern)


SEMI = Format(
    name="semi",
    variants={"2:4": Variant(SemiSparse, to_semi)},
    variant_of=lambda pattern: "2:4",
    kernels=SemiKernels,
    ragged_kernels=SemiRaggedKernels,
    options=("axis",),
    layout_options=_layout_options,
    compress_like=lambda dense, pattern: SemiSparse.from_dense(dense, **_layout_options(pattern)),
    common_options=lambda patterns: (
        {"format": "2:4"} if any(isinstance(each, SemiPattern) for each in patterns) else None
    ),
    expands_cheaply=True,
    in_stack=SemiInStack.of,
    coded=SemiCoded.of,
    prune=_prune,
    random_pattern=lambda key, shape, layer: SemiPattern.from_scores(jax.random.bits(key, shape, "uint16")),
    candidate=host.candidate,
    pack_streamed=host.pack_streamed,
    host_places=host.host_places,
    decode=lambda fields, shape, node: SemiPattern(**fields, pad=-shape[0] % layout.WORD),
)
