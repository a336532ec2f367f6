// How a row's attention is cut into segments, and how they are merged. attention.py explains the constants.
#pragma once

#include <common.cuh>

constexpr int BLOCK = 64;  // Entries
constexpr int WINDOW_BLOCKS = (WINDOW + WINDOW_RUN + BLOCK - 1) / BLOCK;
constexpr int OCTETS = (HEADS + 7) / 8;
constexpr float NO_LOGIT = -1e30f;  // The largest of no logits. Being finite, it needs no special case.

// Besides the window's.
DEVICE int count_entries(int position) {
  const int visible = STRIDE ? (position + 1) / max(STRIDE, 1) : 0;
  return SELECTED ? min(visible, SELECTED) : visible;
}

DEVICE int count_blocks(int position) { return max(WINDOW_BLOCKS + (count_entries(position) + BLOCK - 1) / BLOCK, 1); }

// A window is the first segment, and the others are equally long. Rows in one *span* of positions are cut alike.
struct Cuts {
  int length = BASE_BLOCKS;

  DEVICE explicit Cuts(int position) {
    const int num_blocks = count_blocks(position | SPAN - 1) - WINDOW_BLOCKS;
    for (int root = 1; GROWTH * root * root <= num_blocks; root++) length++;
    length = max(length, (num_blocks + MOST_CUTS - 1) / MOST_CUTS);
  }

  // In blocks.
  DEVICE int start_of(int segment) const {
    return WINDOW && segment ? WINDOW_BLOCKS + (segment - 1) * length : segment * length;
  }
  // How many segments start before this block.
  DEVICE int count_before(int block) const {
    return block <= 0 ? 0 : (WINDOW > 0) + (max(block - WINDOW_BLOCKS, 0) + length - 1) / length;
  }
};

// The attention of eight heads to each segment alone, for one side. The means are bfloat16s in the order of the tensor
// cores' results: piece [c][4 h + t] holds head h's pairs of channels that start at 32 c + 2 t + 0, 8, 16 and 24.
struct alignas(128) Partial {
  uint4 means[MAX_SEGMENTS][8][32];
  float weights[MAX_SEGMENTS][8];  // log2 of the sum of exp2(logit)
};

// The weighted mean of segments, from the last to the first, for PIECES pieces. An empty segment changes no bit.
template <int PIECES>
struct Merger {
  float top, mass = 1, sums[PIECES][8] = {};

  DEVICE Merger(const float* sinks, int head) : top(sinks ? sinks[head] * 1.44269504f : NO_LOGIT) {}

  DEVICE void add(float weight, const uint4 (&means)[PIECES]) {
    const float new_top = fmaxf(top, weight), decay = power_of_two(top - new_top),
                share = power_of_two(weight - new_top);
    top = new_top, mass = fmaf(mass, decay, share);
    UNROLL for (int i = 0; i < PIECES; i++) {
      const u32 pairs[] = {means[i].x, means[i].y, means[i].z, means[i].w};
      UNROLL for (int j = 0; j < 8; j++) {
        const float mean = __uint_as_float(j % 2 ? pairs[j / 2] & 0xFFFF0000 : pairs[j / 2] << 16);
        sums[i][j] = fmaf(mean, share, sums[i][j] * decay);
      }
    }
  }

  // The four threads of a quad trade pairs, so that piece p holds channels 8 p to 8 p + 7.
  DEVICE void write(uint4* pieces, bool wanted) {
    const float inverse = __fdividef(1, mass);
    UNROLL for (int i = 0; i < PIECES; i++) {
      u32 pairs[4];
      UNROLL for (int j = 0; j < 4; j++)  // Adding 0 turns -0 into 0, as an empty segment may have done.
          pairs[j] = to_bfloat16s(fmaf(sums[i][2 * j], inverse, 0), fmaf(sums[i][2 * j + 1], inverse, 0));
      UNROLL for (int bit = 1; bit < 4; bit *= 2) {
        UNROLL for (int j = 0; j < 4; j++) {
          if (j & bit) continue;
          const bool upper = threadIdx.x & bit;
          const u32 taken = __shfl_xor_sync(~0u, upper ? pairs[j] : pairs[j + bit], bit);
          pairs[j] = upper ? taken : pairs[j], pairs[j + bit] = upper ? pairs[j + bit] : taken;
        }
      }
      if (wanted) pieces[4 * i] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
};
