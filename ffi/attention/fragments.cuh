// What every attention kernel does between its products, on the fragments that masks.cuh describes.
#pragma once

#include "attention/cuda_kernels.h"
#include "attention/scores.cuh"

namespace jaxsparse::attention {

constexpr int kWorkers = 256;  // threads, which come first in a block

// Calls fn with a value of the dtype, and the padded features as a constant.
template <typename Fn>
cudaError_t with_shape(const Attention& p, Fn fn) {
  return with_half(p.dtype, [&](auto type) {
    return p.padded_dim() == 64    ? fn(type, std::integral_constant<int, 64>())
           : p.padded_dim() == 128 ? fn(type, std::integral_constant<int, 128>())
                                   : fn(type, std::integral_constant<int, 256>());
  });
}

// Calls fn with a backward pass as a constant.
template <int Dim, typename Fn>
cudaError_t with_backward_pass(Pass pass, Fn fn) {
  if (pass == Pass::kQueries) return fn(std::integral_constant<Pass, Pass::kQueries>());
  if constexpr (Dim < kMostHeadDim) {
    return fn(std::integral_constant<Pass, Pass::kKeysAndValues>());
  } else {
    return pass == Pass::kKeys ? fn(std::integral_constant<Pass, Pass::kKeys>())
                               : fn(std::integral_constant<Pass, Pass::kValues>());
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
  float zeros[4] = {};
#pragma unroll
  for (int i = 0; i < Count; ++i) zeros[i % 4] = fmaf(acc[i], 0, zeros[i % 4]);
  if (zeros[0] + zeros[1] + zeros[2] + zeros[3] != 0) p.counters->spoiled = 1;
  const int features = p.dim(p.summed(output)) - 4 * own_column();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto at = [&](int j, int e) { return factors[half] * acc[4 * j + 2 * half + e]; };
    if (task.splits > 1) {
      float* const row = p.slot_acc(task.slot, output) + own_row(half) * 2 * Count + own_column();
#pragma unroll
      for (int j = 0; j < Count / 4; ++j) store<true>(row + 8 * j, Vector<float, 2>{{at(j, 0), at(j, 1)}}, 1);
      continue;
    }
    T* const row =
        static_cast<T*>(p.results[output]) + p.own_offset(task, own_row(half), output) + 4 * own_column();
    const int valid = p.own_tokens() - task.line * kTile - own_row(half);
#pragma unroll
    for (int j = 0; j < Count / 4; j += 4) {
      Vector<uint32_t, 4> line;
#pragma unroll
      for (int i = 0; i < 4; ++i) line.at[i] = round_pair<T>(at(j + i, 0), at(j + i, 1));
      transpose_in_row(line.at);
      store<true>(reinterpret_cast<uint32_t*>(row + 8 * j), line, 8 * j < features ? valid : 0);
    }
  }
}

// The softmax of a thread's two rows, a step at a time.
class Softmax {
 public:
  // Turns scores into weights, relative to the largest so far. Follow it with `rescale`.
  template <int Count>
  DEVICE void absorb(float (&scores)[Count], bool lost, float scale) {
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
      acc[0] = acc_[half] * factors_[half], acc[1] = lost ? NAN : 0;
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

  // Returns a row's log-sum-exp, which is -infinity if it is empty, and sets what its sums are to be
  // multiplied by.
  DEVICE float lse(int half, float* factor) const {
    float sum = acc_[half] + __shfl_xor_sync(~0u, acc_[half], 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    *factor = sum == 0 ? 0 : __fdividef(1, sum);
    return tops_[half] + log2f(sum);
  }

  template <typename T, int Count>
  DEVICE void finish(const Scheduled& p, const Task& task, const float (&acc)[Count], float scale) const {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_lse = lse(half, factors + half);
      factors[half] *= scale;
      if (own_column() > 0) continue;
      if (task.splits > 1) {
        p.slot_lse[task.slot * kTile + own_row(half)] = row_lse;
      } else {
        p.lse[p.statistic(task.item, task.head, task.line * kTile + own_row(half))] =
            row_lse == -INFINITY ? INFINITY : row_lse;
      }
    }
    store_acc<T>(p, task, 0, acc, factors);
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
template <int Count, typename Lse>
DEVICE void to_weights(float (&scores)[Count], float scale, const Lse& lse) {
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

// Does both for scores that are not plain, a few at a time, since the cap's derivative needs registers. The
// weights are left with their dropout, but not scaled for it. For the gradient of the `Bias`, the cap plays
// no part.
template <bool Bias = false, typename T, int Count, bool ByKey>
DEVICE void through_scores(float (&scores)[Count], float (&gradients)[Count], const Scorer<T, ByKey>& scorer,
                           const TileMask<ByKey>& mask, int first, const PerQuery<ByKey>& lse,
                           const PerQuery<ByKey>& deltas) {
  constexpr int kFew = least(Count, 16);
  const float kept_scale = scorer.p.scoring.kept_scale();
#pragma unroll
  for (int start = 0; start < Count; start += kFew) {
    float (&weights)[kFew] = *reinterpret_cast<float (*)[kFew]>(scores + start);
    float slopes[kFew];
    const Scorer<T, ByKey> own = scorer.moved(2 * start);
    own.modify(weights, slopes);
    mask.apply(weights, first + 2 * start);
#pragma unroll
    for (int i = 0; i < kFew; ++i)
      weights[i] = ptx::exp2(weights[i] - lse[start + i]),
      slopes[i] = Bias ? weights[i] : slopes[i] * weights[i];
    own.template for_dropped<kFew>([&](int i) { weights[i] = gradients[start + i] = 0; });
#pragma unroll
    for (int i = 0; i < kFew; ++i) {
      float& gradient = gradients[start + i];
      gradient = Bias && slopes[i] == 0 ? 0 : slopes[i] * fmaf(gradient, kept_scale, -deltas[start + i]);
    }
  }
}

// Writes the gradients that a backward pass has summed.
template <typename T, Pass Kind, int Count>
DEVICE void store_gradients(const Scheduled& p, const Task& task,
                            const float (&acc)[count_outputs(Kind)][Count]) {
#pragma unroll
  for (int output = 0; output < count_outputs(Kind); ++output) {
    const float factor = output == 1 || Kind == Pass::kValues ? p.scoring.kept_scale() : p.scoring.scale;
    store_acc<T>(p, task, output, acc[output], {factor, factor});
  }
}

// Returns the log-sum-exp of one row from those of its splits, or -infinity if they are all empty.
DEVICE float combined_lse(const float* lse, int splits, int stride) {
  float top = -INFINITY, sum = 0;
#pragma unroll 4
  for (int i = 0; i < splits; ++i) top = fmaxf(top, lse[i * stride]);
  if (top == -INFINITY) top = 0;
#pragma unroll 4
  for (int i = 0; i < splits; ++i) sum += exp2f(lse[i * stride] - top);
  return top + log2f(sum);
}

}  // namespace jaxsparse::attention
