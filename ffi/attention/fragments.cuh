// What every attention kernel does between its products. Eight warps each hold 16 rows of a tile, as tensor
// cores lay out sums: number 4j + 2h + e of lane 4q + t is at row q + 8h and column 8j + 2t + e.
#pragma once

#include "attention/cuda_kernels.h"
#include "common/ptx_sm80.cuh"

namespace jaxsparse::attention {

constexpr int kWorkers = 256;  // threads, which come first in a block

DEVICE int own_row(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
DEVICE int own_column() { return threadIdx.x % 4 * 2; }

// Calls fn with a value of the dtype and the head_dim as a constant.
template <typename Fn>
cudaError_t with_shape(const Attention& p, Fn fn) {
  return with_half(p.dtype, [&](auto type) {
    return p.head_dim == 64 ? fn(type, std::integral_constant<int, 64>())
                            : fn(type, std::integral_constant<int, 128>());
  });
}

// Makes -infinity the scores that a step does not allow. Rows are queries, and columns are the tile's keys
// from `first` on. `bits` is read only for a partial tile.
template <int Count>
DEVICE void mask_keys(float (&scores)[Count], const Attention& p, Step step, const uint32_t* bits,
                      int first) {
  using Words = Vector<uint32_t, Count / 16>;
  const int keys = p.keys - step.position * kTile - first;
  if (step.bits < 0 && keys >= 2 * Count) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Words words;
    if (step.bits >= 0) {
      words = *reinterpret_cast<const Words*>(bits + own_row(half) * (kTile / 32) + first / 32);
    } else {
#pragma unroll
      for (int i = 0; i < Count / 16; ++i) words.at[i] = (uint64_t{1} << min(max(keys - 32 * i, 0), 32)) - 1;
    }
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      if (!(words.at[i / 8] >> own_column() & 1u << (i / 2 % 4 * 8 + i % 2)))
        scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
    }
  }
}

// Applies the mask where rows are keys. Queries past the edge are zeros, and add nothing.
template <int Count>
DEVICE void mask_queries(float (&scores)[Count], Step step, const uint32_t* bits, int first) {
  if (step.bits < 0) return;
  bits += (first + own_column()) * (kTile / 32) + own_row(0) / 32;
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) {
    const uint32_t word = bits[(i / 2 * 8 + i % 2) * (kTile / 32)] >> own_row(0) % 32;
    if (!(word & 1)) scores[i / 2 * 4 + i % 2] = -INFINITY;
    if (!(word & 256)) scores[i / 2 * 4 + 2 + i % 2] = -INFINITY;
  }
}

// Rounds sums into the first operands of the next product.
template <typename T, int Count>
DEVICE void to_operands(uint32_t (&operands)[Count / 8][4], const float (&acc)[Count]) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) operands[i / 4][i % 4] = round_pair<T>(acc[2 * i], acc[2 * i + 1]);
}

// Among the four lanes of a row: word i of lane t becomes word t of lane i.
DEVICE void transpose_in_row(uint32_t (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int distance = 1 + i / 2, low = i % 2 * (3 - distance), high = low + distance;
    const bool upper = threadIdx.x & distance;
    const uint32_t got = __shfl_xor_sync(~0u, upper ? words[low] : words[high], distance);
    words[low] = upper ? got : words[low], words[high] = upper ? words[high] : got;
  }
}

// Writes a task's accumulators, each row times its factor: to a result, or to its slot if the task is a
// split.
template <typename T, int Count>
DEVICE void store_acc(const Scheduled& p, const Task& task, int output, const float (&acc)[Count],
                      const float (&factors)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto at = [&](int j, int e) { return factors[half] * acc[4 * j + 2 * half + e]; };
    if (task.splits > 1) {
      float* const row = p.slot_acc(task.slot, output) + own_row(half) * 2 * Count + own_column();
#pragma unroll
      for (int j = 0; j < Count / 4; ++j) store<true>(row + 8 * j, Vector<float, 2>{{at(j, 0), at(j, 1)}}, 1);
      continue;
    }
    T* const row = static_cast<T*>(p.results[output]) + p.own_offset(task, own_row(half)) + 4 * own_column();
    const int valid = p.own_tokens() - task.line * kTile - own_row(half);
#pragma unroll
    for (int j = 0; j < Count / 4; j += 4) {
      Vector<uint32_t, 4> line;
#pragma unroll
      for (int i = 0; i < 4; ++i) line.at[i] = round_pair<T>(at(j + i, 0), at(j + i, 1));
      transpose_in_row(line.at);
      store<true>(reinterpret_cast<uint32_t*>(row + 8 * j), line, valid);
    }
  }
}

