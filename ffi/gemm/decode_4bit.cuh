// 4-bit weights on their way from shared memory into tensor-core fragments.
//
// Their bytes are loaded as decode_8bit.cuh describes. The two halves of a byte lie eight values apart, so
// one word holds all of a lane's part of a fragment, and the two values of each register lie 16 bits apart.
#pragma once

#include "common/ptx_sm80.cuh"

namespace jaxsparse {

// Widens such a word, exactly. Put into the last digits of a float of the right size, four bits are only a
// subtraction away from their value.
template <typename T>
DEVICE void widen_nibbles(uint32_t word, uint32_t (&fragment)[4]) {
  constexpr uint32_t kZero = std::is_same_v<T, f16> ? 0x64086408 : 0x43084308;  // 1032, or 136
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t biased = ptx::and_xor(word >> (i % 2 * 8 + i / 2 * 4), 0x000F000F, kZero);
    fragment[i] = bit_cast<uint32_t>(__hsub2(bit_cast<Pair<T>>(biased), bit_cast<Pair<T>>(kZero)));
  }
}

}  // namespace jaxsparse
