// What the products share: finding a tile, streaming it through shared memory, and writing its results.
//
// A row of weights is cut into *segments*. A warp decodes one segment of 16 rows into registers, and multiplies it with
// each eight rows of inputs on the tensor cores. That gives a *chain* for each output, and an output is the sum of its
// chains in order. A block has FEATURE_WARPS warps side by side, for each of the SEGMENT_WARPS segments of a *stage*.
// Chains are independent, so no tile changes a bit.
//
// Constants:
//   N, K, GROUPS, GATING, OUTPUT_TYPE, ROUTING, PAIRS_PER_INPUT   the product
//   SEGMENT, SEGMENT_BYTES, ROW_BYTES, STAGE_ALIGNMENT            the weights
//   INPUT_SEGMENT_BYTES, INPUT_ROW_BYTES                          the inputs
//   ROWS, FEATURE_WARPS, SEGMENT_WARPS, STAGES                    the tile, and the copies in flight
//   WEIGHT_STRIDE, INPUT_STRIDE, TABLE_WORDS, SHARED_BYTES        shared memory
//   OVERLAPS                                                      launches overlap, as on Hopper
#pragma once

#include <ampere.cuh>

// With PAIRED, the lower eight of a warp's rows of weights are the up projection's. With AFTER_GATE all are.
enum { UNGATED, PAIRED, AFTER_GATE };
// Without a sort each pair has a tile, and every ROWS-th pair of an expert fills its own.
enum { DENSE, SORTED, UNSORTED };

struct Args {
  const u8* x;
  const u8* tensors[2];  // As `Matrix.tensors`.
  const u32* table;
  const float* bias;
  const float* gates;  // [rows, N]
  void* out;
  // For experts, as in `Routes`.
  const int* members;
  const int* ids;
  const int* places;
  const i64* addresses;  // From the column of this matrix on.
  int num_rows;          // Or pairs.
  int x_row_bytes, x_group_bytes, out_row_stride, out_group_stride;
  float scale, limit;
};

constexpr int THREADS = 32 * FEATURE_WARPS * SEGMENT_WARPS;
constexpr int WEIGHT_ROWS = 16 * FEATURE_WARPS;
constexpr int WARP_FEATURES = GATING == PAIRED ? 8 : 16;
constexpr int ROW_GROUPS = (ROWS + 7) / 8;
constexpr int SEGMENTS = (K + SEGMENT - 1) / SEGMENT;
constexpr int NUM_STEPS = (SEGMENTS + SEGMENT_WARPS - 1) / SEGMENT_WARPS;
// Column 2 t + i of a product is row t + 4 i of its group, so up to four rows leave each lane one column.
constexpr int COLUMNS = ROWS <= 4 ? 1 : 2;

// In lane 4 g + t, [h][i] belongs to row 8 h + g of the weights and row t + 4 i of the inputs.
using Chains = float[2][COLUMNS];

struct Stage {
  u8 weights[WEIGHT_ROWS][WEIGHT_STRIDE];
  u8 inputs[ROWS][INPUT_STRIDE];
};

