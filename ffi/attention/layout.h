// The job that the attention kernels take. jaxsparse/_src/attention/tiles.py defines the mask's layout.
#pragma once

#include "common/types.h"

namespace jaxsparse::attention {

constexpr int kTile = 128, kTileWords = kTile * kTile / 32;

// A tile's code, unless it is the number of its bits. A lost tile did not fit in the mask's table, and gives
// NaN.
constexpr int kFull = -1, kEmpty = -2, kLost = -3;

// A pass owns a tile of queries and walks along the keys, or in the last, the other way round. No two blocks
// add to one result, so it repeats bit for bit.
enum class Pass { kForward, kQueries, kKeys };

// Dense arrays are [batch, tokens, heads, head_dim], with a head_dim of 64 or 128. No dimension is zero.
struct Attention {
  int batch, queries, keys, heads, kv_heads, head_dim;
  int mask_batch, mask_heads;  // each 1, or as above
  int capacity;                // for the bits of partial tiles, in each mask
  DType dtype;
  float scale;  // above zero
  const void *q, *k, *v;
  const int32_t* tiles;  // [mask_batch, mask_heads, rows, columns]
  const uint32_t* bits;  // [mask_batch, mask_heads, capacity, kTile, kTile / 32]
  // Both are [batch, heads, rows * kTile]. The forward pass writes the logarithm to base 2 of each softmax's
  // sum, or infinity for an empty row. A delta is the product of a row of the result with its cotangent.
  float* lse;
  const float* deltas;
  const void* cotangent;
  Pass pass;
  void* results[2];  // the result; or the gradient of q; or those of k and v

  HOST_DEVICE int rows() const { return ceil_div(queries, kTile); }
  HOST_DEVICE int columns() const { return ceil_div(keys, kTile); }

  HOST_DEVICE bool by_key() const { return pass == Pass::kKeys; }
  HOST_DEVICE int outputs() const { return 1 + by_key(); }
  HOST_DEVICE int own_tokens() const { return by_key() ? keys : queries; }
  HOST_DEVICE int own_heads() const { return by_key() ? kv_heads : heads; }
  HOST_DEVICE int other_tokens() const { return by_key() ? queries : keys; }
  HOST_DEVICE int other_heads() const { return by_key() ? heads : kv_heads; }

  // The first and second array that the pass owns a tile of, and that it walks along.
  HOST_DEVICE const void* own(int i) const { return by_key() ? (i ? v : k) : (i ? cotangent : q); }
  HOST_DEVICE const void* other(int i) const { return by_key() ? (i ? cotangent : q) : (i ? v : k); }

  HOST_DEVICE float scale_base_2() const { return scale * 1.4426950409f; }

  HOST_DEVICE int64_t statistic(int item, int head, int query) const {
    return (int64_t{item} * heads + head) * rows() * kTile + query;
  }
};

}  // namespace jaxsparse::attention
