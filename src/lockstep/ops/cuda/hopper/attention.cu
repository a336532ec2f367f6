// Attention in which all heads share each entry. attention.py explains the constants.
//
// A tile is 64 *lanes*, each one head of one row. Its blocks of entries pass through two stages of shared memory and
// three hands. One warpgroup *feeds*: it finds the work and loads it. One *scores*: it turns logits into the softmax's
// shares. Two *sum* the values under those shares, each for one *side*: half of the channels. A stage's sides are
// filled and freed apart, since there is no room for a third stage.
//
// In a *phased* step this kernel only finds the logits, and values.cu does the rest.
//
// The rows and the page tables are read before `await_inputs`. They are written before a pass's `embed`, which lets no
// kernel start until then.
#include <cells.cuh>
#include <scan.cuh>
#include <softmax.cuh>

constexpr int HEAD_TILES = (HEADS + TILE_HEADS - 1) / TILE_HEADS;
// Where a run is one tile, each entry is read once, and should leave L2 to the segments' results.
constexpr bool MAY_READ_ONCE = SPREAD && TILE_ROWS > 1 && !CODED;
constexpr int STRIP_BYTES = 64 * 128, STRIPS = WIDTH / 64, CODED_STRIPS = CODED / 64;  // A strip is 64 channels.

struct Args {
  Source window, keys;
  const u16* q;
  const int *slots, *positions, *offsets, *selected;
  const float* sinks;
  u16* out;
  Partial* partials;                     // [rows, OCTETS, sides] if SPREAD, or else [grid, 8, sides]
  Logits* logits;                        // [PHASED_BLOCKS, HEAD_TILES]
  u32* tiles_taken;                      // Zero between kernels
  int q_row, q_head, out_row, out_head;  // Strides
  int num_rows;
  float scale;  // Of logits to base 2
};

struct Tile {
  int row, height, head;  // Where it starts, and how many rows it has

  DEVICE int row_of(int lane) const { return row + lane / TILE_HEADS; }
  DEVICE int head_of(int lane) const { return head + lane % TILE_HEADS; }
  DEVICE bool has(int lane) const { return lane / TILE_HEADS < height && head_of(lane) < HEADS; }
};

// What a stage holds. A tile of no rows ends the work.
struct alignas(16) Job {
  Tile tile;
  int segment;
  int count, visible;  // Its entries, and how many the tile's first row sees. Each later row sees one more.
  bool closes_segment, closes_tile;
};

struct Shared {
  u8 entries[2][9][STRIP_BYTES];  // Values take eight strips. Once the keys are used, the ninth holds the shares.
  u8 queries[STRIPS][STRIP_BYTES];
  Job jobs[4];
  float decays[2][64];
  float2 totals[2][64];  // When a segment closes: each lane's weight, and 1 / the sum of its shares
  Barrier landed[2];     // By side: codes are ready to be decoded.
  Barrier loaded[2][2], keys_used[2], scored[2],
      summed[2][2];  // A stage's life, in order. The second index is the side.
  int blocks_before[THREADS], warp_sums[32], first_row, next_tile[2];
  bool phased;
};

DEVICE bool only_finds_logits(const Shared& shared) { return PHASED_BLOCKS && shared.phased; }

// The n-th block that is fed, its *turn*, has stage n % 2 and ends a phase of this parity at that stage's barriers.
DEVICE u32 parity_of(int turn) { return turn >> 1 & 1; }

// Feeding

// Every TILE_ROWS-th row of a run leads a tile, as does the first of a span. This is its height, or 0 for other rows.
DEVICE int height_at(const Args& args, int row) {
  const int offset = args.offsets[row], in_span = args.positions[row] % SPAN;
  int height = 1;
  UNROLL for (int i = 1; i < TILE_ROWS; i++) height += row + i < args.num_rows && args.offsets[row + i] == offset + i;
  height = min(height, min(TILE_ROWS - offset % TILE_ROWS, SPAN - in_span));
  return args.slots[row] >= 0 && (offset % TILE_ROWS == 0 || in_span == 0) ? height : 0;
}

constexpr u32 TWO_TO_120 = 0x7B807B80, TWO_TO_126 = 0x7E807E80;  // Pairs of bfloat16s

