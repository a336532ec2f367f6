#include "pool.h"

#include <algorithm>
#include <cfenv>
#include <utility>

namespace lockstep {
namespace {

constexpr uint32_t kMaxClaim = 8;

}  // namespace

Pool::Pool(int num_threads, std::chrono::microseconds spin_time) : spin_time_(spin_time), stretches_(num_threads) {
  try {
    for (int thread = 1; thread < num_threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  announce();
  for (std::thread& worker : workers_) worker.join();
}

// A claim waits for the thread's earlier stores to reach the cache, so the owner takes a few tasks while many are left.
std::pair<Index, Index> Pool::Stretch::claim(bool from_front) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (true) {
    const uint32_t first = uint32_t(seen), end = uint32_t(seen >> 32);
    if (first == end) return {};
    const uint32_t count = std::clamp((end - first) / 3, 1u, kMaxClaim);
    if (bounds.compare_exchange_weak(seen, from_front ? seen + count : seen - (uint64_t(1) << 32)))
      return from_front ? std::pair(first, first + count) : std::pair(end - 1, end);
  }
}

void Pool::share(Index count, Call call, const void* context) {
  call_ = call;
  context_ = context;
  num_unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < size(); ++thread) {
    const uint64_t first = ceil_div(count * thread, size()), end = ceil_div(count * (thread + 1), size());
    stretches_[thread].bounds.store(first | end << 32, std::memory_order_release);
  }
  announce();
  drain(0);
  while (!spin_until([&] { return num_unfinished_ == 0; })) continue;
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Pool::announce() {
  ++epoch_;
  if (num_asleep_ == 0) return;
  {
    std::lock_guard lock(mutex_);
  }  // A worker that has counted itself asleep is now waiting, or will see the epoch.
  wake_.notify_all();
}

void Pool::drain(int thread) {
  Index num_done = 0;
  for (int step = 0; step < size(); ++step) {
    Stretch& stretch = stretches_[(thread + step) % size()];
    // The job is read only after a claim, which holds it open. A late worker therefore cannot run a stale one.
    while (true) {
      const auto [first, end] = stretch.claim(step == 0);
      if (first == end) break;
      num_done += end - first;
      try {
        for (Index task = first; task < end; ++task) call_(context_, task);
      } catch (...) {
        std::lock_guard lock(mutex_);
        error_ = std::current_exception();
      }
    }
  }
  if (num_done > 0) num_unfinished_ -= num_done;
}

void Pool::serve(int thread) {
  std::fesetenv(FE_DFL_ENV);  // A thread inherits its creator's rounding and flushing modes.
  uint64_t seen = 0;
  const auto announced = [&] { return epoch_ != seen; };
  while (true) {
    const auto deadline = std::chrono::steady_clock::now() + spin_time_;
    while (!spin_until(announced)) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++num_asleep_;
      wake_.wait(lock, announced);
      --num_asleep_;
    }
    seen = epoch_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace lockstep
