// The operands of a block product as TMA sees them: values in squares, and x in slices as deep as a square.
#pragma once

#include "block/layout.h"
#include "gemm/token_map.h"

namespace jaxsparse::block {

struct StripMaps {
  TokenMap x;                 // where x has its features last
  CUtensorMap x_tokens_last;  // where it has not
  CUtensorMap values, edge;   // the second reads the overhang of the last block row as zeros

  // A slice whose tokens come last arrives 64 of them at a time.
  cudaError_t describe(const Matmul& p, int side, int tokens) {
    const int x_size = size_of(p.dtype), size = size_of(p.values_dtype), blocks = p.matrices * p.walk.blocks;
    JAXSPARSE_TRY(p.x_tokens_last
                      ? make_map(&x_tokens_last, {p.x, x_size, p.matrices, p.k, p.m, p.k, p.m}, side)
                      : x.describe({p.x, x_size, p.matrices, p.m, p.k, p.m, p.k}, tokens, side * x_size,
                                   /*whole_lines=*/true));
    const auto describe_values = [&](CUtensorMap* map, int block_k) {
      return make_map(map,
                      p.k_last ? Stack{p.values, size, blocks, p.width, p.block_k, p.width, block_k}
                               : Stack{p.values, size, blocks, p.block_k, p.width, block_k, p.width},
                      side, side * size);
    };
    JAXSPARSE_TRY(describe_values(&values, p.block_k));
    return describe_values(&edge, p.live_k(p.walk.crossing_lines - 1));
  }

  HOST_DEVICE const CUtensorMap& of_row(const Matmul& p, int row) const {
    return row == p.walk.crossing_lines - 1 ? edge : values;
  }
};

}  // namespace jaxsparse::block
