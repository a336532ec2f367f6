// Products with ggml's block types, which are read where they lie in the file.
//
// The integer products give the bits of lockstep/ops/reference/integer.py at every level, and so does the GPU.
#pragma once

#include "block_decoders.h"
#include "block_inputs.h"
#include "tile.h"

namespace lockstep::LEVEL {

constexpr Index kSegmentSlices = 256 / kSlice;  // Their terms form one chain.
constexpr int kStripVectors = kStrip / kLanes;
constexpr int kUnrolledSlices = kSpecializesBlocks ? kSegmentSlices : 1;

// Adds one slice's terms to the chains of Rows rows and Vectors vectors of outputs.
template <class S, int Rows, int Vectors>
[[gnu::always_inline]] inline void add_terms(const S* weights, const InputSlice* const (&x)[Rows], Index slice,
                                             Floats (&chains)[Rows][Vectors]) {
  static_assert(S::kBias == 0 || S::kBias == kNarrowBias);
  constexpr int kSpanQuads = kQuads / S::kSpans;
  UNROLL for (int span = 0; span < S::kSpans; ++span) {
    const int which_sum = S::kSpans == 1 ? 0 : 1 + span;
    Ints sums[Rows][Vectors];
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Ints{} + (S::kBias ? x[r][slice].unbiasing[which_sum] : 0);
    }
    UNROLL for (int j = span * kSpanQuads; j < (span + 1) * kSpanQuads; ++j) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Ints inputs = Ints{} + x[r][slice].quads[j];
        UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = add_quads<S::kCodes == Codes::wide>(weights[v].quads[j], inputs, sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Floats term = weights[v].scales[span] * __builtin_convertvector(sums[r][v], Floats);
        if constexpr (S::kHasOffset) term = fused(weights[v].offsets[span], splat(x[r][slice].sums[which_sum]), term);
        chains[r][v] = fused(term, splat(x[r][slice].scale), chains[r][v]);
      }
    }
  }
}

enum Cache { second_level = 2, first_level = 3 };  // As __builtin_prefetch numbers them.

template <Cache Into>
[[gnu::always_inline]] inline void fetch(uintptr_t address, Index num_bytes) {
  for (Index i = 0; i < num_bytes; i += 64) __builtin_prefetch(reinterpret_cast<const void*>(address + i), 0, Into);
}

// Fetches consecutive bytes in many small steps, since a core drops prefetches that come in a burst.
template <Cache Into>
struct Lookahead {
  uintptr_t address;
  Index step_bytes;

  Lookahead(const void* first, Index step_bytes) : address(uintptr_t(first)), step_bytes(step_bytes) {}

  [[gnu::always_inline]] void step() {
    fetch<Into>(address, step_bytes);
    address += step_bytes;
  }
};

using FarLookahead = Lookahead<second_level>;

// kLanes rows of blocks, or more that follow at the same distance.
struct BlockRows {
  const Byte* data;
  Index row_bytes;
  const Byte* codebook;

  BlockRows vector(int v) const { return {data + v * kLanes * row_bytes, row_bytes, codebook}; }
};

// Decodes `count` slices from slice `first`, to every kStripVectors-th place of `out`.
template <class D>
[[gnu::noinline, gnu::flatten]] void unpack(const BlockRows& rows, Index first, Index count,
                                            typename D::Out* __restrict out, FarLookahead& lookahead) {
  const Codebook book(rows.codebook, D::Out::kBias);
  FarLookahead ahead = lookahead;
  Lanes lanes(rows.data + first / D::kSlices * D::kType.bytes, rows.row_bytes);
  constexpr Index kSegmentBytes = kSegmentSlices / D::kSlices * D::kType.bytes;
  constexpr int kRowsPerSlice = ceil_div(kLanes, kSegmentSlices);
  uintptr_t next_segment = uintptr_t(lanes[0]) + kSegmentBytes;
  for (Index done = 0; done < count; done += D::kSlices, lanes.advance(D::kType.bytes)) {
    const typename D::Block block(lanes);
    PRAGMA(GCC unroll kUnrolledSlices) for (int i = 0; i < D::kSlices; ++i, out += kStripVectors) {
      ahead.step();
      UNROLL for (int row = 0; row < kRowsPerSlice; ++row, next_segment += rows.row_bytes) {
        fetch<first_level>(next_segment, kSegmentBytes);
      }
      D::slice(block, i, book, *out);
    }
  }
  lookahead = ahead;
}

