// Runs CUDA kernels on the CPU, to find wrong indices, overruns and deadlocks where there is no GPU.
// Every source is compiled with this header first, and the headers in common/ take the place of the PTX
// wrappers.
//
// Each thread of a cluster is a coroutine, which runs until it must wait for another. Copies by cp.async,
// stores by TMA and wgmma happen as late as a kernel's waits allow, and loads by TMA at once, so a missing
// wait shows. It says nothing of speed or of memory ordering, and knows the instructions only as their
// documents describe them.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define JAXSPARSE_EMULATED
#define DEVICE inline
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__

namespace jaxsparse {

struct Launch;
cudaError_t emulate(const Launch& config, const std::function<void()>& kernel);

}  // namespace jaxsparse

namespace emulator {

// With this set, a launch is checked against its limits, such as that of shared memory, and runs nothing.
inline const bool kLaunchesOnly = std::getenv("JAXSPARSE_LAUNCHES_ONLY");

[[noreturn]] void fail(const char* reason);

// Asynchronous work, in the groups that a thread has committed.
class Queue {
 public:
  void add(std::function<void()> work) { open_.push_back(std::move(work)); }
  void commit() { groups_.push_back(std::move(open_)), open_.clear(); }

  void wait(size_t pending) {
    for (; groups_.size() > pending; groups_.pop_front()) {
      for (const auto& work : groups_.front()) work();
    }
  }

 private:
  std::vector<std::function<void()>> open_;
  std::deque<std::vector<std::function<void()>>> groups_;
};

struct Queues {
  Queue copies, stores, products;
};

Queues& queues();  // of the running thread

// Addresses in shared memory are offsets. One in another block of the cluster has that block's rank + 1 on
// top.
constexpr int kRankShift = 24;
char* shared(uint32_t address);

template <typename T>
T& shared_as(uint32_t address) {
  if (address % std::min<size_t>(sizeof(T), 16)) fail("a misaligned access to shared memory");
  return *reinterpret_cast<T*>(shared(address));
}

// Lets the other threads run until `ready`.
void wait_until(const std::function<bool()>& ready);

// Barriers wait only for threads that have not returned.
void sync_warp();
void sync_block();
void sync_named(int id, int threads);
void sync_cluster();

// Meets the warp, and gives what each lane passed. That stays valid until the next exchange.
struct Words {
  uint64_t at[9];
};
const Words* exchange(const Words& mine);

}  // namespace emulator

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

template <typename A, typename B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}

template <typename A, typename B>
std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() { emulator::sync_warp(); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmaf_ru(float a, float b, float c) {
  const double product = double(a) * b;  // which is exact
  const float nearest = product + c;
  return double(nearest) - c < product ? std::nextafter(nearest, INFINITY) : nearest;
}
inline void atomicOr(unsigned* to, unsigned x) { *to |= x; }
inline int atomicAdd(int* to, int x) { return (*to += x) - x; }

template <typename T>
T __ldg(const T* from) {
  return *from;
}

template <typename T>
T __ldcs(const T* from) {
  return __ldg(from);
}

template <typename T>
T __shfl_sync(unsigned, T mine, int lane, int width = 32) {
  emulator::Words words;
  std::memcpy(words.at, &mine, sizeof mine);
  std::memcpy(&mine, emulator::exchange(words)[threadIdx.x % 32 / width * width + lane % width].at,
              sizeof mine);
  return mine;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T mine, int flipped) {
  return __shfl_sync(mask, mine, threadIdx.x % 32 ^ flipped);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T mine, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, mine, lane < distance ? lane : lane - distance);
}

// Serves only kernels without clusters.
inline int __syncthreads_count(bool mine) {
  static int count;
  count = 0, __syncthreads();
  count += mine, __syncthreads();
  const int total = count;
  return __syncthreads(), total;
}

inline unsigned __ballot_sync(unsigned, bool mine) {
  const emulator::Words* all = emulator::exchange({{mine}});
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= all[lane].at[0] << lane;
  return votes;
}

template <typename T, typename Fn>
T reduce_lanes(T mine, Fn fn) {
  const emulator::Words* all = emulator::exchange({{uint64_t(mine)}});
  T result = all[0].at[0];
  for (int lane = 1; lane < 32; ++lane) result = fn(result, T(all[lane].at[0]));
  return result;
}

inline int __reduce_min_sync(unsigned, int mine) { return reduce_lanes(mine, min<int, int>); }
inline unsigned __reduce_max_sync(unsigned, unsigned mine) {
  return reduce_lanes(mine, max<unsigned, unsigned>);
}
inline int __reduce_add_sync(unsigned, int mine) { return reduce_lanes(mine, std::plus()); }
inline unsigned __reduce_or_sync(unsigned, unsigned mine) { return reduce_lanes(mine, std::bit_or()); }

inline unsigned __match_any_sync(unsigned, uint64_t mine) {
  const emulator::Words* all = emulator::exchange({{mine}});
  unsigned same = 0;
  for (int lane = 0; lane < 32; ++lane) same |= unsigned(all[lane].at[0] == mine) << lane;
  return same;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline uint32_t __vmaxu2(uint32_t a, uint32_t b) {
  return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xFFFF, b & 0xFFFF);
}
