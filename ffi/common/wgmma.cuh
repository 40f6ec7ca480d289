// Hopper's warpgroup matrix instructions.
#pragma once

#include "common/ptx_layouts.cuh"

namespace jaxsparse::ptx {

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

template <int Count>
DEVICE void pin(int32_t (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(d[i])::"memory");
}

// An asm statement must spell out each register. NAMES_n and SUMS_n do so for n columns, from operand 6 on.
// So six inputs come first, marked as written only to be numbered there, and a `spare` stands in for each
// absent one.
// clang-format off
#define JAXSPARSE_SUMS(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3])
#define JAXSPARSE_SUMS_8(C) JAXSPARSE_SUMS(C, 0)
#define JAXSPARSE_SUMS_16(C) JAXSPARSE_SUMS_8(C), JAXSPARSE_SUMS(C, 4)
#define JAXSPARSE_SUMS_32(C) JAXSPARSE_SUMS_16(C), JAXSPARSE_SUMS(C, 8), JAXSPARSE_SUMS(C, 12)
#define JAXSPARSE_SUMS_48(C) JAXSPARSE_SUMS_32(C), JAXSPARSE_SUMS(C, 16), JAXSPARSE_SUMS(C, 20)
#define JAXSPARSE_SUMS_64(C) JAXSPARSE_SUMS_48(C), JAXSPARSE_SUMS(C, 24), JAXSPARSE_SUMS(C, 28)
#define JAXSPARSE_SUMS_80(C) JAXSPARSE_SUMS_64(C), JAXSPARSE_SUMS(C, 32), JAXSPARSE_SUMS(C, 36)
#define JAXSPARSE_SUMS_96(C) JAXSPARSE_SUMS_80(C), JAXSPARSE_SUMS(C, 40), JAXSPARSE_SUMS(C, 44)
#define JAXSPARSE_SUMS_112(C) JAXSPARSE_SUMS_96(C), JAXSPARSE_SUMS(C, 48), JAXSPARSE_SUMS(C, 52)
#define JAXSPARSE_SUMS_128(C) JAXSPARSE_SUMS_112(C), JAXSPARSE_SUMS(C, 56), JAXSPARSE_SUMS(C, 60)
#define JAXSPARSE_SUMS_144(C) JAXSPARSE_SUMS_128(C), JAXSPARSE_SUMS(C, 64), JAXSPARSE_SUMS(C, 68)
#define JAXSPARSE_SUMS_160(C) JAXSPARSE_SUMS_144(C), JAXSPARSE_SUMS(C, 72), JAXSPARSE_SUMS(C, 76)
#define JAXSPARSE_SUMS_176(C) JAXSPARSE_SUMS_160(C), JAXSPARSE_SUMS(C, 80), JAXSPARSE_SUMS(C, 84)
#define JAXSPARSE_SUMS_192(C) JAXSPARSE_SUMS_176(C), JAXSPARSE_SUMS(C, 88), JAXSPARSE_SUMS(C, 92)
#define JAXSPARSE_SUMS_208(C) JAXSPARSE_SUMS_192(C), JAXSPARSE_SUMS(C, 96), JAXSPARSE_SUMS(C, 100)
#define JAXSPARSE_SUMS_224(C) JAXSPARSE_SUMS_208(C), JAXSPARSE_SUMS(C, 104), JAXSPARSE_SUMS(C, 108)
#define JAXSPARSE_SUMS_240(C) JAXSPARSE_SUMS_224(C), JAXSPARSE_SUMS(C, 112), JAXSPARSE_SUMS(C, 116)
#define JAXSPARSE_SUMS_256(C) JAXSPARSE_SUMS_240(C), JAXSPARSE_SUMS(C, 120), JAXSPARSE_SUMS(C, 124)
#define JAXSPARSE_NAMES_8 "%6, %7, %8, %9"
#define JAXSPARSE_NAMES_16 JAXSPARSE_NAMES_8 ", %10, %11, %12, %13"
#define JAXSPARSE_NAMES_32 JAXSPARSE_NAMES_16 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define JAXSPARSE_NAMES_48 JAXSPARSE_NAMES_32 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define JAXSPARSE_NAMES_64 JAXSPARSE_NAMES_48 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define JAXSPARSE_NAMES_80 JAXSPARSE_NAMES_64 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define JAXSPARSE_NAMES_96 JAXSPARSE_NAMES_80 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define JAXSPARSE_NAMES_112 JAXSPARSE_NAMES_96 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define JAXSPARSE_NAMES_128 JAXSPARSE_NAMES_112 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define JAXSPARSE_NAMES_144 JAXSPARSE_NAMES_128 ", %70, %71, %72, %73, %74, %75, %76, %77"
#define JAXSPARSE_NAMES_160 JAXSPARSE_NAMES_144 ", %78, %79, %80, %81, %82, %83, %84, %85"
#define JAXSPARSE_NAMES_176 JAXSPARSE_NAMES_160 ", %86, %87, %88, %89, %90, %91, %92, %93"
#define JAXSPARSE_NAMES_192 JAXSPARSE_NAMES_176 ", %94, %95, %96, %97, %98, %99, %100, %101"
#define JAXSPARSE_NAMES_208 JAXSPARSE_NAMES_192 ", %102, %103, %104, %105, %106, %107, %108, %109"
#define JAXSPARSE_NAMES_224 JAXSPARSE_NAMES_208 ", %110, %111, %112, %113, %114, %115, %116, %117"
#define JAXSPARSE_NAMES_240 JAXSPARSE_NAMES_224 ", %118, %119, %120, %121, %122, %123, %124, %125"
#define JAXSPARSE_NAMES_256 JAXSPARSE_NAMES_240 ", %126, %127, %128, %129, %130, %131, %132, %133"

// d[64, n] += a[64, 64] @ b[64, n], where a is 2:4, as two instructions with k = 32. In shared memory a row
// of a is one stored value of 64 features, and a row of b is one token. `meta` is laid out as for mma_sparse.
#define JAXSPARSE_WGMMA_SPARSE(T, N)                                                                        \
  DEVICE void wgmma_sparse(T, float (&d)[N / 2], uint64_t a, uint64_t b, uint32_t meta) {                   \
    uint64_t next_a = a + 16 * 128 / 16, next_b = b + 32 * sizeof(T) / 16;                                  \
    int spare = 0;                                                                                          \
    asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #N "k32.f32." #T "." #T                             \
                 " {" JAXSPARSE_NAMES_##N "}, %0, %1, %4, 0, 1, 1, 1, 1, 0;\n"                              \
                 "wgmma.mma_async.sp.sync.aligned.m64n" #N "k32.f32." #T "." #T                             \
                 " {" JAXSPARSE_NAMES_##N "}, %2, %3, %4, 1, 1, 1, 1, 1, 0;"                                \
                 : "+l"(a), "+l"(b), "+l"(next_a), "+l"(next_b), "+r"(meta), "+r"(spare),                   \
                   JAXSPARSE_SUMS_##N("+f"));                                                               \
  }

// One instruction whose a comes from registers, laid out as for mma_sparse, and which takes 64 bytes of each row
// of b. The registers must not change until it has finished. 8-bit forms have only selector 0.
#define JAXSPARSE_WGMMA_HELD(T, N, SUM, C, FORM, REST)                                                      \
  template <int Selector>                                                                                   \
  DEVICE void wgmma_sparse(T, SUM (&d)[N / 2], uint32_t (&a)[4], uint64_t b, uint32_t& meta) {              \
    if constexpr (Selector == 0) { JAXSPARSE_HELD_ASM(N, C, FORM, "0" REST); }                              \
    if constexpr (Selector == 1) { JAXSPARSE_HELD_ASM(N, C, FORM, "1" REST); }                              \
  }
#define JAXSPARSE_HELD_ASM(N, C, FORM, REST)                                                                \
  asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #N FORM " {" JAXSPARSE_NAMES_##N "},"                 \
               " {%0, %1, %2, %3}, %4, %5, " REST ";"                                                       \
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), "+r"(meta), JAXSPARSE_SUMS_##N(C))