template <class S>
using Unpack = void(const BlockRows&, Index, Index, S*, FarLookahead&);

// One row of inputs times kLanes rows of weights, which go from the decoder to the sums in registers. Meanwhile it
// fetches the rows that are needed `later` from memory, and moves those needed `soon` on to the first-level cache.
template <class D>
[[gnu::noinline, gnu::flatten]] Floats multiply_one_row(const BlockRows& rows, Index num_slices,
                                                        const InputSlice* inputs, const Byte* soon, const Byte* later) {
  const Codebook book(rows.codebook, D::Out::kBias);
  constexpr Index kStepBytes = kLanes * D::kType.bytes / D::kSlices;
  Lookahead<first_level> near(soon, kStepBytes);
  FarLookahead far(later, kStepBytes);
  const InputSlice* const x[1] = {inputs};
  Lanes lanes(rows.data, rows.row_bytes);
  Floats total{};
  for (Index slice = 0; slice < num_slices;) {
    Floats chain[1][1] = {};
    for (const Index end = std::min(slice + kSegmentSlices, num_slices); slice < end; lanes.advance(D::kType.bytes)) {
      const typename D::Block block(lanes);
      UNROLL for (int i = 0; i < D::kSlices; ++i, ++slice) {
        near.step();
        typename D::Out weights;
        D::slice(block, i, book, weights);
        add_terms(&weights, x, slice, chain);
        far.step();
      }
    }
    total += chain[0][0];
  }
  return total;
}

// A strip's slices for one segment.
template <class S>
struct DecodedSegment {
  Index first, count;
  S slices[kSegmentSlices][kStripVectors];
};

// Adds a segment's chains to the outputs of Rows rows.
template <class S, int Rows>
[[gnu::noinline]] void segment_tile(const Product& product, Index first_row, const DecodedSegment<S>& segment,
                                    FarLookahead& lookahead) {
  constexpr int kVectors = 2;
  const InputSlice* x[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) {
    x[r] = reinterpret_cast<const InputSlice*>(product.x[first_row + r]) + segment.first;
  }
  FarLookahead ahead = lookahead;
  for (int vector = 0; vector < kStripVectors; vector += kVectors) {
    Floats chains[Rows][kVectors] = {};
    for (Index slice = 0; slice < segment.count; ++slice) {
      ahead.step();
      add_terms(segment.slices[slice] + vector, x, slice, chains);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* out = product.out + (first_row + r) * product.out_stride + (vector + v) * kLanes;
        store(out, (segment.first ? load(out) : Floats{}) + chains[r][v]);
      }
    }
  }
  lookahead = ahead;
}

template <class S, int Rows = kSliceRows>
inline void segment_tile_of(Index num_rows, const Product& product, Index first_row, const DecodedSegment<S>& segment,
                            FarLookahead& ahead) {
  if (num_rows == Rows) return segment_tile<S, Rows>(product, first_row, segment, ahead);
  if constexpr (Rows > 1) segment_tile_of<S, Rows - 1>(num_rows, product, first_row, segment, ahead);
}

// Each segment of the strip is decoded once, into the first-level cache, and then serves all the rows.
template <class S>
[[gnu::noinline]] void multiply_rows(const Product& product, const BlockRows& rows, Unpack<S>* unpack,
                                     const Byte* next) {
  const Index num_slices = product.k / kSlice;
  const Index num_tiles = ceil_div(product.num_rows, kSliceRows);
  const Index num_steps = num_slices * (kStripVectors + num_tiles * kStripVectors / 2);
  FarLookahead ahead(next, ceil_div(kStrip * rows.row_bytes, num_steps));
  DecodedSegment<S> segment;
  for (segment.first = 0; segment.first < num_slices; segment.first += kSegmentSlices) {
    segment.count = std::min(kSegmentSlices, num_slices - segment.first);
    for (int v = 0; v < kStripVectors; ++v) {
      unpack(rows.vector(v), segment.first, segment.count, &segment.slices[0][v], ahead);
    }
    for (Index row = 0; row < product.num_rows; row += kSliceRows) {
      segment_tile_of(std::min<Index>(kSliceRows, product.num_rows - row), product, row, segment, ahead);
    }
  }
}

