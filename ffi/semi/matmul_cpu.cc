// The 2:4 product on the CPU, compiled once per instruction set. Takes any shape and any codes.
#include "common/simd_epilogue.h"
#include "common/simd_inputs.h"
#include "semi/cpu_kernels.h"

namespace jaxsparse::semi {
namespace {

Dense input(const Matmul& p) { return {{p.m, p.k}, p.x, p.dtype, p.matrices}; }

struct i4 {
  int8_t two;
};

// The eight stored rows that one word of meta describes, from some feature on. This is all that the kernels
// know of a value's width and its group's scale.
template <typename T, typename Real>
class Word {
  static constexpr bool kNibbles = std::is_same_v<T, i4>;

 public:
  Word(const Matmul& p, int matrix, int word, int feature)
      : values(static_cast<const T*>(p.values) + p.values_offset(matrix, kNibbles ? 4 : 16) +
               int64_t{kNibbles ? word / 2 : word} * 8 * p.n + feature),
        meta(p.meta + p.meta_offset(matrix) + int64_t{word} * p.n + feature),
        scales_(p.groups.scales ? p.groups.row(matrix, word / 2, p.n) + feature : nullptr),
        n_(p.n),
        shift_(word % 2 ? 24 : 28) {}

  HOST_DEVICE Simd<Real> load_row(int i, int feature, int count) const {
    if constexpr (kNibbles) {
      const auto bytes = load<int32_t>(&values->two + i * n_ + feature, count);
      return __builtin_convertvector(Index<float>(Simd<uint32_t>(bytes) << shift_) >> 28, Simd<float>);
    } else {
      return load<Real>(values + i * n_ + feature, count);
    }
  }

  HOST_DEVICE bool has_scales() const {
    return kNibbles || (sizeof(T) == 1 && std::is_same_v<Real, float> && scales_);
  }
  HOST_DEVICE Simd<Real> load_scales(int feature, int count) const {
    if constexpr (std::is_same_v<Real, float>) return load<Real>(scales_ + feature, count);
    return Simd<Real>{};
  }

  const T* const values;
  const uint16_t* const meta;

 private:
  const float* const scales_;
  const int64_t n_;
  const int shift_;
};

// Few tokens: the weights' bytes are the cost. A vector holds features, and a shuffle by their codes picks
// each one's input from a group of four. A task streams a wide strip of the weights once, with its sums in
// L1.
template <typename T, typename Real>
class FewTokens {
  static constexpr int kWidth = kLanes<Real>, kTogether = 4;  // tokens that share one read of a vector
  static constexpr int kMaxStrip = 8192 / sizeof(Real), kMaxAcc = 16384 / sizeof(Real);

 public:
  FewTokens(const Matmul& p, void* scratch) : p_(p), x_(aligned<Real>(scratch)), pitch_(16 * p.words()) {}

  void run(Workers& workers) const {
    const int64_t rows = int64_t{p_.matrices} * p_.m;
    copy_rows(x_, pitch_, input(p_), workers);
    // The widest strips that give every thread the same number.
    const int widest = least(kMaxStrip, kMaxAcc / p_.m / 64 * 64);
    const int even = round_up(ceil_div(p_.n, widest), ceil_div(workers.threads(), p_.matrices));
    const int strip = round_up(ceil_div(int64_t{p_.n}, even), 64), strips = ceil_div(p_.n, strip);
    workers.for_each(int64_t{p_.matrices} * strips, double(rows) * p_.k * p_.n / 2, [&](int64_t task) {
      const int feature = task % strips * strip;
      multiply_strip(task / strips, feature, least(strip, p_.n - feature));
    });
  }

 private:
  // Adds one word (16 of k, the first `rows` stored rows live) of a vector of features to the sums of Tokens
  // tokens.
  template <int Tokens>
  HOST_DEVICE void multiply_vector(const Word<T, Real>& word, int feature, const Real* x, int rows, int count,
                                   Simd<Real>* acc) const {
    const Index<Real> codes = load_words<Real>(word.meta + feature, count);
    Simd<Real> held[Tokens];
    for (int t = 0; t < Tokens; ++t) held[t] = word.has_scales() ? Simd<Real>{} : acc[t];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if (i >= rows) break;
      const Simd<Real> w = word.load_row(i, feature, count);
      for (int t = 0; t < Tokens; ++t) held[t] += w * look_up(x + 16 * t + i / 2 * 4, codes >> 2 * i);
    }
    for (int t = 0; t < Tokens; ++t)
      acc[t] = word.has_scales() ? acc[t] + held[t] * word.load_scales(feature, count) : held[t];
  }

