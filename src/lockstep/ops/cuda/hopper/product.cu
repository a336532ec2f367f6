// The product of rows with a packed matrix, or of each expert's rows with that expert.
//
// Weights are the tensor cores' left operand, so a few rows fill the narrow side. One warp streams units into a ring of
// stages, LOADERS warps gather the rows' inputs beside them, and each of TEAMS warpgroups multiplies BLOCKS blocks.
//
// Each of PARTS parts of the inputs is one chain, and the parts are added in order, whatever the other constants:
//   FORMAT, GATED, ROUTED, FLOAT32 (the output), PAIRED (two outputs can be stored at once)
//   AFFINE (there is a bias or a scale), RAGGED (the inputs end within a unit)
//   ROWS in a tile. One with fewer takes the narrowest of WIDTHS widths, NARROWING apart, that holds them
//   UNITS of each block in a stage, STAGES, TEAMS, BLOCKS, LOADERS, and ORDERED
#include <tile.cuh>
#include <units.cuh>

struct Args {
  const uint4* x;
  const float* x_scales;  // FP8: [groups, units, rows]
  const u8 *data, *scales;
  const Tile* tiles;
  const int* sources;  // The row of `x` for each place, if that is not the place itself.
  const float* bias;
  void* out;
  int x_stride, x_group_stride, x_chunks;  // In 16 bytes.
  int out_stride, out_group_stride;
  int num_rows, num_groups, n, num_blocks, num_units;
  int num_jobs, jobs_per_group, job_blocks;
  int read_once;
  float scale, limit;
};

constexpr int TILE_BLOCKS = TEAMS * BLOCKS;

struct Shared {
  u8 x[STAGES][UNITS * LINES][ROWS * 128];
  u8 weights[STAGES][TILE_BLOCKS][UNITS][UNIT_BYTES];
  u8 scales[STAGES][TILE_BLOCKS][SCALE_BYTES ? UNITS * SCALE_BYTES : 16];
  float x_scales[STAGES][UNITS][FORMAT == FP8 ? ROWS : 2];
  Barrier full[STAGES], empty[STAGES], turns[TEAMS];
};

// One tile of rows, and some tiles of features.
struct Job {
  const u8 *data, *scales;
  int first_row, num_rows, group, first_block, end_block;
};

DEVICE bool find_job(const Args& args, int index, Job& job) {
  if (index >= args.num_jobs) return false;
  int column;
  if constexpr (ROUTED) {
    const Tile& tile = args.tiles[index / args.jobs_per_group];
    const int2 places = __ldcg(&tile.places);
    job.data = reinterpret_cast<const u8*>(__ldcg(tile.addresses + (GATED ? 0 : 2)));
    job.scales = reinterpret_cast<const u8*>(__ldcg(tile.addresses + (GATED ? 1 : 3)));
    job.first_row = places.x, job.num_rows = places.y, job.group = 0, column = index;
  } else {
    const int2 at =
        find_in_band(index, (args.num_rows + ROWS - 1) / ROWS, args.num_groups * args.jobs_per_group, 1024 / ROWS);
    column = at.y, job.group = column / args.jobs_per_group;
    job.first_row = at.x * ROWS, job.num_rows = min(args.num_rows - job.first_row, ROWS);
    const i64 units_before = i64{job.group} * args.num_blocks * args.num_units;
    job.data = args.data + units_before * UNIT_BYTES, job.scales = args.scales + units_before * SCALE_BYTES;
  }
  job.first_block = column % args.jobs_per_group * args.job_blocks;
  job.end_block = min(job.first_block + args.job_blocks, args.num_blocks);
  return job.num_rows > 0;
}

