// One decoder for each block type. It gives a lane's eight codes of a part, in the order of `input_of`, and the exact
// scale and offset of each of the part's spans. A weight is scale * code + offset.
//
// Constants: those of segment.cuh, TYPE (ggml's number), BLOCK_BYTES, TABLE_ENTRIES, SEGMENT_BYTES and
// STAGE_ALIGNMENT.
#pragma once

#include <segment.cuh>

enum {
  Q4_0 = 2,
  Q4_1,
  Q5_0 = 6,
  Q5_1,
  Q8_0,
  Q2_K = 10,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ2_XXS = 16,
  IQ2_XS,
  IQ3_XXS,
  IQ1_S,
  IQ4_NL,
  IQ3_S,
  IQ2_S,
  IQ4_XS,
  IQ1_M = 29,
  MXFP4 = 39,
};

constexpr u32 ONES = 0x01010101;
constexpr bool IS_ALIGNED = STAGE_ALIGNMENT % 4 == 0 && SEGMENT_BYTES % 4 == 0;  // Every segment starts a word.

// A segment of one row of weights, in shared memory.
struct Bytes {
  const u8* start;

  DEVICE u32 byte(int offset) const { return start[offset]; }
  DEVICE u32 pair(int offset) const { return *reinterpret_cast<const u16*>(start + offset); }
  DEVICE float half(int offset) const { return from_float16(pair(offset)); }
  // Word `index` of the field at `offset`, which is known when compiling and need not be aligned.
  DEVICE u32 word(int offset, int index = 0) const {
    const u8* near = start + offset % 4;
    const int skew = IS_ALIGNED ? offset % 4 : shared_address(near) % 4;
    const u32* words = reinterpret_cast<const u32*>(near - skew) + offset / 4 + index;
    if (IS_ALIGNED && offset % 4 == 0) return words[0];
    return join_words(words[0], words[1], 8 * skew);
  }
};

struct Decoded {
  uint2 codes;
  float scales[2];
  float offsets[2];
};

// factor * (byte i of `word` - BIAS), exactly, and without the slow unit that converts bytes.
template <int BIAS = 0>
DEVICE float times_byte(float factor, u32 word, int i) {
  const float raised = __uint_as_float(pick_bytes(word, in_register(__float_as_uint(0x1p15f)), 0x7404 | i << 4));
  return fmaf(raised, factor, factor * -(0x1p15f + BIAS));
}

// In each byte of `word`, the BITS bits from `from` upwards, moved to `to`.
template <int BITS>
DEVICE u32 field(u32 word, int from, int to = 0) {
  return (from > to ? word >> (from - to) : word << (to - from)) & ((1 << BITS) - 1 << to) * ONES;
}

// Codes in the top bits of their bytes, less half of their range. Their scale must shrink to match.
DEVICE u32 centred(u32 word) { return word ^ 128 * ONES; }

// The four lowest bits, one in each byte.
DEVICE u32 spread_bits(u32 bits) { return (bits & 15) * 0x00204081 & ONES; }

// Each nibble of `word`, replaced by that one of the 16 bytes in `values`.
DEVICE uint2 look_up(u32 word, uint4 values) {
  const auto four = [&](u32 places, u32 sides) {
    return pick_bytes(pick_bytes(in_register(values.x), values.y, places),
                      pick_bytes(in_register(values.z), values.w, places), sides);
  };
  const u32 places = word & 0x77777777;
  const u32 sides = word >> 1 & 0x44444444 | 0x32103210;
  return {four(places, sides), four(places >> 16, sides >> 16)};
}

DEVICE uint2 iq4_codes(u32 word) { return look_up(word, {0xBFAD9881, 0xF6EADDCF, 0x26190D01, 0x71594535}); }

DEVICE Decoded decode_small_block(Bytes bytes, int at, int t) {
  if constexpr (TYPE == Q8_0) return {{bytes.word(at + 2, 2 * t), bytes.word(at + 6, 2 * t)}, {bytes.half(at)}};
  const u32 word = bytes.word(at + BLOCK_BYTES - 16, t);
  if constexpr (TYPE == IQ4_NL) return {iq4_codes(word), {bytes.half(at)}};
  if constexpr (TYPE == MXFP4) {
    // The values are doubled, so the scale is 2^(exponent - 128). The two smallest are subnormal.
    const int exponent = bytes.byte(at);
    const float scale = __uint_as_float(max((exponent - 1) * (1 << 23), (exponent + 1) * (1 << 21)));
    return {look_up(word, {0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC}), {scale}};
  }
  constexpr int BITS = TYPE == Q5_0 || TYPE == Q5_1 ? 5 : 4;
  constexpr int SHIFT = HAS_OFFSETS ? 0 : 8 - BITS;
  const auto codes = [&](int half) {
    u32 bits = field<4>(word, 4 * half, SHIFT);
    if constexpr (BITS == 5) bits |= spread_bits(bytes.word(at + BLOCK_BYTES - 20) >> 4 * t >> 16 * half) << 4 + SHIFT;
    return HAS_OFFSETS ? bits : centred(bits);
  };
  return {{codes(0), codes(1)}, {bytes.half(at) * (1.f / (1 << SHIFT))}, {HAS_OFFSETS ? bytes.half(at + 2) : 0.f}};
}

