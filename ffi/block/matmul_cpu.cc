// The block product on the CPU, compiled once per instruction set. Takes any shape and any indices.
// A task owns a strip of one block column. Threads take tasks as they come free, which evens out long
// columns.
#include "block/cpu_kernels.h"
#include "common/simd_epilogue.h"
#include "common/simd_inputs.h"

namespace jaxsparse::block {
namespace {

// What both kernels do alike.
template <typename T, typename Real>
class Strips {
 protected:
  static constexpr int kWidth = kLanes<Real>;

  struct Strip {
    int matrix, first, last;  // the blocks of its column
    int offset, feature;      // of its first feature, in a block and in y
    int count;
  };

  explicit Strips(const Matmul& p)
      : p_(p), values_(static_cast<const T*>(p.values)), total_(p.block_offset(p.matrices, 0)) {}

  Dense input() const { return {p_.x_extent(), p_.x, p_.dtype, p_.matrices}; }

  // Calls fn(strip, part) for strips of up to `features`, and each part below `parts`. Narrow strips go
  // several to a task, so that two threads do not share each cache line of y.
  template <typename Fn>
  void for_each_strip(Workers& workers, int features, int parts, double work, const Fn& fn) const {
    const int64_t across = ceil_div(least(p_.width, p_.n), features), strips = across * p_.walk.lines;
    const int64_t run = ceil_div(64, least(p_.width, features)), runs = ceil_div(strips, run);
    workers.for_each(p_.matrices * runs * parts, work, [&](int64_t task) {
      const int matrix = task / runs / parts;
      for (int64_t i = task % runs * run; i < least(strips, (task % runs + 1) * run); ++i) {
        const int column = i / across, offset = i % across * features;
        const int count = least(features, p_.live_width(column) - offset);
        if (count <= 0) continue;
        fn(Strip{matrix, p_.walk.start(matrix, column), p_.walk.start(matrix, column + 1), offset,
                 column * p_.width + offset, count},
           task / runs % parts);
      }
    });
  }

  // The offset in values of the strip's part of its i-th block.
  int64_t corner(const Strip& strip, int i) const {
    return p_.block_offset(strip.matrix, p_.walk.stored(strip.matrix, i)) +
           int64_t{strip.offset} * (p_.k_last ? p_.block_k : 1);
  }

  // Reads past the end of a block's row, as long as that stays inside values.
  HOST_DEVICE Simd<Real> load_values(int64_t offset) const {
    return load<Real>(values_ + offset, total_ - offset);
  }

  const Matmul& p_;
  const T* const values_;
  const int64_t total_;
};

// Few tokens: the weights' bytes are the cost, and vectors lie along the blocks' rows as they are stored.
template <typename T, typename Real>
class FewTokens : Strips<T, Real> {
  using Base = Strips<T, Real>;
  using Base::kWidth, Base::p_;
  using typename Base::Strip;
  static constexpr int kVectors = 4, kTogether = 3;  // tokens that share one read of a vector

 public:
  FewTokens(const Matmul& p, void* scratch)
      : Base(p), x_(aligned<Real>(scratch)), pitch_(round_up(p.k, 16) + 16) {}

  void run(Workers& workers) const {
    copy_rows(x_, pitch_, this->input(), workers);
    this->for_each_strip(
        workers, kVectors * kWidth, 1, double(this->total_) * p_.m, [&](const Strip& strip, int) {
          for (int token = 0; token < p_.m; token += kTogether) {
            with_count<kTogether>(p_.m - token, [&](auto tokens) {
              if (p_.k_last) return k_major<tokens>(strip, token);
              with_count<kVectors>(ceil_div(strip.count, kWidth),
                                   [&](auto vectors) { along_width<tokens, vectors>(strip, token); });
            });
          }
        });
  }

 private:
  const Real* inputs(const Strip& strip, int token, int row) const {
    return x_ + (int64_t{strip.matrix} * p_.m + token) * pitch_ + row * p_.block_k;
  }

