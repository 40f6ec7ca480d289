// How a pass divides its work. A matrix is one head of one batch item, and a line is a tile of the tokens
// that the pass owns. Each line is one task. A line that is long enough to set the time is split into several
// (split-KV).
#pragma once

#include "attention/layout.h"

namespace jaxsparse::attention {

// A tile that is not empty.
struct alignas(16) Step {
  int position;  // in its line, which for keys goes through each query head that shares them
  int bits;      // their number among those of all masks, or kFull or kLost
  // If it is `cut`, its query i sees only those of its first `keys` for which low <= j - i <= high.
  int16_t low, high;
  uint8_t keys;
  bool cut, labelled;
  bool partial;  // it has bits, is cut, or has tokens of several labels
};

struct alignas(16) Task {
  static constexpr int kNone = -1;

  int item, head, line;
  int count;  // of steps, or kNone
  Step first;
  const Step* steps;
  int slot;
  int16_t split, splits;  // a split leaves its accumulators in a slot, after those of earlier splits
};

struct Counters {
  int splits, taken;
  int spoiled;  // some result is not finite
};

struct Splitting {
  int slots;      // for all matrices
  int least = 8;  // steps in a split, roughly
  int cached_bytes = 20'000'000;

  // With four slots for each multiprocessor, no task is over half the load of one.
  static Splitting over(int multiprocessors) { return {4 * multiprocessors}; }
};

// Where a step's tokens lie in the arrays that a pass walks along.
struct Source {
  int head, token;
};

// A job, and the places in its scratch.
struct Scheduled : Attention {
  int lines, width;            // of a matrix, and tiles in each
  int list_batch, list_heads;  // each 1 if they have one mask, and so one list of steps for each line
  int least, slots;            // in each matrix
  int cached_tokens;           // of those that matrices walk along, as many as fit in L2
  Divisor group, row_count;

  Counters* counters;
  int* lengths;           // [list_batch, list_heads, lines]
  Step* steps;            // [list_batch, list_heads, lines, width]
  Task* tasks;            // has capacity for every split, filled from its end, and then holds the lines
  float *acc, *slot_lse;  // [slot, outputs, kTile, padded_dim] and [slot, kTile]
  int64_t scratch_bytes = 0;

  Scheduled(const Attention& job, Splitting splitting, void* scratch)
      : Attention(job), least(splitting.least), group(heads / kv_heads), row_count(rows()) {
    lines = by_key() ? columns() : rows(), width = by_key() ? group.value * rows() : columns();
    list_batch = mask.batch(), list_heads = mask.heads() > 1 ? own_heads() : 1;
    slots = jaxsparse::least(splitting.slots / matrices(), lines * width / least);
    if (slots < 2 || width < 2 * least) slots = 0;
    const double token_bytes = 4.0 * other_heads() * padded_dim() / own_heads();
    cached_tokens = jaxsparse::least<double>(kMaxDimension / 2, splitting.cached_bytes / token_bytes);

    const auto allocate = [&](auto*& array, int64_t count) {
      array = reinterpret_cast<decltype(+array)>(reinterpret_cast<uintptr_t>(scratch) + scratch_bytes);
      scratch_bytes += round_up(count * sizeof *array, 256);
    };
    allocate(counters, 1);
    allocate(lengths, lists());
    allocate(steps, int64_t{lists()} * width);
    allocate(tasks, task_capacity());
    allocate(acc, int64_t{split_capacity()} * outputs() * kTile * padded_dim());
    allocate(slot_lse, int64_t{split_capacity()} * kTile);
  }

  HOST_DEVICE int matrices() const { return batch * own_heads(); }
  HOST_DEVICE int lists() const { return list_batch * list_heads * lines; }
  HOST_DEVICE int sharers() const { return matrices() / (list_batch * list_heads); }  // of each list
  HOST_DEVICE int split_capacity() const { return matrices() * slots; }
  HOST_DEVICE int task_capacity() const { return split_capacity() + matrices() * lines; }
  HOST_DEVICE int first_task() const { return split_capacity() - counters->splits; }

  HOST_DEVICE Source source(const Task& task, Step step) const {
    if (!by_key()) return {task.head / group, step.position * kTile};
    return {task.head * group.value + step.position / row_count, step.position % row_count * kTile};
  }

  HOST_DEVICE int64_t own_offset(const Task& task, int row, int output) const {
    return own_row(task.item, task.line * kTile + row, task.head) * dim(summed(output));
  }

  HOST_DEVICE float* slot_acc(int slot, int output) const {
    return acc + (int64_t{slot} * outputs() + output) * kTile * padded_dim();
  }
};

}  // namespace jaxsparse::attention
