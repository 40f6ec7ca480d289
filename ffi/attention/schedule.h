// How a pass divides its work. A matrix is one head of one batch item, and a line is a tile of the tokens
// that the pass owns. Each line is a task, or if it is long enough to set the time, several pieces.
#pragma once

#include "attention/layout.h"

namespace jaxsparse::attention {

// A tile that is not empty.
struct alignas(8) Step {
  int place;  // in its line. A line of keys runs through each query head that shares them.
  int bits;   // their number among those of all masks, or kFull or kLost
};

struct alignas(16) Task {
  static constexpr int kNone = -1;

  int item, head, line;
  int count;  // of steps, or kNone
  const Step* steps;
  Step first;
  int slot, piece, pieces;  // a piece leaves its sums in a slot, after those of the pieces before it
  int unused = 0;           // so that a copy reads nothing unwritten
};

struct Counters {
  int pieces, taken;
};

struct Splitting {
  int slots =
      528;  // for all matrices. With four for each multiprocessor, no task is over half the load of one.
  int least = 8;  // steps in a piece, roughly
};

// Where a step's tokens lie in the arrays that a pass walks along.
struct Source {
  int head, token;
};

// A job, and the places in its scratch.
struct Scheduled : Attention {
  int lines, width;  // of a matrix, and tiles in each
  int list_heads;    // 1 if the heads have one mask, and so one list of steps for each line
  int least, slots;  // in each matrix
  int section;       // matrices that fit in L2, among whose lines the longest go first
  Divisor group, row_count;

  Counters* counters;
  int* lengths;                 // [mask_batch, list_heads, lines]
  Step* steps;                  // [mask_batch, list_heads, lines, width]
  Task* tasks;                  // room for every piece, filled from its end, and then the lines
  float *sums, *slot_log_sums;  // [slot, outputs, kTile, depth] and [slot, kTile]
  int64_t scratch_bytes = 0;

  Scheduled(const Attention& job, Splitting splitting, void* scratch)
      : Attention(job), least(splitting.least), group(heads / kv_heads), row_count(rows()) {
    constexpr double kCachedBytes = 20e6;
    lines = by_key() ? columns() : rows(), width = by_key() ? group.value * rows() : columns();
    list_heads = mask_heads > 1 ? own_heads() : 1;
    slots = jaxsparse::least(splitting.slots / matrices(), lines * width / least);
    if (slots < 2 || width < 2 * least) slots = 0;
    const double matrix_bytes = 4.0 * other_tokens() * other_heads() * depth / own_heads();
    section = jaxsparse::least<double>(matrices(), 1 + kCachedBytes / matrix_bytes);

    const auto place = [&](auto*& array, int64_t count) {
      array = reinterpret_cast<decltype(+array)>(reinterpret_cast<uintptr_t>(scratch) + scratch_bytes);
      scratch_bytes += round_up(count * sizeof *array, 256);
    };
    place(counters, 1);
    place(lengths, lists());
    place(steps, int64_t{lists()} * width);
    place(tasks, task_room());
    place(sums, int64_t{piece_room()} * outputs() * kTile * depth);
    place(slot_log_sums, int64_t{piece_room()} * kTile);
  }

  HOST_DEVICE int matrices() const { return batch * own_heads(); }
  HOST_DEVICE int lists() const { return mask_batch * list_heads * lines; }
  HOST_DEVICE int piece_room() const { return matrices() * slots; }
  HOST_DEVICE int task_room() const { return piece_room() + matrices() * lines; }
  HOST_DEVICE int first_task() const { return piece_room() - counters->pieces; }

  HOST_DEVICE Source source(const Task& task, Step step) const {
    if (!by_key()) return {task.head / group, step.place * kTile};
    return {task.head * group.value + step.place / row_count, step.place % row_count * kTile};
  }

  HOST_DEVICE int64_t own_offset(const Task& task, int row) const {
    return ((int64_t{task.item} * own_tokens() + task.line * kTile + row) * own_heads() + task.head) * depth;
  }

  HOST_DEVICE float* slot_sums(int slot, int output) const {
    return sums + (int64_t{slot} * outputs() + output) * kTile * depth;
  }
};

}  // namespace jaxsparse::attention