  template <int Tokens>
  void multiply_word(const Word<T, Real> word, const Real* x, int rows, int count, Simd<Real>* acc) const {
    Real inputs[16 * Tokens];
    for (int t = 0; t < Tokens; ++t) std::memcpy(inputs + 16 * t, x + int64_t{t} * pitch_, 16 * sizeof(Real));
    const int whole = rows >= 8 ? count / kWidth * kWidth : 0, m = p_.m;
    int f = 0;
    for (; f < whole; f += kWidth, acc += m) multiply_vector<Tokens>(word, f, inputs, 8, kWidth, acc);
    for (; f < count; f += kWidth, acc += m) multiply_vector<Tokens>(word, f, inputs, rows, count - f, acc);
  }

  void multiply_strip(int matrix, int feature, int count) const {
    const int m = p_.m;
    const int64_t row = int64_t{matrix} * m;
    Simd<Real> acc[kMaxAcc / kWidth];  // [vector of features][token]
    std::memset(acc, 0, ceil_div(count, kWidth) * m * sizeof acc[0]);
    for (int word = 0; word < p_.words(); ++word) {
      const Word<T, Real> stored(p_, matrix, word, feature);
      const int rows = p_.live_rows() - 8 * word;
      for (int t = 0; t < m; t += kTogether) {
        const Real* x = x_ + (row + t) * pitch_ + 16 * word;
        static constexpr decltype(&FewTokens::multiply_word<1>) kByTokens[kTogether] = {
            &FewTokens::multiply_word<1>, &FewTokens::multiply_word<2>, &FewTokens::multiply_word<3>,
            &FewTokens::multiply_word<4>};
        (this->*kByTokens[least(m - t, kTogether) - 1])(stored, x, rows, count, acc + t);
      }
    }
    for (int t = 0; t < m; ++t) {
      for (int f = 0; f < count; f += kWidth)
        finish<Real>(p_.out, {m, p_.n}, {matrix, t, feature + f}, count - f, acc[f / kWidth * m + t]);
    }
  }

  const Matmul& p_;
  Real* const x_;  // [matrix][token][pitch_]
  const int pitch_;
};

// Many tokens: arithmetic is the cost. x is transposed into panels so that a vector holds tokens, and each
// stored value multiplies the row of the panel that its code names: half the multiplications of a dense
// product. A task owns a tile of y. It decodes a chunk of its weights, then runs it over each panel's rows,
// which fit L1.
template <typename T, typename Real>
class ManyTokens {
  static constexpr int kWidth = kLanes<Real>, kVectors = kVectorBytes == 64 ? 4 : 8,
                       kPanel = kVectors * kWidth;
  static constexpr int kBlockK = 64, kStored = kBlockK / 2, kFeatures = 128, kPanels = 4;
  static constexpr int kPitch =
      (kFeatures + 16) / kWidth;  // padded, or a column would fall into few cache sets
  static_assert(64 % kPanel == 0, "cpu_scratch_bytes rounds to 64");

  using Row = Simd<Real>[kVectors];  // one panel's tokens

  struct Chunk {
    Simd<Real> values[kStored][kPitch];
    Index<Real> offsets[kStored][kPitch];  // of the row that the value multiplies, in bytes
  };

 public:
  ManyTokens(const Matmul& p, void* scratch)
      : p_(p), x_(aligned<Row>(scratch)), panels_(ceil_div(p.m, kPanel)), chunks_(ceil_div(p.k, kBlockK)) {}

  void run(Workers& workers) const {
    const double inputs = double(p_.matrices) * p_.m * p_.k;
    copy_panels(reinterpret_cast<Real*>(x_), chunks_ * kBlockK, kPanel, input(p_), workers);
    const int64_t across = ceil_div(p_.n, kFeatures), down = ceil_div(panels_, kPanels);
    workers.for_each(p_.matrices * down * across, inputs * p_.n / kWidth, [&](int64_t task) {
      multiply_tile(task / across / down, task / across % down * kPanels, task % across * kFeatures);
    });
  }

 private:
  void decode(Chunk& chunk, int matrix, int first_row, int rows, int feature, int count) const {
    for (int i = 0; i < rows; ++i) {
      const Word<T, Real> word(p_, matrix, (first_row + i) / 8, feature);
      for (int f = 0; f < round_up(count, 8); f += kWidth) {
        const Simd<Real> values = word.load_row(i % 8, f, count - f);
        chunk.values[i][f / kWidth] = word.has_scales() ? values * word.load_scales(f, count - f) : values;
        chunk.offsets[i][f / kWidth] =
            (position(load_words<Real>(word.meta + f, count - f), i % 8) + i / 2 * 4) * int{sizeof(Row)};
      }
    }
  }

