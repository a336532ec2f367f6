// A tile's attention to one block, whichever way blocks are scheduled. narrow.py explains the constants.
//
// Each of eight warps has one strip of channels. It decodes its strip of a block twice in registers: as keys, and
// turned as values. The warps' terms of the logits meet in shared memory, and each block has its own softmax.
//
// The rows and the page tables are read before `await_inputs`, as in attention.cu.
#pragma once

#include <narrow_operands.cuh>

constexpr int TEAM = 32 * STRIPS;  // The threads that do the arithmetic, which are a CUDA block's first

DEVICE void sync_team() { sync_threads(1, TEAM); }

struct Args {
  Source window, keys;
  Output out;
  const u16* q;
  const float* q_frequencies;
  const int *slots, *positions, *offsets, *selected;
  const float* sinks;
  Partial* partials;  // [rows, HEAD_TILES, MAX_BLOCKS], if blocks are spread
  int q_row, q_head;  // Strides
  int num_rows, num_parts;
  float scale;  // Of logits to base 2
  float eps, magnitude;
};

// Sixteen heads of one row. A run's last rows see the most, so tiles are taken from the last to the first.
struct Tile {
  int row, first_head, slot, position, offset;

  DEVICE Tile(const Args& args, int index)
      : row(index / HEAD_TILES),
        first_head(index % HEAD_TILES * TILE_HEADS),
        slot(args.slots[row]),
        position(args.positions[row]),
        offset(args.offsets[row]) {}
};

// What a CUDA block takes in a grid of `num_parts` for each tile: every `step`-th block of one tile.
struct Part {
  int tile, first_block, step;

  DEVICE explicit Part(const Args& args) {
    const int num_tiles = args.num_rows * HEAD_TILES;
    step = args.num_parts;
    tile = num_tiles - 1 - blockIdx.x % num_tiles;
    first_block = blockIdx.x / num_tiles;
  }
};

// Finds an entry's cell in two steps, each with one load.
struct Finder {
  const Args& args;
  const Tile& tile;
  const Extent& extent;

  struct Place {
    int page, within;
  };

  DEVICE const Source& source(int block) const { return extent.in_window(block) ? args.window : args.keys; }

  // Which of its source's entries is the block's n-th, or -1.
  DEVICE int find_entry(int block, int n) const {
    const int index = extent.first_index(block) + n;
    if (n >= extent.count_from(block)) return -1;
    return extent.reads_list(block) ? args.selected[i64{tile.row} * SELECTED + index] : index;
  }

  DEVICE Place find_place(int block, int entry) const {
    if (entry < 0) return {0, -1};
    const bool in_window = extent.in_window(block);
    const int index = in_window ? u32(entry) / WINDOW_PAGE : u32(entry) / PAGE;
    const int* table = source(block).table + i64{tile.slot} * source(block).table_stride;
    return {table[index], entry - index * (in_window ? WINDOW_PAGE : PAGE)};
  }

  DEVICE int cell(int block, Place place) const {
    return place.page * (extent.in_window(block) ? WINDOW_PAGE_CELLS : PAGE_CELLS) + place.within;
  }
};

// What the team's warps tell one another.
struct Exchange {
  float4 terms[STRIPS][TILE_HEADS][16];  // Of the logits. See `term_place`.
  u32 shares[2][4][32][4];               // In float16 and in bfloat16, as the left operands of four products
  float squares[TILE_HEADS][STRIPS];     // Of the queries
};

// Four logits of a head: those of entries 16 `step` + 2 `quarter` + 0, 1, 8 and 9.
DEVICE int term_place(int head, int step, int quarter) { return (step ^ head % 2) * 4 + quarter; }

// A warp's strip of the queries, as the left operands of four products. Its channels are those of `decode_keys`.
struct Queries {
  u32 pairs[4][4];

  DEVICE u32& pair(int half, int n) { return pairs[n / 2][n % 2 * 2 + half]; }

