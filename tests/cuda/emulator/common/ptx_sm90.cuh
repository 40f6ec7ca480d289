// Stands in for ffi/common/ptx_sm90.cuh.
#pragma once

#include "common/device.h"
#include "common/ptx_sm80.cuh"

namespace emulator {

struct Map {
  jaxsparse::Stack stack;
  int box_rows, box_bytes;
};

struct TransactionBarrier {
  int32_t bytes;  // still expected, or below zero if they came before the arrival that expects them
  int16_t pending;
  uint16_t arrivals : 15, parity : 1;

  void change(int arrived, int more_bytes) {
    pending -= arrived, bytes += more_bytes;
    if (pending < 0) fail("too many arrivals at a barrier");
    if (pending == 0 && bytes == 0) pending = arrivals, parity ^= 1;
  }
};

// Calls fn(shared element, global element or null past an edge, size) on each element of a box.
template <typename Fn>
int for_each_in_box(const CUtensorMap& encoded, jaxsparse::ptx::Corner at, uint32_t box, Fn fn) {
  const auto& [stack, rows, bytes] = reinterpret_cast<const Map&>(encoded);
  const int size = stack.element_size;
  if (box % 128 || at.column * size % 16) fail("a misaligned box");
  for (int i = 0; i < rows * bytes; i += size) {
    const int64_t matrix = int64_t{at.matrix} + stack.across * (i / bytes),
                  row = int64_t{at.row} + !stack.across * (i / bytes),
                  column = int64_t{at.column} + i % bytes / size;
    const bool inside = std::min<int64_t>({matrix, row, column}) >= 0 && matrix < stack.matrices &&
                        row < stack.rows && column < stack.columns;
    const int64_t offset = ((matrix * stack.stored_rows + row) * stack.stored_columns + column) * size;
    fn(shared(jaxsparse::ptx::swizzle(box + i, bytes)),
       inside ? const_cast<char*>(static_cast<const char*>(stack.data)) + offset : nullptr, size);
  }
  return rows * bytes;
}

}  // namespace emulator

namespace jaxsparse::ptx {

inline uint32_t in_block(uint32_t address, int rank) { return address | (rank + 1) << emulator::kRankShift; }
inline Vector<float, 4> load_remote(uint32_t address) {
  return emulator::shared_as<Vector<float, 4>>(address);
}
inline bool elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }
inline unsigned thread_here() { return threadIdx.x; }
inline float max_or_nan(float a, float b) { return a < b || b != b ? b : a; }
inline void cluster_sync() { emulator::sync_cluster(); }
inline void cluster_sync_shared() { emulator::sync_cluster(); }
inline void named_sync(int id, int threads) { emulator::sync_named(id, threads); }

inline emulator::TransactionBarrier& barrier_at(uint32_t address) {
  return emulator::shared_as<emulator::TransactionBarrier>(address);
}
inline void barrier_init(uint32_t barrier, int arrivals) {
  barrier_at(barrier) = {0, int16_t(arrivals), uint16_t(arrivals), 0};
}
inline void barrier_init_fence() {}
inline void barrier_arrive(uint32_t barrier) { barrier_at(barrier).change(1, 0); }
inline void barrier_arrive_in(uint32_t barrier, int rank) { barrier_arrive(in_block(barrier, rank)); }
inline void barrier_expect(uint32_t barrier, int bytes) { barrier_at(barrier).change(1, bytes); }
inline void barrier_expect_more(uint32_t barrier, int bytes) { barrier_at(barrier).change(0, bytes); }

inline void send(uint32_t address, int word, uint32_t barrier, int rank) {
  emulator::shared_as<int>(in_block(address, rank)) = word;
  barrier_at(in_block(barrier, rank)).change(0, -4);
}

inline void barrier_wait(uint32_t barrier, int parity) {
  emulator::wait_until([state = &barrier_at(barrier), parity] { return state->parity != parity; });
}

inline void prefetch_near(const void*) {}
inline void prefetch_map(const CUtensorMap&) {}
inline void prefetch_box(const CUtensorMap&, Corner) {}

inline void load_box(uint32_t to, const CUtensorMap& map, Corner at, uint32_t barrier, uint64_t) {
  barrier_at(barrier).change(
      0, -emulator::for_each_in_box(map, at, to, [](char* shared, const char* global, int size) {
        for (int i = 0; i < size; ++i) shared[i] = global ? global[i] : 0;
      }));
}

inline void load_bytes(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t = 0) {
  if ((to | bytes) % 16 || !is_aligned(from, 16)) emulator::fail("a misaligned bulk copy");
  std::memcpy(emulator::shared(to), from, bytes);
  barrier_at(barrier).change(0, -bytes);
}

inline void multicast_box(uint32_t to, const CUtensorMap& map, Corner at, uint32_t barrier, uint16_t ranks) {
  for (int rank = 0; rank < 16; ++rank) {
    if (ranks >> rank & 1) load_box(in_block(to, rank), map, at, in_block(barrier, rank), 0);
  }
}

inline void store_box(const CUtensorMap& map, Corner at, uint32_t from) {
  emulator::queues().stores.add([=, &map] {
    emulator::for_each_in_box(map, at, from, [](const char* shared, char* global, int size) {
      if (global) std::memcpy(global, shared, size);
    });
  });
}

inline void store_commit() { emulator::queues().stores.commit(); }

template <int Pending>
void store_wait() {
  emulator::queues().stores.wait(Pending);
}

inline void async_fence() {}

template <bool Transposed>
void store_matrices(uint32_t row, const uint32_t (&from)[4]) {
  const emulator::Words* rows = emulator::exchange({{row}});
  const int q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 8; ++i) {
    const int along = 2 * t + i % 2;
    emulator::shared_as<Vector<uint16_t, 8>>(rows[i / 2 * 8 + (Transposed ? along : q)].at[0])
        .at[Transposed ? q : along] = from[i / 2] >> i % 2 * 16;
  }
}

inline void raise_flag(int* flag) {
  if (*flag) emulator::fail("a flag that was not cleared");
  *flag = 1;
}

inline void wait_for_flag(const int* flag) {
  emulator::wait_until([flag] { return *flag != 0; });
}

inline void launch_dependents() {}
inline void wait_for_prerequisite() {}

template <int Registers>
void shrink_registers() {}

template <int Registers>
void grow_registers() {}

}  // namespace jaxsparse::ptx
