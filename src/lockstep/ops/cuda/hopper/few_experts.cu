// One of MXFP4 experts' two products for at most eight rows, with the same bits as product.cu's. It needs no sort
// before it, and the second product ends with the weighted sum.
//
// A *tile* is an expert that some row chose, and a *place* is one of those rows within the tiles laid end to end. Every
// CUDA block lists the tiles for itself. A *task* is one block of features of one tile. Each of TEAMS warpgroups takes
// its own tasks, and has a warp that streams their weights through a ring of stages of UNITS units.
//
// The first product (GATED) deals all tasks out to the grid. In the second a cluster takes one block of features, its
// CLUSTER CUDA blocks share the tiles, and the first of them weights and adds the results.
//
// The other constants: FORMAT, ALL_UNITS (of a block), MAX_PAIRS, MAX_STAGES
#include <inputs.cuh>
#include <scan.cuh>
#include <units.cuh>

struct Args {
  const uint4* x;  // A row for each row, or in the second product for each place.
  const int* ids;
  const u64* addresses;
  const float* weights;
  const u16* add;
  u16* out;                // The other way round.
  int x_stride, x_chunks;  // In 16 bytes.
  int weights_stride, add_stride, out_stride;
  int num_rows, num_chosen, num_experts, n, num_blocks;
  int num_stages, stages_ahead;  // L2 is asked for so many stages more than a ring holds.
  float limit;
};

static_assert(THREADS == TEAMS * (128 + 32) && TEAMS >= 2);
static_assert(FORMAT == MXFP4);
constexpr int SPANS = ALL_UNITS;
constexpr int TASK_STAGES = ALL_UNITS / UNITS;
constexpr int STAGE_BYTES = UNITS * UNIT_BYTES, STAGE_SCALE_BYTES = UNITS * SCALE_BYTES;

struct Tile {
  const u8 *data, *scales;
  int first_place;
  u32 rows;  // A bit for each.
};

struct alignas(1024) Shared {
  Tile tiles[MAX_PAIRS + 1];  // One more marks the end of the places.
  u32 choosers[THREADS];      // The rows that chose each expert; later also its first place, in the upper half.
  int2 choices[MAX_PAIRS];    // Each pair's place or -1, and its weight.
  u32 warp_sums[32];
  Barrier full[MAX_STAGES], empty[MAX_STAGES], has_rows, received;
};

// What follows `Shared`, in sizes that depend on the rows. few_experts.py adds them up too.
struct Buffers {
  int height;  // Of the inputs, in rows.
  u8 *stages, *x, *scales;
  u32* terms;  // [places, pairs of features]

  DEVICE Buffers(const Args& args, Shared& shared) {
    height = GATED ? args.num_rows : args.num_rows * args.num_chosen;
    stages = reinterpret_cast<u8*>(&shared + 1);
    x = stages + args.num_stages * STAGE_BYTES;
    scales = x + ALL_UNITS * LINES * height * 128;
    terms = reinterpret_cast<u32*>(scales + args.num_stages * STAGE_SCALE_BYTES);
  }
};

// This CUDA block's tasks, and how its teams share them and the stages.
struct Tasks {
  int first_tile, count, num_teams, ring_stages;

  DEVICE Tasks(const Args& args, int num_tiles) {
    const int rank = blockIdx.x % CLUSTER;
    first_tile = num_tiles * rank / CLUSTER;
    if (GATED) {
      count = (num_tiles * args.num_blocks + gridDim.x - 1 - blockIdx.x) / gridDim.x;
    } else {
      count = num_tiles * (rank + 1) / CLUSTER - first_tile;
    }
    num_teams = min(count, TEAMS);
    ring_stages = args.num_stages / max(num_teams, 1);
  }

  // The tile and the block of features.
  DEVICE int2 find(const Args& args, int task) const {
    if (!GATED) return {first_tile + task, int(blockIdx.x / CLUSTER)};
    const u32 index = task * gridDim.x + blockIdx.x;
    return {int(index / args.num_blocks), int(index % args.num_blocks)};
  }
};

