// What all the narrow kernels share: a row's blocks, how they are merged, and how the result is written.
#pragma once

#include <common.cuh>

constexpr int BLOCK = 64;  // Entries
constexpr int TILE_HEADS = 16, HEAD_TILES = (HEADS + TILE_HEADS - 1) / TILE_HEADS;
constexpr int STRIPS = 8;           // A strip is 64 channels. The last is the one that is rotated.
constexpr float NO_LOGIT = -1e30f;  // The largest of no logits. Being finite, it needs no special case.

// What a row attends to. The window's blocks come first.
struct Extent {
  int window_start, window_stop, window_blocks, num_entries, num_blocks;
  bool is_listed;  // Whether it sees more entries than can be selected.

  DEVICE Extent(int position, int offset) {
    const int visible = STRIDE ? (position + 1) / max(STRIDE, 1) : 0;
    window_stop = WINDOW_RUN ? position - offset + WINDOW_RUN : position + 1;
    window_start = max(window_stop - WINDOW_RUN - WINDOW, 0);
    window_blocks = (window_stop - window_start + BLOCK - 1) / BLOCK;
    is_listed = SELECTED && visible > SELECTED;
    num_entries = is_listed ? SELECTED : visible;
    num_blocks = window_blocks + (num_entries + BLOCK - 1) / BLOCK;
  }

  DEVICE bool in_window(int block) const { return !STRIDE || block < window_blocks; }
  DEVICE bool is_fp4(int block) const { return FP4 && !in_window(block); }
  DEVICE bool reads_list(int block) const { return is_listed && !in_window(block); }
  DEVICE int first_index(int block) const {
    return in_window(block) ? window_start + block * BLOCK : (block - window_blocks) * BLOCK;
  }
  DEVICE int count_from(int block) const { return (in_window(block) ? window_stop : num_entries) - first_index(block); }
};

// A *piece* is four of a head's sums in one strip: two pairs of adjacent channels. Piece 2 c + h of lane 4 g + t is of
// head 8 h + g and the strip's c-th 16 channels.
constexpr int PIECES = 8;

DEVICE bool is_plain(int strip) { return CODED < 512 && strip * 64 >= CODED; }
DEVICE int piece_head(int piece) { return piece % 2 * 8 + threadIdx.x % 32 / 4; }
DEVICE int piece_channel(int strip, int piece, int pair) {
  const int quarter = threadIdx.x % 4;
  return piece / 2 * 16 + (is_plain(strip) ? 8 * pair + 2 * quarter : 4 * quarter + 2 * pair);
}

// A tile's attention to one block alone.
struct alignas(128) Partial {
  uint2 pieces[STRIPS][PIECES][32];  // As bfloat16s
  float2 softmaxes[TILE_HEADS];      // The top logit, and the sum of exp2(logit - top)
};

// One head's softmax over the blocks so far.
struct Softmax {
  float top, mass = 1;

  DEVICE Softmax(const float* sinks, int head) : top(sinks ? sinks[min(head, HEADS - 1)] * 1.44269504f : NO_LOGIT) {}

  // Returns the factors of the sums so far and of the block's.
  DEVICE float2 add(float2 block) {
    const float new_top = fmaxf(top, block.x);
    const float2 factors{power_of_two(top - new_top), power_of_two(block.x - new_top)};
    top = new_top;
    mass = fmaf(block.y, factors.y, mass * factors.x);
    return factors;
  }

  DEVICE float last_factor() const { return __fdividef(1, mass); }
};

// `factors` are those of `Softmax::add`.
DEVICE void merge(float4& total, uint2 piece, float2 factors) {
  total.x = fmaf(__uint_as_float(piece.x << 16), factors.y, total.x * factors.x);
  total.y = fmaf(__uint_as_float(piece.x & 0xFFFF0000), factors.y, total.y * factors.x);
  total.z = fmaf(__uint_as_float(piece.y << 16), factors.y, total.z * factors.x);
  total.w = fmaf(__uint_as_float(piece.y & 0xFFFF0000), factors.y, total.w * factors.x);
}

DEVICE bool is_rotated(int strip) { return ROTATES && strip == STRIPS - 1; }

// The rotation of one pair of channels.
struct Turn {
  float cosine, sine;

  DEVICE float2 operator()(float first, float second) const {
    return {first * cosine - second * sine, second * cosine + first * sine};
  }
};

// Two fused steps take whole turns off the angle, as in primitives.py.
DEVICE Turn find_turn(const float* frequencies, float magnitude, int pair, int position) {
  const float angle = float(position) * frequencies[pair];
  const float turns = float(int(angle * 0.15915494f + (angle < 0 ? -0.5f : 0.5f)));
  const float2 unit = cosine_and_sine(fmaf(turns, 1.7484555e-07f, fmaf(turns, -6.2831855f, angle)));
  return {unit.x * magnitude, unit.y * magnitude};
}

struct Output {
  u16* data;
  const float* frequencies;
  int row_stride, head_stride;

  DEVICE void find_turns(Turn (&turns)[2], float magnitude, int position, int strip, int piece) const {
    UNROLL for (int pair = 0; is_rotated(strip) && pair < 2; pair++) turns[pair] =
        find_turn(frequencies, magnitude, piece_channel(strip, piece, pair) / 2, position);
  }

  // `factor` is the head's last.
  DEVICE void write(int row, int head, int strip, int piece, float4 sums, float factor, const Turn (&turns)[2]) const {
    u16* start = data + i64{row} * row_stride + head * head_stride + strip * 64;
    float2 pairs[] = {{sums.x * factor, sums.y * factor}, {sums.z * factor, sums.w * factor}};
    UNROLL for (int i = 0; is_rotated(strip) && i < 2; i++) pairs[i] = turns[i](pairs[i].x, pairs[i].y);
    const u32 first = to_bfloat16s(pairs[0].x, pairs[0].y), second = to_bfloat16s(pairs[1].x, pairs[1].y);
    const bool exists = head < HEADS;
    store_if<8>(exists && !is_plain(strip), start + piece_channel(strip, piece, 0), first, second);
    store_if<4>(exists && is_plain(strip), start + piece_channel(strip, piece, 0), first);
    store_if<4>(exists && is_plain(strip), start + piece_channel(strip, piece, 1), second);
  }
};