// Eight e4m3 codes times 2^(exponent - 127).
DEVICE uint4 decode(uint2 codes, u32 exponent) {
  const auto pair = [&](u32 tiny) {
    return multiply_bfloat16s(multiply_bfloat16s(tiny, TWO_TO_120), exponent * 0x00800080);
  };
  return {pair(tiny_e4m3s<0>(codes.x)), pair(tiny_e4m3s<1>(codes.x)), pair(tiny_e4m3s<0>(codes.y)),
          pair(tiny_e4m3s<1>(codes.y))};
}

// Eight e2m1 codes times a positive e4m3 scale, which is exact.
DEVICE uint4 decode_fp4(u32 codes, u32 scale_code) {
  const u32 scale = scale_code == 0x7F ? 0x7FC07FC0 : multiply_bfloat16s(scale_code * 0x00100010, TWO_TO_120);
  const auto pair = [&](int byte) {
    // The first product gives each code a half, and the second copies it to where a bfloat16 has its sign and its size.
    const u32 tiny = (__byte_perm(codes, 0, 0x4440 + byte) * 0x1001 & 0x000F000F) * 0x1040 & 0x81C081C0;
    return multiply_bfloat16s(multiply_bfloat16s(tiny, TWO_TO_126), scale);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Each warp fills 16 lines of every strip. Unpinned, all their addresses would be worked out once and spilled.
DEVICE int own_first_line() {
  u32 warp = threadIdx.x / 32;
  pin(warp);
  return warp % 4 * 16;
}

// Four threads share a line's 64 codes, which land in half of that line. Copies to scattered places are much slower.
DEVICE int coded_line(int first_line, int i) { return first_line + 8 * i + threadIdx.x % 32 / 4; }
DEVICE int coded_place(int line) { return line * 128 + threadIdx.x % 8 * 16; }

// Where a thread's copies of one line start. Pinned, the address is worked out here, and once for all strips.
template <class T>
struct Origin {
  const T* start;
  bool exists;

  DEVICE void set(const T* part, int cell, int width, int offset) {
    const u64 address = reinterpret_cast<u64>(locate(part, max(cell, 0), width) + offset);
    u32 halves[] = {u32(address), u32(address >> 32)};
    pin(halves);
    start = reinterpret_cast<const T*>(u64{halves[1]} << 32 | halves[0]);
    exists = cell >= 0;
  }
};

// A thread's lines of a block. They are found while the stage is still in use, since all else waits for the copies.
struct Origins {
  Origin<u8> codes[2];
  Origin<u16> data[4];

  // Thread n of a warp gives the cell of the warp's line n % 16, or a negative number for a line of zeros.
  DEVICE Origins(const Source& source, int own_cell) {
    const int own = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 2 && CODED > 0; i++) {
      const int cell = __shfl_sync(~0u, own_cell, 8 * i + own / 4);
      codes[i].set(source.codes, cell, CODED, own % 4 * 16);
    }
    UNROLL for (int i = 0; i < 4 && CODED < WIDTH; i++) {
      const int cell = __shfl_sync(~0u, own_cell, 4 * i + own / 8);
      data[i].set(source.data, cell, WIDTH - CODED, own % 8 * 8 - CODED);
    }
  }
};

DEVICE void copy_side(const Origins& origins, u8 (&strips)[9][STRIP_BYTES], int side, bool once) {
  const int first_line = own_first_line(), own = threadIdx.x % 32, stop = side ? STRIPS : 4;
  UNROLL for (int i = 0; i < 2 && 4 * side < CODED_STRIPS; i++) {
    const auto [codes, exists] = origins.codes[i];
    UNROLL for (int strip = 4 * side; strip < min(stop, CODED_STRIPS); strip++)
        copy_async<16>(strips[strip] + coded_place(coded_line(first_line, i)), codes + strip * 64, exists);
  }
  UNROLL for (int i = 0; i < 4 && CODED_STRIPS < stop; i++) {
    const auto [data, exists] = origins.data[i];
    const int place = swizzled(first_line + 4 * i + own / 8, own % 8);
    if constexpr (MAY_READ_ONCE) {
      copy_async_each(stop - 4 * side, strips[4 * side] + place, STRIP_BYTES, data + 256 * side, 128, exists, once);
    } else {
      UNROLL for (int strip = max(4 * side, CODED_STRIPS); strip < stop; strip++)
          copy_async<16>(strips[strip] + place, data + strip * 64, exists);
    }
  }
}

// A side's 256 FP4 codes fill one line of its first strip.
DEVICE void copy_fp4_side(const Source& source, u8 (&strips)[9][STRIP_BYTES], int side, int own_cell) {
  const int first_line = own_first_line(), own = threadIdx.x % 32;
  UNROLL for (int i = 0; i < 4; i++) {
    const int cell = __shfl_sync(~0u, own_cell, 4 * i + own / 8);
    const u8* codes = locate(source.codes, max(cell, 0), CODED / 2) + 128 * side + own % 8 * 16;
    copy_async<16>(strips[4 * side] + swizzled(first_line + 4 * i + own / 8, own % 8), codes, cell >= 0);
  }
}

// Thread n of a warp holds the scales of line n % 16 on side n / 16, as they were loaded.
struct Scales {
  u32 words[4];

  DEVICE Scales(const Source& source, int cell, bool fp4) {
    const int side = threadIdx.x % 32 / 16;
    if constexpr (GROUP == 64) {  // One to a word
      UNROLL for (int i = 0; i < 4; i++) {
        const int strip = side * 4 + i;
        words[i] = cell >= 0 && strip < CODED_STRIPS ? locate(source.scales, cell, CODED_STRIPS)[strip] : 0;
      }
    } else if (fp4) {
      const uint4 four = cell >= 0 ? reinterpret_cast<const uint4*>(locate(source.scales, cell, 32))[side] : uint4{};
      words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    } else {
      const uint2 two = cell >= 0 ? reinterpret_cast<const uint2*>(locate(source.scales, cell, 16))[side] : uint2{};
      words[0] = two.x, words[1] = two.y, words[2] = words[3] = 0;
    }
  }

  // Those of the 16 channels that this thread decodes of its i-th line, a byte for each of the side's strips.
  template <bool IS_FP4>
  DEVICE u32 of_line(int side, int i) const {
    const auto from_holder = [&](u32 word) { return __shfl_sync(~0u, word, 16 * side + coded_line(0, i)); };
    const u32 quarter = threadIdx.x % 4;
    if constexpr (GROUP == 64) return from_holder(words[0] | words[1] << 8 | words[2] << 16 | words[3] << 24);
    const u32 first = from_holder(words[0]), second = from_holder(words[1]);
    if constexpr (!IS_FP4) return __byte_perm(first, second, 0x6420 + quarter / 2 * 0x1111);
    const u32 third = from_holder(words[2]), fourth = from_holder(words[3]), selector = 0x40 + quarter * 0x11;
    return __byte_perm(__byte_perm(first, second, selector), __byte_perm(third, fourth, selector), 0x5410);
  }
};

DEVICE void decode_fp4_side(u8 (&strips)[9][STRIP_BYTES], int side, const Scales& own_scales) {
  const int first_line = own_first_line(), quarter = threadIdx.x % 4;
  u32 scales[2];
  uint2 codes[8];
  UNROLL for (int i = 0; i < 2; i++) scales[i] = own_scales.of_line<true>(side, i);
  UNROLL for (int n = 0; n < 8; n++) {
    const int place = swizzled(coded_line(first_line, n % 2), n / 2 * 2 + quarter / 2) + quarter % 2 * 8;
    codes[n] = *reinterpret_cast<uint2*>(strips[4 * side] + place);
  }
  __syncwarp();
  UNROLL for (int n = 0; n < 16; n++) {
    const int place = swizzled(coded_line(first_line, n / 2 % 2), quarter * 2 + n % 2);
    *reinterpret_cast<uint4*>(strips[4 * side + n / 4] + place) =
        decode_fp4(n % 2 ? codes[n / 2].y : codes[n / 2].x, scales[n / 2 % 2] >> n / 4 * 8 & 255);
  }
  fence_async();
}

DEVICE void decode_side(u8 (&strips)[9][STRIP_BYTES], int side, const Scales& own_scales) {
  const int first_line = own_first_line(), count = 2 * min(CODED_STRIPS - 4 * side, 4);
  u32 exponents[2];
  uint4 codes[8];
  UNROLL for (int i = 0; i < 2; i++) exponents[i] = own_scales.of_line<false>(side, i);
  UNROLL for (int n = 0; n < count; n++) {
    codes[n] = *reinterpret_cast<uint4*>(strips[4 * side + n / 2] + coded_place(coded_line(first_line, n % 2)));
  }
  __syncwarp();
  UNROLL for (int n = 0; n < 2 * count; n++) {
    const uint4 own = codes[n / 2];
    const int place = swizzled(coded_line(first_line, n / 2 % 2), threadIdx.x % 4 * 2 + n % 2);
    *reinterpret_cast<uint4*>(strips[4 * side + n / 4] + place) =
        decode(n % 2 ? uint2{own.z, own.w} : uint2{own.x, own.y}, exponents[n / 2 % 2] >> n / 4 * 8 & 255);
  }
  fence_async();
}

DEVICE void load_block(const Source& source, Shared& shared, int turn, const Job& job, int cell, bool once, bool fp4) {
  const int stage = turn & 1;
  const Scales scales(source, cell, fp4);
  const Origins origins(source, cell);
  UNROLL for (int side = 0; side < 2; side++) {
    shared.summed[stage][side].wait(parity_of(turn) ^ 1);
    if (fp4)
      copy_fp4_side(source, shared.entries[stage], side, cell);
    else
      copy_side(origins, shared.entries[stage], side, once);
    (CODED ? shared.landed[side] : shared.loaded[stage][side]).arrive_after_copies();
    if (side == 0 && threadIdx.x == 0) shared.jobs[turn & 3] = job, shared.loaded[stage][0].arrive();
  }
  UNROLL for (int side = 0; CODED && side < 2; side++) {
    shared.landed[side].wait(turn & 1);
    if (fp4)
      decode_fp4_side(shared.entries[stage], side, scales);
    else
      decode_side(shared.entries[stage], side, scales);
    shared.loaded[stage][side].arrive();
  }
}

// Sends the tile's segments that start in blocks `from` to `to` - 1.
DEVICE void feed_tile(const Args& args, Shared& shared, int& turn, Tile tile, int from, int to) {
  const int first_line = own_first_line(), own = threadIdx.x % 32, own_line = first_line + own % 16;
  const int slot = args.slots[tile.row], position = args.positions[tile.row];
  const int last = position + tile.height - 1, num_entries = count_entries(last), num_blocks = count_blocks(last);
  const int window_stop = WINDOW_RUN ? position - args.offsets[tile.row] + WINDOW_RUN : position + 1;
  const int window_start = max(window_stop - WINDOW_RUN - WINDOW, 0);
  const int next_row = tile.row + tile.height;
  const bool once = !args.offsets[tile.row] && (next_row == args.num_rows || args.offsets[next_row] != tile.height);
  Cuts cuts(position);
  if (only_finds_logits(shared)) cuts.length = 1;
  int segment = cuts.count_before(from), block = cuts.start_of(segment);
  if (block >= min(to, num_blocks)) return;

  // Each thread finds the cell of one line, in two steps that run a block apart so that neither is waited for.
  const auto in_window = [](int block) { return WINDOW && (!STRIDE || block < WINDOW_BLOCKS); };
  const auto source_of = [&](int block) -> const Source& { return in_window(block) ? args.window : args.keys; };
  const auto first_index = [&](int block) {
    return in_window(block) ? window_start + block * BLOCK : (block - WINDOW_BLOCKS) * BLOCK;
  };
  const auto count_in = [&](int block) { return (in_window(block) ? window_stop : num_entries) - first_index(block); };
  const auto find_entry = [&](int block) {
    const int index = first_index(block) + own_line;
    if (own_line >= count_in(block)) return -1;
    return SELECTED && !in_window(block) ? args.selected[i64{tile.row} * SELECTED + index] : index;
  };
  int page, within;
  const auto find_page = [&](int block, int entry) {
    const int index = in_window(block) ? u32(entry) / WINDOW_PAGE : u32(entry) / PAGE;
    within = entry < 0 ? -1 : entry - index * (in_window(block) ? WINDOW_PAGE : PAGE);
    page = entry < 0 ? 0 : source_of(block).table[i64{slot} * source_of(block).table_stride + index];
  };

  if (SELECTED && turn == 0) await_inputs();
  int entry = find_entry(block);
  const int second_entry = find_entry(block + 1);
  if (!SELECTED) find_page(block, entry);
  if (turn == 0) await_inputs(), start_next_kernel();
  shared.keys_used[(turn - 1) & 1].wait(parity_of(turn - 1));
  UNROLL for (int i = 0; i < 4; i++) {
    const int lane = first_line + 4 * i + own / 8;
    const u16* q = args.q + i64{tile.row_of(lane)} * args.q_row + tile.head_of(lane) * args.q_head + own % 8 * 8;
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      if (tile.has(lane)) copy_async<16>(shared.queries[strip] + swizzled(lane, own % 8), q + strip * 64);
    }
  }
  if (SELECTED) find_page(block, entry);
  entry = second_entry;

  for (; block < min(to, num_blocks); segment++) {
    for (const int stop = min(cuts.start_of(segment + 1), num_blocks); block < stop; block++, turn++) {
      const int cell = page * (in_window(block) ? WINDOW_PAGE_CELLS : PAGE_CELLS) + within;
      const int count = count_in(block), visible = count - (tile.height - 1);
      const Job job{tile, segment, min(count, BLOCK), visible, block + 1 == stop, block + 1 == num_blocks};
      find_page(block + 1, entry);
      entry = find_entry(block + 2);
      load_block(source_of(block), shared, turn, job, cell, once, FP4 && !in_window(block));
    }
  }
}

