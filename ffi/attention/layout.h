// The job that the attention kernels take. jaxsparse/_src/attention/operands.py defines its operands.
#pragma once

#include <algorithm>

#include "common/types.h"

namespace jaxsparse::attention {

constexpr int kTile = 128, kTileWords = kTile * kTile / 32, kMostHeadDim = 256;
constexpr float kLog2E = 1.4426950409f;

// A tile's code, unless it is the number of its bits. A lost tile did not fit in the mask's table, and gives
// NaN.
constexpr int kFull = -1, kEmpty = -2, kLost = -3;

// An optional operand, which has a plane for each batch item and head, or shares one along either.
template <typename E>
struct Planes {
  const E* data = nullptr;
  int batch = 1, heads = 1;

  HOST_DEVICE int64_t plane(int item, int head) const {
    return int64_t{batch > 1 ? item : 0} * heads + (heads > 1 ? head : 0);
  }
  HOST_DEVICE E at(int item, int head) const { return data[plane(item, head)]; }
};

// Those of one tile of tokens. Only tokens with the same label see each other.
struct alignas(16) Labels {
  int32_t of[kTile], least, most, unused[2];
};

struct Reach {
  int32_t left, right;
};

// A query sees the keys that all of the given parts allow.
struct Mask {
  Planes<int32_t> tiles;  // [rows, columns]
  const uint32_t* bits;   // [planes of tiles, capacity, kTile, kTile / 32]
  int capacity;
  Planes<Reach> reach;
  Planes<Labels> query_labels, key_labels;  // [rows] and [columns]
  Planes<int32_t> offset, key_lengths;
  int length;  // the queries of the whole sequence, among which the first of these lies at `offset`
  bool whole;  // the table has the rows of all those, which only the decoding kernel takes

  int batch() const {
    return std::max(
        {tiles.batch, reach.batch, query_labels.batch, key_labels.batch, offset.batch, key_lengths.batch});
  }
  int heads() const {
    return std::max(
        {tiles.heads, reach.heads, query_labels.heads, key_labels.heads, offset.heads, key_lengths.heads});
  }
};

// What becomes of q @ k.T: it is scaled, capped and biased. After the softmax, dropout applies.
struct Scoring {
  float scale;  // above zero
  float cap;    // or 0 for none
  Planes<float> slopes;
  Planes<char> bias;  // [bias_queries, bias_keys], each 1 or all, in float32 or the dtype of q
  int bias_queries, bias_keys;
  bool wide_bias;
  Planes<uint32_t> seeds;
  uint32_t dropped;  // of 2^32 weights

  HOST_DEVICE bool is_plain() const { return cap == 0 && !slopes.data && !bias.data && !seeds.data; }
  HOST_DEVICE float scale_base_2() const { return scale * kLog2E; }
  HOST_DEVICE float kept_scale() const { return seeds.data ? 0x1p32f / float(~dropped + 1.0f) : 1; }
};

// A pass owns a tile of queries and walks along the keys, or from the third on, the other way round. No two
// blocks add to one result, so it repeats bit for bit. The widest heads have registers for only one gradient
// at a time.
enum class Pass { kForward, kQueries, kKeysAndValues, kKeys, kValues };

HOST_DEVICE constexpr bool is_by_key(Pass pass) { return pass >= Pass::kKeysAndValues; }
HOST_DEVICE constexpr int count_outputs(Pass pass) { return 1 + (pass == Pass::kKeysAndValues); }
// The arrays of which a pass owns a tile. With one, it needs no gradient of the weights.
HOST_DEVICE constexpr int count_owned(Pass pass) {
  return pass == Pass::kForward || pass == Pass::kValues ? 1 : 2;
}

// Dense arrays are [batch, tokens, heads, features], with a multiple of 8 features. No dimension is zero.
struct Attention {
  int batch, queries, keys, heads, kv_heads, head_dim, value_dim;
  DType dtype;
  const void *q, *k, *v;
  Mask mask;
  Scoring scoring;
  // Both are [batch, heads, rows * kTile]. The forward pass writes the logarithm to base 2 of each softmax's
  // sum, or infinity for an empty row. A delta is the mean of the gradients of a row's weights, by those
  // weights.
  float* lse;
  const float* deltas;
  const void* cotangent;
  Pass pass;
  void* results[2];  // the result, or the gradients that the pass is named for

  HOST_DEVICE int rows() const { return ceil_div(queries, kTile); }
  HOST_DEVICE int columns() const { return ceil_div(keys, kTile); }

  // Kernels are compiled for three widths, and pad the features on chip.
  HOST_DEVICE int padded_dim() const {
    const int widest = head_dim > value_dim ? head_dim : value_dim;
    return widest <= 64 ? 64 : widest <= 128 ? 128 : kMostHeadDim;
  }

  HOST_DEVICE bool by_key() const { return is_by_key(pass); }
  HOST_DEVICE int outputs() const { return count_outputs(pass); }
  HOST_DEVICE int own_tokens() const { return by_key() ? keys : queries; }
  HOST_DEVICE int own_heads() const { return by_key() ? kv_heads : heads; }
  HOST_DEVICE int other_tokens() const { return by_key() ? queries : keys; }
  HOST_DEVICE int other_heads() const { return by_key() ? heads : kv_heads; }

  // The first and second array that the pass owns a tile of, and that it walks along, and their features.
  HOST_DEVICE const void* own(int i) const { return by_key() ? (i ? v : k) : (i ? cotangent : q); }
  HOST_DEVICE const void* other(int i) const { return by_key() ? (i ? cotangent : q) : (i ? v : k); }
  HOST_DEVICE int dim(int i) const { return i ? value_dim : head_dim; }

  // Returns which of the other arrays a result is a sum of.
  HOST_DEVICE int summed(int output) const { return output == 1 || count_owned(pass) == 1; }

  HOST_DEVICE int64_t own_row(int item, int token, int head) const {
    return (int64_t{item} * own_tokens() + token) * own_heads() + head;
  }

  HOST_DEVICE int64_t statistic(int item, int head, int query) const {
    return (int64_t{item} * heads + head) * rows() * kTile + query;
  }
};

}  // namespace jaxsparse::attention
