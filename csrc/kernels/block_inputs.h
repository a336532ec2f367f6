// Rounding the inputs of products with ggml's block types to 8 bits.
#pragma once

#include "block_decoders.h"

namespace lockstep::LEVEL {

// 32 rounded inputs. The sums of codes are those of all 32, of the first 16 and of the last 16.
template <class Int, class Float>
struct RoundedInputs {
  Int quads[kQuads];
  Float scale;
  Float sums[3];
  Int unbiasing[3];  // Those sums times -kNarrowBias. An integer sum starts from it, to cancel the weights' bias.
  Int padding;       // To a cache line.
};

using InputSlice = RoundedInputs<int32_t, float>;

// Rounds kLanes slices. Each has a lane, so that finding its peak and its sums takes no work across lanes.
inline void round_slices(const Byte* const (&sources)[kLanes], InputSlice* out) {
  Words values[kSlice];
  UNROLL for (int i = 0; i < kSlice; i += 8) load_columns<8>(sources, 4 * i, values + i);
  Words peak{};  // As bits, in which NaN is larger than any number.
  for (const Words& value : values) {
    const Words magnitude = value & 0x7FFFFFFF;
    peak = magnitude > peak ? magnitude : peak;
  }

  RoundedInputs<Ints, Floats> rounded{};
  rounded.scale = peak >= 0x7F800000 ? splat(NAN) : max(Floats(peak) / 127.f, splat(0x1p-126f));
  Ints sums[3] = {};
  UNROLL for (int j = 0; j < kQuads; ++j) {
    Words quad{};
    UNROLL for (int byte = 0; byte < 4; ++byte) {
      const Words code = Words(Floats(values[4 * j + byte]) / rounded.scale + 0x1.8p23f);  // In the low bits.
      quad |= (code & 0xFF) << 8 * byte;
    }
    rounded.quads[j] = Ints(quad);
    Ints& half_sum = sums[1 + j / 4];
    half_sum = add_quads<false>(Words{} + kEachByte, Ints(quad), half_sum);
  }
  sums[0] = sums[1] + sums[2];
  UNROLL for (int i = 0; i < 3; ++i) {
    rounded.sums[i] = __builtin_convertvector(sums[i], Floats);
    rounded.unbiasing[i] = sums[i] * -kNarrowBias;
  }

  UNROLL for (size_t field = 0; field < sizeof(InputSlice) / 4; field += kLanes) {
    Floats square[kLanes];
    std::memcpy(square, reinterpret_cast<const Byte*>(&rounded) + field * sizeof(Floats), sizeof square);
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; ++i) {
      std::memcpy(reinterpret_cast<Byte*>(out + i) + 4 * field, &square[i], sizeof(Floats));
    }
  }
}

// Points `rows` at rounded copies, which last until this thread's next call.
inline void round_to_slices(Index k, std::vector<const float*>& rows, Pool& pool) {
  thread_local Scratch<InputSlice> scratch;
  const Index num_rows = rows.size();
  const Index num_tasks = ceil_div(num_rows * k / kSlice, kLanes);
  InputSlice* slices = scratch.get(num_tasks * kLanes);
  pool.for_each(num_tasks, 2 * kLanes * kSlice, [&](Index task) {
    const Byte* sources[kLanes];
    Index row = task * kLanes * kSlice / k;
    Index first = task * kLanes * kSlice % k;
    for (const Byte*& source : sources) {
      source = reinterpret_cast<const Byte*>(rows[std::min(row, num_rows - 1)] + first);  // Spare lanes repeat a row.
      first += kSlice;
      if (first == k) {
        first = 0;
        ++row;
      }
    }
    round_slices(sources, slices + task * kLanes);
  });
  for (Index row = 0; row < num_rows; ++row) rows[row] = reinterpret_cast<const float*>(slices + row * k / kSlice);
}

// As `round_to_slices`, but each row is followed by one more: what its rounding leaves over, rounded in turn.
inline void round_twice_to_slices(Index k, std::vector<const float*>& rows, Pool& pool) {
  thread_local Scratch<float> scratch;
  float* remainders = scratch.get(rows.size() * k);
  std::vector<const float*> rounded = rows, both;
  round_to_slices(k, rounded, pool);
  for (size_t row = 0; row < rows.size(); ++row) {
    float* remainder = remainders + row * k;
    for (Index i = 0; i < k; ++i) {
      const InputSlice& slice = reinterpret_cast<const InputSlice*>(rounded[row])[i / kSlice];
      remainder[i] = rows[row][i] - slice.scale * reinterpret_cast<const int8_t*>(slice.quads)[i % kSlice];
    }
    both.insert(both.end(), {rows[row], remainder});
  }
  round_to_slices(k, both, pool);
  rows = std::move(both);
}

}  // namespace lockstep::LEVEL
