// How each weight format is read from a line of a panel.
//
// `value(units, j)` gives the j-th value of the units of kLanes columns. The weight is that, times `scale` if any.
#pragma once

#include "../simd/vector.h"

namespace lockstep::LEVEL {

template <Format F>
struct Reader {
  static constexpr int kUnitBytes = unit_of(F).bytes, kDepth = unit_of(F).depth, kScaleBytes = unit_of(F).scale_bytes;
  static constexpr bool kScalesSums = false;  // A product sums each block's values, and scales the sum.

  static Floats multiply_add(Floats input, Floats weights, Floats sums) { return fma(input, weights, sums); }
};

struct F32 : Reader<Format::f32> {
  static Floats value(const Byte* units, int) { return load(units); }
};

struct Bf16 : Reader<Format::bf16> {
  static Floats half(Words pairs, int j) { return Floats(j == 0 ? pairs << 16 : pairs & 0xFFFF0000); }
  static Floats value(const Byte* units, int j) { return half(Words(load(units)), j); }
};

struct F16 : Reader<Format::f16> {
  static Floats value(const Byte* units, int) { return load_f16(units); }
};

struct Fp8 : Reader<Format::fp8> {
  static constexpr bool kScalesSums = true;
  static Floats value(const Byte* units, int) { return load_fp8(units); }
  static Floats scale(const Byte* scales) { return load(scales) * kFp8Unit; }
};

// What `widen` makes of FP8: float32 values under the same scales.
struct WideFp8 : Fp8 {
  static constexpr int kUnitBytes = 4;
  static Floats value(const Byte* units, int) { return load(units); }
};

struct Mxfp4 : Reader<Format::mxfp4> {
  static Floats value(const Byte* units, int j) { return from_fp4(Words(load(units)) >> 4 * j); }
  static Floats scale(const Byte* scales) { return from_e8m0(load_bytes(scales)); }
};

// A code is read in the top byte of its word, which takes fewer instructions than extending its sign.
struct Int8 : Reader<Format::int8> {
  static Floats value(const Byte* units, int j) {
    return __builtin_convertvector(Ints(Words(load(units)) << (24 - 8 * j) & 0xFF000000), Floats);
  }
  static Floats scale(const Byte* scales) { return load_bf16(scales) * 0x1p-24f; }
};

template <class Visitor>
inline void visit(Format format, const Visitor& visitor) {
  switch (format) {
    case Format::f32:
      return visitor(F32{});
    case Format::bf16:
      return visitor(Bf16{});
    case Format::f16:
      return visitor(F16{});
    case Format::fp8:
      return visitor(Fp8{});
    case Format::mxfp4:
      return visitor(Mxfp4{});
    case Format::int8:
      return visitor(Int8{});
  }
}

}  // namespace lockstep::LEVEL
