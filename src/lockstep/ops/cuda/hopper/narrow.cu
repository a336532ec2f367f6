// Attention with a window, in tiles of 16 heads of one row. narrow.py explains the constants.
//
// Each of eight warps has one strip of channels. It decodes its strip of a block twice in registers: as keys, and
// turned as values. The warps' terms of the logits meet in shared memory, and each block has its own softmax.
//
// The rows and the page tables are read before `await_inputs`, as in attention.cu.
#include <narrow_operands.cuh>

constexpr int THREADS = 32 * STRIPS;
constexpr bool HAS_BOTH = CODED > 0 && CODED < 512;  // Coded strips and plain ones

struct Args {
  Source window, keys;
  Output out;
  const u16* q;
  const float* q_frequencies;
  const int *slots, *positions, *offsets, *selected;
  const float* sinks;
  Partial* partials;  // [rows, HEAD_TILES, MAX_BLOCKS] if SPREAD
  int q_row, q_head;  // Strides
  int num_rows, num_parts;
  float scale;  // Of logits to base 2
  float eps, magnitude;
};

struct Shared {
  Stage stages[STAGES];
  float4 terms[STRIPS][TILE_HEADS][16];  // Of the logits. See `term_place`.
  u32 shares[1 + HAS_BOTH][4][32][4];    // In float16 and in bfloat16, as the left operands of four products
  float squares[TILE_HEADS][STRIPS];     // Of the queries
  float2 merging[TILE_HEADS];            // What `Softmax::add` returned
  float last_factors[TILE_HEADS];
  Barrier loaded;
};

// Four logits of a head: those of entries 16 `step` + 2 `quarter` + 0, 1, 8 and 9.
DEVICE int term_place(int head, int step, int quarter) { return (step ^ head % 2) * 4 + quarter; }

// A warp's strip of the queries, as the left operands of four products. Its channels are those of `decode_keys`.
struct Queries {
  u32 pairs[4][4], extra[4] = {};

  DEVICE u32& pair(int half, int n) { return pairs[n / 2][n % 2 * 2 + half]; }

  DEVICE Queries(const Args& args, int row, int first_head, int strip) {
    UNROLL for (int i = 0; i < 4; i++) {
      const int half = i / 2, n = i % 2 * 4, head = min(first_head + piece_head(half), HEADS - 1);
      const u16* q = args.q + i64{row} * args.q_row + head * args.q_head;
      if (WIDTH > 512 && n == 0) extra[half] = *reinterpret_cast<const u32*>(q + extra_channel(strip));
      const uint4 four = reinterpret_cast<const uint4*>(q + strip * 64 + threadIdx.x % 4 * 16)[i % 2];
      pair(half, n) = four.x, pair(half, n + 1) = four.y, pair(half, n + 2) = four.z, pair(half, n + 3) = four.w;
    }
  }

  DEVICE float2 values(int half, int n) {
    return {__uint_as_float(pair(half, n) << 16), __uint_as_float(pair(half, n) & 0xFFFF0000)};
  }

  DEVICE void convert_to_float16() {
    UNROLL for (int i = 0; i < 16; i++) pair(i / 8, i % 8) =
        to_float16s(values(i / 8, i % 8).x, values(i / 8, i % 8).y);
  }

