// A collective among RANKS cards. Each warp has a channel, and takes tiles of VECTORS x 32 vectors of 16 bytes.
//
//                   SCATTERS  ADDS  SHARES
//   all-gather
//   all-to-all         x
//   one-shot sum               x
//   reduce-scatter     x       x
//   two-shot sum       x       x      x
//
// With SCATTERS each rank is sent its own part of `x`, and otherwise all of it. With SHARES the sums go round as well.
//
// ALONE is for timing one rank whose outboxes are its own inboxes. It does the same work, but keeps rows apart and
// distinct, as real peers would. Mixed rows would spread the NaNs of padding, and repeated ones choose the same
// experts.
#include <peers.cuh>

struct Args {
  const Mailboxes<VECTORS>* mailboxes;
  const uint4* x;
  uint4* out;
  int part_size, whole_size;  // In vectors. The last parts of a two-shot sum may be short.
  int is_float32, counts;     // A rank that does not count sends zeros.
  int shuffles;               // If ALONE: whether each peer's part gets another order within 128 bytes
};

constexpr int TILE = VECTORS * 32;
constexpr bool KEEPS_PARTS = !ADDS || SHARES;

KERNEL(WARPS * 32, 1) {
  start_next_kernel();
  const int warp = blockIdx.x * WARPS + warp_index(), lane = threadIdx.x % 32;
  if (warp * TILE >= args.part_size) return await_inputs();
  Channel<RANKS, VECTORS> channel(*args.mailboxes, warp);
  await_inputs();
  channel.open();

  for (int tile = warp * TILE; tile < args.part_size; tile += gridDim.x * WARPS * TILE) {
    const auto place = [&](int part, int i) { return part * args.part_size + tile + i * 32 + lane; };
    const auto exists = [&](int part, int i) {
      return place(0, i) < args.part_size && place(part, i) < args.whole_size;
    };

    uint4 values[RANKS][VECTORS];
    UNROLL for (int rank = 0; rank < RANKS; rank++) {
      UNROLL for (int i = 0; i < VECTORS; i++) {
        if (!SCATTERS && rank > 0)
          values[rank][i] = values[0][i];
        else
          values[rank][i] = args.counts && exists(rank, i) ? __ldcg(args.x + place(rank, i)) : uint4{};
      }
    }
    channel.trade(values);

    if constexpr (ADDS) {
      UNROLL for (int i = 0; i < VECTORS; i++) {
        uint4 terms[RANKS][1];
        UNROLL for (int rank = 0; rank < RANKS; rank++) terms[rank][0] = values[ALONE ? 0 : rank][i];
        const uint4 total = add_in_rank_order(terms, args.is_float32);
        UNROLL for (int rank = 0; rank < (ALONE ? 1 : RANKS); rank++) values[rank][i] = total;
      }
    }
    if constexpr (SHARES) channel.trade(values);

    UNROLL for (int rank = 0; rank < (KEEPS_PARTS ? RANKS : 1); rank++) {
      const int shuffle = ALONE && args.shuffles ? rank : 0;
      UNROLL for (int i = 0; i < VECTORS; i++) {
        if (exists(rank, i)) args.out[place(rank, i) ^ shuffle] = values[rank][i];
      }
    }
  }
  channel.close();
}
