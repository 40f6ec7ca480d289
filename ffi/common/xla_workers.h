// Workers on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "common/workers.h"
#include "xla/ffi/api/ffi.h"

namespace jaxsparse {

class XlaWorkers final : public Workers {
 public:
  explicit XlaWorkers(xla::ffi::ThreadPool& pool) : pool_(pool) {}

  int64_t threads() const override { return std::max<int64_t>(1, pool_.num_threads()); }

 private:
  // Handlers run on this same pool, so waiting for a helper that has not started could deadlock. The caller
  // takes tasks too, and waits only for those already running. A late helper finds none left, and may outlive
  // the call: hence the shared counters.
  void run(int64_t count, Task task, const void* context) override {
    struct Progress {
      std::atomic<int64_t> started{0}, finished{0};
    };
    const auto progress = std::make_shared<Progress>();
    const auto take_tasks = [=] {
      for (int64_t i = progress->started++; i < count; i = progress->started++) {
        task(context, i);
        ++progress->finished;
      }
    };
    for (int64_t helper = 1; helper < std::min(count, threads()); ++helper) {
      pool_.Schedule([take_tasks] { take_tasks(); });
    }
    take_tasks();
    while (progress->finished < count) std::this_thread::yield();
  }

  xla::ffi::ThreadPool& pool_;
};

}  // namespace jaxsparse
