// Reading and writing the entries of a stream.
#pragma once

#include "rounding.h"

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

// Calls visitor(bytes of a value, function that loads a vector) for the channels of a cache that are not rounded.
template <class Visitor>
inline void visit_values(const Paged& cache, const Visitor& visitor) {
  if (cache.format == Format::bf16) return visitor(2, [&](const Byte* p) { return load_bf16(p); });
  if (cache.format == Format::f16) return visitor(2, [&](const Byte* p) { return load_f16(p); });
  visitor(4, [&](const Byte* p) { return load(p); });
}

// FP8 codes under one scale.
inline void decode_fp8(const Byte* codes, Byte scale_byte, Index count, float* out) {
  const Floats scale = from_e8m0(Words{} + scale_byte) * kFp8Unit;
  widen_values(codes, 1, count, out, [&](const Byte* p) { return load_fp8(p) * scale; });
}

inline void read_fp4_entry(const Paged& cache, Index cell, Index first, Index count, float* out) {
  const Index group = cache.coding.group, end = first + count;
  const Byte *pairs = cache.codes.at(cell), *scales = cache.scales.at(cell);
  for (Index index = first / group, start = index * group; start < end; ++index, start += group) {
    if (start >= first && start + group <= end) [[likely]] {
      decode_fp4(cache.coding, pairs + start / 2, scales[index], out + start - first);
      continue;
    }
    float values[64];
    decode_fp4(cache.coding, pairs + start / 2, scales[index], values);
    for (Index i = std::max(start, first); i < std::min(start + group, end); ++i) out[i - first] = values[i - start];
  }
}

// Channels [first, first + count) of the entry in `cell`.
inline void read_entry(const Paged& cache, Index cell, Index first, Index count, float* out) {
  if (cache.coding.fp4) return read_fp4_entry(cache, cell, first, count, out);
  const Index num_codes = cache.coding.width, group = cache.coding.group;
  const int group_bits = std::countr_zero(uint64_t(group));
  while (count > 0 && first < num_codes) {
    const Index size = std::min({count, num_codes - first, group - (first & (group - 1))});
    decode_fp8(cache.codes.at(cell) + first, cache.scales.at(cell)[first >> group_bits], size, out);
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
  if (cache.coding.fp4) return touch(cache.codes.at(cell), first / 2, (first + count) / 2);
  const Index num_codes = cache.coding.width, size = cache.format == Format::f32 ? 4 : 2;
  if (num_codes > 0) touch(cache.codes.at(cell), first, std::min(first + count, num_codes));
  touch(cache.data.at(cell), std::max<Index>(first - num_codes, 0) * size, (first + count - num_codes) * size);
}

inline void write_entry(const Paged& cache, Index cell, const float* values) {
  const Coding& coding = cache.coding;
  const Index num_codes = coding.width, count = cache.width - num_codes;
  float spread[128];
  if (coding.hadamard) {
    hadamard(values, num_codes, spread);
    values = spread;
  }
  for (Index i = 0; i < num_codes; i += coding.group) {
    Byte* codes = cache.codes.at(cell);
    Byte& scale = cache.scales.at(cell)[i / coding.group];
    if (coding.fp4)
      scale = encode_fp4(coding, values + i, codes + i / 2);
    else
      scale = encode_fp8(values + i, std::min(coding.group, num_codes - i), codes + i);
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
