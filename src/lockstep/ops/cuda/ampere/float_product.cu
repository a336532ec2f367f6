// The product of dense, FP8 or MXFP4 weights with bfloat16 inputs. The weights lie as ops/cuda/product.py packs them.
//
// All become bfloat16s exactly. MXFP4's are scaled as they do, and FP8's scale multiplies the float32 sum of its block.
//
// Constants: those of pipeline.cuh, FORMAT, BLOCK_N and BLOCK_K (FP8's blocks), and RESIDENTS (the blocks that an SM
// must have registers for).
#include <pipeline.cuh>

enum { BF16, FP8, MXFP4 };

constexpr int STEPS = SEGMENT / 16;                      // Of the tensor cores.
constexpr int SPAN = FORMAT == FP8 ? BLOCK_K : SEGMENT;  // Inputs whose products are summed before they are scaled.
constexpr int SCALE_WORDS = FORMAT == FP8 ? SEGMENT / BLOCK_K : SEGMENT / 128;
constexpr int ALL_ROWS = (GATING == PAIRED ? 2 : GROUPS) * N;

DEVICE u32 both_halves(u32 bfloat16) { return bfloat16 * 0x10001; }

struct FloatWeights {
  uint2 pairs[STEPS][2];  // For each step and row: inputs 2 t and the next, then 8 + 2 t and the next.
  u32 scales[2][SCALE_WORDS];
  u32 next_scales[2][SCALE_WORDS];
  int num_steps;

  DEVICE static int stored_row(const Tile& tile, int index) { return tile.matrix_row(index) + Tile::is_up(index) * N; }

  DEVICE static const u8* row(const Tile& tile, int index) {
    return tile.tensors[0] + i64{stored_row(tile, index)} * ROW_BYTES;
  }

  DEVICE void prepare(const Tile& tile, int index, int segment) {
    const u32* words = reinterpret_cast<const u32*>(tile.tensors[1]);
    UNROLL for (int h = 0; h < 2; h++) {
      const u32 row = stored_row(tile, index + 8 * h);
      UNROLL for (int i = 0; i < SCALE_WORDS; i++) {
        const int block = segment * SCALE_WORDS + i;
        if constexpr (FORMAT == FP8) next_scales[h][i] = load_constant(words + row / BLOCK_N * (K / BLOCK_K) + block);
        if constexpr (FORMAT == MXFP4)
          next_scales[h][i] = load_constant(words + min(block, K / 128 - 1) * ALL_ROWS + row);
      }
    }
  }

  DEVICE void decode(const u8* const (&rows)[2], const u32*, int segment) {
    const int t = threadIdx.x % 4;
    num_steps = K % SEGMENT ? min((K - segment * SEGMENT) / 16, STEPS) : STEPS;
    UNROLL for (int h = 0; h < 2; h++) {
      const u32* words = reinterpret_cast<const u32*>(rows[h]);
      UNROLL for (int step = 0; step < STEPS; step++) {
        if constexpr (FORMAT == BF16) pairs[step][h] = {words[8 * step + t], words[8 * step + 4 + t]};
        if constexpr (FORMAT == FP8) {
          const u32 codes = own_word(rows[h], step);
          pairs[step][h] = {from_e4m3s<0>(codes), from_e4m3s<1>(codes)};
        }
        if constexpr (FORMAT == MXFP4) {
          const u32 codes = own_word(rows[h], step / 2) >> step % 2 * 8;
          const u32 scale = (next_scales[h][step / 8] >> step / 2 % 4 * 8 & 255) * both_halves(1 << 7);
          pairs[step][h] = {from_e2m1s((codes & 0x000F000F) * 0x1040, scale),
                            from_e2m1s((codes & 0x00F000F0) * 0x104, scale)};
        }
      }
      UNROLL for (int i = 0; FORMAT == FP8 && i < SCALE_WORDS; i++) scales[h][i] = next_scales[h][i];
    }
  }

  DEVICE void multiply(Chains& chains, InputRows inputs) const {
    const u8* own_chunks = inputs.column(threadIdx.x % 8) + threadIdx.x % 32 / 8 * 16;
    // Even and odd steps are summed apart, so that neither waits for the other.
    float sums[2][4] = {};
    UNROLL for (int step = 0; step < STEPS; step += 2) {
      if (step < num_steps) {
        const uint4 given = load_matrices(own_chunks + 32 * step);
        mma_bf16(sums[0], pairs[step][0], pairs[step][1], uint2{given.x, given.y});
        mma_bf16(sums[1], pairs[step + 1][0], pairs[step + 1][1], uint2{given.z, given.w});
      }
      if (16 * (step + 2) % SPAN) continue;
      UNROLL for (int cell = 0; cell < 4; cell++) {
        const float sum = sums[0][cell] + sums[1][cell];
        sums[0][cell] = sums[1][cell] = 0.f;
        if (cell % 2 >= COLUMNS) continue;
        float& chain = chains[cell / 2][cell % 2];
        chain = FORMAT == FP8 ? fmaf(sum, __uint_as_float(scales[cell / 2][16 * step / SPAN]), chain) : sum;
      }
    }
  }

  // Each lane of a quad has four words of every 64 bytes.
  DEVICE static u32 own_word(const u8* row, int index) {
    const uint4 words = reinterpret_cast<const uint4*>(row)[index / 4 * 4 + threadIdx.x % 4];
    return index % 4 == 0 ? words.x : index % 4 == 1 ? words.y : index % 4 == 2 ? words.z : words.w;
  }

  // Moved into place, a code's bits are a bfloat16 of a tiny fraction of its value. The code for NaN reads as 480.
  template <int HALF>
  DEVICE static u32 from_e4m3s(u32 word) {
    return scale_bfloat16s(extend_bytes<HALF>(word) * 16 & 0x87F087F0, both_halves((127 + 120) << 7));
  }

  DEVICE static u32 from_e2m1s(u32 copies, u32 scale) {
    return scale_bfloat16s(scale_bfloat16s(copies & 0x81C081C0, both_halves((127 + 126) << 7)), scale);
  }
};

KERNEL(THREADS, RESIDENTS) { run_product<FloatWeights>(args); }
