// How the products of few rows bring their inputs into shared memory, rounding them to FP8 if the weights ask for it.
// norm.cuh says what a span is.
#pragma once

#include <norm.cuh>
#include <weights.cuh>

// As rounding.py does it. Returns the span's scale.
DEVICE float round_to_fp8(uint4 values, uint2& codes) {
  const u32 words[4] = {values.x, values.y, values.z, values.w};
  u32 sizes = 0;
  UNROLL for (int i = 0; i < 4; i++) sizes = __vmaxu2(sizes, words[i] & 0x7FFF7FFF);
  u32 largest = max(max(sizes << 16, sizes & 0xFFFF0000), __float_as_uint(1e-4f));
  UNROLL for (int distance = 1; distance < 16; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
  }
  // 448 is 1.75 * 2^8, and the addend carries into the exponent just when the significand is above 1.75.
  const u32 exponent = ((largest + 0x1FFFFF) >> 23) - 8;
  const float factor = __uint_as_float((254 - exponent) << 23);
  float wide[8];
  widen(values, wide);
  u32 pairs[4];
  UNROLL for (int i = 0; i < 4; i++) pairs[i] = to_e4m3s(wide[2 * i] * factor, wide[2 * i + 1] * factor);
  codes = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  return __uint_as_float(exponent << 23);
}

// SPANS spans of each of some rows, which THREADS threads move in batches of BATCH spans for each 16 lanes.
template <int SPANS, int THREADS, int BATCH>
struct InputSpans {
  static constexpr int AT_ONCE = THREADS / 16;

  const uint4* x;
  int stride, num_chunks;  // Of a row, in 16 bytes. Zeros follow its last chunk.
  int num_rows;
  int first = 0;  // The batch's first span, counting row by row.
  uint4 values[BATCH];

  // The row and the span of values[i].
  DEVICE int2 find(int i) const {
    const u32 index = first + threadIdx.x / 16 + i * AT_ONCE;
    return {int(index / SPANS), int(index % SPANS)};
  }

  DEVICE void load() {
    UNROLL for (int i = 0; i < BATCH; i++) {
      const auto [row, span] = find(i);
      const int chunk = span * 16 + threadIdx.x % 16;
      values[i] = row < num_rows && chunk < num_chunks ? __ldcg(x + i64{row} * stride + chunk) : uint4{};
    }
  }

  // The batch must hold all of the rows.
  DEVICE void normalize_rows(float (*sums)[SPANS], float eps, const float* gains) {
    UNROLL for (int i = 0; i < BATCH; i++) {
      const auto [row, span] = find(i);
      const float sum = sum_squares_of_span(values[i]);
      if (row < num_rows) sums[row][span] = sum;
    }
    sync_threads(1, THREADS);
    UNROLL for (int i = 0; i < BATCH; i++) {
      const auto [row, span] = find(i);
      if (row < num_rows) values[i] = normalize(values[i], sums[row], eps, gains + span * 128 + threadIdx.x % 16 * 8);
    }
  }

  // Each line of the tensor cores' operand is followed by the same one of the next row, for `height` rows.
  // `note_scale(row, span, scale)` is called by all 16 lanes.
  template <class F>
  DEVICE void store(u8* lines, int height, F note_scale) const {
    const int lane = threadIdx.x % 16;
    UNROLL for (int i = 0; i < BATCH; i++) {
      const auto [row, span] = find(i);
      if constexpr (FORMAT == FP8) {
        uint2 codes;
        const float scale = round_to_fp8(values[i], codes);
        if (row >= num_rows) continue;
        *reinterpret_cast<uint2*>(lines + swizzled(span * height + row, lane / 2) + lane % 2 * 8) = codes;
        note_scale(row, span, scale);
      } else if (row < num_rows) {
        *reinterpret_cast<uint4*>(lines + (2 * span + lane / 8) * height * 128 + swizzled(row, lane % 8)) = values[i];
      }
    }
    if (FORMAT == FP8) fence_async();
  }

  template <class F>
  DEVICE void move_to(u8* lines, int height, F note_scale) {
    _Pragma("unroll 1") for (; first + int(threadIdx.x / 32 * 2) < num_rows * SPANS; first += BATCH * AT_ONCE) {
      load();
      store(lines, height, note_scale);
    }
  }
};
