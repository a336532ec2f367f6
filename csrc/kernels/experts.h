// Routed experts. The choices of all rows are grouped by expert, so that each expert is read once.
#pragma once

#include "linear.h"

namespace lockstep::LEVEL {

constexpr Index kExpertRows = 512;  // Rows taken at a time, which bounds the scratch memory.

// Up to kBlockRows choices of one expert, which lie together in the grouped order.
struct ExpertBatch {
  Gated gate_up;
  Matrix down;
  Index first, count;
};

inline Matrix placed(Matrix matrix, int64_t data, int64_t scales = 0) {
  (matrix.blocks ? matrix.blocks.data : matrix.panels.data) = reinterpret_cast<const Byte*>(data);
  matrix.panels.scales = reinterpret_cast<const Byte*>(scales);
  return matrix;
}

inline Gated placed(const Gated& w, const int64_t* addresses) {
  if (w.lie_apart) return {placed(w.gate, addresses[0]), placed(w.up, addresses[1]), true};
  const Matrix both = placed(w.gate, addresses[0], addresses[1]);
  return {both, both.group(1), false};
}

inline void run_experts(const Experts& op, Index first_row, Index num_rows, Pool& pool) {
  const Index num_chosen = op.ids.width(), inner_width = round_up(op.down.k, kLanes);
  std::vector<std::pair<Index, Index>> choices;  // The expert, and row * num_chosen + j.
  for (Index choice = 0; choice < num_rows * num_chosen; ++choice) {
    const Index expert = op.ids.at(first_row + choice / num_chosen)[choice % num_chosen];
    if (expert >= 0) choices.emplace_back(checked(expert, op.addresses.size(), "expert"), choice);
  }
  std::sort(choices.begin(), choices.end());

  thread_local Scratch<float> inner_scratch;
  const Index num_choices = choices.size();
  float* inner = inner_scratch.get(num_choices * inner_width);
  std::vector<Index> places(num_rows * num_chosen, -1);
  GatedInputs inputs{Inputs(num_choices), Inputs(num_choices)};
  const auto x = inputs_of(op.gate_up, pool, num_rows, [&](Index row) { return op.x.at(first_row + row); });
  std::vector<ExpertBatch> batches;
  for (Index place = 0; place < num_choices; ++place) {
    const auto [expert, choice] = choices[place];
    places[choice] = place;
    inputs.gate[place] = x.gate[choice / num_chosen];
    inputs.up[place] = x.up[choice / num_chosen];
    if (place == 0 || expert != choices[place - 1].first || batches.back().count == kBlockRows) {
      const int64_t* addresses = op.addresses.at(expert);
      batches.push_back({placed(op.gate_up, addresses), placed(op.down, addresses[2], addresses[3]), place, 0});
    }
    ++batches.back().count;
  }

  const Index num_batches = batches.size(), num_strips = op.gate_up.gate.num_strips();
  const Index num_tasks = num_batches * num_strips;
  pool.for_each(num_tasks, 2 * op.gate_up.gate.k * kStrip, [&](Index task) {
    const ExpertBatch& batch = batches[task / num_strips];
    const Index after = task + 1;
    const Byte* next =
        after < num_tasks ? batches[after / num_strips].gate_up.gate.strip_data(after % num_strips) : nullptr;
    gated_strip(batch.gate_up, task % num_strips, next, inputs, batch.first, batch.count, op.limit,
                inner + batch.first * inner_width, inner_width);
  });

  const auto inners = inputs_of(op.down, pool, num_choices, [&](Index place) { return inner + place * inner_width; });
  // A task takes one strip of every expert, so it can also add up their terms, in each row's own order.
  pool.for_each(op.down.num_strips(), num_choices * op.down.k * kStrip, [&](Index strip) {
    thread_local Scratch<float> term_scratch;
    float* terms = term_scratch.get(num_choices * kStrip);
    for (Index i = 0; i < num_batches; ++i) {
      const ExpertBatch& batch = batches[i];
      const Index next_strip = strip + (i + 1) / num_batches;
      const Matrix& next = batches[(i + 1) % num_batches].down;
      multiply_strip(batch.down, strip, next_strip < next.num_strips() ? next.strip_data(next_strip) : nullptr,
                     &inners[batch.first], batch.count, terms + batch.first * kStrip);
    }
    const Index first = strip * kStrip, width = std::min(kStrip, op.down.n - first);
    for (Index r = 0; r < num_rows; ++r) {
      for (Index c = 0; c < width; c += kLanes) {
        Floats total{};
        for (Index j = 0; j < num_chosen; ++j) {
          const Index place = places[r * num_chosen + j];
          if (place < 0) continue;
          total = fused(splat(op.weights.at(first_row + r)[j]), load(terms + place * kStrip + c), total);
        }
        if (op.add) total += load(op.add.at(first_row + r) + first + c, width - c);
        store(op.out.at(first_row + r) + first + c, width - c, total);
      }
    }
  });
}

inline void run(const Experts& op, Pool& pool) {
  for (Index row = 0; row < op.x.size(); row += kExpertRows)
    run_experts(op, row, std::min(kExpertRows, op.x.size() - row), pool);
}

}  // namespace lockstep::LEVEL
