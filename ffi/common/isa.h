// CPU kernels are compiled once per instruction set, and one is chosen at run time.
#pragma once

namespace jaxsparse {

enum class Isa { kBaseline, kAvx2, kAvx512 };

#if defined(__AVX512F__) && defined(JAXSPARSE_ISA_AVX512)
constexpr Isa kCompiledIsa = Isa::kAvx512;
#elif defined(__AVX2__) && defined(JAXSPARSE_ISA_AVX2)
constexpr Isa kCompiledIsa = Isa::kAvx2;
#else
constexpr Isa kCompiledIsa = Isa::kBaseline;
#endif

// A format's table of kernels for one instruction set. Each compilation of its kernels defines one.
template <typename Kernels, Isa>
const Kernels& kernels_for();

inline Isa best_isa() {
#ifdef JAXSPARSE_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

template <typename Kernels>
const Kernels& best_kernels(bool portable) {
#ifdef JAXSPARSE_X86
  if (!portable && best_isa() == Isa::kAvx512) return kernels_for<Kernels, Isa::kAvx512>();
  if (!portable && best_isa() == Isa::kAvx2) return kernels_for<Kernels, Isa::kAvx2>();
#endif
  return kernels_for<Kernels, Isa::kBaseline>();
}

}  // namespace jaxsparse
