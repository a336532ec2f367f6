// Multiplying weights whose codes become bfloat16s in registers.
#pragma once

#include <weights.cuh>

// Masks turn the 16 codes of two words into the bfloat16s of 2^-126 of their values. Each word has three pairs that
// a shift puts in place. Its other bits make up a third word, with the last two pairs.
DEVICE void decode_fp4(u32 first, u32 second, u32 (&pairs)[4], u32 (&next_pairs)[4]) {
  constexpr u32 BITS = 0x81C081C0;
  UNROLL for (int i = 0; i < 3; i++) {
    pairs[i] = first << 3 * i & BITS;
    next_pairs[i] = second << 3 * i & BITS;
  }
  const u32 third = select_bits(0x00D800D8, first >> 7, select_bits(0x90009000, second << 1, second >> 5));
  pairs[3] = third & BITS;
  next_pairs[3] = third << 3 & BITS;
}

// The same for two words of FP8 codes, which become 2^-120 of their values.
DEVICE void decode_fp8(u32 first, u32 second, u32 (&pairs)[4]) {
  pairs[0] = tiny_e4m3s<0>(first);
  pairs[1] = tiny_e4m3s<1>(first);
  pairs[2] = tiny_e4m3s<0>(second);
  pairs[3] = tiny_e4m3s<1>(second);
}

// A thread's share of 64 features by 64 inputs, which is half a unit.
struct PackedLine {
  uint4 codes, more_codes;
  uint2 scales;

  // Half number `line` of some units, for one of a warpgroup's threads. `data` may hold the codes of only `width` of
  // them.
  DEVICE PackedLine(const u8* data, const u8* all_scales, int line, int thread = threadIdx.x % 128, int width = 128) {
    const uint4* chunks = reinterpret_cast<const uint4*>(data + line * (UNIT_BYTES / 2 / 128 * width));
    codes = chunks[u32(thread) % width];
    if (FORMAT != MXFP4) more_codes = chunks[width + u32(thread) % width];
    if (FORMAT == W8A16) {
      scales = reinterpret_cast<const uint2*>(all_scales)[line / 2 * 4 + thread / 32];
    } else {
      scales.x = reinterpret_cast<const u32*>(all_scales)[line * 32 + thread / 4];
    }
  }

  // The left operands of four instructions. The scales make up for the codes' small factor, all but `UNDO`.
  DEVICE void decode(u32 (&pairs)[4][4]) const {
    const u32 words[8] = {codes.x, codes.y, codes.z, codes.w, more_codes.x, more_codes.y, more_codes.z, more_codes.w};
    UNROLL for (int step = 0; step < 4; step++) {
      if (FORMAT == MXFP4) {
        if (step % 2 == 0) decode_fp4(words[step], words[step + 1], pairs[step], pairs[step | 1]);
      } else {
        decode_fp8(words[2 * step], words[2 * step + 1], pairs[step]);
      }
      UNROLL for (int i = 0; i < 4; i++) pairs[step][i] = scaled(pairs[step][i], step / 2, i % 2);
    }
  }

  // `group` counts 32 inputs, and `feature` is one of the thread's two.
  DEVICE u32 scaled(u32 pair, int group, int feature) const {
    if constexpr (FORMAT == W8A16) {  // The scale is the sum of two bfloat16s.
      const u32 halves = feature ? scales.y : scales.x;
      const u32 small_term = multiply_bfloat16s(pair, half_twice(halves, 0));
      return multiply_add_bfloat16s(pair, half_twice(halves, 1), small_term);
    } else {
      const u32 of_groups = (feature ? scales.x >> 1 : scales.x << 7) & 0x7F807F80;
      return multiply_bfloat16s(pair, half_twice(of_groups, group));
    }
  }
};

// Adds UNITS units of each of BLOCKS blocks to `sums`. `x` describes the rows' first 64 inputs, and the next are
// `x_step` further on. One line of inputs is decoded while the tensor cores multiply the line before.
template <int UNITS, int BLOCKS, int COUNT>
DEVICE void multiply_decoded(const u8* data, const u8* scales, u64 x, int x_step, float (&sums)[BLOCKS][COUNT]) {
  constexpr int PIECES = UNITS * 2 * BLOCKS;
  PackedLine packed(data, scales, 0);
  pin(sums);
  UNROLL for (int piece = 0; piece < PIECES; piece++) {
    u32 pairs[4][4];
    packed.decode(pairs);
    const int next = piece + 1;
    if (next < PIECES) packed = PackedLine(data, scales, next % BLOCKS * UNITS * 2 + next / BLOCKS);
    pin(pairs);
    mma_fence();
    UNROLL for (int step = 0; step < 4; step++) {
      mma_bf16(sums[piece % BLOCKS], pairs[step], x + (piece / BLOCKS * x_step + step * 2), true);
    }
    mma_commit();
    mma_wait<1>();
  }
  mma_wait<0>();
  pin(sums);
}