#define JAXSPARSE_WGMMA(N)                                                                                  \
  JAXSPARSE_WGMMA_SPARSE(bf16, N) JAXSPARSE_WGMMA_SPARSE(f16, N)                                            \
  JAXSPARSE_WGMMA_HELD(bf16, N, float, "+f", "k32.f32.bf16.bf16", ", 1, 1, 1, 0")                           \
  JAXSPARSE_WGMMA_HELD(f16, N, float, "+f", "k32.f32.f16.f16", ", 1, 1, 1, 0")                              \
  JAXSPARSE_WGMMA_HELD(f8, N, float, "+f", "k64.f32.e4m3.e4m3", ", 1, 1, 1")                                \
  JAXSPARSE_WGMMA_HELD(int8_t, N, int32_t, "+r", "k64.s32.s8.s8", ", 1")
JAXSPARSE_WGMMA(8) JAXSPARSE_WGMMA(16) JAXSPARSE_WGMMA(32) JAXSPARSE_WGMMA(48) JAXSPARSE_WGMMA(64)
JAXSPARSE_WGMMA(80) JAXSPARSE_WGMMA(96) JAXSPARSE_WGMMA(112) JAXSPARSE_WGMMA(128) JAXSPARSE_WGMMA(144)
JAXSPARSE_WGMMA(160) JAXSPARSE_WGMMA(176) JAXSPARSE_WGMMA(192) JAXSPARSE_WGMMA(208) JAXSPARSE_WGMMA(224)
JAXSPARSE_WGMMA(256)

