// Hyper-connections: mixing the residual streams around a sublayer.
#pragma once

#include "../simd/vector.h"

namespace lockstep::LEVEL {

// Divides each row (steps kStreams, 1) or each column (steps 1, kStreams) of c by its sum + eps.
inline void balance(float* c, Index outer_step, Index inner_step, float eps) {
  for (Index i = 0; i < kStreams; ++i) {
    float* line = c + i * outer_step;
    float total = 0;
    for (Index j = 0; j < kStreams; ++j) total += line[j * inner_step];
    for (Index j = 0; j < kStreams; ++j) line[j * inner_step] /= total + eps;
  }
}

inline void sinkhorn(float* c, float eps, Index iterations) {
  for (float* row = c; row < c + kStreams * kStreams; row += kStreams) {
    const float total = exponentiate(row, kStreams, largest(row, kStreams));
    for (Index j = 0; j < kStreams; ++j) row[j] = row[j] / total + eps;
  }
  balance(c, 1, kStreams, eps);
  for (Index i = 1; i < iterations; ++i) {
    balance(c, kStreams, 1, eps);
    balance(c, 1, kStreams, eps);
  }
}

// `pre` has the streams' weights in its first lanes.
inline void sum_streams(const View<float, 3>& streams, Index row, Floats pre, float* out) {
  const Index hidden = streams.width();
  for (Index c = 0; c < hidden; c += kLanes) {
    Floats total{};
    for (int s = 0; s < kStreams; ++s) total = fma(splat(pre[s]), load(streams.at(row, s) + c, hidden - c), total);
    store(out + c, hidden - c, total);
  }
}

inline void run(const HyperRead& op, Pool& pool) {
  const HyperWeights& w = op.weights;
  const Index num_rows = op.streams.size(), hidden = op.streams.width();
  const Index num_logits = op.mix ? w.fn.size() : kStreams, num_dots = num_logits + 1;

  // Each row's products with fn, and then with itself.
  thread_local Scratch<float> scratch;
  float* dots = scratch.get(num_rows * num_dots);
  pool.for_each(num_rows * num_dots, kStreams * hidden, [&](Index task) {
    const Index row = task / num_dots, i = task % num_dots;
    float total = 0;
    for (Index s = 0; s < kStreams; ++s) {
      const float* stream = op.streams.at(row, s);
      total += dot(stream, i < num_logits ? w.fn.at(i) + s * hidden : stream, hidden);
    }
    dots[task] = total;
  });

  pool.for_each(num_rows, kStreams * hidden, [&](Index row) {
    float* m = dots + row * num_dots;
    const float factor = 1 / std::sqrt(m[num_logits] / (kStreams * hidden) + w.norm_eps);
    for (Index i = 0; i < num_logits; ++i)
      m[i] = w.scale[std::min<Index>(i / kStreams, 2)] * (m[i] * factor) + w.base[i];
    const Floats pre = sigmoid(load(m, kStreams)) + w.eps;
    if (op.out) return sum_streams(op.streams, row, pre, op.out.at(row));
    if (op.pre) store(op.pre.at(row), kStreams, pre);
    float* mix = op.mix.at(row);
    store(mix, kStreams, 2.f * sigmoid(load(m + kStreams, kStreams)));
    std::copy_n(m + 2 * kStreams, kStreams * kStreams, mix + kStreams);
    sinkhorn(mix + kStreams, w.eps, w.iterations);
  });
}

inline void run(const HyperWrite& op, Pool& pool) {
  const Index hidden = op.streams.width();
  pool.for_each(op.streams.size(), 2 * kStreams * hidden, [&](Index row) {
    const float *post = op.mix.at(row), *carry = post + kStreams;
    for (Index c = 0; c < hidden; c += kLanes) {
      Floats old[kStreams];
      for (Index j = 0; j < kStreams; ++j) old[j] = load(op.streams.at(row, j) + c, hidden - c);
      for (Index k = 0; k < kStreams; ++k) {
        Floats total = post[k] * load(op.update.at(row) + c, hidden - c);
        for (Index j = 0; j < kStreams; ++j) total = fma(splat(carry[j * kStreams + k]), old[j], total);
        store(op.streams.at(row, k) + c, hidden - c, total);
      }
    }
  });
}

inline void run(const HyperMean& op, Pool& pool) {
  const Index width = op.out.width();
  pool.for_each(op.out.size(), kStreams * width, [&](Index row) {
    if (op.pre) return sum_streams(op.streams, row, load(op.pre.at(row), kStreams), op.out.at(row));
    const auto stream = [&](Index index) { return op.streams.at(row, index); };
    float* out = op.out.at(row);
    for (Index i = 0; i < width; ++i) out[i] = (stream(0)[i] + stream(1)[i] + stream(2)[i] + stream(3)[i]) / kStreams;
  });
}

}  // namespace lockstep::LEVEL