DEVICE Decoded decode_k_block(Bytes bytes, int part, int t) {
  Decoded decoded;
  u32 codes[2];
  UNROLL for (int half = 0; half < 2; half++) {
    const int span = 2 * part + half;
    const auto word = [&](int offset) { return bytes.word(offset + 16 * half, t); };
    const auto two_bits = [&](int offset, int to) { return field<2>(word(offset + part / 4 * 32), part % 4 * 2, to); };
    if constexpr (TYPE == Q2_K) {
      // Shifting is left to the scale, but for the top bits, which would be a sign.
      const int shift = part % 4 == 3 ? 0 : part % 4 * 2;
      const u32 factors = bytes.word(span / 4 * 4);
      codes[half] = two_bits(16, shift);
      decoded.scales[half] = times_byte(bytes.half(80) * (1.f / (1 << shift)), field<4>(factors, 0), span % 4);
      decoded.offsets[half] = times_byte(-bytes.half(82), field<4>(factors, 4), span % 4);
    } else if constexpr (TYPE == Q3_K) {
      const u32 low = field<4>(bytes.word(96 + span / 4 % 2 * 4), span / 8 * 4);
      const u32 high = field<2>(bytes.word(104), span / 4 * 2, 4);
      codes[half] = centred(two_bits(32, 5) | field<1>(word(0), part, 7));
      decoded.scales[half] = times_byte<32>(bytes.half(108) * 0x1p-5f, low | high, span % 4);
    } else if constexpr (TYPE == Q6_K) {
      codes[half] = centred(field<4>(word(part / 4 * 64 + part % 2 * 32), part % 4 / 2 * 4, 2) | two_bits(128, 6));
      const u32 levels = bytes.word(192 + span / 4 * 4) ^ 128 * ONES;
      decoded.scales[half] = times_byte<128>(bytes.half(208) * 0x1p-2f, levels, span % 4);
    } else {
      // Scales and offsets have six bits. Those of the last four parts lie in what the first four leave over.
      const auto six_bits = [&](int which) {
        const u32 own = bytes.word(4 + 4 * which);
        return part < 4 ? field<6>(own, 0) : field<4>(bytes.word(12), 4 * which) | field<2>(own, 6, 4);
      };
      codes[half] = field<4>(word(BLOCK_BYTES - 128 + part / 2 * 32), part % 2 * 4);
      if constexpr (TYPE == Q5_K) codes[half] |= field<1>(word(16), part, 4);
      decoded.scales[half] = times_byte(bytes.half(0), six_bits(0), part % 4);
      decoded.offsets[half] = times_byte(-bytes.half(2), six_bits(1), part % 4);
    }
  }
  decoded.codes = {codes[0], codes[1]};
  return decoded;
}

// The IQ types, whose table formats.py makes. `signs` has a nibble for each weight, which is 4 if that is negative.

DEVICE uint2 pick_octet(u32 places, u32 low, u32 high) {
  return {pick_bytes(in_register(low), high, places), pick_bytes(in_register(low), high, places >> 16)};
}

// 8, 25 or 43, with a sign.
DEVICE uint2 iq2_codes(u32 levels, u32 signs) { return pick_octet(levels | signs, 0x002B1908, 0x00D5E7F8); }

// In eighths: -1, 0 or 1, and then an eighth more or less.
DEVICE uint2 iq1_codes(u32 levels, u32 is_lowered) {
  return pick_octet(levels + is_lowered * 0x44444444, 0x000901F9, 0x0007FFF7);
}

// No magnitude is 0, so negating one carries nothing into the next.
DEVICE uint2 iq3_codes(u32 first, u32 second, u32 signs) {
  const u32 places = signs | 0x32103210;
  return {pick_bytes(first, ~first + ONES, places), pick_bytes(second, ~second + ONES, places >> 16)};
}

