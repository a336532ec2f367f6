// Multiplying UNITS consecutive units by a few rows.
#pragma once

#include <decode.cuh>

// Where a lane finds the rows' bfloat16s for `load_fragments`.
struct RowFragments {
  const u8* halves[2];  // Of the first line.
  int line_bytes;

  // Each line of 64 inputs is there for all rows, swizzled, and the next follows `line_bytes` later.
  DEVICE RowFragments(const u8* lines, int first_row, int line_bytes) : line_bytes(line_bytes) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 2; i++) halves[i] = lines + swizzled(first_row + lane % 8, 4 * i + lane / 8);
  }

  DEVICE void advance(int num_lines) { UNROLL for (int i = 0; i < 2; i++) halves[i] += num_lines * line_bytes; }
};

// The left operands of the four instructions that take half number `line` of some units, or a whole dense one. The
// caller is `thread` of a block's warpgroup, and `data` holds only the features of `width` such threads.
DEVICE void load_weights(const u8* data, const u8* scales, int line, int thread, int width, u32 (&pairs)[4][4]) {
  if constexpr (DECODED) {
    PackedLine(data, scales, line, thread, width).decode(pairs);
  } else {
    const int feature = u32(thread) % width / 32 * 16 + threadIdx.x % 16;
    const u8* unit = data + line * (UNIT_BYTES / 128 * width);
    UNROLL for (int step = 0; step < 4; step++) {
      load_fragments(pairs[step], unit + swizzled(feature, 2 * step + threadIdx.x % 32 / 16));
    }
  }
}

// Continues the chains of BLOCKS blocks, with the bits that a warpgroup's instructions give. Each of those would hold
// the whole SM for 32 cycles, which is longer than MXFP4 weights take to arrive.
template <int UNITS, int BLOCKS, int COUNT>
DEVICE void multiply_by_warps(const u8* data, const u8* scales, const RowFragments& x, float (&sums)[BLOCKS][COUNT],
                              int thread = threadIdx.x % 128, int width = 128) {
  UNROLL for (int line = 0; line < UNITS * LINES; line++) {
    u32 rows[COUNT / 4][2][4];
    UNROLL for (int j = 0; j < COUNT / 4; j++) {
      UNROLL for (int i = 0; i < 2; i++) load_fragments(rows[j][i], x.halves[i] + line * x.line_bytes + j * 8 * 128);
    }
    UNROLL for (int b = 0; b < BLOCKS; b++) {
      u32 pairs[4][4];
      load_weights(data, scales, b * UNITS * LINES + line, thread, width, pairs);
      UNROLL for (int step = 0; step < 4; step++) {
        UNROLL for (int j = 0; j < COUNT / 4; j++) {
          const u32* inputs = rows[j][step / 2] + step % 2 * 2;
          warp_mma_bf16(reinterpret_cast<float (&)[4]>(sums[b][4 * j]), pairs[step], inputs[0], inputs[1]);
        }
      }
    }
  }
}

// Each FP8 unit has a chain of its own, which is still to be scaled. Its inputs are `line_bytes` after the last one's.
template <int UNITS, int COUNT>
DEVICE void multiply_apart(const u8* data, const u8* x, int line_bytes, float (&chains)[UNITS][COUNT]) {
  const u64 weights = describe(data);
  u64 rows[UNITS];
  UNROLL for (int unit = 0; unit < UNITS; unit++) rows[unit] = describe(x + unit * line_bytes);
  mma_fence();
  UNROLL for (int step = 0; step < 4 * UNITS; step++) {
    const int unit = step % UNITS, within = step / UNITS * 2;
    mma_fp8(chains[unit], weights + (unit * UNIT_BYTES / 16 + within), rows[unit] + within, within);
  }
  mma_commit();
  mma_wait<0>();
  pin(chains);
}
