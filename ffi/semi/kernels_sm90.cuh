// Compiles both Hopper kernels for one kind of values. Each kind has a source file, which lists its tiles.
#pragma once

#include "semi/persistent_sm90.cuh"
#include "semi/split_k_sm90.cuh"

namespace jaxsparse::semi {

template <int Bits, bool Grouped, typename SplitKTiles, typename PersistentTiles>
cudaError_t run_on_hopper(const Matmul& p, const Plan& plan, const Device& device, void* scratch,
                          cudaStream_t stream) {
  return with_decoder<Bits, Grouped>(p.dtype, [&](auto decoder) {
    using D = decltype(decoder);
    if (plan.kernel == Kernel::kSplitK) {
      return SplitKTiles::with(
          plan.tile, [&](auto tile) { return run_split_k<Staged<D, decltype(tile)>>(p, plan, stream); });
    }
    return PersistentTiles::with(plan.tile, [&](auto tile) {
      return run_persistent<Staged<D, decltype(tile)>>(p, plan, device, scratch, stream);
    });
  });
}

template <int Bits, bool Grouped, typename SplitKTiles, typename PersistentTiles>
HopperKernels compile_for_hopper() {
  return {SplitKTiles::shapes(), PersistentTiles::shapes(),
          run_on_hopper<Bits, Grouped, SplitKTiles, PersistentTiles>};
}

}  // namespace jaxsparse::semi
