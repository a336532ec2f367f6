// Rounding values to narrower formats, alone or in groups that share a scale. `Paged` in types.py has the rules.
#pragma once

#include "../simd/vector.h"

namespace lockstep::LEVEL {

// The bits of the nearest number in a narrower format, ties to even. Past the largest, that is the code `Overflow`.
template <int ExponentBits, int MantissaBits, uint32_t Overflow>
inline uint32_t narrow(float x) {
  constexpr uint32_t kDropped = 23 - MantissaBits, kRebias = 128 - (1 << (ExponentBits - 1));
  constexpr uint32_t kSign = 1 << (ExponentBits + MantissaBits);
  constexpr uint32_t kAligner = (kRebias + 1 + kDropped) << 23;  // A float whose ulp is the subnormals' spacing.
  const uint32_t bits = std::bit_cast<uint32_t>(x), magnitude = bits & 0x7FFFFFFF;
  const uint32_t half = (1 << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
  uint32_t code = std::min((magnitude - (kRebias << 23) + half) >> kDropped, Overflow);
  if (kRebias > 0 && magnitude < (kRebias + 1) << 23)
    code = std::bit_cast<uint32_t>(std::fabs(x) + std::bit_cast<float>(kAligner)) - kAligner;
  return (magnitude > 0x7F800000 ? kSign - 1 : code) | (bits >> 31 ? kSign : 0);
}

inline float largest_size(const float* values, Index count, float least) {
  for (Index i = 0; i < count; ++i) least = std::max(least, std::fabs(values[i]));
  return least;
}

inline bool are_finite(const float* values, Index count) {
  return std::all_of(values, values + count, [](float x) { return std::isfinite(x); });
}

// Writes one group of FP8 channels, and returns its scale.
inline Byte encode_fp8(const float* values, Index count, Byte* codes) {
  const uint32_t bits = std::bit_cast<uint32_t>(largest_size(values, count, 1e-4f));
  const uint32_t scale = (bits >> 23) - 8 + ((bits & 0x7FFFFF) > 0x600000);  // 448 is 1.75 * 2^8.
  const float inverse = std::bit_cast<float>((254 - scale) << 23);
  for (Index i = 0; i < count; ++i) codes[i] = Byte(narrow<4, 3, 0x7F>(values[i] * inverse));
  // load_fp8 reads NaN as a number, so the scale has to carry the fault to those who read this entry.
  return are_finite(values, count) ? Byte(scale) : 255;
}

// `values` times the orthonormal Hadamard matrix, by butterflies of rising distance.
inline void hadamard(const float* values, Index width, float* out) {
  std::copy_n(values, width, out);
  for (Index distance = 1; distance < width; distance *= 2) {
    for (Index start = 0; start < width; start += 2 * distance) {
      for (Index i = start; i < start + distance; ++i) {
        const float first = out[i], second = out[i + distance];
        out[i] = first + second;
        out[i + distance] = first - second;
      }
    }
  }
  const float scale = float(1 / std::sqrt(double(width)));
  for (Index i = 0; i < width; ++i) out[i] *= scale;
}

// The value of a group's scale.
inline float scale_of(const Coding& coding, Byte scale) {
  if (!coding.fp8_scales) return from_e8m0(Words{} + scale)[0];
  if (scale >= 0x7F) return std::numeric_limits<float>::quiet_NaN();
  return scale < 8 ? scale * 0x1p-9f : std::bit_cast<float>((scale + (120u << 3)) << 20);
}

inline Byte fp4_scale(const Coding& coding, const float* values) {
  if (!are_finite(values, coding.group)) return coding.fp8_scales ? 0x7F : 255;
  const float amax = largest_size(values, coding.group, 6 * 0x1p-126f);
  if (coding.fp8_scales) return Byte(narrow<4, 3, 0x7E>(std::max(amax / 6, 0x1p-9f)));
  const uint32_t bits = std::bit_cast<uint32_t>(amax);
  return Byte((bits >> 23) - 2 + ((bits & 0x7FFFFF) > 0x400000));  // 6 is 1.5 * 2^2.
}

// A code counts the midpoints that its value has passed. Their products with a scale are exact.
inline Byte fp4_code(float value, float scale) {
  const float size = std::fabs(value);
  const int passed = (size > .25f * scale) + (size >= .75f * scale) + (size > 1.25f * scale) + (size >= 1.75f * scale) +
                     (size > 2.5f * scale) + (size >= 3.5f * scale) + (size > 5 * scale);
  return Byte(passed | std::signbit(value) << 3);
}

// Writes one group of FP4 channels, and returns its scale.
inline Byte encode_fp4(const Coding& coding, const float* values, Byte* pairs) {
  const Byte scale_byte = fp4_scale(coding, values);
  const float scale = scale_of(coding, scale_byte);
  for (Index i = 0; i < coding.group; i += 2)
    pairs[i / 2] = Byte(fp4_code(values[i], scale) | fp4_code(values[i + 1], scale) << 4);
  return scale_byte;
}

// The values of kLanes codes.
inline Floats load_fp4(const Byte* pairs) {
  uint32_t words[2] = {};
  std::memcpy(words, pairs, kLanes / 2);
  const Ints lanes = lane_indices();
  return from_fp4((lanes < 8 ? Words{} + words[0] : Words{} + words[1]) >> Words(lanes % 8 * 4));
}

// Reads one group of FP4 channels.
inline void decode_fp4(const Coding& coding, const Byte* pairs, Byte scale_byte, float* out) {
  const float scale = scale_of(coding, scale_byte);
  for (Index i = 0; i < coding.group; i += kLanes) store(out + i, load_fp4(pairs + i / 2) * scale);
}

// `values` as they would come back from an FP4 cache.
inline void round_to_fp4(const Coding& coding, const float* values, float* out) {
  for (Index i = 0; i < coding.width; i += coding.group) {
    Byte pairs[32];
    decode_fp4(coding, pairs, encode_fp4(coding, values + i, pairs), out + i);
  }
}

}  // namespace lockstep::LEVEL
