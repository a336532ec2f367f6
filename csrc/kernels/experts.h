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

// The choices of some rows, grouped by expert, after the experts' gated products. It lasts until this thread's next.
struct GatedChoices {
  std::vector<Index> pairs;  // In the grouped order: row * num_chosen + j, with rows counted from the first.
  std::vector<ExpertBatch> batches;
  Inputs inner;  // In the grouped order, in the form that the down projections take.
};

inline GatedChoices gate_choices(const Choices& op, Index first_row, Index num_rows, Pool& pool) {
  const auto& [gate_up, down] = op.shape;
  const Index num_chosen = op.ids.width(), inner_width = round_up(down.k, kLanes);
  std::vector<std::pair<Index, Index>> choices;  // The expert, and the pair.
  for (Index pair = 0; pair < num_rows * num_chosen; ++pair) {
    const Index expert = op.ids.at(first_row + pair / num_chosen)[pair % num_chosen];
    if (expert >= 0) choices.emplace_back(checked(expert, op.addresses.size(), "expert"), pair);
  }
  std::sort(choices.begin(), choices.end());

  thread_local Scratch<float> inner_scratch;
  const Index num_choices = choices.size();
  float* inner = inner_scratch.get(num_choices * inner_width);
  GatedInputs inputs{Inputs(num_choices), Inputs(num_choices)};
  const auto x = inputs_of(gate_up, pool, num_rows, [&](Index row) { return op.x.at(first_row + row); });
  GatedChoices gated;
  std::vector<ExpertBatch>& batches = gated.batches;
  for (Index place = 0; place < num_choices; ++place) {
    const auto [expert, pair] = choices[place];
    gated.pairs.push_back(pair);
    inputs.gate[place] = x.gate[pair / num_chosen];
    inputs.up[place] = x.up[pair / num_chosen];
    if (place == 0 || expert != choices[place - 1].first || batches.back().count == kBlockRows) {
      const int64_t* addresses = op.addresses.at(expert);
      batches.push_back({placed(gate_up, addresses), placed(down, addresses[2], addresses[3]), place, 0});
    }
    ++batches.back().count;
  }

  const Index num_strips = gate_up.gate.num_strips(), num_tasks = batches.size() * num_strips;
  pool.for_each(num_tasks, 2 * gate_up.gate.k * kStrip, [&](Index task) {
    const ExpertBatch& batch = batches[task / num_strips];
    const Index after = task + 1;
    const Byte* next =
        after < num_tasks ? batches[after / num_strips].gate_up.gate.strip_data(after % num_strips) : nullptr;
    gated_strip(batch.gate_up, task % num_strips, next, inputs, batch.first, batch.count, op.limit,
                inner + batch.first * inner_width, inner_width);
  });
  gated.inner = inputs_of(down, pool, num_choices, [&](Index place) { return inner + place * inner_width; });
  return gated;
}

// Writes `width` outputs of a row, from column `first`. `term(j)` points to those of its j-th term, or is null.
template <class Term>
void add_row(const WeightedSum& sum, Index row, Index first, Index width, const Term& term) {
  for (Index c = 0; c < width; c += kLanes) {
    Floats total{};
    for (Index j = 0; j < sum.weights.width(); ++j) {
      const float* values = term(j);
      if (values) total = fused(splat(sum.weights.at(row)[j]), load(values + c, width - c), total);
    }
    if (sum.add) total += load(sum.add.at(row) + first + c, width - c);
    store(sum.out.at(row) + first + c, width - c, total);
  }
}

inline void run_rows(const Experts& op, Index first_row, Index num_rows, Pool& pool) {
  const GatedChoices gated = gate_choices(op.choices, first_row, num_rows, pool);
  const Matrix& down = op.choices.shape.down;
  const Index num_chosen = op.choices.ids.width(), num_choices = gated.pairs.size(), num_batches = gated.batches.size();
  std::vector<Index> places(num_rows * num_chosen, -1);
  for (Index place = 0; place < num_choices; ++place) places[gated.pairs[place]] = place;

  // A task takes one strip of every expert, so it can also add up their terms, in each row's own order.
  pool.for_each(down.num_strips(), num_choices * down.k * kStrip, [&](Index strip) {
    thread_local Scratch<float> term_scratch;
    float* terms = term_scratch.get(num_choices * kStrip);
    for (Index i = 0; i < num_batches; ++i) {
      const ExpertBatch& batch = gated.batches[i];
      const Index next_strip = strip + (i + 1) / num_batches;
      const Matrix& next = gated.batches[(i + 1) % num_batches].down;
      multiply_strip(batch.down, strip, next_strip < next.num_strips() ? next.strip_data(next_strip) : nullptr,
                     &gated.inner[batch.first], batch.count, terms + batch.first * kStrip);
    }
    const Index first = strip * kStrip;
    for (Index r = 0; r < num_rows; ++r) {
      add_row(op.sum, first_row + r, first, std::min(kStrip, down.n - first), [&](Index j) {
        const Index place = places[r * num_chosen + j];
        return place < 0 ? nullptr : terms + place * kStrip;
      });
    }
  });
}

inline void run_rows(const ExpertTerms& op, Index first_row, Index num_rows, Pool& pool) {
  const GatedChoices gated = gate_choices(op.choices, first_row, num_rows, pool);
  const Matrix& down = op.choices.shape.down;
  const Index num_chosen = op.choices.ids.width(), num_strips = down.num_strips();
  const Index num_tasks = gated.batches.size() * num_strips;
  pool.for_each(num_tasks, down.k * kStrip, [&](Index task) {
    const ExpertBatch& batch = gated.batches[task / num_strips];
    const Index after = task + 1, strip = task % num_strips, first = strip * kStrip;
    const Byte* next =
        after < num_tasks ? gated.batches[after / num_strips].down.strip_data(after % num_strips) : nullptr;
    alignas(64) float terms[kBlockRows * kStrip];
    multiply_strip(batch.down, strip, next, &gated.inner[batch.first], batch.count, terms);
    for (Index i = 0; i < batch.count; ++i) {
      const Index pair = gated.pairs[batch.first + i];
      float* out = op.terms.at(first_row + pair / num_chosen, pair % num_chosen) + first;
      std::copy_n(terms + i * kStrip, std::min(kStrip, down.n - first), out);
    }
  });
}

template <class ExpertsOp>
void run_in_parts(const ExpertsOp& op, Pool& pool) {
  const Index num_rows = op.choices.x.size();
  for (Index row = 0; row < num_rows; row += kExpertRows)
    run_rows(op, row, std::min(kExpertRows, num_rows - row), pool);
}

inline void run(const Experts& op, Pool& pool) { run_in_parts(op, pool); }
inline void run(const ExpertTerms& op, Pool& pool) { run_in_parts(op, pool); }

inline void run(const AddTerms& op, Pool& pool) {
  const Index width = op.terms.width();
  pool.for_each(op.ids.size(), op.ids.width() * width, [&](Index row) {
    add_row(op.sum, row, 0, width, [&](Index j) { return op.ids.at(row)[j] < 0 ? nullptr : op.terms.at(row, j); });
  });
}

}  // namespace lockstep::LEVEL
