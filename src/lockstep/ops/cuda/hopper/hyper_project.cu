// The first half of `hyper_step`: writes any update to the streams, and sums their products with `fn` and their squares
// over each slice of 32 channels. A block is one warp, a slice, and every `row_step`-th row.
#include <common.cuh>

struct Args {
  float* streams;
  const u16* update;
  const float *mix, *fn;
  float* partials;  // [rows, slices, 32]: the 24 products, then the squares.
  int row_stride, stream_stride, update_stride, mix_stride, num_rows, row_step, hidden;
};

struct Cells {
  float streams[4], update, mix;

  DEVICE Cells(const Args& args, i64 row, int channel) : streams{}, update{}, mix{} {
    if (row >= args.num_rows) return;
    if (UPDATES && threadIdx.x < 20) mix = args.mix[row * args.mix_stride + threadIdx.x];
    if (channel >= args.hidden) return;
    if (UPDATES) update = __uint_as_float(args.update[row * args.update_stride + channel] << 16);
    UNROLL for (int j = 0; j < 4; j++) streams[j] =
        args.streams[row * args.row_stride + j * args.stream_stride + channel];
  }
};

// Lane i ends with the warp's total of `sums[i]`. At each step a lane keeps half of what it has, and sends the rest.
template <int HALF>
DEVICE float totals(float (&sums)[32]) {
  const bool upper = threadIdx.x & HALF;
  UNROLL for (int i = 0; i < HALF; i++) {
    const float kept = upper ? sums[i + HALF] : sums[i], sent = upper ? sums[i] : sums[i + HALF];
    sums[i] = kept + __shfl_xor_sync(~0u, sent, HALF);
  }
  if constexpr (HALF > 1) return totals<HALF / 2>(sums);
  return sums[0];
}

KERNEL(32, 12) {
  start_next_kernel();
  const int num_slices = (args.hidden + 31) / 32, slice = blockIdx.x % num_slices, channel = slice * 32 + threadIdx.x;
  float fn[24][4];
  UNROLL for (int i = 0; i < 96; i++) fn[i / 4][i % 4] = args.fn[i * args.hidden + min(channel, args.hidden - 1)];
  await_inputs();
  Cells next(args, blockIdx.x / num_slices, channel);
  for (i64 row = blockIdx.x / num_slices; row < args.num_rows; row += args.row_step) {
    const Cells cells = next;
    next = Cells(args, row + args.row_step, channel);
    if (const i64 later = row + 4 * args.row_step; later < args.num_rows && threadIdx.x < 16)
      prefetch_line(args.streams + later * args.row_stride + threadIdx.x / 4 * args.stream_stride +
                    min(slice * 32 + int(threadIdx.x) % 4 * 8, args.hidden - 1));
    float sums[32] = {};
    UNROLL for (int k = 0; k < 4; k++) {
      float x = cells.streams[k];
      if (UPDATES) {  // To the bit as `hyper_write` does.
        x = __shfl_sync(~0u, cells.mix, k) * cells.update;
        UNROLL for (int j = 0; j < 4; j++) x = fmaf(__shfl_sync(~0u, cells.mix, 4 + 4 * j + k), cells.streams[j], x);
        if (channel < args.hidden) args.streams[row * args.row_stride + k * args.stream_stride + channel] = x;
      }
      UNROLL for (int i = 0; i < 24; i++) sums[i] = fmaf(x, fn[i][k], sums[i]);
      sums[24] = fmaf(x, x, sums[24]);
    }
    args.partials[(row * num_slices + slice) * 32 + threadIdx.x] = totals<16>(sums);
  }
}