DEVICE float odd_scale(float unit, u32 level) { return unit * float(int(2 * level + 1)); }

DEVICE Decoded decode_iq_block(Bytes bytes, const u32* table, int part, int t) {
  const u32* signs = table + TABLE_ENTRIES;
  const auto two_scales = [&](uint2 codes, u32 levels) {
    const float unit = bytes.half(0) * 0.125f;
    return Decoded{codes, {odd_scale(unit, levels & 15), odd_scale(unit, levels >> 4)}};
  };
  if constexpr (TYPE == IQ2_XXS) {
    const u32 signs_and_level = bytes.word(6 + 8 * part);
    const uint2 codes = iq2_codes(table[bytes.byte(2 + 8 * part + t)], signs[signs_and_level >> 7 * t & 127]);
    return {codes, {odd_scale(bytes.half(0) * 0.125f, signs_and_level >> 28)}};
  } else if constexpr (TYPE == IQ2_XS) {
    const u32 bits = bytes.pair(2 + 8 * part + 2 * t);
    return two_scales(iq2_codes(table[bits & 511], signs[bits >> 9]), bytes.byte(66 + part));
  } else if constexpr (TYPE == IQ2_S) {
    const u32 entry = bytes.byte(2 + 4 * part + t) | (bytes.byte(66 + part) >> 2 * t & 3) << 8;
    return two_scales(iq2_codes(table[entry], signs[bytes.byte(34 + 4 * part + t)]), bytes.byte(74 + part));
  } else if constexpr (TYPE == IQ3_XXS) {
    const auto entry = [&](int i) { return table[bytes.byte(2 + 8 * part + 2 * t + i)]; };
    const u32 signs_and_level = bytes.word(66 + 4 * part);
    const uint2 codes = iq3_codes(entry(0), entry(1), signs[signs_and_level >> 7 * t & 127]);
    return {codes, {odd_scale(bytes.half(0) * 0.25f, signs_and_level >> 28)}};
  } else if constexpr (TYPE == IQ3_S) {
    const u32 ninth_bits = bytes.byte(66 + part) >> 2 * t;
    const auto entry = [&](int i) { return table[bytes.byte(2 + 8 * part + 2 * t + i) | (ninth_bits >> i & 1) << 8]; };
    const uint2 codes = iq3_codes(entry(0), entry(1), signs[bytes.byte(74 + 4 * part + t)]);
    return {codes, {odd_scale(bytes.half(0), bytes.byte(106 + part / 2) >> part % 2 * 4 & 15)}};
  } else if constexpr (TYPE == IQ1_S) {
    const u32 bits = bytes.pair(34 + 2 * part);
    const u32 entry = bytes.byte(2 + 4 * part + t) | (bits >> 3 * t & 7) << 8;
    return {iq1_codes(table[entry], bits >> 15), {odd_scale(bytes.half(0) * 0.125f, bits >> 12 & 7)}};
  } else if constexpr (TYPE == IQ1_M) {
    // The block's float16 is spread over the top nibbles of the four pairs of bytes that hold its levels.
    u32 base = 0;
    UNROLL for (int i = 0; i < 4; i++) base |= bytes.pair(48 + 2 * i) >> 12 << 4 * i;
    const float unit = from_float16(base) * 0.125f;
    const u32 bits = bytes.pair(32 + 2 * part) >> 4 * t;
    const u32 levels = bytes.pair(48 + part / 2 * 2) >> part % 2 * 6;
    const uint2 codes = iq1_codes(table[bytes.byte(4 * part + t) | (bits & 7) << 8], bits >> 3 & 1);
    return {codes, {odd_scale(unit, levels & 7), odd_scale(unit, levels >> 3 & 7)}};
  } else {
    const int level = (bytes.word(4) >> 4 * part & 15) | (bytes.pair(2) >> 2 * part & 3) << 4;
    return {iq4_codes(bytes.word(8 + 16 * part, t)), {bytes.half(0) * float(level - 32)}};
  }
}

// For lane t of a quad. `part` must be known when compiling.
DEVICE Decoded decode_part(Bytes bytes, const u32* table, int part, int t) {
  if constexpr (TYPE <= Q8_0 || TYPE == IQ4_NL || TYPE == MXFP4)
    return decode_small_block(bytes, part * BLOCK_BYTES, t);
  else if constexpr (TYPE <= Q6_K)
    return decode_k_block(bytes, part, t);
  else
    return decode_iq_block(bytes, table, part, t);
}
