// Engram: looking up the n-grams that end at each row, and adding what is found to the residual streams.
#pragma once

#include "paged.h"

namespace lockstep::LEVEL {

inline Index token_before(const HashNgrams& op, Index row, Index back) {
  const Index position = op.rows.positions[row] - back;
  if (position < 0) return op.hashes.pad_token;
  if (back <= op.rows.offsets[row]) return op.rows.tokens[checked(row - back, op.rows.size(), "row")];
  float token;
  read_entry(op.history, op.history.cell(op.rows.slots[row], position), 0, 1, &token);
  return token >= 0 && token < float(op.hashes.folded.size()) ? Index(token) : 0;
}

inline void run(const HashNgrams& op, Pool&) {
  const NgramHashes& hashes = op.hashes;
  std::vector<int64_t> folded(hashes.multipliers.width());
  for (Index row = 0; row < op.rows.size(); ++row) {
    int32_t* out = op.out.at(row);
    if (op.rows.slots[row] < 0) {
      std::fill_n(out, op.out.width(), -1);
      continue;
    }
    const float token = float(op.rows.tokens[row]);
    write_entry(op.history, op.history.cell(op.rows.slots[row], op.rows.positions[row]), &token);
    for (Index back = 0; back < std::ssize(folded); ++back)
      folded[back] = hashes.folded[checked(token_before(op, row, back), hashes.folded.size(), "token")];
    for (Index h = 0; h < op.out.width(); ++h) {
      int64_t hash = 0;
      for (Index back = 0; back < std::ssize(folded); ++back) hash ^= folded[back] * hashes.multipliers.at(h)[back];
      out[h] = int32_t(hashes.first_rows[h] + hash % hashes.moduli[h]);
    }
  }
}

// Starts to read a row of a mapped file from the disk, unless it is in memory.
inline void request_row(const View<Byte, 2>& rows, Index index) {
  static const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  const uintptr_t start = reinterpret_cast<uintptr_t>(rows.at(index)), within = start % page_bytes;
  madvise(reinterpret_cast<void*>(start - within), within + rows.width(), MADV_WILLNEED);
}

inline void run(const FetchRows& op, Pool& pool) {
  const HostTable& table = op.table;
  const Index width = table.codes.width();
  const auto for_each_index = [&](const auto& visit) {
    pool.for_each(op.indices.size(), 16 * op.indices.width() * width, [&](Index row) {
      for (Index h = 0; h < op.indices.width(); ++h) visit(op.indices.at(row)[h], op.out.at(row, h));
    });
  };
  // All rows are asked for before any is read, so that a step waits for the disk once and not once for each.
  if (table.is_mapped) {
    for_each_index([&](Index index, float*) {
      if (index < 0) return;
      request_row(table.codes, checked(index, table.codes.size(), "table row"));
      request_row(table.scales, index);
    });
  }
  for_each_index([&](Index index, float* out) {
    if (index < 0) return void(std::fill_n(out, width, 0.f));
    const Byte* codes = table.codes.at(checked(index, table.codes.size(), "table row"));
    for (Index c = 0; c < width; c += kTableGroup)
      decode_fp8(codes + c, table.scales.at(index)[c / kTableGroup], kTableGroup, out + c);
  });
}

inline void run(const EngramWrite& op, Pool& pool) {
  const Index hidden = op.streams.width();
  const auto inverse_rms = [&](const float* x) { return 1 / std::sqrt(dot(x, x, hidden) / hidden + op.eps); };
  pool.for_each(op.streams.size() * kStreams, 5 * hidden, [&](Index task) {
    const Index row = task / kStreams, s = task % kStreams;
    float* stream = op.streams.at(row, s);
    const float *key = op.memory.at(row, s), *value = op.memory.at(row, kStreams), *weights = op.weights.at(s);
    Floats sums{};
    for (Index c = 0; c < hidden; c += kLanes)
      sums = fma(load(stream + c, hidden - c) * load(weights + c, hidden - c), load(key + c, hidden - c), sums);
    const float score = sum(sums) * inverse_rms(stream) * inverse_rms(key) / std::sqrt(float(hidden));
    const Floats gate = sigmoid(splat(std::copysign(std::sqrt(std::max(std::fabs(score), 1e-6f)), score)));
    for (Index c = 0; c < hidden; c += kLanes)
      store(stream + c, hidden - c, fma(gate, load(value + c, hidden - c), load(stream + c, hidden - c)));
  });
}

}  // namespace lockstep::LEVEL
