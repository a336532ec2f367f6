// What the matrix products share. A *unit* is 64 features by 128 inputs (64 if dense), and a *block* is all the
// units of 64 features: see layout.py.
#pragma once

#include <common.cuh>

enum { DENSE, FP8, MXFP4, MXFP8, W8A16 };
constexpr bool DECODED = FORMAT != DENSE && FORMAT != FP8;  // To bfloat16s, in registers.
constexpr int UNIT_BYTES = FORMAT == MXFP4 ? 4096 : 8192;
constexpr int SCALE_BYTES = FORMAT == DENSE ? 0 : FORMAT == FP8 || FORMAT == W8A16 ? 32 : 256;
constexpr int LINES = DECODED ? 2 : 1;   // Of 128 bytes of a row's inputs, for each unit.
constexpr float DECODED_UNDO = 0x1p32f;  // Multiplies every finished sum of decoded weights: see layout.py.
constexpr float UNDO = DECODED ? DECODED_UNDO : 1;
constexpr float NOTHING = -0.0f;  // Adding it changes no bit, not even of a zero.

// Which tile of rows and which column of features a job takes. So many tiles of rows form a band, which sweeps the
// weights together and so shares them through L2.
DEVICE int2 find_in_band(int index, int num_row_tiles, int num_columns, int band_tiles) {
  const int band = index / (band_tiles * num_columns) * band_tiles, within = index % (band_tiles * num_columns);
  const int height = min(num_row_tiles - band, band_tiles);
  return {band + within % height, within / height};
}

// With TURNS, warpgroups take turns at the tensor cores, so that one scales its FP8 sums while another multiplies.
// A named barrier would not do: the compiler moves the wait for one ahead of the scaling that is to overlap it.
template <bool TURNS, int COUNT, class F>
DEVICE void start_in_turn(Barrier (&turns)[COUNT], int team, u32& turn, F start_products) {
  if (TURNS) turns[team].wait(turn ^= 1);
  mma_fence(), start_products(), mma_commit();
  if (TURNS && threadIdx.x % 32 == 0) turns[(team + 1) % COUNT].arrive();
}

// The block's warps share the stages, since the lanes of one warp would set up their barriers one after another.
DEVICE void init_ring(Barrier* full, Barrier* empty, int num_stages, int num_fillers, int num_users) {
  if (threadIdx.x % 32) return;
  for (int stage = threadIdx.x / 32; stage < num_stages; stage += blockDim.x / 32) {
    full[stage].init(num_fillers);
    empty[stage].init(num_users);
  }
  fence_async();
}

// A warp is done with a stage, which every CUDA block of its cluster helps to fill.
template <int CLUSTER_SIZE = 1>
DEVICE void release(Barrier& empty) {
  __syncwarp();
  if (threadIdx.x % 32 < CLUSTER_SIZE) empty.template arrive_in<CLUSTER_SIZE>(threadIdx.x % 32);
}

DEVICE float gated(float gate, float up, float limit) {
  gate = minimum(gate, limit);
  return __fdividef(gate, 1 + __expf(-gate)) * maximum(minimum(up, limit), -limit);
}