// d[64, n] += a[64, 16] @ b[16, n], all dense, in 16 bits. A row of an operand in shared memory runs along the
// k, or across it if its flag is set.
#define JAXSPARSE_WGMMA_DENSE(T, N)                                                                         \
  template <bool AcrossA, bool AcrossB>                                                                     \
  DEVICE void wgmma(T, float (&d)[N / 2], uint64_t a, uint64_t b) {                                         \
    int spare[4] = {};                                                                                      \
    if constexpr (!AcrossA && !AcrossB) { JAXSPARSE_DENSE_ASM(T, N, "0, 0"); }                              \
    if constexpr (!AcrossA && AcrossB) { JAXSPARSE_DENSE_ASM(T, N, "0, 1"); }                               \
    if constexpr (AcrossA && !AcrossB) { JAXSPARSE_DENSE_ASM(T, N, "1, 0"); }                               \
    if constexpr (AcrossA && AcrossB) { JAXSPARSE_DENSE_ASM(T, N, "1, 1"); }                                \
  }
#define JAXSPARSE_DENSE_ASM(T, N, FLAGS)                                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T                                  \
               " {" JAXSPARSE_NAMES_##N "}, %0, %1, 1, 1, 1, " FLAGS ";"                                    \
               : "+l"(a), "+l"(b), "+r"(spare[0]), "+r"(spare[1]), "+r"(spare[2]), "+r"(spare[3]),          \
                 JAXSPARSE_SUMS_##N("+f"))
JAXSPARSE_WGMMA_DENSE(bf16, 32) JAXSPARSE_WGMMA_DENSE(f16, 32)
JAXSPARSE_WGMMA_DENSE(bf16, 64) JAXSPARSE_WGMMA_DENSE(f16, 64)
JAXSPARSE_WGMMA_DENSE(bf16, 128) JAXSPARSE_WGMMA_DENSE(f16, 128)
JAXSPARSE_WGMMA_DENSE(bf16, 256) JAXSPARSE_WGMMA_DENSE(f16, 256)

