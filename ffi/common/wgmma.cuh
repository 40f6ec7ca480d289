// Hopper's warpgroup matrix instructions.
#pragma once

#include "common/elements.cuh"

namespace jaxsparse::ptx {

// Describes an operand in shared memory made of 128-byte swizzled rows, in groups of 8 that lie 1024 bytes
// apart. Adding i moves its start by 16 i bytes.
DEVICE uint64_t operand(uint32_t address) {
  constexpr uint64_t kLeadingStride = 1, kGroupStride = 1024 / 16, kSwizzle128 = 1;
  return (address & 0x3FFFF) >> 4 | kLeadingStride << 16 | kGroupStride << 32 | kSwizzle128 << 62;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Stops the compiler from moving a use of the sums across a fence or a wait.
template <int Count>
DEVICE void pin(float (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// An asm statement must spell out each register. NAMES_n and SUMS_n do so for n tokens, from operand 5 on.
// clang-format off
#define JAXSPARSE_SUMS(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define JAXSPARSE_SUMS_8 JAXSPARSE_SUMS(0)
#define JAXSPARSE_SUMS_16 JAXSPARSE_SUMS_8, JAXSPARSE_SUMS(4)
#define JAXSPARSE_SUMS_32 JAXSPARSE_SUMS_16, JAXSPARSE_SUMS(8), JAXSPARSE_SUMS(12)
#define JAXSPARSE_SUMS_48 JAXSPARSE_SUMS_32, JAXSPARSE_SUMS(16), JAXSPARSE_SUMS(20)
#define JAXSPARSE_SUMS_64 JAXSPARSE_SUMS_48, JAXSPARSE_SUMS(24), JAXSPARSE_SUMS(28)
#define JAXSPARSE_SUMS_80 JAXSPARSE_SUMS_64, JAXSPARSE_SUMS(32), JAXSPARSE_SUMS(36)
#define JAXSPARSE_SUMS_96 JAXSPARSE_SUMS_80, JAXSPARSE_SUMS(40), JAXSPARSE_SUMS(44)
#define JAXSPARSE_SUMS_112 JAXSPARSE_SUMS_96, JAXSPARSE_SUMS(48), JAXSPARSE_SUMS(52)
#define JAXSPARSE_SUMS_128 JAXSPARSE_SUMS_112, JAXSPARSE_SUMS(56), JAXSPARSE_SUMS(60)
#define JAXSPARSE_SUMS_144 JAXSPARSE_SUMS_128, JAXSPARSE_SUMS(64), JAXSPARSE_SUMS(68)
#define JAXSPARSE_SUMS_160 JAXSPARSE_SUMS_144, JAXSPARSE_SUMS(72), JAXSPARSE_SUMS(76)
#define JAXSPARSE_SUMS_176 JAXSPARSE_SUMS_160, JAXSPARSE_SUMS(80), JAXSPARSE_SUMS(84)
#define JAXSPARSE_SUMS_192 JAXSPARSE_SUMS_176, JAXSPARSE_SUMS(88), JAXSPARSE_SUMS(92)
#define JAXSPARSE_SUMS_208 JAXSPARSE_SUMS_192, JAXSPARSE_SUMS(96), JAXSPARSE_SUMS(100)
#define JAXSPARSE_SUMS_224 JAXSPARSE_SUMS_208, JAXSPARSE_SUMS(104), JAXSPARSE_SUMS(108)
#define JAXSPARSE_SUMS_240 JAXSPARSE_SUMS_224, JAXSPARSE_SUMS(112), JAXSPARSE_SUMS(116)
#define JAXSPARSE_SUMS_256 JAXSPARSE_SUMS_240, JAXSPARSE_SUMS(120), JAXSPARSE_SUMS(124)
#define JAXSPARSE_NAMES_8 "%5, %6, %7, %8"
#define JAXSPARSE_NAMES_16 JAXSPARSE_NAMES_8 ", %9, %10, %11, %12"
#define JAXSPARSE_NAMES_32 JAXSPARSE_NAMES_16 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define JAXSPARSE_NAMES_48 JAXSPARSE_NAMES_32 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define JAXSPARSE_NAMES_64 JAXSPARSE_NAMES_48 ", %29, %30, %31, %32, %33, %34, %35, %36"
#define JAXSPARSE_NAMES_80 JAXSPARSE_NAMES_64 ", %37, %38, %39, %40, %41, %42, %43, %44"
#define JAXSPARSE_NAMES_96 JAXSPARSE_NAMES_80 ", %45, %46, %47, %48, %49, %50, %51, %52"
#define JAXSPARSE_NAMES_112 JAXSPARSE_NAMES_96 ", %53, %54, %55, %56, %57, %58, %59, %60"
#define JAXSPARSE_NAMES_128 JAXSPARSE_NAMES_112 ", %61, %62, %63, %64, %65, %66, %67, %68"
#define JAXSPARSE_NAMES_144 JAXSPARSE_NAMES_128 ", %69, %70, %71, %72, %73, %74, %75, %76"
#define JAXSPARSE_NAMES_160 JAXSPARSE_NAMES_144 ", %77, %78, %79, %80, %81, %82, %83, %84"
#define JAXSPARSE_NAMES_176 JAXSPARSE_NAMES_160 ", %85, %86, %87, %88, %89, %90, %91, %92"
#define JAXSPARSE_NAMES_192 JAXSPARSE_NAMES_176 ", %93, %94, %95, %96, %97, %98, %99, %100"
#define JAXSPARSE_NAMES_208 JAXSPARSE_NAMES_192 ", %101, %102, %103, %104, %105, %106, %107, %108"
#define JAXSPARSE_NAMES_224 JAXSPARSE_NAMES_208 ", %109, %110, %111, %112, %113, %114, %115, %116"
#define JAXSPARSE_NAMES_240 JAXSPARSE_NAMES_224 ", %117, %118, %119, %120, %121, %122, %123, %124"
#define JAXSPARSE_NAMES_256 JAXSPARSE_NAMES_240 ", %125, %126, %127, %128, %129, %130, %131, %132"

// d[64, n] += a[64, 64] @ b[64, n], where a is 2:4, as two instructions of depth 32. In shared memory a row of
// a is one stored value of 64 features, and a row of b is one token. `meta` is laid out as for mma_sparse.
// The inputs are marked as written only so that they are numbered before the sums.
#define JAXSPARSE_WGMMA_SPARSE(T, N)                                                                        \
  DEVICE void wgmma_sparse(T, float (&d)[N / 2], uint64_t a, uint64_t b, uint32_t meta) {                   \
    uint64_t next_a = a + 16 * 128 / 16, next_b = b + 32 * sizeof(T) / 16;                                  \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #N "k32.f32." #T "." #T                             \
                 " {" JAXSPARSE_NAMES_##N "}, %0, %1, %4, 0, 1, 1, 1, 1, 0;\n"                              \
                 "wgmma.mma_async.sp.sync.aligned.m64n" #N "k32.f32." #T "." #T                             \
                 " {" JAXSPARSE_NAMES_##N "}, %2, %3, %4, 1, 1, 1, 1, 1, 0;"                                \
                 : "+l"(a), "+l"(b), "+l"(next_a), "+l"(next_b), "+r"(meta), JAXSPARSE_SUMS_##N);           \
  }
#define JAXSPARSE_WGMMA(N) JAXSPARSE_WGMMA_SPARSE(bf16, N) JAXSPARSE_WGMMA_SPARSE(f16, N)
JAXSPARSE_WGMMA(8) JAXSPARSE_WGMMA(16) JAXSPARSE_WGMMA(32) JAXSPARSE_WGMMA(64) JAXSPARSE_WGMMA(96)
JAXSPARSE_WGMMA(128) JAXSPARSE_WGMMA(144) JAXSPARSE_WGMMA(160) JAXSPARSE_WGMMA(176) JAXSPARSE_WGMMA(192)
JAXSPARSE_WGMMA(256)
// clang-format on

}  // namespace jaxsparse::ptx