// A team's place in its ring.
struct Cursor {
  int first, end, stage;
  u32 parity = 0;

  DEVICE Cursor(const Tasks& tasks, int team)
      : first(team * tasks.ring_stages), end(first + tasks.ring_stages), stage(first) {}

  DEVICE void advance() {
    if (++stage < end) return;
    stage = first;
    parity ^= 1;
  }
};

DEVICE int place_of(int first_place, u32 rows, int row) { return first_place + __popc(rows & ((1 << row) - 1)); }

// The first product's inputs are on their way while the tiles are listed.
DEVICE void start_copying_rows(const Args& args, Shared& shared, const Buffers& buffers) {
  constexpr u32 CHUNKS = SPANS * 16;
  for (u32 index = threadIdx.x; index < args.num_rows * CHUNKS; index += THREADS) {
    const int row = index / CHUNKS, chunk = index % CHUNKS;
    u8* cell = buffers.x + chunk / 8 * buffers.height * 128 + swizzled(row, chunk % 8);
    copy_async<16>(cell, args.x + i64{row} * args.x_stride + chunk, chunk < args.x_chunks);
  }
  shared.has_rows.arrive_after_copies();
}

// Each thread stands for a pair, and for an expert. Returns the number of tiles.
DEVICE int list_tiles(const Args& args, Shared& shared, const Buffers& buffers) {
  const int own = threadIdx.x, row = own / args.num_chosen;
  const bool is_pair = row < args.num_rows;
  const int expert = is_pair ? __ldcg(args.ids + own) : -1;
  const u64* entry = args.addresses + min(own, args.num_experts - 1) * 4 + (GATED ? 0 : 2);
  const u64 data = __ldcg(entry), scales = __ldcg(entry + 1);
  const float weight =
      !GATED && is_pair ? __ldcg(args.weights + row * args.weights_stride + own % args.num_chosen) : 0.0f;
  if (GATED) start_copying_rows(args, shared, buffers);
  if (expert >= 0) atomicOr(&shared.choosers[expert], 1u << row);
  __syncthreads();

  // Places are summed in the low half, and tiles in the high half.
  const u32 rows = shared.choosers[own];
  const Scan<u32> scan(rows ? 1 << 16 | __popc(rows) : 0, shared.warp_sums);
  const int first_place = scan.before & 0xFFFF, num_tiles = scan.total >> 16;
  if (rows) {
    shared.tiles[scan.before >> 16] = {reinterpret_cast<const u8*>(data), reinterpret_cast<const u8*>(scales),
                                       first_place, rows};
    shared.choosers[own] = first_place << 16 | rows;
  }
  if (own == 0) shared.tiles[num_tiles].first_place = scan.total & 0xFFFF;
  __syncthreads();

  if (!GATED && is_pair) {
    const int place = expert < 0 ? -1 : place_of(shared.choosers[expert] >> 16, shared.choosers[expert], row);
    shared.choices[own] = {place, int(__float_as_uint(weight))};
  }
  return num_tiles;
}

// One thread does this for each team.
DEVICE void stream_weights(const Args& args, Shared& shared, const Buffers& buffers, const Tasks& tasks, int team) {
  const int num_steps = (tasks.count - team + tasks.num_teams - 1) / tasks.num_teams * TASK_STAGES;
  // The tile that a step reads, and which of its stages.
  const auto find = [&](u32 step) {
    const int2 task = tasks.find(args, team + step / TASK_STAGES * tasks.num_teams);
    return int2{task.x, int(task.y * TASK_STAGES + step % TASK_STAGES)};
  };
  Cursor ring(tasks, team);
  int ahead = tasks.ring_stages;
  _Pragma("unroll 1") for (int step = 0; step < num_steps; step++, ring.advance()) {
    const int2 at = find(step);
    const Tile& tile = shared.tiles[at.x];
    if (step >= tasks.ring_stages) {
      for (; ahead < min(step + args.stages_ahead, num_steps); ahead++) {
        const int2 later = find(ahead);
        prefetch_bulk(shared.tiles[later.x].data + i64{later.y} * STAGE_BYTES, STAGE_BYTES);
        prefetch_bulk(shared.tiles[later.x].scales + later.y * STAGE_SCALE_BYTES, STAGE_SCALE_BYTES);
      }
      shared.empty[ring.stage].wait(ring.parity ^ 1);
    }
    Barrier& full = shared.full[ring.stage];
    full.arrive_expecting(STAGE_BYTES + STAGE_SCALE_BYTES);
    copy_bulk(buffers.stages + ring.stage * STAGE_BYTES, tile.data + i64{at.y} * STAGE_BYTES, STAGE_BYTES, full, true);
    u8* scales = buffers.scales + ring.stage * STAGE_SCALE_BYTES;
    copy_bulk(scales, tile.scales + at.y * STAGE_SCALE_BYTES, STAGE_SCALE_BYTES, full, true);
    if (GATED && team == 0 && step == min(tasks.ring_stages, num_steps - 1)) start_next_kernel();
  }
}