// With few rows, their blocks are laid end to end and shared out evenly. Returns this CUDA block's bounds.
DEVICE int2 share_out(const Args& args, Shared& shared) {
  const int row = threadIdx.x, height = row < args.num_rows ? height_at(args, row) : 0;
  const int position = row < args.num_rows ? args.positions[row] : 0;
  const int own = height ? count_blocks(position + height - 1) : 0;
  const Scan<int> scan(own, shared.warp_sums);
  const u32 part = blockIdx.x / HEAD_TILES, num_parts = gridDim.x / HEAD_TILES;
  const auto start = [&](u32 part) -> int { return (part * scan.total + num_parts - 1) / num_parts; };
  const int from = start(part), to = start(part + 1);
  shared.blocks_before[row] = scan.before;
  if (row == 0) shared.phased = is_phased(scan.total);
  if (scan.before <= from && from < scan.before + own) shared.first_row = row;
  return {from, to};
}

DEVICE void feed(const Args& args, Shared& shared, int2 part) {
  int turn = 0;
  if constexpr (SPREAD) {
    for (int row = shared.first_row; part.x < part.y && row < args.num_rows && shared.blocks_before[row] < part.y;
         row++) {
      const Tile tile{row, height_at(args, row), int(blockIdx.x % HEAD_TILES) * TILE_HEADS};
      const int before = shared.blocks_before[row];
      if (tile.height) feed_tile(args, shared, turn, tile, part.x - before, part.y - before);
    }
  } else {  // Whole tiles are taken from a queue, last row first, since a run's last rows see the most.
    const int num_tiles = args.num_rows * HEAD_TILES;
    for (int index = blockIdx.x, round = 0; index < num_tiles; index = shared.next_tile[round++ % 2]) {
      const int row = args.num_rows - 1 - index / HEAD_TILES;
      const Tile tile{row, height_at(args, row), index % HEAD_TILES * TILE_HEADS};
      if (tile.height) feed_tile(args, shared, turn, tile, 0, 1 << 30);
      if (turn == 0) await_inputs();
      if (threadIdx.x == 0) shared.next_tile[round % 2] = gridDim.x + atomicInc(args.tiles_taken, num_tiles - 1);
      sync_threads(1, 128);
    }
  }
  if (turn == 0) await_inputs();
  shared.summed[turn & 1][0].wait(parity_of(turn) ^ 1), shared.summed[turn & 1][1].wait(parity_of(turn) ^ 1);
  if (threadIdx.x == 0) shared.jobs[turn & 3] = {}, shared.loaded[turn & 1][0].arrive();
  shared.loaded[turn & 1][0].arrive();
}

