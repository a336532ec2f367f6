// `rms_norm` of a residual, to which an update is added first. A block takes a whole row. If it sums the update over
// RANKS, one SM would be too slow for their messages, so a cluster takes the row. The bits are the same.
#include <update.cuh>

struct Args {
  float* residual;
  const float* gains;
  u16* out;
  const u16* update;
  const Mailboxes<1>* mailboxes;
  int update_stride, residual_stride, out_stride;
  float scale, eps;
};

constexpr int CLUSTER = RANKS > 1 ? PIECES : 1, OWN_PIECES = PIECES / CLUSTER;

struct Shared {
  SummedPiece summed;
  float squares[PIECES * WARPS];
  Barrier landed;
};

DEVICE float warp_total(float value) {
  UNROLL for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// The total over the row, from each warp's total for each of its pieces.
DEVICE float row_total(Shared& shared, const float (&totals)[OWN_PIECES]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if constexpr (CLUSTER == 1) {
    UNROLL for (int i = 0; i < OWN_PIECES; i++) shared.squares[i * WARPS + warp] = totals[i];
    __syncthreads();
  } else {
    float* place = &shared.squares[blockIdx.x % CLUSTER * WARPS + warp];
    if (lane < CLUSTER) send_to(lane, place, __float_as_uint(totals[0]), shared.landed);
    shared.landed.wait(0);
  }
  float total = 0;
  UNROLL for (int i = 0; i < PIECES * WARPS; i += 32) total += i + lane < PIECES * WARPS ? shared.squares[i + lane] : 0;
  return warp_total(total);
}

RESIDENT_CLUSTER_KERNEL(WARPS * 32, CLUSTER, 2) {
  start_next_kernel();
  Shared& shared = shared_memory<Shared>();
  const i64 row = blockIdx.x / CLUSTER;
  const auto channel = [](int i) -> int { return (blockIdx.x % CLUSTER + i) * PIECE + threadIdx.x * 4; };
  Four gains[OWN_PIECES], x[OWN_PIECES] = {};
  UNROLL for (int i = 0; i < OWN_PIECES; i++) gains[i] = Four::load(args.gains + min(channel(i), HIDDEN - 4));
  RankSum<RANKS> rank_sum(args.mailboxes);
  if constexpr (CLUSTER > 1) {
    if (threadIdx.x == 0) shared.landed.init(1), shared.landed.arrive_expecting(sizeof shared.squares);
    sync_cluster();
  }
  await_inputs();

  float* residual = args.residual + row * args.residual_stride;
  const u16* update = args.update ? args.update + row * args.update_stride : nullptr;
  uint2 updates[OWN_PIECES] = {};
  UNROLL for (int i = 0; i < OWN_PIECES; i++) {
    if (channel(i) >= HIDDEN) continue;
    x[i] = Four::load(residual + channel(i));
    if (RANKS == 1) updates[i] = *reinterpret_cast<const uint2*>(update + channel(i));
  }
  if (RANKS > 1) updates[0] = rank_sum.of(update, shared.summed);
  float squares[OWN_PIECES] = {};
  UNROLL for (int i = 0; i < OWN_PIECES; i++) {
    UNROLL for (int c = 0; c < 4; c++) {
      x[i].at[c] += args.scale * Four::of_bfloat16s(updates[i]).at[c];
      squares[i] = fmaf(x[i].at[c], x[i].at[c], squares[i]);
    }
    if (channel(i) < HIDDEN) x[i].store(residual + channel(i));
    squares[i] = warp_total(squares[i]);
  }
  const float factor = rsqrtf(row_total(shared, squares) * (1.0f / HIDDEN) + args.eps);
  UNROLL for (int i = 0; i < OWN_PIECES; i++) {
    UNROLL for (int c = 0; c < 4; c++) x[i].at[c] = x[i].at[c] * factor * gains[i].at[c];
    x[i].store_bfloat16s_if(channel(i) < HIDDEN, args.out + row * args.out_stride + channel(i));
  }
}