  DEVICE Queries(const Args& args, int tile, int strip) {
    const int row = tile / HEAD_TILES, first_head = tile % HEAD_TILES * TILE_HEADS;
    UNROLL for (int i = 0; i < 4; i++) {
      const int half = i / 2, n = i % 2 * 4, head = min(first_head + piece_head(half), HEADS - 1);
      const u16* q = args.q + i64{row} * args.q_row + head * args.q_head;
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
  DEVICE void prepare(Exchange& exchange, int strip, float eps, const Turn (&turns)[8]) {
    UNROLL for (int half = 0; NORMALIZES && half < 2; half++) {
      float2 sums{};
      UNROLL for (int n = 0; n < 8; n++) {
        const float2 two = values(half, n);
        sums = {fmaf(two.x, two.x, sums.x), fmaf(two.y, two.y, sums.y)};
      }
      float sum = sums.x + sums.y;
      UNROLL for (int bit = 1; bit < 4; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
      exchange.squares[piece_head(half)][strip] = sum;
    }
    if (NORMALIZES) sync_team();
    float2 scaled[2][8];
    UNROLL for (int half = 0; half < 2; half++) {
      float total = 0;
      UNROLL for (int i = 0; NORMALIZES && i < STRIPS; i++) total += exchange.squares[piece_head(half)][i];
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

// The rotation of the channels that a thread has of the queries.
DEVICE void find_query_turns(Turn (&turns)[8], const Args& args, int position, int strip) {
  UNROLL for (int n = 0; is_rotated(strip) && n < 8; n++) turns[n] =
      find_turn(args.q_frequencies, args.magnitude, threadIdx.x % 4 * 8 + n, position);
}

// One strip's terms of a block's logits.
using Terms = float[8][4];

template <bool IS_FP4, bool IS_PLAIN>
DEVICE void find_terms(Terms& logits, const Stage& stage, int strip, const Queries& queries) {
  UNROLL for (int n = 0; n < 8; n++) {
    UNROLL for (int i = 0; i < 4; i++) logits[n][i] = 0;
    u32 keys[8];
    const int entry = 8 * n + threadIdx.x % 32 / 4;
    decode_keys<IS_FP4, IS_PLAIN>(stage, strip, entry, keys);
    UNROLL for (int k = 0; k < 4; k++) multiply<IS_PLAIN>(logits[n], queries.pairs[k], keys + 2 * k);
  }
}

DEVICE void store_terms(Exchange& exchange, int strip, const Terms& logits) {
  UNROLL for (int i = 0; i < 8; i++) {
    const int step = i / 2, head = piece_head(i % 2);
    const float *first = logits[2 * step] + i % 2 * 2, *second = logits[2 * step + 1] + i % 2 * 2;
    exchange.terms[strip][head][term_place(head, step, threadIdx.x % 4)] = {first[0], first[1], second[0], second[1]};
  }
}

// Sixteen threads share a head's softmax.
DEVICE int own_head() { return threadIdx.x / 16; }

// Turns the first `count` logits into shares. Returns the head's top logit and the sum of its shares.
DEVICE float2 find_shares(Exchange& exchange, float scale, int count) {
  const int head = own_head(), step = threadIdx.x % 16 / 4, quarter = threadIdx.x % 4;
  float4 sums = exchange.terms[0][head][term_place(head, step, quarter)];
  UNROLL for (int strip = 1; strip < STRIPS; strip++) {
    const float4 terms = exchange.terms[strip][head][term_place(head, step, quarter)];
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
    exchange.shares[0][step][lane][word] = to_float16s(first, second);
    if (CODED < 512) exchange.shares[1][step][lane][word] = to_bfloat16s(first, second);
  }
  UNROLL for (int bit = 1; bit < 16; bit *= 2) mass += __shfl_xor_sync(~0u, mass, bit);
  return {top, mass};
}

// Calls `deliver(piece, sums)` with each piece of the block's own sums.
template <bool IS_FP4, bool IS_PLAIN, class F>
DEVICE void sum_values(const Exchange& exchange, const Stage& stage, int strip, F deliver) {
  constexpr int GROUP_CHUNKS = (IS_FP4 ? 16 : GROUP) / 16;
  u32 shares[4][4], factors[8];
  UNROLL for (int k = 0; k < 4; k++) {
    const uint4 four = *reinterpret_cast<const uint4*>(exchange.shares[IS_PLAIN][k][threadIdx.x % 32]);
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

// Writes a warp's part of a tile whose blocks it has merged itself.
DEVICE void write_strip(const Args& args, const Tile& tile, int strip, const float4 (&totals)[PIECES],
                        const float (&last_factors)[TILE_HEADS]) {
  Turn back[PIECES / 2][2];
  UNROLL for (int i = 0; i < PIECES / 2; i++) args.out.find_turns(back[i], args.magnitude, tile.position, strip, 2 * i);
  UNROLL for (int piece = 0; piece < PIECES; piece++) {
    const int head = piece_head(piece);
    args.out.write(tile.row, tile.first_head + head, strip, piece, totals[piece], last_factors[head], back[piece / 2]);
  }
}