  // Normalises and rotates them, with one rounding. All warps do this at once.
  DEVICE void prepare(Shared& shared, int strip, float eps, const Turn (&turns)[8]) {
    UNROLL for (int half = 0; NORMALIZES && half < 2; half++) {
      float2 sums{};
      UNROLL for (int n = 0; n < 8; n++) {
        const float2 two = values(half, n);
        sums = {fmaf(two.x, two.x, sums.x), fmaf(two.y, two.y, sums.y)};
      }
      float sum = sums.x + sums.y;
      UNROLL for (int bit = 1; bit < 4; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
      shared.squares[piece_head(half)][strip] = sum;
    }
    if (NORMALIZES) __syncthreads();
    float2 scaled[2][8];
    UNROLL for (int half = 0; half < 2; half++) {
      float total = 0;
      UNROLL for (int i = 0; NORMALIZES && i < STRIPS; i++) total += shared.squares[piece_head(half)][i];
      const float gain = NORMALIZES ? rsqrtf(total * (1.0f / 512) + eps) : 1;
      UNROLL for (int n = 0; n < 8; n++) scaled[half][n] = {values(half, n).x * gain, values(half, n).y * gain};
    }
    if (is_rotated(strip)) {
      UNROLL for (int i = 0; i < 16; i++) scaled[i / 8][i % 8] =
          turns[i % 8](scaled[i / 8][i % 8].x, scaled[i / 8][i % 8].y);
    }
    UNROLL for (int i = 0; i < 16; i++) pair(i / 8, i % 8) =
        to_bfloat16s(scaled[i / 8][i % 8].x, scaled[i / 8][i % 8].y);
  }
};

template <bool IS_FP4, bool IS_PLAIN>
DEVICE void find_terms(Shared& shared, const Stage& stage, int strip, const Queries& queries) {
  float logits[8][4] = {};
  UNROLL for (int n = 0; n < 8; n++) {
    u32 keys[8];
    const int entry = 8 * n + threadIdx.x % 32 / 4;
    decode_keys<IS_FP4, IS_PLAIN>(stage, strip, entry, keys);
    if (WIDTH > 512) warp_mma_bf16(logits[n], queries.extra, extra_keys(stage, strip, entry), 0);
    UNROLL for (int k = 0; k < 4; k++) multiply<IS_PLAIN>(logits[n], queries.pairs[k], keys + 2 * k);
  }
  UNROLL for (int i = 0; i < 8; i++) {
    const int step = i / 2, head = piece_head(i % 2);
    const float *first = logits[2 * step] + i % 2 * 2, *second = logits[2 * step + 1] + i % 2 * 2;
    shared.terms[strip][head][term_place(head, step, threadIdx.x % 4)] = {first[0], first[1], second[0], second[1]};
  }
}

// Sixteen threads share a head's softmax.
DEVICE int own_head() { return threadIdx.x / 16; }

// Turns the first `count` logits into shares. Returns the head's top logit and the sum of its shares.
DEVICE float2 find_shares(Shared& shared, float scale, int count) {
  const int head = own_head(), step = threadIdx.x % 16 / 4, quarter = threadIdx.x % 4;
  float4 sums = shared.terms[0][head][term_place(head, step, quarter)];
  UNROLL for (int strip = 1; strip < STRIPS; strip++) {
    const float4 terms = shared.terms[strip][head][term_place(head, step, quarter)];
    sums = {sums.x + terms.x, sums.y + terms.y, sums.z + terms.z, sums.w + terms.w};
  }
  float logits[] = {sums.x, sums.y, sums.z, sums.w}, top = NO_LOGIT, mass = 0;
  UNROLL for (int i = 0; i < 4; i++) {
    const int entry = 16 * step + 2 * quarter + i / 2 * 8 + i % 2;
    logits[i] = entry < count ? logits[i] * scale : __uint_as_float(0xFF800000);
    top = fmaxf(top, logits[i]);
  }
  UNROLL for (int bit = 1; bit < 16; bit *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, bit));
  UNROLL for (int i = 0; i < 2; i++) {
    const float first = power_of_two(logits[2 * i] - top), second = power_of_two(logits[2 * i + 1] - top);
    mass += first + second;
    const int lane = head % 8 * 4 + quarter, word = 2 * i + head / 8;
    if (CODED > 0) shared.shares[0][step][lane][word] = to_float16s(first, second);
    if (CODED < 512) shared.shares[HAS_BOTH][step][lane][word] = to_bfloat16s(first, second);
  }
  UNROLL for (int bit = 1; bit < 16; bit *= 2) mass += __shfl_xor_sync(~0u, mass, bit);
  return {top, mass};
}

