// The values of lockstep/ops/types.py as addresses and strides. Nothing here owns memory.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "block_types.h"

namespace lockstep {

using Index = int64_t;
using Byte = uint8_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Guards an index that was read from a tensor, which the checks at the time of the call cannot see.
inline Index checked(Index index, Index size, const char* what) {
  if (index < 0 || index >= size) [[unlikely]]
    throw std::out_of_range(std::string(what) + " " + std::to_string(index) + " is out of range");
  return index;
}

// A tensor whose last axis is contiguous. An absent one has no data.
template <class T, int Axes = 1>
struct View {
  T* data = nullptr;
  Index shape[Axes] = {};
  Index strides[Axes] = {};

  explicit operator bool() const { return data != nullptr; }
  Index size() const { return shape[0]; }
  Index width() const { return shape[Axes - 1]; }
  T& operator[](Index i) const { return data[i]; }
  T* at(Index i) const { return data + i * strides[0]; }
  T* at(Index i, Index j) const { return data + i * strides[0] + j * strides[1]; }
};

enum class Format { f32, bf16, f16, fp8, mxfp4, int8 };

constexpr Index kPanel = 16;  // Columns (outputs) stored side by side.
constexpr Index kStrip = 32;  // Columns computed by one task. Each group of a matrix is padded to whole strips.

// What a column stores at a time: `depth` consecutive values along k in `bytes`, and `scale_bytes` for each block.
struct Unit {
  int bytes, depth, scale_bytes;
};

constexpr Unit unit_of(Format format) {
  constexpr Unit units[] = {{4, 1, 0}, {4, 2, 0}, {2, 1, 0}, {1, 1, 4}, {4, 8, 1}, {4, 4, 2}};
  return units[int(format)];
}

// Columns of a packed matrix, from the start of a panel. A panel is a sequence of lines, and a line holds one unit of
// each of its columns. Scales have a line for each block along k.
struct Panels {
  const Byte* data = nullptr;
  Index panel_bytes = 0;
  Index line_bytes = 0;
  const Byte* scales = nullptr;
  Index panel_scale_bytes = 0;
  Index block = 0;

  Panels from(Index column) const {
    Panels rest = *this;
    rest.data += column / kPanel * panel_bytes;
    rest.scales += column / kPanel * panel_scale_bytes;
    return rest;
  }
};

// Rows of one of ggml's block types, as they lie in a file.
struct Blocks {
  int type = kNoBlockType;
  const Byte* data = nullptr;
  Index row_bytes = 0;
  const Byte* codebook = nullptr;

  explicit operator bool() const { return type != kNoBlockType; }
};

// It has either blocks, or a format and panels.
struct Matrix {
  Index groups = 0, n = 0, k = 0;
  Format format = Format::f32;
  Panels panels;
  Blocks blocks;
  bool rounds_inputs = false;
  bool rounds_twice = false;  // What the rounding of its inputs leaves over is rounded and multiplied too.

  Index num_strips() const { return ceil_div(n, kStrip); }

  Matrix group(Index index) const {
    Matrix one = *this;
    one.groups = 1;
    one.panels = panels.from(index * num_strips() * kStrip);
    one.blocks.data += index * n * blocks.row_bytes;
    return one;
  }

  // Where a strip of the first group begins.
  const Byte* strip_data(Index strip) const {
    return blocks ? blocks.data + strip * kStrip * blocks.row_bytes : panels.from(strip * kStrip).data;
  }
};

// A gate and an up projection. Unless they lie apart, they are the two groups of one matrix.
struct Gated {
  Matrix gate, up;
  bool lie_apart;
};

struct Rows {
  View<int32_t> slots, positions, tokens, offsets;

  Index size() const { return slots.size(); }
};

struct Runs {
  View<int32_t> slots, num_known, depths, samples, num_drafts, row_starts, pick_starts, num_accepted, last_rows;

  Index size() const { return slots.size(); }
};

// How the leading channels of a cache's entries are rounded.
struct Coding {
  Index width = 0;  // Of those channels.
  Index group = 0;  // Channels that share a scale.
  bool fp4 = false, fp8_scales = false, hadamard = false;
};

// One tensor of a stream. Its cells are numbered page by page, and other streams may lie between its pages.
struct Cells {
  View<Byte, 3> bytes;  // [pages, entries, channels], with strides in bytes

  explicit operator bool() const { return bool(bytes); }
  Index width() const { return bytes.width(); }
  Byte* at(Index cell) const {
    if (bytes.strides[0] == bytes.shape[1] * bytes.strides[1]) return bytes.data + cell * bytes.strides[1];
    return bytes.at(cell / bytes.shape[1], cell % bytes.shape[1]);
  }
};

struct Paged {
  Format format = Format::f32;
  Cells data, codes, scales;
  Coding coding;
  View<int32_t, 2> table;
  Index num_pages = 0, page_entries = 1, stride = 1, width = 0;

  explicit operator bool() const { return width > 0; }
  Index num_visible(Index position) const { return (position + 1) / stride; }
  Index page(Index slot, Index entry) const {
    return table.at(checked(slot, table.size(), "slot"))[checked(entry / page_entries, table.width(), "page")];
  }
  Index cell(Index slot, Index entry) const {
    return checked(page(slot, entry) * page_entries + entry % page_entries, num_pages * page_entries, "cell");
  }
};

struct Window {
  Paged cache;
  Index size = 0, block = 0;
};

struct Candidates {
  View<int32_t, 2> blocks;  // Empty when absent.
  Index block_entries = 1;

  explicit operator bool() const { return bool(blocks); }
};

struct Norm {
  Index width = 0;  // 0 when absent.
  float eps = 0;
  View<float> weight, bias;
};

struct Rope {
  View<float> frequencies;  // Empty when absent.
  Index start = 0;
  bool interleaved = false;
  float magnitude = 1;
};

enum class Scoring { softmax, sigmoid, sqrtsoftplus };

struct Placement {
  Index first, count, num_shared, num_turns, turn;
};

struct Routing {
  Scoring scoring;
  bool normalize;
  float scale;
  Index num_groups, top_groups, group_terms;
  View<float> bias;
  View<int32_t, 2> table;
  Placement placement;
};

constexpr Index kStreams = 4;

struct HyperWeights {
  View<float, 2> fn;
  View<float> base, scale;
  float norm_eps, eps;
  Index iterations;
};

struct NgramHashes {
  View<int32_t> folded;
  Index pad_token;
  View<int64_t, 2> multipliers;
  View<int32_t> moduli, first_rows;
};

constexpr Index kTableGroup = 32;  // Channels of a table's row that share a scale.

struct HostTable {
  View<Byte, 2> codes, scales;
  bool is_mapped;
};

struct SlotTable {
  View<int32_t, 2> tokens;
  View<int32_t> lengths, prompt_lengths;
  View<int64_t> seeds;
  View<float> temperature;
  View<int32_t> top_k;
  View<float> top_p, min_p, frequency_penalty, presence_penalty, repetition_penalty;
  View<int32_t> num_biases;
  View<int32_t, 2> bias_tokens;
  View<float, 2> bias_values;
  View<int32_t, 2> bias_bans;
};

struct DraftTable {
  View<int32_t> counts, matches;
  View<int32_t, 2> sources;
  View<float, 2> confidences, logprobs;

  Index depth() const { return sources.width(); }
};

}  // namespace lockstep
