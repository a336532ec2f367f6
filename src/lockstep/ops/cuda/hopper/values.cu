// The second half of a phased step: the softmax and the sums of values, from the logits that attention.cu has left.
//
// A segment's sums are one chain, which cannot be cut without changing bits. But its channels are independent. So a
// *job* is one segment of one tile for one strip of 64 channels. One warpgroup feeds, and two sum: each takes one of a
// thread's two lanes, and leaves the other half of its products empty.
#include <cells.cuh>
#include <scan.cuh>
#include <softmax.cuh>

constexpr int HEAD_TILES = (HEADS + 63) / 64, STRIPS = 8, STAGES = 9;

struct Args {
  Source window, keys;
  const int *slots, *positions;
  const Logits* logits;  // [PHASED_BLOCKS, HEAD_TILES]
  Partial* partials;     // [rows, OCTETS, sides]
  int num_rows;          // At most 32
  float scale;
};

struct Shared {
  u8 values[STAGES][64 * 128];
  Logits logits[STAGES];
  Barrier loaded[STAGES], used[STAGES];
};

struct Job {
  int row, position, segment, head_tile, strip;
  int start, stop;    // Its blocks
  int blocks_before;  // Of earlier rows
};

// The step's jobs. Thread n of each warp knows row n.
struct Jobs {
  int position = 0, num_blocks = 0, num_segments, blocks_through, segments_through;

  DEVICE explicit Jobs(const Args& args) {
    if (const int row = threadIdx.x % 32; row < args.num_rows && args.slots[row] >= 0) {
      position = args.positions[row];
      num_blocks = count_blocks(position);
    }
    num_segments = Cuts(position).count_before(num_blocks);
    blocks_through = Scan<int>::running(num_blocks);
    segments_through = Scan<int>::running(num_segments);
  }

  DEVICE int count() const {
    const int all_segments = __shfl_sync(~0u, segments_through, 31);
    return is_phased(__shfl_sync(~0u, blocks_through, 31)) ? all_segments * HEAD_TILES * STRIPS : 0;
  }

  DEVICE Job operator[](int index) const {
    const int overall = index / (HEAD_TILES * STRIPS);
    const int row = __shfl_sync(~0u, Scan<int>::running(segments_through <= overall), 31);
    const auto of_row = [&](int value) { return __shfl_sync(~0u, value, row); };
    const int segment = overall - of_row(segments_through - num_segments), row_position = of_row(position);
    const Cuts cuts(row_position);
    const int stop = min(cuts.start_of(segment + 1), of_row(num_blocks));
    return {row,
            row_position,
            segment,
            index / STRIPS % HEAD_TILES,
            index % STRIPS,
            cuts.start_of(segment),
            stop,
            of_row(blocks_through - num_blocks)};
  }
};

DEVICE void feed(const Args& args, Shared& shared, Ring<STAGES>& ring, const Job& job) {
  constexpr int AT_ONCE = 8;  // Blocks whose pages are looked up together
  const int first_line = threadIdx.x / 32 * 16, own = threadIdx.x % 32;
  const int* table = args.keys.table + i64{args.slots[job.row]} * args.keys.table_stride;
  for (int first = job.start; first < job.stop; first += AT_ONCE) {
    int cells[AT_ONCE];
    UNROLL for (int n = 0; n < AT_ONCE; n++) {
      const int entry = (first + n) * BLOCK + first_line + own % 16;
      cells[n] = entry < count_entries(job.position) ? table[entry / PAGE] * PAGE_CELLS + entry % PAGE : -1;
    }
    UNROLL for (int n = 0; n < AT_ONCE; n++) {
      if (first + n >= job.stop) break;
      Barrier& loaded = shared.loaded[ring.stage];
      shared.used[ring.stage].wait(ring.parity ^ 1);
      if (threadIdx.x == 0) {
        const Logits& logits = args.logits[(job.blocks_before + first + n) * HEAD_TILES + job.head_tile];
        loaded.arrive_expecting(sizeof logits);
        copy_bulk(&shared.logits[ring.stage], &logits, sizeof logits, loaded);
      }
      UNROLL for (int i = 0; i < 4; i++) {
        const int cell = __shfl_sync(~0u, cells[n], 4 * i + own / 8);
        const int place = swizzled(first_line + 4 * i + own / 8, own % 8);
        const u16* data = locate(args.keys.data, max(cell, 0), WIDTH) + job.strip * 64 + own % 8 * 8;
        copy_async<16>(shared.values[ring.stage] + place, data, cell >= 0);
      }
      loaded.arrive_after_copies();
      ring.advance();
    }
  }
}

