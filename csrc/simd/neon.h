// The primitives of simd/portable.h in NEON.
#pragma once

namespace lockstep::neon {

constexpr int kLanes = 4;
constexpr int kTileRows = 5;
constexpr int tile_vectors(int num_rows) { return num_rows <= 2 ? 8 : 4; }

using Floats = float32x4_t;
using Ints = int32x4_t;
using Words = uint32x4_t;

inline Floats splat(float x) { return vdupq_n_f32(x); }
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline bool any(Ints mask) { return vminvq_s32(mask) != 0; }

inline uint16x4_t load_bytes_as_halves(const Byte* p) {
  uint32_t bytes;
  std::memcpy(&bytes, p, sizeof bytes);
  return vget_low_u16(vmovl_u8(vcreate_u8(bytes)));
}

inline Words load_bytes(const Byte* p) { return vmovl_u16(load_bytes_as_halves(p)); }
inline Floats load_f16(const Byte* p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
inline Floats load_bf16(const Byte* p) { return Floats(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(p)), 16)); }

inline Floats load_fp8(const Byte* p) {
  const int16x4_t halves = vshr_n_s16(vreinterpret_s16_u16(vshl_n_u16(load_bytes_as_halves(p), 8)), 1);
  return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(halves, vdup_n_s16(0x4000))));
}

inline Floats from_fp4(Words codes) {
  // How many steps of the top mantissa bit each magnitude lies above 0.5. The upper bytes of a lane look up 0.
  const uint8x16_t table{0, 0, 2, 3, 4, 5, 6, 7};
  const Words magnitudes = codes & 7;
  const Words steps = Words(vqtbl1q_u8(table, uint8x16_t(magnitudes))) << 22;
  return Floats(((steps + 0x3F000000) & vtstq_u32(magnitudes, magnitudes)) | (codes << 28 & 0x80000000));
}

inline void transpose(Floats (&v)[kLanes]) {
  const Floats a = vzip1q_f32(v[0], v[2]), b = vzip2q_f32(v[0], v[2]);
  const Floats c = vzip1q_f32(v[1], v[3]), d = vzip2q_f32(v[1], v[3]);
  v[0] = vzip1q_f32(a, c);
  v[1] = vzip2q_f32(a, c);
  v[2] = vzip1q_f32(b, d);
  v[3] = vzip2q_f32(b, d);
}

// For kernels/blocks.h.
constexpr int kSliceRows = 4;
constexpr bool kSpecializesBlocks = true;
constexpr int kNarrowBias = 0;
constexpr int kWideBias = 0;

inline Floats fused(Floats a, Floats b, Floats c) { return fma(a, b, c); }
inline Floats from_f16(Words halves) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(halves))); }

inline Words look_up_bytes(Words table, Words indices) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

template <int Entries>
inline Words look_up_pairs(const uint16_t* table, Words indices) {
  uint16x8_t entries{};
  UNROLL for (int i = 0; i < 8; ++i) entries[i] = table[uint16x8_t(indices)[i]];
  return Words(entries);
}

template <bool Wide>
inline Ints add_quads(Words codes, Ints inputs, Ints sums) {
  const int8x16_t a = int8x16_t(codes), b = int8x16_t(inputs);
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, a, b);
#else
  return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

template <int Count, class Rows>
inline void load_columns(const Rows& rows, int offset, Words* columns) {
  UNROLL for (int word = 0; word < Count; word += 4, offset += 16) {
    Floats square[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Floats(vld1q_u8(rows[i] + offset));
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) columns[word + i] = Words(square[i]);
  }
}

}  // namespace lockstep::neon
