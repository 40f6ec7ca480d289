// Threads, as CPU kernels see them.
#pragma once

#include <cstdint>

namespace jaxsparse {

class Workers {
 public:
  using Task = void (*)(const void* context, int64_t index);

  virtual int64_t threads() const = 0;

  // Calls fn(0) to fn(count - 1) in any order and returns when all have. `work` is about the number of
  // elements they touch in all: a small job stays on this thread, since waking another costs more.
  template <typename Fn>
  void for_each(int64_t count, double work, const Fn& fn) {
    if (count > 1 && work > kSmallJob) {
      return run(count, [](const void* f, int64_t i) { (*static_cast<const Fn*>(f))(i); }, &fn);
    }
    for (int64_t i = 0; i < count; ++i) fn(i);
  }

 protected:
  ~Workers() = default;
  virtual void run(int64_t count, Task task, const void* context) = 0;

 private:
  static constexpr double kSmallJob = 1 << 17;
};

}  // namespace jaxsparse
