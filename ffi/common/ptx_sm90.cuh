// Named wrappers around Hopper's PTX: transaction barriers, clusters and the tensor copy engine (TMA).
#pragma once

#include <cuda.h>

#include "common/ptx_sm80.cuh"

namespace jaxsparse::ptx {

// The address of the same shared memory in block `rank` of this cluster.
DEVICE uint32_t in_block(uint32_t address, int rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

DEVICE Vector<float, 4> load_remote(uint32_t address) {
  Vector<float, 4> v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.at[0]), "=f"(v.at[1]), "=f"(v.at[2]), "=f"(v.at[3])
               : "r"(address)
               : "memory");
  return v;
}

// True in one lane of a full warp. Unlike a test of the lane's number, it tells the compiler that what it
// guards runs in one thread, and TMA instructions then take a fraction of the time to issue.
DEVICE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// threadIdx.x, read where this stands. What follows from it is then not computed before a loop, to occupy
// registers that the sums need.
DEVICE unsigned thread_here() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Meets the cluster, and orders no memory.
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Meets the cluster, and orders shared memory only: a full fence would wait on all of the GPU's.
DEVICE void cluster_sync_shared() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_sync();
}

// Meets `threads` threads of this block. Barrier 0 belongs to __syncthreads.
DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_arrive_in(uint32_t barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}

// Arrives, and makes the phase wait for this many bytes from TMA too.
DEVICE void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Expects more bytes without arriving. racecheck sees that a plain arrival orders ordinary stores, but not
// that barrier_expect does.
DEVICE void barrier_expect_more(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Writes a word in block `rank`, whose barrier expects those four bytes.
DEVICE void send(uint32_t address, int word, uint32_t barrier, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   in_block(address, rank)),
               "r"(word), "r"(in_block(barrier, rank))
               : "memory");
}

DEVICE void barrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra RETRY; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

DEVICE void prefetch_near(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE void prefetch_box(const CUtensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(at.column),
               "r"(at.row), "r"(at.matrix)
               : "memory");
}

DEVICE void load_box(uint32_t to, const CUtensorMap& map, Corner at, uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(barrier), "l"(policy)
      : "memory");
}

// Loads a contiguous range of bytes through TMA. Its length and both addresses are multiples of 16.
DEVICE void load_bytes(uint32_t to, const void* from, int bytes, uint32_t barrier,
                       uint64_t policy = kEvictNormal) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Loads one box into the same place, and signals the same barrier, in each block whose bit is set.
DEVICE void multicast_box(uint32_t to, const CUtensorMap& map, Corner at, uint32_t barrier, uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(barrier), "h"(ranks)
      : "memory");
}

DEVICE void store_box(const CUtensorMap& map, Corner at, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(from)
               : "memory");
}

DEVICE void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the newest groups of stores have been read out of shared memory.
template <int Pending>
DEVICE void store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Orders this thread's ordinary accesses to shared memory with those of TMA and wgmma.
DEVICE void async_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The inverse of load_matrices, or of load_matrices_transposed.
template <bool Transposed>
DEVICE void store_matrices(uint32_t row, const uint32_t (&from)[4]) {
#define JAXSPARSE_STORE_MATRICES(HOW)                                                                \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), \
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])                                \
               : "memory")
  if constexpr (Transposed) {
    JAXSPARSE_STORE_MATRICES(".trans");
  } else {
    JAXSPARSE_STORE_MATRICES("");
  }
#undef JAXSPARSE_STORE_MATRICES
}

// Sets a flag in global memory to 1. A thread that has waited for it sees all that this thread saw or wrote
// before.
DEVICE void raise_flag(int* flag) {
  asm volatile("st.release.gpu.global.b32 [%0], 1;" ::"l"(flag) : "memory");
}

// The whole warp calls this. It leaves the loop as one, or later loops would lose their uniform registers.
DEVICE void wait_for_flag(const int* flag) {
  asm volatile(
      "{ .reg .pred down; .reg .b32 seen;\n"
      "RETRY: ld.acquire.gpu.global.b32 seen, [%0];\n"
      "setp.eq.b32 down, seen, 0;\n"
      "vote.sync.any.pred down, down, 0xFFFFFFFF;\n"
      "@down bra.uni RETRY; }" ::"l"(flag)
      : "memory");
}

// Lets the next kernel start, if it was launched `early`. That one must wait before it touches what this one
// does.
DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_prerequisite() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <int Registers>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace jaxsparse::ptx
