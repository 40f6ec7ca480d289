// Expanding a bitmap matrix on the CPU, and gathering its values out of a dense one. Both take any shape, and
// have no branch that depends on a bit.
#include <algorithm>

#include "bitmap/cpu_kernels.h"
#include "bitmap/cpu_tile.h"
#include "common/host_transpose.h"
#include "common/nan_fill.h"

namespace jaxsparse::bitmap {
namespace {

// A tile of the dense matrix. Kernels work on a copy, because its rows may all fall into one set of the
// cache.
template <typename E>
struct DenseTile {
  E* corner;
  int rows, columns;
  E entries[kTileRows][kStrip];

  DenseTile(const Convert& p, int matrix, int strip, int tile)
      : corner(static_cast<E*>(p.dense) + p.dense_offset(matrix) + int64_t{tile} * kTileRows * p.n +
               strip * kStrip),
        rows(least(kTileRows, p.k - tile * kTileRows)),
        columns(least(kStrip, p.n - strip * kStrip)) {}
};

template <typename E>
void expand_tile(const Convert& p, TileReader<E>& reader, int matrix, int strip, int tile) {
  DenseTile<E> dense(p, matrix, strip, tile);
  const bool sound = reader.read(strip, tile);
  const E* from = reader.values[0];
  for (int i = 0; i < 2 * kStrip; ++i) {
    const uint32_t word = reader.words[i / kStrip][i % kStrip];
#pragma GCC unroll 16
    for (int b = 0; b < kWordRows; ++b) {
      dense.entries[i / kStrip * kWordRows + b][i % kStrip] = *from & E(-E(word >> b & 1));
      from += word >> b & 1;
    }
  }
  if (!sound) fill_nan(dense.entries, sizeof(E), 0, kTileEntries);
  for (int r = 0; r < dense.rows; ++r)
    std::memcpy(dense.corner + int64_t{r} * p.n, dense.entries[r], dense.columns * sizeof(E));
}

// Returns whether the tile is sound.
template <typename E>
bool gather_tile(const Convert& p, TileReader<E>& reader, int matrix, int strip, int tile) {
  const Span span = reader.locate(strip, tile);
  if (span.count < 0) return false;
  DenseTile<E> dense(p, matrix, strip, tile);
  if (dense.rows < kTileRows || dense.columns < kStrip) std::memset(dense.entries, 0, sizeof dense.entries);
  for (int r = 0; r < dense.rows; ++r)
    std::memcpy(dense.entries[r], dense.corner + int64_t{r} * p.n, dense.columns * sizeof(E));
  E packed[kTileEntries + 1], *to = packed;
  for (int i = 0; i < 2 * kStrip; ++i) {
    const uint32_t word = reader.words[i / kStrip][i % kStrip];
#pragma GCC unroll 16
    for (int b = 0; b < kWordRows; ++b) {
      *to = dense.entries[i / kStrip * kWordRows + b][i % kStrip];
      to += word >> b & 1;
    }
  }
  std::memcpy(static_cast<E*>(p.values) + p.values_offset(matrix) + span.first, packed,
              span.count * sizeof(E));
  return true;
}

// Gathers only if the offsets rise, since tiles would otherwise write over each other.
bool has_rising_offsets(const Shape& p, int matrix) {
  return !p.is_broken(matrix) && std::is_sorted(p.offsets_of(matrix), p.offsets_of(matrix) + p.tiles() + 1);
}

template <typename E>
void run(const Convert& p, Workers& workers) {
  for (int matrix = 0; matrix < p.matrices; ++matrix) {
    const int32_t* const offsets = p.offsets_of(matrix);
    E* const values = static_cast<E*>(p.values) + p.values_offset(matrix);
    if (!p.expands && !has_rising_offsets(p, matrix)) {
      fill_nan(values, sizeof(E), 0, p.nse);
      continue;
    }
    if (!p.expands) std::fill(values + offsets[p.tiles()], values + p.nse, E(0));
    workers.for_each(p.strip_tiles(), double(p.k) * p.n, [&](int tile) {
      TileReader<E> reader(p, p.values, matrix);
      for (int strip = 0; strip < p.strips(); ++strip) {
        const int32_t* const ends = offsets + strip * p.strip_tiles() + tile;
        if (p.expands) {
          expand_tile(p, reader, matrix, strip, tile);
        } else if (!gather_tile(p, reader, matrix, strip, tile)) {
          fill_nan(values, sizeof(E), ends[0], ends[1] - ends[0]);
        }
      }
    });
  }
}

}  // namespace

void convert_on_cpu(const Convert& p, Workers& workers) {
  host::with_elements(p.element_size, [&](auto bits) { run<decltype(bits)>(p, workers); });
}

}  // namespace jaxsparse::bitmap
