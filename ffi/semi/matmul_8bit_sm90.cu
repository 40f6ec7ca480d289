// The Hopper kernels for 8-bit values: widened to meet 16-bit x, or on 8-bit tensor cores. wgmma reads an
// 8-bit operand from shared memory only if it is k-major, so they go through registers either way.
#include "semi/kernels_sm90.cuh"

namespace jaxsparse::semi {

HopperKernels hopper_kernels_8bit() {
  using SplitKTiles = TileList<HopperTile<2, 1, 8, 2>, HopperTile<2, 1, 16, 2>, HopperTile<2, 1, 32, 2>,
                               HopperTile<2, 1, 48, 2>, HopperTile<2, 1, 64, 2>, HopperTile<2, 1, 96, 2>,
                               HopperTile<2, 1, 128, 2>, HopperTile<2, 1, 144, 2>, HopperTile<2, 1, 192, 2>>;
  using PersistentTiles =
      TileList<HopperTile<2, 2, 64, 1>, HopperTile<2, 2, 96, 1>, HopperTile<2, 2, 128, 1>,
               HopperTile<2, 2, 144, 1>, HopperTile<2, 2, 176, 1>, HopperTile<2, 2, 192, 1>>;
  return compile_for_hopper<8, /*Grouped=*/false, SplitKTiles, PersistentTiles>();
}

}  // namespace jaxsparse::semi