// Scoring and summing

DEVICE uint4& own_shares(Shared& shared, int stage, int k) {
  return reinterpret_cast<uint4*>(shared.entries[stage][8])[128 * k + threadIdx.x % 128];
}

// A share of 0 does not hide a value that is NaN or infinite. So such values become 0 in the entries that only some
// rows see. Those rows still have their logits to show it.
DEVICE void clear_faults(u8 (&entries)[9][STRIP_BYTES], const Job& job) {
  for (int line = max(job.visible, 0); line < job.count; line++) {
    u32* pairs = reinterpret_cast<u32*>(entries[threadIdx.x % 128 / 16] + line * 128) + threadIdx.x % 16 * 2;
    UNROLL for (int i = 0; i < 2; i++) pairs[i] &= ~((((pairs[i] & 0x7F807F80) + 0x00800080) >> 15 & 0x10001) * 0xFFFF);
    fence_async();
  }
}

DEVICE void score(const Args& args, Shared& shared) {
  const int quarter = threadIdx.x % 4;
  Softmax softmax;
  for (int turn = 0;; turn++) {
    const int stage = turn & 1;
    shared.loaded[stage][0].wait(parity_of(turn));
    const Job job = shared.jobs[turn & 3];
    if (__any_sync(~0u, !job.tile.height)) return shared.scored[stage].arrive();

    float logits[32];
    const u64 queries = describe(shared.queries), keys = describe(shared.entries[stage]);
    UNROLL for (int side = 0; side < 2; side++) {
      if (side) shared.loaded[stage][1].wait(parity_of(turn));
      mma_fence();
      UNROLL for (int k = 16 * side; k < (side ? WIDTH / 16 : 16); k++) {
        const int step = k / 4 * STRIP_BYTES / 16 + k % 4 * 2;
        mma_bf16(logits, queries + step, keys + step, k > 0);
      }
      mma_commit();
    }
    mma_wait<0>();
    pin(logits);
    if (threadIdx.x % 32 == 0) shared.keys_used[stage].arrive();

    if (job.visible < BLOCK) {
      UNROLL for (int i = 0; i < 32; i++) {
        const int limit = min(job.visible + own_lane(i / 2 % 2) / TILE_HEADS, job.count);
        if (i / 4 * 8 + i % 2 >= limit - 2 * quarter) logits[i] = __uint_as_float(0xFF800000);
      }
    }
    if (only_finds_logits(shared)) {
      if (threadIdx.x % 32 == 0) shared.summed[stage][0].arrive(), shared.summed[stage][1].arrive();
      Logits& out = args.logits[(shared.blocks_before[job.tile.row] + job.segment) * HEAD_TILES + job.tile.head / 64];
      out.write(logits);
      continue;
    }
    u32 shares[16];
    UNROLL for (int half = 0; half < 2; half++) shared.decays[stage][own_lane(half)] =
        softmax.add(half, logits, args.scale, shares);
    if (job.closes_segment) {
      UNROLL for (int half = 0; half < 2; half++) shared.totals[stage][own_lane(half)] = softmax.close(half);
    }
    if (STRIPS == 9 || TILE_ROWS > 1) shared.keys_used[stage].wait(parity_of(turn));
    if (TILE_ROWS > 1) clear_faults(shared.entries[stage], job);
    UNROLL for (int k = 0; k < 4; k++)
        own_shares(shared, stage, k) = {shares[4 * k], shares[4 * k + 1], shares[4 * k + 2], shares[4 * k + 3]};
    shared.scored[stage].arrive();
  }
}