// The copy engine takes long over each copy however small, so the warp's lanes copy the scales.
DEVICE void stream_weights(const Args& args, Shared& shared, int lane) {
  constexpr int SCALE_CHUNKS = sizeof shared.scales[0][0] / 16;
  Ring<STAGES> ring;
  Job job;
  for (int index = blockIdx.x; find_job(args, index, job); index += gridDim.x) {
    for (int block = job.first_block; block < job.end_block; block += TILE_BLOCKS) {
      const int num_blocks = min(job.end_block - block, TILE_BLOCKS);
      const u8* data = job.data + i64{block + lane} * args.num_units * UNIT_BYTES;
      const u8* scales = job.scales + i64{block} * args.num_units * SCALE_BYTES;
      _Pragma("unroll 1") for (int unit = 0; unit < args.num_units; unit += UNITS, ring.advance()) {
        Barrier& full = shared.full[ring.stage];
        shared.empty[ring.stage].wait(ring.parity ^ 1);
        if (lane == 0) full.arrive_expecting(num_blocks * UNITS * UNIT_BYTES);
        __syncwarp();
        if (lane < num_blocks)
          copy_bulk(shared.weights[ring.stage][lane], data + unit * UNIT_BYTES, UNITS * UNIT_BYTES, full,
                    args.read_once);
        if constexpr (SCALE_BYTES > 0) {
          UNROLL for (int first = 0; first < TILE_BLOCKS * SCALE_CHUNKS; first += 32) {
            const int b = (first + lane) / SCALE_CHUNKS, offset = (first + lane) % SCALE_CHUNKS * 16;
            const u8* from = scales + u32((b * args.num_units + unit) * SCALE_BYTES + offset);
            if (b < num_blocks) copy_async<16>(shared.scales[ring.stage][b] + offset, from);
          }
          full.arrive_after_copies();
        }
      }
    }
  }
  start_next_kernel();  // Its weights then take the bandwidth that this one's leave.
}

// Eight threads share a row, and a warp takes eight rows in two passes. Rows past the tile's end are left as they were,
// and spoil only their own results.
DEVICE void gather_rows(const Args& args, Shared& shared, int thread) {
  constexpr int THREADS = LOADERS * 32, PASSES = (ROWS / 8 + LOADERS - 1) / LOADERS * 2;
  constexpr int SCALE_PASSES = FORMAT == FP8 ? (ROWS + THREADS - 1) / THREADS : 0;
  const int chunk = thread % 8, own_row = thread / 32 * 8 + thread % 32 / 8;
  const int cells[2] = {swizzled(own_row, chunk), swizzled(own_row + 4, chunk)};
  Ring<STAGES> ring;
  Job job;
  for (int index = blockIdx.x; find_job(args, index, job); index += gridDim.x) {
    const auto source = [&](int row) {
      return ROUTED && GATED ? __ldcg(args.sources + job.first_row + min(row, job.num_rows - 1)) : job.first_row + row;
    };
    u32 starts[PASSES], scale_starts[SCALE_PASSES + 1];
    UNROLL for (int i = 0; i < PASSES; i++) {
      starts[i] =
          u32(source(own_row + i / 2 * LOADERS * 8 + i % 2 * 4)) * args.x_stride + job.group * args.x_group_stride;
    }
    UNROLL for (int i = 0; i < SCALE_PASSES; i++) {
      scale_starts[i] = source(thread + i * THREADS) + job.group * args.num_units * args.num_rows;
    }
    const int num_tiles = (job.end_block - job.first_block + TILE_BLOCKS - 1) / TILE_BLOCKS;
    _Pragma("unroll 1") for (int left = num_tiles * args.num_units, unit = 0; left > 0; left -= UNITS, ring.advance()) {
      const u32 first_chunk = unit * LINES * 8 + chunk;
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      UNROLL for (int i = 0; i < PASSES; i++) {
        const uint4* row = args.x + u32(starts[i] + first_chunk);
        if (i / 2 * LOADERS * 8 + i % 2 * 4 >= job.num_rows - own_row) continue;
        UNROLL for (int line = 0; line < UNITS * LINES; line++) {
          copy_async<16>(shared.x[ring.stage][line] + cells[i % 2] + i / 2 * LOADERS * 1024, row + line * 8,
                         !RAGGED || int(first_chunk) + line * 8 < args.x_chunks);
        }
      }
      UNROLL for (int i = 0; i < SCALE_PASSES * UNITS; i++) {
        const int row = thread + i / UNITS * THREADS;
        const float* scales = args.x_scales + u32(scale_starts[i / UNITS] + (unit + i % UNITS) * args.num_rows);
        if (row < job.num_rows) copy_async<4>(&shared.x_scales[ring.stage][i % UNITS][row], scales);
      }
      shared.full[ring.stage].arrive_after_copies();
      unit = unit + UNITS < args.num_units ? unit + UNITS : 0;
    }
  }
}

// Each `multiply_*` adds one stage to `sums`.