// Calls `deliver(piece, sums)` with each piece of the block's own sums.
template <bool IS_FP4, bool IS_PLAIN, class F>
DEVICE void sum_values(const Shared& shared, const Stage& stage, int strip, F deliver) {
  constexpr int GROUP_CHUNKS = (IS_FP4 ? 16 : GROUP) / 16;
  u32 shares[4][4], factors[8];
  UNROLL for (int k = 0; k < 4; k++) {
    const uint4 four = *reinterpret_cast<const uint4*>(shared.shares[HAS_BOTH && IS_PLAIN][k][threadIdx.x % 32]);
    shares[k][0] = four.x, shares[k][1] = four.y, shares[k][2] = four.z, shares[k][3] = four.w;
  }
  UNROLL for (int chunk = 0; chunk < 4; chunk++) {
    if (!IS_PLAIN && chunk % GROUP_CHUNKS == 0) {
      const u32* all = reinterpret_cast<const u32*>(stage.factors[strip * (4 / GROUP_CHUNKS) + chunk / GROUP_CHUNKS]);
      UNROLL for (int n = 0; n < 8; n++) factors[n] = all[4 * n + threadIdx.x % 4];
    }
    u32 values[2][8];
    decode_values<IS_FP4, IS_PLAIN>(stage, strip * 64 + chunk * 16, factors, values);
    float sums[2][4] = {};
    UNROLL for (int k = 0; k < 4; k++) {
      UNROLL for (int set = 0; set < 2; set++) multiply<IS_PLAIN>(sums[set], shares[k], values[set] + 2 * k);
    }
    UNROLL for (int half = 0; half < 2; half++) {
      const float *a = sums[0] + 2 * half, *b = sums[1] + 2 * half;
      const float4 four = IS_PLAIN ? float4{a[0], a[1], b[0], b[1]} : float4{a[0], b[0], a[1], b[1]};
      deliver(2 * chunk + half, uint2{to_bfloat16s(four.x, four.y), to_bfloat16s(four.z, four.w)});
    }
  }
}

// Finds the cell of a thread's own entry, in two steps that run a block apart so that neither is waited for.
struct Finder {
  const Args& args;
  const Extent& extent;
  int row, slot, entry, page, within;

  DEVICE const Source& source(int block) const { return extent.in_window(block) ? args.window : args.keys; }
  DEVICE bool reads_list(int block) const { return extent.is_listed && !extent.in_window(block); }

  DEVICE int find_entry(int block) const {
    const int index = extent.first_index(block) + own_entry();
    if (own_entry() >= extent.count_from(block)) return -1;
    return reads_list(block) ? args.selected[i64{row} * SELECTED + index] : index;
  }

  DEVICE void find_page(int block) {
    const bool in_window = extent.in_window(block);
    const int index = in_window ? u32(entry) / WINDOW_PAGE : u32(entry) / PAGE;
    within = entry < 0 ? -1 : entry - index * (in_window ? WINDOW_PAGE : PAGE);
    page = entry < 0 ? 0 : source(block).table[i64{slot} * source(block).table_stride + index];
  }

  DEVICE int cell(int block) const {
    return page * (extent.in_window(block) ? WINDOW_PAGE_CELLS : PAGE_CELLS) + within;
  }
};

// Asks L2 for an entry. Being a hint, this may precede `await_inputs`.
DEVICE void prefetch_entry(const Source& source, int cell, bool is_fp4) {
  if (cell < 0) return;
  const int code_bytes = is_fp4 ? CODED / 2 : CODED;
  const int start = threadIdx.x % 4 * 128;
  if (start < code_bytes) prefetch_line(locate(source.codes, cell, code_bytes) + start);
  if (CODED && start == 0) prefetch_line(locate(source.scales, cell, is_fp4 ? 32 : CODED / GROUP));
  UNROLL for (int i = 0; i < PLAIN_BYTES; i += 512) {
    if (start + i < PLAIN_BYTES) prefetch_line(locate(source.data, cell, WIDTH - CODED) + (start + i) / 2);
  }
}

