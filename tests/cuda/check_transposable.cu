// Prunes matrices both ways, among them tiles with ties, tiny and huge numbers, NaN and infinity. Each tile
// is compared with a search through every pattern, and then the second packing is made again from the first.
#include "semi/cuda_kernels.h"
#include "support.cuh"

using namespace jaxsparse;
using namespace jaxsparse::semi;

void add_special_tiles(const Transposable& p) {
  for_each(p.dense_offset(p.matrices), [=] __device__(int64_t i) {
    const uint32_t kind = scramble(i / p.n / 4 * p.n + i % p.n / 4) % 12, r = scramble(~i);
    const float x = read(p.dense, p.dtype, i), tiny = p.dtype == DType::kF16 ? 1e-6f : 1e-38f;
    write(const_cast<void*>(p.dense), p.dtype, i,
          kind == 0                 ? 0
          : kind == 1               ? rintf(x)
          : kind == 2               ? x * tiny
          : kind == 3               ? x * 0x1p-107f
          : kind == 4               ? x * 5e37f
          : kind == 5               ? ldexpf(x, int(r % 40) - 26)
          : kind == 6 && r % 4 == 0 ? (r % 8 ? NAN : -INFINITY)
                                    : x);
  });
}

DEVICE uint64_t bits_at(const void* data, DType dtype, int64_t i) {
  uint64_t bits = 0;
  memcpy(&bits, static_cast<const char*>(data) + i * size_of(dtype), size_of(dtype));
  return bits;
}

// Bit 4 * row + column is set for each entry that the tile at this offset should keep.
DEVICE int best_pattern(const Transposable& p, int64_t offset) {
  double sizes[16], largest = 0;
  bool finite = true;
  for (int i = 0; i < 16; ++i) {
    sizes[i] = fabs(read(p.dense, p.dtype, offset + i / 4 * p.n + i % 4));
    finite &= sizes[i] < INFINITY, largest = fmax(largest, sizes[i]);
  }
  int exponent = 0, best = 0;
  if (finite) frexp(largest, &exponent);
  if (p.dtype != DType::kF64) exponent = max(exponent, -125);
  for (double& size : sizes)
    size = finite             ? ceil(ldexp(size, 21 - exponent))
           : size != size     ? 0x1p21
           : size == INFINITY ? 0x1p17
                              : size > 0;
  double highest = -1;
  for (int choice = 0; choice < 6 * 6 * 6 * 6; ++choice) {
    int pattern = 0;
    for (int row = 3, rest = choice; row >= 0; --row, rest /= 6)
      pattern |= (0xCA6953 >> rest % 6 * 4 & 15) << 4 * row;
    if (__popc(pattern & 0x1111) != 2 || __popc(pattern & 0x2222) != 2 || __popc(pattern & 0x4444) != 2)
      continue;
    double sum = 0;
    for (int i = 0; i < 16; ++i) sum += pattern >> i & 1 ? sizes[i] : 0;
    if (sum > highest) highest = sum, best = pattern;
  }
  return best;
}

unsigned wrong_tiles(const Transposable& p) {
  return count_wrong(p.dense_offset(p.matrices) / 16, 1, [=] __device__(int64_t tile) -> bool {
    const int64_t offset = p.dense_offset(tile / (p.n / 4) / (p.k / 4));
    const int top = tile / (p.n / 4) % (p.k / 4) * 4, left = tile % (p.n / 4) * 4;
    const int pattern = best_pattern(p, offset + top * p.n + left);
    bool wrong = false;
    for (int i = 0; i < 16; ++i) {
      const bool second = i / 8;
      const int line = i / 2 % 4, width = second ? p.k : p.n;
      const int stored = (second ? left : top) / 2 + i % 2, across = (second ? top : left) + line;
      const uint16_t word = (second ? p.meta_t : p.meta)[offset / 16 + stored / 8 * width + across];
      const int at = position(word, stored % 8), row = second ? line : at, column = second ? at : line;
      wrong |= !(pattern >> (4 * row + column) & 1) || (i % 2 && position(word, stored % 8 - 1) >= at) ||
               bits_at(second ? p.values_t : p.values, p.dtype, offset / 2 + stored * width + across) !=
                   bits_at(p.dense, p.dtype, offset + (top + row) * p.n + left + column);
    }
    return wrong;
  });
}

int main(int argc, char** argv) {
  Tally tally(argc, argv);
  const struct {
    int matrices, k, n;
  } shapes[] = {{1, 16, 16}, {3, 48, 80}, {1, 128, 128}, {2, 144, 272}, {1, 400, 32}, {1, 2064, 1040}};
  for (const auto& [matrices, k, n] : shapes) {
    if (kEmulated && k * n > 1e5) continue;
    for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32, DType::kF64}) {
      if (!tally.wants_next()) continue;
      const int64_t count = int64_t{matrices} * k * n, bytes = count / 2 * size_of(dtype);
      const Buffer dense = random_numbers(dtype, count), values = allocate(bytes), values_t = allocate(bytes),
                   meta = allocate(count / 8), meta_t = allocate(count / 8),
                   junk = random_numbers(DType::kI8, count / 8);
      const Transposable p = {matrices,
                              k,
                              n,
                              dtype,
                              dense.get(),
                              values.get(),
                              values_t.get(),
                              static_cast<uint16_t*>(meta.get()),
                              static_cast<uint16_t*>(meta_t.get())};
      add_special_tiles(p);
      MUST(transposable(p, nullptr));
      tally.record(wrong_tiles(p), format("pruning dtype %d", int(dtype)));

      Transposable transpose = p;
      transpose.dense = nullptr;
      Transposable corrupt = transpose;
      corrupt.meta = corrupt.meta_t = static_cast<uint16_t*>(junk.get());
      MUST(transposable(corrupt, nullptr));  // may give anything, inside its buffers
      MUST(transposable(transpose, nullptr));
      tally.record(wrong_tiles(p), format("transposing dtype %d", int(dtype)));
    }
    tally.report(format("%d x [%d, %d]", matrices, k, n));
  }
  return tally.status();
}
