// A block's threads as coroutines. Each runs until it has to wait.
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

constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 16;
alignas(1024) static unsigned char shared[227 * 1024];
static int shared_bytes;
static const char* fault;
static bool progressed;
static jmp_buf scheduler, contexts[MAX_THREADS];

inline void yield() {
  if (!_setjmp(contexts[threadIdx.x])) _longjmp(scheduler, 1);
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
static Meeting warps[MAX_THREADS / 32], named[16];

// Every lane's `value`, valid until the warp's next exchange but one.
template <class T>
const T* exchange(const T& value) {
  static T values[MAX_THREADS / 32][2][32];
  Meeting& warp = warps[threadIdx.x / 32];
  T* lanes = values[threadIdx.x / 32][warp.round % 2];
  lanes[threadIdx.x % 32] = value;
  warp.join(32);
  return lanes;
}

}  // namespace emulator
