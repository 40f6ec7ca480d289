// Maps a tile shape chosen at run time to the kernel compiled for it, and a block to its tile of y.
#pragma once

#include <algorithm>
#include <vector>

#include "common/device.h"

namespace jaxsparse {

// A ragged product never has x in 8 bits, so the kernels for such x need no code for groups of rows.
template <typename X>
constexpr bool kMayBeRagged = sizeof(X) > 1;

// A block's part of y, and how much of k it takes at a time.
struct TileShape {
  int features, tokens, block_k;

  bool operator==(const TileShape& o) const {
    return features == o.features && tokens == o.tokens && block_k == o.block_k;
  }
};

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
    return {Tile::kFeatures, Tile::kTokens, Tile::kBlockK};
  }
};

// Cuts y into tiles and numbers them down bands of tokens, so that blocks that run together
// read the same weights and few enough tokens to keep them in L2.
class Grid {
 public:
  static constexpr int kBandTokens = 2048;

  Grid() = default;
  template <typename Product>
  HOST_DEVICE Grid(const Product& p, int features, int tokens)
      : features_(features), tokens_(tokens), rows_(p.m) {
    const int64_t across = ceil_div(p.n, features);
    down_ = ceil_div(p.m, tokens);
    count_ = p.matrices * across * down_;
    const int height = ceil_div(down_, ceil_div(p.m, kBandTokens));
    // A count too large for these never launches.
    matrix_ = Divisor(least(across * down_, kMaxDimension)),
    band_ = Divisor(least(across * height, kMaxDimension));
    height_ = Divisor(height), last_height_ = Divisor((down_ - 1) % height + 1);
  }

  // Makes this the grid of a ragged product, whose tiles gemm/ragged.h lists. Empty ones fill the list's end.
  void follow(const RowTile* listed, int64_t count) { listed_ = listed, count_ = count; }

  HOST_DEVICE int64_t count() const { return count_; }
  int down() const { return down_; }  // the tiles along the tokens

  HOST_DEVICE TileCoord tile_coord(int index) const {
    const int tile = index % matrix_, top = tile / band_ * height_.value, within = tile % band_;
    const Divisor height = top + height_.value < down_ ? height_ : last_height_;
    return {index / matrix_, (top + within % height) * tokens_, within / height * features_};
  }

  HOST_DEVICE RowTile row_tile(int index) const {
    return listed_ ? listed_[index] : RowTile::of(tile_coord(index), rows_);
  }

 private:
  const RowTile* listed_ = nullptr;
  int features_, tokens_, rows_, down_;
  Divisor matrix_, band_;  // tiles in each
  Divisor height_, last_height_;
  int64_t count_;
};

}  // namespace jaxsparse