// The products are left running.
template <int COUNT>
DEVICE void multiply_dense(Shared& shared, int stage, int team, float (&sums)[BLOCKS][COUNT]) {
  const u64 x = describe(shared.x[stage]), weights = describe(shared.weights[stage][team * BLOCKS]);
  mma_fence();
  UNROLL for (int step = 0; step < UNITS * 4; step++) {
    UNROLL for (int b = 0; b < BLOCKS; b++) {
      const int unit = step / 4, within = step % 4 * 2;
      const u64 features = weights + (b * UNITS + unit) * UNIT_BYTES / 16 + within, rows = x + unit * ROWS * 8 + within;
      mma_bf16(sums[b], features, rows, true);
    }
  }
  mma_commit();
}

// The tensor cores add FP8 products with few bits, so each unit is summed apart, then scaled and added in float32.
template <int COUNT>
DEVICE void multiply_fp8(Shared& shared, int stage, int team, u32& turn, float (&sums)[BLOCKS][COUNT]) {
  constexpr int TOGETHER = UNITS * BLOCKS * COUNT <= 64 ? UNITS * BLOCKS : 1;
  const u64 x = describe(shared.x[stage]), weights = describe(shared.weights[stage][team * BLOCKS]);
  UNROLL for (int first = 0; first < UNITS * BLOCKS; first += TOGETHER) {
    float parts[TOGETHER][COUNT];
    start_in_turn<ORDERED>(shared.turns, team, turn, [&] {
      UNROLL for (int step = 0; step < 4 * TOGETHER; step++) {
        const int i = step % TOGETHER, unit = (first + i) / BLOCKS, b = (first + i) % BLOCKS,
                  within = step / TOGETHER * 2;
        mma_fp8(parts[i], weights + (b * UNITS + unit) * UNIT_BYTES / 16 + within, x + unit * ROWS * 8 + within,
                within);
      }
    });
    mma_wait<0>(), pin(parts);
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      const int unit = (first + i) / BLOCKS, b = (first + i) % BLOCKS;
      const float2 own =
          reinterpret_cast<float2*>(shared.scales[stage][team * BLOCKS + b])[unit * 4 + threadIdx.x / 32 % 4];
      UNROLL for (int j = 0; j < COUNT; j += 4) {
        const float2 rows = reinterpret_cast<float2*>(shared.x_scales[stage][unit])[j + threadIdx.x % 4];
        UNROLL for (int k = 0; k < 4; k++) {
          const float scale = (GATED && k >= 2 ? own.y : own.x) * (k % 2 ? rows.y : rows.x);
          sums[b][j + k] = fmaf(parts[i][j + k], scale, sums[b][j + k]);
        }
      }
    }
    pin(sums);
  }
}

// A thread holds two adjacent features of each of its rows, or a gate and its up.
template <int COUNT>
DEVICE void store(const Args& args, const Job& job, int block, const float (&sums)[COUNT]) {
  constexpr int SIZE = FLOAT32 ? 4 : 2;
  const int feature = (block * 32 + threadIdx.x % 128 / 4) * (GATED ? 1 : 2), own_row = threadIdx.x % 4 * 2;
  if (block >= job.end_block || feature >= args.n) return;
  const bool both = !GATED && (PAIRED || feature + 1 < args.n), biased = AFFINE && args.bias;
  const float biases[2] = {biased ? args.bias[feature] : 0, biased && both ? args.bias[feature + 1] : 0};
  const i64 first = i64{job.first_row + own_row} * args.out_stride + i64{job.group} * args.out_group_stride + feature;
  UNROLL for (int j = 0; j < COUNT / 2; j++) {
    const int row = j / 2 * 8 + j % 2;
    float a = sums[j / 2 * 4 + j % 2] * UNDO, b = sums[j / 2 * 4 + j % 2 + 2] * UNDO;
    if (AFFINE) a = (a + biases[0]) * args.scale, b = (b + biases[1]) * args.scale;
    if (GATED) a = gated(a, b, args.limit);
    const u32 words[2] = {FLOAT32 ? __float_as_uint(a) : to_bfloat16s(a, b), __float_as_uint(b)};
    u8* cell = static_cast<u8*>(args.out) + first * SIZE + u32(args.out_stride * SIZE) * u64(row);
    const bool live = row < job.num_rows - own_row;
    if constexpr (PAIRED && !GATED) {
      store_if<2 * SIZE>(live, cell, words[0], words[1]);
    } else {
      store_if<SIZE>(live, cell, words[0]);
      if (!GATED) store_if<SIZE>(live && both, cell + SIZE, FLOAT32 ? words[1] : words[0] >> 16);
    }
  }
}