// One task. The tensor cores take eight rows from `first_row` on, and those that are not wanted spoil only their own
// results.
DEVICE void multiply(Shared& shared, const Buffers& buffers, Cursor& ring, int first_row, float (&sums)[1][4]) {
  const int line_bytes = buffers.height * 128;
  RowFragments rows(buffers.x, first_row, line_bytes);
  _Pragma("unroll 1") for (int unit = 0; unit < ALL_UNITS; unit += UNITS, ring.advance()) {
    const u8* data = buffers.stages + ring.stage * STAGE_BYTES;
    const u8* scales = buffers.scales + ring.stage * STAGE_SCALE_BYTES;
    shared.full[ring.stage].wait(ring.parity);
    multiply_by_warps<UNITS>(data, scales, rows, sums);
    rows.advance(UNITS * LINES);
    release(shared.empty[ring.stage]);
  }
}

// A thread holds a gate and its up, for each of two rows.
DEVICE void store_inner(const Args& args, const Tile& tile, int block, const float (&sums)[4]) {
  const int feature = block * 32 + threadIdx.x % 128 / 4;
  UNROLL for (int i = 0; i < 2; i++) {
    const int row = threadIdx.x % 4 * 2 + i;
    const float value = gated(sums[i] * UNDO, sums[i + 2] * UNDO, args.limit);
    u16* cell = args.out + place_of(tile.first_place, tile.rows, row) * args.out_stride + feature;
    store_if<2>(tile.rows >> row & 1 && feature < args.n, cell, to_bfloat16s(value, 0));
  }
}

// A thread holds two adjacent features, for each of two places.
DEVICE void send_terms(Shared& shared, const Buffers& buffers, const Tile& tile, const float (&sums)[4]) {
  UNROLL for (int i = 0; i < 2; i++) {
    const int within = threadIdx.x % 4 * 2 + i;
    if (within >= __popc(tile.rows)) continue;
    u32* cell = buffers.terms + (tile.first_place + within) * 32 + threadIdx.x % 128 / 4;
    const u32 term = to_bfloat16s(sums[i] * UNDO, sums[i + 2] * UNDO);
    if (CLUSTER == 1) {
      *cell = term;
    } else {
      send_to(0, cell, term, shared.received);
    }
  }
}

// In the weighted sum a warp takes a row, and a lane two features.
DEVICE int summed_feature() { return blockIdx.x / CLUSTER * 64 + threadIdx.x % 32 * 2; }

DEVICE uint2 load_addends(const Args& args, int row) {
  if (!args.add || row >= args.num_rows) return {};
  const u16* addends = args.add + i64{row} * args.add_stride;
  const int feature = summed_feature();
  return {__ldcg(addends + min(feature, args.n - 1)), __ldcg(addends + min(feature + 1, args.n - 1))};
}

