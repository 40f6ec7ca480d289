// What a mask allows: of a tile, of one query's keys, and among the scores that a thread holds.
#pragma once

#include "attention/schedule.h"
#include "common/elements.cuh"

namespace jaxsparse::attention {

// Eight warps each hold 16 rows of a tile, as tensor cores lay out sums: number 4j + 2h + e of lane 4q + t is
// at row q + 8h and column 8j + 2t + e.
DEVICE int own_row(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
DEVICE int own_column() { return threadIdx.x % 4 * 2; }

// Returns the bits of a word from `begin` on and before `end`.
DEVICE uint32_t bits_between(int begin, int end) {
  const auto below = [](int count) { return uint32_t((uint64_t{1} << min(max(count, 0), 32)) - 1); };
  return below(end) & ~below(begin);
}

// The mask of one head of one batch item.
struct HeadMask {
  const Attention& p;
  int item, head, offset = 0, keys;
  int low, high;  // a query sees the keys for which low <= key - query <= high
  bool lost;      // the queries lie outside the sequence

  DEVICE HeadMask(const Attention& p, int item, int head) : p(p), item(item), head(head), keys(p.keys) {
    const Mask& mask = p.mask;
    if (mask.offset.data) offset = mask.offset.at(item, head);
    if (mask.key_lengths.data) keys = min(max(mask.key_lengths.at(item, head), 0), keys);
    if ((lost = offset < 0 || offset > mask.length - p.queries)) offset = 0;
    low = -p.queries, high = p.keys;
    if (!mask.reach.data) return;
    const Reach reach = mask.reach.at(item, head);
    low = max(low, offset - max(reach.left, 0)),
    high = least<int64_t>(high, int64_t{offset} + max(reach.right, 0));
  }

  // Returns the code of the table's tile that has this query and key, with bits numbered among those of all
  // masks.
  DEVICE int code(int query, int key) const {
    const Mask& mask = p.mask;
    if (lost || !mask.tiles.data) return lost ? kLost : kFull;
    const int code = stored_code(query, key);
    return code == kFull || code == kEmpty     ? code
           : code >= 0 && code < mask.capacity ? mask.tiles.plane(item, head) * mask.capacity + code
                                               : kLost;
  }

  // Returns kEmpty only for a tile whose step is empty too. It takes far less work than `step`, and does not
  // wait for what it loads.
  DEVICE int rough_code(int row, int column) const {
    const int query = row * kTile, key = column * kTile;
    if (lost) return kLost;
    if (key >= keys || key - query + kTile <= low || key - query - kTile >= high) return kEmpty;
    return p.mask.tiles.data ? stored_code(query, key) : kFull;
  }

  DEVICE const Labels& query_labels(int query) const {
    return p.mask.query_labels.data[p.mask.query_labels.plane(item, head) * p.rows() + query / kTile];
  }
  DEVICE const Labels& key_labels(int key) const {
    return p.mask.key_labels.data[p.mask.key_labels.plane(item, head) * p.columns() + key / kTile];
  }

  // Whether the tiles of this query and key may have a label in common.
  DEVICE bool labels_overlap(int query, int key) const {
    return !p.mask.key_labels.data || (query_labels(query).least <= key_labels(key).most &&
                                       key_labels(key).least <= query_labels(query).most);
  }

  DEVICE bool labels_agree(int query, int key) const {
    return !p.mask.key_labels.data ||
           query_labels(query).of[query % kTile] == key_labels(key).of[key % kTile];
  }

  // Returns a bit for each key from `key` on that all but the labels allow, up to a multiple of 32 keys.
  DEVICE uint32_t allowed(int query, int key, int code) const {
    const int first = key / 32 * 32;
    uint32_t bits =
        code == kEmpty ? 0 : bits_between(query + low - first, min(query + high + 1, keys) - first);
    if (code >= 0 && bits)
      bits &=
          p.mask.bits[int64_t{code} * kTileWords + in_table(query) % kTile * (kTile / 32) + key % kTile / 32];
    return (code == kLost ? bits_between(0, p.keys - first) : bits) >> key % 32;
  }

  // Returns the step of a tile, whose bits are kEmpty if it allows nothing.
  DEVICE Step step(int position, int row, int column) const {
    const int query = row * kTile, key = column * kTile, last = min(kTile, p.queries - query) - 1;
    const auto within = [&](int bound) { return int16_t(min(max(bound - (key - query), -kTile), kTile)); };
    Step step = {position, code(query, key), within(low), within(high),
                 uint8_t(min(max(keys - key, 0), kTile))};
    if (!lost &&
        (step.keys == 0 || step.low >= step.keys || step.high < -last || !labels_overlap(query, key)))
      step.bits = kEmpty;
    step.cut = step.keys < kTile || step.low > -last || step.high < kTile - 1;
    if (p.mask.key_labels.data)
      step.labelled = query_labels(query).least != key_labels(key).most ||
                      query_labels(query).most != key_labels(key).least;
    step.partial = step.bits >= 0 || step.cut || step.labelled;
    return step;
  }

 private:
  DEVICE int in_table(int query) const { return p.mask.whole ? query + offset : query; }

  DEVICE int stored_code(int query, int key) const {
    const Planes<int32_t>& tiles = p.mask.tiles;
    const int rows = ceil_div(p.mask.whole ? p.mask.length : p.queries, kTile);
    return tiles.data[(tiles.plane(item, head) * rows + in_table(query) / kTile) * p.columns() + key / kTile];
  }
};

// A step's mask, in any memory. Rows are the pass's own tokens. Only what the step has is read.
template <bool ByKey>
struct TileMask {
  const Step& step;
  const uint32_t* bits;
  const int32_t *own_labels, *other_labels;

  // Makes -infinity the scores that it does not allow. Their columns are the tile's from `first` on.
  template <int Count>
  DEVICE void apply(float (&scores)[Count], int first) const {
    if (!step.partial) return;
    if (step.cut) apply_cut(scores, first);
    if (step.bits >= 0) ByKey ? apply_columns(scores, first) : apply_rows(scores, first);
    if (step.labelled) apply_labels(scores, first);
  }

 private:
  template <int Count>
  using Words = Vector<uint32_t, ceil_div(Count, 16)>;

  // `words` has a bit for each column of one of the thread's rows.
  template <int Count>
  DEVICE static void keep(float (&scores)[Count], int half, const Words<Count>& words, int shift) {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      if (!(words.at[i / 8] >> (shift + own_column()) & 1u << (i / 2 % 4 * 8 + i % 2)))
        scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
    }
  }

  template <int Count>
  DEVICE void apply_cut(float (&scores)[Count], int first) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = own_row(half), begin = (ByKey ? row - step.high : row + step.low) - first;
      const int end =
          (ByKey ? (row < step.keys ? row - step.low + 1 : 0) : min(row + step.high + 1, int{step.keys})) -
          first;
      Words<Count> words;
#pragma unroll
      for (int i = 0; i < ceil_div(Count, 16); ++i) words.at[i] = bits_between(begin - 32 * i, end - 32 * i);
      keep(scores, half, words, 0);
    }
  }

  template <int Count>
  DEVICE void apply_rows(float (&scores)[Count], int first) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto words =
          *reinterpret_cast<const Words<Count>*>(bits + own_row(half) * (kTile / 32) + first / 32);
      keep(scores, half, words, Count < 16 ? first % 32 : 0);
    }
  }

  template <int Count>
  DEVICE void apply_columns(float (&scores)[Count], int first) const {
    const uint32_t* const column = bits + (first + own_column()) * (kTile / 32) + own_row(0) / 32;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const uint32_t word = column[(i / 2 * 8 + i % 2) * (kTile / 32)] >> own_row(0) % 32;
      if (!(word & 1)) scores[i / 2 * 4 + i % 2] = -INFINITY;
      if (!(word & 256)) scores[i / 2 * 4 + 2 + i % 2] = -INFINITY;
    }
  }

  template <int Count>
  DEVICE void apply_labels(float (&scores)[Count], int first) const {
    const int32_t own[2] = {own_labels[own_row(0)], own_labels[own_row(1)]};
#pragma unroll
    for (int j = 0; j < Count / 4; ++j) {
      const auto pair =
          *reinterpret_cast<const Vector<int32_t, 2>*>(other_labels + first + 8 * j + own_column());
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (own[i / 2] != pair.at[i % 2]) scores[4 * j + i] = -INFINITY;
      }
    }
  }
};

}  // namespace jaxsparse::attention
