// Named wrappers around the PTX that sm_80 and everything after it runs.
// Shared memory is addressed by 32-bit offsets.
#pragma once

#include "common/ptx_layouts.cuh"

namespace jaxsparse::ptx {

// The block's shared memory, all of which is dynamic.
DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char shared[];
  return shared;
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <typename E>
DEVICE E load_shared(uint32_t address) {
  return *static_cast<const E*>(__cvta_shared_to_generic(address));
}

template <typename E>
DEVICE void store_shared(uint32_t address, const E& value) {
  *static_cast<E*>(__cvta_shared_to_generic(address)) = value;
}

// (x & mask) ^ bits in one instruction, where the compiler takes two if both are constants.
DEVICE uint32_t and_xor(uint32_t x, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// Byte i of the result is the byte of (high, low) that nibble i of the selector names. If the nibble's top
// bit is set, it is that byte's sign, repeated. __byte_perm spends an instruction on clearing those bits.
DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// Returns sum + the two halves of `halves`, each times one of the two lowest bytes of `factors`.
DEVICE uint32_t dot_halves(uint32_t halves, uint32_t factors, uint32_t sum) {
  return __dp2a_lo(halves, factors, sum);
}

// Adds the number of the lane that is `distance` below this one, if there is one.
DEVICE uint32_t add_from_lane_below(uint32_t mine, int distance) {
  asm volatile(
      "{ .reg .pred exists; .reg .u32 theirs;\n"
      "shfl.sync.up.b32 theirs|exists, %0, %1, 0, -1; @exists add.u32 %0, %0, theirs; }"
      : "+r"(mine)
      : "r"(distance));
  return mine;
}

// Transposes an 8 x 8 matrix of 16-bit elements, which lies in a warp as load_matrices leaves it.
DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// To 22 bits. What would be subnormal is zero.
DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// To 11 bits.
DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Starts to fill 16 bytes of shared memory: the first `bytes` from `from`, and the rest with zeros.
DEVICE void copy_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Starts to copy 16 bytes if they are wanted, with no branch. L2 lets them go first if they are read only
// `Once`.
template <bool Once = false>
DEVICE void copy_async_if(bool wanted, uint32_t to, const void* from) {
  uint64_t policy;
  if constexpr (Once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#define JAXSPARSE_COPY_IF(HINT, POLICY, ...)                                                             \
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0;\n@wanted cp.async.cg.shared.global" HINT \
               " [%1], [%2], 16" POLICY "; }" ::"r"(int(wanted)),                                        \
               "r"(to), __VA_ARGS__                                                                      \
               : "memory")
  if constexpr (Once) {
    JAXSPARSE_COPY_IF(".L2::cache_hint", ", %3", "l"(from), "l"(policy));
  } else {
    JAXSPARSE_COPY_IF("", "", "l"(from));
  }
#undef JAXSPARSE_COPY_IF
}

DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
DEVICE void copy_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Loads 8 x 8 matrices of 16-bit elements: lane 8i + r names row r of matrix i, and lane 4q + t receives
// elements 2t and 2t + 1 of row q (of column q, when transposed).
DEVICE void load_matrices(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

template <int Count>
DEVICE void load_matrices_transposed(uint32_t (&to)[Count], uint32_t row) {
  if constexpr (Count == 1) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
                 : "=r"(to[0])
                 : "r"(row)
                 : "memory");
  } else if constexpr (Count == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(row)
                 : "memory");
  } else {
    static_assert(Count == 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

// d[16, 8] += a[16, 32] @ b[32, 8], where a is 2:4. In `meta`, lane 4q + t holds the t-th word of codes of
// rows q (low half) and q + 8; selector 0 reads words 0 and 1, selector 1 words 2 and 3.
template <typename T>
DEVICE void mma_sparse(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[4], uint32_t meta,
                       int selector) {
#define JAXSPARSE_MMA_SPARSE(TYPE, SELECTOR)                                                              \
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." TYPE "." TYPE                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, " SELECTOR ";" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(meta))
  if constexpr (std::is_same_v<T, bf16>) {
    if (selector == 0) JAXSPARSE_MMA_SPARSE("bf16", "0");
    if (selector == 1) JAXSPARSE_MMA_SPARSE("bf16", "1");
  } else {
    if (selector == 0) JAXSPARSE_MMA_SPARSE("f16", "0");
    if (selector == 1) JAXSPARSE_MMA_SPARSE("f16", "1");
  }
#undef JAXSPARSE_MMA_SPARSE
}

// The sparse mma in int8: d[16, 8] += a[16, 64] @ b[64, 8]. In `meta`, lane 4q + t holds words 2 (t / 2) and
// the next of row q + 8 (t % 2).
DEVICE void mma_sparse(int32_t (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[4], uint32_t meta) {
  asm("mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(meta));
}

// d[16, 8] += a[16, 16] @ b[16, 8].
template <typename T>
DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define JAXSPARSE_MMA(TYPE)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, bf16>) {
    JAXSPARSE_MMA("bf16");
  } else {
    JAXSPARSE_MMA("f16");
  }
#undef JAXSPARSE_MMA
}

// The mma of single bits: d[i, j] = c[i, j] + the number of bits that row i of a[16, 128] has in common with
// column j of b[128, 8]. Lane 4q + t holds the t-th 32 bits of rows q and q + 8 of a, and of column q of b.
DEVICE void count_common_bits(uint32_t (&d)[4], const uint32_t (&a)[2], uint32_t b, const uint32_t (&c)[4]) {
  asm("mma.sync.aligned.m16n8k128.row.col.s32.b1.b1.s32.and.popc"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(b), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]));
}

// The dense mma in int8. Lane 4q + t holds k = 4t to 4t + 3 of rows q and q + 8 of a, and of column q of b.
DEVICE void mma(int32_t (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a0), "r"(a1), "r"(b));
}

}  // namespace jaxsparse::ptx
