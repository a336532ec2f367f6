// Merges the segments that grouped.cu has spread over the card. A warp takes one head of one row.
#include <grouped.cuh>

constexpr int BATCH = 16;  // Segments loaded at once

struct Args {
  Partials partials;
  const int *slots, *positions;
  u16* out;
  int out_row, out_head;  // Strides
};

KERNEL(32, 1) {
  const int row = blockIdx.x / HEADS, head = blockIdx.x % HEADS;
  const int count = args.slots[row] < 0 ? 0 : count_segments(args.positions[row]);
  const i64 first_cell = i64{blockIdx.x} * MAX_SEGMENTS;
  await_inputs();
  start_next_kernel();

  Softmax total;
  float4 sums{};
  for (int start = 0; start < count; start += BATCH) {
    Softmax softmaxes[BATCH];
    float4 parts[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
      const i64 cell = first_cell + min(start + i, count - 1);
      softmaxes[i] = args.partials.softmaxes[cell];
      parts[i] = reinterpret_cast<const float4*>(args.partials.sums + cell * WIDTH)[threadIdx.x];
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (start + i >= count) break;
      const Merge merge(total, softmaxes[i]);
      const float4 part = parts[i];
      sums = {merge(sums.x, part.x), merge(sums.y, part.y), merge(sums.z, part.z), merge(sums.w, part.w)};
    }
  }
  uint2* out = reinterpret_cast<uint2*>(args.out + i64{row} * args.out_row + head * args.out_head);
  out[threadIdx.x] = {finished(sums.x, sums.y, total), finished(sums.z, sums.w, total)};
}
