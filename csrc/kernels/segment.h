// A segment of cache entries as the matrix of a product: queries times keys, and probabilities times values.
#pragma once

#include "paged.h"
#include "tile.h"

namespace lockstep::LEVEL {

constexpr Index kSegment = 128;

struct Entry {
  const Paged* cache;
  Index cell;
};

// Looks up `count` consecutive entries, a page at a time.
inline void locate(const Paged& cache, Index slot, Index first, Index count, Entry* entries) {
  for (Index i = 0; i < count;) {
    const Index size = std::min(count - i, cache.page_entries - (first + i) % cache.page_entries);
    const Index last = cache.cell(slot, first + i + size - 1);
    for (Index cell = checked(last + 1 - size, last + 1, "cell"); cell <= last; ++cell) entries[i++] = {&cache, cell};
  }
}

// Channels [channel, channel + width) of up to kSegment entries.
struct Segment {
  const Entry* entries;
  Index count;
  Index channel, width;

  Index stride() const { return round_up(width, kStrip); }

  // The cache of all the entries, if there is one and it has no rounded channels.
  const Paged* plain_cache() const {
    const Paged* cache = entries[0].cache;
    return cache->codes || entries[count - 1].cache != cache ? nullptr : cache;
  }

  // Asks memory for all the entries at once, in four streams. `read` would wait for each in turn.
  void fetch() const {
    for (Index first = 0; first < std::min(count, kSegment / 4); ++first) {
      for (Index i = first; i < count; i += kSegment / 4)
        touch_entry(*entries[i].cache, entries[i].cell, channel, width);
    }
  }

  // Up to kStrip entries from `first`, as rows of floats.
  const float* read(Index first) const {
    thread_local Scratch<float> scratch;
    float* rows = scratch.get(kStrip * stride());
    const Index end = std::min(first + kStrip, count);
    const Paged* cache = plain_cache();
    if (!cache) {
      for (Index i = first; i < end; ++i)
        read_entry(*entries[i].cache, entries[i].cell, channel, width, rows + (i - first) * stride());
      return rows;
    }
    // The same for one plain cache. A small head is read in less time than it takes to ask for its format.
    visit_values(*cache, [&](Index size, const auto& load_values) {
      for (Index i = first; i < end; ++i) {
        widen_values(cache->data.at(entries[i].cell) + channel * size, size, width, rows + (i - first) * stride(),
                     load_values);
      }
    });
    return rows;
  }

  // The same entries as columns: `out` is [stride, kStrip].
  void read_transposed(Index first, float* out) const {
    const Paged* cache = plain_cache();
    // Pairs of bfloat16 are transposed straight from the cache, as words.
    const bool in_pairs = cache && cache->format == Format::bf16 && width % (2 * kLanes) == 0;
    const float* rows = in_pairs ? nullptr : read(first);
    for (Index key = 0; key < std::min(kStrip, count - first); key += kLanes) {
      const Byte* words[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        words[i] = in_pairs ? cache->data.at(entries[std::min(first + key + i, count - 1)].cell) + channel * 2
                            : reinterpret_cast<const Byte*>(rows + (key + i) * stride());
      }
      for (Index c = 0; c < (in_pairs ? width / 2 : width); c += kLanes) {
        Floats square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(words[i] + c * 4);
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) {
          if (in_pairs) {
            store(out + 2 * (c + i) * kStrip + key, Bf16::half(Words(square[i]), 0));
            store(out + (2 * (c + i) + 1) * kStrip + key, Bf16::half(Words(square[i]), 1));
          } else {
            store(out + (c + i) * kStrip + key, square[i]);
          }
        }
      }
    }
  }
};

// scores[q, i] = queries[q] . entry i, in rows of kSegment. Those past the last entry are meaningless.
inline void score_keys(const float* const* queries, Index num_queries, const Segment& keys, float* scores) {
  thread_local Scratch<float> scratch;
  float* columns = scratch.get(keys.stride() * kStrip);
  for (Index first = 0; first < keys.count; first += kStrip) {
    keys.read_transposed(first, columns);
    multiply<F32>({queries, num_queries, keys.width, scores + first, kSegment}, float_strip(columns, kStrip));
  }
}

}  // namespace lockstep::LEVEL
