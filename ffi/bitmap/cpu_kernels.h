// The bitmap CPU kernels. The order of every sum is fixed, so results do not depend on the number of threads.
#pragma once

#include "bitmap/layout.h"
#include "common/workers.h"

namespace jaxsparse::bitmap {

// Up to this many tokens a vector holds rows of the matrix; beyond, it holds tokens.
constexpr int kCpuFewTokens = 24;

// The product works on a copy of x in the type of the sums, padded to whole tiles and aligned.
HOST_DEVICE int64_t cpu_scratch_bytes(int64_t matrices, int64_t m, int64_t inputs, int element_size) {
  return matrices * (m <= kCpuFewTokens ? m : round_up(m, 64)) * round_up(inputs, 128) *
             (element_size == 8 ? 8 : 4) +
         64;
}

struct CpuMatmul {
  void (*run)(const Matmul& p, void* scratch, Workers& workers);
};

void convert_on_cpu(const Convert& p, Workers& workers);

}  // namespace jaxsparse::bitmap
