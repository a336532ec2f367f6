// Merges the segments that attention.cu has spread over the card. A warp takes 32 channels of eight heads.
#include <segments.cuh>

constexpr int TOGETHER = 4;  // Segments merged without a branch between them, so that their instructions overlap
constexpr int BATCH =
    MAX_SEGMENTS < 16 ? (MAX_SEGMENTS + TOGETHER - 1) / TOGETHER * TOGETHER : 16;  // Segments loaded at once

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
  const int position = args.positions[row];
  const int num_segments = args.slots[row] < 0 ? 0 : Cuts(position).count_before(count_blocks(position));
  Merger<1> merger(args.sinks, min(head, HEADS - 1));
  await_inputs();
  start_next_kernel();

  Partial& partial = args.partials[warp / 8];
  for (int count = num_segments; count > 0; count -= BATCH) {
    float weights[BATCH];
    uint4 means[BATCH][1];
    UNROLL for (int i = 0; i < BATCH; i++) {
      const int segment = count - 1 - i;
      weights[i] = segment < 0 ? __uint_as_float(0xFF800000) : partial.weights[segment][own / 4];
      means[i][0] = segment < 0 ? uint4{} : partial.means[segment][warp % 8][own];
    }
    UNROLL for (int first = 0; first < BATCH && first < count; first += TOGETHER) {
      UNROLL for (int i = first; i < first + TOGETHER; i++) merger.add(weights[i], means[i]);
    }
  }
  u16* out = args.out + i64{row} * args.out_row + head * args.out_head;
  merger.write(reinterpret_cast<uint4*>(out) + warp % 16 * 4 + own % 4, head < HEADS);
  __syncwarp();
  for (int segment = own / 4; segment < num_segments; segment += 8)
    discard_line(&partial.means[segment][warp % 8][own % 4 * 8]);
}
