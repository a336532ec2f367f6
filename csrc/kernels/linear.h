// Linear layers and embeddings on packed matrices.
#pragma once

#include "blocks.h"
#include "tile.h"
#if defined(INTEGER_PRODUCTS)
#include "integer.h"
#endif
#if defined(BFLOAT16_PRODUCTS)
#include "bfloat16.h"
#endif

namespace lockstep::LEVEL {

constexpr Index kBlockRows = 16 * kTileRows;  // The rows of one task, whose inputs stay in cache from strip to strip.

template <class W>
Panels widen(const Panels& w, Index k) {
  thread_local Scratch<float> scratch;
  float* floats = scratch.get(kStrip * k);
  Prefetcher idle(floats);
  for (Index column = 0; column < kStrip; column += kPanel) {
    const auto put = [&](Index i, const Floats* weights) {
      UNROLL for (int v = 0; v < kPanel / kLanes; ++v) store(floats + column * k + i * kPanel + v * kLanes, weights[v]);
    };
    read_columns<W, kPanel / kLanes>(w, column, k, idle, put, [](auto...) {});
  }
  Panels wide = w;
  wide.data = reinterpret_cast<const Byte*>(floats), wide.panel_bytes = k * kPanel * 4, wide.line_bytes = kPanel * 4;
  return wide;
}

using Inputs = std::vector<const float*>;

// A level without the instructions for int16 or bfloat16 keeps float32.
enum class InputForm { float32, bfloat16, int16, slices };

inline InputForm input_form(const Matrix& matrix) {
  if (!matrix.rounds_inputs) return InputForm::float32;
  if (matrix.blocks) return InputForm::slices;
  return matrix.format == Format::bf16 ? InputForm::bfloat16 : InputForm::int16;
}

// The rows that `row(i)` points to, in the form that `multiply_strip` takes for `matrix`. Where the matrix rounds twice,
// each row becomes two.
template <class Row>
Inputs inputs_of(const Matrix& matrix, Pool& pool, Index num_rows, const Row& row) {
  Inputs rows(num_rows);
  for (Index i = 0; i < num_rows; ++i) rows[i] = row(i);
  const InputForm form = input_form(matrix);
  if (matrix.rounds_twice) {
    round_twice_to_slices(matrix.k, rows, pool);
  } else if (form == InputForm::slices) {
    round_to_slices(matrix.k, rows, pool);
  }
#if defined(BFLOAT16_PRODUCTS)
  if (form == InputForm::bfloat16) round_to_pairs(matrix.k, rows, pool);
#endif
#if defined(INTEGER_PRODUCTS)
  if (form == InputForm::int16) round_rows(matrix, rows, pool);
#endif
  return rows;
}

struct GatedInputs {
  Inputs gate, up;
};

// The two matrices may need different forms.
template <class Row>
GatedInputs inputs_of(const Gated& w, Pool& pool, Index num_rows, const Row& row) {
  const Inputs gate = inputs_of(w.gate, pool, num_rows, row);
  return {gate, input_form(w.up) == input_form(w.gate) ? gate : inputs_of(w.up, pool, num_rows, row)};
}

// out [num_rows, kStrip] = x times one strip of `matrix`. `next` is the strip that this thread expects to need next.
inline void multiply_strip(const Matrix& matrix, Index index, const Byte* next, const float* const* x, Index num_rows,
                           float* out) {
  const Product product{x, num_rows, matrix.k, out, kStrip};
  if (matrix.blocks && matrix.rounds_inputs) return multiply_blocks(product, matrix, index, next);
  if (matrix.blocks) return multiply<F32>(product, widen_blocks(matrix, index));
  const Panels strip = matrix.panels.from(index * kStrip);
#if defined(BFLOAT16_PRODUCTS)
  if (input_form(matrix) == InputForm::bfloat16) return multiply_pairs(product, strip, next);
#endif
#if defined(INTEGER_PRODUCTS)
  if (matrix.rounds_inputs && matrix.format == Format::int8) return multiply_rounded<Int8Pairs>(product, strip, next);
  if (input_form(matrix) == InputForm::int16) return multiply_rounded<Mxfp4Pairs>(product, strip, next);
#endif
  visit(matrix.format, [&]<class W>(W) {
    if (num_rows <= kWidenRows || std::is_same_v<W, F32>) return multiply<W>(product, strip, next, 64);
    using Wide = std::conditional_t<W::kScalesSums, WideFp8, F32>;
    multiply<Wide>(product, widen<W>(strip, matrix.k), next, 64 * W::kUnitBytes / (4 * W::kDepth));
  });
}

// One strip of the gate and the up projection, for up to kBlockRows rows of x from `first_row`.
inline void gated_strip(const Gated& w, Index strip, const Byte* next, const GatedInputs& x, Index first_row,
                        Index num_rows, float limit, float* out, Index out_stride) {
  alignas(64) float gates[kBlockRows * kStrip], ups[kBlockRows * kStrip];
  multiply_strip(w.gate, strip, w.up.strip_data(strip), &x.gate[first_row], num_rows, gates);
  multiply_strip(w.up, strip, next, &x.up[first_row], num_rows, ups);
  const Index first = strip * kStrip, width = std::min(kStrip, w.gate.n - first);
  for (Index r = 0; r < num_rows; ++r) {
    for (Index c = 0; c < width; c += kLanes) {
      const Floats gate = min(load(gates + r * kStrip + c), splat(limit));
      const Floats up = max(min(load(ups + r * kStrip + c), splat(limit)), splat(-limit));
      store(out + r * out_stride + first + c, width - c, gate / (1.f + exp<fused>(-gate)) * up);
    }
  }
}

// Calls task(first row, number of rows, strip) for blocks of nearly equal height.
template <class Task>
void for_each_strip(Pool& pool, Index num_rows, Index num_strips, Index k, const Task& task) {
  const Index num_blocks = ceil_div(num_rows, kBlockRows);
  if (num_blocks == 0) return;
  const Index height = std::min(round_up(ceil_div(num_rows, num_blocks), kTileRows), num_rows);
  pool.for_each(ceil_div(num_rows, height) * num_strips, height * k * kStrip, [&](Index i) {
    const Index first = i / num_strips * height;
    task(first, std::min(height, num_rows - first), i % num_strips);
  });
}

inline void run(const Linear& op, Pool& pool) {
  const Matrix& w = op.weight;
  const Index num_strips = w.groups * w.num_strips(), size = op.x.size();
  const Index num_terms = w.rounds_twice ? 2 : 1;  // Of each row.
  const auto x = inputs_of(w, pool, w.groups * size, [&](Index i) { return op.x.at(i % size, i / size); });
  for_each_strip(pool, size, num_strips, w.k, [&](Index first_row, Index num_rows, Index strip) {
    const Index group = strip / w.num_strips(), first = strip % w.num_strips() * kStrip;
    const Index width = std::min(kStrip, w.n - first);
    alignas(64) float sums[2 * kBlockRows * kStrip];
    const Index after = strip + 1;
    const Byte* next =
        after < num_strips ? w.group(after / w.num_strips()).strip_data(after % w.num_strips()) : nullptr;
    const float* const* inputs = &x[(group * size + first_row) * num_terms];
    multiply_strip(w.group(group), strip % w.num_strips(), next, inputs, num_rows * num_terms, sums);
    for (Index r = 0; r < num_rows; ++r) {
      for (Index c = 0; c < width; c += kLanes) {
        const float* terms = sums + r * num_terms * kStrip + c;
        Floats y = w.rounds_twice ? load(terms) + load(terms + kStrip) : load(terms);
        if (op.bias) y += load(op.bias.at(group) + first + c, width - c);
        store(op.out.at(first_row + r, group) + first + c, width - c, y * op.scale);
      }
    }
  });
}

inline void run(const GatedLinear& op, Pool& pool) {
  const Matrix& gate = op.gate_up.gate;
  const auto x = inputs_of(op.gate_up, pool, op.x.size(), [&](Index row) { return op.x.at(row); });
  for_each_strip(pool, op.x.size(), gate.num_strips(), 2 * gate.k, [&](Index first_row, Index num_rows, Index strip) {
    const Byte* next = strip + 1 < gate.num_strips() ? gate.strip_data(strip + 1) : nullptr;
    gated_strip(op.gate_up, strip, next, x, first_row, num_rows, op.limit, op.out.at(first_row), op.out.strides[0]);
  });
}

// One row's float32 weights.
inline void read_row(const Matrix& table, Index row, float* out) {
  if (table.blocks) return decode_row(table, row, out);
  const Index column = row / table.n * table.num_strips() * kStrip + row % table.n;
  Prefetcher idle(out);
  const auto own = [&](const Floats* vectors) { return vectors[column % kPanel / kLanes][column % kLanes]; };
  const auto put = [&](Index i, const Floats* weights) { out[i] = own(weights); };
  const auto scale = [&](Index first, Index end, const Floats* scales) {
    for (Index i = first; i < end; ++i) out[i] *= own(scales);
  };
  visit(table.format,
        [&]<class W>(W) { read_columns<W, kPanel / kLanes>(table.panels, column, table.k, idle, put, scale); });
}

inline void run(const Embed& op, Pool& pool) {
  const Matrix& table = op.table;
  pool.for_each(op.tokens.size(), table.k * kPanel, [&](Index row) {
    float* out = op.out.at(row);
    const Index num_tokens = table.groups * table.n;
    const Index token = op.tokens[row] - op.first_token.value_or(0);
    if (op.first_token && (token < 0 || token >= num_tokens)) {
      std::fill_n(out, table.k, 0.f);
      return;
    }
    read_row(table, checked(token, num_tokens, "token"), out);
    for (Index i = 0; i < table.k; ++i) out[i] *= op.scale;
  });
}

}  // namespace lockstep::LEVEL
