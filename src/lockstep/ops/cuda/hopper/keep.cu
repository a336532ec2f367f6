// Lists each row's `count` best entries, as `_keep` in ../indexer.py does: one block of THREADS for each row.
//
// A long row is first cut down to a *shortlist* in shared memory: the entries that reach a score guessed from a sample.
// If that holds too few or too many, the whole row is searched instead, so the guess cannot change the result.
#include <scan.cuh>

struct Args {
  const uint4* scores;  // As ordered keys.
  const int *slots, *positions;
  int* out;
  int scores_stride, count, stride;
};

constexpr int BINS = 2048, SAMPLES = 4 * THREADS;
constexpr int LOWEST = -0x7FFFFFFF - 1;  // Below every score.

struct Bin {
  int index, size, open;  // So many places are open to its entries.
};

struct Shared {
  alignas(16) int short_scores[SHORTLIST];
  int short_entries[SHORTLIST];
  int tallies[BINS + 1], warp_sums[2][32];  // The last tally, of the scores outside the bins, is never read.
  Bin found;
};

// Four scores. Those past the end are LOWEST.
struct Four {
  int of[4];

  DEVICE Four(const uint4* scores, int first, int size) {
    const uint4 words = first < size ? scores[u32(first) / 4] : uint4{};
    of[0] = words.x, of[1] = words.y, of[2] = words.z, of[3] = words.w;
    UNROLL for (int i = 0; i < 4; i++) of[i] = first + i < size ? of[i] : LOWEST;
  }
};

struct LastPlace {
  int score, open;  // So many places are open to entries with that score.
};

// Finds the bin that holds the last of `count` places, and clears all bins. All threads do this at once.
DEVICE Bin find_bin(Shared& shared, int count) {
  constexpr int SHARE = BINS / THREADS;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, top = BINS - 1 - threadIdx.x * SHARE;
  __syncthreads();
  int tallies[SHARE], sum = 0;
  UNROLL for (int i = 0; i < SHARE; i++) sum += tallies[i] = shared.tallies[top - i], shared.tallies[top - i] = 0;
  const int warp_sum = __reduce_add_sync(~0u, sum);
  if (lane == 0) shared.warp_sums[0][warp] = warp_sum;
  __syncthreads();
  int above = __reduce_add_sync(~0u, lane < warp ? shared.warp_sums[0][lane] : 0);
  if (above < count && count <= above + warp_sum) {
    above += Scan<int>::running(sum) - sum;
    UNROLL for (int i = 0; i < SHARE; i++) {
      if (above < count && count <= above + tallies[i]) shared.found = {top - i, tallies[i], count - above};
      above += tallies[i];
    }
  }
  __syncthreads();
  return shared.found;
}

// Each pass is a histogram that finds up to 11 more bits of the score, so with two of them it is a little too low.
template <int PASSES>
DEVICE LastPlace find_last_place(Shared& shared, const uint4* scores, int size, int count) {
  u32 last = u32(LOWEST);
  _Pragma("unroll 1") for (int shift = 22; shift > 22 - 11 * PASSES; shift -= 11) {
    _Pragma("unroll 1") for (int first = threadIdx.x * 4; first < size; first += THREADS * 4) {
      const Four four(scores, first, size);
      for (const u32 score : four.of) atomicAdd(&shared.tallies[min((score - last) >> shift, u32{BINS})], 1);
    }
    const Bin bin = find_bin(shared, count);
    last += u32(bin.index) << shift, count = bin.open;
    if (bin.open == bin.size && int(last) != LOWEST) return {int(last - 1), 0};  // The whole bin is kept.
  }
  return {int(last), count};
}

// Eight lanes load 32 entries at a time, so that in the end each can speak for 32 in a row.
struct Chunk {
  static constexpr int SIZE = 32 * THREADS;
  uint4 loads[8];

  DEVICE void load(const uint4* scores, int start, int size) {
    UNROLL for (int i = 0; i < 8; i++) {
      const int first = start + threadIdx.x / 8 * 256 + 32 * i + threadIdx.x % 8 * 4;
      loads[i] = scores[u32(min(first, size - 1)) / 4];
    }
  }

  // Bit n is for entry 32 * threadIdx.x + n of the chunk.
  DEVICE u32 reaching(int floor) const {
    u32 bits = 0;
    UNROLL for (int i = 0; i < 8; i++) {
      const int four[] = {int(loads[i].x), int(loads[i].y), int(loads[i].z), int(loads[i].w)};
      UNROLL for (int j = 0; j < 4; j++) {
        if (four[j] >= floor) bits |= 1u << (4 * i + j);
      }
    }
    // The eight lanes transpose their eight groups of four bits.
    UNROLL for (int step = 1; step < 8; step *= 2) {
      const u32 lower = step == 1 ? 0x0F0F0F0F : step == 2 ? 0x00FF00FF : 0x0000FFFF;
      const u32 other = __shfl_xor_sync(~0u, bits, step);
      bits = threadIdx.x & step ? (bits & ~lower) | (other >> 4 * step & lower)
                                : (bits & lower) | (other & lower) << 4 * step;
    }
    return bits;
  }
};

