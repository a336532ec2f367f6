// The product of a few rows with a packed matrix, with the same bits as product.cu's, in the least time after the rows
// exist.
//
// A cluster takes one block of features and ROWS rows. Each of the TEAMS warpgroups of its CLUSTER CUDA blocks takes
// UNITS units, which are all fetched before the kernel ahead has ended. A *term* is the chain of one FP8 unit, or else
// of one part of the inputs, which is a team's units. Each CUDA block adds up the terms of some features, in order.
//
// The other constants: FORMAT, GATED, FLOAT32 (the output), NORMED (the rows are first normalised, as by norm.cu)
#include <inputs.cuh>
#include <units.cuh>

struct Args {
  const uint4* x;
  const u8 *data, *scales;
  const float *bias, *gains;
  void* out;
  int x_stride, x_group_stride, x_chunks;  // In 16 bytes.
  int out_stride, out_group_stride;
  int num_rows, num_groups, n, num_blocks;
  int pace;  // Cycles between pieces of the weights, until the rows exist.
  float scale, limit, eps;
};

static_assert(!NORMED || CLUSTER == 1);
constexpr int THREADS = TEAMS * 128;  // One more warp fetches the weights.
constexpr int OWN_UNITS = TEAMS * UNITS, ALL_UNITS = CLUSTER * OWN_UNITS;
constexpr int SPANS = FORMAT == DENSE ? OWN_UNITS / 2 : OWN_UNITS;
constexpr int TEAM_TERMS = FORMAT == FP8 ? UNITS : 1, OWN_TERMS = TEAMS * TEAM_TERMS;
constexpr int PAIRS = 32 / CLUSTER;                                  // Of features, that a CUDA block adds up.
constexpr int SCALED_UNITS = FORMAT == FP8 ? ALL_UNITS : OWN_UNITS;  // FP8 terms are scaled as they are added.
constexpr int PIECE_BYTES = 4096;

// What one CUDA block gives another to add up. Only the rows that exist are sent.
struct Message {
  float x_scales[FORMAT == FP8 ? OWN_UNITS : 1][ROWS];
  float4 terms[ROWS / 2][OWN_TERMS * PAIRS + 2];  // Two features of two rows each. The spare ones spread the banks.

  static DEVICE int num_bytes(int num_rows) {
    return sizeof(Message) - (ROWS - num_rows) / 2 * (OWN_TERMS * PAIRS + 2) * sizeof(float4);
  }
};

struct Shared {
  u8 x[OWN_UNITS * LINES][ROWS * 128];
  u8 weights[OWN_UNITS][UNIT_BYTES];
  Message messages[2 * CLUSTER - 1];  // One from each rank, then those for the others.
  u8 scales[SCALED_UNITS][SCALE_BYTES ? SCALE_BYTES : 16];
  float gains[NORMED ? SPANS * 128 : 4], squares[NORMED ? ROWS : 1][SPANS];
  Barrier fetched, received;
  volatile int has_rows;

  DEVICE Message& message_for(int receiver, int own_rank) {
    return messages[receiver == own_rank ? own_rank : CLUSTER + receiver - (receiver > own_rank)];
  }
};

struct Job {
  int rank, column, group, first_row, num_rows;

  DEVICE Job(const Args& args) {
    const u32 cluster = blockIdx.x / CLUSTER, num_columns = args.num_groups * args.num_blocks;
    rank = blockIdx.x % CLUSTER;
    column = cluster % num_columns;
    group = column / args.num_blocks;
    first_row = cluster / num_columns * ROWS;
    num_rows = min(args.num_rows - first_row, ROWS);
  }
};

// Asked for all at once, the weights would fill the memory's queues and so hold up the kernels ahead.
DEVICE void fetch_weights(const Args& args, Shared& shared, const Job& job) {
  const i64 block_start = i64{job.column} * ALL_UNITS, own_start = block_start + job.rank * OWN_UNITS;
  const u8* data = args.data + own_start * UNIT_BYTES;
  const u8* scales = args.scales + (FORMAT == FP8 ? block_start : own_start) * SCALE_BYTES;
  shared.fetched.arrive_expecting(OWN_UNITS * UNIT_BYTES + SCALED_UNITS * SCALE_BYTES);
  if (SCALE_BYTES) copy_bulk(shared.scales, scales, SCALED_UNITS * SCALE_BYTES, shared.fetched);
  for (int done = 0; done < int{sizeof shared.weights};) {
    const u32 start = cycles();
    const bool hurries = shared.has_rows || args.pace == 0;
    const int size = hurries ? sizeof shared.weights - done : PIECE_BYTES;
    copy_bulk(shared.weights[0] + done, data + done, size, shared.fetched, args.num_rows <= ROWS);
    done += size;
    while (cycles() - start < u32(args.pace) && !shared.has_rows) continue;
  }
}

DEVICE void load_inputs(const Args& args, Shared& shared, const Job& job) {
  constexpr int SHARE = (ROWS * SPANS * 16 + THREADS - 1) / THREADS, BATCH = NORMED || SHARE < 8 ? SHARE : 8;
  const int first_chunk = job.rank * SPANS * 16;
  const uint4* x = args.x + i64{job.first_row} * args.x_stride + job.group * args.x_group_stride + first_chunk;
  InputSpans<SPANS, THREADS, BATCH> spans{x, args.x_stride, args.x_chunks - first_chunk, job.num_rows};
  const auto note_scale = [&](int row, int span, float scale) {
    const int receiver = threadIdx.x % 16;
    if (receiver < CLUSTER) shared.message_for(receiver, job.rank).x_scales[span][row] = scale;
  };
  if (NORMED) {
    spans.load();
    spans.normalize_rows(shared.squares, args.eps, shared.gains);
    spans.store(shared.x[0], ROWS, note_scale);
  } else {
    spans.move_to(shared.x[0], ROWS, note_scale);
  }
}

