// What the kernels share that add a sublayer's result, its *update*, to the residual. They cut a row of HIDDEN channels
// into eight pieces, and a thread takes four channels of a piece.
//
// With more than one of RANKS, the update is only this rank's term. The kernel then sums it over the ranks itself,
// which spares a launch. Each block has one piece of one row.
#pragma once

#include <peers.cuh>

constexpr int PIECES = 8, WARPS = (HIDDEN + PIECES * 128 - 1) / (PIECES * 128), PIECE = WARPS * 128;

struct alignas(16) Four {
  float at[4];

  DEVICE static Four load(const float* from) { return *reinterpret_cast<const Four*>(from); }
  DEVICE void store(float* to) const { *reinterpret_cast<Four*>(to) = *this; }

  DEVICE static Four of_bfloat16s(uint2 pairs) {
    return {__uint_as_float(pairs.x << 16), __uint_as_float(pairs.x & 0xFFFF0000), __uint_as_float(pairs.y << 16),
            __uint_as_float(pairs.y & 0xFFFF0000)};
  }
  DEVICE void store_bfloat16s_if(bool wanted, u16* to) const {
    store_if<8>(wanted, to, to_bfloat16s(at[0], at[1]), to_bfloat16s(at[2], at[3]));
  }
};

// A lane sends eight channels, so that the link carries no filler. Half of the warps therefore trade for all.
constexpr int TRADERS = (WARPS + 1) / 2;
using SummedPiece = uint4[TRADERS * 32];  // In shared memory.

// It is made before `await_inputs`, and used once.
template <int NUM_RANKS>
struct RankSum {
  Channel<NUM_RANKS, 1> link;

  DEVICE RankSum(const Mailboxes<1>* mailboxes)
      : link(*mailboxes, blockIdx.x * TRADERS + min(int(threadIdx.x / 32), TRADERS - 1)) {}

  // The thread's four channels of the sum. `term` is the row of this rank, or null if that does not count.
  DEVICE uint2 of(const u16* term, SummedPiece& summed) {
    if (threadIdx.x < TRADERS * 32) {
      const int channel = blockIdx.x % PIECES * PIECE + threadIdx.x * 8;
      const bool is_given = term && threadIdx.x * 8 < PIECE && channel < HIDDEN;
      link.open();
      summed[threadIdx.x] = link.sum_bfloat16s(is_given ? *reinterpret_cast<const uint4*>(term + channel) : uint4{});
      link.close();
    }
    __syncthreads();
    return reinterpret_cast<const uint2*>(summed)[threadIdx.x];
  }
};

template <>
struct RankSum<1> {
  DEVICE RankSum(const Mailboxes<1>*) {}
  DEVICE uint2 of(const u16*, SummedPiece&) { return {}; }
};
