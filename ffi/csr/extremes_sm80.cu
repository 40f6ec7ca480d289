// SpMM with the maximum or minimum in place of the sum, and its gradient with respect to x.
#include "csr/reduce_rows.cuh"

namespace jaxsparse::csr {
namespace {

template <typename T>
struct alignas(16) NumberedTerm {
  int column, number;  // the entry's, counted from 1
  T value;

  DEVICE static NumberedTerm none(int column) { return {column, 0, 0}; }
};

// The largest term so far. NaN beats every number, and the first of equals wins.
template <typename T>
struct alignas(2 * sizeof(T)) Largest {
  T value;
  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t> number;  // or 0 if there is none

  DEVICE bool exceeds(Largest other) const { return other.value == other.value && !(value <= other.value); }

  DEVICE Largest operator+(Largest other) const {
    const bool swaps = other.number - 1 < number - 1;
    const Largest first = swaps ? other : *this, second = swaps ? *this : other;
    return second.number && second.exceeds(first) ? second : first;
  }
};

// A minimum is minus the maximum of the terms' negatives.
template <typename T, typename Tokens>
struct Extreme {
  static constexpr int kBlocks = 4 * 4 / sizeof(T);
  using Slice = Tokens;
  using Value = T;
  using Item = Largest<T>;
  using Term = NumberedTerm<T>;
  using Plain = Sum<T, T, Slice>;

  DEVICE static Term read(const Product<Item>& p, Task, const T* values, int entry, int column) {
    const T value = __ldcs(values + entry);
    return {column, entry + 1, p.reduce == Reduce::kMin ? -value : value};
  }

  struct Source : Plain::Source {
    using Plain::Source::Source;

    DEVICE static void add(Item& acc, Term term, const Vector<T, Slice::kCount>& x, int i) {
      const Item next = {term.value * x.at[i], uint32_t(term.number)};
      if (term.number && (!acc.number || next.exceeds(acc))) acc = next;
    }
  };

  struct Target : Plain::Target {
    typename Slice::template In<int32_t> winners;
    T sign;

    DEVICE Target(const Product<Item>& p, Task task, int first_row)
        : Plain::Target(p, task, first_row),
          winners(p.template slice<Slice>(p.winners + p.y_offset(task, first_row), task)),
          sign(p.reduce == Reduce::kMin ? -1 : 1) {}

    DEVICE void store(int row, const Vector<Item, Slice::kCount>& acc, bool) const {
      Vector<T, Slice::kCount> values;
      Vector<int32_t, Slice::kCount> entries;
#pragma unroll
      for (int i = 0; i < Slice::kCount; ++i)
        values.at[i] = acc.at[i].number ? sign * acc.at[i].value : 0, entries.at[i] = acc.at[i].number - 1;
      this->y.store(row, values), winners.store(row, entries);
    }
  };
};

template <typename T, typename Tokens>
struct SumOfWinners : Sum<T, T, Tokens> {
  static constexpr int kBlocks = 3;
  using Term = NumberedTerm<T>;

  DEVICE static Term read(const Product<T>& p, Task task, const T* values, int entry, int column) {
    const int own = p.original(task.matrix, entry);
    return {column, own + 1, values[own]};
  }

  struct Source {
    typename Sum<T, T, Tokens>::Source x;
    typename Tokens::template In<int32_t> winners;

    struct Loaded {
      Vector<T, Tokens::kCount> x;
      Vector<int32_t, Tokens::kCount> winners;
    };

    DEVICE Source(const Product<T>& p, Task task)
        : x(p, task), winners(p.template slice<Tokens>(p.winners + p.x_offset(task), task)) {}

    DEVICE Loaded load(int column) const { return {x.load(column), winners.load(column)}; }

    DEVICE static void add(T& acc, Term term, const Loaded& loaded, int i) {
      if (loaded.winners.at[i] == term.number - 1) acc += term.value * loaded.x.at[i];
    }
  };
};

}  // namespace

cudaError_t spmm_extremes(const Spmm& p, Plan plan, const Device& device, void* scratch,
                          cudaStream_t stream) {
  const auto run = [&](auto reduction) {
    using Chosen = decltype(reduction);
    return reduce_rows<Chosen>(csr_reduce_rows<Chosen>, shared_bytes<Chosen>(plan), p, plan, device, scratch,
                               stream);
  };
  const auto in = [&](auto type) {
    using T = decltype(type);
    return with_slice<T>(p.m, {p.x, p.result, p.winners}, [&](auto slice) {
      return p.reduce == Reduce::kWinners ? run(SumOfWinners<T, decltype(slice)>())
                                          : run(Extreme<T, decltype(slice)>());
    });
  };
  return p.dtype == DType::kF64 ? in(double{}) : in(float{});
}

}  // namespace jaxsparse::csr
