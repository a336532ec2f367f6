// Pooling groups of positions into the entries of a compressed stream.
#pragma once

#include "rowwise.h"

namespace lockstep::LEVEL {

// The [u | z] of a step's rows, and of the positions before them.
struct PoolInputs {
  const View<float, 2>& x;
  const Paged& raw;
  const Rows& rows;

  void keep_for_later_steps(Index row) const {
    const Index slot = rows.slots[row], position = rows.positions[row];
    if (raw.page(slot, position) >= 0) write_entry(raw, raw.cell(slot, position), x.at(row));
  }

  // `width` channels of u and of z, from `channel` on, at a position that is at most that of `row`.
  void read(Index row, Index position, Index channel, Index width, float* u, float* z) const {
    const Index back = rows.positions[row] - position, half = x.width() / 2;
    if (back <= rows.offsets[row]) {
      const float* own = x.at(checked(row - back, x.size(), "row"));
      std::copy_n(own + channel, width, u);
      std::copy_n(own + half + channel, width, z);
    } else {
      const Index cell = raw.cell(rows.slots[row], position);
      read_entry(raw, cell, channel, width, u);
      read_entry(raw, cell, half + channel, width, z);
    }
  }
};

// The sum of `count` vectors u under a softmax of z for each channel.
inline void pool_vectors(const float* u, const float* z, Index count, Index width, float* out) {
  for (Index c = 0; c < width; c += kLanes) {
    Floats peak = splat(-kInfinity), total{}, pooled{};
    for (Index i = 0; i < count; ++i) peak = max(peak, load(z + i * width + c, width - c));
    for (Index i = 0; i < count; ++i) {
      const Floats weight = exp(load(z + i * width + c, width - c) - peak);
      total += weight;
      pooled = fma(weight, load(u + i * width + c, width - c), pooled);
    }
    store(out + c, width - c, pooled / total);
  }
}

inline void run(const Compress& op, Pool& pool) {
  const PoolInputs inputs{op.x, op.raw, op.rows};
  const Index ratio = op.cache.stride, width = op.cache.width, half = op.ape.width();
  pool.for_each(op.rows.size(), 16 * half, [&](Index row) {
    const Index slot = op.rows.slots[row], end = op.rows.positions[row] + 1, start = end - ratio;
    if (slot < 0) return;
    inputs.keep_for_later_steps(row);
    if (end % ratio != 0) return;
    const Index first = half > width && start > 0 ? start - ratio : start, count = end - first;

    thread_local Scratch<float> scratch;
    float *entry = scratch.get((2 * count + 1) * width), *u = entry + width, *z = u + count * width;
    for (Index i = 0; i < count; ++i) {
      const Index position = first + i, channel = position < start ? 0 : half - width;
      inputs.read(row, position, channel, width, u + i * width, z + i * width);
      const float* ape = op.ape.at(position % ratio) + channel;
      for (Index c = 0; c < width; ++c) z[i * width + c] += ape[c];
    }
    pool_vectors(u, z, count, width, entry);
    normalize(entry, width, op.norm, entry);
    Rotation(op.rope, start).apply(entry);
    write_entry(op.cache, op.cache.cell(slot, start / ratio), entry);
  });
}

inline void run(const PoolPairs& op, Pool& pool) {
  const PoolInputs inputs{op.x, op.raw, op.rows};
  const Index width = op.out.width();
  pool.for_each(op.rows.size(), 16 * width, [&](Index row) {
    const Index position = op.rows.positions[row];
    std::fill_n(op.out.at(row), width, 0.f);
    if (op.rows.slots[row] < 0) return;
    inputs.keep_for_later_steps(row);
    if (position % 2 == 0) return;
    thread_local Scratch<float> scratch;
    float *u = scratch.get(4 * width), *z = u + 2 * width;
    for (Index i = 0; i < 2; ++i) inputs.read(row, position - 1 + i, 0, width, u + i * width, z + i * width);
    pool_vectors(u, z, 2, width, op.out.at(row));
  });
}

}  // namespace lockstep::LEVEL
