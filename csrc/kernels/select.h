// The indexer's choice of the entries that a row attends to.
#pragma once

#include "ranks.h"
#include "segment.h"

namespace lockstep::LEVEL {

constexpr Index kSelectRows = 16;  // Rows ranked at a time, which bounds the scratch memory.

inline void rank_segment(const Select& op, Index row, Index first, Index count, Rank* ranks) {
  thread_local Scratch<const float*> query_scratch;
  thread_local Scratch<float> score_scratch;
  const Index num_heads = op.q.shape[1];
  const float** queries = query_scratch.get(num_heads);
  float* scores = score_scratch.get(num_heads * kSegment);
  for (Index head = 0; head < num_heads; ++head) queries[head] = op.q.at(row, head);
  Entry entries[kSegment];
  locate(op.keys, op.rows.slots[row], first, count, entries);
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

inline void run(const Select& op, Pool& pool) {
  const Index count = op.out.width();
  const auto num_visible = [&](Index row) {
    return op.rows.slots[row] < 0 ? 0 : std::max<Index>(op.keys.num_visible(op.rows.positions[row]), 0);
  };
  for (Index first_row = 0; first_row < op.rows.size(); first_row += kSelectRows) {
    const Index num_rows = std::min(kSelectRows, op.rows.size() - first_row);
    Index longest = 0;
    for (Index r = 0; r < num_rows; ++r) longest = std::max(longest, num_visible(first_row + r));
    const Index num_segments = longest > count ? ceil_div(longest, kSegment) : 0;
    thread_local Scratch<Rank> scratch;
    Rank* all_ranks = scratch.get(num_rows * longest);

    pool.for_each(num_rows * num_segments, kSegment * op.q.shape[1] * op.q.width(), [&](Index task) {
      const Index r = task % num_rows, first = task / num_rows * kSegment, visible = num_visible(first_row + r);
      if (visible > count && first < visible)
        rank_segment(op, first_row + r, first, std::min(kSegment, visible - first), all_ranks + r * longest);
    });
    pool.for_each(num_rows, 32 * num_segments * kSegment, [&](Index r) {
      const Index visible = num_visible(first_row + r);
      int32_t* out = op.out.at(first_row + r);
      if (visible <= count) {
        for (Index i = 0; i < count; ++i) out[i] = i < visible ? int32_t(i) : -1;
        return;
      }
      Rank* ranks = all_ranks + r * longest;
      std::nth_element(ranks, ranks + count, ranks + visible);
      for (Index i = 0; i < count; ++i) out[i] = index_of(ranks[i]);
      std::sort(out, out + count);
    });
  }
}

}  // namespace lockstep::LEVEL
