// The second half of `hyper_step`, with a block for each row. WARPS mix and normalise the HIDDEN channels, four to a
// thread at a time, while one more warp works out `mix`. If SHIFTED, the streams are summed with `earlier_pre`.
#include <common.cuh>

struct Args {
  const float *streams, *partials, *base, *scale, *gains;
  u16* out;
  float* mix;
  int row_stride, stream_stride, out_stride, mix_stride, iterations;
  float streams_eps, eps, norm_eps;
  const float* earlier_pre;  // [rows, 4], like `own_pre`
  float* own_pre;
};

constexpr int SLICES = (HIDDEN + 31) / 32, ROUNDS = (HIDDEN + WARPS * 128 - 1) / (WARPS * 128);

struct Shared {
  float sums[WARPS][32], squares[WARPS];
};

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Divides each row (4, 1) or column (1, 4) by its sum + eps.
template <int LINE, int STEP>
DEVICE void balance(float (&c)[16], float eps) {
  UNROLL for (int i = 0; i < 4 * LINE; i += LINE) {
    const float factor = reciprocal((c[i] + c[i + STEP]) + (c[i + 2 * STEP] + c[i + 3 * STEP]) + eps);
    UNROLL for (int j = 0; j < 4; j++) c[i + j * STEP] *= factor;
  }
}

// Every lane holds the whole matrix, since exchanging sums would take longer than the arithmetic.
DEVICE void write_mix(const Args& args, float logit, int lane) {
  float top = maximum(logit, __shfl_xor_sync(~0u, logit, 1)), c[16];
  const float share = __expf(logit - maximum(top, __shfl_xor_sync(~0u, top, 2)));
  UNROLL for (int i = 0; i < 16; i++) c[i] = __shfl_sync(~0u, share, 8 + i);
  balance<4, 1>(c, 0);
  UNROLL for (int i = 0; i < 16; i++) c[i] += args.eps;
  balance<1, 4>(c, args.eps);
  for (int i = 1; i < args.iterations; i++) balance<4, 1>(c, args.eps), balance<1, 4>(c, args.eps);
  float own = 2 * sigmoid(logit);
  UNROLL for (int i = 0; i < 16; i++) own = lane == 8 + i ? c[i] : own;
  if (SHIFTED && lane < 4) args.own_pre[i64{blockIdx.x} * 4 + lane] = sigmoid(logit) + args.eps;
  if (lane >= 4 && lane < 24) args.mix[i64{blockIdx.x} * args.mix_stride + lane - 4] = own;
}

KERNEL(WARPS * 32 + 32, 1) {
  start_next_kernel();
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const auto channel = [&](int round) { return min(int(round * WARPS * 32 + threadIdx.x) * 4, HIDDEN - 4); };
  const auto four = [](const float* at) { return *reinterpret_cast<const float4*>(at); };
  const float base = args.base[min(lane, 23)], scale = args.scale[min(lane / 4, 2)];
  float4 gains[ROUNDS], x[ROUNDS][4];
  UNROLL for (int i = 0; i < ROUNDS; i++) gains[i] = four(args.gains + channel(i));
  await_inputs();
  const float earlier_pre = SHIFTED ? args.earlier_pre[i64{blockIdx.x} * 4 + lane % 4] : 0;
  float sum = 0;
  if (warp < WARPS) {
    UNROLL for (int i = 0; i < SLICES; i += WARPS) {
      sum += i + warp < SLICES ? args.partials[(i64{blockIdx.x} * SLICES + i + warp) * 32 + lane] : 0;
    }
    UNROLL for (int i = 0; i < ROUNDS * 4; i++) {
      x[i / 4][i % 4] =
          four(args.streams + i64{blockIdx.x} * args.row_stride + i % 4 * args.stream_stride + channel(i / 4));
    }
    shared.sums[warp][lane] = sum;
  }
  __syncthreads();
  sum = 0;
  UNROLL for (int i = 0; i < WARPS; i++) sum += shared.sums[i][lane];
  const float logit = sum * rsqrtf(__shfl_sync(~0u, sum, 24) * (0.25f / HIDDEN) + args.streams_eps) * scale + base;
  if (warp == WARPS) return write_mix(args, logit, lane);

  float4 y[ROUNDS] = {};
  float squares = 0;
  UNROLL for (int j = 0; j < 4; j++) {
    const float share = __shfl_sync(~0u, SHIFTED ? earlier_pre : sigmoid(logit) + args.eps, j);
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      y[i] = {fmaf(share, x[i][j].x, y[i].x), fmaf(share, x[i][j].y, y[i].y), fmaf(share, x[i][j].z, y[i].z),
              fmaf(share, x[i][j].w, y[i].w)};
    }
  }
  const auto inside = [&](int round) { return (round * WARPS * 32 + threadIdx.x) * 4 < HIDDEN; };
  UNROLL for (int i = 0; i < ROUNDS; i++) {
    if (inside(i)) squares += (y[i].x * y[i].x + y[i].y * y[i].y) + (y[i].z * y[i].z + y[i].w * y[i].w);
  }
  UNROLL for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
  shared.squares[warp] = squares;
  sync_threads(1, WARPS * 32);
  squares = 0;
  UNROLL for (int i = 0; i < WARPS; i++) squares += shared.squares[i];
  const float factor = rsqrtf(squares * (1.0f / HIDDEN) + args.norm_eps);
  UNROLL for (int i = 0; i < ROUNDS; i++) {
    store_if<8>(inside(i), args.out + i64{blockIdx.x} * args.out_stride + channel(i),
                to_bfloat16s(y[i].x * factor * gains[i].x, y[i].y * factor * gains[i].y),
                to_bfloat16s(y[i].z * factor * gains[i].z, y[i].w * factor * gains[i].w));
  }
}
