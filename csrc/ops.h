// A call of each op of lockstep/ops/interface.py as a value, so that a recording is a list of them.
#pragma once

#include <optional>
#include <variant>

#include "types.h"

namespace lockstep {

// Rearranges rows of bytes into [groups, panels, lines, kPanel * unit_bytes], padded with zeros.
struct Pack {
  View<Byte, 3> rows;  // [groups, n, bytes]
  Index unit_bytes;
  Byte* out;
};

struct Embed {
  Matrix table;
  View<int32_t> tokens;
  View<float, 2> out;
  float scale;
  std::optional<Index> first_token;
};

struct Linear {
  View<float, 3> x;  // [rows, groups, k]
  Matrix weight;
  View<float, 3> out;
  View<float, 2> bias;  // [groups, n]
  float scale;
};

struct GatedLinear {
  View<float, 2> x;
  Gated gate_up;
  View<float, 2> out;
  float limit;  // Infinite when absent.
};

struct Route {
  View<float, 2> logits;
  Routing routing;
  Rows rows;
  View<int32_t, 2> ids;
  View<float, 2> weights;
};

// What a layer's experts have in common. The addresses of their matrices are not read.
struct ExpertShape {
  Gated gate_up;
  Matrix down;
};

// Each row's chosen experts.
struct Choices {
  View<float, 2> x;
  ExpertShape shape;
  View<int64_t, 2> addresses;
  View<int32_t, 2> ids;
  float limit;
};

struct WeightedSum {
  View<float, 2> weights, out, add;
};

struct Experts {
  Choices choices;
  WeightedSum sum;
};

struct ExpertTerms {
  Choices choices;
  View<float, 3> terms;
};

struct AddTerms {
  View<float, 3> terms;
  View<int32_t, 2> ids;
  WeightedSum sum;
};

// Both `copy` and `add`.
struct Copy {
  View<float, 3> x, out;  // [rows, groups, width]
  Index num_rows;
  View<int32_t> sources, targets;
  bool adds;
};

struct RmsNorm {
  View<float, 2> x;
  Norm norm;
  View<float, 2> out, add;
  float scale;
};

struct Rotate {
  View<float, 3> x;
  Rope rope;
  Rows rows;
  View<float, 3> out;
  Norm norm;
};

struct Store {
  View<float, 3> x;
  Paged cache;
  Rows rows;
  Norm norm;
  Rope rope;
};

struct Compress {
  View<float, 2> x;
  Paged raw;
  View<float, 2> ape;
  Norm norm;
  Rope rope;
  Paged cache;
  Rows rows;
};

struct PoolPairs {
  View<float, 2> x;
  Paged raw;
  Rows rows;
  View<float, 2> out;
};

// `hyper_read` has only `out`, and `hyper_mix` has `mix` and perhaps `pre`.
struct HyperRead {
  View<float, 3> streams;
  HyperWeights weights;
  View<float, 2> out, mix, pre;
};

struct HyperWrite {
  View<float, 3> streams;
  View<float, 2> update, mix;
};

struct HyperMean {
  View<float, 3> streams;
  View<float, 2> out, pre;
};

struct HashNgrams {
  NgramHashes hashes;
  Paged history;
  Rows rows;
  View<int32_t, 2> out;
};

struct FetchRows {
  HostTable table;
  View<int32_t, 2> indices;
  View<float, 3> out;
};

struct EngramWrite {
  View<float, 3> streams, memory;
  View<float, 2> weights;
  float eps;
};

// Grouped-query, latent and sparse attention. For the last two, `keys` and `values` are one cache with one KV head.
struct Attention {
  View<float, 3> q, out;
  Rows rows;
  float scale;
  Index num_kv_heads;
  Paged keys, values;
  Window window;
  View<int32_t, 2> selected;
  View<float> sinks;
};

struct Select {
  View<float, 3> q;
  View<float, 2> weights;
  Paged keys;
  Rows rows;
  View<int32_t, 2> out;
  Candidates among, nominate;
};

struct Sample {
  View<float, 2> logits;
  SlotTable table;
  Rows rows;
  View<int32_t> out;
  View<int32_t, 2> masks;
};

struct Score {
  View<float, 2> logits;
  View<int32_t> tokens;
  View<float> logprobs, normalizers;
};

struct MatchNgram {
  SlotTable table;
  View<int32_t> slots;
  Index longest;
  View<int32_t> ends, sizes;
};

struct LayOut {
  Runs runs;
  SlotTable table;
  View<int32_t> num_proposed;
  Rows rows;
};

struct Pick {
  Runs runs;
  Rows rows;
  View<float, 2> hidden;
  Rows picks;
  View<float, 2> out;
};

struct Accept {
  Runs runs;
  SlotTable table;
  View<int32_t> drawn;
};

struct ExpandRows {
  Rows rows, out;
  Index shift, filler;
};

struct SplitRows {
  Rows rows;
  Index rank, num_ranks;
  bool interleaved;
  Rows own;
  View<int32_t> sources, places;
};

struct NextTokens {
  SlotTable table;
  Rows rows;
  View<int32_t> out;
};

struct BeginDrafts {
  SlotTable table;
  DraftTable drafts;
  Rows cursors;
};

struct AppendDraft {
  SlotTable table;
  DraftTable drafts;
  Rows cursors;
  View<float> logprobs, confidence_logits;
};

struct AppendLookup {
  SlotTable table;
  DraftTable drafts;
  View<int32_t> slots, ends, sizes;
  Index min_match, max_match;
};

using Op = std::variant<Pack, Embed, Linear, GatedLinear, Route, Experts, ExpertTerms, AddTerms, Copy, RmsNorm, Rotate,
                        Store, Compress, PoolPairs, HyperRead, HyperWrite, HyperMean, HashNgrams, FetchRows,
                        EngramWrite, Attention, Select, Sample, Score, MatchNgram, LayOut, Pick, Accept, ExpandRows,
                        SplitRows, NextTokens, BeginDrafts, AppendDraft, AppendLookup>;

}  // namespace lockstep
