// The sums that `hyper_mix` needs, over each slice of 512 of a stream's HIDDEN channels: the products with `fn`, and
// the squares. A block takes one slice of eight rows in every `row_step`, and keeps the slice's weights in
// registers.
//
// The tensor cores take every value as two bfloat16s, the second being what the first leaves over.
#include <common.cuh>

struct Args {
  const float *streams, *fn;
  float* partials;  // [rows, slices, 32]: the 24 products, and last the squares.
  int row_stride, stream_stride, num_rows, row_step;
};

constexpr int WARPS = 8, STEPS = 4, SLICE = WARPS * STEPS * 16, STREAM_SLICES = (HIDDEN + SLICE - 1) / SLICE;

struct Shared {
  float sums[2][WARPS][8][36];  // Tiles alternate. A row has 32, and is padded to spread the banks.
};

struct Halves {
  u32 high, low;

  DEVICE static Halves of(float first, float second) {
    const u32 high = to_bfloat16s(first, second);
    return {high, to_bfloat16s(first - __uint_as_float(high << 16), second - __uint_as_float(high & 0xFFFF0000))};
  }
};

// A lane's four channels of each step.
DEVICE void load_steps(float4 (&values)[STEPS], const float* line, int channel) {
  UNROLL for (int i = 0; i < STEPS; i++) {
    const bool inside = HIDDEN % SLICE == 0 || channel + 16 * i < HIDDEN;
    values[i] = inside ? *reinterpret_cast<const float4*>(line + channel + 16 * i) : float4{};
  }
}

KERNEL(WARPS * 32, 2) {
  start_next_kernel();
  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, line = lane / 4;
  const int slice = blockIdx.x % (4 * STREAM_SLICES), stream = slice / STREAM_SLICES;
  const int channel = slice % STREAM_SLICES * SLICE + warp * STEPS * 16 + lane % 4 * 4;
  float4 values[STEPS];
  u32 weights[3][STEPS][4];  // The high halves of eight outputs' weights, above their low halves.
  UNROLL for (int m = 0; m < 3; m++) {
    load_steps(values, args.fn + ((8 * m + line) * 4 + stream) * HIDDEN, channel);
    UNROLL for (int i = 0; i < STEPS; i++) {
      const Halves left = Halves::of(values[i].x, values[i].y), right = Halves::of(values[i].z, values[i].w);
      weights[m][i][0] = left.high, weights[m][i][1] = left.low;
      weights[m][i][2] = right.high, weights[m][i][3] = right.low;
    }
  }
  await_inputs();

  // From the last rows back, since `hyper_step` has left those in L2.
  const int first_row = (args.num_rows - 1) / 8 * 8 - blockIdx.x / (4 * STREAM_SLICES) * 8;
  const auto load_tile = [&](int row) {
    load_steps(values,
               args.streams + i64{min(row + line, args.num_rows - 1)} * args.row_stride + stream * args.stream_stride,
               channel);
  };
  load_tile(first_row);
  for (int row = first_row, turn = 0; row >= 0; row -= args.row_step, turn ^= 1) {
    float products[3][4] = {}, squares = 0;
    UNROLL for (int i = 0; i < STEPS; i++) {
      const float4 x = values[i];
      const Halves left = Halves::of(x.x, x.y), right = Halves::of(x.z, x.w);
      squares = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, squares))));
      UNROLL for (int m = 0; m < 3; m++) warp_mma_bf16(products[m], weights[m][i], left.low, right.low);
      UNROLL for (int m = 0; m < 3; m++) warp_mma_bf16(products[m], weights[m][i], left.high, right.high);
    }
    if (row >= args.row_step) load_tile(row - args.row_step);
    auto& sums = shared.sums[turn];
    UNROLL for (int i = 0; i < 6; i++) {
      sums[warp][lane % 4 * 2 + i % 2][i / 2 * 8 + line] = products[i / 2][i % 2] + products[i / 2][2 + i % 2];
    }
    squares += __shfl_xor_sync(~0u, squares, 1);
    sums[warp][line][24] = squares + __shfl_xor_sync(~0u, squares, 2);
    __syncthreads();
    for (int own = warp; own < 8 && row + own < args.num_rows; own += WARPS) {
      float total = 0;
      UNROLL for (int i = 0; i < WARPS; i++) total += sums[i][own][min(lane, 24)];
      args.partials[(i64{row + own} * 4 * STREAM_SLICES + slice) * 32 + lane] = total;
    }
  }
}
