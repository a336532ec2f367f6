// Rounds each 32 inputs to int8 under one scale, as ops/reference/integer.py does. A warp takes a segment.
//
// Constants: those of segment.cuh, INPUT_TYPE, THREADS, OVERLAPS (launches overlap, as on Hopper), and IS_BARRIER (the
// next kernel starts only once all earlier ones have ended).
#include <segment.cuh>

struct Args {
  const void* x;  // [rows, groups, k]
  RoundedSegment* out;
  int row_stride, group_stride, num_rows, num_groups, k;
};

DEVICE float load_input(const void* x, i64 index) {
  if constexpr (INPUT_TYPE == FLOAT32) return static_cast<const float*>(x)[index];
  if constexpr (INPUT_TYPE == BFLOAT16) return __uint_as_float(static_cast<const u16*>(x)[index] << 16);
  if constexpr (INPUT_TYPE == FLOAT16) return from_float16(static_cast<const u16*>(x)[index]);
}

KERNEL(THREADS, 1) {
  if constexpr (OVERLAPS) {
    if (!IS_BARRIER) start_next_kernel();
    await_inputs();
    if (IS_BARRIER) start_next_kernel();
  }
  const u32 num_segments = (args.k + 255) / 256;
  const u32 index = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  const u32 vector = index / num_segments;
  if (vector >= u32(args.num_rows) * args.num_groups) return;
  const int part = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  const int first = index % num_segments * 256 + part * 32;
  const i64 start = i64{vector / args.num_groups} * args.row_stride + i64{vector % args.num_groups} * args.group_stride;

  float values[8];
  u32 peak_bits = 0;  // As integers, magnitudes keep their order, and NaN is above them all.
  UNROLL for (int i = 0; i < 8; i++) {
    values[i] = first < args.k ? load_input(args.x, start + first + input_of(t, i)) : 0.f;
    peak_bits = max(peak_bits, __float_as_uint(values[i]) & 0x7FFFFFFF);
  }
  UNROLL for (int mask = 1; mask < 4; mask *= 2) peak_bits = max(peak_bits, __shfl_xor_sync(~0u, peak_bits, mask));
  const bool is_finite = peak_bits < 0x7F800000;
  const float scale = is_finite ? fmaxf(__uint_as_float(peak_bits) / 127.f, 0x1p-126f) : __uint_as_float(0x7FC00000);

  u32 words[2] = {};
  int sums[SPANS] = {};
  UNROLL for (int i = 0; i < 8; i++) {
    // The addition rounds to an integer, with ties to even, and leaves that in the low bits.
    const int code = is_finite ? __float_as_uint(values[i] / scale + 0x1.8p23f) - __float_as_uint(0x1.8p23f) : 0;
    words[i / 4] |= u32(code & 255) << i % 4 * 8;
    UNROLL for (int span = 0; span < SPANS; span++) sums[span] += input_of(t, i) * SPANS / 32 == span ? code : 0;
  }

  RoundedSegment& out = args.out[index];
  out.codes[part / 2][t][part % 2] = {words[0], words[1]};
  if (t == 0) out.factors[0][part] = scale;
  UNROLL for (int span = 0; span < HAS_OFFSETS * SPANS; span++) {
    UNROLL for (int mask = 1; mask < 4; mask *= 2) sums[span] += __shfl_xor_sync(~0u, sums[span], mask);
    if (t == 0) out.factors[1 + span][part] = sums[span];
  }
}
