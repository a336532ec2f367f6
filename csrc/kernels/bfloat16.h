// Products of bfloat16 weights with inputs that are rounded to bfloat16, two multiply-adds to an instruction.
#pragma once

#include "tile.h"

namespace lockstep::LEVEL {

// A pair of weights or of inputs passes through a tile as if it were one float32.
struct Bf16Pairs : F32 {
  static Floats multiply_add(Floats inputs, Floats weights, Floats sums) {
    return add_bfloat16_pairs(inputs, weights, sums);
  }
};

// Points `rows` at rounded copies, which last until this thread's next call.
inline void round_to_pairs(Index k, std::vector<const float*>& rows, Pool& pool) {
  thread_local Scratch<float> scratch;
  const Index stride = round_up(k, 2 * kLanes) / 2;
  float* pairs = scratch.get(rows.size() * stride);
  pool.for_each(rows.size(), k, [&](Index row) {
    const auto part = [&](Index first) { return first < k ? load(rows[row] + first, k - first) : Floats{}; };
    float* out = pairs + row * stride;
    for (Index i = 0; i < k; i += 2 * kLanes) store(out + i / 2, to_bfloat16_pairs(part(i), part(i + kLanes)));
    rows[row] = out;
  });
}

// As `multiply`, for rows that `round_to_pairs` has made.
inline void multiply_pairs(Product product, const Panels& w, const Byte* next) {
  product.k = ceil_div(product.k, 2);
  multiply<Bf16Pairs>(product, w, next, 64);
}

}  // namespace lockstep::LEVEL