struct Shared {
  Stage stages[STAGES];
  alignas(16) u32 table[TABLE_WORDS ? TABLE_WORDS : 4];
  int sources[ROWS];  // Each row's place in the inputs and in the results.
  int targets[ROWS];
  float chains[SEGMENT_WARPS > 1 ? (THREADS - 32 * FEATURE_WARPS) * ROW_GROUPS * 2 * COLUMNS : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// What a block works on.
struct Tile {
  const u8* tensors[2];
  int group, first_feature, num_rows;

  // For one of the block's rows of weights: its row in its own matrix, and whether that is the up projection.
  DEVICE int matrix_row(int index) const {
    return group * N + min(first_feature + index / 16 * WARP_FEATURES + index % WARP_FEATURES, N - 1);
  }
  DEVICE static bool is_up(int index) { return index % 16 >= WARP_FEATURES; }
};

// A warp's segment of eight rows of inputs.
struct InputRows {
  const u8* first;

  DEVICE const u8* row(int index) const { return first + (ROWS < 8 ? index % ROWS : index) * INPUT_STRIDE; }
  DEVICE const u8* column(int index) const { return row(index / 2 + index % 2 * 4); }
};

// The first warp notes where the pairs' rows lie. All threads call these, which return the number of pairs.

DEVICE void note_pair(const Args& args, Shared& shared, int row, int pair) {
  if (threadIdx.x >= 32) return;
  const int target = args.places ? args.places[pair] : pair;
  shared.targets[row] = target;
  shared.sources[row] = PAIRS_PER_INPUT ? pair / max(PAIRS_PER_INPUT, 1) : target;
}

DEVICE int list_members(const Args& args, Shared& shared, const int* members) {
  int count = 0;
  UNROLL for (int first = 0; first < ROWS; first += 32) {
    const int row = first + threadIdx.x % 32;
    const int pair = row < ROWS ? members[row] : -1;
    count += count_bits(lanes_where(pair >= 0));
    if (pair >= 0) note_pair(args, shared, row, pair);
  }
  return count;
}

DEVICE int list_fellows(const Args& args, Shared& shared, int leader) {
  const int expert = args.ids[leader];
  if (expert < 0) return 0;
  if constexpr (ROWS == 1) {
    note_pair(args, shared, 0, leader);
    return 1;
  }
  int num_earlier = 0;
  int count = 0;
  for (int first = 0; first < args.num_rows; first += 32) {
    const int pair = first + threadIdx.x % 32;
    const bool is_fellow = pair < args.num_rows && args.ids[pair] == expert;
    num_earlier += count_bits(lanes_where(is_fellow && pair < leader));
    const u32 later = lanes_where(is_fellow && pair >= leader);
    const int row = count + count_bits(later & (1u << threadIdx.x % 32) - 1);
    if (is_fellow && pair >= leader && row < ROWS) note_pair(args, shared, row, pair);
    count += count_bits(later);
  }
  return num_earlier % ROWS ? 0 : min(count, ROWS);
}

// A tile without rows if there is nothing to do.
DEVICE Tile find_tile(const Args& args, Shared& shared) {
  constexpr int FEATURES = FEATURE_WARPS * WARP_FEATURES;
  constexpr u32 FEATURE_TILES = (N + FEATURES - 1) / FEATURES;
  const int row_tile = blockIdx.x / FEATURE_TILES / GROUPS;
  Tile tile{{args.tensors[0], args.tensors[1]}};
  tile.group = blockIdx.x / FEATURE_TILES % GROUPS;
  tile.first_feature = blockIdx.x % FEATURE_TILES * FEATURES;
  if constexpr (ROUTING == DENSE) {
    static_assert(ROWS <= THREADS);
    tile.num_rows = min(args.num_rows - row_tile * ROWS, ROWS);
    if (threadIdx.x < ROWS) shared.sources[threadIdx.x] = shared.targets[threadIdx.x] = row_tile * ROWS + threadIdx.x;
    return tile;
  }
  const int leader = ROUTING == SORTED ? args.members[row_tile * ROWS] : row_tile;
  if (leader < 0) return tile;
  const i64* entry = args.addresses + 4 * max(args.ids[leader], 0);
  tile.tensors[0] = reinterpret_cast<const u8*>(entry[0]);
  if constexpr (GATING != AFTER_GATE) tile.tensors[1] = reinterpret_cast<const u8*>(entry[1]);
  tile.num_rows = ROUTING == SORTED ? list_members(args, shared, args.members + row_tile * ROWS)
                                    : list_fellows(args, shared, leader);
  return tile;
}

// Adjacent threads share each of NUM_ROWS rows of LENGTH bytes, and copy the aligned chunks that cover a step's part.
template <int NUM_ROWS, int LENGTH, int STEP_BYTES, int ALIGNMENT, int STRIDE>
struct Copier {
  static constexpr int MOST_BYTES = STEP_BYTES + 16 - ALIGNMENT;
  static constexpr int LEAST_LANES = STEP_BYTES >= 256 || STEP_BYTES == 128 ? 8 : 4;
  static constexpr int LANES = THREADS / NUM_ROWS > LEAST_LANES ? THREADS / NUM_ROWS : LEAST_LANES;
  static constexpr int ROWS_AT_ONCE = THREADS / LANES;
  static constexpr int PASSES = (NUM_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
  static_assert(MOST_BYTES <= STRIDE && THREADS % LANES == 0);

  const u8* sources[PASSES];  // Of this thread's first chunks, but for alignment.
  u32 target;
  int num_passes;

  template <class F>
  DEVICE Copier(const u8* first_target, int num_rows, F row_at) {
    const int row = threadIdx.x / LANES;
    target = in_register(shared_address(first_target) + row * STRIDE + own_offset());
    num_passes = (num_rows + ROWS_AT_ONCE - 1 - row) / ROWS_AT_ONCE;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      sources[pass] = row_at(min(pass * ROWS_AT_ONCE + row, num_rows - 1)) + own_offset();
    }
  }

  DEVICE static int own_offset() { return threadIdx.x % LANES * 16; }

  DEVICE void copy(int step) const {
    const int num_bytes = LENGTH % STEP_BYTES ? min(LENGTH - step * STEP_BYTES, STEP_BYTES) : STEP_BYTES;
    const u32 stage = target + u32(step) % STAGES * sizeof(Stage);
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      if (pass >= num_passes) break;
      const u8* start = sources[pass] + step * STEP_BYTES;
      const int skew = ALIGNMENT == 16 ? 0 : u64(start) % 16;
      UNROLL for (int at = 0; at < MOST_BYTES; at += 16 * LANES) {
        if (at + 16 * LANES <= num_bytes || at + own_offset() < skew + num_bytes)
          copy_chunk(stage + pass * ROWS_AT_ONCE * STRIDE + at, start - skew + at);
      }
    }
  }
};

// ops/reference/integer.py spells out these two.

DEVICE float exact_exp(float x) {
  if (x < -87.f) return 0.f;
  if (x > 88.f) return __uint_as_float(0x7F800000);
  const float raised = fmaf(x, 1.44269504f, 0x1.8p23f);
  const float n = raised - 0x1.8p23f;
  const float rest = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, x));
  const float coefficients[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  float series = 1.f / 5040;
  UNROLL for (int i = 0; i < 7; i++) series = fmaf(series, rest, coefficients[i]);
  return series * __uint_as_float((__float_as_uint(raised) + 127) << 23);
}

