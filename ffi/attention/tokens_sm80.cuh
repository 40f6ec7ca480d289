// Tokens of one head in shared memory, in panels of 64 features whose rows are swizzled, and their products
// on mma.sync.
#pragma once

#include "attention/fragments.cuh"
#include "common/copy.cuh"

namespace jaxsparse::attention {

// One head of one batch item, in an array [batch, tokens, heads, features].
struct HeadOf {
  const void* array;
  int item, tokens, head, heads, features;
};

template <typename T, int Rows, int Dim>
struct Tokens {
  static constexpr int kBytes = Rows * Dim * 2;

  uint32_t start;

  DEVICE uint32_t at(int row, int feature) const {
    return start + feature / 64 * Rows * 128 + ptx::swizzle(row * 128 + feature % 64 * 2);
  }

  // Loads tokens from `first` on, and zeros past the last token and feature.
  template <int Threads>
  DEVICE void fill(const HeadOf& from, int first) const {
    constexpr int kAcross = Dim / 8, kDown = Threads / kAcross;
    const int feature = threadIdx.x % kAcross * 8, top = threadIdx.x / kAcross;
    const int rows = feature < from.features ? from.tokens - first - top : 0;
    const uint32_t pitch = from.heads * from.features,
                   token = uint32_t(from.item * from.tokens) + first + top;
    const T* source = static_cast<const T*>(from.array) + uint64_t{token} * pitch +
                      uint32_t(from.head * from.features + feature);
#pragma unroll
    for (int row = 0; row < Rows; row += kDown, source += uint64_t{kDown} * pitch)
      ptx::copy_async(at(top + row, feature), source, row < rows ? 16 : 0);
  }

  // scores = a @ this.T, for the rows from `first` on. operand(a, feature) fetches 16 features of a.
  template <int Count, typename Operand>
  DEVICE void score(float (&scores)[Count], int first, Operand operand) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll
    for (int feature = 0; feature < Dim; feature += 16) {
      uint32_t a[4], b[4];
      operand(a, feature);
#pragma unroll
      for (int row = 0; row < 2 * Count; row += 16) {
        ptx::load_matrices(b, at(first + row + lane % 8 + lane / 16 * 8, feature + lane / 8 % 2 * 8));
        multiply(scores + row / 2, a, b);
      }
    }
  }

  // The same with the warp's own 16 rows of other tokens.
  template <int OwnRows>
  DEVICE void score(float (&scores)[Rows / 2], Tokens<T, OwnRows, Dim> own) const {
    score(scores, 0, [&](uint32_t (&a)[4], int feature) {
      ptx::load_matrices(
          a, own.at(threadIdx.x / 32 * 16 % OwnRows + threadIdx.x % 16, feature + threadIdx.x % 32 / 16 * 8));
    });
  }

  // sums += weights @ this. `kept` may clear the two pairs of each 16 tokens that the lane has weights for.
  template <int Count>
  DEVICE void add_to(float (&acc)[Dim / 2], const float (&weights)[Count], int first = 0,
                     Vector<uint32_t, 2> kept = {{~0u, ~0u}}) const {
    const int lane = threadIdx.x % 32;
    uint32_t a[Count / 8][4], b[4];
    to_operands<T>(a, weights);
#pragma unroll
    for (int row = 0; row < 2 * Count; row += 16) {
#pragma unroll
      for (int feature = 0; feature < Dim; feature += 16) {
        ptx::load_matrices_transposed(b, at(first + row + lane % 16, feature + lane / 16 * 8));
#pragma unroll
        for (int i = 0; i < 4; ++i) b[i] &= kept.at[i % 2];
        multiply(acc + feature / 2, a[row / 16], b);
      }
    }
  }

 private:
  DEVICE static void multiply(float* acc, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    ptx::mma<T>(*reinterpret_cast<float (*)[4]>(acc), a, b[0], b[1]);
    ptx::mma<T>(*reinterpret_cast<float (*)[4]>(acc + 4), a, b[2], b[3]);
  }
};

}  // namespace jaxsparse::attention
