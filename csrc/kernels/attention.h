// Attention over paged caches.
//
// What a row sees is a list: its window, then its entries of the cache. The list is cut into segments of kSegment from
// its start, each gets a softmax of its own, and they are merged in order. Which rows share the reading of a segment,
// and which thread computes it, is then only a matter of speed.
#pragma once

#include "segment.h"

namespace lockstep::LEVEL {

constexpr Index kMaxQueries = 12 * kTileRows;
constexpr Index kFewQueries = 16;
constexpr Index kMaxFetchedChannels = 512;  // A segment's keys and values then fit in a second-level cache.
constexpr Index kMaxPartialBytes = 32 << 20;

// Some heads of one KV head, in rows that see the same list; each row may see more of it than the one before.
struct Queries {
  Index first_row, num_rows;
  Index kv_head, first_head, num_heads;
  Index window_start, window_count;
  Index num_entries;  // That the last row sees.

  Index size() const { return num_rows * num_heads; }
  Index num_segments() const { return ceil_div(num_entries, kSegment); }
};

// A softmax under way for each query: the largest logit, and the sums of the weights and of the weighted values.
struct Partial {
  float *peaks, *totals, *values;
  Index stride;

  static Index num_floats(Index num_queries, Index width) {
    return 2 * round_up(num_queries, kStrip) + num_queries * round_up(width, kStrip);
  }
  Partial(float* memory, Index num_queries, Index width)
      : peaks(memory),
        totals(peaks + round_up(num_queries, kStrip)),
        values(totals + round_up(num_queries, kStrip)),
        stride(round_up(width, kStrip)) {}
};

inline Index num_cache_entries(const Attention& op, Index row) {
  if (!op.keys) return 0;
  if (!op.selected) return op.keys.num_visible(op.rows.positions[row]);
  return std::find(op.selected.at(row), op.selected.at(row) + op.selected.width(), -1) - op.selected.at(row);
}

inline std::vector<Queries> group_queries(const Attention& op, Index num_threads) {
  const Index group = op.q.shape[1] / op.num_kv_heads;
  const Index num_heads = ceil_div(group, ceil_div(group, kMaxQueries));
  const Index fair_rows = std::max<Index>(op.rows.size() * op.num_kv_heads / (4 * num_threads), 8);
  const Index max_rows = op.window.cache || op.selected ? 1 : std::min(kMaxQueries / num_heads, fair_rows);
  std::vector<Queries> groups;
  for (Index row = 0, end; row < op.rows.size(); row = end) {
    const Index slot = op.rows.slots[row], position = op.rows.positions[row];
    const auto continues = [&](Index r) {
      return op.rows.slots[r] == slot && op.rows.positions[r] - position == r - row;
    };
    for (end = row + 1; end < std::min(op.rows.size(), row + max_rows) && continues(end);) ++end;
    if (slot < 0) continue;

    Index window_start = 0, window_end = 0;
    if (op.window.cache) {
      const Index anchor = op.window.block ? position - op.rows.offsets[row] : position + 1;
      window_start = std::max<Index>(anchor - op.window.size, 0);
      window_end = anchor + op.window.block;
    }
    const Index window_count = std::max<Index>(window_end - window_start, 0);
    for (Index kv_head = 0; kv_head < op.num_kv_heads; ++kv_head) {
      for (Index head = 0; head < group; head += num_heads) {
        groups.push_back({row, end - row, kv_head, kv_head * group + head, std::min(num_heads, group - head),
                          window_start, window_count, window_count + num_cache_entries(op, end - 1)});
      }
    }
  }
  return groups;
}

// Looks up items [first, first + count) of the list, with `cache` being the keys or the values.
inline void locate_list(const Attention& op, const Queries& queries, const Paged& cache, Index first, Index count,
                        Entry* entries) {
  const Index slot = op.rows.slots[queries.first_row];
  const Index in_window = std::clamp<Index>(queries.window_count - first, 0, count);
  locate(op.window.cache, slot, queries.window_start + first, in_window, entries);
  first -= queries.window_count;
  if (!op.selected) return locate(cache, slot, first + in_window, count - in_window, entries + in_window);
  for (Index i = in_window; i < count; ++i)
    entries[i] = {&cache, cache.cell(slot, op.selected.at(queries.first_row)[first + i])};
}

// out[q] += the sum of weights[q, i] * value i over the entries that q's row sees. A weight of 0 for the others would
// not do, because they may hold NaN.
inline void weigh_values(const Queries& queries, const Index* num_seen, const float* weights, const Segment& values,
                         const Partial& out) {
  for (Index first = 0; first < values.count; first += kStrip) {
    const float* rows = values.read(first);
    // Takes entries [from, to) into the sums of the rows from `row` on.
    const auto accumulate = [&](Index row, Index num_rows, Index from, Index to) {
      const Index query = row * queries.num_heads, count = num_rows * queries.num_heads;
      const float* x[kMaxQueries];
      for (Index q = 0; q < count; ++q) x[q] = weights + (query + q) * kSegment + from;
      for (Index c = 0; c < values.width; c += kStrip) {
        multiply<F32>({x, count, to - from, out.values + query * out.stride + c, out.stride, true},
                      float_strip(rows + (from - first) * out.stride + c, out.stride));
      }
    };
    const Index end = std::min(first + kStrip, values.count);
    Index row = 0;
    for (; num_seen[row] < end; ++row) {
      if (num_seen[row] > first) accumulate(row, 1, first, num_seen[row]);
    }
    accumulate(row, queries.num_rows - row, first, end);
  }
}

// `keys` and `values` are the items of the list from `first`.
inline void attend_segment(const Attention& op, const Queries& queries, Index first, const Segment& keys,
                           const Segment& values, const Partial& out) {
  const float* x[kMaxQueries];
  Index num_seen[kMaxQueries];
  for (Index r = 0; r < queries.num_rows; ++r) {
    const Index row = queries.first_row + r;
    num_seen[r] = std::clamp<Index>(queries.window_count + num_cache_entries(op, row) - first, 0, keys.count);
    for (Index h = 0; h < queries.num_heads; ++h) x[r * queries.num_heads + h] = op.q.at(row, queries.first_head + h);
  }
  thread_local Scratch<float> scratch;
  float* scores = scratch.get(kMaxQueries * kSegment);
  score_keys(x, queries.size(), keys, scores);

  for (Index r = 0, q = 0; r < queries.num_rows; ++r) {
    const Index padded = round_up(num_seen[r], kLanes);
    for (Index h = 0; h < queries.num_heads; ++h, ++q) {
      float* logits = scores + q * kSegment;
      for (Index i = 0; i < padded; i += kLanes)
        store(logits + i, lane_indices() < int32_t(num_seen[r] - i) ? load(logits + i) * op.scale : splat(-kInfinity));
      out.peaks[q] = largest(logits, padded);
      out.totals[q] = exponentiate(logits, padded, out.peaks[q]);
    }
  }
  std::fill_n(out.values, queries.size() * out.stride, 0.f);
  weigh_values(queries, num_seen, scores, values, out);
}

// One segment for `num_groups` groups of the same rows and of consecutive KV heads, which lie side by side in an entry.
template <class Out>
void attend_heads(const Attention& op, const Queries* groups, Index num_groups, Index segment, const Out& out) {
  const Index first = segment * kSegment, count = std::min(kSegment, groups->num_entries - first);
  Entry key_entries[kSegment], value_entries[kSegment];
  locate_list(op, *groups, op.keys, first, count, key_entries);
  locate_list(op, *groups, op.values, first, count, value_entries);
  const auto heads = [&](const Entry* entries, Index width, Index from, Index num_heads) {
    return Segment{entries, count, groups[from].kv_head * width, num_heads * width};
  };
  heads(key_entries, op.q.width(), 0, num_groups).fetch();
  if (op.values.data.bytes.data != op.keys.data.bytes.data) heads(value_entries, op.out.width(), 0, num_groups).fetch();
  for (Index i = 0; i < num_groups; ++i) {
    attend_segment(op, groups[i], first, heads(key_entries, op.q.width(), i, 1),
                   heads(value_entries, op.out.width(), i, 1), out(i));
  }
}

// A query that sees nothing of the segment keeps its bits: its sums are multiplied by 1, and 0 is added.
inline void merge(const Partial& whole, const Partial& part, Index num_queries) {
  for (Index first = 0; first < num_queries; first += kLanes) {
    const Floats before = load(whole.peaks + first), added = load(part.peaks + first), peak = max(before, added);
    const Floats keep = before == peak ? splat(1) : exp(before - peak);
    const Floats take = added == peak ? splat(1) : exp(added - peak);
    store(whole.peaks + first, peak);
    store(whole.totals + first, fma(load(part.totals + first), take, load(whole.totals + first) * keep));
    for (Index q = first; q < std::min(first + kLanes, num_queries); ++q) {
      for (Index i = q * whole.stride; i < (q + 1) * whole.stride; i += kLanes)
        store(whole.values + i,
              fma(load(part.values + i), splat(take[q - first]), load(whole.values + i) * keep[q - first]));
    }
  }
}

// Merges the results of `compute(segment)` and writes the output.
template <class Compute>
void attend(const Attention& op, const Queries& queries, const Compute& compute) {
  thread_local Scratch<float> scratch;
  const Index size = queries.size(), width = op.out.width(), num_floats = Partial::num_floats(size, width);
  const Partial whole(scratch.get(num_floats), size, width);
  std::fill_n(whole.peaks, num_floats, 0.f);
  for (Index q = 0; q < size; ++q) {
    whole.peaks[q] = op.sinks ? op.sinks[queries.first_head + q % queries.num_heads] : -kInfinity;
    whole.totals[q] = op.sinks ? 1 : 0;
  }
  for (Index segment = 0; segment < queries.num_segments(); ++segment) merge(whole, compute(segment), size);
  for (Index q = 0; q < size; ++q) {
    float* out = op.out.at(queries.first_row + q / queries.num_heads, queries.first_head + q % queries.num_heads);
    const float factor = whole.totals[q] == 0 ? 0 : 1 / whole.totals[q];
    // Adding 0 turns -0 into 0, as merging a segment that only later rows see would have done.
    for (Index c = 0; c < width; c += kLanes)
      store(out + c, width - c, load(whole.values + q * whole.stride + c) * factor + 0.f);
  }
}

// How many KV heads a task takes. With few queries it waits for memory, which gives whole entries fastest.
inline Index heads_per_task(const Attention& op, const std::vector<Queries>& groups, Index num_threads) {
  Index num_entries = 0;
  for (const Queries& queries : groups) {
    if (queries.size() > kFewQueries || queries.num_heads * op.num_kv_heads < op.q.shape[1]) return 1;
    num_entries += queries.num_entries;
  }
  Index count =
      std::max<Index>(std::min(num_entries / (kSegment * num_threads), kMaxFetchedChannels / op.q.width()), 1);
  while (op.num_kv_heads % count != 0) --count;
  return count;
}

inline void run(const Attention& op, Pool& pool) {
  const std::vector<Queries> groups = group_queries(op, pool.size());
  const Index num_groups = groups.size(), width = op.out.width();
  std::vector<Index> starts{0};  // Of each group's segments, among those of all groups.
  Index max_queries = 0;
  for (const Queries& queries : groups) {
    starts.push_back(starts.back() + queries.num_segments());
    max_queries = std::max(max_queries, queries.size());
  }
  const Index num_segments = starts.back(), num_floats = Partial::num_floats(max_queries, width);
  const Index segment_cost = kSegment * (op.q.width() + width) * max_queries;

  const Index num_heads = heads_per_task(op, groups, pool.size());
  const bool has_enough_groups = pool.size() == 1 || num_groups >= 4 * pool.size() || num_segments == num_groups;
  if ((has_enough_groups && num_heads == 1) || num_segments * num_floats * 4 > kMaxPartialBytes) {
    return pool.for_each(num_groups, segment_cost, [&](Index i) {
      thread_local Scratch<float> scratch;
      const Partial part(scratch.get(num_floats), max_queries, width);
      attend(op, groups[i], [&](Index segment) {
        attend_heads(op, &groups[i], 1, segment, [&](Index) { return part; });
        return part;
      });
    });
  }

  thread_local Scratch<float> scratch;
  float* memory = scratch.get(num_segments * num_floats);
  const auto part = [&](Index task) { return Partial(memory + task * num_floats, max_queries, width); };
  pool.for_each(num_segments / num_heads, num_heads * segment_cost, [&](Index task) {
    const Index found = std::upper_bound(starts.begin(), starts.end(), task * num_heads) - starts.begin() - 1;
    const Index first = found - found % num_heads, segment = task - starts[first] / num_heads;
    attend_heads(op, &groups[first], num_heads, segment, [&](Index i) { return part(starts[first + i] + segment); });
  });
  pool.for_each(num_groups, num_segments / num_groups * num_floats,
                [&](Index i) { attend(op, groups[i], [&](Index segment) { return part(starts[i] + segment); }); });
}

}  // namespace lockstep::LEVEL