// Stores a segment's result for a warp's eight lanes, or if it ends a whole tile, merges it with the earlier ones.
DEVICE void deliver(const Args& args, const Job& job, int side, int lane, float weight, uint4 (&means)[8]) {
  if (!__any_sync(~0u, job.tile.has(lane))) return;
  const int row = job.tile.row_of(lane), head = job.tile.head_of(lane), own = threadIdx.x % 32;
  Partial& partial = args.partials[2 * (SPREAD ? row * OCTETS + head / 8 : blockIdx.x * 8 + lane / 8) + side];
  if (SPREAD || __any_sync(~0u, !job.closes_tile)) {
    UNROLL for (int i = 0; i < 8; i++) partial.means[job.segment][i][own] = means[i];
    partial.weights[job.segment][own / 4] = weight;
    return;
  }
  Merger<8> merger(args.sinks, min(head, HEADS - 1));
  for (int segment = MAX_SEGMENTS > 1 ? job.segment : 0; segment--;) {
    uint4 earlier[8];
    const float earlier_weight = __ldcg(&partial.weights[segment][own / 4]);
    UNROLL for (int i = 0; i < 8; i++) earlier[i] = __ldcg(&partial.means[segment][i][own]);
    merger.add(weight, means);
    weight = earlier_weight;
    UNROLL for (int i = 0; i < 8; i++) means[i] = earlier[i];
  }
  merger.add(weight, means);
  u16* out = args.out + i64{row} * args.out_row + head * args.out_head;
  merger.write(reinterpret_cast<uint4*>(out) + 32 * side + own % 4, job.tile.has(lane));
}

