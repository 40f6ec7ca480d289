// The bitmap products on the CPU, x @ w and x @ w.T, compiled once per instruction set. They take any shape.
#include <cmath>

#include "bitmap/cpu_kernels.h"
#include "bitmap/cpu_tile.h"
#include "common/simd_epilogue.h"
#include "common/simd_inputs.h"

namespace jaxsparse::bitmap {
namespace {

Dense input(const Matmul& p) { return {{p.m, p.inputs()}, p.x, p.dtype, p.matrices}; }

// What a tile that is not sound adds to its outputs. Integers have no NaN.
template <typename Real>
Simd<Real> spoiled_if(bool broken) {
  if constexpr (std::is_integral_v<Real>) return Simd<Real>{};
  return (broken ? Real(NAN) : Real(0)) - Simd<Real>{};
}

// For each mask of a vector's lanes, the shuffle that spreads consecutive values over those lanes. The other
// lanes hold -1.
template <typename E, int Lanes>
struct Spreads {
  alignas(64) E of[1 << Lanes][Lanes] = {};

  constexpr Spreads() {
    for (int mask = 0; mask < 1 << Lanes; ++mask) {
      for (int lane = 0, next = 0; lane < Lanes; ++lane) of[mask][lane] = mask >> lane & 1 ? next++ : -1;
    }
  }
};

// Loads a value into each lane whose bit is set, zeros into the rest, and moves past those values.
template <typename Real, typename T>
HOST_DEVICE Simd<Real> load_expanded(const T*& from, uint32_t mask) {
  const Simd<Real> packed = load<Real>(from);
  from += __builtin_popcount(mask);
  if constexpr (kLanes<Real> == 16) {
#ifdef JAXSPARSE_ISA_AVX512
    return Simd<Real>(_mm512_maskz_expand_epi32(mask, __m512i(packed)));
#endif
  } else {
    static constexpr Spreads<std::remove_reference_t<decltype(Index<Real>{}[0])>, kLanes<Real>> kSpreads;
    const auto lanes = read_as<Index<Real>>(kSpreads.of[mask]);
    return Simd<Real>(Index<Real>(permute<Real>(packed, lanes)) & (lanes >= 0));
  }
}

// Few tokens: the weights' bytes are the cost. A vector holds rows of one column, expanded in a register.
template <typename T, typename Real>
class FewTokens {
  static constexpr int kWidth = kLanes<Real>, kVectors = kTileRows / kWidth;
  static constexpr int kGroup = 8;  // tokens whose sums fit L1
  static constexpr int kAhead = 6,
                       kRun = 16;  // tiles: that bits are fetched ahead by, and in a task of x @ w.T

 public:
  FewTokens(const Matmul& p, void* scratch)
      : p_(p), x_(aligned<Real>(scratch)), pitch_(round_up(p.inputs(), kStrip)) {}

  void run(Workers& workers) const {
    copy_rows(x_, pitch_, input(p_), workers);
    const int64_t tasks = p_.transposed ? ceil_div(p_.strip_tiles(), kRun) : p_.strips();
    workers.for_each(p_.matrices * tasks, double(p_.matrices) * p_.m * p_.k * p_.n / 2, [&](int64_t task) {
      const auto run = p_.transposed ? (p_.m == 1 ? &FewTokens::across<1> : &FewTokens::across<kGroup>)
                                     : (p_.m == 1 ? &FewTokens::down<1> : &FewTokens::down<kGroup>);
      for (int token = 0; token < p_.m; token += kGroup) (this->*run)(task / tasks, token, task % tasks);
    });
  }

 private:
  // Calls fn(column, its vectors) on each column of the tile that was read last.
  template <typename Fn>
  HOST_DEVICE static void for_each_column(const TileReader<T>& tile, Fn fn) {
    const T* from[] = {tile.values[0], tile.values[1]};
    const int64_t step = ceil_div(from[1] - from[0], kStrip / 2);  // about a column's values
#pragma GCC unroll 4
    for (int column = 0; column < kStrip; ++column) {
      __builtin_prefetch(tile.values[0] + 6144 / sizeof(T) + column * step);
      Simd<Real> w[kVectors];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        const int row = v * kWidth, half = row / kWordRows;
        w[v] = load_expanded<Real>(from[half],
                                   tile.words[half][column] >> row % kWordRows & ((1 << kWidth) - 1));
      }
      fn(column, w);
    }
  }