  // A column's blocks are scattered, so each prefetches the next.
  template <int Tokens, int Vectors>
  void along_width(const Strip& strip, int token) const {
    Simd<Real> acc[Tokens][Vectors] = {};
    for (int i = strip.first; i < strip.last; ++i) {
      const int row = p_.walk.crossing(strip.matrix, i), block_k = p_.live_k(row);
      const Real* x = inputs(strip, token, row);
      int64_t at = this->corner(strip, i);
      const T* next = this->values_ + (this->corner(strip, least(i + 1, strip.last - 1)) - at);
      for (int d = 0; d < block_k; ++d, at += p_.width) {
        for (size_t f = 0; f < Vectors * kWidth; f += 64 / sizeof(T)) __builtin_prefetch(next + at + f);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          const Simd<Real> w = this->load_values(at + v * kWidth);
#pragma GCC unroll 4
          for (int t = 0; t < Tokens; ++t) acc[t][v] += w * x[int64_t{t} * pitch_ + d];
        }
      }
    }
#pragma GCC unroll 16
    for (int j = 0; j < Tokens * Vectors; ++j) {
      const int t = j / Vectors, f = j % Vectors * kWidth;
      finish<Real>(p_.out, p_.y_extent(), {strip.matrix, token + t, strip.feature + f}, strip.count - f,
                   acc[t][j % Vectors]);
    }
  }

  // Each feature has a vector of partial sums, whose lanes are added at the end.
  template <int Tokens>
  void k_major(const Strip& strip, int token) const {
    Square<Real> acc[Tokens][kVectors];
    for (auto& squares : acc) std::memset(squares, 0, ceil_div(strip.count, kWidth) * sizeof squares[0]);
    for (int i = strip.first; i < strip.last; ++i) {
      const int row = p_.walk.crossing(strip.matrix, i), block_k = p_.live_k(row),
                whole = block_k / kWidth * kWidth;
      const Real* x = inputs(strip, token, row);
      int64_t at = this->corner(strip, i);
      for (int f = 0; f < strip.count; ++f, at += p_.block_k) {
        Simd<Real> held[Tokens];
        for (int t = 0; t < Tokens; ++t) held[t] = acc[t][f / kWidth][f % kWidth];
        for (int d = 0; d < whole; d += kWidth) {
          const Simd<Real> w = load<Real>(this->values_ + at + d);
          for (int t = 0; t < Tokens; ++t) held[t] += w * load<Real>(x + int64_t{t} * pitch_ + d);
        }
        for (int t = 0; t < Tokens && whole < block_k; ++t)
          held[t] += keep_first<Real>(
              this->load_values(at + whole) * load<Real>(x + int64_t{t} * pitch_ + whole), block_k - whole);
        for (int t = 0; t < Tokens; ++t) acc[t][f / kWidth][f % kWidth] = held[t];
      }
    }
    for (int t = 0; t < Tokens; ++t) {
      for (int f = 0; f < strip.count; f += kWidth) {
        finish<Real>(p_.out, p_.y_extent(), {strip.matrix, token + t, strip.feature + f}, strip.count - f,
                     sum_each<Real>(acc[t][f / kWidth]));
      }
    }
  }

  Real* const x_;  // [matrix][token][pitch_]
  const int pitch_;
};

// With many tokens, arithmetic is the cost. x lies in panels so that a vector holds tokens, which suits every
// shape of block. A task joins its column's blocks into equal chunks of k, and runs each over its panels.
template <typename T, typename Real>
class ManyTokens : Strips<T, Real> {
  using Base = Strips<T, Real>;
  using Base::kWidth, Base::p_;
  using typename Base::Strip;
  static constexpr int kVectors = 2, kPanel = kVectors * kWidth, kTogether = kVectorBytes == 64 ? 8 : 6;
  static constexpr int kBlockK = 128, kFeatures = 32, kPanels = 128 / kPanel;
  static_assert(32 % kPanel == 0, "cpu_copy_bytes rounds to 32");

  using Row = Simd<Real>[kVectors];  // one panel's tokens

  struct Chunk {
    Simd<Real> values[kBlockK + kWidth][kFeatures / kWidth];
    int features[kBlockK];  // of x, that each row of values multiplies
    int block_k;
  };

 public:
  ManyTokens(const Matmul& p, void* scratch)
      : Base(p), x_(aligned<Row>(scratch)), panels_(ceil_div(p.m, kPanel)), rows_(round_up(p.k, 16) + 16) {}

  void run(Workers& workers) const {
    copy_panels(reinterpret_cast<Real*>(x_), rows_, kPanel, this->input(), workers);
    const double work = (double(this->total_) + double(p_.matrices) * p_.n) * p_.m / kWidth;
    this->for_each_strip(workers, kFeatures, ceil_div(panels_, kPanels), work,
                         [&](const Strip& strip, int part) { multiply_strip(strip, part * kPanels); });
  }

