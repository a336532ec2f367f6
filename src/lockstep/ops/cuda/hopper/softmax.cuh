// A segment's running softmax, in the layout of a warpgroup's 64 x 64 logits. A thread has results for two lanes.
#pragma once

#include <segments.cuh>

// A lane's top follows only logits that pass it by this much, so that sums are seldom rescaled.
constexpr float SLACK = 8;

DEVICE int own_lane(int half) { return threadIdx.x % 128 / 32 * 16 + half * 8 + threadIdx.x % 32 / 4; }

struct Softmax {
  // Each lane's top logit, and this thread's part of its sum of exp2(logit - top)
  float tops[2] = {NO_LOGIT, NO_LOGIT}, masses[2] = {};

  // Fills one lane's `shares`, as operands of the tensor cores. Returns the factor of its sums so far.
  DEVICE float add(int half, const float (&logits)[32], float scale, u32 (&shares)[16]) {
    float top = fmaxf(logits[2 * half], logits[2 * half + 1]), mass = 0;
    UNROLL for (int j = 1; j < 8; j++) top = fmaxf(top, fmaxf(logits[4 * j + 2 * half], logits[4 * j + 2 * half + 1]));
    UNROLL for (int bit = 1; bit < 4; bit *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, bit));
    top = top * scale > tops[half] + SLACK ? top * scale : tops[half];
    UNROLL for (int j = 0; j < 8; j++) {
      const float first = power_of_two(fmaf(logits[4 * j + 2 * half], scale, -top));
      const float second = power_of_two(fmaf(logits[4 * j + 2 * half + 1], scale, -top));
      mass += first + second, shares[2 * j + half] = to_bfloat16s(first, second);
    }
    const float decay = tops[half] == NO_LOGIT ? 1 : power_of_two(tops[half] - top);
    tops[half] = top;
    masses[half] = fmaf(masses[half], decay, mass);
    return decay;
  }

  // Ends a lane's segment. Returns its weight, and 1 / the sum of its shares.
  DEVICE float2 close(int half) {
    float mass = masses[half];
    UNROLL for (int bit = 1; bit < 4; bit *= 2) mass += __shfl_xor_sync(~0u, mass, bit);
    const float weight = tops[half] + __log2f(mass);
    tops[half] = NO_LOGIT;
    masses[half] = 0;
    return {weight, mass == 0 ? 0 : __fdividef(1, mass)};
  }
};

// A piece of a `Partial`, from 32 channels of a lane's sums.
DEVICE uint4 mean_piece(const float* sums, int half, int piece, float inverse) {
  const auto pair = [&](int j) {
    const float* two = &sums[piece * 16 + 4 * j + half * 2];
    return to_bfloat16s(two[0] * inverse, two[1] * inverse);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// A block's logits on their way from attention.cu to values.cu.
struct Logits {
  float4 fours[2][4][128];  // By a thread's two lanes

  DEVICE void write(const float (&logits)[32]) {
    UNROLL for (int i = 0; i < 8; i++) {
      const float* own = logits + i % 4 * 8 + i / 4 * 2;
      fours[i / 4][i % 4][threadIdx.x % 128] = {own[0], own[1], own[4], own[5]};
    }
  }

  // Those of one lane, into the places of the first.
  DEVICE void read(int half, float (&logits)[32]) const {
    UNROLL for (int i = 0; i < 4; i++) {
      const float4 four = fours[half][i][threadIdx.x % 128];
      logits[8 * i] = four.x, logits[8 * i + 1] = four.y, logits[8 * i + 4] = four.z, logits[8 * i + 5] = four.w;
    }
  }
};

// Whether a spread step of so many blocks, all rows together, has its values summed by values.cu.
DEVICE bool is_phased(int num_blocks) { return PHASED_BLOCKS && num_blocks <= PHASED_BLOCKS; }