  // x @ w for one strip. Each column has a vector of partial sums for each token.
  template <int MostTokens>
  void down(int matrix, int token, int strip) const {
    const int m = MostTokens == 1 ? 1 : least(kGroup, p_.m - token), feature = strip * kStrip;
    TileReader<T> tile(p_, p_.values, p_.stored(matrix));
    Simd<Real> acc[MostTokens][kStrip + 1];
    std::memset(acc, 0, m * sizeof acc[0]);
    bool sound = true;
    for (int i = 0; i < p_.strip_tiles(); ++i) {
      tile.prefetch(strip, i + kAhead);
      sound &= tile.read(strip, i);
      Simd<Real> x[MostTokens][kVectors];
      for (int t = 0; t < m; ++t) std::memcpy(x[t], row(matrix, token + t) + i * kTileRows, sizeof x[t]);
      for_each_column(tile, [&](int column, const Simd<Real>(&w)[kVectors]) {
        for (int t = 0; t < m; ++t) {
          Simd<Real> sum = acc[t][column];
          for (int v = 0; v < kVectors; ++v) sum += w[v] * x[t][v];
          acc[t][column] = sum;
        }
      });
    }
    for (int t = 0; t < m; ++t) {
      for (int f = 0; f < least(kStrip, p_.n - feature); f += kWidth) {
        const Simd<Real> sums = sum_each<Real>(reinterpret_cast<Square<Real>&>(acc[t][f]));
        finish<Real>(p_.out, {p_.m, p_.n}, {matrix, token + t, feature + f}, p_.n - feature - f,
                     sums + spoiled_if<Real>(!sound));
      }
    }
  }

  // x @ w.T for one run of tiles in every strip.
  template <int MostTokens>
  void across(int matrix, int token, int run) const {
    const int m = MostTokens == 1 ? 1 : least(kGroup, p_.m - token), first = run * kRun,
              tiles = least(kRun, p_.strip_tiles() - first);
    TileReader<T> tile(p_, p_.values, p_.stored(matrix));
    Simd<Real> acc[kRun][MostTokens][kVectors] = {};
    bool sound = true;
    for (int strip = 0; strip < p_.strips(); ++strip) {
      for (int i = 0; i < tiles; ++i) {
        tile.prefetch(strip + 1, first + i);
        sound &= tile.read(strip, first + i);
        Simd<Real> held[MostTokens][kVectors] = {};
        for_each_column(tile, [&](int column, const Simd<Real>(&w)[kVectors]) {
          for (int t = 0; t < m; ++t) {
            for (int v = 0; v < kVectors; ++v)
              held[t][v] += w[v] * row(matrix, token + t)[strip * kStrip + column];
          }
        });
        for (int j = 0; j < m * kVectors; ++j)
          acc[i][j / kVectors][j % kVectors] += held[j / kVectors][j % kVectors];
      }
    }
    for (int t = 0; t < m; ++t) {
      for (int j = 0, at = first * kTileRows; j < tiles * kVectors && at < p_.k; ++j, at += kWidth) {
        finish<Real>(p_.out, {p_.m, p_.k}, {matrix, token + t, at}, p_.k - at,
                     acc[j / kVectors][t][j % kVectors] + spoiled_if<Real>(!sound));
      }
    }
  }

  const Real* row(int matrix, int token) const { return x_ + (int64_t{matrix} * p_.m + token) * pitch_; }

  const Matmul& p_;
  Real* const x_;  // [matrix][token][pitch_]
  const int pitch_;
};

// For each byte, the positions of its bits, a byte each.
struct Positions {
  uint64_t of[256] = {};

  constexpr Positions() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 7; bit >= 0; --bit) of[byte] = byte >> bit & 1 ? of[byte] << 8 | bit : of[byte];
    }
  }
};

// Many tokens: arithmetic is the cost. x is transposed into panels so that a vector holds tokens, and only
// stored values are multiplied. A task decodes a chunk of a strip into a list for each column, and then runs
// the lists over each panel's rows, which fit L1.
template <typename T, typename Real>
class ManyTokens {
  static constexpr int kWidth = kLanes<Real>, kVectors = kVectorBytes == 64 ? 4 : 8,
                       kPanel = kVectors * kWidth;
  static constexpr int kChunkTiles = 4, kChunkRows = kChunkTiles * kTileRows, kPanels = 4;
  static_assert(64 % kPanel == 0 && kChunkRows == 128, "cpu_scratch_bytes rounds to those");

  using Row = Simd<Real>[kVectors];  // one panel's tokens

  struct List {
    Real values[kChunkRows + kWordRows];
    uint8_t rows[kChunkRows + kWordRows];
    int count;
  };

 public:
  ManyTokens(const Matmul& p, void* scratch)
      : p_(p),
        x_(aligned<Row>(scratch)),
        panels_(ceil_div(p.m, kPanel)),
        pitch_(round_up(p.inputs(), kChunkRows)) {}

  void run(Workers& workers) const {
    copy_panels(reinterpret_cast<Real*>(x_), pitch_, kPanel, input(p_), workers);
    const int64_t across = ceil_div(p_.outputs(), width()), down = ceil_div(panels_, kPanels);
    workers.for_each(p_.matrices * down * across, double(p_.matrices) * p_.m * p_.k * p_.n / kWidth,
                     [&](int64_t task) {
                       multiply_tile(task / across / down, task / across % down * kPanels, task % across);
                     });
  }

 private:
  int width() const { return p_.transposed ? kChunkRows : kStrip; }  // of a task's outputs

