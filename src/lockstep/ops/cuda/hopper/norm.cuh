// RMS normalisation, in the steps that norm.cu and few_rows.cu share so that they give the same bits.
//
// A *span* is 128 channels of one row. Sixteen lanes take one, and so each lane has eight bfloat16s.
#pragma once

#include <common.cuh>

DEVICE void widen(uint4 packed, float (&values)[8]) {
  const u32 words[4] = {packed.x, packed.y, packed.z, packed.w};
  UNROLL for (int i = 0; i < 8; i++) values[i] =
      __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
}

// All 16 lanes get it.
DEVICE float sum_squares_of_span(uint4 packed) {
  float values[8], sum = 0;
  widen(packed, values);
  UNROLL for (int i = 0; i < 8; i++) sum = fmaf(values[i], values[i], sum);
  UNROLL for (int distance = 1; distance < 16; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

// `sums` are those of the row's spans, and `gains` those of the lane's channels.
template <int SPANS>
DEVICE uint4 normalize(uint4 packed, const float (&sums)[SPANS], float eps, const float* gains) {
  float sum = 0, values[8];
  UNROLL for (int span = 0; span < SPANS; span++) sum += sums[span];
  const float factor = rsqrtf(sum * (1.0f / (SPANS * 128)) + eps);
  widen(packed, values);
  u32 words[4];
  UNROLL for (int i = 0; i < 8; i += 2) {
    words[i / 2] = to_bfloat16s(values[i] * factor * gains[i], values[i + 1] * factor * gains[i + 1]);
  }
  return {words[0], words[1], words[2], words[3]};
}