DEVICE float swiglu(float gate, float up, float limit) {
  gate = minimum(gate, limit);
  return gate / (1.f + exact_exp(-gate)) * maximum(minimum(up, limit), -limit);
}

// `upper` and `lower` are a lane's totals for one row of inputs.
DEVICE void store(const Args& args, int target, int group, int feature, float upper, float lower) {
  UNROLL for (int h = 0; h < WARP_FEATURES / 8; h++, feature += 8) {
    if (N % (FEATURE_WARPS * WARP_FEATURES) && feature >= N) return;
    float value = h ? lower : upper;
    if constexpr (GATING == UNGATED && ROUTING == DENSE)
      value = (args.bias ? value + args.bias[feature] : value) * args.scale;
    if constexpr (GATING == PAIRED) value = swiglu(upper, lower, args.limit);
    if constexpr (GATING == AFTER_GATE) value = swiglu(args.gates[i64{target} * N + feature], value, args.limit);
    const i64 index = i64{target} * args.out_row_stride + i64{group} * args.out_group_stride + feature;
    if constexpr (OUTPUT_TYPE == FLOAT32) static_cast<float*>(args.out)[index] = value;
    if constexpr (OUTPUT_TYPE == BFLOAT16) static_cast<u16*>(args.out)[index] = to_bfloat16s(value, 0.f);
    if constexpr (OUTPUT_TYPE == FLOAT16) static_cast<u16*>(args.out)[index] = to_float16(value);
  }
}

