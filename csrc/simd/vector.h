// Loads, reductions and functions over a level's vectors. A value gives the same bits in any lane and in a tail.
#pragma once

namespace lockstep::LEVEL {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kFp8Unit = 256;  // What load_fp8 has divided by.

inline Floats load(const void* p) {
  Floats v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

// Not by memcpy, after which the compiler would have to read every size and pointer again.
inline void store(float* p, Floats v) {
  typedef Floats Unaligned __attribute__((aligned(4)));
  *reinterpret_cast<Unaligned*>(p) = v;
}

// These two touch no more than the `count` values that are left.
inline Floats load(const float* p, Index count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(p);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? p[i] : fill;
  return load(lanes);
}

inline void store(float* p, Index count, Floats v) {
  if (count >= kLanes) [[likely]]
    return store(p, v);
  float lanes[kLanes];
  store(lanes, v);
  std::copy_n(lanes, count, p);
}

inline Ints lane_indices() {
  Ints indices{};
  UNROLL for (int i = 0; i < kLanes; ++i) indices[i] = i;
  return indices;
}

// A NaN in `a` is kept, and one in `b` is passed over.
inline Floats max(Floats a, Floats b) { return b > a ? b : a; }
inline Floats min(Floats a, Floats b) { return b < a ? b : a; }

// Folds the upper half of the lanes onto the lower until one is left.
template <class Combine>
inline float reduce(Floats v, Combine combine) {
  float lanes[kLanes];
  store(lanes, v);
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    UNROLL for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

inline float sum(Floats v) { return reduce(v, std::plus<float>()); }

// The largest of `count` values, passing over NaN.
inline float largest(const float* x, Index count) {
  Floats best = splat(-kInfinity);
  for (Index i = 0; i < count; i += kLanes) best = max(best, load(x + i, count - i, -kInfinity));
  return reduce(best, [](float a, float b) { return b > a ? b : a; });
}

inline float dot(const float* a, const float* b, Index count) {
  Floats sums[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    UNROLL for (int j = 0; j < 4; ++j) sums[j] = fma(load(a + i + j * kLanes), load(b + i + j * kLanes), sums[j]);
  }
  for (; i < count; i += kLanes) sums[0] = fma(load(a + i, count - i), load(b + i, count - i), sums[0]);
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Within two ulps. Exactly 1 at 0, 0 below -87 and infinite above 88. With `fused`, every level gives the same bits.
template <auto MultiplyAdd = fma>
inline Floats exp(Floats x) {
  const Floats rounder = splat(0x1.8p23f);  // Adding it leaves the nearest integer in the low bits.
  const Floats rounded = MultiplyAdd(x, splat(1.44269504f), rounder), n = rounded - rounder;
  const Floats r = MultiplyAdd(n, splat(2.12194440e-4f), MultiplyAdd(n, splat(-0.693359375f), x));  // x - n ln 2
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = MultiplyAdd(series, r, splat(term));
  }
  const Floats y = series * Floats((Words(rounded) + 127) << 23);
  return x < -87.f ? Floats{} : x > 88.f ? splat(kInfinity) : y;
}

inline Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

// Replaces each x by exp(x - shift), and returns their sum.
inline float exponentiate(float* x, Index count, float shift) {
  Floats sums{};
  for (Index i = 0; i < count; i += kLanes) {
    const Floats powers = exp(load(x + i, count - i, -kInfinity) - shift);
    store(x + i, count - i, powers);
    sums += powers;
  }
  return sum(sums);
}

// The powers of two that E8M0 bytes stand for.
inline Floats from_e8m0(Words bytes) { return bytes == 0 ? splat(0x1p-127f) : Floats(bytes << 23); }

// A table for `look_up_bytes`: twice the value of each E2M1 code.
inline Words twice_fp4_values() {
  constexpr uint32_t words[] = {0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC};
  Words table{};
  UNROLL for (int i = 0; i < kLanes; ++i) table[i] = words[i % 4];
  return table;
}

}  // namespace lockstep::LEVEL
