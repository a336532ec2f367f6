// A block of entries in shared memory, as the cache has them, and its decoding into the tensor cores' operands.
//
// Codes become float16s, which takes half the instructions of bfloat16s. Plain channels stay bfloat16s.
#pragma once

#include <cells.cuh>
#include <narrow.cuh>

// A *line* is an entry's codes, then its plain channels. An odd number of 16-byte chunks spreads lines over the banks.
constexpr int PLAIN_BYTES = 2 * (512 - CODED), LINE_BYTES = CODED + PLAIN_BYTES + 16;
constexpr int MOST_GROUPS = FP4 ? 32 : 512 / GROUP;

struct Stage {
  u8 lines[BLOCK][LINE_BYTES];
  u16 factors[MOST_GROUPS][BLOCK];  // Each group's scale, as a float16
};

// Neighbouring entries lie four lines apart, so that 64 bytes of each take different banks.
DEVICE int line_of(int entry) { return entry / 8 * 8 + entry % 8 / 2 + entry % 2 * 4; }

// Four threads share this. A negative cell gives a line of zeros.
template <bool IS_FP4>
DEVICE void copy_entry(const Source& source, Stage& stage, int entry, int cell) {
  constexpr int CODE_BYTES = IS_FP4 ? CODED / 2 : CODED;
  const int start = threadIdx.x % 4 * 16;
  u8* line = stage.lines[line_of(entry)] + start;
  const u8* codes = locate(source.codes, max(cell, 0), CODE_BYTES) + start;
  const u16* plain = locate(source.data, max(cell, 0), 512 - CODED) + start / 2;
  UNROLL for (int i = 0; i < CODE_BYTES; i += 64) copy_async<16>(line + i, codes + i, cell >= 0);
  UNROLL for (int i = 0; i < PLAIN_BYTES; i += 64) copy_async<16>(line + CODED + i, plain + i / 2, cell >= 0);
}

// A word's four e4m3 codes as float16s, exactly. Cards before Ada have no instruction for that, so the portable form
// moves the bits and then corrects the exponent. It reads the code for NaN as 480.
DEVICE uint2 decode_e4m3s(u32 word) {
  if constexpr (!PORTABLE) return e4m3s_to_float16s(word);
  constexpr u32 TWO_TO_8 = 0x5C005C00;
  return {multiply_float16s(extend_bytes<0>(word) << 7 & 0xBF80BF80, TWO_TO_8),
          multiply_float16s(extend_bytes<1>(word) << 7 & 0xBF80BF80, TWO_TO_8)};
}

// A quarter of an entry's scales, on their way to `factors`.
struct Scales {
  u32 words[2];

  template <bool IS_FP4>
  DEVICE void load(const Source& source, int cell) {
    const int quarter = threadIdx.x % 4;
    if constexpr (IS_FP4) {
      const uint2 two = cell < 0 ? uint2{} : reinterpret_cast<const uint2*>(locate(source.scales, cell, 32))[quarter];
      words[0] = two.x, words[1] = two.y;
    } else if constexpr (GROUP == 32) {
      words[0] = cell < 0 ? 0 : reinterpret_cast<const u32*>(locate(source.scales, cell, 16))[quarter];
    } else {  // One to a word, since they are not aligned.
      UNROLL for (int i = 0; i < 2; i++) {
        const int group = 2 * quarter + i;
        words[i] = cell >= 0 && group < CODED / 64 ? locate(source.scales, cell, CODED / 64)[group] : 0;
      }
    }
  }

  // FP4's make up for `widen_e2m1s`.
  template <bool IS_FP4>
  DEVICE void publish(Stage& stage, int entry) const {
    constexpr int COUNT = IS_FP4 ? 8 : 128 / GROUP;
    UNROLL for (int i = 0; i < COUNT; i++) {
      const u32 code = GROUP == 64 ? words[i] : words[i / 4] >> i % 4 * 8 & 255;
      constexpr u32 SIXTY_FOUR = 0x5400;
      const u32 factor =
          IS_FP4 ? multiply_float16s(decode_e4m3s(code).x, SIXTY_FOUR) : to_float16s(__uint_as_float(code << 23), 0);
      stage.factors[threadIdx.x % 4 * COUNT + i][entry] = factor;
    }
  }
};