DEVICE void add_terms(const Args& args, Shared& shared, const Buffers& buffers, int row, uint2 addends) {
  float totals[2] = {};
  _Pragma("unroll 3") for (int j = 0; j < args.num_chosen; j++) {
    const int2 choice = shared.choices[row * args.num_chosen + j];
    if (choice.x < 0) continue;
    const u32 term = buffers.terms[choice.x * 32 + threadIdx.x % 32];
    totals[0] = fmaf(__uint_as_float(term << 16), __uint_as_float(choice.y), totals[0]);
    totals[1] = fmaf(__uint_as_float(term & 0xFFFF0000), __uint_as_float(choice.y), totals[1]);
  }
  UNROLL for (int i = 0; i < 2; i++) {
    const int feature = summed_feature() + i;
    if (args.add) totals[i] += __uint_as_float((i ? addends.y : addends.x) << 16);
    if (feature < args.n) args.out[i64{row} * args.out_stride + feature] = to_bfloat16s(totals[i], 0);
  }
}

// The rows of `x` from `first_row` on that this CUDA block needs.
DEVICE void load_rows(const Args& args, Shared& shared, const Buffers& buffers, int first_row, int end_row) {
  if (GATED) return shared.has_rows.wait(0);
  InputSpans<SPANS, TEAMS * 128, 4> spans{args.x + first_row * args.x_stride, args.x_stride, args.x_chunks,
                                          end_row - first_row};
  spans.move_to(buffers.x, buffers.height, [](int, int, float) {});
  sync_threads(1, TEAMS * 128);
}

DEVICE void run_team(const Args& args, Shared& shared, const Buffers& buffers, const Tasks& tasks, int team) {
  const int first_row = GATED ? 0 : shared.tiles[tasks.first_tile].first_place;
  const int end_row = GATED ? args.num_rows : shared.tiles[tasks.first_tile + tasks.count].first_place;
  const int summed_row = threadIdx.x / 32;
  if (!GATED) await_inputs();
  const uint2 addends = GATED ? uint2{} : load_addends(args, summed_row);
  load_rows(args, shared, buffers, first_row, end_row);

  Cursor ring(tasks, team);
  for (int task = team; task < tasks.count; task += TEAMS) {
    const int2 at = tasks.find(args, task);
    const Tile& tile = shared.tiles[at.x];
    float sums[1][4] = {};
    multiply(shared, buffers, ring, GATED ? 0 : __shfl_sync(~0u, tile.first_place - first_row, 0), sums);
    if (GATED) {
      store_inner(args, tile, at.y, sums[0]);
    } else {
      send_terms(shared, buffers, tile, sums[0]);
    }
  }

  if (GATED || blockIdx.x % CLUSTER) return;
  sync_threads(1, TEAMS * 128);
  if (CLUSTER > 1) shared.received.wait(0);
  if (summed_row < args.num_rows) add_terms(args, shared, buffers, summed_row, addends);
}

// The first product lets the second start only after its own wait, so the second can read the choices at once.
CLUSTER_KERNEL(THREADS, CLUSTER) {
  Shared& shared = shared_memory<Shared>();
  const Buffers buffers(args, shared);
  const int warp = warp_index();
  shared.choosers[threadIdx.x] = 0;
  if (threadIdx.x == THREADS - 32) {
    shared.received.init(1);
    shared.has_rows.init(THREADS);
  }
  init_ring(shared.full, shared.empty, args.num_stages, 1, 4);
  if (GATED && blockIdx.x == 0 && threadIdx.x == 0) prefetch_bulk(args.addresses, args.num_experts * 32);
  __syncthreads();
  if (CLUSTER > 1) arrive_in_cluster();
  if (GATED) {
    await_inputs();
  } else {
    start_next_kernel();
  }

  const int num_tiles = __shfl_sync(~0u, list_tiles(args, shared, buffers), 0);
  const Tasks tasks(args, num_tiles);
  if (CLUSTER > 1) await_cluster();
  if (CLUSTER > 1 && blockIdx.x % CLUSTER == 0 && threadIdx.x == 0) {
    shared.received.arrive_expecting(shared.tiles[num_tiles].first_place * 32 * 4);
  }
  if (warp < TEAMS * 4) {
    run_team(args, shared, buffers, tasks, warp / 4);
  } else if (warp - TEAMS * 4 < tasks.num_teams && threadIdx.x % 32 == 0) {
    stream_weights(args, shared, buffers, tasks, warp - TEAMS * 4);
  }
}
