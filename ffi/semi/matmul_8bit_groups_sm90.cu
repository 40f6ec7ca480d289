// The Hopper kernels for 8-bit values with group scales.
#include "semi/kernels_sm90.cuh"

namespace jaxsparse::semi {

HopperKernels hopper_kernels_8bit_groups() {
  using SplitKTiles = TileList<HopperTile<2, 1, 8, 2>, HopperTile<2, 1, 16, 2>, HopperTile<2, 1, 32, 2>,
                               HopperTile<2, 1, 64, 2>, HopperTile<2, 1, 128, 2>>;
  using PersistentTiles = TileList<HopperTile<2, 2, 128, 1>, HopperTile<2, 2, 176, 1>>;
  return compile_for_hopper<8, /*Grouped=*/true, SplitKTiles, PersistentTiles>();
}

}  // namespace jaxsparse::semi