  // Takes enough features at once to hide the latency of the additions. Meanwhile it prefetches `next`, the
  // same features' values in the next chunk, whose short and distant rows the hardware would not foresee.
  template <int Vectors>
  void multiply_panel(const Chunk& chunk, const Row* x, int rows, int count, Row* acc, const T* next) const {
    constexpr int kTogether = Vectors == 1 ? 8 : Vectors <= 3 ? 4 : Vectors <= 6 ? 2 : 1;
    constexpr int kLine = 64 / sizeof(T), kLines = kFeatures / kLine;
    const auto* values = reinterpret_cast<const Real*>(chunk.values);
    const auto* offsets =
        reinterpret_cast<const std::remove_reference_t<decltype(chunk.offsets[0][0][0])>*>(chunk.offsets);
    for (int f = 0; f < count; f += kTogether) {
      if (next) {
        for (int line = f * kStored / kLine; line < (f + kTogether) * kStored / kLine; ++line) {
          __builtin_prefetch(next + int64_t{line / kLines} * p_.n + line % kLines * kLine, 0, 2);
        }
      }
      Simd<Real> held[kTogether * Vectors];
#pragma GCC unroll 16
      for (int j = 0; j < kTogether * Vectors; ++j) held[j] = acc[f + j / Vectors][j % Vectors];
      for (int at = f; at < rows * kPitch * kWidth; at += kPitch * kWidth) {
#pragma GCC unroll 8
        for (int j = 0; j < kTogether; ++j) {
          const auto* row =
              reinterpret_cast<const Simd<Real>*>(reinterpret_cast<const char*>(x) + offsets[at + j]);
#pragma GCC unroll 8
          for (int v = 0; v < Vectors; ++v) held[j * Vectors + v] += values[at + j] * row[v];
        }
      }
#pragma GCC unroll 16
      for (int j = 0; j < kTogether * Vectors; ++j) acc[f + j / Vectors][j % Vectors] = held[j];
    }
  }

  void multiply_tile(int matrix, int first_panel, int feature) const {
    const int count = least(kFeatures, p_.n - feature), panels = least(kPanels, panels_ - first_panel);
    Row acc[kPanels][kFeatures];
    std::memset(acc, 0, panels * sizeof acc[0]);
    Chunk chunk;
    for (int c = 0; c < chunks_; ++c) {
      const int rows = least(kStored, p_.live_rows() - c * kStored);
      decode(chunk, matrix, c * kStored, rows, feature, count);
      const T* next =
          c + 1 < chunks_ ? Word<T, Real>(p_, matrix, (c + 1) * kBlockK / 16, feature).values : nullptr;
      for (int i = 0; i < panels; ++i) {
        const Row* x = x_ + ((int64_t{matrix} * panels_ + first_panel + i) * chunks_ + c) * kBlockK;
        with_count<kVectors>(ceil_div(p_.m - (first_panel + i) * kPanel, kWidth), [&](auto vectors) {
          multiply_panel<vectors>(chunk, x, rows, count, acc[i], i == 0 ? next : nullptr);
        });
      }
    }
    const int first = first_panel * kPanel;
    for (int t = 0; t < least(panels * kPanel, p_.m - first); t += kWidth) {
      for (int f = 0; f < count; f += kWidth) {
        Square<Real> square;
        for (int i = 0; i < kWidth; ++i) square[i] = acc[t / kPanel][f + i][t % kPanel / kWidth];
        finish_square<Real>(p_.out, {p_.m, p_.n}, {matrix, first + t, feature + f}, count - f, square);
      }
    }
  }

  const Matmul& p_;
  Row* const x_;  // [matrix][panel][chunk][kBlockK]
  const int panels_, chunks_;
};

template <template <typename, typename> class Kernel>
void run(const Matmul& p, void* scratch, Workers& workers) {
  if (p.values_dtype == DType::kI4) return Kernel<i4, float>(p, scratch).run(workers);
  run_typed<Kernel>(p, scratch, workers);
}

void matmul(const Matmul& p, void* scratch, Workers& workers) {
  p.m <= kCpuFewTokens ? run<FewTokens>(p, scratch, workers) : run<ManyTokens>(p, scratch, workers);
}

}  // namespace
}  // namespace jaxsparse::semi

template <>
const jaxsparse::semi::CpuMatmul&
jaxsparse::kernels_for<jaxsparse::semi::CpuMatmul, jaxsparse::kCompiledIsa>() {
  static constexpr semi::CpuMatmul kernels = {semi::matmul};
  return kernels;
}
