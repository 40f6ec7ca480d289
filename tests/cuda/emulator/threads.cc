// The threads of one cluster at a time, as coroutines.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>

#include "common/device.h"

// Saves the registers that a call must keep, leaves this stack's top in `from`, and goes on from `to`.
extern "C" void emulator_switch(void** from, void* to);
asm(".text\n.globl emulator_switch\n.hidden emulator_switch\nemulator_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

namespace emulator {
namespace {

constexpr size_t kStackBytes = 64 * 1024;

struct Barrier {
  int members = 0, arrived = 0;
  uint64_t round = 0;

  void open_if_full() {
    if (arrived > 0 && arrived >= members) arrived = 0, ++round;
  }

  void meet() {
    const uint64_t mine = round;
    ++arrived, open_if_full();
    wait_until([this, mine] { return round != mine; });
  }

  void leave() { --members, open_if_full(); }
};

struct Warp {
  Barrier barrier;
  Words words[2][32];  // used in turn, so that one meeting serves an exchange
};

struct Block {
  std::unique_ptr<char, decltype(&std::free)> shared = {nullptr, std::free};
  Barrier barrier, named[16];
  std::vector<Warp> warps;
};

struct Thread {
  int index, rank;
  void* top;
  const std::function<bool()>* ready = nullptr;
  bool returned = false;
  int exchanges = 0;
  Queues queues;
};

std::vector<Block> blocks;
Barrier cluster;
Thread* running;
void* scheduler;
const std::function<void()>* body;
uint64_t steps;

Warp& warp() { return blocks[running->rank].warps[running->index / 32]; }

void start_thread() {
  (*body)();
  running->returned = true;
  warp().barrier.leave(), blocks[running->rank].barrier.leave(), cluster.leave();
  emulator_switch(&running->top, scheduler);
}

// A stack from which emulator_switch returns into start_thread.
void* new_stack(size_t number) {
  static auto& stacks = *new std::vector<void*>;
  if (number == stacks.size()) stacks.push_back(std::aligned_alloc(64, kStackBytes));
  void** top = static_cast<void**>(stacks[number]) + kStackBytes / sizeof(void*);
  top[-2] = reinterpret_cast<void*>(start_thread);
  return top - 8;
}

void run_cluster(const jaxsparse::Launch& config, int first_block) {
  blocks = std::vector<Block>(config.cluster);
  cluster = {config.cluster * config.threads};
  std::vector<Thread> threads(cluster.members);
  for (int rank = 0; rank < config.cluster; ++rank) {
    Block& block = blocks[rank];
    void* memory;
    if (posix_memalign(&memory, 1024, config.shared)) fail("no memory");
    block.shared.reset(static_cast<char*>(std::memset(memory, 0xFF, config.shared)));
    block.barrier.members = config.threads, block.warps.resize(config.threads / 32);
    for (int index = 0; index < config.threads; ++index) {
      Thread& thread = threads[rank * config.threads + index];
      thread.index = index, thread.rank = rank, thread.top = new_stack(rank * config.threads + index);
      ++block.warps[index / 32].barrier.members;
    }
  }
  // A random warp runs for as long as it can, which lets it get as far ahead of the others as barriers allow.
  static std::minstd_rand random;
  std::vector<int> order(threads.size() / 32);
  for (size_t i = 0; i < order.size(); ++i) order[i] = 32 * i;
  while (cluster.members > 0) {
    const uint64_t before = steps;
    std::shuffle(order.begin(), order.end(), random);
    for (const int first : order) {
      for (uint64_t seen = steps - 1; seen != steps;) {
        seen = steps;
        for (running = &threads[first]; running < &threads[first] + 32; ++running) {
          if (running->returned || (running->ready && !(*running->ready)())) continue;
          threadIdx.x = running->index, blockIdx.x = first_block + running->rank;
          ++steps;
          emulator_switch(&scheduler, running->top);
          Block& block = blocks[running->rank];
          if (block.barrier.members == 0) block.shared.reset();  // so that ASan sees a late remote access
        }
      }
    }
    if (steps == before) fail("deadlock");
  }
}

}  // namespace

void fail(const char* reason) {
  std::fprintf(stderr, "emulator: %s, in thread %u of block %u\n", reason, threadIdx.x, blockIdx.x);
  std::abort();
}

Queues& queues() { return running->queues; }

char* shared(uint32_t address) {
  const size_t rank = address >> kRankShift ? (address >> kRankShift) - 1 : running->rank;
  if (rank >= blocks.size() || !blocks[rank].shared) fail("shared memory of a block that is not running");
  return blocks[rank].shared.get() + address % (1 << kRankShift);
}

void wait_until(const std::function<bool()>& ready) {
  if (ready()) return;
  running->ready = &ready;
  emulator_switch(&running->top, scheduler);
  running->ready = nullptr;
}

void sync_warp() { warp().barrier.meet(); }
void sync_block() { blocks[running->rank].barrier.meet(); }
void sync_cluster() { cluster.meet(); }

void sync_named(int id, int threads) {
  Barrier& barrier = blocks[running->rank].named[id];
  barrier.members = threads, barrier.meet();
}

const Words* exchange(const Words& mine) {
  if (warp().barrier.members < 32) fail("an exchange in a warp that has lost lanes");
  Words* all = warp().words[running->exchanges++ % 2];
  all[running->index % 32] = mine;
  sync_warp();
  return all;
}

}  // namespace emulator

cudaError_t jaxsparse::emulate(const Launch& config, const std::function<void()>& kernel) {
  if (config.blocks < 1 || config.blocks > INT32_MAX || config.blocks % config.cluster ||
      config.threads % 32 || config.threads > 1024 || config.shared > config.shared_limit ||
      config.cluster > kMaxCluster) {
    return cudaErrorInvalidConfiguration;
  }
  if (emulator::kLaunchesOnly) return cudaSuccess;
  emulator::body = &kernel;
  gridDim.x = config.blocks, blockDim.x = config.threads;
  for (int block = 0; block < config.blocks; block += config.cluster) emulator::run_cluster(config, block);
  return cudaSuccess;
}
