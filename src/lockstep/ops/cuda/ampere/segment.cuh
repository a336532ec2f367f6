// A *segment* is 256 inputs of a row, in eight *parts* of 32. Four adjacent lanes, a *quad*, share each part, and each
// of them has eight of its inputs. This is how rounded inputs lie, so that they meet the weights as those are decoded.
//
// Constants: ORDER, SPANS (the scales of a part's weights: 1 or 2), HAS_OFFSETS.
#pragma once

#include <ampere.cuh>

constexpr int PARTS = 8;

enum { HALVES, OCTETS, NIBBLES };  // As formats.py numbers them.

// The i-th of the inputs that lane t of a quad has.
DEVICE int input_of(int t, int i) {
  if constexpr (ORDER == HALVES) return i / 4 * 16 + 4 * t + i % 4;
  if constexpr (ORDER == OCTETS) return 8 * t + i;
  if constexpr (ORDER == NIBBLES) return i % 2 * 16 + 4 * t + i / 2;
}

// Past the end of a row it holds zeros.
struct alignas(16) RoundedSegment {
  uint2 codes[PARTS / 2][4][2];                   // [part / 2][lane][part % 2]
  float factors[1 + HAS_OFFSETS * SPANS][PARTS];  // Each part's scale, and then the sum of each span's codes.
};