KERNEL(THREADS, 2) {
  Shared& shared = shared_memory<Shared>();
  // A run's last rows see the most, so they go first. A part takes every `step`-th block of its tile.
  const int num_tiles = args.num_rows * HEAD_TILES, step = SPREAD ? args.num_parts : 1;
  const int tile = num_tiles - 1 - (SPREAD ? blockIdx.x % num_tiles : blockIdx.x);
  const int first_block = SPREAD ? blockIdx.x / num_tiles : 0;
  const int row = tile / HEAD_TILES, first_head = tile % HEAD_TILES * TILE_HEADS;
  const int slot = args.slots[row], position = args.positions[row];
  const Extent extent(position, args.offsets[row]);
  if (slot < 0 || first_block >= extent.num_blocks) {
    if (first_block == 0) await_inputs();  // Or else the kernel might end before the one before it.
    return;
  }
  if (threadIdx.x == 0) shared.loaded.init(2 * THREADS);
  __syncthreads();

  const auto is_fp4 = [&](int block) { return FP4 && !extent.in_window(block); };
  Finder finder{args, extent, row, slot};
  const bool must_wait = finder.reads_list(first_block);
  if (!must_wait) {
    finder.entry = finder.find_entry(first_block);
    finder.find_page(first_block);
    if (SPREAD) prefetch_entry(finder.source(first_block), finder.cell(first_block), is_fp4(first_block));
  } else if (const int page = 32 * threadIdx.x; page * PAGE * STRIDE <= position) {
    prefetch_line(args.keys.table + i64{slot} * args.keys.table_stride + page);
  }
  const int strip = warp_index();
  Turn turns[8];
  UNROLL for (int n = 0; is_rotated(strip) && n < 8; n++) turns[n] =
      find_turn(args.q_frequencies, args.magnitude, threadIdx.x % 4 * 8 + n, position);
  Softmax softmax(args.sinks, first_head + own_head());
  await_inputs();
  start_next_kernel();

  if (must_wait) finder.entry = finder.find_entry(first_block);
  const int second_entry = finder.find_entry(first_block + step);
  if (must_wait) finder.find_page(first_block);

  Scales scales;
  const auto fetch = [&](int block, int turn) {
    const Source& source = finder.source(block);
    const int cell = finder.cell(block);
    if (is_fp4(block)) {
      scales.load<FP4>(source, cell);
      copy_entry<FP4>(source, shared.stages[turn % STAGES], cell);
    } else {
      scales.load<false>(source, cell);
      copy_entry<false>(source, shared.stages[turn % STAGES], cell);
    }
    shared.loaded.arrive_after_copies();
    finder.find_page(block + step);
    finder.entry = finder.find_entry(block + 2 * step);
  };
  finder.entry = second_entry;
  fetch(first_block, 0);
  Queries queries(args, row, first_head, strip);
  if (ROTATES) queries.prepare(shared, strip, args.eps, turns);
  if (!is_plain(strip)) queries.convert_to_float16();

  float4 totals[PIECES] = {};
  for (int block = first_block, turn = 0; block < extent.num_blocks; block += step, turn++) {
    Stage& stage = shared.stages[turn % STAGES];
    is_fp4(block) ? scales.publish<FP4>(stage) : scales.publish<false>(stage);
    shared.loaded.arrive();
    shared.loaded.wait(turn % 2);  // All threads have also left the other stage.
    const bool has_next = block + step < extent.num_blocks;
    if (STAGES == 2 && has_next) fetch(block + step, turn + 1);

    if (is_plain(strip))
      find_terms<false, true>(shared, stage, strip, queries);
    else if (is_fp4(block))
      find_terms<FP4, false>(shared, stage, strip, queries);
    else
      find_terms<false, false>(shared, stage, strip, queries);
    __syncthreads();
    const float2 own = find_shares(shared, args.scale, extent.count_from(block));
    Partial* partial = args.partials + i64{tile} * MAX_BLOCKS + block;
    if constexpr (SPREAD)
      partial->softmaxes[own_head()] = own;
    else
      shared.merging[own_head()] = softmax.add(own);
    __syncthreads();

    const float2 factors[] = {shared.merging[piece_head(0)], shared.merging[piece_head(1)]};
    const auto deliver = [&](int piece, uint2 sums) {
      if constexpr (SPREAD)
        partial->pieces[strip][piece][threadIdx.x % 32] = sums;
      else
        merge(totals[piece], sums, factors[piece % 2]);
    };
    if (is_plain(strip))
      sum_values<false, true>(shared, stage, strip, deliver);
    else if (is_fp4(block))
      sum_values<FP4, false>(shared, stage, strip, deliver);
    else
      sum_values<false, false>(shared, stage, strip, deliver);
    if (STAGES == 1 && has_next) {
      __syncthreads();
      fetch(block + step, turn + 1);
    }
  }
  if constexpr (SPREAD) return;

  shared.last_factors[own_head()] = softmax.last_factor();
  __syncthreads();
  Turn back[2];
  UNROLL for (int piece = 0; piece < PIECES; piece++) {
    if (piece % 2 == 0) args.out.find_turns(back, args.magnitude, position, strip, piece);
    const int head = piece_head(piece);
    args.out.write(row, first_head + head, strip, piece, totals[piece], shared.last_factors[head], back);
  }
}
