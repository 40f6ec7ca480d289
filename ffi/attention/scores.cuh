// The score function and the dropout, which every attention kernel shares with scores.py.
#pragma once

#include "attention/masks.cuh"
#include "common/ptx_sm80.cuh"

namespace jaxsparse::attention {

// The place of some scores that a thread holds, in two rows. Those are queries, unless they are keys.
template <typename T, bool ByKey>
struct Scorer {
  const Attention& p;
  int item, heads[2], rows[2];
  int column;  // of the first score

  // For a worker, at these tokens of a head of queries.
  DEVICE static Scorer of_tile(const Attention& p, int item, int head, int own, int other) {
    return {p, item, {head, head}, {own + own_row(0), own + own_row(1)}, other + own_column()};
  }

  DEVICE Scorer moved(int columns) const {
    return {p, item, {heads[0], heads[1]}, {rows[0], rows[1]}, column + columns};
  }

  // Turns products into logarithms to base 2 of weights. `slopes` gets the derivative of the cap.
  template <int Count>
  DEVICE void modify(float (&scores)[Count], float (&slopes)[Count]) const {
    const Scoring& s = p.scoring;
    if (s.cap != 0) {
      const float inner = __fdividef(s.scale, s.cap), outer = s.cap * kLog2E;
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const float bent = ptx::tanh(scores[i] * inner);
        scores[i] = outer * bent, slopes[i] = fmaf(-bent, bent, 1);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Count; ++i) scores[i] *= s.scale_base_2(), slopes[i] = 1;
    }
    if (s.slopes.data) add_distances(scores, kLog2E);
    if (s.bias.data) s.wide_bias ? add_bias<float>(scores) : add_bias<T>(scores);
  }

  template <int Count>
  DEVICE void modify(float (&scores)[Count]) const {
    float unused[Count];
    modify(scores, unused);
  }

  // Adds ALiBi's term to scores in which a logit of 1 counts as `unit`.
  template <int Count>
  DEVICE void add_distances(float (&scores)[Count], float unit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float slope = -unit * p.scoring.slopes.at(item, heads[half]);
      const float first = int(uint32_t(offset_of(half)) + query(2 * half) - key(2 * half));
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (i / 2 % 2 == half)
          scores[i] = fmaf(slope, fabsf(first + (ByKey ? ahead(i) : -ahead(i))), scores[i]);
      }
    }
  }

  // If there is dropout, calls drop(i) for each score that it drops.
  template <int Count, typename Drop>
  DEVICE void for_dropped(Drop drop) const {
    if (!p.scoring.seeds.data) return;
    const uint32_t seeds[2] = {p.scoring.seeds.at(item, heads[0]), p.scoring.seeds.at(item, heads[1])};
    const int offset = offset_of(0);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (mixed(mixed(seeds[i / 2 % 2] + mixed(offset + query(i))) + key(i) * 0x9E3779B9u) <
          p.scoring.dropped)
        drop(i);
    }
  }

 private:
  DEVICE static int ahead(int i) { return i / 4 * 8 + i % 2; }
  DEVICE int query(int i) const { return ByKey ? column + ahead(i) : rows[i / 2 % 2]; }
  DEVICE int key(int i) const { return ByKey ? rows[i / 2 % 2] : column + ahead(i); }
  DEVICE int offset_of(int half) const {
    return p.mask.offset.data ? p.mask.offset.at(item, heads[half]) : 0;
  }

  DEVICE static uint32_t mixed(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  }

  // A bias of -infinity masks. Others are kept from overflowing, since additive masks use the lowest float.
  template <typename E, int Count>
  DEVICE void add_bias(float (&scores)[Count]) const {
    constexpr float kLowest = -1e30f;
    const Scoring& s = p.scoring;
    const int last = (ByKey ? s.bias_queries : s.bias_keys) - 1, first = min(column, last),
              pitch = ByKey ? s.bias_keys : 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t plane = s.bias.plane(item, heads[half]) * s.bias_queries;
      const int64_t corner = ByKey ? (plane + first) * s.bias_keys + min(rows[half], s.bias_keys - 1)
                                   : (plane + min(rows[half], s.bias_queries - 1)) * s.bias_keys + first;
      const E* const line = reinterpret_cast<const E*>(s.bias.data) + corner;
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (i / 2 % 2 != half) continue;
        if (i % 32 == 2 * half && i > 0) __syncwarp();  // so that fewer loads hold registers at once
        const float bias = line[int64_t{min(ahead(i), last - first)} * pitch];
        scores[i] = bias == -INFINITY ? bias : fmaf(bias < kLowest ? kLowest : bias, kLog2E, scores[i]);
      }
    }
  }
};

}  // namespace jaxsparse::attention
