// The compressed-row CPU kernels. Spans have a fixed length, so results do not depend on the number of
// threads.
#pragma once

#include "common/workers.h"
#include "csr/layout.h"

namespace jaxsparse::csr {

constexpr int kCpuSpan = 4096;

// Up to this many tokens, a product takes them one at a time.
constexpr int kCpuFewTokens = 2;

// How kernels read a dense operand[rows, m]: a panel of tokens at a time, in the type of the sums.
struct CpuPanels {
  bool cached;    // a panel of the operand that is gathered fits L2
  int tokens;     // in a panel
  bool in_place;  // or from a copy in which each panel is contiguous, and padded to whole vectors

  HOST_DEVICE CpuPanels(const Job& p, int m, bool one_by_one)
      : matrices_(p.matrices), m_(m), size_(size_of(sum_dtype(p.dtype))) {
    cached = p.first.columns <= (1 << 20) / 128;
    tokens = one_by_one ? 1 : least((cached ? 128 : 256) / size_, round_up(m, 16));
    in_place = size_of(p.dtype) == size_ && (one_by_one ? m == 1 : m % 16 == 0 && (m <= tokens || !cached));
  }

  HOST_DEVICE explicit CpuPanels(const Matmul& p) : CpuPanels(p, p.m, p.m <= kCpuFewTokens) {}
  HOST_DEVICE explicit CpuPanels(const Sampled& p) : CpuPanels(p, p.m, false) {}

  HOST_DEVICE int count() const { return ceil_div(m_, tokens); }

  HOST_DEVICE int64_t copy_bytes(int rows) const {
    return in_place ? 0 : int64_t{matrices_} * round_up(rows, 16) * count() * tokens * size_ + 64;
  }

 private:
  int matrices_, m_, size_;
};

// What mending needs, then a copy of x.
HOST_DEVICE int64_t cpu_scratch_bytes(const Matmul& p) {
  return scratch_bytes(p, kCpuSpan) + CpuPanels(p).copy_bytes(p.first.columns);
}

// The sums so far, then copies of a and b.
HOST_DEVICE int64_t cpu_scratch_bytes(const Sampled& p) {
  const CpuPanels panels(p);
  return int64_t{p.matrices} * p.first.nse * size_of(sum_dtype(p.dtype)) + panels.copy_bytes(p.first.rows) +
         panels.copy_bytes(p.first.columns);
}

struct CpuMatmul {
  void (*run)(const Matmul& p, void* scratch, Workers& workers);
};

struct CpuSampled {
  void (*run)(const Sampled& p, void* scratch, Workers& workers);
};

struct CpuSoftmax {
  void (*run)(const Softmax& p, void* scratch, Workers& workers);
};

// Lists `count` entries by row and then by column, stably: order[i] is the i-th, and indptr[rows + 1] cuts
// the list. An entry whose row is out of range is padding, and comes last.
void sort_entries(const int32_t* rows_of, const int32_t* columns_of, int count, int rows, int32_t* order,
                  int32_t* indptr, Workers& workers);

}  // namespace jaxsparse::csr
