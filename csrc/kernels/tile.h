// The one matrix product, behind linear layers, experts and attention.
//
// Lanes are outputs, so each output is one chain of multiply-adds in order of k, or for FP8 one for each block of
// scales. No shape of tile can change its bits.
#pragma once

#include "formats.h"

namespace lockstep::LEVEL {

constexpr Index kWidenRows = 3 * kTileRows;  // With more, converting a strip once is cheaper than in every tile.

constexpr Index kLeadBytes = 1024;

// Walks through the weights that are needed next, so that they arrive during the arithmetic on the present ones. It
// takes two panels in turn, because a core reads two streams faster than one.
struct Prefetcher {
  uintptr_t address, other;
  Index apart, step;
  Index num_left = -1;  // Steps until it turns to the strip `next`.
  uintptr_t next = 0;

  explicit Prefetcher(const void* first, Index apart = 0, Index step = 0)
      : address(reinterpret_cast<uintptr_t>(first)), other(address + apart), apart(apart), step(step) {}

  // Fetches for `num_bytes` that are read.
  template <bool Turns>
  [[gnu::always_inline]] void advance(int num_bytes) {
    UNROLL for (int bytes = 0; bytes < num_bytes; bytes += 64, --num_left) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
      address = std::exchange(other, address + step);
    }
    if (Turns && num_left == 0) [[unlikely]]
      address = next, other = next + apart;
  }
};

// Whether a tile reads its strip in one pass and waits for memory. Then it is a third faster to fetch kLeadBytes ahead
// of its loads than to fetch the next strip.
constexpr bool is_streaming(Index num_rows, int num_vectors) { return num_rows <= 4 && num_vectors * kLanes == kStrip; }

// Calls use(i, weights) for each i below k, with the weights at i of `Vectors` vectors of columns from `column`.
// With kScalesSums they are unscaled, and each block of k ends in end_block(first i, last i + 1, scales).
template <class W, int Vectors, bool Streaming = false, class Use, class EndBlock>
[[gnu::always_inline]] inline void read_columns(const Panels& w, Index column, Index k, Prefetcher& ahead,
                                                const Use& use, const EndBlock& end_block) {
  constexpr int kPanelVectors = kPanel / kLanes;
  const Panels first = w.from(column);
  const Index block = W::kScaleBytes ? w.block : k;
  const Byte* line = first.data;
  [[maybe_unused]] Floats scales[Vectors];

  const auto read_line = [&](Index i, Index depth) __attribute__((always_inline)) {
    UNROLL for (int j = 0; j < W::kDepth; ++j) {
      if (j >= depth) break;
      Floats weights[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Byte* units = line + v / kPanelVectors * first.panel_bytes + v % kPanelVectors * kLanes * W::kUnitBytes;
        weights[v] = W::value(units, j);
        if constexpr (W::kScaleBytes > 0 && !W::kScalesSums) weights[v] *= scales[v];
      }
      use(i + j, weights);
    }
    line += first.line_bytes;
  };

  const auto read_scales = [&](Index index) __attribute__((always_inline)) {
    if constexpr (W::kScaleBytes > 0) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Index offset = (index * kPanel + v % kPanelVectors * kLanes) * W::kScaleBytes;
        scales[v] = W::scale(first.scales + v / kPanelVectors * first.panel_scale_bytes + offset);
      }
    }
  };

  for (Index i = 0, index = 0; i < k; ++index) {
    if constexpr (!W::kScalesSums) read_scales(index);
    const Index end = std::min(k, i + block);
    if constexpr (std::is_same_v<W, Fp8>) {  // Its lines are too short to carry a prefetch and a branch each.
      for (; i + 4 <= end; i += 4) {
        ahead.advance<Streaming>(4 * Vectors * kLanes);
        UNROLL for (int j = 0; j < 4; ++j) read_line(i + j, 1);
      }
    }
    for (; i + W::kDepth <= end; i += W::kDepth) {
      ahead.advance<Streaming>(Vectors * kLanes * W::kUnitBytes);
      read_line(i, W::kDepth);
    }
    if constexpr (W::kScalesSums) {
      read_scales(index);
      end_block(index * block, end, scales);
    }
    if constexpr (W::kDepth > 1 && W::kScaleBytes == 0) {  // Blocks hold whole units.
      if (i < end) read_line(i, end - i);
      return;
    }
  }
}

