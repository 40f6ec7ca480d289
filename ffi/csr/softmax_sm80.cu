// The softmax of compressed rows, and their totals. Each span treats its pieces as whole rows, and the pieces
// of rows that were cut are then written again.
#include <limits>

#include "csr/numbers.cuh"

namespace jaxsparse::csr {
namespace {

constexpr int kMenders = 128;  // threads for each piece

struct Rowwise : Planned<Softmax> {
  void* pieces;
};

// A finite floor for maxima, so that -inf gives exp(-inf) and not NaN.
template <typename S>
constexpr S kLowest = std::numeric_limits<S>::lowest();

DEVICE float exponential(float x) { return expf(x); }
DEVICE double exponential(double x) { return exp(x); }

// It may drop a NaN, which reaches the total all the same.
struct Larger {
  template <typename S>
  DEVICE S operator()(S a, S b) const {
    return a < b ? b : a;
  }
};

// A total is zero, NaN, or from 1 to 2^31, where the fast division is good to two units in the last place.
DEVICE float share(float weight, float total) { return total == 0 ? 0 : __fdividef(weight, total); }
DEVICE double share(double weight, double total) { return total == 0 ? 0 : weight / total; }

template <typename T>
__global__ void __launch_bounds__(kThreads) csr_softmax(const Rowwise p) {
  using S = Sum<T>;
  wait_for_turn(/*first=*/true);
  const Task task = p.task(blockIdx.x);
  const Span span(p.pattern(task.matrix), task.span, p.length);
  const int64_t offset = int64_t{task.matrix} * p.first.nse;
  const T* const values = static_cast<const T*>(p.values) + offset;
  const Numbers<S> numbers(span, p.run);
  numbers.fill([&](int entry) { return S(values[entry]); });

  const int own_row = threadIdx.x == 1 ? numbers.rows : 0;  // of the piece that threads 0 and 1 leave
  Piece<S> piece = {0, 0, span.first_row + own_row};
  if (!p.totals) {
    numbers.reduce(kLowest<S>, Larger());
    piece.largest = numbers.of_row[own_row];
    numbers.update([](S& value, S largest) { value = exponential(value - largest); });
  }
  numbers.reduce(S(0), Add());
  piece.total = numbers.of_row[own_row];
  if (p.totals) {
    numbers.update([](S& value, S total) { value = total; });
  } else {
    numbers.update([](S& weight, S total) { weight = share(weight, total); });
  }
  const uint32_t live = span.rows.start(p.first.rows);
  for (int i = threadIdx.x; i < numbers.entries; i += kThreads) {
    const uint32_t entry = numbers.first_entry + i;
    if (entry < p.first.nse) put<T>(p, offset + entry, entry < live ? numbers.of_entry[i] : 0);
  }
  if (piece.row >= p.first.rows || (threadIdx.x == 0 && !span.rows_ended())) piece.row = -1;
  if (threadIdx.x < 2) static_cast<Piece<S>*>(p.pieces)[2 * p.number(task) + threadIdx.x] = piece;
}

// Each warp finds the whole row's numbers for itself.
template <typename T>
__global__ void __launch_bounds__(kMenders, 1) csr_mend_softmax(const Rowwise p) {
  using S = Sum<T>;
  const Task task = p.task(blockIdx.x / 2);
  const Piece<S>* const pieces = static_cast<Piece<S>*>(p.pieces) + 2 * p.number({task.matrix, 0, 0});
  wait_for_turn(/*first=*/false);
  const int row = pieces[2 * int64_t{task.span} + blockIdx.x % 2].row;
  if (row < 0) return;
  const Placing at(p.pattern(task.matrix), row, task.span, p.length);
  if (at.first_span >= at.last_span) return;
  const auto over_pieces = [&](S result, auto op, auto number) {
#pragma unroll 4
    for (int span = at.first_span + threadIdx.x % 32; span <= at.last_span; span += 32)
      result = op(result, number(pieces[at.piece(span)]));
    for (int distance = 1; distance < 32; distance *= 2)
      result = op(result, __shfl_xor_sync(~0u, result, distance));
    return result;
  };
  const S largest = over_pieces(kLowest<S>, Larger(), [](const Piece<S>& piece) { return piece.largest; });
  const S total = over_pieces(
      S(0), Add(), [&](const Piece<S>& piece) { return piece.total * exponential(piece.largest - largest); });
  const int64_t offset = int64_t{task.matrix} * p.first.nse;
  const T* const values = static_cast<const T*>(p.values) + offset;
#pragma unroll 1
  for (int first = at.begin + threadIdx.x; first < at.end; first += 4 * kMenders) {
    S loaded[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) loaded[j] = S(values[min(first + j * kMenders, at.end - 1)]);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (first + j * kMenders < at.end)
        put<T>(p, offset + first + j * kMenders,
               p.totals ? total : share(exponential(loaded[j] - largest), total));
    }
  }
}

}  // namespace

cudaError_t softmax(const Softmax& job, Plan plan, const Device& device, void* scratch, cudaStream_t stream) {
  return with_float(job.dtype, [&](auto type) {
    using T = decltype(type);
    const Rowwise p = {{job, plan, 1}, scratch};
    JAXSPARSE_TRY(launch(csr_softmax<T>,
                         early(device, {stream, p.tasks, kThreads, Numbers<Sum<T>>::shared_bytes(p.length)}),
                         p));
    return launch(csr_mend_softmax<T>, early(device, {stream, 2 * p.tasks, kMenders}), p);
  });
}

}  // namespace jaxsparse::csr
