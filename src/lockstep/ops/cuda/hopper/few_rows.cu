// The product of a few rows with a packed matrix, with the same bits as product.cu's, in the least time after the rows
// exist. All weights are fetched before the kernel ahead has ended.
//
// A cluster takes ROWS rows and one *strip*: 1 / FOLD of a block of features. Its CLUSTER CUDA blocks share the inputs,
// and so do their TEAMS warpgroups and the FOLD *crews* of warps in each. A crew takes UNITS units. A *term* is the
// chain of one FP8 unit, or else of one part of the inputs, which is a crew's units. Each CUDA block adds up the terms
// of some features, in order.
//
// The other constants: PACED_BYTES, FORMAT, GATED, FLOAT32 (the output), NORMED (the rows are first normalised, as by
// norm.cu)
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
  int pace;  // Cycles for each PACED_BYTES of the weights, until the rows exist.
  float scale, limit, eps;
};

static_assert(!NORMED || CLUSTER == 1);
static_assert(FORMAT != FP8 || ROWS == 8);
constexpr int THREADS = TEAMS * 128;  // One more warp fetches the weights.
constexpr int CREW = 128 / FOLD;
constexpr int OWN_UNITS = TEAMS * FOLD * UNITS, ALL_UNITS = CLUSTER * OWN_UNITS;
constexpr int SPANS = FORMAT == DENSE ? OWN_UNITS / 2 : OWN_UNITS;
constexpr int CREW_TERMS = FORMAT == FP8 ? UNITS : 1, OWN_TERMS = TEAMS * FOLD * CREW_TERMS;
constexpr int PAIRS = 32 / FOLD / CLUSTER;                           // Of features, that a CUDA block adds up.
constexpr int SCALED_UNITS = FORMAT == FP8 ? ALL_UNITS : OWN_UNITS;  // FP8 terms are scaled as they are added.
// Within so many bytes, the weights of a block's four warps follow one another.
constexpr int RUN_BYTES = DECODED ? 2048 : UNIT_BYTES;
constexpr int PIECE_BYTES = FOLD == 1 ? PACED_BYTES : RUN_BYTES / FOLD;
constexpr int TEAM_BYTES = UNITS * UNIT_BYTES;
static_assert(TEAM_BYTES % PIECE_BYTES == 0);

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
  u8 weights[OWN_UNITS][UNIT_BYTES / FOLD];
  Message messages[2 * CLUSTER - 1];  // One from each rank, then those for the others.
  u8 scales[SCALED_UNITS][SCALE_BYTES ? SCALE_BYTES : 16];
  float gains[NORMED ? SPANS * 128 : 4], squares[NORMED ? ROWS : 1][SPANS];
  Barrier fetched[TEAMS];  // Each team's weights. All scales come with the first team's.
  Barrier received;
  volatile int has_rows;

  DEVICE Message& message_for(int receiver, int own_rank) {
    return messages[receiver == own_rank ? own_rank : CLUSTER + receiver - (receiver > own_rank)];
  }
};

struct Job {
  int rank, strip, column, group, first_row, num_rows;

  DEVICE Job(const Args& args) {
    const u32 index = blockIdx.x / CLUSTER / FOLD, num_columns = args.num_groups * args.num_blocks;
    rank = blockIdx.x % CLUSTER;
    strip = blockIdx.x / CLUSTER % FOLD;
    column = index % num_columns;
    group = column / args.num_blocks;
    first_row = index / num_columns * ROWS;
    num_rows = min(args.num_rows - first_row, ROWS);
  }
};

