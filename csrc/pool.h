// The threads that share an op's tasks, and their scratch memory.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "types.h"

namespace lockstep {

// Spins for a few microseconds, then offers the core to any thread that needs it.
template <class Ready>
bool spin_until(const Ready& ready) {
  for (int i = 0; i < 256; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

// Each thread starts on its own stretch of consecutive tasks, which lets it read memory as one stream, and then takes
// tasks from the far end of the others'. The caller works too, and waits only for tasks that have been started: a
// worker that is asleep or has lost its core delays nothing.
class Pool {
 public:
  // The default is long enough to bridge the Python between two steps, and so short that an idle server uses no CPU.
  explicit Pool(int num_threads, std::chrono::microseconds spin_time = std::chrono::microseconds(500));
  ~Pool();

  int size() const { return int(stretches_.size()); }

  // Calls task(i) for each i below `count`, and rethrows what a task throws. `cost` is roughly the number of values
  // that one task touches. One thread at a time may call this, and tasks may not.
  template <class Task>
  void for_each(Index count, Index cost, const Task& task) {
    const Call call = [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); };
    if (count > 1 && size() > 1 && count * cost >= kSharedCost) return share(count, call, &task);
    for (Index i = 0; i < count; ++i) call(&task, i);
  }

 private:
  using Call = void (*)(const void*, Index);
  static constexpr Index kSharedCost = 1 << 15;  // Less takes no longer than handing it to another core.

  struct alignas(128) Stretch {
    std::atomic<uint64_t> bounds{0};  // The first unclaimed task in the low half, and the end in the high half.
    std::pair<Index, Index> claim(bool from_front);  // The first task and the end.
  };

  void share(Index count, Call call, const void* context);
  void drain(int thread);
  void serve(int thread);
  void announce();
  void stop();

  const std::chrono::microseconds spin_time_;  // How long a worker without tasks stays awake.
  std::vector<Stretch> stretches_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::exception_ptr error_;
  alignas(128) std::atomic<uint64_t> epoch_{0};
  std::atomic<int> num_asleep_{0};
  std::atomic<bool> stopping_{false};
  Call call_ = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<Index> num_unfinished_{0};
};

// Memory that only grows, aligned to cache lines. Declare it thread_local, so that a steady step allocates nothing.
template <class T>
class Scratch {
 public:
  T* get(Index count) {
    const size_t num_lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (num_lines > lines_.size()) lines_ = std::vector<Line>(num_lines + num_lines / 4);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    Byte bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace lockstep
