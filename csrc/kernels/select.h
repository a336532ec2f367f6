// The indexer's choice of the entries that a row attends to.
#pragma once

#include "ranks.h"
#include "segment.h"

namespace lockstep::LEVEL {

constexpr Index kSelectRows = 16;  // Rows ranked at a time, which bounds the scratch memory.

// The entries that a row chooses among: all that it sees, or those in its candidate blocks.
struct Choices {
  const int32_t* blocks = nullptr;
  Index block_entries = 1, size = 0;

  Choices() = default;
  Choices(const Select& op, Index row) {
    if (op.rows.slots[row] < 0) return;
    size = std::max<Index>(op.keys.num_visible(op.rows.positions[row]), 0);
    const Index capacity = op.among.blocks.width() * op.among.block_entries;
    if (!op.among || size <= capacity) return;
    blocks = op.among.blocks.at(row);
    block_entries = op.among.block_entries;
    size = capacity - (round_up(size, block_entries) - size);  // The last block is the newest, and may be short.
  }

  Index entry(Index place) const {
    return blocks ? blocks[place / block_entries] * block_entries + place % block_entries : place;
  }
};

inline bool needs_scores(const Select& op, const Choices& choices) {
  if (op.nominate && choices.size > op.nominate.blocks.width() * op.nominate.block_entries) return true;
  return choices.size > op.out.width();
}

// Ranks a segment of a row's choices, from `first`. `q` holds its queries, side by side.
inline void rank_segment(const Select& op, Index row, const float* q, const Choices& choices, Index first,
                         Rank* ranks) {
  thread_local Scratch<const float*> query_scratch;
  thread_local Scratch<float> score_scratch;
  const Index num_heads = op.q.shape[1], slot = op.rows.slots[row], count = std::min(kSegment, choices.size - first);
  const float** queries = query_scratch.get(num_heads);
  float* scores = score_scratch.get(num_heads * kSegment);
  for (Index head = 0; head < num_heads; ++head) queries[head] = q + head * op.q.width();
  Entry entries[kSegment];
  if (choices.blocks) {
    for (Index i = 0; i < count; ++i) entries[i] = {&op.keys, op.keys.cell(slot, choices.entry(first + i))};
  } else {
    locate(op.keys, slot, first, count, entries);
  }
  const Segment keys{entries, count, 0, op.q.width()};
  keys.fetch();
  score_keys(queries, num_heads, keys, scores);
  for (Index i = 0; i < count; i += kLanes) {
    Floats total{};
    for (Index head = 0; head < num_heads; ++head)
      total = fma(splat(op.weights.at(row)[head]), max(load(scores + head * kSegment + i), Floats{}), total);
    for (Index j = i; j < std::min(i + kLanes, count); ++j) ranks[first + j] = rank_of(total[j - i], first + j);
  }
}

inline void prepare_queries(const Select& op, Index row, float* out) {
  for (Index head = 0; head < op.q.shape[1]; ++head, out += op.q.width()) {
    if (op.keys.coding.fp4) {
      round_to_fp4(op.keys.coding, op.q.at(row, head), out);
    } else if (op.keys.coding.hadamard) {
      Byte codes[128];
      hadamard(op.q.at(row, head), op.q.width(), out);
      decode_fp8(codes, encode_fp8(out, op.q.width(), codes), op.q.width(), out);
    } else {
      std::copy_n(op.q.at(row, head), op.q.width(), out);
    }
  }
}

// Lists the indices of the `count` best of `size` ranks: ascending, then -1s. If all fit, the ranks are not read.
inline void list_best(Rank* ranks, Index size, Index count, int32_t* out) {
  if (size <= count) {
    for (Index i = 0; i < count; ++i) out[i] = i < size ? int32_t(i) : -1;
    return;
  }
  std::nth_element(ranks, ranks + count, ranks + size);
  for (Index i = 0; i < count; ++i) out[i] = index_of(ranks[i]);
  std::sort(out, out + count);
}

inline void nominate_blocks(const Candidates& candidates, Index row, const Rank* ranks, Index num_entries) {
  const Index size = candidates.block_entries, num_blocks = ceil_div(num_entries, size);
  const Index count = candidates.blocks.width();
  int32_t* out = candidates.blocks.at(row);
  if (num_blocks <= count) return list_best(nullptr, num_blocks, count, out);

  // The rank of a block is that of its best entry, which also breaks ties as the blocks' own indices would.
  thread_local Scratch<Rank> scratch;
  const Index newest = num_blocks - 1;
  Rank* block_ranks = scratch.get(newest);
  for (Index i = 0; i < newest; ++i) block_ranks[i] = *std::min_element(ranks + i * size, ranks + (i + 1) * size);
  list_best(block_ranks, newest, count - 1, out);
  for (Index i = 0; i < count - 1; ++i) out[i] /= int32_t(size);
  out[count - 1] = int32_t(newest);
}

inline void run(const Select& op, Pool& pool) {
  const Index query_floats = op.q.shape[1] * op.q.width();
  for (Index first_row = 0; first_row < op.rows.size(); first_row += kSelectRows) {
    const Index num_rows = std::min(kSelectRows, op.rows.size() - first_row);
    Choices choices[kSelectRows];
    Index longest = 0;  // Of the rows that need scores.
    for (Index r = 0; r < num_rows; ++r) {
      choices[r] = Choices(op, first_row + r);
      if (needs_scores(op, choices[r])) longest = std::max(longest, choices[r].size);
    }
    const Index num_segments = ceil_div(longest, kSegment);
    thread_local Scratch<Rank> rank_scratch;
    thread_local Scratch<float> query_scratch;
    Rank* all_ranks = rank_scratch.get(num_rows * longest);
    float* queries = query_scratch.get(num_rows * query_floats);

    pool.for_each(longest ? num_rows : 0, query_floats,
                  [&](Index r) { prepare_queries(op, first_row + r, queries + r * query_floats); });
    pool.for_each(num_rows * num_segments, kSegment * query_floats, [&](Index task) {
      const Index r = task % num_rows, first = task / num_rows * kSegment;
      if (needs_scores(op, choices[r]) && first < choices[r].size)
        rank_segment(op, first_row + r, queries + r * query_floats, choices[r], first, all_ranks + r * longest);
    });
    pool.for_each(num_rows, 32 * num_segments * kSegment, [&](Index r) {
      Rank* ranks = all_ranks + r * longest;
      int32_t* out = op.out.at(first_row + r);
      if (op.nominate) nominate_blocks(op.nominate, first_row + r, ranks, choices[r].size);
      list_best(ranks, choices[r].size, op.out.width(), out);
      for (Index i = 0; i < std::min(op.out.width(), choices[r].size); ++i) out[i] = int32_t(choices[r].entry(out[i]));
    });
  }
}

}  // namespace lockstep::LEVEL
