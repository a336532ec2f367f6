// A cluster's threads as coroutines. Each runs until it has to wait.
#pragma once

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Index {
  unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int MAX_CLUSTER = 8, MAX_THREADS = 4096, STACK_BYTES = 1 << 16;
constexpr int MAX_SHARED_BYTES = 227 * 1024;
alignas(1024) static unsigned char cluster_memory[MAX_CLUSTER][MAX_SHARED_BYTES];
static unsigned char* shared;   // The running thread's block's.
static int shared_bytes, self;  // `self` numbers that thread within its cluster.
static const char* fault;
static bool progressed;
static jmp_buf scheduler, contexts[MAX_THREADS];

inline void yield() {
  if (!_setjmp(contexts[self])) _longjmp(scheduler, 1);
}

inline void require(bool condition, const char* message) {
  if (!condition) fault = message, yield();
}

template <class F>
void wait_until(F ready) {
  while (!ready()) yield();
  progressed = true;
}

struct Meeting {
  int arrived, round;

  void arrive(int count) {
    progressed = true;
    if (++arrived == count) arrived = 0, round++;
  }
  void join(int count) {
    const int mine = round;
    arrive(count);
    wait_until([&] { return round != mine; });
  }
};
static Meeting warps[MAX_THREADS / 32], named[MAX_CLUSTER][16], whole_cluster;

// Every lane's `value`, valid until the warp's next exchange but one. Unless it is static, all loaded kernels share
// `values`.
template <class T>
static const T* exchange(const T& value) {
  static T values[MAX_THREADS / 32][2][32];
  Meeting& warp = warps[self / 32];
  T* lanes = values[self / 32][warp.round % 2];
  lanes[threadIdx.x % 32] = value;
  warp.join(32);
  return lanes;
}

}  // namespace emulator
