// Packs matrices both ways in one pass. A thread holds a square of 8 in registers, which gives it whole
// vectors of either packing, and swaps codes with a neighbour on each side to make whole words of meta.
#include "common/elements.cuh"
#include "semi/cuda_kernels.h"

namespace jaxsparse::semi {
namespace {

// A warp is 8 threads across and 4 down, and a block 2 warps across and 4 down.
constexpr int kThreads = 256, kSide = 128;

__device__ constexpr TileCodes kCodes;

template <typename Bits>
using Line = Vector<Bits, 8>;

// A byte for each line of a square, with the codes of its two groups.
struct Codes {
  uint32_t words[2];

  DEVICE uint32_t of(int line, int group) const { return words[line / 4] >> (line % 4 * 8 + 4 * group) & 15; }
};

template <typename Bits>
struct Square {
  Line<Bits> lines[8];

  DEVICE Square transposed() const {
    Square transposed;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if constexpr (sizeof(Bits) > 2) {
          transposed.lines[i].at[j] = lines[j].at[i];
        } else if (j < 4) {
          transposed.lines[i].words[j] =
              halves(lines[2 * j].words[i / 2], lines[2 * j + 1].words[i / 2], i % 2);
        }
      }
    }
    return transposed;
  }

  // The first or second value that each line keeps of one group.
  DEVICE Line<Bits> kept(Codes codes, int group, int which) const {
    Line<Bits> row;
    if constexpr (sizeof(Bits) == 2) {
      const auto pair = [&](int i) {
        const uint32_t selector = (codes.of(i, group) * 0x41 & 0x303) * 0x22 + 0x1010;
        return __byte_perm(lines[i].words[2 * group], lines[i].words[2 * group + 1], selector);
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) row.words[i] = halves(pair(2 * i), pair(2 * i + 1), which);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Bits* const four = lines[i].at + 4 * group;
        row.at[i] = pick(four[0], four[1], four[2], four[3], position(codes.of(i, group), which));
      }
    }
    return row;
  }

 private:
  // The lower or the upper halves of two words.
  DEVICE static uint32_t halves(uint32_t a, uint32_t b, int upper) {
    return __byte_perm(a, b, upper ? 0x7632 : 0x5410);
  }
};

// One packing's part of a square. Its lines are the square's columns in the first, and rows in the second.
template <typename Bits>
class Packing {
 public:
  DEVICE Packing(void* values, uint16_t* meta, int64_t offset, int64_t width, int block_k, int line,
                 int valid)
      : values_(static_cast<Bits*>(values) + (offset + block_k * width) / 2 + line),
        meta_(meta + offset / 16 + block_k / 16 * width + line),
        stride_(width),
        upper_(block_k & 8),
        valid_(valid) {}

  DEVICE Line<Bits> load_values(int row) const { return load<8, true>(values_ + row * stride_, valid_); }

  DEVICE void store_values(const Square<Bits>& square, Codes codes) const {
#pragma unroll
    for (int row = 0; row < 4; ++row)
      store<true>(values_ + row * stride_, square.kept(codes, row / 2, row % 2), valid_);
  }

  DEVICE Codes load_codes() const {
    const auto meta = load<8, true>(meta_, valid_);
    const uint32_t selector = upper_ ? 0x7531 : 0x6420;
    return {{__byte_perm(meta.words[0], meta.words[1], selector),
             __byte_perm(meta.words[2], meta.words[3], selector)}};
  }

  // The whole warp calls this. The lane that is `partner` away has the other bytes of these words, and writes
  // half of them.
  DEVICE void store_codes(Codes codes, int partner) const {
    const uint32_t other = __shfl_xor_sync(~0u, upper_ ? codes.words[0] : codes.words[1], partner);
    const uint32_t low = upper_ ? other : codes.words[0], high = upper_ ? codes.words[1] : other;
    Vector<uint16_t, 4> meta;
    meta.words[0] = __byte_perm(low, high, 0x5140), meta.words[1] = __byte_perm(low, high, 0x7362);
    store<true>(meta_ + 4 * upper_, meta, valid_);
  }

 private:
  Bits* const values_;
  uint16_t* const meta_;
  const int64_t stride_;
  const bool upper_;
  const int valid_;
};