// The softmax of a thread's two rows, a step at a time.
class Softmax {
 public:
  // Turns scores into weights, relative to the largest so far. Follow it with `rescale`.
  template <int Count>
  DEVICE void absorb(float (&scores)[Count], Step step, float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto at = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * half + i % 2]; };
      float most[2] = {at(0), at(1)}, acc[2];
#pragma unroll
      for (int i = 2; i < Count / 2; ++i) most[i % 2] = fmaxf(most[i % 2], at(i));
      float top = fmaxf(most[0], most[1]);
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(tops_[half], scale * fmaxf(top, __shfl_xor_sync(~0u, top, 2)));
      const float base = top == -INFINITY ? 0 : top;
      factors_[half] = ptx::exp2(tops_[half] - base), tops_[half] = top;
      acc[0] = acc_[half] * factors_[half], acc[1] = step.bits == kLost ? NAN : 0;
#pragma unroll
      for (int i = 0; i < Count / 2; ++i) acc[i % 2] += at(i) = ptx::exp2(fmaf(at(i), scale, -base));
      acc_[half] = acc[0] + acc[1];
    }
  }

  template <int Count>
  DEVICE void rescale(float (&acc)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] *= factors_[i / 2 % 2];
  }

  template <typename T, int Count>
  DEVICE void finish(const Scheduled& p, const Task& task, const float (&acc)[Count]) const {
    float inverses[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = acc_[half] + __shfl_xor_sync(~0u, acc_[half], 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      inverses[half] = sum == 0 ? 0 : __fdividef(1, sum);
      const float row_lse = tops_[half] + log2f(sum);
      if (own_column() > 0) continue;
      if (task.splits > 1) {
        p.slot_lse[task.slot * kTile + own_row(half)] = row_lse;
      } else {
        p.lse[p.statistic(task.item, task.head, task.line * kTile + own_row(half))] =
            sum == 0 ? INFINITY : row_lse;
      }
    }
    store_acc<T>(p, task, 0, acc, inverses);
  }

 private:
  float tops_[2] = {-INFINITY, -INFINITY}, acc_[2] = {}, factors_[2];
};

// A number for each query, in the backward passes: those of a thread's rows, or of the columns at `from`.
template <bool ByKey>
class PerQuery {
 public:
  DEVICE explicit PerQuery(const float* from) {
    if constexpr (ByKey) {
      columns_ = from + own_column();
    } else {
      rows_[0] = from[own_row(0)], rows_[1] = from[own_row(1)];
    }
  }

  // Returns the statistic that belongs to accumulator i.
  DEVICE float operator[](int i) const {
    if constexpr (ByKey) return reinterpret_cast<const Vector<float, 2>*>(columns_ + i / 4 * 8)->at[i % 2];
    return rows_[i / 2 % 2];
  }

 private:
  const float* columns_;
  float rows_[2];
};

// Scores become the weights that the softmax gave them.
template <int Count, bool ByKey>
DEVICE void to_weights(float (&scores)[Count], float scale, const PerQuery<ByKey>& lse) {
#pragma unroll
  for (int i = 0; i < Count; ++i) scores[i] = ptx::exp2(fmaf(scores[i], scale, -lse[i]));
}

// The gradients of the weights become those of the scaled scores.
template <int Count, bool ByKey>
DEVICE void through_softmax(float (&gradients)[Count], const float (&weights)[Count],
                            const PerQuery<ByKey>& deltas) {
#pragma unroll
  for (int i = 0; i < Count; ++i) gradients[i] = weights[i] * (gradients[i] - deltas[i]);
}

}  // namespace jaxsparse::attention
