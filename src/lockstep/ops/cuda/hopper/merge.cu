// Merges the segments that attention.cu has spread over the card. A warp takes 32 channels of eight heads.
#include <segments.cuh>

constexpr int BATCH = MAX_SEGMENTS < 16 ? MAX_SEGMENTS : 16;  // Segments loaded at once

struct Args {
  Partial* partials;  // [rows, OCTETS, sides]
  const int *slots, *positions;
  const float* sinks;
  u16* out;
  int out_row, out_head;  // Strides
};

KERNEL(128, 1) {
  const int warp = blockIdx.x * 4 + threadIdx.x / 32, own = threadIdx.x % 32;
  const int row = warp / 16 / OCTETS, head = warp / 16 % OCTETS * 8 + own / 4;
  int count = 0;
  for (int left = args.slots[row] < 0 ? 0 : count_blocks(args.positions[row]); left > 0;)
    left -= segment_blocks(count++);
  Merger<1> merger(args.sinks, min(head, HEADS - 1));
  await_inputs();
  start_next_kernel();

  Partial& partial = args.partials[warp / 8];
  for (; count > 0; count -= BATCH) {
    float weights[BATCH];
    uint4 means[BATCH][1];
    UNROLL for (int i = 0; i < BATCH; i++) {
      const int segment = count - 1 - i;
      if (i < count)
        weights[i] = partial.weights[segment][own / 4], means[i][0] = partial.means[segment][warp % 8][own];
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (i < count) merger.add(weights[i], means[i]);
    }
    __syncwarp();
    if (const int i = own / 2; i < min(count, BATCH)) {  // Two threads drop the four lines of each piece.
      UNROLL for (int line = 0; line < 2; line++)
          discard_line(&partial.means[count - 1 - i][warp % 8][own % 2 * 16 + line * 8]);
    }
  }
  u16* out = args.out + i64{row} * args.out_row + head * args.out_head;
  merger.write(reinterpret_cast<uint4*>(out) + warp % 16 * 4 + own % 4, head < HEADS);
}
