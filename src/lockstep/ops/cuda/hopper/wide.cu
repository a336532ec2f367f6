// The product of many rows with a dense or FP8 matrix, with the same bits as product.cu's.
//
// Rows are the tensor cores' left operand: each of two warpgroups takes 64 of them and all of a tile's BLOCKS blocks.
// The copy engine brings rows and weights, and takes the results away while the next tile is multiplied. The CLUSTER
// CUDA blocks that run together take adjacent rows, and each fetches a part of the weights for all.
//
// EXPANDED weights were just decoded by expand.cu.
//
// The other constants: FORMAT, GATED, FLOAT32 (the output), PARTS, STAGES, SPAN (features that share an FP8 scale),
// and the STRIPS of 128 bytes of its rows' results that a warp can have waiting
#include <weights.cuh>

struct Args {
  TensorMap x, out;       // [groups, rows, bytes]
  const float* x_scales;  // FP8: [groups, units, rows]
  const u8 *data, *scales;
  int num_rows, num_groups, x_groups, num_blocks, num_units;
  float limit;
};

constexpr int TEAMS = 2, ROWS = TEAMS * 64;
constexpr int COUNT = BLOCKS * 32;  // Of a thread's sums: 8 for each 16 features.
constexpr float FACTOR = EXPANDED ? DECODED_UNDO : 1;
constexpr int BAND = 2048 / (CLUSTER * ROWS);
// A unit's FP8 products are summed in as few pieces as the registers allow. Of two, one team's scaling falls beside the
// other's products unasked.
constexpr int PIECES = BLOCKS > 3 ? 2 : 1;
constexpr bool ORDERED = PIECES == 1;

struct Shared {
  u8 x[STAGES][ROWS * 128];
  u8 weights[STAGES][BLOCKS * UNIT_BYTES];
  u8 results[TEAMS * 4][STRIPS][16 * 128];
  float scales[STAGES][BLOCKS * 8], x_scales[STAGES][FORMAT == FP8 ? ROWS : 4];
  Barrier full[STAGES], empty[STAGES], turns[TEAMS];
};

struct Job {
  int first_row, group, first_block;
};

template <class F>
DEVICE void for_each_job(const Args& args, F work) {
  const int num_row_tiles = (args.num_rows + CLUSTER * ROWS - 1) / (CLUSTER * ROWS);
  const int in_group = (args.num_blocks + BLOCKS - 1) / BLOCKS, num_columns = args.num_groups * in_group;
  for (int index = blockIdx.x / CLUSTER; index < num_row_tiles * num_columns; index += gridDim.x / CLUSTER) {
    const int2 at = find_in_band(index, num_row_tiles, num_columns, BAND);
    work(Job{int(at.x * CLUSTER + blockIdx.x % CLUSTER) * ROWS, at.y / in_group, at.y % in_group * BLOCKS});
  }
}

DEVICE void stream_weights(const Args& args, Shared& shared, int lane) {
  constexpr int SLICES = BLOCKS % CLUSTER ? CLUSTER : 1, SLICE_BYTES = UNIT_BYTES / SLICES;  // Of a unit.
  const int slice = lane * CLUSTER + blockIdx.x % CLUSTER;
  Ring<STAGES> ring;
  for_each_job(args, [&](Job job) {
    const int num_blocks = min(args.num_blocks - job.first_block, BLOCKS);
    const i64 first = i64{job.group} * args.num_blocks + job.first_block;
    const u8* data = args.data + (first + slice / SLICES) * args.num_units * UNIT_BYTES + slice % SLICES * SLICE_BYTES;
    const u8* scales = args.scales + (first + lane / 2) * args.num_units * SCALE_BYTES + lane % 2 * 16;
    _Pragma("unroll 1") for (int unit = 0; unit < args.num_units; unit++, ring.advance()) {
      Barrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      if (lane == 0) full.arrive_expecting(num_blocks * UNIT_BYTES);
      __syncwarp();
      if (slice < num_blocks * SLICES)
        copy_to_cluster<CLUSTER>(shared.weights[ring.stage] + slice * SLICE_BYTES, data + unit * UNIT_BYTES,
                                 SLICE_BYTES, full);
      if constexpr (FORMAT == FP8) {
        if (lane < 2 * num_blocks) copy_async<16>(shared.scales[ring.stage] + 4 * lane, scales + unit * SCALE_BYTES);
        full.arrive_after_copies();
      }
    }
  });
  start_next_kernel();
}