// A score that somewhat more than `count` entries are very likely to reach. Each thread has four of the `sample`.
DEVICE int guess_floor(Shared& shared, uint4 sample, int size, int count) {
  uint4* samples = reinterpret_cast<uint4*>(shared.short_scores);
  samples[threadIdx.x] = sample;
  const float expected = __fdividef(float(count) * SAMPLES, size);
  const int place = min(int(expected + 6 * expected * rsqrtf(expected)) + 8, SAMPLES);
  return find_last_place<2>(shared, samples, SAMPLES, place).score;
}

// Lists the entries that reach the guess, in order. Returns their number, which may be more than fit.
DEVICE int make_shortlist(Shared& shared, const uint4* scores, int size, int count) {
  const uint4 sample = scores[threadIdx.x * (size / 4) / THREADS];
  Chunk chunk;
  chunk.load(scores, 0, size);
  const int floor = guess_floor(shared, sample, size, count);
  int length = 0;
  _Pragma("unroll 1") for (int start = 0, round = 0; start < size; start += Chunk::SIZE, round++) {
    const int first = start + 32 * threadIdx.x;
    u32 bits = chunk.reaching(floor);
    if (size - first < 32) bits &= (1u << max(size - first, 0)) - 1;
    if (start + Chunk::SIZE < size) chunk.load(scores, start + Chunk::SIZE, size);
    const Scan<int> scan(__popc(bits), shared.warp_sums[round % 2]);
    int place = length + scan.before;
    length += scan.total;
    if (length > SHORTLIST) break;
    _Pragma("unroll 1") for (; bits; bits &= bits - 1) shared.short_entries[place++] = first + __ffs(bits) - 1;
  }
  __syncthreads();
  if (length > SHORTLIST) return length;
  int fetched[SHORTLIST / THREADS];
  UNROLL for (int i = 0; i < SHORTLIST / THREADS; i++) {
    const int place = i * THREADS + threadIdx.x;
    fetched[i] = place < length ? reinterpret_cast<const int*>(scores)[shared.short_entries[place]] : 0;
  }
  UNROLL for (int i = 0; i < SHORTLIST / THREADS; i++) shared.short_scores[i * THREADS + threadIdx.x] = fetched[i];
  __syncthreads();
  return length;
}

// `entries` says whose the `scores` are, or is null if they are the whole row's.
DEVICE void list_best(Shared& shared, const uint4* scores, const int* entries, int size, int count, int* out) {
  const LastPlace last = find_last_place<3>(shared, scores, size, count);
  _Pragma("unroll 1") for (int start = 0, above = 0, ties = 0; start < size; start += THREADS * 4) {
    const int first = start + threadIdx.x * 4;
    const Four four(scores, first, size);
    int marks = 0;  // Entries above the last place are counted in the low half, and those equal to it in the high half.
    for (const int score : four.of) marks += (score > last.score) + ((score == last.score) << 16);
    const Scan scan(marks, shared.warp_sums[start / (THREADS * 4) % 2]);
    int own_above = above + (scan.before & 0xFFFF), own_ties = ties + (scan.before >> 16);
    UNROLL for (int i = 0; i < 4; i++) {
      const bool is_above = four.of[i] > last.score, is_tied = four.of[i] == last.score;
      if (is_above || (is_tied && own_ties < last.open))
        out[own_above + min(own_ties, last.open)] = entries ? entries[first + i] : first + i;
      own_above += is_above, own_ties += is_tied;
    }
    above += scan.total & 0xFFFF, ties += scan.total >> 16;
  }
}

KERNEL(THREADS, 1024 / THREADS) {
  Shared& shared = shared_memory<Shared>();
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) shared.tallies[bin] = 0;
  __syncthreads();
  start_next_kernel(), await_inputs();
  const int row = blockIdx.x, size = args.slots[row] < 0 ? 0 : (args.positions[row] + 1) / args.stride;
  const uint4* scores = args.scores + i64{row} * args.scores_stride / 4;
  int* out = args.out + i64{row} * args.count;
  if (size <= args.count) {
    for (int i = threadIdx.x; i < args.count; i += THREADS) out[i] = i < size ? i : -1;
    return;
  }
  const bool is_long = size > max(SHORTLIST, 3 * args.count);
  const int length = is_long ? make_shortlist(shared, scores, size, args.count) : 0;
  if (args.count <= length && length <= SHORTLIST)
    list_best(shared, reinterpret_cast<uint4*>(shared.short_scores), shared.short_entries, length, args.count, out);
  else
    list_best(shared, scores, nullptr, size, args.count, out);
}
