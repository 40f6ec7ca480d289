// 8-bit weights on their way from shared memory into tensor-core fragments.
//
// They lie with features contiguous, but ldmatrix transposes only 16-bit elements. So it moves pairs of
// features: lane 4q + t receives the bytes (d, 2q), (d, 2q + 1), (d', 2q), (d', 2q + 1), for k d and
// d' that rows 2t and 2t + 1 hold. A fragment's rows q and q + 8 are therefore features 2q and 2q + 1.
#pragma once

#include "common/ptx_sm80.cuh"

namespace jaxsparse {

// Widens such a word, exactly, to two values of T for each of its two features.
template <typename T>
DEVICE void widen(uint32_t word, bool fp8, uint32_t& even, uint32_t& odd) {
  const auto one = [&](int feature) -> uint32_t {
    if (fp8) {
      const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(__byte_perm(word, 0, feature ? 0x31 : 0x20), __NV_E4M3);
      if constexpr (std::is_same_v<T, f16>) return bit_cast<uint32_t>(pair);
      return __byte_perm(bit_cast<uint32_t>(__low2float(pair)), bit_cast<uint32_t>(__high2float(pair)),
                         0x7632);
    }
    // Put into the last digits of a float of the right size, a byte is only a subtraction away from its
    // value.
    const uint32_t bytes = word >> 8 * feature;
    if constexpr (std::is_same_v<T, f16>) {
      const uint32_t plus_1152 = ptx::and_xor(bytes, 0x00FF00FF, 0x64806480);
      return bit_cast<uint32_t>(__hsub2(bit_cast<__half2>(plus_1152), bit_cast<__half2>(0x64806480)));
    } else {  // which holds only seven bits, so the sign goes into what is subtracted: 128, or 256
      const uint32_t low = ptx::and_xor(bytes, 0x007F007F, 0x43004300),
                     sign = ptx::and_xor(bytes, 0x00800080, 0x43004300);
      return bit_cast<uint32_t>(__hsub2(bit_cast<__nv_bfloat162>(low), bit_cast<__nv_bfloat162>(sign)));
    }
  };
  even = one(0), odd = one(1);
}

// 8-bit tensor cores want k = 4t to 4t + 3 in a lane, which takes two such words. This is the k that a lane
// names to ldmatrix. The upper lanes take their two halves in the other order, which avoids bank conflicts.
DEVICE int interleaved_k(int lane) {
  const int t = lane % 8 / 2, second = lane / 8 % 2;
  return lane / 16 * 16 + 4 * t + 2 * (second ^ t / 2) + lane % 2;
}

DEVICE void deinterleave(int lane, uint32_t first, uint32_t second, uint32_t& even, uint32_t& odd) {
  const uint32_t selector = lane % 4 < 2 ? 0x6420 : 0x2064;
  even = __byte_perm(first, second, selector), odd = __byte_perm(first, second, selector + 0x1111);
}

}  // namespace jaxsparse
