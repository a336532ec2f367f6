// `hyper_step`, which reads a row's streams once and writes them once. A cluster takes `cluster_rows` rows in turn.
// Each thread has four of the HIDDEN channels, and keeps their weights in registers.
//
// The threads exchange sums only once for a row. The norm needs the squares of the streams' weighted sum, and those
// follow from the weights and the streams' products with one another.
//
// If SHIFTED, the weights of the sum are given in `pre`.
#include <update.cuh>

struct Args {
  float* streams;
  const float *mix, *gains;
  u16* out;
  const float *fn, *base, *scale, *pre;
  float streams_eps, eps, norm_eps;
  int row_stride, stream_stride, mix_stride, out_stride, num_rows, cluster_rows;
  const u16* update;
  const Mailboxes<1>* mailboxes;
  int update_stride;
};

constexpr int CLUSTER = PIECES;

// A row's sums are its four products with `fn`, then the products of stream j with stream k for j <= k.
constexpr int SUMS = 16;
DEVICE constexpr int pair_index(int j, int k) { return 4 + k * (k + 1) / 2 + j; }

// Rows alternate between two of each. No warp sends a row's sums until all have read those of the last row but one.
struct Shared {
  alignas(16) float sums[2][CLUSTER * WARPS][SUMS];
  SummedPiece summed;
  Barrier landed[2];
};

// What a thread reads of a row. Lanes 0 to 19 hold the mix, and the next four any given `pre`.
struct Inputs {
  Four streams[4];
  uint2 update;
  float weight;

  DEVICE Inputs(const Args& args, i64 row, int channel) : streams{}, update{}, weight{} {
    const int lane = threadIdx.x % 32;
    if (UPDATES && lane < 20) weight = args.mix[row * args.mix_stride + lane];
    if (SHIFTED && lane / 4 == 5) weight = args.pre[row * 4 + lane % 4];
    if (channel >= HIDDEN) return;
    if (UPDATES && RANKS == 1)
      update = *reinterpret_cast<const uint2*>(args.update + row * args.update_stride + channel);
    UNROLL for (int j = 0; j < 4; j++) {
      streams[j] = Four::load(args.streams + row * args.row_stride + j * args.stream_stride + channel);
    }
  }
};

// To the bit as `hyper_write` does.
DEVICE void write_update(const Inputs& inputs, Four (&x)[4]) {
  const Four update = Four::of_bfloat16s(inputs.update);
  UNROLL for (int k = 0; k < 4; k++) {
    const float post = __shfl_sync(~0u, inputs.weight, k);
    UNROLL for (int c = 0; c < 4; c++) x[k].at[c] = post * update.at[c];
    UNROLL for (int j = 0; j < 4; j++) {
      const float carried = __shfl_sync(~0u, inputs.weight, 4 + 4 * j + k);
      UNROLL for (int c = 0; c < 4; c++) x[k].at[c] = fmaf(carried, inputs.streams[j].at[c], x[k].at[c]);
    }
  }
}

// A lane keeps HALF of its sums, and gives the others to the lane at `distance`.
template <int HALF>
DEVICE void halve(float (&sums)[SUMS], int distance) {
  const bool upper = threadIdx.x & distance;
  UNROLL for (int i = 0; i < HALF; i++) {
    const float kept = upper ? sums[i + HALF] : sums[i], sent = upper ? sums[i] : sums[i + HALF];
    sums[i] = kept + __shfl_xor_sync(~0u, sent, distance);
  }
}

// Lanes i and 16 + i get the cluster's total of `sums[i]`. Each warp sends its own totals to every block.
DEVICE float cluster_total(Shared& shared, float (&sums)[SUMS], const Ring<2>& ring) {
  const int lane = threadIdx.x % 32;
  auto& received = shared.sums[ring.stage];
  Barrier& landed = shared.landed[ring.stage];
  if (threadIdx.x == 0) landed.arrive_expecting(sizeof received);
  halve<8>(sums, 2);
  halve<4>(sums, 1);
  UNROLL for (int distance = 4; distance < 32; distance *= 2) {
    UNROLL for (int i = 0; i < 4; i++) sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
  }
  float* place = &received[blockIdx.x % CLUSTER * WARPS + threadIdx.x / 32][lane % 4 * 4];
  send_to(lane / 4, place, float4{sums[0], sums[1], sums[2], sums[3]}, landed);
  landed.wait(ring.parity);
  float chains[4] = {};
  UNROLL for (int i = 0; i < CLUSTER * WARPS / 2; i++) chains[i % 4] += received[2 * i + lane / 16][lane % 16];
  const float half = (chains[0] + chains[1]) + (chains[2] + chains[3]);
  return half + __shfl_xor_sync(~0u, half, 16);
}