DEVICE void stream_rows(const Args& args, Shared& shared, int lane) {
  Ring<STAGES> ring;
  for_each_job(args, [&](Job job) {
    const float* scales = args.x_scales + i64{job.group} * args.num_units * args.num_rows + job.first_row + lane;
    _Pragma("unroll 1") for (int unit = 0; unit < args.num_units; unit++, scales += args.num_rows, ring.advance()) {
      Barrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      if (lane == 0) {
        full.arrive_expecting(ROWS * 128);
        load_box(shared.x[ring.stage], args.x, unit * 128, job.first_row, min(job.group, args.x_groups - 1), full);
      }
      if constexpr (FORMAT == FP8) {
        UNROLL for (int row = 0; row < ROWS; row += 32) {
          if (job.first_row + lane + row < args.num_rows)
            copy_async<4>(&shared.x_scales[ring.stage][lane + row], scales + row);
        }
        full.arrive_after_copies();
      }
    }
  });
}

// Each `multiply_*` adds one stage to `sums`.

// The products are left running.
template <int SIZE>
DEVICE void multiply_dense(Shared& shared, int stage, int team, float (&sums)[SIZE]) {
  const u64 x = describe(shared.x[stage] + team * 64 * 128), weights = describe(shared.weights[stage]);
  mma_fence();
  UNROLL for (int within = 0; within < 8; within += 2) mma_bf16(sums, x + within, weights + within, true);
  mma_commit();
}

// The tensor cores add FP8 products with few bits, so each unit is summed apart, then scaled and added in float32.
template <int SIZE>
DEVICE void multiply_fp8(Shared& shared, int stage, int team, u32& turn, float (&sums)[SIZE]) {
  constexpr int PIECE = SIZE / PIECES, ALIKE = SPAN / 2;
  const u64 x = describe(shared.x[stage] + team * 64 * 128), weights = describe(shared.weights[stage]);
  const float* of_rows = shared.x_scales[stage] + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  UNROLL for (int first = 0; first < SIZE; first += PIECE) {
    float parts[PIECE], scales[PIECE / ALIKE][GATED + 1][2];  // The last is by row.
    start_in_turn<ORDERED>(shared.turns, team, turn, [&] {
      UNROLL for (int within = 0; within < 8; within += 2)
          mma_fp8(parts, x + within, weights + first * 16 + within, within);
    });
    // All that is done before the wait is free. What follows it delays this team's next turn.
    UNROLL for (int j = 0; j < PIECE; j += ALIKE) {
      UNROLL for (int i = 0; i < 2 * (GATED + 1); i++) scales[j / ALIKE][i / 2][i % 2] =
          shared.scales[stage][(first + j) / 4 + i / 2] * of_rows[i % 2 * 8];
    }
    if (!GATED || SPAN == 64) pin(scales);  // Or else they are too many for the registers.
    mma_wait<0>(), pin(parts);
    if (first + PIECE == SIZE) release<CLUSTER>(shared.empty[stage]);
    UNROLL for (int j = 0; j < PIECE; j++) sums[first + j] =
        fmaf(parts[j], scales[j / ALIKE][GATED * j / 4 % 2][j / 2 % 2], sums[first + j]);
    pin(sums);
  }
}

