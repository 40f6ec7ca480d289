// A warp or a block reads a row for its largest magnitude, and rounds it. What does not fit in their
// registers is read again.
#include <cfloat>

#include "common/ptx_sm80.cuh"
#include "quant/quantize.h"

namespace jaxsparse::quant {
namespace {

constexpr int kHeldBytes = 128;  // by each thread

// All threads of a row call this. Magnitudes come as bits, among which NaN is the largest.
template <int RowThreads>
DEVICE uint32_t largest_of_row(uint32_t largest) {
  largest = __reduce_max_sync(~0u, largest);
  if constexpr (RowThreads == 32) return largest;
  uint32_t* const of_warps = reinterpret_cast<uint32_t*>(ptx::shared_memory());
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  return __reduce_max_sync(~0u, of_warps[threadIdx.x % (RowThreads / 32)]);
}

template <typename Code>
DEVICE uint32_t round_four(const float* x) {
  uint32_t halves[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if constexpr (std::is_integral_v<Code>) {  // adding this leaves the nearest integer in the last digits
      halves[i] = __byte_perm(bit_cast<uint32_t>(x[2 * i] + 0x1.8p23f),
                              bit_cast<uint32_t>(x[2 * i + 1] + 0x1.8p23f), 0x40);
    } else {
      halves[i] = __nv_cvt_float2_to_fp8x2({x[2 * i], x[2 * i + 1]}, __NV_SATFINITE, __NV_E4M3);
    }
  }
  return __byte_perm(halves[0], halves[1], 0x5410);
}

template <typename T, typename Code, int RowThreads>
__global__ void __launch_bounds__(256) quantize_rows(const Quantize p) {
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x / RowThreads) + threadIdx.x / RowThreads;
  if (row >= p.rows) return;
  const int vectors = p.k / kVector;
  using Piece = Vector<uint32_t, kVector * sizeof(T) / 4>;
  const auto* from = static_cast<const Piece*>(p.x) + row * vectors;
  auto* to = static_cast<Vector<uint32_t, 2>*>(p.codes) + row * vectors;

  constexpr int kHeld = kHeldBytes / sizeof(Piece);
  const int first = threadIdx.x % RowThreads;
  Piece held[kHeld];
#pragma unroll
  for (int j = 0; j < kHeld; ++j)
    held[j] =
        load<sizeof(Piece) / 4, true>(from[first + j * RowThreads].at, vectors - first - j * RowThreads);
  const auto for_each_piece = [&](auto fn) {
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      if (first + j * RowThreads < vectors) fn(first + j * RowThreads, held[j]);
    }
#pragma unroll 2
    for (int i = first + kHeld * RowThreads; i < vectors; i += RowThreads) fn(i, from[i]);
  };

  uint32_t own = 0;  // 16-bit magnitudes are compared in pairs
  for_each_piece([&](int, Piece x) {
#pragma unroll
    for (int j = 0; j < sizeof x / 4; ++j)
      own = sizeof(T) == 2 ? __vmaxu2(own, x.at[j] & 0x7FFF7FFF) : max(own, x.at[j] & 0x7FFFFFFF);
  });
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  const float largest =
      bit_cast<T>(Bits(largest_of_row<RowThreads>(sizeof(T) == 2 ? max(own >> 16, own & 0xFFFF) : own)));
  const bool finite = largest <= FLT_MAX;
  const float scale = largest == 0 ? 1 : fmaxf(largest / (std::is_integral_v<Code> ? 127 : 448), FLT_MIN),
              inverse = 1 / scale;
  if (threadIdx.x % RowThreads == 0) p.scales[row] = finite ? scale : NAN;
  for_each_piece([&](int i, Piece x) {
    float scaled[kVector];
#pragma unroll
    for (int j = 0; j < kVector; ++j) {  // one correction makes it the rounded quotient
      const float value = bit_cast<T>(Bits(x.at[j * sizeof(T) / 4] >> j * sizeof(T) % 4 * 8)),
                  estimate = value * inverse;
      scaled[j] = fmaf(fmaf(-estimate, scale, value), inverse, estimate);
    }
    to[i] = {{finite ? round_four<Code>(scaled) : 0, finite ? round_four<Code>(scaled + 4) : 0}};
  });
}

template <typename T, typename Code>
cudaError_t run(const Quantize& p, cudaStream_t stream) {
  // Takes the fewest threads that hold a row, if there are rows enough to occupy the GPU.
  const int64_t bytes = p.k * sizeof(T) * (p.rows < 1024 ? 4 : 1);
  if (bytes <= 32 * kHeldBytes)
    return launch(quantize_rows<T, Code, 32>, {stream, ceil_div(p.rows, 4), 128}, p);
  if (bytes <= 128 * kHeldBytes) return launch(quantize_rows<T, Code, 128>, {stream, p.rows, 128, 16}, p);
  return launch(quantize_rows<T, Code, 256>, {stream, p.rows, 256, 32}, p);
}

}  // namespace

cudaError_t quantize(const Quantize& p, cudaStream_t stream) {
  const auto with_type = [&](auto type) {
    using T = decltype(type);
    return p.codes_dtype == DType::kI8 ? run<T, int8_t>(p, stream) : run<T, f8>(p, stream);
  };
  return p.dtype == DType::kF32 ? with_type(float{}) : with_half(p.dtype, with_type);
}

}  // namespace jaxsparse::quant