// One part of the inputs.
template <int COUNT>
DEVICE void multiply_part(Shared& shared, int num_units, int team, Ring<STAGES>& ring, u32& turn,
                          float (&sums)[BLOCKS][COUNT]) {
  int unit = 0, last_stage = 0;
  pin(sums);
  _Pragma("unroll 1") do {
    const int stage = ring.stage;
    shared.full[stage].wait(ring.parity);
    if constexpr (FORMAT == DENSE) {
      multiply_dense(shared, stage, team, sums), mma_wait<1>();
      if (unit) release(shared.empty[last_stage]);
    } else if constexpr (FORMAT == FP8) {
      multiply_fp8(shared, stage, team, turn, sums);
      release(shared.empty[stage]);
    } else {
      const u8 *data = shared.weights[stage][team * BLOCKS][0], *scales = shared.scales[stage][team * BLOCKS];
      if constexpr (COUNT <= 8) {
        multiply_by_warps<UNITS>(data, scales, RowFragments(shared.x[stage][0], 0, ROWS * 128), sums);
      } else {
        multiply_decoded<UNITS>(data, scales, describe(shared.x[stage]), ROWS * 8, sums);
      }
      release(shared.empty[stage]);
    }
    last_stage = stage, ring.advance();
  }
  while ((unit += UNITS) < num_units);
  if (FORMAT == DENSE) mma_wait<0>(), pin(sums), release(shared.empty[last_stage]);
}

template <int WIDTH, int NARROWER>
DEVICE void multiply(const Args& args, Shared& shared, const Job& job, int team, Ring<STAGES>& ring, u32& turn) {
  if constexpr (NARROWER > 0)
    if (job.num_rows <= WIDTH - NARROWING)
      return multiply<WIDTH - NARROWING, NARROWER - 1>(args, shared, job, team, ring, turn);
  for (int block = job.first_block; block < job.end_block; block += TILE_BLOCKS) {
    float sums[BLOCKS][WIDTH / 2] = {};
    multiply_part(shared, args.num_units / PARTS, team, ring, turn, sums);
    _Pragma("unroll 1") for (int part = 1; part < PARTS; part++) {
      float terms[BLOCKS][WIDTH / 2] = {};
      multiply_part(shared, args.num_units / PARTS, team, ring, turn, terms);
      UNROLL for (int b = 0; b < BLOCKS; b++) { UNROLL for (int i = 0; i < WIDTH / 2; i++) sums[b][i] += terms[b][i]; }
    }
    UNROLL for (int b = 0; b < BLOCKS; b++) store(args, job, block + team * BLOCKS + b, sums[b]);
  }
}

KERNEL(TEAMS * 128 + 32 + LOADERS * 32, 1) {
  constexpr bool TRADES_REGISTERS = (TEAMS == 2 || TEAMS == 3) && LOADERS == 3;
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_index();
  if (ORDERED && threadIdx.x < TEAMS) shared.turns[threadIdx.x].init(4);
  init_ring(shared.full, shared.empty, STAGES, 1 + (LOADERS + (SCALE_BYTES > 0)) * 32, TEAMS * 4);
  __syncthreads();
  // Weights need no wait. Nor do tiles, if a kernel since the sort has waited before starting the next: the one that
  // rounds FP8 inputs, or else the first product.
  if (warp != TEAMS * 4 || (ROUTED && GATED && FORMAT != FP8)) await_inputs();
  if (warp >= TEAMS * 4) {
    if constexpr (TRADES_REGISTERS) release_registers<56>();
    if (warp > TEAMS * 4) gather_rows(args, shared, threadIdx.x - TEAMS * 128 - 32);
    if (warp == TEAMS * 4) stream_weights(args, shared, threadIdx.x % 32);
  } else {
    if constexpr (TRADES_REGISTERS) claim_registers<TEAMS == 2 ? 224 : 152>();
    u32 turn = warp >= 4;  // The first team's first wait passes at once.
    Ring<STAGES> ring;
    Job job;
    for (int index = blockIdx.x; find_job(args, index, job); index += gridDim.x)
      multiply<ROWS, WIDTHS - 1>(args, shared, job, warp / 4, ring, turn);
  }
}
