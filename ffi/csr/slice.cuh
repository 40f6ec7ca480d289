// A lane's tokens in a panel, which is as many tokens as its group takes at once.
#pragma once

#include "common/elements.cuh"

namespace jaxsparse::csr {

// If Aligned, they are neighbours that move as one vector. If not, the lanes take turns.
template <int Count, bool Aligned>
struct Slice {
  static constexpr int kCount = Count;

  static int panels(int m, int lanes) { return ceil_div(m, lanes * Count); }

  // Those tokens in each row of an array[rows, m].
  template <typename E>
  class In {
    using Elements = Vector<std::remove_const_t<E>, Count>;

   public:
    DEVICE In(E* array, int m, int lanes, int panel) : m_(m), lanes_(lanes) {
      const int first = panel * lanes * Count + (threadIdx.x & (lanes - 1)) * (Aligned ? Count : 1);
      first_ = array + first, left_ = m - first;
#ifdef __CUDA_ARCH__
      asm volatile("" : "+l"(first_));  // or the compiler works it out anew for every load
      __builtin_assume(__isGlobal(first_));
#endif
    }

    // Gives zeros past the last token, and for a negative row.
    DEVICE Elements load(int row) const {
      const E* const from = at(row);
      Elements vector = {};
      if constexpr (Aligned) {
        if (row >= 0 && left_ > 0) vector = *reinterpret_cast<const Elements*>(from);
      } else {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          if (row >= 0 && i * lanes_ < left_) vector.at[i] = from[i * lanes_];
        }
      }
      return vector;
    }

    DEVICE void store(int row, const Elements& vector) const {
      E* const to = at(row);
      if constexpr (Aligned) {
        if (left_ > 0) *reinterpret_cast<Elements*>(to) = vector;
      } else {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          if (i * lanes_ < left_) to[i * lanes_] = vector.at[i];
        }
      }
    }

    DEVICE void next_panel() { first_ += lanes_ * Count, left_ -= lanes_ * Count; }

   private:
    DEVICE E* at(int row) const { return first_ + uint64_t{uint32_t(row)} * m_; }

    E* first_;
    int left_;
    const uint32_t m_;
    const int lanes_;
  };

  template <typename E>
  DEVICE static In<E> in(E* array, int m, int lanes, int panel) {
    return {array, m, lanes, panel};
  }
};

template <typename Y, typename S, int Count>
DEVICE Vector<Y, Count> rounded(const Vector<S, Count>& acc) {
  if constexpr (std::is_same_v<Y, S>) {
    return acc;
  } else {
    Vector<Y, Count> result;
#pragma unroll
    for (int i = 0; i < Count; i += 2)
      result.words[i / 2] = round_pair<Y>(acc.at[i], acc.at[min(i + 1, Count - 1)]);
    return result;
  }
}

// Calls fn with the slice that suits rows of m tokens in these arrays.
template <typename T, typename Fn>
auto with_slice(int m, std::initializer_list<const void*> arrays, Fn fn) {
  constexpr int kCount = 16 / sizeof(T);
  const bool aligned =
      std::all_of(arrays.begin(), arrays.end(), [](auto array) { return is_aligned(array, 16); });
  if (m % kCount == 0 && aligned) return fn(Slice<kCount, true>());
  return fn(Slice<least(4, kCount), false>());
}

}  // namespace jaxsparse::csr