// out[r, :kStrip] = x[r][:k] times a strip. With `resume`, which is for float32, the chains go on from what `out`
// holds.
struct Product {
  const float* const* x;
  Index num_rows;
  Index k;
  float* out;
  Index out_stride;
  bool resume = false;
};

// AVX2 has no register to spare for the mask that takes a pair of bfloat16 apart.
template <class W>
constexpr int kMaxRows = kTileRows - (kLanes == 8 && std::is_same_v<W, Bf16>);

// Here the prefetcher's step is the bytes to fetch for every 64 that the tile reads.
template <class W, int Rows>
[[gnu::noinline]] void tile(const Product& product, Index first_row, const Panels& w, Prefetcher& prefetcher) {
  constexpr int kVectors = tile_vectors(Rows);
  constexpr bool kStreaming = is_streaming(Rows, kVectors);
  const Index stride = product.out_stride;
  const float* x[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) x[r] = product.x[first_row + r];
  Prefetcher ahead = prefetcher;

  for (Index column = 0; column < kStrip; column += kVectors * kLanes) {
    float* out = product.out + first_row * stride + column;
    Floats sums[Rows][kVectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = product.resume ? load(out + r * stride + v * kLanes) : Floats{};
      }
    }
    const auto add = [&](Index i, const Floats* weights) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats input = splat(x[r][i]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = W::multiply_add(input, weights[v], sums[r][v]);
      }
    };
    const auto fold = [&](Index first, Index, const Floats* scales) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          float* total = out + r * stride + v * kLanes;
          store(total, fma(sums[r][v], scales[v], first ? load(total) : Floats{}));
          sums[r][v] = Floats{};
        }
      }
    };
    read_columns<W, kVectors, kStreaming>(w, column, product.k, ahead, add, fold);
    if constexpr (W::kScalesSums) continue;
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(out + r * stride + v * kLanes, sums[r][v]);
    }
  }
  prefetcher.address = ahead.address, prefetcher.other = ahead.other;
}

template <class W, int Rows = kMaxRows<W>>
inline void tile_of(Index num_rows, const Product& product, Index first_row, const Panels& w, Prefetcher& ahead) {
  if (num_rows == Rows) return tile<W, Rows>(product, first_row, w, ahead);
  if constexpr (Rows > 1) tile_of<W, Rows - 1>(num_rows, product, first_row, w, ahead);
}

// Covers the rows with tiles of nearly equal height, which fetch `pace` bytes for every 64 of `w`, up to the strip
// `next`.
template <class Tile>
inline void cover_rows(Index num_rows, Index max_rows, int num_vectors, const Panels& w, const Byte* next, Index pace,
                       const Tile& tile) {
  Index num_tiles = ceil_div(num_rows, max_rows);
  Prefetcher ahead = next ? Prefetcher(next, w.panel_bytes * pace / 64, ceil_div(pace, num_tiles)) : Prefetcher(w.data);
  if (is_streaming(num_rows, num_vectors) && pace == 64 && w.panel_bytes > kLeadBytes) {
    ahead = Prefetcher(w.data + kLeadBytes, w.panel_bytes, 64);
    ahead.num_left = (w.panel_bytes - kLeadBytes) / 64 * 2;
    ahead.next = reinterpret_cast<uintptr_t>(next ? next : w.data);
  }
  for (Index row = 0; row < num_rows; --num_tiles) {
    const Index height = ceil_div(num_rows - row, num_tiles);
    tile(row, height, ahead);
    row += height;
  }
}

template <class W>
void multiply(const Product& product, const Panels& w, const Byte* next = nullptr, Index pace = 0) {
  cover_rows(product.num_rows, kMaxRows<W>, tile_vectors(product.num_rows), w, next, pace,
             [&](Index row, Index height, Prefetcher& ahead) { tile_of<W>(height, product, row, w, ahead); });
}

// A strip in plain row-major floats.
inline Panels float_strip(const float* data, Index stride) {
  return {.data = reinterpret_cast<const Byte*>(data), .panel_bytes = kPanel * 4, .line_bytes = stride * 4};
}

}  // namespace lockstep::LEVEL
