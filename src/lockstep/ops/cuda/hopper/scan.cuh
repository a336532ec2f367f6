#pragma once

#include <common.cuh>

// Sums of one integer from each of a block's THREADS.
template <class T>
struct Scan {
  T before, total;

  // All threads do this at once. They may reuse `warp_sums` after their next barrier.
  DEVICE Scan(T value, T (&warp_sums)[32]) {
    const T in_warp = running(value);
    if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32] = in_warp;
    __syncthreads();
    const T warp_sum = threadIdx.x % 32 < THREADS / 32 ? warp_sums[threadIdx.x % 32] : 0, of_warps = running(warp_sum);
    before = __shfl_sync(~0u, of_warps - warp_sum, threadIdx.x / 32) + in_warp - value;
    total = __shfl_sync(~0u, of_warps, 31);
  }

  static DEVICE T running(T value) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const T earlier = __shfl_up_sync(~0u, value, distance);
      if (threadIdx.x % 32 >= distance) value += earlier;
    }
    return value;
  }
};
