// The product of block-type weights with rounded inputs, with the bits of ops/reference/integer.py.
//
// Constants: those of decoders.cuh and pipeline.cuh, and RESIDENTS (the blocks that an SM must have registers for).
#include <decoders.cuh>
#include <pipeline.cuh>

static_assert(INPUT_SEGMENT_BYTES == sizeof(RoundedSegment));

// The tensor cores add to this float's bits, which makes it larger by their integer sum.
constexpr float RAISED = 0x1.8p23f;

// scale * sum, rounded once. RAISED times a scale is exact, but overflows for the largest of MXFP4.
DEVICE float scaled(int raised_sum, float scale) {
  const float raised = __uint_as_float(raised_sum);
  return TYPE == MXFP4 ? (raised - RAISED) * scale : fmaf(raised, scale, scale * -RAISED);
}

DEVICE void multiply_span(int (&sums)[4], uint2 upper, uint2 lower, uint2 inputs, int span) {
  const int start = __float_as_uint(RAISED);
  if constexpr (SPANS == 1)
    mma_int8(sums, upper, lower, inputs, start);
  else if constexpr (ORDER == OCTETS)  // Each span belongs to two lanes of a quad.
    mma_int8(sums, upper, lower, threadIdx.x % 4 / 2 == span ? inputs : uint2{0, 0}, start);
  else if (span == 0)
    mma_int8(sums, upper.x, lower.x, inputs.x, start);
  else
    mma_int8(sums, upper.y, lower.y, inputs.y, start);
}

struct BlockWeights {
  Decoded parts[PARTS][2];

  DEVICE static const u8* row(const Tile& tile, int index) {
    return (Tile::is_up(index) ? tile.tensors[1] : tile.tensors[0]) + i64{tile.matrix_row(index)} * ROW_BYTES;
  }

  DEVICE void prepare(const Tile&, int, int) {}

  DEVICE void decode(const u8* const (&rows)[2], const u32* table, int segment) {
    UNROLL for (int part = 0; part < PARTS; part++) {
      UNROLL for (int h = 0; h < 2; h++) {
        parts[part][h] = decode_part(Bytes{rows[h]}, table, part, threadIdx.x % 4);
        if (K % SEGMENT && SEGMENT * segment + 32 * part >= K) parts[part][h] = {};
      }
    }
  }

  DEVICE void multiply(Chains& chains, InputRows inputs) const {
    const int t = threadIdx.x % 4;
    const auto& codes = reinterpret_cast<const RoundedSegment*>(inputs.column(threadIdx.x % 32 / 4))->codes;
    UNROLL for (int part = 0; part < PARTS; part++) {
      UNROLL for (int span = 0; span < SPANS; span++) {
        int sums[4];
        multiply_span(sums, parts[part][0].codes, parts[part][1].codes, codes[part / 2][t][part % 2], span);
        UNROLL for (int i = 0; i < COLUMNS; i++) {
          const auto& factors = reinterpret_cast<const RoundedSegment*>(inputs.row(t + 4 * i))->factors;
          UNROLL for (int h = 0; h < 2; h++) {
            float term = scaled(sums[2 * h + i], parts[part][h].scales[span]);
            if constexpr (HAS_OFFSETS) term = fmaf(parts[part][h].offsets[span], factors[1 + span][part], term);
            chains[h][i] = fmaf(term, factors[0][part], chains[h][i]);
          }
        }
      }
    }
  }
};

KERNEL(THREADS, RESIDENTS) { run_product<BlockWeights>(args); }