// Asked for all at once, the weights would fill the memory's queues and so hold up the kernels ahead.
DEVICE void fetch_weights(const Args& args, Shared& shared, const Job& job) {
  const int lane = threadIdx.x % 32;
  const i64 block_start = i64{job.column} * ALL_UNITS, own_start = block_start + job.rank * OWN_UNITS;
  const u8* data = args.data + own_start * UNIT_BYTES + job.strip * PIECE_BYTES;
  const int scale_bytes = lane == 0 ? SCALED_UNITS * SCALE_BYTES : 0;
  if (lane < TEAMS) shared.fetched[lane].arrive_expecting(TEAM_BYTES + scale_bytes);
  if (SCALE_BYTES && lane == 0) {
    const u8* scales = args.scales + (FORMAT == FP8 ? block_start : own_start) * SCALE_BYTES;
    copy_bulk(shared.scales, scales, SCALED_UNITS * SCALE_BYTES, shared.fetched[0]);
  }
  constexpr int TOGETHER = PACED_BYTES / PIECE_BYTES, COUNT = sizeof shared.weights / PIECE_BYTES;
  _Pragma("unroll 1") for (int first = 0; first < COUNT; first += TOGETHER) {
    const u32 start = cycles();
    const int piece = first + lane;
    __syncwarp();
    if (lane < TOGETHER && piece < COUNT) {
      const int start_byte = piece * PIECE_BYTES;
      Barrier& fetched = shared.fetched[start_byte / TEAM_BYTES];
      copy_bulk(shared.weights[0] + start_byte, data + start_byte * FOLD, PIECE_BYTES, fetched, args.num_rows <= ROWS);
    }
    while (!shared.has_rows && cycles() - start < u32(args.pace)) continue;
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

// Of the thread's two features, in the rows that it has among eight.
DEVICE void put_term(Shared& shared, const Job& job, int term, int eight, const float* sums) {
  const int pair = threadIdx.x % CREW / 4;
  Message& message = shared.message_for(pair / PAIRS, job.rank);
  message.terms[4 * eight + threadIdx.x % 4][term * PAIRS + pair % PAIRS] = {sums[0], sums[2], sums[1], sums[3]};
}

// One instruction multiplies FOLD units of the strip by the rows' FOLD spans. Each crew keeps the pairing that is real.
DEVICE void multiply_fp8(Shared& shared, const Job& job, int team) {
  const int first_unit = team * FOLD * UNITS, crew = threadIdx.x % 128 / CREW;
  float chains[UNITS][4 * FOLD] = {};
  multiply_apart(shared.weights[first_unit], shared.x[first_unit], FOLD * ROWS * 128, chains);
  UNROLL for (int i = 0; i < UNITS; i++) {
    UNROLL for (int span = 0; span < FOLD; span++) {
      if (span == crew) put_term(shared, job, first_unit + i * FOLD + span, 0, chains[i] + 4 * span);
    }
  }
}

DEVICE void multiply_part(Shared& shared, const Job& job) {
  const int part = threadIdx.x / CREW, first_unit = part * UNITS;
  const RowFragments rows(shared.x[first_unit * LINES], 0, ROWS * 128);
  float sums[1][ROWS / 2] = {};
  multiply_by_warps<UNITS>(shared.weights[first_unit], shared.scales[first_unit], rows, sums,
                           job.strip * CREW + threadIdx.x % CREW, CREW);
  UNROLL for (int eight = 0; eight < ROWS / 8; eight++) put_term(shared, job, part, eight, sums[0] + 4 * eight);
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
    const int pair = (job.strip * CLUSTER + job.rank) * PAIRS + own_pair;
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
    UNROLL for (int team = 0; team < TEAMS; team++) shared.fetched[team].init(1);
    shared.received.init(1);
    shared.received.arrive_expecting((CLUSTER - 1) * Message::num_bytes(job.num_rows));
    fence_async();
  }
  __syncthreads();
  if (CLUSTER > 1) arrive_in_cluster();
  if (warp == TEAMS * 4) {
    fetch_weights(args, shared, job);
    __syncwarp();
    if (CLUSTER > 1) await_cluster();
    if (CLUSTER > 1) arrive_in_cluster();
  } else {
    if (CLUSTER > 1) await_cluster();  // All barriers are now ready for messages.
    for (int i = threadIdx.x; NORMED && i < SPANS * 128; i += THREADS) shared.gains[i] = args.gains[i];
    await_inputs();
    shared.has_rows = true;
    load_inputs(args, shared, job);
    sync_threads(1, THREADS);
    if (DECODED) shared.fetched[0].wait(0);  // Decoding needs the scales. FP8 uses them only after the exchange.
    // A team waits for its own weights alone, so it can multiply while the next team's are still on their way.
    shared.fetched[warp / 4].wait(0);
    if (FORMAT == FP8) {
      multiply_fp8(shared, job, warp / 4);
    } else {
      multiply_part(shared, job);
    }
    exchange(shared, job);
    if (CLUSTER > 1) arrive_in_cluster();
    finish(args, shared, job);
  }
  if (CLUSTER > 1) await_cluster();  // Until then, this block's messages may still be on their way.
}