// Calls use(i, weights) with the float32 weights at each i below k.
template <class S, class Use>
[[gnu::noinline]] void for_each_weight(const BlockRows& rows, Index k, Unpack<S>* unpack, const Use& use) {
  S slices[kSegmentSlices][kStripVectors];
  FarLookahead idle(nullptr, 0);
  for (Index first = 0; first < k / kSlice; first += kSegmentSlices) {
    const Index count = std::min(kSegmentSlices, k / kSlice - first);
    unpack(rows, first, count, slices[0], idle);
    for (Index i = 0; i < count * kSlice; i += 4) {
      const S& slice = slices[i / kSlice][0];
      const Index span = i % kSlice * S::kSpans / kSlice;
      const Words quad = add_to_bytes(slice.quads[i % kSlice / 4], -S::kBias);
      UNROLL for (int byte = 0; byte < 4; ++byte) {
        Floats weights = slice.scales[span] * to_float(Words(Ints(quad << (24 - 8 * byte)) >> 24));
        if constexpr (S::kHasOffset) weights += slice.offsets[span];
        use(first * kSlice + i + byte, weights);
      }
    }
  }
}

// A strip's rows. The last strip of a group may be short; then it is copied, so that no lane reads beyond the matrix.
inline BlockRows rows_of_strip(const Matrix& matrix, Index strip) {
  BlockRows rows{matrix.strip_data(strip), matrix.blocks.row_bytes, matrix.blocks.codebook};
  const Index width = matrix.n - strip * kStrip;
  if (width >= kStrip) return rows;
  thread_local Scratch<Byte> scratch;
  Byte* copy = scratch.get(kStrip * rows.row_bytes);
  std::memcpy(copy, rows.data, width * rows.row_bytes);
  std::memset(copy + width * rows.row_bytes, 0, (kStrip - width) * rows.row_bytes);
  rows.data = copy;
  return rows;
}

using OneRow = Floats(const BlockRows&, Index, const InputSlice*, const Byte*, const Byte*);

inline void multiply_strip_by_row(const Product& product, const BlockRows& rows, OneRow* kernel, const Byte* next) {
  const auto* inputs = reinterpret_cast<const InputSlice*>(product.x[0]);
  for (int v = 0; v < kStripVectors; ++v) {
    const Byte* soon = v + 1 < kStripVectors ? rows.vector(v + 1).data : next;
    const Byte* later = next + v * kLanes * rows.row_bytes;
    store(product.out + v * kLanes, kernel(rows.vector(v), product.k / kSlice, inputs, soon, later));
  }
}

// As `multiply`, for a matrix that rounds its inputs and rows that `round_to_slices` has made.
inline void multiply_blocks(const Product& product, const Matrix& matrix, Index strip, const Byte* next) {
  const BlockRows rows = rows_of_strip(matrix, strip);
  if (!next) next = rows.data;
  Decoders::visit(matrix.blocks.type, [&]<class D>(D) {
    if constexpr (kSpecializesBlocks) {
      if (product.num_rows == 1) return multiply_strip_by_row(product, rows, multiply_one_row<D>, next);
    }
    multiply_rows(product, rows, unpack<D>, next);
  });
}

// A strip in float32, which lasts until this thread's next call.
inline Panels widen_blocks(const Matrix& matrix, Index strip) {
  thread_local Scratch<float> scratch;
  float* floats = scratch.get(kStrip * matrix.k);
  const BlockRows rows = rows_of_strip(matrix, strip);
  for (int v = 0; v < kStripVectors; ++v) {
    const auto put = [=](Index i, Floats weights) { store(floats + i * kStrip + v * kLanes, weights); };
    Decoders::visit(matrix.blocks.type, [&]<class D>(D) { for_each_weight(rows.vector(v), matrix.k, unpack<D>, put); });
  }
  return float_strip(floats, kStrip);
}

// One row's float32 weights. Every lane decodes that row.
inline void decode_row(const Matrix& matrix, Index row, float* out) {
  const BlockRows rows{matrix.blocks.data + row * matrix.blocks.row_bytes, 0, matrix.blocks.codebook};
  const auto put = [=](Index i, Floats weights) { out[i] = weights[0]; };
  Decoders::visit(matrix.blocks.type, [&]<class D>(D) { for_each_weight(rows, matrix.k, unpack<D>, put); });
}

}  // namespace lockstep::LEVEL
