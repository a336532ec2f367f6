// Pooling groups of positions into the entries of a compressed stream.
#pragma once

#include "rowwise.h"

namespace lockstep::LEVEL {

inline void run(const Compress& op, Pool& pool) {
  const Index ratio = op.cache.stride, width = op.cache.width, half = op.ape.width();
  pool.for_each(op.rows.size(), 16 * half, [&](Index row) {
    const Index slot = op.rows.slots[row], end = op.rows.positions[row] + 1, start = end - ratio;
    if (slot < 0) return;
    if (op.raw.page(slot, end - 1) >= 0) write_entry(op.raw, op.raw.cell(slot, end - 1), op.x.at(row));
    if (end % ratio != 0) return;
    const Index first = half > width && start > 0 ? start - ratio : start, count = end - first;

    thread_local Scratch<float> scratch;
    float *entry = scratch.get((2 * count + 1) * width), *u = entry + width, *z = u + count * width;
    for (Index i = 0; i < count; ++i) {
      const Index position = first + i, channel = position < start ? 0 : half - width;
      if (const Index back = end - 1 - position; back <= op.rows.offsets[row]) {
        const float* own = op.x.at(checked(row - back, op.x.size(), "row"));
        std::copy_n(own + channel, width, u + i * width);
        std::copy_n(own + half + channel, width, z + i * width);
      } else {
        const Index cell = op.raw.cell(slot, position);
        read_entry(op.raw, cell, channel, width, u + i * width);
        read_entry(op.raw, cell, half + channel, width, z + i * width);
      }
      const float* ape = op.ape.at(position % ratio) + channel;
      for (Index c = 0; c < width; ++c) z[i * width + c] += ape[c];
    }

    for (Index c = 0; c < width; c += kLanes) {
      Floats peak = splat(-kInfinity), total{}, pooled{};
      for (Index i = 0; i < count; ++i) peak = max(peak, load(z + i * width + c, width - c));
      for (Index i = 0; i < count; ++i) {
        const Floats weight = exp(load(z + i * width + c, width - c) - peak);
        total += weight;
        pooled = fma(weight, load(u + i * width + c, width - c), pooled);
      }
      store(entry + c, width - c, pooled / total);
    }
    normalize(entry, width, op.norm, entry);
    Rotation(op.rope, start).apply(entry);
    write_entry(op.cache, op.cache.cell(slot, start / ratio), entry);
  });
}

}  // namespace lockstep::LEVEL