DEVICE void sum(const Args& args, Shared& shared, int side) {
  for (int turn = 0;;) {
    float sums[2][64] = {};  // One product for all 128 would need more registers than a thread starts with.
    float2 totals[2];
    Job job;
    do {
      const int stage = turn & 1;
      shared.scored[stage].wait(parity_of(turn));
      job = shared.jobs[turn & 3];
      u32 shares[4][4];
      UNROLL for (int k = 0; k < 4; k++) {
        const uint4 four = own_shares(shared, stage, k);
        shares[k][0] = four.x, shares[k][1] = four.y, shares[k][2] = four.z, shares[k][3] = four.w;
      }
      const float decays[] = {shared.decays[stage][own_lane(0)], shared.decays[stage][own_lane(1)]};
      if (__any_sync(~0u, !job.tile.height)) return;
      if (__any_sync(~0u, decays[0] != 1 || decays[1] != 1)) {
        UNROLL for (int i = 0; i < 128; i++) sums[i / 64][i % 64] *= decays[i / 2 % 2];
      }
      const u64 values = describe(shared.entries[stage][4 * side], STRIP_BYTES);
      // The second side waits to have the tensor cores while the next block's softmax leaves them idle.
      if (!CODED && __any_sync(~0u, side && !job.closes_segment)) shared.keys_used[stage ^ 1].wait(parity_of(turn + 1));
      pin(sums[0]), pin(sums[1]);
      UNROLL for (int k = 0; k < 4; k++) pin(shares[k]);
      mma_fence();
      UNROLL for (int i = 0; i < 8; i++) {
        const int k = i / 2;
        mma_bf16<1>(sums[i % 2], shares[k], values + i % 2 * 2 * STRIP_BYTES / 16 + 128 * k, true);
      }
      mma_commit();
      UNROLL for (int half = 0; half < 2; half++) totals[half] = shared.totals[stage][own_lane(half)];
      __syncwarp();
      mma_wait<0>();
      pin(sums[0]), pin(sums[1]);
      if (threadIdx.x % 32 == 0) shared.summed[stage][side].arrive();
      turn++;
    } while (__any_sync(~0u, !job.closes_segment));

    uint4 means[2][8];
    UNROLL for (int i = 0; i < 16; i++) means[i / 8][i % 8] =
        mean_piece(sums[i % 8 / 4], i / 8, i % 4, totals[i / 8].y);
    deliver(args, job, side, own_lane(0), totals[0].x, means[0]);
    deliver(args, job, side, own_lane(1), totals[1].x, means[1]);
  }
}

KERNEL(THREADS, 1) {
  Shared& shared = shared_memory<Shared>();
  if (const int i = threadIdx.x; i < 2) {
    shared.landed[i].init(128), shared.loaded[i][0].init(128 + 1), shared.loaded[i][1].init(128);
    shared.keys_used[i].init(4), shared.scored[i].init(128), shared.summed[i][0].init(4), shared.summed[i][1].init(4);
  }
  const int2 part = SPREAD ? share_out(args, shared) : int2{};
  __syncthreads();
  const int warpgroup = warp_index() / 4;
  if (warpgroup == 0) {
    release_registers<SPREAD ? 88 : 72>();
    feed(args, shared, part);
  } else if (warpgroup == 1) {
    release_registers<72>();
    score(args, shared);
  } else {
    claim_registers<SPREAD ? 176 : 184>();
    if (!only_finds_logits(shared)) sum(args, shared, warpgroup - 2);
  }
}