  // Returns whether the chunk's tiles are sound.
  bool decode(List* lists, TileReader<T>& tile, int strip, int chunk) const {
    static constexpr Positions kPositions;
    bool sound = true;
    for (int column = 0; column < kStrip; ++column) lists[column].count = 0;
    for (int i = 0; i < least(kChunkTiles, p_.strip_tiles() - chunk * kChunkTiles); ++i) {
      tile.prefetch(strip + p_.transposed, (chunk + !p_.transposed) * kChunkTiles + i);
      sound &= tile.read(strip, chunk * kChunkTiles + i);
      const T* from = tile.values[0];
      for (int j = 0; j < 2 * kStrip; ++j) {
        List& list = lists[j % kStrip];
        const uint32_t word = tile.words[j / kStrip][j % kStrip];
        const int count = list.count, top = i * kTileRows + j / kStrip * kWordRows;
        for (int v = 0; v < kWordRows; v += kWidth) write_as(list.values + count + v, load<Real>(from + v));
        write_as(list.rows + count, kPositions.of[word & 255] + top * 0x0101010101010101);
        write_as(list.rows + count + __builtin_popcount(word & 255),
                 kPositions.of[word >> 8] + (top + 8) * 0x0101010101010101);
        list.count = count + __builtin_popcount(word), from += __builtin_popcount(word);
      }
    }
    return sound;
  }

  // Adds one column of x @ w, in enough partial sums to hide the latency of the additions.
  template <int Vectors>
  HOST_DEVICE static void pull(const List& list, const Row* x, Row& acc) {
    constexpr int kTogether = Vectors <= 2 ? 4 : Vectors <= 5 ? 2 : 1;
    Simd<Real> held[kTogether][Vectors] = {};
    const auto add = [&](int j, int i) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) held[j][v] += list.values[i] * x[list.rows[i]][v];
    };
    int i = 0;
    for (; i + kTogether <= list.count; i += kTogether) {
#pragma GCC unroll 4
      for (int j = 0; j < kTogether; ++j) add(j, i + j);
    }
    for (; i < list.count; ++i) add(0, i);
#pragma GCC unroll 16
    for (int j = 0; j < kTogether * Vectors; ++j) acc[j % Vectors] += held[j / Vectors][j % Vectors];
  }

  // Adds one column's share of x @ w.T.
  template <int Vectors>
  HOST_DEVICE static void push(const List& list, const Row& x, Row* acc) {
    Simd<Real> held[Vectors];
    for (int v = 0; v < Vectors; ++v) held[v] = x[v];
    for (int i = 0, count = list.count; i < count; ++i) {
      const Real value = list.values[i];
      Row& sums = acc[list.rows[i]];
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums[v] += value * held[v];
    }
  }

  void multiply_tile(int matrix, int first_panel, int part) const {
    const int panels = least(kPanels, panels_ - first_panel), inputs = p_.transposed ? kStrip : kChunkRows;
    TileReader<T> tile(p_, p_.values, p_.stored(matrix));
    Row acc[kPanels][kChunkRows];
    std::memset(acc, 0, panels * sizeof acc[0]);
    List lists[kStrip];
    bool sound = true;
    for (int step = 0; step < ceil_div(p_.inputs(), inputs); ++step) {
      sound &= p_.transposed ? decode(lists, tile, step, part) : decode(lists, tile, part, step);
      for (int i = 0; i < panels; ++i) {
        const Row* x = x_ + (int64_t{matrix} * panels_ + first_panel + i) * pitch_ + step * inputs;
        with_count<kVectors>(ceil_div(p_.m - (first_panel + i) * kPanel, kWidth), [&](auto vectors) {
          for (int c = 0; c < kStrip; ++c)
            p_.transposed ? push<vectors>(lists[c], x[c], acc[i]) : pull<vectors>(lists[c], x, acc[i][c]);
        });
      }
    }
    const int first = first_panel * kPanel, feature = part * width(),
              count = least(width(), p_.outputs() - feature);
    for (int t = 0; t < least(panels * kPanel, p_.m - first); t += kWidth) {
      for (int f = 0; f < count; f += kWidth) {
        Square<Real> square;
        for (int i = 0; i < kWidth; ++i)
          square[i] = acc[t / kPanel][f + i][t % kPanel / kWidth] + spoiled_if<Real>(!sound);
        finish_square<Real>(p_.out, {p_.m, p_.outputs()}, {matrix, first + t, feature + f}, count - f,
                            square);
      }
    }
  }

  const Matmul& p_;
  Row* const x_;  // [matrix][panel][pitch_]
  const int panels_, pitch_;
};

void matmul(const Matmul& p, void* scratch, Workers& workers) {
  if (p.m <= kCpuFewTokens) return run_typed<FewTokens>(p, scratch, workers);
  run_typed<ManyTokens>(p, scratch, workers);
}

}  // namespace
}  // namespace jaxsparse::bitmap

template <>
const jaxsparse::bitmap::CpuMatmul&
jaxsparse::kernels_for<jaxsparse::bitmap::CpuMatmul, jaxsparse::kCompiledIsa>() {
  static constexpr bitmap::CpuMatmul kernels = {bitmap::matmul};
  return kernels;
}
