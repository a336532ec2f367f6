// The indexer's scores from FP8 queries and FP8 or FP4 keys of 128 channels, as `_score` in ../indexer.py stores them.
//
// The blocks of entries of all tiles are laid end to end and shared out evenly. One warpgroup *feeds* them into a ring
// of shared memory. Three *score* them, each for a pair of the tile's rows, or if there is just one pair, each for a
// third of the block. Entries are the tensor cores' left operand, so that a thread sums its heads in registers.
//
// The rows and the page tables are read before `await_inputs`, as in attention.cu.
#include <work.cuh>

constexpr int SCORERS = 3, BLOCK = 64 * SCORERS, STAGES = 6;
static_assert(TILE_ROWS == 2 * SCORERS);

struct Args {
  Rows rows;
  const u8 *codes, *scales;
  const int* table;
  const uint4* queries;  // [rows, HEADS, 128] codes
  const float* weights;  // [rows, HEADS], with the queries' scales
  int* scores;
  int table_stride, scores_stride;
  int most_unscored;  // A row that sees no more entries needs no scores.
};

struct Shared {
  u8 keys[STAGES][BLOCK * 128];
  u8 queries[SCORERS][2 * HEADS * 128];
  u8 scales[STAGES][BLOCK];
  Barrier loaded[STAGES], used[STAGES];
  WorkList work;
};

// Some blocks of a tile's entries.
struct Job {
  int row, height, num_entries;  // The entries are those that its last row sees.
  int first_block, stop_block;
};

DEVICE int count_blocks(const Args& args, int row) {
  // In a short context, this one load settles it.
  if ((args.rows.positions[row] + TILE_ROWS) / STRIDE <= args.most_unscored) return 0;
  if (!args.rows.leads_tile(row)) return 0;
  const int num_entries = (args.rows.positions[row] + args.rows.tile_height(row)) / STRIDE;
  return num_entries > args.most_unscored ? (num_entries + BLOCK - 1) / BLOCK : 0;
}

// The job that starts the `part` of all blocks that is left to this CUDA block.
DEVICE Job take_job(const Args& args, const WorkList& work, int2& part) {
  const auto [row, first_block] = work.find(part.x, args.rows.count, [&](int row) { return count_blocks(args, row); });
  const int height = args.rows.tile_height(row), num_entries = (args.rows.positions[row] + height) / STRIDE;
  const int num_blocks = min((num_entries + BLOCK - 1) / BLOCK - first_block, part.y - part.x);
  part.x += num_blocks;
  return {row, height, num_entries, first_block, first_block + num_blocks};
}

// Where a cell starts in a tensor whose entries have `bytes`. Cells are numbered page by page.
DEVICE const u8* locate(const u8* part, u32 cell, u32 bytes) {
  if constexpr (PAGE_BYTES == 0) return part + u64{cell} * bytes;
  return part + u64{cell / PAGE} * PAGE_BYTES + cell % PAGE * bytes;
}

// Lane n has the cells of a block's lines n, n + 32 and so on.
using Cells = u32[BLOCK / 32];

DEVICE void copy_fp8_keys(const Args& args, Shared& shared, const Cells& cells, Ring<STAGES> ring) {
  const int own = threadIdx.x % 32;
  u32 scales[BLOCK / 32];
  UNROLL for (int i = 0; i < BLOCK / 32; i++) scales[i] = *locate(args.scales, cells[i], 1);
  shared.used[ring.stage].wait(ring.parity ^ 1);
  UNROLL for (int i = 0; i < BLOCK / 4; i++) {
    const int line = 4 * i + own / 8;
    const u8* codes = locate(args.codes + own % 8 * 16, __shfl_sync(~0u, cells[i / 8], line % 32), 128);
    copy_async<16>(shared.keys[ring.stage] + swizzled(line, own % 8), codes);
  }
  shared.loaded[ring.stage].arrive_after_copies();
  UNROLL for (int i = 0; i < BLOCK / 32; i++) shared.scales[ring.stage][32 * i + own] = scales[i];
}

// Eight e2m1 codes as e4m3 codes of 2^(6 - drop) times their values. That is exact for a drop of up to 11. Beyond it
// they become 0, as they nearly would beside the key's other channels in the tensor cores' sums.
DEVICE uint2 widen(u32 codes, u32 drop) {
  const u32 low_sizes = drop > 11 ? 0 : 0x6C686000 - drop * 0x08080800;
  const u32 high_sizes = drop > 11 ? 0 : 0x7C787470 - drop * 0x08080808;
  const auto four = [&](int shift, u32 signs) {
    const u32 sizes = __byte_perm(low_sizes, high_sizes, codes >> shift & 0x7777);
    return sizes | (__byte_perm(codes << 4, codes, signs) & 0x80808080);
  };
  return {four(0, 0x5140), four(16, 0x7362)};
}