// The weights of the streams' sum, in lanes 0 to 3.
DEVICE float own_pre(const Args& args, float total, float scale, float base) {
  float squares = 0;
  UNROLL for (int j = 0; j < 4; j++) squares += __shfl_sync(~0u, total, pair_index(j, j));
  const float logit = total * rsqrtf(squares * (0.25f / HIDDEN) + args.streams_eps) * scale + base;
  return __fdividef(1, 1 + __expf(-logit)) + args.eps;
}

DEVICE float norm_factor(const Args& args, float total, const float (&pre)[4]) {
  float squares = 0;
  UNROLL for (int k = 0; k < 4; k++) {
    float line = pre[k] * __shfl_sync(~0u, total, pair_index(k, k));
    UNROLL for (int j = 0; j < k; j++) line = fmaf(2 * pre[j], __shfl_sync(~0u, total, pair_index(j, k)), line);
    squares = fmaf(pre[k], line, squares);
  }
  return rsqrtf(maximum(squares, 0) * (1.0f / HIDDEN) + args.norm_eps);
}

RESIDENT_CLUSTER_KERNEL(WARPS * 32, 8, RESIDENTS) {
  start_next_kernel();
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < 2) shared.landed[threadIdx.x].init(1);
  const int channel = (blockIdx.x % CLUSTER * WARPS * 32 + threadIdx.x) * 4, nearest = min(channel, HIDDEN - 4);
  const Four gains = Four::load(args.gains + nearest);
  const float scale = SHIFTED ? 0 : *args.scale, base = SHIFTED ? 0 : args.base[threadIdx.x % 4];
  Four fn[4][4];
  UNROLL for (int i = 0; i < (SHIFTED ? 0 : 16); i++) fn[i / 4][i % 4] = Four::load(args.fn + i * HIDDEN + nearest);
  RankSum<RANKS> rank_sum(args.mailboxes);
  sync_cluster();
  await_inputs();

  const int first_row = blockIdx.x / CLUSTER * args.cluster_rows;
  const int end_row = RANKS > 1 ? first_row + 1 : min(first_row + args.cluster_rows, args.num_rows);
  Inputs next(args, first_row, channel);
  if (RANKS > 1)
    next.update = rank_sum.of(args.update ? args.update + first_row * args.update_stride : nullptr, shared.summed);
  Ring<2> ring;
  for (i64 row = first_row; row < end_row; row++, ring.advance()) {
    const float given = next.weight;
    Four x[4] = {next.streams[0], next.streams[1], next.streams[2], next.streams[3]};
    if (UPDATES) write_update(next, x);
    if (row + 1 < end_row) next = Inputs(args, row + 1, channel);
    float sums[SUMS] = {};
    UNROLL for (int k = 0; k < 4; k++) {
      if (UPDATES && channel < HIDDEN)
        x[k].store(args.streams + row * args.row_stride + k * args.stream_stride + channel);
      UNROLL for (int c = 0; c < 4; c++) {
        UNROLL for (int i = 0; i < (SHIFTED ? 0 : 4); i++) sums[i] = fmaf(x[k].at[c], fn[i][k].at[c], sums[i]);
        UNROLL for (int j = 0; j <= k; j++) sums[pair_index(j, k)] =
            fmaf(x[j].at[c], x[k].at[c], sums[pair_index(j, k)]);
      }
    }
    const float total = cluster_total(shared, sums, ring);
    const float weight = SHIFTED ? given : own_pre(args, total, scale, base);
    float pre[4];
    Four y = {};
    UNROLL for (int j = 0; j < 4; j++) pre[j] = __shfl_sync(~0u, weight, SHIFTED ? 20 + j : j);
    const float factor = norm_factor(args, total, pre);
    UNROLL for (int c = 0; c < 4; c++) {
      UNROLL for (int j = 0; j < 4; j++) y.at[c] = fmaf(pre[j], x[j].at[c], y.at[c]);
      y.at[c] = y.at[c] * factor * gains.at[c];
    }
    y.store_bfloat16s_if(channel < HIDDEN, args.out + row * args.out_stride + channel);
  }
}
