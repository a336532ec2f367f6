// Norms, ropes and cache writes.
#pragma once

#include "paged.h"

namespace lockstep::LEVEL {

// Normalises the first channels of x and copies the rest. `out` may be x.
inline void normalize(const float* x, Index num_channels, const Norm& norm, float* out) {
  const Index width = norm.width;
  if (out != x) std::copy(x + width, x + num_channels, out + width);
  if (width == 0) return;
  if (norm.bias) {
    Floats sums{};
    for (Index i = 0; i < width; i += kLanes) sums += load(x + i, width - i);
    const float mean = sum(sums) / width;
    for (Index i = 0; i < width; ++i) out[i] = x[i] - mean;
    x = out;
  }
  const float factor = 1 / std::sqrt(dot(x, x, width) / width + norm.eps);
  for (Index i = 0; i < width; i += kLanes) {
    Floats y = load(x + i, width - i) * factor;
    if (norm.weight) y *= load(&norm.weight[i], width - i);
    if (norm.bias) y += load(&norm.bias[i], width - i);
    store(out + i, width - i, y);
  }
}

// A rope at one position, for any number of heads. A thread has one at a time.
class Rotation {
 public:
  Rotation(const Rope& rope, Index position) : rope_(rope), num_pairs_(rope.frequencies.size()) {
    thread_local Scratch<float> scratch;
    cos_ = scratch.get(2 * num_pairs_);
    sin_ = cos_ + num_pairs_;
    for (Index i = 0; i < num_pairs_; ++i) {
      const float angle = float(position) * rope.frequencies[i];
      const float cos = std::cos(angle), sin = std::sin(angle);
      cos_[i] = cos * rope.magnitude;
      sin_[i] = sin * rope.magnitude;
    }
  }

  void apply(float* head) const {
    float* x = head + rope_.start;
    if (rope_.interleaved)
      turn<2>(x, x + 1);
    else
      turn<1>(x, x + num_pairs_);
  }

 private:
  template <int Step>
  void turn(float* first, float* second) const {
    for (Index i = 0; i < num_pairs_; ++i) {
      const float a = first[i * Step], b = second[i * Step];
      first[i * Step] = a * cos_[i] - b * sin_[i];
      second[i * Step] = a * sin_[i] + b * cos_[i];
    }
  }

  const Rope& rope_;
  Index num_pairs_;
  float *cos_, *sin_;
};

inline void prepare_heads(const View<float, 3>& x, Index row, Index position, const Norm& norm, const Rope& rope,
                          float* out, Index out_stride) {
  const Rotation rotation(rope, position);
  for (Index head = 0; head < x.shape[1]; ++head) {
    normalize(x.at(row, head), x.width(), norm, out + head * out_stride);
    rotation.apply(out + head * out_stride);
  }
}

inline void run(const RmsNorm& op, Pool& pool) {
  const Index width = op.x.width();
  pool.for_each(op.x.size(), 3 * width, [&](Index row) {
    float* x = op.x.at(row);
    for (Index i = 0; op.add && i < width; i += kLanes)
      store(x + i, width - i, load(x + i, width - i) + op.scale * load(op.add.at(row) + i, width - i));
    normalize(x, width, op.norm, op.out.at(row));
  });
}

inline void run(const Rotate& op, Pool& pool) {
  pool.for_each(op.x.size(), 8 * op.x.shape[1] * op.x.width(), [&](Index row) {
    prepare_heads(op.x, row, op.rows.positions[row], op.norm, op.rope, op.out.at(row), op.out.strides[1]);
  });
}

inline void run(const Store& op, Pool& pool) {
  pool.for_each(op.x.size(), 16 * op.cache.width, [&](Index row) {
    const Index slot = op.rows.slots[row], end = op.rows.positions[row] + 1, start = end - op.cache.stride;
    if (slot < 0 || end % op.cache.stride != 0) return;
    thread_local Scratch<float> scratch;
    float* entry = scratch.get(op.cache.width);
    prepare_heads(op.x, row, start, op.norm, op.rope, entry, op.x.width());
    write_entry(op.cache, op.cache.cell(slot, start / op.cache.stride), entry);
  });
}

}  // namespace lockstep::LEVEL