// The entry of TileCodes for one of a square's four tiles.
template <typename T, typename Bits>
DEVICE uint32_t choose(const Square<Bits>& square, int down, int across) {
  using Format = std::conditional_t<sizeof(T) == 8, MagnitudeF64, MagnitudeF32>;
  uint32_t keys[16], top = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const Line<Bits>& line = square.lines[4 * down + i / 4];
    const int at = 4 * across + i % 4;
    if constexpr (sizeof(T) > 2) {
      keys[i] = Format::of(line.at[at]);
    } else {
      keys[i] = Format::of(bit_cast<uint32_t>(widened(bit_cast<Vector<T, 8>>(line), at)));
    }
    top = max(top, keys[i]);
  }
  // Where a float32 can hold the scale, one instruction gives a key: adding 2^23 rounds to a whole number.
  const uint32_t exponent = top ? top >> 23 : 127;
  if (sizeof(T) < 8 && exponent >= 20 && exponent < 255) {
    const float scale = bit_cast<float>((274 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      keys[i] = bit_cast<uint32_t>(__fmaf_ru(bit_cast<float>(keys[i]), scale, 0x1p23f)) -
                bit_cast<uint32_t>(0x1p23f);
  } else {
    Format::to_keys(keys);
  }
  return __ldg(&kCodes.at[best_tag(keys)]);
}

struct GridTransposable : Transposable {
  Divisor across, down;  // blocks in a matrix
};

// Where a thread's square lies.
template <typename Bits>
struct Own {
  int64_t offset;
  int top, left, valid;

  DEVICE explicit Own(const GridTransposable& p)
      : offset(p.dense_offset(blockIdx.x / p.across / p.down)),
        top(blockIdx.x / p.across % p.down * kSide + threadIdx.x / 64 * 32 + threadIdx.x % 32 / 8 * 8),
        left(blockIdx.x % p.across * kSide + threadIdx.x / 32 % 2 * 64 + threadIdx.x % 8 * 8),
        valid(top < p.k && left < p.n) {}

  DEVICE Packing<Bits> first(const Transposable& p) const {
    return {p.values, p.meta, offset, p.n, top, left, valid};
  }
  DEVICE Packing<Bits> second(const Transposable& p) const {
    return {p.values_t, p.meta_t, offset, p.k, left, top, valid};
  }
};

template <typename T, typename Bits>
__global__ void __launch_bounds__(kThreads, std::is_same_v<T, bf16> ? 3 : 1)
    semi_sparsify(const GridTransposable p) {
  constexpr uint32_t kLow = 0x0F0F0F0F;
  const Own<Bits> own(p);
  const Bits* const dense =
      static_cast<const Bits*>(p.dense) + own.offset + int64_t{own.top} * p.n + own.left;
  Square<Bits> rows;
#pragma unroll
  for (int i = 0; i < 8; ++i) rows.lines[i] = load<8, true>(dense + int64_t{i} * p.n, own.valid);
  Codes of_columns = {}, of_rows = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int down = i / 2, across = i % 2;
    const uint32_t codes = choose<T>(rows, down, across);
    of_columns.words[across] |= (codes & kLow) << 4 * down;
    of_rows.words[down] |= (codes >> 4 & kLow) << 4 * across;
  }
  own.first(p).store_codes(of_columns, 8);
  own.second(p).store_codes(of_rows, 1);
  own.second(p).store_values(rows, of_rows);
  own.first(p).store_values(rows.transposed(), of_columns);
}

template <typename Bits>
__global__ void __launch_bounds__(kThreads) semi_transpose(const GridTransposable p) {
  const Own<Bits> own(p);
  const Codes of_columns = own.first(p).load_codes(), of_rows = own.second(p).load_codes();
  Line<Bits> stored[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) stored[i] = own.first(p).load_values(i);
  Square<Bits> rows;
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    const int row = i / 8, column = i % 8, code = of_columns.of(column, row / 4);
    const Bits first = stored[row / 4 * 2].at[column], second = stored[row / 4 * 2 + 1].at[column];
    rows.lines[row].at[column] = entry(first, second, code, row % 4);
  }
  own.second(p).store_values(rows, of_rows);
}

}  // namespace

cudaError_t transposable(const Transposable& job, cudaStream_t stream) {
  for (const void* array :
       std::initializer_list<const void*>{job.dense, job.values, job.values_t, job.meta, job.meta_t}) {
    if (!is_aligned(array, 16)) return cudaErrorMisalignedAddress;
  }
  const GridTransposable p = {job, Divisor(ceil_div(job.n, kSide)), Divisor(ceil_div(job.k, kSide))};
  const auto kernel =
      !p.dense ? with_bits(size_of(p.dtype), [](auto bits) { return semi_transpose<decltype(bits)>; })
      : p.dtype == DType::kBF16 ? semi_sparsify<bf16, uint16_t>
      : p.dtype == DType::kF16  ? semi_sparsify<f16, uint16_t>
      : p.dtype == DType::kF32  ? semi_sparsify<float, uint32_t>
                                : semi_sparsify<double, uint64_t>;
  return launch(kernel, {stream, int64_t{p.matrices} * p.down.value * p.across.value, kThreads}, p);
}

}  // namespace jaxsparse::semi
