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

// Adds the products of both 16-bit halves of each lane.
inline Ints add_pairs(Ints a, Ints b, Ints sums) {
  sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sums));  // Or the compiler regroups the additions, and runs out of registers.
  return sums;
}

// For kernels/blocks.h.
constexpr int kSliceRows = 4;
constexpr bool kSpecializesBlocks = true;
constexpr int kNarrowBias = 64;  // With larger codes, a pair of products could overflow 16 bits.
constexpr int kWideBias = 0;

inline Floats fused(Floats a, Floats b, Floats c) { return fma(a, b, c); }

inline Floats from_f16(Words halves) {
  const __m256i low = __m256i(halves & 0xFFFF);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

inline Words look_up_bytes(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

// Gathers are slower than this on AMD's processors, and on Intel's that are patched against Downfall.
template <int Entries>
[[gnu::always_inline]] inline Words look_up_pairs(const uint16_t* table, Words indices) {
  using Halves = uint16_t __attribute__((vector_size(16)));
  uint16_t places[16];
  std::memcpy(places, &indices, sizeof places);
  asm("" : "+m"(places));  // Loading them is cheaper than extracting them.
  Halves entries[2] = {};
  UNROLL for (int i = 0; i < 16; ++i) entries[i / 8][i % 8] = table[places[i]];
  return Words(_mm256_set_m128i(__m128i(entries[1]), __m128i(entries[0])));
}

// The first factor of a byte product is unsigned, so wide codes hand their signs to the inputs.
template <bool Wide>
inline Ints add_quads(Words codes, Ints inputs, Ints sums) {
  const __m256i first = Wide ? _mm256_abs_epi8(__m256i(codes)) : __m256i(codes);
  const __m256i second = Wide ? _mm256_sign_epi8(__m256i(inputs), __m256i(codes)) : __m256i(inputs);
  return add_pairs(Ints(_mm256_maddubs_epi16(first, second)), Ints(_mm256_set1_epi16(1)), sums);
}

template <int Count, class Rows>
[[gnu::always_inline]] inline void load_columns(const Rows& rows, int offset, Words* columns) {
  UNROLL for (int word = 0; word < Count; word += 4, offset += 16) {
    __m256i fours[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      fours[i] = _mm256_loadu2_m128i((const __m128i*)(rows[4 + i] + offset), (const __m128i*)(rows[i] + offset));
    }
    const __m256i low[] = {_mm256_unpacklo_epi32(fours[0], fours[1]), _mm256_unpacklo_epi32(fours[2], fours[3])};
    const __m256i high[] = {_mm256_unpackhi_epi32(fours[0], fours[1]), _mm256_unpackhi_epi32(fours[2], fours[3])};
    columns[word] = Words(_mm256_unpacklo_epi64(low[0], low[1]));
    columns[word + 1] = Words(_mm256_unpackhi_epi64(low[0], low[1]));
    columns[word + 2] = Words(_mm256_unpacklo_epi64(high[0], high[1]));
    columns[word + 3] = Words(_mm256_unpackhi_epi64(high[0], high[1]));
  }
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
