// The primitives of simd/portable.h in AVX-512.
#pragma once

namespace lockstep::avx512 {

constexpr int kLanes = 16;
constexpr int kTileRows = 8;
constexpr int tile_vectors(int) { return 2; }

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

inline Floats splat(float x) { return _mm512_set1_ps(x); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline bool any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)) != 0; }

inline Words load_bytes(const Byte* p) { return Words(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p))); }
inline Floats load_f16(const Byte* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }

inline Floats load_bf16(const Byte* p) {
  return Floats(Words(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p))) << 16);
}

inline Floats load_fp8(const Byte* p) {
  const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p)), 7);
  return _mm512_cvtph_ps(_mm256_and_si256(halves, _mm256_set1_epi16(short(0xBFFF))));
}

inline Floats from_fp4(Words codes) {
  return _mm512_permutexvar_ps(__m512i(codes), Floats{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6});
}

// For kernels/integer.h.
#define INTEGER_PRODUCTS
constexpr int kIntegerRows = 8;

// Adds the products of both 16-bit halves of each lane.
inline Ints add_pairs(Ints a, Ints b, Ints sums) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // With the intrinsic, GCC copies the sums in every step.
  return sums;
}

// For kernels/bfloat16.h. Only processors that pass `has_fast_bfloat16` may run these two.
#define BFLOAT16_PRODUCTS

// Adds the products of both bfloat16s of each lane, one after the other. Subnormals count as zeros.
inline Floats add_bfloat16_pairs(Floats a, Floats b, Floats sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// The values of `first` and then of `second`, rounded to nearest even.
inline Floats to_bfloat16_pairs(Floats first, Floats second) {
  Floats pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
}

// For kernels/blocks.h.
constexpr int kSliceRows = 6;
constexpr bool kSpecializesBlocks = true;
constexpr int kNarrowBias = 128;
constexpr int kWideBias = 128;

inline Floats fused(Floats a, Floats b, Floats c) { return fma(a, b, c); }
inline Floats from_f16(Words halves) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(halves))); }

inline Words look_up_bytes(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

// A permutation covers 64 entries, and the indices' higher bits choose among the results. This outruns a gather.
template <int Entries>
[[gnu::always_inline]] inline Words look_up_pairs(const uint16_t* table, Words indices) {
  if constexpr (Entries == 64) {
    return Words(
        _mm512_permutex2var_epi16(_mm512_loadu_si512(table), __m512i(indices), _mm512_loadu_si512(table + 32)));
  } else {
    const __mmask32 is_upper = _mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(Entries / 2));
    const Words lower = look_up_pairs<Entries / 2>(table, indices);
    const Words upper = look_up_pairs<Entries / 2>(table + Entries / 2, indices);
    return Words(_mm512_mask_blend_epi16(is_upper, __m512i(lower), __m512i(upper)));
  }
}

template <bool Wide>
inline Ints add_quads(Words codes, Ints inputs, Ints sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
  return sums;
}

// Transposes the four words in each 16 bytes of four vectors.
[[gnu::always_inline]] inline void transpose_fours(const __m512i* rows, Words* columns) {
  const __m512i low[] = {_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpacklo_epi32(rows[2], rows[3])};
  const __m512i high[] = {_mm512_unpackhi_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[2], rows[3])};
  columns[0] = Words(_mm512_unpacklo_epi64(low[0], low[1]));
  columns[1] = Words(_mm512_unpackhi_epi64(low[0], low[1]));
  columns[2] = Words(_mm512_unpacklo_epi64(high[0], high[1]));
  columns[3] = Words(_mm512_unpackhi_epi64(high[0], high[1]));
}

template <int Count, class Rows>
[[gnu::always_inline]] inline void load_columns(const Rows& rows, int offset, Words* columns) {
  __m512i fours[Count];
  UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (Count == 4) {
      const auto row = [&](int first) { return _mm_loadu_si128((const __m128i*)(rows[first + i] + offset)); };
      fours[i] = _mm512_inserti32x4(_mm512_castsi128_si512(row(0)), row(4), 1);
      fours[i] = _mm512_inserti32x4(_mm512_inserti32x4(fours[i], row(8), 2), row(12), 3);
    } else {
      const auto row = [&](int first) { return _mm256_loadu_si256((const __m256i*)(rows[first + i] + offset)); };
      const __m512i lower = _mm512_inserti64x4(_mm512_castsi256_si512(row(0)), row(4), 1);
      const __m512i upper = _mm512_inserti64x4(_mm512_castsi256_si512(row(8)), row(12), 1);
      fours[i] = _mm512_shuffle_i32x4(lower, upper, 0x88);
      fours[4 + i] = _mm512_shuffle_i32x4(lower, upper, 0xDD);
    }
  }
  UNROLL for (int i = 0; i < Count; i += 4) transpose_fours(fours + i, columns + i);
}

inline void transpose(Floats (&v)[kLanes]) {
  const Ints low{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  UNROLL for (int round = 0; round < 4; ++round) {
    Floats zipped[kLanes];
    UNROLL for (int i = 0; i < 8; ++i) {
      zipped[2 * i] = _mm512_permutex2var_ps(v[i], __m512i(low), v[i + 8]);
      zipped[2 * i + 1] = _mm512_permutex2var_ps(v[i], __m512i(low + 8), v[i + 8]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) v[i] = zipped[i];
  }
}

}  // namespace lockstep::avx512
