// The Hopper kernels for 4-bit values.
#include "semi/kernels_sm90.cuh"

namespace jaxsparse::semi {

HopperKernels hopper_kernels_4bit() {
  using SplitKTiles = TileList<HopperTile<2, 1, 8, 4>, HopperTile<2, 1, 16, 4>, HopperTile<2, 1, 32, 4>,
                               HopperTile<2, 1, 48, 4>, HopperTile<2, 1, 64, 4>, HopperTile<2, 2, 8, 2>,
                               HopperTile<2, 2, 48, 2>, HopperTile<2, 2, 64, 2>, HopperTile<2, 1, 96, 2>,
                               HopperTile<2, 1, 128, 2>, HopperTile<2, 1, 144, 2>, HopperTile<2, 1, 192, 2>>;
  using PersistentTiles =
      TileList<HopperTile<2, 2, 96, 1>, HopperTile<2, 2, 128, 1>, HopperTile<2, 2, 144, 1>,
               HopperTile<2, 2, 160, 1>, HopperTile<2, 2, 176, 1>>;
  return compile_for_hopper<4, /*Grouped=*/true, SplitKTiles, PersistentTiles>();
}

}  // namespace jaxsparse::semi