// Of every 16 features a thread holds four adjacent ones, or two gates and their ups, for each of two rows.
DEVICE void store(const Args& args, Shared& shared, Job job, Ring<STRIPS>& ring, const float (&sums)[COUNT]) {
  constexpr int BYTES = GATED ? 4 : FLOAT32 ? 16 : 8, STEPS = 32 / BYTES;  // A thread's in a step, and a strip's steps.
  const int warp = warp_index(), lane = threadIdx.x % 32;
  UNROLL for (int first = 0; first < COUNT / 8; first += STEPS, ring.advance()) {
    u8* strip = shared.results[warp][ring.stage];
    await_boxes_read<STRIPS - 1>(), __syncwarp();
    UNROLL for (int i = 0; i < 2 * STEPS; i++) {
      const float* own = sums + 8 * (first + i / 2) + i % 2 * 2;
      const float a = own[0] * FACTOR, b = own[4] * FACTOR, c = own[1] * FACTOR, d = own[5] * FACTOR;
      const int offset = (i / 2 * 4 + lane % 4) * BYTES;
      void* cell = strip + swizzled(lane / 4, offset / 16) + offset % 16 + i % 2 * 1024;
      if (GATED) {
        *static_cast<u32*>(cell) = to_bfloat16s(gated(a, b, args.limit), gated(c, d, args.limit));
      } else if (FLOAT32) {
        *static_cast<float4*>(cell) = {a, b, c, d};
      } else {
        *static_cast<uint2*>(cell) = {to_bfloat16s(a, b), to_bfloat16s(c, d)};
      }
    }
    fence_async(), __syncwarp();
    if (lane == 0)
      store_box(args.out, (job.first_block * 4 + first) * 4 * BYTES, job.first_row + warp * 16, job.group, strip);
  }
}

// One part of the inputs.
DEVICE void multiply_part(Shared& shared, int num_units, int team, Ring<STAGES>& ring, u32& turn,
                          float (&sums)[COUNT]) {
  int unit = 0, last_stage = 0;
  pin(sums);
  _Pragma("unroll 1") do {
    shared.full[ring.stage].wait(ring.parity);
    if constexpr (FORMAT == DENSE) {
      multiply_dense(shared, ring.stage, team, sums), mma_wait<1>();
      if (unit) release<CLUSTER>(shared.empty[last_stage]);
    } else {
      multiply_fp8(shared, ring.stage, team, turn, sums);
    }
    last_stage = ring.stage, ring.advance();
  }
  while (++unit < num_units);
  if (FORMAT == DENSE) mma_wait<0>(), pin(sums), release<CLUSTER>(shared.empty[last_stage]);
}

DEVICE void multiply(const Args& args, Shared& shared, int team) {
  u32 turn = team > 0;  // The first team's first wait passes at once.
  Ring<STAGES> ring;
  Ring<STRIPS> strips;
  for_each_job(args, [&](Job job) {
    float sums[COUNT] = {};
    multiply_part(shared, args.num_units / PARTS, team, ring, turn, sums);
    _Pragma("unroll 1") for (int part = 1; part < PARTS; part++) {
      float terms[COUNT] = {};
      multiply_part(shared, args.num_units / PARTS, team, ring, turn, terms);
      UNROLL for (int i = 0; i < COUNT; i++) sums[i] += terms[i];
    }
    store(args, shared, job, strips, sums);
  });
  await_boxes_read<0>();
}

CLUSTER_KERNEL(TEAMS * 128 + 128, CLUSTER) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index();
  if (threadIdx.x < TEAMS) shared.turns[threadIdx.x].init(4);
  init_ring(shared.full, shared.empty, STAGES, FORMAT == FP8 ? 2 + 64 : 2, CLUSTER * TEAMS * 4);
  sync_cluster();
  if (warp != TEAMS * 4 || EXPANDED) await_inputs();  // Other weights need no wait.
  if (warp >= TEAMS * 4) {
    release_registers<40>();
    if (warp == TEAMS * 4) stream_weights(args, shared, threadIdx.x % 32);
    if (warp == TEAMS * 4 + 1) stream_rows(args, shared, threadIdx.x % 32);
  } else {
    claim_registers<232>();
    multiply(args, shared, warp / 4);
  }
  __syncwarp(), sync_cluster();  // Another block may still arrive at this one's barriers.
}
