// From a tile chosen at run time to the kernel compiled for it, and from a block to its part of y.
#pragma once

#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {

template <typename... Tiles>
struct TileList {
  static const std::vector<TileShape>& shapes() {
    static const std::vector<TileShape> all = {shape_of<Tiles>()...};
    return all;
  }

  template <typename Fn>
  static cudaError_t with(const TileShape& shape, Fn fn) {
    cudaError_t result = cudaErrorInvalidValue;
    ((shape == shape_of<Tiles>() ? void(result = fn(Tiles{})) : void()), ...);
    return result;
  }

 private:
  template <typename Tile>
  static TileShape shape_of() {
    return {Tile::kFeatures, Tile::kTokens, Tile::kDepth};
  }
};

// The corner of a block's part of y.
struct Place {
  int matrix, token, feature;

  DEVICE int64_t row(const Matmul& p) const { return int64_t{matrix} * p.m + token; }
};

// Cuts y into tiles and numbers them down bands of `band` tiles, so that blocks that run together
// read the same weights and few enough tokens to keep them in L2.
struct Grid {
  int features, tokens, across, down, band;

  Grid() = default;
  Grid(const Matmul& p, int features, int tokens)
      : features(features),
        tokens(tokens),
        across(ceil_div(p.n, features)),
        down(ceil_div(p.m, tokens)),
        band(ceil_div(down, ceil_div(p.m, g_knobs[2] ? g_knobs[2] : kBandTokens))) {}

  int64_t count(const Matmul& p) const { return int64_t{p.matrices} * across * down; }

  DEVICE Place place(int index) const {
    const int matrix = index / (across * down), tile = index % (across * down);
    const int top = tile / (band * across) * band, height = min(band, down - top), within = tile - top * across;
    return {matrix, (top + within % height) * tokens, within / height * features};
  }

  static constexpr int kBandTokens = 2048;
};

// The argument of the portable kernels.
struct TiledMatmul : Matmul {
  Grid grid;
};

}  // namespace jaxsparse::semi
