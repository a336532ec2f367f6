// Lists each row's `count` best entries, as `_keep` in indexer.py does: one block of THREADS for each row. Three
// histograms find the score of the last place, 11 bits at a time.
#include <scan.cuh>

struct Args {
  const uint4* scores;  // As ordered keys.
  const int *slots, *positions;
  int* out;
  int scores_stride, count, stride;
};

constexpr int BINS = 2048;

struct Shared {
  int tallies[BINS], warp_sums[2][32];
  int2 found;  // A bin, and the places still open to its entries.
};

// Four keys that sort as unsigned numbers. Those past the end are 0, which is below every score.
struct Keys {
  u32 of[4];

  DEVICE Keys(const uint4* scores, int first, int visible) {
    const uint4 words = first < visible ? scores[first / 4] : uint4{};
    const u32 keys[4] = {words.x, words.y, words.z, words.w};
    UNROLL for (int i = 0; i < 4; i++) of[i] = first + i < visible ? keys[i] ^ 1u << 31 : 0;
  }
};

KERNEL(THREADS, 1) {
  Shared& shared = shared_memory<Shared>();
  start_next_kernel(), await_inputs();
  const int own = threadIdx.x, row = blockIdx.x;
  const int visible = args.slots[row] < 0 ? 0 : (args.positions[row] + 1) / args.stride;
  const uint4* scores = args.scores + i64{row} * args.scores_stride / 4;
  int* out = args.out + i64{row} * args.count;
  if (visible <= args.count) {
    for (int i = own; i < args.count; i += THREADS) out[i] = i < visible ? i : -1;
    return;
  }

  u32 last = 0, known = 0;  // The last place's key, and the bits of it that are known.
  int open = args.count;
  UNROLL for (int pass = 0; pass < 3; pass++) {
    constexpr int SHARE = BINS / THREADS;
    const int shift = max(21 - 11 * pass, 0), top = BINS - 1 - own * SHARE;
    UNROLL for (int i = 0; i < SHARE; i++) shared.tallies[own + i * THREADS] = 0;
    __syncthreads();
    _Pragma("unroll 4") for (int first = own * 4; first < visible; first += THREADS * 4) {
      const Keys keys(scores, first, visible);
      for (const u32 key : keys.of)
        if ((key & known) == last) atomicAdd(&shared.tallies[(key >> shift) % BINS], 1);
    }
    __syncthreads();
    int sum = 0;
    UNROLL for (int i = 0; i < SHARE; i++) sum += shared.tallies[top - i];
    int above = Scan(sum, shared.warp_sums[0]).before;
    UNROLL for (int i = 0; i < SHARE; i++) {
      if (above < open && open <= above + shared.tallies[top - i]) shared.found = {top - i, open - above};
      above += shared.tallies[top - i];
    }
    __syncthreads();
    last |= u32(shared.found.x) << shift, known = ~0u << shift, open = shared.found.y;
  }

  // Entries above `last` are counted in the low half, and those equal to it in the high half.
  for (int start = 0, above = 0, ties = 0; start < visible; start += THREADS * 4) {
    const Keys keys(scores, start + own * 4, visible);
    int marks = 0;
    for (const u32 key : keys.of) marks += (key > last) + ((key == last) << 16);
    const Scan scan(marks, shared.warp_sums[start / (THREADS * 4) % 2]);
    int own_above = above + (scan.before & 0xFFFF), own_ties = ties + (scan.before >> 16);
    UNROLL for (int i = 0; i < 4; i++) {
      const bool tied = keys.of[i] == last;
      if (keys.of[i] > last || (tied && own_ties < open)) out[own_above + min(own_ties, open)] = start + own * 4 + i;
      own_above += keys.of[i] > last, own_ties += tied;
    }
    above += scan.total & 0xFFFF, ties += scan.total >> 16;
  }
}
