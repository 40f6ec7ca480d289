// The CSR CPU kernels. Tiles have a fixed length, so results do not depend on the number of
// threads.
#pragma once

#include "common/workers.h"
#include "csr/layout.h"

namespace jaxsparse::csr {

constexpr int kCpuPathTile = 4096;

// Up to this many tokens, a product takes them one at a time.
constexpr int kCpuFewTokens = 2;

// How kernels read a dense operand[rows, m]: a panel of tokens at a time.
struct CpuPanels {
  bool cached;    // a panel of the operand that is gathered fits L2
  int tokens;     // in a panel
  bool in_place;  // or from a copy in the type of the sums, whose panels are contiguous and whole vectors

  // `longest` counts the rows of the longest dense operand. A long one is never copied where that would
  // double its size, or would touch more rows than the product does.
  HOST_DEVICE CpuPanels(const Job& p, int m, int longest, bool few_tokens)
      : matrices_(p.matrices), m_(m), size_(size_of(acc_dtype(p.dtype))) {
    constexpr int kCachedRows = (1 << 20) / 128;
    const bool narrow = size_of(p.dtype)<size_, is_long = longest> kCachedRows;
    const bool mostly_unread = is_long && p.first.nse < longest;
    const bool one_by_one = few_tokens && (!mostly_unread || (m == 1 && !narrow));
    cached = p.first.columns <= kCachedRows;
    tokens = one_by_one ? 1 : least((cached ? 128 : 256) / size_, round_up(m, 16));
    if (one_by_one) {
      in_place = !narrow && m == 1;
    } else {
      in_place = mostly_unread || (narrow ? is_long : m % 16 == 0 && (m <= tokens || !cached));
    }
  }

  HOST_DEVICE explicit CpuPanels(const Spmm& p) : CpuPanels(p, p.m, p.first.columns, p.m <= kCpuFewTokens) {}
  HOST_DEVICE explicit CpuPanels(const Sddmm& p)
      : CpuPanels(p, p.m, p.first.rows > p.first.columns ? p.first.rows : p.first.columns, false) {}

  HOST_DEVICE int count() const { return ceil_div(m_, tokens); }

  HOST_DEVICE int64_t copy_bytes(int rows) const {
    return in_place ? 0 : int64_t{matrices_} * round_up(rows, 16) * count() * tokens * size_ + 64;
  }

 private:
  int matrices_, m_, size_;
};

// The scratch holds what the fixup needs, and then a copy of x.
HOST_DEVICE int64_t cpu_scratch_bytes(const Spmm& p) {
  return scratch_bytes(p, kCpuPathTile) + CpuPanels(p).copy_bytes(p.first.columns);
}

// The sums so far, then copies of a and b.
HOST_DEVICE int64_t cpu_scratch_bytes(const Sddmm& p) {
  const CpuPanels panels(p);
  return int64_t{p.matrices} * p.first.nse * size_of(acc_dtype(p.dtype)) + panels.copy_bytes(p.first.rows) +
         panels.copy_bytes(p.first.columns);
}

struct CpuSpmm {
  void (*run)(const Spmm& p, void* scratch, Workers& workers);
};

struct CpuSddmm {
  void (*run)(const Sddmm& p, void* scratch, Workers& workers);
};

// The jobs that have winners. They need no scratch.
struct CpuExtremes {
  void (*spmm)(const Spmm& p, void* scratch, Workers& workers);
  void (*sddmm)(const Sddmm& p, void* scratch, Workers& workers);
};

struct CpuSoftmax {
  void (*run)(const Softmax& p, void* scratch, Workers& workers);
};

// Lists `count` entries by row and then by column, stably: order[i] is the i-th, and indptr[rows + 1] divides
// the list into rows. An entry whose row is out of range is padding, and comes last.
void sort_entries(const int32_t* rows_of, const int32_t* columns_of, int count, int rows, int32_t* order,
                  int32_t* indptr, Workers& workers);

}  // namespace jaxsparse::csr
