// What the kernels share above single instructions.
#pragma once

#include <ptx.cuh>

#define UNROLL _Pragma("unroll")

template <class T, int SIZE>
DEVICE void pin(T (&values)[SIZE]) {
  UNROLL for (int i = 0; i < SIZE; i++) pin(values[i]);
}

// The tensor cores read operands as lines of 128 bytes, aligned to 1024 as a whole. This is where a line's 16-byte
// chunk goes, so that eight lines use every bank.
DEVICE int swizzled(int line, int chunk) { return line * 128 + (chunk ^ line % 8) * 16; }

// Describes such lines to `mma_*`. Adding n to it moves 16 n bytes on. Only a turned operand that is more than 64 wide
// uses `strip_bytes`, the distance to its next 64 channels.
DEVICE u64 describe(const void* lines, u32 strip_bytes = 16) {
  return u64{(shared_address(lines) & 0x3FFFF) >> 4 | strip_bytes >> 4 << 16} | u64{1024 >> 4} << 32 | u64{1} << 62;
}

// The two e4m3 codes in a word's lower or upper half, as the bfloat16s of 2^-120 of their values. Conversion
// instructions would take four times as long; unlike them, this reads the code for NaN as 480.
template <int HALF>
DEVICE u32 tiny_e4m3s(u32 word) {
  return extend_bytes<HALF>(word) << 4 & 0x87F087F0;
}

// A thread's place in a ring of stages.
template <int SIZE>
struct Ring {
  int stage = 0;
  u32 parity = 0;

  DEVICE void advance() {
    if (++stage == SIZE) stage = 0, parity ^= 1;
  }
};

// The same value in every lane, in a form that lets the compiler see so.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
