// The block CPU kernels. One thread takes each sum, so results do not depend on the number of threads.
#pragma once

#include "block/layout.h"
#include "common/workers.h"

namespace jaxsparse::block {

// Up to this many tokens a vector holds features; beyond, it holds tokens.
constexpr int kCpuFewTokens = 6;

// The products work on copies of their dense operands in the type of the sums, padded and aligned.
// This is the size of one.
HOST_DEVICE int64_t cpu_copy_bytes(int64_t matrices, int64_t m, int64_t features, int element_size,
                                   bool sampled) {
  const int64_t tokens = sampled ? round_up(m, m < 128 ? 16 : 128) : m <= kCpuFewTokens ? m : round_up(m, 32);
  return matrices * tokens * (round_up(features, 16) + 16) * (element_size == 8 ? 8 : 4) + 64;
}

struct CpuMatmul {
  void (*run)(const Matmul& p, void* scratch, Workers& workers);
};

struct CpuSampled {
  void (*run)(const Sampled& p, void* scratch_a, void* scratch_b, Workers& workers);
};

}  // namespace jaxsparse::block
