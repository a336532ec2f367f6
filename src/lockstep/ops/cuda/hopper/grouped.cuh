// How a row's grouped-query attention is cut into segments, and how they are merged. grouped.py explains the constants.
#pragma once

#include <common.cuh>

constexpr int BLOCK = 128, WIDTH = 128;  // Entries, and the channels of a head
constexpr float NO_LOGIT = -1e30f;       // The largest of no logits. Being finite, it needs no special case.

// Segments are one block long up to block 8, and double in length each time the index quadruples. Each tier is a line,
// and the schedule is their envelope.
DEVICE int first_block(int segment) {
  int block = segment;
  UNROLL for (int tier = 1; tier < TIERS; tier++) block = max(block, (segment + 4 - (4 << tier)) * (1 << tier));
  return block;
}

DEVICE int count_segments(int position) {
  const int last_block = position / BLOCK;
  int last = last_block;
  UNROLL for (int tier = 1; tier < TIERS; tier++) last = min(last, (4 << tier) - 4 + (last_block >> tier));
  return last + 1;
}

// A softmax over some entries, without its weighted values.
struct alignas(8) Softmax {
  float top = NO_LOGIT, mass = 0;  // A logit near the largest, and the sum of exp2(logit - top)
};

// Adds a segment to the `total` of those before it. An empty segment changes no bit of the result.
struct Merge {
  float decay, share;

  DEVICE Merge(Softmax& total, Softmax segment) {
    const float top = fmaxf(total.top, segment.top);
    decay = power_of_two(total.top - top), share = power_of_two(segment.top - top);
    total = {top, (*this)(total.mass, segment.mass)};
  }
  DEVICE float operator()(float total, float segment) const { return fmaf(segment, share, total * decay); }
};

// Two channels of the result. Adding 0 turns -0 into 0, as an empty segment may have done.
DEVICE u32 finished(float first, float second, Softmax total) {
  const float inverse = reciprocal(total.mass);
  return to_bfloat16s(fmaf(first, inverse, 0), fmaf(second, inverse, 0));
}

// The results of segments that run in parallel.
struct Partials {
  Softmax* softmaxes;  // [rows, HEADS, MAX_SEGMENTS]
  float* sums;         // [rows, HEADS, MAX_SEGMENTS, WIDTH]
};
