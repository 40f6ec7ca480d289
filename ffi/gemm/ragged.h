// Extends the tile scheduler to ragged products. Their sizes are on the device, so a small kernel first lists
// their tiles, in the order of a Grid, and fills the rows of y that no tile owns. A matrix with no rows has
// no tile.
#pragma once

#include "gemm/ragged_sizes.h"
#include "gemm/tile_scheduler.h"

namespace jaxsparse {

struct Listing {
  Ragged ragged;
  int groups, m;
  // The rest is for list_tiles.
  int n = 0, features = 0, tokens = 0;
  bool whole_boxes = false;  // a tile starts early where it would hang over the last row, as TMA prefers
  void* y = nullptr;
  int64_t row_bytes = 0;
};

cudaError_t list_tiles(const Listing& listing, Grid* grid, cudaStream_t stream);

// Lists one tile for each group, with all of its rows. If the sizes are not valid, each begins after its end.
cudaError_t list_groups(const Listing& listing, const RowTile** listed, cudaStream_t stream);

// Cuts the `n` outputs of any product into tiles.
template <typename Product>
cudaError_t make_grid(Grid* grid, const Product& p, int n, int features, int tokens, bool whole_boxes,
                      cudaStream_t stream) {
  const struct {
    int matrices, m, n;
  } y = {p.planes(), p.m, n};
  *grid = Grid(y, features, tokens);
  if (!p.ragged.sizes) return cudaSuccess;
  const int64_t row_bytes = int64_t{n} * size_of(p.out.dtype);
  return list_tiles({p.ragged, p.matrices, p.m, n, features, tokens, whole_boxes, p.out.y, row_bytes}, grid,
                    stream);
}

// Returns a plain product with the work that a ragged one has if its groups are even. Plans are chosen for
// that.
template <typename Product>
Product evened(Product p) {
  if (!p.ragged.sizes) return p;
  const int busy = least(p.ragged.all_groups, p.m);
  p.matrices = ceil_div(int64_t{p.matrices} * busy, p.ragged.all_groups), p.m = ceil_div(p.m, busy);
  p.ragged = {};
  return p;
}

}  // namespace jaxsparse
