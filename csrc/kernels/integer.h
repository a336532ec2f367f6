// Products of int8 and MXFP4 weights with inputs that are rounded to 16-bit integers, at the levels that gain by it.
//
// Each block of 32 inputs has its own scale. Its sum is exact, and the blocks are added in order of k, so here too no
// shape of tile can change the bits.
#pragma once

#include "tile.h"

namespace lockstep::LEVEL {

constexpr Index kInputBlock = 32;

// A rounded row is a sequence of these. Pair j of a unit of `depth` inputs holds inputs j and j + depth / 2.
struct InputBlock {
  int32_t pairs[kInputBlock / 2];
  float scale;
};

using Shorts = int16_t __attribute__((vector_size(sizeof(Words))));

// The lower or the upper byte of each half of a word, with its sign.
inline Ints byte_pairs(Words bytes, bool upper) { return Ints(Shorts(upper ? bytes : bytes << 8) >> 8); }

struct Int8Pairs : Reader<Format::int8> {
  static Ints pair(Words units, int j) { return byte_pairs(units, j); }
  static Floats scale(const Byte* scales) { return load_bf16(scales); }
};

struct Mxfp4Pairs : Reader<Format::mxfp4> {
  static Ints pair(Words units, int j) {
    return byte_pairs(look_up_bytes(twice_fp4_values(), units >> j % 2 * 4 & 0x0F0F0F0F), j / 2);
  }
  static Floats scale(const Byte* scales) { return Mxfp4::scale(scales) * 0.5f; }
};

// What `widen_pairs` makes of either: a pair in each word, and float32 scales.
struct WidePairs {
  static constexpr int kDepth = 2, kScaleBytes = 4;
  static Ints pair(Words units, int) { return Ints(units); }
  static Floats scale(const Byte* scales) { return load(scales); }
};

template <class W>
Panels widen_pairs(const Panels& w, Index k) {
  thread_local Scratch<float> scratch;
  const Index num_blocks = k / kInputBlock;
  float *pairs = scratch.get(kStrip * (k / 2 + num_blocks)), *scales = pairs + kStrip * k / 2;
  const Panels wide{reinterpret_cast<const Byte*>(pairs),  k / 2 * kPanel * 4,      kPanel * 4,
                    reinterpret_cast<const Byte*>(scales), num_blocks * kPanel * 4, kInputBlock};
  for (Index line = 0; line < kStrip / kPanel * k / W::kDepth; ++line) {
    UNROLL for (int j = 0; j < W::kDepth / 2; ++j) {
      UNROLL for (int c = 0; c < kPanel; c += kLanes, pairs += kLanes) {
        store(pairs, Floats(W::pair(Words(load(w.data + (line * kPanel + c) * 4)), j)));
      }
    }
  }
  for (Index i = 0; i < kStrip * num_blocks; i += kLanes) store(scales + i, W::scale(w.scales + i * W::kScaleBytes));
  return wide;
}

// The scale is the power of two that brings the largest value into [2^14, 2^15), or NaN if one is not finite.
template <int Depth>
void round_row(const float* x, Index k, InputBlock* block) {
  for (const float* end = x + k; x < end; x += kInputBlock, ++block) {
    uint32_t peak = 32 << 23;
    for (int i = 0; i < kInputBlock; ++i) peak = std::max(peak, std::bit_cast<uint32_t>(x[i]) & 0x7F800000);
    const Floats factor = splat(std::bit_cast<float>((268u << 23) - peak)), rounder = splat(0x1.8p23f);
    uint32_t codes[kInputBlock];
    UNROLL for (int i = 0; i < kInputBlock; i += kLanes) {
      const Floats rounded = min(load(x + i) * factor, splat(32767)) + rounder;  // The integer is in the low bits.
      std::memcpy(codes + i, &rounded, sizeof rounded);
    }
    for (int unit = 0; unit < kInputBlock / Depth; ++unit) {
      UNROLL for (int j = 0; j < Depth / 2; ++j) {
        const uint32_t* first = codes + unit * Depth + j;
        block->pairs[unit * Depth / 2 + j] = (first[0] & 0xFFFF) | first[Depth / 2] << 16;
      }
    }
    block->scale = peak == 0x7F800000 ? NAN : std::bit_cast<float>(peak - (14 << 23));
  }
}

// Points `rows` at rounded copies, which last until this thread's next call.
inline void round_rows(const Matrix& matrix, std::vector<const float*>& rows, Pool& pool) {
  thread_local Scratch<InputBlock> scratch;
  const Index num_blocks = matrix.k / kInputBlock;
  InputBlock* blocks = scratch.get(rows.size() * num_blocks);
  const auto round = matrix.format == Format::int8 ? round_row<Int8Pairs::kDepth> : round_row<Mxfp4Pairs::kDepth>;
  pool.for_each(rows.size(), 4 * matrix.k, [&](Index i) {
    round(rows[i], matrix.k, blocks + i * num_blocks);
    rows[i] = reinterpret_cast<const float*>(blocks + i * num_blocks);
  });
}

constexpr int integer_vectors(Index num_rows) { return num_rows == 1 ? kStrip / kLanes : 2; }

template <class W, int Rows>
[[gnu::noinline]] void integer_tile(const Product& product, Index first_row, const Panels& w, Prefetcher& prefetcher) {
  constexpr int kVectors = integer_vectors(Rows), kPanelVectors = kPanel / kLanes, kPairs = W::kDepth / 2;
  const InputBlock* x[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) x[r] = reinterpret_cast<const InputBlock*>(product.x[first_row + r]);
  Prefetcher ahead = prefetcher;

  for (Index column = 0; column < kStrip; column += kVectors * kLanes) {
    const Panels first = w.from(column);
    const Byte* line = first.data;
    Floats totals[Rows][kVectors] = {};
    for (Index block = 0; block < product.k / kInputBlock; ++block) {
      Ints sums[Rows][kVectors] = {};
      PRAGMA(GCC unroll 2) for (int unit = 0; unit < kInputBlock / W::kDepth; ++unit, line += kPanel * 4) {
        ahead.advance<is_streaming(Rows, kVectors)>(kVectors * kLanes * 4);
        UNROLL for (int j = 0; j < kPairs; ++j) {
          Ints weights[kVectors];
          UNROLL for (int v = 0; v < kVectors; ++v) {
            const Byte* units = line + v / kPanelVectors * first.panel_bytes + v % kPanelVectors * kLanes * 4;
            weights[v] = W::pair(Words(load(units)), j);
          }
          UNROLL for (int r = 0; r < Rows; ++r) {
            const Ints inputs = Ints{} + x[r][block].pairs[unit * kPairs + j];
            UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = add_pairs(inputs, weights[v], sums[r][v]);
          }
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Index offset = (block * kPanel + v % kPanelVectors * kLanes) * W::kScaleBytes;
        const Floats scale = W::scale(first.scales + v / kPanelVectors * first.panel_scale_bytes + offset);
        UNROLL for (int r = 0; r < Rows; ++r) {
          totals[r][v] = fma(__builtin_convertvector(sums[r][v], Floats), scale * x[r][block].scale, totals[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      float* out = product.out + (first_row + r) * product.out_stride + column;
      UNROLL for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, totals[r][v]);
    }
  }
  prefetcher.address = ahead.address, prefetcher.other = ahead.other;
}

// Without weights to unpack, there are registers for more rows.
template <class W>
constexpr int kMaxIntegerRows = std::is_same_v<W, WidePairs> ? kTileRows : kIntegerRows;

template <class W, int Rows = kMaxIntegerRows<W>>
inline void integer_tile_of(Index num_rows, const Product& product, Index row, const Panels& w, Prefetcher& ahead) {
  if (num_rows == Rows) return integer_tile<W, Rows>(product, row, w, ahead);
  if constexpr (Rows > 1) integer_tile_of<W, Rows - 1>(num_rows, product, row, w, ahead);
}

// As `multiply`, for rows that `round_rows` has made.
template <class W>
void multiply_rounded(const Product& product, const Panels& w, const Byte* next, Index pace = 64) {
  if constexpr (W::kDepth > 2) {
    if (product.num_rows > kWidenRows)
      return multiply_rounded<WidePairs>(product, widen_pairs<W>(w, product.k), next, 128 / W::kDepth);
  }
  cover_rows(product.num_rows, kMaxIntegerRows<W>, integer_vectors(product.num_rows), w, next, pace,
             [&](Index row, Index height, Prefetcher& ahead) { integer_tile_of<W>(height, product, row, w, ahead); });
}

}  // namespace lockstep::LEVEL
