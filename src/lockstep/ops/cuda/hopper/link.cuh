// The instructions for memory that another card writes. The tests' emulator has a file of the same name.
#pragma once

#include <ptx.cuh>

// Each aligned 8 bytes arrive whole. Nothing is promised about the order in which they do.
DEVICE void post(uint2* to, uint2 word) {
  asm volatile("{ .reg .b64 a; mov.b64 a, {%1, %2}; st.relaxed.sys.global.b64 [%0], a; }" ::"l"(to), "r"(word.x),
               "r"(word.y)
               : "memory");
}

DEVICE void post(uint4* to, uint4 words) {
  asm volatile(
      "{ .reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4}; st.relaxed.sys.global.v2.b64 [%0], {a, b}; }" ::"l"(
          to),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

DEVICE uint2 peek(const uint2* from) {
  uint2 word;
  asm volatile("{ .reg .b64 a; ld.relaxed.sys.global.b64 a, [%2]; mov.b64 {%0, %1}, a; }"
               : "=r"(word.x), "=r"(word.y)
               : "l"(from)
               : "memory");
  return word;
}

DEVICE uint4 peek(const uint4* from) {
  uint4 words;
  asm volatile(
      "{ .reg .b64 a, b; ld.relaxed.sys.global.v2.b64 {a, b}, [%4]; mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; }"
      : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
      : "l"(from)
      : "memory");
  return words;
}

DEVICE i64 nanoseconds() {
  i64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

DEVICE void tell_host(int* cell, int value) {
  asm volatile("st.relaxed.sys.global.b32 [%0], %1; fence.sc.sys;" ::"l"(cell), "r"(value) : "memory");
}

// Ends this process's use of the card: no later kernel or copy runs, and every call of the host fails.
DEVICE void trap() { asm volatile("trap;"); }
