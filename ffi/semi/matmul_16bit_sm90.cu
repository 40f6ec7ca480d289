// The Hopper kernels for 16-bit values.
#include "semi/kernels_sm90.cuh"

namespace jaxsparse::semi {

HopperKernels hopper_kernels_16bit() {
  using SplitKTiles = TileList<
      HopperTile<1, 1, 8, 2>, HopperTile<1, 1, 16, 2>, HopperTile<1, 1, 32, 2>, HopperTile<1, 1, 48, 2>,
      HopperTile<1, 1, 64, 2>, HopperTile<1, 1, 80, 2>, HopperTile<1, 1, 96, 2>, HopperTile<1, 1, 128, 2>,
      HopperTile<2, 1, 64, 2>, HopperTile<2, 1, 80, 2>, HopperTile<2, 1, 96, 2>, HopperTile<2, 1, 128, 2>,
      HopperTile<2, 1, 144, 1>, HopperTile<2, 1, 160, 1>, HopperTile<2, 1, 192, 1>, HopperTile<2, 1, 256, 1>>;
  using PersistentTiles = TileList<
      HopperTile<2, 1, 80, 1>, HopperTile<2, 1, 96, 1>, HopperTile<2, 1, 112, 1>, HopperTile<2, 1, 128, 1>,
      HopperTile<2, 1, 144, 1>, HopperTile<2, 1, 176, 1>, HopperTile<2, 1, 192, 1>, HopperTile<2, 1, 208, 1>,
      HopperTile<2, 1, 224, 1>, HopperTile<2, 1, 256, 1>, HopperTile<3, 1, 96, 1>, HopperTile<3, 1, 128, 1>,
      HopperTile<2, 2, 96, 1>, HopperTile<2, 2, 112, 1>, HopperTile<2, 2, 128, 1>, HopperTile<2, 2, 144, 1>,
      HopperTile<2, 2, 160, 1>, HopperTile<2, 2, 176, 1>, HopperTile<2, 2, 192, 1>>;
  return compile_for_hopper<16, /*Grouped=*/false, SplitKTiles, PersistentTiles>();
}

}  // namespace jaxsparse::semi