 private:
  // Appends `block_k` rows of a block, from `at` on.
  void decode(Chunk& chunk, int64_t at, int block_k, int count) const {
    auto* to = chunk.values + chunk.block_k;
    if (!p_.k_last) {
      for (int d = 0; d < block_k; ++d) {
        for (int f = 0; f < count; f += kWidth)
          to[d][f / kWidth] = this->load_values(at + int64_t{d} * p_.width + f);
      }
      return;
    }
    for (int f = 0; f < count; f += kWidth) {
      for (int d = 0; d < block_k; d += kWidth) {
        Square<Real> square;
        for (int i = 0; i < kWidth; ++i)
          square[i] = this->load_values(at + int64_t{least(f + i, count - 1)} * p_.block_k + d);
        transpose<Real>(square);
        for (int i = 0; i < kWidth; ++i) to[d + i][f / kWidth] = square[i];
      }
    }
  }

  template <int Features, int Vectors>
  static void multiply_panel(const Chunk& chunk, int feature, const Row* x, Row* acc) {
    const Real* values = reinterpret_cast<const Real*>(chunk.values) + feature;
    Simd<Real> held[Features * Vectors];
#pragma GCC unroll 16
    for (int j = 0; j < Features * Vectors; ++j) held[j] = acc[feature + j / Vectors][j % Vectors];
    for (int d = 0; d < chunk.block_k; ++d, values += kFeatures) {
      const Row& row = x[chunk.features[d]];
#pragma GCC unroll 16
      for (int j = 0; j < Features * Vectors; ++j) held[j] += values[j / Vectors] * row[j % Vectors];
    }
#pragma GCC unroll 16
    for (int j = 0; j < Features * Vectors; ++j) acc[feature + j / Vectors][j % Vectors] = held[j];
  }

  void multiply_chunk(const Chunk& chunk, const Strip& strip, int first_panel, int panels,
                      Row (*acc)[kFeatures]) const {
    for (int i = 0; i < panels; ++i) {
      const Row* x = x_ + (int64_t{strip.matrix} * panels_ + first_panel + i) * rows_;
      with_count<kVectors>(ceil_div(p_.m - (first_panel + i) * kPanel, kWidth), [&](auto vectors) {
        // Equal shares, since a small last one would not hide the latency of its additions.
        for (int f = 0, shares = ceil_div(strip.count, kTogether); shares > 0; --shares) {
          const int share = ceil_div(strip.count - f, shares);
          with_count<kTogether>(
              share, [&](auto features) { multiply_panel<features, vectors>(chunk, f, x, acc[i]); });
          f += share;
        }
      });
    }
  }

  void multiply_strip(const Strip& strip, int first_panel) const {
    const int panels = least(kPanels, panels_ - first_panel);
    Row acc[kPanels][kFeatures];
    for (int i = 0; i < panels; ++i) std::memset(acc[i], 0, round_up(strip.count, kWidth) * sizeof(Row));
    Chunk chunk;
    chunk.block_k = 0;
    for (int i = strip.first; i < strip.last; ++i) {
      const int row = p_.walk.crossing(strip.matrix, i), block_k = p_.live_k(row);
      for (int d = 0; d < block_k;) {
        const int taken = least(block_k - d, kBlockK - chunk.block_k);
        decode(chunk, this->corner(strip, i) + int64_t{d} * (p_.k_last ? 1 : p_.width), taken, strip.count);
        for (int j = 0; j < taken; ++j) chunk.features[chunk.block_k++] = row * p_.block_k + d++;
        if (chunk.block_k < kBlockK && (d < block_k || i + 1 < strip.last)) continue;
        multiply_chunk(chunk, strip, first_panel, panels, acc);
        chunk.block_k = 0;
      }
    }
    const int first = first_panel * kPanel;
    for (int t = 0; t < least(panels * kPanel, p_.m - first); t += kWidth) {
      for (int f = 0; f < strip.count; f += kWidth) {
        Square<Real> square;
        for (int i = 0; i < kWidth; ++i) square[i] = acc[t / kPanel][f + i][t % kPanel / kWidth];
        finish_square<Real>(p_.out, p_.y_extent(), {strip.matrix, first + t, strip.feature + f},
                            strip.count - f, square);
      }
    }
  }

  Row* const x_;  // [matrix][panel][rows_]
  const int panels_, rows_;
};

void matmul(const Matmul& p, void* scratch, Workers& workers) {
  if (p.m <= kCpuFewTokens) return run_typed<FewTokens>(p, scratch, workers);
  run_typed<ManyTokens>(p, scratch, workers);
}

}  // namespace
}  // namespace jaxsparse::block

template <>
const jaxsparse::block::CpuMatmul&
jaxsparse::kernels_for<jaxsparse::block::CpuMatmul, jaxsparse::kCompiledIsa>() {
  static constexpr block::CpuMatmul kernels = {block::matmul};
  return kernels;
}
