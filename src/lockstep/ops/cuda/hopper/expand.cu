// Decodes a packed matrix into a dense one, so that wide.cu can take it. Each CUDA block makes one dense unit.
//
// The weights keep the small factor of decoded ones, so that their sums have the same bits. The constant: FORMAT
#include <decode.cuh>

struct Args {
  const u8 *data, *scales;
  uint4* out;
};

struct Shared {
  uint4 chunks[512];
};

KERNEL(128, 8) {
  Shared& shared = shared_memory<Shared>();
  const i64 unit = blockIdx.x / 2;
  start_next_kernel();
  u32 pairs[4][4];
  PackedLine(args.data + unit * UNIT_BYTES, args.scales + unit * SCALE_BYTES, blockIdx.x % 2).decode(pairs);
  UNROLL for (int step = 0; step < 4; step++) {
    UNROLL for (int i = 0; i < 4; i++) {
      const int feature = threadIdx.x / 32 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
      u32* chunk = reinterpret_cast<u32*>(shared.chunks + swizzled(feature, 2 * step + i / 2) / 16);
      chunk[threadIdx.x % 4] = pairs[step][i];
    }
  }
  __syncthreads();
  await_inputs();  // The kernel ahead may still be using the workspace.
  UNROLL for (int i = threadIdx.x; i < 512; i += 128) args.out[i64{blockIdx.x} * 512 + i] = shared.chunks[i];
}
