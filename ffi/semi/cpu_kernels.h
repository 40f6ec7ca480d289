// The 2:4 CPU kernels. Every sum is taken in the order of k, so results do not depend on the number of
// threads.
#pragma once

#include "common/workers.h"
#include "semi/transposable.h"

namespace jaxsparse::semi {

// Up to this many tokens a vector holds features; beyond, it holds tokens.
constexpr int kCpuFewTokens = 16;

// The product works on a copy of x in the type of the sums, padded to whole tiles and aligned.
HOST_DEVICE int64_t cpu_scratch_bytes(int64_t matrices, int64_t m, int64_t k, int element_size) {
  return matrices * (m <= kCpuFewTokens ? m : round_up(m, 64)) * round_up(k, 64) *
             (element_size == 8 ? 8 : 4) +
         64;
}

struct CpuMatmul {
  void (*run)(const Matmul& p, void* scratch, Workers& workers);
};

struct CpuConvert {
  void (*run)(const Convert& p, Workers& workers);
};

struct CpuTransposable {
  void (*run)(const Transposable& p, Workers& workers);
};

}  // namespace jaxsparse::semi
