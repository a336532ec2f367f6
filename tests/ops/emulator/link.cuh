// The kernels' link.cuh on a CPU, where each rank is a thread of the host.
#pragma once

#include <sched.h>
#include <time.h>

#include <ptx.cuh>

inline void post(uint2* to, uint2 word) { __atomic_store(to, &word, __ATOMIC_RELAXED); }

// Other threads run between the halves, so that a reader can find one without the other.
inline void post(uint4* to, uint4 words) {
  post(reinterpret_cast<uint2*>(to) + 1, {words.z, words.w});
  emulator::progressed = true, emulator::yield();
  post(reinterpret_cast<uint2*>(to), {words.x, words.y});
}

inline uint2 peek(const uint2* from) {
  uint2 word;
  __atomic_load(from, &word, __ATOMIC_RELAXED);
  return word;
}

inline uint4 peek(const uint4* from) {
  const uint2 low = peek(reinterpret_cast<const uint2*>(from)), high = peek(reinterpret_cast<const uint2*>(from) + 1);
  return {low.x, low.y, high.x, high.y};
}

// Only a thread that waits reads the clock, so this is where it gives way.
inline i64 nanoseconds() {
  if (threadIdx.x % 32 == 0) sched_yield();
  emulator::progressed = true, emulator::yield();
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000LL + now.tv_nsec;
}

inline void tell_host(int* cell, int value) { *cell = value; }
inline void trap() { emulator::require(false, "the kernel trapped"); }
