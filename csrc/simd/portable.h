// All that a SIMD level must define, in plain C++. Arithmetic and comparisons come with the vector types.
#pragma once

namespace lockstep::portable {

constexpr int kLanes = 4;

// The sums that a matrix tile keeps in registers: up to kTileRows rows, by tile_vectors(rows) vectors of columns.
constexpr int kTileRows = 2;
constexpr int tile_vectors(int) { return 4; }

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

inline Floats splat(float x) { return Floats{x, x, x, x}; }

// Rounds twice here, because the processors that need this level may only emulate a fused multiply-add.
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

inline bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

inline Words load_bytes(const Byte* p) { return Words{p[0], p[1], p[2], p[3]}; }

inline Words load_halves(const Byte* p) {
  uint16_t halves[kLanes];
  std::memcpy(halves, p, sizeof halves);
  return Words{halves[0], halves[1], halves[2], halves[3]};
}

// The float16 in the low half of each lane.
inline Floats from_f16(Words halves) {
  const Words magnitudes = (halves & 0x7FFF) << 13;
  const Words finite = Words(Floats(magnitudes) * 0x1p112f);
  return Floats((magnitudes >= (0x7C00 << 13) ? magnitudes | 0x7F800000 : finite) | (halves & 0x8000) << 16);
}

inline Floats load_f16(const Byte* p) { return from_f16(load_halves(p)); }
inline Floats load_bf16(const Byte* p) { return Floats(load_halves(p) << 16); }

// E4M3 values divided by 256, which is what their bits mean in the fields of a float16. NaN reads as 480.
inline Floats load_fp8(const Byte* p) {
  const Words codes = load_bytes(p);
  return from_f16((codes & 0x80) << 8 | (codes & 0x7F) << 7);
}

// The E2M1 value in the low four bits of each lane. The other bits are ignored.
inline Floats from_fp4(Words codes) {
  static constexpr float values[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
  codes &= 15;
  return Floats{values[codes[0]], values[codes[1]], values[codes[2]], values[codes[3]]};
}

inline void transpose(Floats (&v)[kLanes]) {
  const Floats a = v[0], b = v[1], c = v[2], d = v[3];
  UNROLL for (int i = 0; i < kLanes; ++i) v[i] = Floats{a[i], b[i], c[i], d[i]};
}

// The rest is for kernels/blocks.h.
constexpr int kSliceRows = 2;               // The most rows of a tile.
constexpr bool kSpecializesBlocks = false;  // Whether unrolled decoders and kernels for one row are worth compiling.

// What `add_quads` needs added to signed codes of 7 bits and of 8.
constexpr int kNarrowBias = 0;
constexpr int kWideBias = 0;

// A multiply-add that rounds once at every level. The product is exact in float64. If the sum is not, it is given an
// odd last bit, so that rounding it again is as good as rounding once.
[[gnu::noinline]] inline Floats fused(Floats a, Floats b, Floats c) {
  Floats result{};
  for (int i = 0; i < kLanes; ++i) {
    const double product = double(a[i]) * b[i];
    const double total = product + c[i];
    const double added = total - product;
    const double error = (product - (total - added)) + (c[i] - added);
    uint64_t bits = std::bit_cast<uint64_t>(total);
    if (error < 0 || error > 0) bits = (bits - ((error < 0) == (total < 0) ? 0 : 1)) | 1;
    result[i] = float(std::bit_cast<double>(bits));
  }
  return result;
}

// Replaces each byte, which is below 16, by that byte of `table`. Each 16 bytes of a wider vector have a table.
[[gnu::noinline]] inline Words look_up_bytes(Words table, Words indices) {
  using Bytes = Byte __attribute__((vector_size(16)));
  Bytes values{};
  for (int i = 0; i < 16; ++i) values[i] = Bytes(table)[Bytes(indices)[i]];
  return Words(values);
}

// Replaces each 16-bit half of a lane by that entry of `table`.
template <int Entries>
inline Words look_up_pairs(const uint16_t* table, Words indices) {
  Words pairs{};
  UNROLL for (int i = 0; i < kLanes; ++i) pairs[i] = table[indices[i] & 0xFFFF] | table[indices[i] >> 16] << 16;
  return pairs;
}

// Adds the products of the four bytes of each lane. Codes are Wide if they need all 8 bits.
template <bool Wide>
inline Ints add_quads(Words codes, Ints inputs, Ints sums) {
  using Halves = int16_t __attribute__((vector_size(16)));
  const Halves even = (Halves(codes << 8) >> 8) * (Halves(Words(inputs) << 8) >> 8);
  const Halves odd = (Halves(codes) >> 8) * (Halves(inputs) >> 8);
  const Words both = Words(even + odd);  // An input is never -128, so this fits.
  return sums + (Ints(both << 16) >> 16) + (Ints(both) >> 16);
}

// Lane i of the columns gets the 4 or 8 words at rows[i] + offset.
template <int Count, class Rows>
inline void load_columns(const Rows& rows, int offset, Words* columns) {
  UNROLL for (int word = 0; word < Count; word += 4, offset += 16) {
    Floats square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) std::memcpy(&square[i], rows[i] + offset, sizeof(Floats));
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) columns[word + i] = Words(square[i]);
  }
}

}  // namespace lockstep::portable
