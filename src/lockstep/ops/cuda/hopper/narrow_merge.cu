// Merges the blocks that narrow_spread.cu or narrow_portable.cu has spread over the card. A thread takes one piece.
#include <narrow.cuh>

constexpr int BATCH = MAX_BLOCKS <= 32 ? MAX_BLOCKS : 12;  // Blocks loaded at once

struct Args {
  Output out;
  Partial* partials;  // [rows, HEAD_TILES, MAX_BLOCKS]
  const int *slots, *positions, *offsets;
  const float* sinks;
  float magnitude;
};

KERNEL(128, 1) {
  if constexpr (OVERLAPS) start_next_kernel();
  const int warp = blockIdx.x * 4 + threadIdx.x / 32;
  const int tile = warp / (STRIPS * PIECES), strip = warp / PIECES % STRIPS, piece = warp % PIECES;
  const int row = tile / HEAD_TILES, head = tile % HEAD_TILES * TILE_HEADS + piece_head(piece);
  const int position = args.positions[row];
  const int num_blocks = args.slots[row] < 0 ? 0 : Extent(position, args.offsets[row]).num_blocks;
  Turn turns[2];
  args.out.find_turns(turns, args.magnitude, position, strip, piece);
  Softmax softmax(args.sinks, head);
  if constexpr (OVERLAPS) await_inputs();

  const Partial* partials = args.partials + i64{tile} * MAX_BLOCKS;
  float4 total{};
  for (int left = num_blocks; left > 0; left -= BATCH, partials += BATCH) {
    uint2 pieces[BATCH];
    float2 softmaxes[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (i >= left) continue;
      pieces[i] = partials[i].pieces[strip][piece][threadIdx.x % 32];
      softmaxes[i] = partials[i].softmaxes[piece_head(piece)];
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (i < left) merge(total, pieces[i], softmax.add(softmaxes[i]));
    }
  }
  args.out.write(row, head, strip, piece, total, softmax.last_factor(), turns);
}