// d = a @ b, where the rows of both run along k.
#define JAXSPARSE_WGMMA_ANEW(T, N)                                                                          \
  DEVICE void wgmma_anew(T, float (&d)[N / 2], uint64_t a, uint64_t b) {                                    \
    int spare[4] = {};                                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T                                \
                 " {" JAXSPARSE_NAMES_##N "}, %0, %1, 0, 1, 1, 0, 0;"                                       \
                 : "+l"(a), "+l"(b), "+r"(spare[0]), "+r"(spare[1]), "+r"(spare[2]), "+r"(spare[3]),        \
                   JAXSPARSE_SUMS_##N("=f"));                                                               \
  }
JAXSPARSE_WGMMA_ANEW(bf16, 32) JAXSPARSE_WGMMA_ANEW(f16, 32)
JAXSPARSE_WGMMA_ANEW(bf16, 64) JAXSPARSE_WGMMA_ANEW(f16, 64)
JAXSPARSE_WGMMA_ANEW(bf16, 128) JAXSPARSE_WGMMA_ANEW(f16, 128)

// d += a @ b with a from registers, laid out as for mma, which must not change until it has finished. It
// covers 32 bytes of k, and has 8-bit forms, whose b must be k-major.
#define JAXSPARSE_WGMMA_DENSE_HELD(T, N, SUM, C, FORM, REST, FLAGS)                                         \
  template <bool AcrossB>                                                                                   \
  DEVICE void wgmma(T, SUM (&d)[N / 2], uint32_t (&a)[4], uint64_t b) {                                     \
    static_assert(sizeof(T) == 2 || !AcrossB);                                                              \
    int spare = 0;                                                                                          \
    if constexpr (!AcrossB) { JAXSPARSE_DENSE_HELD_ASM(N, C, FORM, REST FLAGS(", 0")); }                    \
    if constexpr (AcrossB) { JAXSPARSE_DENSE_HELD_ASM(N, C, FORM, REST FLAGS(", 1")); }                     \
  }
#define JAXSPARSE_DENSE_HELD_ASM(N, C, FORM, REST)                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N FORM " {" JAXSPARSE_NAMES_##N "},"                    \
               " {%0, %1, %2, %3}, %4, " REST ";"                                                           \
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), "+r"(spare), JAXSPARSE_SUMS_##N(C))

#define JAXSPARSE_WITH(FLAGS) FLAGS
#define JAXSPARSE_WITHOUT(FLAGS)

#define JAXSPARSE_DENSE_HELD(N)                                                                             \
  JAXSPARSE_WGMMA_DENSE_HELD(bf16, N, float, "+f", "k16.f32.bf16.bf16", "1, 1, 1", JAXSPARSE_WITH)          \
  JAXSPARSE_WGMMA_DENSE_HELD(f16, N, float, "+f", "k16.f32.f16.f16", "1, 1, 1", JAXSPARSE_WITH)             \
  JAXSPARSE_WGMMA_DENSE_HELD(f8, N, float, "+f", "k32.f32.e4m3.e4m3", "1, 1, 1", JAXSPARSE_WITHOUT)         \
  JAXSPARSE_WGMMA_DENSE_HELD(int8_t, N, int32_t, "+r", "k32.s32.s8.s8", "1", JAXSPARSE_WITHOUT)
JAXSPARSE_DENSE_HELD(8) JAXSPARSE_DENSE_HELD(16) JAXSPARSE_DENSE_HELD(32) JAXSPARSE_DENSE_HELD(48) JAXSPARSE_DENSE_HELD(64)
JAXSPARSE_DENSE_HELD(80) JAXSPARSE_DENSE_HELD(96) JAXSPARSE_DENSE_HELD(112) JAXSPARSE_DENSE_HELD(128)
JAXSPARSE_DENSE_HELD(160) JAXSPARSE_DENSE_HELD(208) JAXSPARSE_DENSE_HELD(256)
// clang-format on

}  // namespace jaxsparse::ptx
