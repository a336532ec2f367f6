// The primitives of simd/portable.h in AVX2.
#pragma once

namespace lockstep::avx2 {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
constexpr int tile_vectors(int num_rows) { return num_rows <= 2 ? 4 : 2; }

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

inline Floats splat(float x) { return _mm256_set1_ps(x); }
inline bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)) != 0; }

// Given the intrinsic, GCC moves a tile's sums from register to register, and at some heights spills one.
inline Floats fma(Floats a, Floats b, Floats c) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
  return c;
}

inline Words load_bytes(const Byte* p) { return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p))); }
inline Floats load_f16(const Byte* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }

inline Floats load_bf16(const Byte* p) {
  return Floats(Words(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p))) << 16);
}

inline Floats load_fp8(const Byte* p) {
  const __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)p)), 7);
  return _mm256_cvtph_ps(_mm_and_si128(halves, _mm_set1_epi16(short(0xBFFF))));
}

inline Floats from_fp4(Words codes) {
  // The last XOR brings in the code's sign bit, and with it three bits that the table has cancelled in advance.
  const Words table = Words(Floats{0, .5, 1, 1.5, 2, 3, 4, 6}) ^ Words { 0, 1, 2, 3, 4, 5, 6, 7 } << 28;
  return Floats(Words(_mm256_permutevar8x32_epi32(__m256i(table), __m256i(codes))) ^ codes << 28);
}

// For kernels/integer.h.
#define INTEGER_PRODUCTS
constexpr int kIntegerRows = 4;

// Twice the E2M1 value that each byte holds.
inline Words twice_fp4(Words codes) {
  const __m128i table = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), __m256i(codes)));
}

// Adds the products of both 16-bit halves of each lane.
inline Ints add_pairs(Ints a, Ints b, Ints sums) {
  sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sums));  // Or the compiler regroups the additions, and runs out of registers.
  return sums;
}

inline void transpose(Floats (&v)[kLanes]) {
  Floats pairs[kLanes], quads[kLanes];
  UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

}  // namespace lockstep::avx2