template <int COUNT = ROWS / 2>
DEVICE void multiply(Shared& shared, const Job& job, int team) {
  const int first_unit = team * UNITS;
  const u8* x = shared.x[first_unit * LINES];
  float terms[TEAM_TERMS][COUNT] = {};
  if constexpr (FORMAT == FP8) {
    multiply_apart(shared.weights[first_unit], x, ROWS * 128, terms);
  } else {
    const RowFragments rows(x, 0, ROWS * 128);
    multiply_by_warps<UNITS>(shared.weights[first_unit], shared.scales[first_unit], rows, terms);
  }

  const int pair = threadIdx.x % 128 / 4;
  Message& message = shared.message_for(pair / PAIRS, job.rank);
  UNROLL for (int j = 0; j < COUNT; j += 4) {
    float4* cells = message.terms[j + threadIdx.x % 4] + team * TEAM_TERMS * PAIRS + pair % PAIRS;
    UNROLL for (int i = 0; i < TEAM_TERMS; i++) {
      cells[i * PAIRS] = {terms[i][j], terms[i][j + 2], terms[i][j + 1], terms[i][j + 3]};
    }
  }
}

DEVICE void exchange(Shared& shared, const Job& job) {
  if (CLUSTER > 1) fence_async();
  sync_threads(1, THREADS);
  if (CLUSTER == 1) return;
  const int receiver = threadIdx.x;
  if (receiver < CLUSTER && receiver != job.rank) {
    const Message& message = shared.message_for(receiver, job.rank);
    copy_to_block(receiver, &shared.messages[job.rank], &message, Message::num_bytes(job.num_rows), shared.received);
  }
  shared.received.wait(0);
}

DEVICE float2 add_terms(const Shared& shared, int own_pair, int pair, int row) {
  float2 sums = {NOTHING, NOTHING};
  if (FORMAT == FP8) sums = {0, 0};
  UNROLL for (int i = 0; i < CLUSTER * OWN_TERMS; i++) {
    const Message& message = shared.messages[i / OWN_TERMS];
    const float4& two_rows = message.terms[row / 2][i % OWN_TERMS * PAIRS + own_pair];
    const float2 term = reinterpret_cast<const float2*>(&two_rows)[row % 2];
    if constexpr (FORMAT == FP8) {
      const float2 scales = reinterpret_cast<const float2*>(shared.scales[i])[pair / 8];
      const float x_scale = message.x_scales[i % OWN_TERMS][row];
      sums.x = fmaf(term.x, scales.x * x_scale, sums.x);
      sums.y = fmaf(term.y, (GATED ? scales.y : scales.x) * x_scale, sums.y);
    } else {
      sums.x += term.x;
      sums.y += term.y;
    }
  }
  return sums;
}

DEVICE void store(const Args& args, i64 first_cell, int feature, float2 sums) {
  float values[2] = {sums.x * UNDO, sums.y * UNDO};
  UNROLL for (int i = 0; i < (GATED ? 1 : 2); i++) {
    if (feature + i >= args.n) return;
    if (args.bias || args.scale != 1) values[i] = (values[i] + (args.bias ? args.bias[feature + i] : 0)) * args.scale;
    const float value = GATED ? gated(values[0], values[1], args.limit) : values[i];
    if (FLOAT32) {
      static_cast<float*>(args.out)[first_cell + feature + i] = value;
    } else {
      static_cast<u16*>(args.out)[first_cell + feature + i] = to_bfloat16s(value, 0);
    }
  }
}

DEVICE void finish(const Args& args, const Shared& shared, const Job& job) {
  for (int index = threadIdx.x; index < PAIRS * job.num_rows; index += THREADS) {
    const int own_pair = index % PAIRS, row = index / PAIRS;
    const int pair = job.rank * PAIRS + own_pair;
    const int feature = ((job.column - job.group * args.num_blocks) * 32 + pair) * (GATED ? 1 : 2);
    const i64 first_cell = i64{job.first_row + row} * args.out_stride + i64{job.group} * args.out_group_stride;
    store(args, first_cell, feature, add_terms(shared, own_pair, pair, row));
  }
}

CLUSTER_KERNEL(THREADS + 32, CLUSTER) {
  Shared& shared = shared_memory<Shared>();
  const Job job(args);
  const int warp = warp_index();
  start_next_kernel();
  if (threadIdx.x == 0) {
    shared.has_rows = false;
    shared.fetched.init(1);
    shared.received.init(1);
    shared.received.arrive_expecting((CLUSTER - 1) * Message::num_bytes(job.num_rows));
    fence_async();
  }
  if (CLUSTER > 1) {
    sync_cluster();
  } else {
    __syncthreads();
  }
  if (warp == TEAMS * 4) {
    if (CLUSTER > 1) arrive_in_cluster();
    if (threadIdx.x == THREADS) fetch_weights(args, shared, job);
    __syncwarp();
  } else {
    for (int i = threadIdx.x; NORMED && i < SPANS * 128; i += THREADS) shared.gains[i] = args.gains[i];
    await_inputs();
    shared.has_rows = true;
    load_inputs(args, shared, job);
    sync_threads(1, THREADS);
    shared.fetched.wait(0);
    multiply(shared, job, warp / 4);
    exchange(shared, job);
    if (CLUSTER > 1) arrive_in_cluster();
    finish(args, shared, job);
  }
  if (CLUSTER > 1) await_cluster();  // Until then, this block's messages may still be on their way.
}