// What the softmax makes of one block's logits.
struct Shares {
  u32 operands[4][4];
  float decay;  // Of the sums so far

  DEVICE Shares(const Logits& block, int half, float scale, Softmax& softmax) {
    float logits[32];
    block.read(half, logits);
    u32 shares[16] = {};
    decay = softmax.add(0, logits, scale, shares);
    UNROLL for (int i = 0; i < 16; i++) operands[i / 4][i % 4] = shares[i];
  }
};

// Adds a stage's values to the sums, and calls `meanwhile` as the tensor cores work. That must not branch: no product
// may be in flight across a jump, or ptxas would reuse its operands' registers.
template <class F>
DEVICE void add_block(Shared& shared, int stage, Shares shares, float (&sums)[32], F meanwhile) {
  const bool rescales = __any_sync(~0u, shares.decay != 1);
  UNROLL for (int i = 0; rescales && i < 16; i++) sums[i / 2 * 4 + i % 2] *= shares.decay;
  pin(shares.operands), pin(sums), mma_fence();
  const u64 values = describe(shared.values[stage]);
  UNROLL for (int k = 0; k < 4; k++) mma_bf16<1>(sums, shares.operands[k], values + 128 * k, true);
  mma_commit();
  meanwhile();
  mma_wait<0>(), pin(sums), pin(shares.operands);
  if (threadIdx.x % 32 == 0) shared.used[stage].arrive();
}

DEVICE void sum(const Args& args, Shared& shared, Ring<STAGES>& ring, const Job& job, int half) {
  Softmax softmax;
  float sums[32] = {};
  shared.loaded[ring.stage].wait(ring.parity);
  Shares shares(shared.logits[ring.stage], half, args.scale, softmax);
  for (int block = job.start + 1; block < job.stop; block++) {
    const int stage = ring.stage;
    ring.advance();
    shared.loaded[ring.stage].wait(ring.parity);
    add_block(shared, stage, shares, sums, [&] {
      shares = Shares(shared.logits[ring.stage], half, args.scale, softmax);
      pin(shares.operands);
    });
  }
  add_block(shared, ring.stage, shares, sums, [] {});
  ring.advance();

  const float2 total = softmax.close(0);
  const int octet = job.head_tile * 8 + own_lane(half) / 8, own = threadIdx.x % 32;
  if (octet >= OCTETS) return;
  Partial& partial = args.partials[2 * (job.row * OCTETS + octet) + job.strip / 4];
  UNROLL for (int i = 0; i < 2; i++) partial.means[job.segment][job.strip % 4 * 2 + i][own] =
      mean_piece(sums, 0, i, total.y);
  if (job.strip % 4 == 0) partial.weights[job.segment][own / 4] = total.x;
}

KERNEL(THREADS, 1) {
  start_next_kernel();
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < STAGES) {
    shared.loaded[threadIdx.x].init(128 + 1), shared.used[threadIdx.x].init(8);
    fence_async();
  }
  const Jobs jobs(args);
  const int num_jobs = jobs.count();
  __syncthreads();
  await_inputs();
  Ring<STAGES> ring;
  const int warpgroup = warp_index() / 4;
  if (warpgroup == 0) {
    for (int index = blockIdx.x; index < num_jobs; index += gridDim.x) feed(args, shared, ring, jobs[index]);
  } else {
    for (int index = blockIdx.x; index < num_jobs; index += gridDim.x)
      sum(args, shared, ring, jobs[index], warpgroup - 1);
  }
}