// The e2m1 codes in the lower halves of a word's bytes, as the e4m3 codes of 1/64 of their values.
DEVICE u32 widen_e2m1s(u32 bytes) { return (bytes << 2 & 0x1C1C1C1C) | (bytes << 4 & 0x80808080); }

template <bool IS_PLAIN>
DEVICE void multiply(float (&sums)[4], const u32 (&left)[4], const u32* pairs) {
  IS_PLAIN ? warp_mma_bf16(sums, left, pairs[0], pairs[1]) : warp_mma_f16(sums, left, pairs[0], pairs[1]);
}

// One entry's part of a strip as keys: the 16 adjacent channels of this thread's quarter.
template <bool IS_FP4, bool IS_PLAIN>
DEVICE void decode_keys(const Stage& stage, int strip, int entry, u32 (&pairs)[8]) {
  const int channel = strip * 64 + threadIdx.x % 4 * 16;
  const u8* line = stage.lines[line_of(entry)];
  if constexpr (IS_PLAIN) {
    UNROLL for (int i = 0; i < 2; i++) {
      const uint4 four = reinterpret_cast<const uint4*>(line + 2 * channel - CODED)[i];
      const u32 words[] = {four.x, four.y, four.z, four.w};
      UNROLL for (int j = 0; j < 4; j++) pairs[4 * i + j] = words[j];
    }
    return;
  }
  u32 codes[4];
  if constexpr (IS_FP4) {
    const uint2 two = *reinterpret_cast<const uint2*>(line + channel / 2);
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 word = i < 2 ? two.x : two.y;
      codes[i] = __byte_perm(widen_e2m1s(word), widen_e2m1s(word >> 4), i % 2 ? 0x7362 : 0x5140);
    }
  } else {
    const uint4 four = *reinterpret_cast<const uint4*>(line + channel);
    codes[0] = four.x, codes[1] = four.y, codes[2] = four.z, codes[3] = four.w;
  }
  const u32 factor = stage.factors[channel / (IS_FP4 ? 16 : GROUP)][entry] * 0x10001;
  UNROLL for (int i = 0; i < 4; i++) {
    const uint2 two = decode_e4m3s(codes[i]);
    pairs[2 * i] = multiply_float16s(two.x, factor);
    pairs[2 * i + 1] = multiply_float16s(two.y, factor);
  }
}

// The 16 channels from `channel` on as values, in two sets of eight columns. pairs[set][n] has this thread's column of
// its two entries among the n-th eight. The sets are the even and the odd channels or, if plain, the two halves.
template <bool IS_FP4, bool IS_PLAIN>
DEVICE void decode_values(const Stage& stage, int channel, const u32 (&factors)[8], u32 (&pairs)[2][8]) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int first = 0; first < 8; first += 4) {
    const u8* line = stage.lines[line_of(8 * first + lane)];
    u32 words[4];
    if constexpr (IS_PLAIN) {
      UNROLL for (int set = 0; set < 2; set++) {
        load_turned_fragments(words, line + 2 * channel - CODED + 16 * set);
        UNROLL for (int i = 0; i < 4; i++) pairs[set][first + i] = words[i];
      }
      continue;
    }
    if constexpr (!IS_FP4) load_turned_fragments(words, line + channel);
    UNROLL for (int n = first; n < first + 4; n++) {
      const auto byte = [&](int i) { return stage.lines[line_of(8 * n + lane % 4 * 2 + i)][channel / 2 + lane / 4]; };
      u32 codes;  // The even channel of both entries, then the odd one
      if constexpr (IS_FP4) {
        const u32 both = byte(1) * 256 + byte(0);
        codes = widen_e2m1s(both | both << 12);
      } else {
        codes = __byte_perm(words[n - first], 0, 0x3120);
      }
      const uint2 two = decode_e4m3s(codes);
      pairs[0][n] = multiply_float16s(two.x, factors[n]);
      pairs[1][n] = multiply_float16s(two.y, factors[n]);
    }
  }
}