// An FP4 key has a power of two for each 32 channels. The largest of them, over 2^6, becomes that of the whole key.
DEVICE void widen_fp4_keys(const Args& args, Shared& shared, const Cells& cells, Ring<STAGES> ring) {
  constexpr int AT_ONCE = 3;
  UNROLL for (int start = 0; start < BLOCK / 32; start += AT_ONCE) {
    uint4 groups[AT_ONCE][4];
    u32 scales[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      scales[i] = *reinterpret_cast<const u32*>(locate(args.scales, cells[start + i], 4));
      const uint4* codes = reinterpret_cast<const uint4*>(locate(args.codes, cells[start + i], 64));
      UNROLL for (int group = 0; group < 4; group++) groups[i][group] = codes[group];
    }
    if (start == 0) shared.used[ring.stage].wait(ring.parity ^ 1);
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int line = 32 * (start + i) + threadIdx.x % 32;
      u32 largest = 7;
      UNROLL for (int group = 0; group < 4; group++) largest = max(largest, scales[i] >> 8 * group & 255);
      shared.scales[ring.stage][line] = largest == 255 ? 255 : largest - 6;
      UNROLL for (int chunk = 0; chunk < 8; chunk++) {
        const uint4 group = groups[i][chunk / 2];
        const u32 drop = largest - (scales[i] >> chunk / 2 * 8 & 255);
        const uint2 low = widen(chunk % 2 ? group.z : group.x, drop), high = widen(chunk % 2 ? group.w : group.y, drop);
        *reinterpret_cast<uint4*>(shared.keys[ring.stage] + swizzled(line, chunk)) = {low.x, low.y, high.x, high.y};
      }
    }
  }
  fence_async();
}

// One warp loads a whole block, so four blocks' lookups are under way at once.
DEVICE void load_block(const Args& args, Shared& shared, const Job& job, int block, Ring<STAGES> ring) {
  const int* pages = args.table + i64{args.rows.slots[job.row]} * args.table_stride;
  Cells cells;
  UNROLL for (int i = 0; i < BLOCK / 32; i++) {
    const u32 entry = min(block * BLOCK + 32 * i + int(threadIdx.x % 32), job.num_entries - 1);
    cells[i] = pages[entry / PAGE] * PAGE + entry % PAGE;
  }
  await_inputs();
  if constexpr (FP4)
    widen_fp4_keys(args, shared, cells, ring);
  else
    copy_fp8_keys(args, shared, cells, ring);
  shared.loaded[ring.stage].arrive();
}

DEVICE void feed(const Args& args, Shared& shared, int2 part) {
  Ring<STAGES> ring;
  for (int turn = 0; part.x < part.y;) {
    const Job job = take_job(args, shared.work, part);
    for (int block = job.first_block; block < job.stop_block; block++, turn++, ring.advance()) {
      if (turn % 4 == warp_index()) load_block(args, shared, job, block, ring);
    }
  }
}

// The weights of this thread's heads, for each row of a pair.
using Weights = float2[2][HEADS / 8];

// A pair with one row gets that row twice.
DEVICE void load_pair(const Args& args, u8* queries, int scorer, int first_row, int last_row, Weights& weights) {
  const int own = threadIdx.x % 128;
  uint4 chunks[HEADS / 8];
  UNROLL for (int i = 0; i < HEADS / 8; i++) {
    const int row = i < HEADS / 16 ? first_row : last_row;
    chunks[i] = args.queries[i64{row} * HEADS * 8 + i % (HEADS / 16) * 128 + own];
  }
  UNROLL for (int i = 0; i < HEADS / 4; i++) {
    const int row = i < HEADS / 8 ? first_row : last_row;
    const float2* of_row = reinterpret_cast<const float2*>(args.weights + i64{row} * HEADS);
    weights[i / (HEADS / 8)][i % (HEADS / 8)] = of_row[i % (HEADS / 8) * 4 + own % 4];
  }
  sync_threads(1 + scorer, 128);  // The job before has used its queries.
  UNROLL for (int i = 0; i < HEADS / 8; i++) * reinterpret_cast<uint4*>(queries + swizzled(16 * i + own / 8, own % 8)) =
      chunks[i];
  fence_async();
  sync_threads(1 + scorer, 128);
}

