// Reading and writing the entries of a stream.
#pragma once

#include "../simd/vector.h"

namespace lockstep::LEVEL {

// Converts `count` values of `size` bytes.
template <class Load>
[[gnu::always_inline]] inline void widen_values(const Byte* values, Index size, Index count, float* out,
                                                const Load& load_values) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, load_values(values + i * size));
  if (i == count) [[likely]]
    return;
  Byte tail[sizeof(Floats)] = {};
  std::memcpy(tail, values + i * size, (count - i) * size);
  store(out + i, count - i, load_values(tail));
}

// Calls visitor(bytes of a value, function that loads a vector) for the channels of a cache that are not FP8.
template <class Visitor>
inline void visit_values(const Paged& cache, const Visitor& visitor) {
  if (cache.format == Format::bf16) return visitor(2, [&](const Byte* p) { return load_bf16(p); });
  if (cache.format == Format::f16) return visitor(2, [&](const Byte* p) { return load_f16(p); });
  visitor(4, [&](const Byte* p) { return load(p); });
}

// Channels [first, first + count) of the entry in `cell`.
inline void read_entry(const Paged& cache, Index cell, Index first, Index count, float* out) {
  const Index num_codes = cache.codes.width();
  while (count > 0 && first < num_codes) {
    const Index size = std::min({count, num_codes - first, kCacheGroup - first % kCacheGroup});
    const Floats scale = from_e8m0(Words{} + cache.scales.at(cell)[first / kCacheGroup]) * kFp8Unit;
    widen_values(cache.codes.at(cell) + first, 1, size, out, [&](const Byte* p) { return load_fp8(p) * scale; });
    first += size, out += size, count -= size;
  }
  if (count == 0) return;
  visit_values(cache, [&](Index size, const auto& load_values) {
    widen_values(cache.data.at(cell) + (first - num_codes) * size, size, count, out, load_values);
  });
}

// Brings in what read_entry will read. With loads, because prefetches are dropped when they come this fast.
[[gnu::always_inline]] inline void touch_entry(const Paged& cache, Index cell, Index first, Index count) {
  const auto touch = [](const volatile Byte* bytes, Index from, Index to) {
    for (Index i = from; i < to; i += 64) static_cast<void>(+bytes[i]);
  };
  const Index num_codes = cache.codes.width(), size = cache.format == Format::f32 ? 4 : 2;
  if (num_codes > 0) touch(cache.codes.at(cell), first, std::min(first + count, num_codes));
  touch(cache.data.at(cell), std::max<Index>(first - num_codes, 0) * size, (first + count - num_codes) * size);
}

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

// Writes one group of FP8 channels, and returns its scale.
inline Byte quantize(const float* values, Index count, Byte* codes) {
  float amax = 1e-4f;
  for (Index i = 0; i < count; ++i) amax = std::max(amax, std::fabs(values[i]));
  const uint32_t bits = std::bit_cast<uint32_t>(amax);
  const uint32_t scale = (bits >> 23) - 8 + ((bits & 0x7FFFFF) > 0x600000);  // 448 is 1.75 * 2^8.
  const float inverse = std::bit_cast<float>((254 - scale) << 23);
  for (Index i = 0; i < count; ++i) codes[i] = Byte(narrow<4, 3, 0x7F>(values[i] * inverse));
  // load_fp8 reads NaN as a number, so the scale has to carry the fault to those who read this entry.
  return std::all_of(values, values + count, [](float x) { return std::isfinite(x); }) ? Byte(scale) : 255;
}

inline void write_entry(const Paged& cache, Index cell, const float* values) {
  const Index num_codes = cache.codes.width(), count = cache.width - num_codes;
  for (Index i = 0; i < num_codes; i += kCacheGroup) {
    const Index size = std::min(kCacheGroup, num_codes - i);
    cache.scales.at(cell)[i / kCacheGroup] = quantize(values + i, size, cache.codes.at(cell) + i);
  }
  values += num_codes;
  uint16_t* halves = reinterpret_cast<uint16_t*>(cache.data.at(cell));
  if (cache.format == Format::bf16)
    for (Index i = 0; i < count; ++i) halves[i] = uint16_t(narrow<8, 7, 0x7F80>(values[i]));
  else if (cache.format == Format::f16)
    for (Index i = 0; i < count; ++i) halves[i] = uint16_t(narrow<5, 10, 0x7C00>(values[i]));
  else
    std::copy_n(values, count, reinterpret_cast<float*>(cache.data.at(cell)));
}

}  // namespace lockstep::LEVEL