// `Weights` holds a warp's segment in registers:
//
//   static const u8* row(const Tile&, int index)   where one of the block's rows lies
//   void prepare(const Tile&, int index, int segment)   a step before `decode`; the lane has rows index and index + 8
//   void decode(const u8* const (&rows)[2], const u32* table, int segment)
//   void multiply(Chains&, InputRows) const
template <class Weights>
DEVICE void run_product(const Args& args) {
  Shared& shared = shared_memory<Shared>();
  if constexpr (OVERLAPS) start_next_kernel();
  const Tile tile = find_tile(args, shared);
  if (!tile.num_rows) {
    if constexpr (OVERLAPS) await_inputs();  // The next kernel waits only for this one.
    return;
  }
  const int feature_warp = threadIdx.x / 32 % FEATURE_WARPS;
  const int segment_warp = SEGMENT_WARPS == 1 ? 0 : threadIdx.x / 32 / FEATURE_WARPS;
  const int own_row = 16 * feature_warp + threadIdx.x % 32 / 4;

  // Weights do not depend on the kernel before, so they can be on their way while it ends.
  constexpr int STEP_BYTES = SEGMENT_WARPS * SEGMENT_BYTES;
  const Copier<WEIGHT_ROWS, ROW_BYTES, STEP_BYTES, STAGE_ALIGNMENT, WEIGHT_STRIDE> weight_copier(
      shared.stages[0].weights[0], WEIGHT_ROWS, [&](int index) { return Weights::row(tile, index); });
  UNROLL for (int first = 0; first < TABLE_WORDS; first += 4 * THREADS) {
    const int word = first + 4 * threadIdx.x;
    if (word < TABLE_WORDS) copy_chunk(shared_address(shared.table + word), args.table + word);
  }
  constexpr int EARLY_STEPS = OVERLAPS ? STAGES : 1;
  UNROLL for (int step = 0; step < EARLY_STEPS && step < NUM_STEPS; step++) weight_copier.copy(step);
  Weights weights;
  weights.prepare(tile, own_row, min(segment_warp, SEGMENTS - 1));
  __syncthreads();
  const Copier<ROWS, INPUT_ROW_BYTES, SEGMENT_WARPS * INPUT_SEGMENT_BYTES, 16, INPUT_STRIDE> input_copier(
      shared.stages[0].inputs[0], tile.num_rows, [&](int row) {
        return args.x + i64{shared.sources[row]} * args.x_row_bytes + i64{tile.group} * args.x_group_bytes;
      });
  if constexpr (OVERLAPS) await_inputs();
  UNROLL for (int step = 0; step < STAGES; step++) {
    if (step >= EARLY_STEPS && step < NUM_STEPS) weight_copier.copy(step);
    if (step < NUM_STEPS) input_copier.copy(step);
    close_copies();
  }

  // Where a warp other than the first of its features leaves a chain.
  const auto passed_on = [&](int warp, int group, int cell) -> float& {
    const int slot = ((warp - 1) * ROW_GROUPS + group) * 2 * COLUMNS + cell;
    return shared.chains[slot * 32 * FEATURE_WARPS + threadIdx.x % (32 * FEATURE_WARPS)];
  };
  const u32 row_starts[2] = {u32(u64(Weights::row(tile, own_row))), u32(u64(Weights::row(tile, own_row + 8)))};
  Chains totals[ROW_GROUPS] = {};
  _Pragma("unroll 1") for (int step = 0; step < NUM_STEPS; step++) {
    const Stage& stage = shared.stages[u32(step) % STAGES];
    const int segment = step * SEGMENT_WARPS + segment_warp;
    await_copies<STAGES - 1>();
    __syncthreads();
    if (SEGMENTS % SEGMENT_WARPS == 0 || segment < SEGMENTS) {
      const u8* rows[2];
      UNROLL for (int h = 0; h < 2; h++) {
        const int skew = STAGE_ALIGNMENT == 16 ? 0 : (row_starts[h] + step * STEP_BYTES) % 16;
        rows[h] = stage.weights[own_row + 8 * h] + skew + segment_warp * SEGMENT_BYTES;
      }
      weights.decode(rows, shared.table, segment);
      weights.prepare(tile, own_row, min(segment + SEGMENT_WARPS, SEGMENTS - 1));
      UNROLL for (int group = 0; group < ROW_GROUPS; group++) {
        if (group && 8 * group >= tile.num_rows) break;
        Chains chains = {};
        weights.multiply(chains, InputRows{stage.inputs[8 * group] + segment_warp * INPUT_SEGMENT_BYTES});
        UNROLL for (int cell = 0; cell < 2 * COLUMNS; cell++) {
          if (segment_warp == 0)
            totals[group][cell % 2][cell / 2] += chains[cell % 2][cell / 2];
          else
            passed_on(segment_warp, group, cell) = chains[cell % 2][cell / 2];
        }
      }
    }
    __syncthreads();
    if (step + STAGES < NUM_STEPS) {
      weight_copier.copy(step + STAGES);
      input_copier.copy(step + STAGES);
    }
    close_copies();
    if (segment_warp != 0) continue;
    UNROLL for (int warp = 1; warp < SEGMENT_WARPS; warp++) {
      if (SEGMENTS % SEGMENT_WARPS && segment + warp >= SEGMENTS) break;
      UNROLL for (int group = 0; group < ROW_GROUPS; group++) {
        UNROLL for (int cell = 0; cell < 2 * COLUMNS; cell++) {
          totals[group][cell % 2][cell / 2] += passed_on(warp, group, cell);
        }
      }
    }
  }

  if (segment_warp != 0) return;
  const int feature = tile.first_feature + feature_warp * WARP_FEATURES + threadIdx.x % 32 / 4;
  UNROLL for (int group = 0; group < ROW_GROUPS; group++) {
    UNROLL for (int i = 0; i < COLUMNS; i++) {
      const int row = 8 * group + threadIdx.x % 4 + 4 * i;
      if (row < tile.num_rows)
        store(args, shared.targets[row], tile.group, feature, totals[group][0][i], totals[group][1][i]);
    }
  }
}
