// RMS normalisation of rows of SPANS spans, with a CUDA block for each row. ALIGNED rows start at multiples of 16
// bytes.
#include <norm.cuh>

struct Args {
  const u16* x;
  const float* gains;
  u16* out;
  int x_stride, out_stride;
  float eps;
};

struct Shared {
  float sums[SPANS];
};

union Channels {
  uint4 packed;
  u16 each[8];
};

KERNEL((SPANS + 1) / 2 * 32, 1) {
  Shared& shared = shared_memory<Shared>();
  const int span = threadIdx.x / 16;
  const int first = min(span, SPANS - 1) * 128 + threadIdx.x % 16 * 8;
  const u16* x = args.x + i64{blockIdx.x} * args.x_stride + first;
  u16* out = args.out + i64{blockIdx.x} * args.out_stride + first;
  start_next_kernel();
  float gains[8];
  UNROLL for (int i = 0; i < 8; i++) gains[i] = args.gains[first + i];
  await_inputs();

  Channels own;
  if (ALIGNED) {
    own.packed = __ldcg(reinterpret_cast<const uint4*>(x));
  } else {
    UNROLL for (int i = 0; i < 8; i++) own.each[i] = __ldcg(x + i);
  }
  const float sum = sum_squares_of_span(own.packed);
  if (span < SPANS) shared.sums[span] = sum;
  __syncthreads();
  if (span >= SPANS) return;
  own.packed = normalize(own.packed, shared.sums, args.eps, gains);
  if (ALIGNED) {
    *reinterpret_cast<uint4*>(out) = own.packed;
  } else {
    UNROLL for (int i = 0; i < 8; i++) out[i] = own.each[i];
  }
}