// Each thread of a quad has part of four sums. Thread n gets the whole of the n-th.
DEVICE float add_over_quad(const float (&parts)[4]) {
  const auto trade = [](int bit, float first, float second) {
    const bool upper = threadIdx.x & bit;
    return (upper ? second : first) + __shfl_xor_sync(~0u, upper ? first : second, bit);
  };
  return trade(2, trade(1, parts[0], parts[1]), trade(1, parts[2], parts[3]));
}

// The score of entry 16 w + 8 h + g for row r of the pair, in thread 4 g + 2 r + h of warp w, without the key's scale.
DEVICE float score_64(const u8* keys, const u8* queries, const Weights& weights) {
  float logits[HEADS], parts[4] = {};
  mma_fence();
  UNROLL for (int k = 0; k < 4; k++) mma_fp8(logits, describe(keys) + 2 * k, describe(queries) + 2 * k, k > 0);
  mma_commit();
  mma_wait<0>();
  pin(logits);
  UNROLL for (int j = 0; j < HEADS / 8; j++) {
    UNROLL for (int n = 0; n < 4; n++) {
      const float* two = &logits[n / 2 * HEADS / 2 + 4 * j + n % 2 * 2];
      parts[n] = fmaf(fmaxf(two[0], 0), weights[n / 2][j].x, parts[n]);
      parts[n] = fmaf(fmaxf(two[1], 0), weights[n / 2][j].y, parts[n]);
    }
  }
  return add_over_quad(parts);
}

// As `ordered` in ../primitives.py.
DEVICE int ordered(float score) {
  const int bits = __float_as_uint(score);
  return max(bits ^ (bits >> 31 & 0x7FFFFFFF), -0x7FFFFFFF);
}

DEVICE void score(const Args& args, Shared& shared, int scorer, int2 part) {
  const int own_line = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 2 * 8 + threadIdx.x % 32 / 4;
  Ring<STAGES> ring;
  while (__any_sync(~0u, part.x < part.y)) {
    const Job job = take_job(args, shared.work, part);
    const bool one_pair = __any_sync(~0u, job.height <= 2);
    const int first_row = job.row + (one_pair ? 0 : 2 * scorer), stop_row = job.row + job.height;
    const bool has_rows = __any_sync(~0u, first_row < stop_row);
    const int first_line = one_pair ? 64 * scorer : 0, stop_line = one_pair ? first_line + 64 : has_rows ? BLOCK : 0;
    const int own_row = first_row + threadIdx.x % 4 / 2, own_stop = own_row < stop_row ? job.num_entries : 0;
    int* scores = args.scores + i64{own_row} * args.scores_stride;
    Weights weights;
    await_inputs();
    load_pair(args, shared.queries[scorer], scorer, min(first_row, stop_row - 1), min(first_row + 1, stop_row - 1),
              weights);

    for (int block = job.first_block; __any_sync(~0u, block < job.stop_block); block++, ring.advance()) {
      shared.loaded[ring.stage].wait(ring.parity);
      _Pragma("unroll 1") for (int line = first_line; line < stop_line; line += 64) {
        const float scale = __uint_as_float(shared.scales[ring.stage][line + own_line] << 23);
        const float sum = score_64(shared.keys[ring.stage] + line * 128, shared.queries[scorer], weights);
        const int entry = block * BLOCK + line + own_line;
        store_if<4>(entry < own_stop, scores + entry, ordered(fmaf(sum, scale, 0)));
      }
      __syncwarp();
      if (threadIdx.x % 32 == 0) shared.used[ring.stage].arrive();
    }
  }
}

KERNEL(THREADS, 1) {
  Shared& shared = shared_memory<Shared>();
  start_next_kernel();
  if (threadIdx.x < STAGES) shared.loaded[threadIdx.x].init(FP4 ? 32 : 64), shared.used[threadIdx.x].init(4 * SCORERS);
  const u32 num_blocks = shared.work.build(args.rows.count, [&](int row) { return count_blocks(args, row); });
  const auto start = [&](u32 part) -> int { return (part * num_blocks + gridDim.x - 1) / gridDim.x; };
  const int2 part{start(blockIdx.x), start(blockIdx.x + 1)};
  __syncthreads();
  const int warpgroup = warp_index() / 4;
  if (warpgroup == 0)
    feed(args, shared, part);
  else
    score(args, shared, warpgroup - 1, part);
  // A CUDA block without work makes room at once, unless the kernel would then end before the one before it.
  if (blockIdx.x == 0) await_inputs();
  if (part.x < part.y) __syncthreads();  // The feeders' copies have landed.
}
