// Grouped-query attention. grouped.py explains the constants.
//
// A tile is 128 *lanes*, each one head of one row, that share a KV head. One warpgroup *feeds*: it finds the work, and
// loads its blocks of keys and values into two stages of shared memory. Two more *attend*, each for 64 lanes. They take
// the tensor cores in turn, so that one's products run beside the other's softmax.
//
// The rows and the page tables are read before `await_inputs`, as in attention.cu.
#include <grouped.cuh>
#include <work.cuh>

constexpr int KV_HEADS = HEADS / GROUP;
constexpr int STRIP_BYTES = BLOCK * 128;  // A strip is 64 channels of a block's entries, or of a tile's lanes.
// A lane's top follows only logits that pass it by this much, so that sums are seldom rescaled.
constexpr float SLACK = 8;

struct Source {
  const u8* data;
  const int* table;
  int table_stride;
};

struct Args {
  TensorMap key_map, value_map;  // [pages, entries, bytes]
  Source keys, values;
  Rows rows;
  const u16* q;
  u16* out;
  Partials partials;
  u32* jobs_taken;                       // Zero between kernels
  int q_row, q_head, out_row, out_head;  // Strides
  float scale;                           // Of logits to base 2
};

// A tile and its blocks: one segment's if SPREAD, or else all. A job of no rows ends the work.
struct alignas(16) Job {
  int row, height, kv_head, position;  // The position is that of the first row.
  int segment, first_block, stop_block;

  DEVICE int row_of(int lane) const { return row + lane / GROUP; }
  DEVICE int head_of(int lane) const { return kv_head * GROUP + lane % GROUP; }
  DEVICE bool has(int lane) const { return lane < height * GROUP; }
};

// Two stages of keys or of values. The n-th block that is fed, its *turn*, has stage n % 2.
struct Stages {
  Barrier loaded[2], used[2];

  DEVICE void await_loaded(int turn) { loaded[turn & 1].wait(turn >> 1 & 1); }
  DEVICE void await_used(int turn) { used[turn & 1].wait(turn >> 1 & 1); }
  DEVICE void release(int turn) {
    if (threadIdx.x % 32 == 0) used[turn & 1].arrive();
  }
};

using Strips = u8[2][STRIP_BYTES];

struct Shared {
  Strips keys[2], values[2], queries;
  float4 totals[SPREAD ? 1 : 16][256];  // Each attending thread's sums over the job's earlier segments
  Job job;
  Stages key_stages, value_stages;
  Barrier job_loaded, may_multiply[2];
  int next_job[2];
  WorkList work;
};

// Feeding. Each warp fills 32 lines of both strips, two at a time.

DEVICE int own_line(int i) { return threadIdx.x / 32 * 32 + 2 * i + threadIdx.x % 32 / 16; }
DEVICE u8* own_chunk(Strips& strips, int i) {
  return strips[threadIdx.x / 8 % 2] + swizzled(own_line(i), threadIdx.x % 8);
}

// The next block to feed. Thread n looks up the pages of line n.
struct Cursor {
  Job job;
  int block, key_page, value_page;

  DEVICE u32 own_entry() const { return min(block * BLOCK + int(threadIdx.x), job.position + job.height - 1); }

  DEVICE void look_up(const Args& args) {
    if (!job.height) return;
    const i64 slot = args.rows.slots[job.row];
    key_page = args.keys.table[slot * args.keys.table_stride + own_entry() / PAGE];
    value_page = args.values.table[slot * args.values.table_stride + own_entry() / PAGE];
  }
};

// One block of a source.
struct Lines {
  const Source& source;
  const TensorMap& map;
  int kv_head, page, within;  // Of this thread's line

  // This thread's 16 bytes of its i-th line. The whole warp calls it.
  DEVICE const u8* chunk(int i) const {
    constexpr u64 ENTRY_BYTES = KV_HEADS * WIDTH * 2, PAGE_PITCH = PAGE_BYTES ? PAGE_BYTES : PAGE * ENTRY_BYTES;
    const u64 start = __shfl_sync(~0u, u32(page) * PAGE_PITCH + u32(within) * ENTRY_BYTES, own_line(i) % 32);
    return source.data + start + kv_head * WIDTH * 2 + threadIdx.x % 16 * 16;
  }
};

// A share of 0 does not hide a value that is NaN or infinite. So in lines that only some rows see, such a value becomes
// 0 and its key becomes NaN. Returns a bit for each of this thread's chunks of which that holds.
DEVICE u32 find_faults(const Lines& values, int first_line, int stop_line) {
  u32 faults = 0;
  _Pragma("unroll 4") for (int i = 0; i < 16; i++) {
    const uint4* chunk = reinterpret_cast<const uint4*>(values.chunk(i));
    const uint4 pairs = first_line <= own_line(i) && own_line(i) < stop_line ? *chunk : uint4{};
    const auto carries = [](u32 pair) { return (pair & 0x7F807F80) + 0x00800080; };
    if ((carries(pairs.x) | carries(pairs.y) | carries(pairs.z) | carries(pairs.w)) & 0x80008000) faults |= 1 << i;
  }
  return faults;
}

// A whole block by the copy engine, in boxes of BOX_LINES lines of one strip.
DEVICE void load_boxes(const Lines& lines, Strips& strips, Barrier& loaded) {
  if (threadIdx.x % 32 == 0) loaded.arrive_expecting(32 * WIDTH * 2);
  __syncwarp();
  if (const int strip = threadIdx.x % BOX_LINES; strip < 2) {
    u8* box = strips[strip] + (threadIdx.x - strip) * 128;
    load_box(box, lines.map, lines.kv_head * WIDTH * 2 + strip * 128, lines.within - strip, lines.page, loaded);
  }
  loaded.arrive();
}

// Lines from `stop_line` on become zeros, and faulty chunks become `filler`.
DEVICE void load_chunks(const Lines& lines, Strips& strips, Barrier& loaded, int stop_line, u32 faults, u32 filler) {
  _Pragma("unroll 4") for (int i = 0; i < 16; i++) {
    const u8* chunk = lines.chunk(i);
    if (faults >> i & 1)
      *reinterpret_cast<uint4*>(own_chunk(strips, i)) = {filler, filler, filler, filler};
    else
      copy_async<16>(own_chunk(strips, i), chunk, own_line(i) < stop_line);
  }
  if (faults) fence_async();
  __syncwarp();
  loaded.arrive_after_copies();
  if (threadIdx.x % 32 == 0) loaded.arrive();
}

DEVICE void load_block(const Args& args, Shared& shared, const Cursor& at, int turn) {
  const int within = at.own_entry() % PAGE, stage = turn & 1;
  const Lines keys{args.keys, args.key_map, at.job.kv_head, at.key_page, within};
  const Lines values{args.values, args.value_map, at.job.kv_head, at.value_page, within};
  const int seen_by_all = at.job.position + 1 - at.block * BLOCK, stop_line = seen_by_all + at.job.height - 1;
  const bool in_boxes = BOX_LINES >= 8 && seen_by_all >= 32 * warp_index() + 32;  // Each warp chooses.
  const u32 faults = at.job.height > 1 && seen_by_all < BLOCK ? find_faults(values, seen_by_all, stop_line) : 0;
  const auto load = [&](const Lines& lines, Stages& stages, Strips& strips, u32 filler) {
    stages.await_used(turn - 2);
    if (in_boxes)
      load_boxes(lines, strips, stages.loaded[stage]);
    else
      load_chunks(lines, strips, stages.loaded[stage], stop_line, faults, filler);
  };
  load(keys, shared.key_stages, shared.keys[stage], 0x7FC07FC0);
  load(values, shared.value_stages, shared.values[stage], 0);
}

// This waits until the job before has used its last keys, and with them its queries.
DEVICE void announce(const Args& args, Shared& shared, const Job& job, int turn) {
  shared.key_stages.await_used(turn - 1);
  _Pragma("unroll 1") for (int i = 0; i < 16 && job.has(own_line(i)); i++) {
    const u16* q = args.q + i64{job.row_of(own_line(i))} * args.q_row + job.head_of(own_line(i)) * args.q_head;
    copy_async<16>(own_chunk(shared.queries, i), q + threadIdx.x % 16 * 8);
  }
  shared.job_loaded.arrive_after_copies();
  if (threadIdx.x == 0) shared.job = job, shared.job_loaded.arrive();
}

// Of one KV head.
DEVICE int count_jobs(const Rows& rows, int row) {
  if (!rows.leads_tile(row)) return 0;
  return SPREAD ? count_segments(rows.positions[row] + rows.tile_height(row) - 1) : 1;
}

// The last come first, since they are the longest. A prompt's tiles go head by head, so that L2 holds what they share.
DEVICE Job find_job(const Rows& rows, const WorkList& work, u32 number, u32 jobs_per_head) {
  const bool by_head = !SPREAD && 4 * jobs_per_head < rows.count;
  const int kv_head = by_head ? number / jobs_per_head : number % KV_HEADS;
  const int from_last = by_head ? number % jobs_per_head : number / KV_HEADS;
  const auto [row, segment] =
      work.find(jobs_per_head - 1 - from_last, rows.count, [&](int row) { return count_jobs(rows, row); });
  const int height = rows.tile_height(row), position = rows.positions[row];
  const int num_blocks = (position + height - 1) / BLOCK + 1;
  const int stop_block = SPREAD ? min(first_block(segment + 1), num_blocks) : num_blocks;
  return {row, height, kv_head, position, segment, first_block(segment), stop_block};
}

// Segments are about equally long, and are dealt out back and forth. Whole tiles are taken from a queue.
DEVICE int next_job_number(const Args& args, Shared& shared, int round, int num_jobs) {
  if constexpr (SPREAD) return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if (threadIdx.x == 0) shared.next_job[round % 2] = gridDim.x + atomicInc(args.jobs_taken, num_jobs - 1);
  sync_threads(1, 128);
  return shared.next_job[round % 2];
}

DEVICE void feed(const Args& args, Shared& shared, int jobs_per_head) {
  const int num_jobs = jobs_per_head * KV_HEADS;
  Cursor next;
  const auto start_job = [&](int number) {
    next.job = number < num_jobs ? find_job(args.rows, shared.work, number, jobs_per_head) : Job{};
    next.block = next.job.first_block;
  };
  start_job(blockIdx.x);
  next.look_up(args);
  await_inputs(), start_next_kernel();
  int turn = 0;
  for (int round = 0; next.job.height; turn++) {
    const Cursor at = next;
    if (turn == 0) announce(args, shared, at.job, turn);
    load_block(args, shared, at, turn);
    if (++next.block == at.job.stop_block) start_job(next_job_number(args, shared, ++round, num_jobs));
    next.look_up(args);
    if (turn > 0 && at.block == at.job.first_block) announce(args, shared, at.job, turn);
  }
  announce(args, shared, {}, turn);
  shared.value_stages.await_used(turn - 1);
}

// Attending. A thread has results for two lanes, its *halves*.

DEVICE int own_lane(int half) { return (threadIdx.x - 128) / 32 * 16 + half * 8 + threadIdx.x % 32 / 4; }

struct Attender {
  const Args& args;
  Shared& shared;
  const Job job;
  const int side;  // Which of the two warpgroups
  float logits[64], sums[64];
  u32 shares[8][4];
  Softmax open[2], total[2];  // Of the current segment, with only this thread's part of the mass; of those before it

  DEVICE void start_logits(int turn) {
    const u64 queries = describe(shared.queries[0] + side * 64 * 128), keys = describe(shared.keys[turn & 1]);
    mma_fence();
    UNROLL for (int k = 0; k < WIDTH / 16; k++) {
      const int step = k / 4 * STRIP_BYTES / 16 + k % 4 * 2;
      mma_bf16(logits, queries + step, keys + step, k > 0);
    }
    mma_commit();
  }

  DEVICE void start_sums(int turn, bool opens_segment) {
    const u64 values = describe(shared.values[turn & 1], STRIP_BYTES);
    shared.value_stages.await_loaded(turn);
    mma_fence();
    UNROLL for (int k = 0; k < BLOCK / 16; k++) mma_bf16<1>(sums, shares[k], values + 128 * k, k > 0 || !opens_segment);
    mma_commit();
  }

  // Turns a block's logits into shares, in place. `decays` are for the sums so far.
  DEVICE void weigh(int block, float (&decays)[2]) {
    const int seen_by_all = job.position + 1 - block * BLOCK;
    if (__any_sync(~0u, seen_by_all < BLOCK)) {
      UNROLL for (int i = 0; i < 64; i++) {
        const int limit = seen_by_all + own_lane(i / 2 % 2) / GROUP - threadIdx.x % 4 * 2;
        if (i / 4 * 8 + i % 2 >= limit) logits[i] = __uint_as_float(0xFF800000);
      }
    }
    float tops[2];
    UNROLL for (int half = 0; half < 2; half++) {
      float even = logits[2 * half], odd = logits[2 * half + 1];
      UNROLL for (int j = 1; j < 16; j++) even = fmaxf(even, logits[4 * j + 2 * half]),
                                          odd = fmaxf(odd, logits[4 * j + 2 * half + 1]);
      tops[half] = fmaxf(even, odd);
    }
    UNROLL for (int i = 0; i < 4; i++) tops[i % 2] = fmaxf(tops[i % 2], __shfl_xor_sync(~0u, tops[i % 2], 1 + i / 2));
    UNROLL for (int half = 0; half < 2; half++) {
      const float largest = tops[half] * args.scale, top = largest > open[half].top + SLACK ? largest : open[half].top;
      float mass = 0;
      UNROLL for (int j = 0; j < 16; j++) {
        float* two = &logits[4 * j + 2 * half];
        two[0] = power_of_two(fmaf(two[0], args.scale, -top)), two[1] = power_of_two(fmaf(two[1], args.scale, -top));
        mass += two[0] + two[1];
      }
      decays[half] = power_of_two(open[half].top - top);
      open[half] = {top, fmaf(open[half].mass, decays[half], mass)};
    }
  }

  DEVICE void round_shares() {
    UNROLL for (int i = 0; i < 32; i++) shares[i / 4][i % 4] = to_bfloat16s(logits[2 * i], logits[2 * i + 1]);
    UNROLL for (int k = 0; k < 8; k++) pin(shares[k]);
    pin(sums);
  }

  DEVICE void close_segment(Softmax (&closed)[2]) {
    UNROLL for (int half = 0; half < 2; half++) {
      closed[half] = open[half], open[half] = {};
      UNROLL for (int bit = 1; bit < 4; bit *= 2) closed[half].mass += __shfl_xor_sync(~0u, closed[half].mass, bit);
    }
  }

  // Hands `take` each four of the sums over all segments so far, of which the `closed` one has its own in registers.
  template <class Take>
  DEVICE void merge_segment(const Softmax (&closed)[2], bool is_first, Take take) {
    const Merge upper(total[0], closed[0]), lower(total[1], closed[1]);
    UNROLL for (int j = 0; j < 16; j++) {
      const float4 old = is_first ? float4{} : shared.totals[j][threadIdx.x - 128];
      const float* own = &sums[4 * j];
      take(j, float4{upper(old.x, own[0]), upper(old.y, own[1]), lower(old.z, own[2]), lower(old.w, own[3])});
    }
  }

  DEVICE void write_partials(const Softmax (&closed)[2]) {
    UNROLL for (int half = 0; half < 2; half++) {
      const int lane = own_lane(half);
      if (!job.has(lane)) continue;
      const i64 cell = (i64{job.row_of(lane)} * HEADS + job.head_of(lane)) * MAX_SEGMENTS + job.segment;
      float2* pairs = reinterpret_cast<float2*>(args.partials.sums + cell * WIDTH) + threadIdx.x % 4;
      UNROLL for (int j = 0; j < 16; j++) pairs[4 * j] = {sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
      args.partials.softmaxes[cell] = closed[half];
    }
  }

  DEVICE void write_result(const Softmax (&closed)[2], bool is_first) {
    u16* outs[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const int lane = own_lane(half);
      outs[half] = args.out + i64{job.row_of(lane)} * args.out_row + job.head_of(lane) * args.out_head;
      outs[half] += threadIdx.x % 4 * 2;
    }
    merge_segment(closed, is_first, [&](int j, float4 four) {
      store_if<4>(job.has(own_lane(0)), outs[0] + 8 * j, finished(four.x, four.y, total[0]));
      store_if<4>(job.has(own_lane(1)), outs[1] + 8 * j, finished(four.z, four.w, total[1]));
    });
  }

  // A block's softmax runs while the tensor cores sum the values of the block before it.
  DEVICE void run(int turn, u32& parity) {
    const bool alternates = __any_sync(~0u, job.has(64));
    Softmax closed[2];
    float decays[2];
    shared.key_stages.await_loaded(turn);
    start_logits(turn);
    mma_wait<0>(), pin(logits);
    shared.key_stages.release(turn);
    weigh(job.first_block, decays);
    round_shares();

    int segment = 0, segment_stop = 1;
    bool opens_segment = true;
    for (int block = job.first_block + 1; __any_sync(~0u, block < job.stop_block); block++, turn++) {
      shared.key_stages.await_loaded(turn + 1);
      if (alternates) shared.may_multiply[side].wait(parity), parity ^= 1;
      start_logits(turn + 1);
      start_sums(turn, opens_segment);
      if (alternates && threadIdx.x % 32 == 0) shared.may_multiply[side ^ 1].arrive();
      opens_segment = !SPREAD && __any_sync(~0u, block == segment_stop);
      if (opens_segment) close_segment(closed);
      mma_wait<1>(), pin(logits);
      shared.key_stages.release(turn + 1);
      weigh(block, decays);
      pin(logits);
      shared.value_stages.await_loaded(turn);  // Long since true, but ptxas will not move the next wait above it.
      mma_wait<0>(), pin(sums);
      shared.value_stages.release(turn);
      if (opens_segment) {
        merge_segment(closed, segment == 0, [&](int j, float4 four) { shared.totals[j][threadIdx.x - 128] = four; });
        segment_stop = first_block(++segment + 1);
      } else if (__any_sync(~0u, decays[0] != 1 || decays[1] != 1)) {
        UNROLL for (int i = 0; i < 64; i++) sums[i] *= decays[i / 2 % 2];
      }
      round_shares();
    }
    start_sums(turn, opens_segment);
    close_segment(closed);
    mma_wait<0>(), pin(sums);
    shared.value_stages.release(turn);
    if constexpr (SPREAD)
      write_partials(closed);
    else
      write_result(closed, segment == 0);
  }
};

DEVICE void attend(const Args& args, Shared& shared, int side) {
  u32 parity = side ^ 1;  // The first side starts.
  for (int round = 0, turn = 0;; round++) {
    shared.job_loaded.wait(round & 1);
    const Job job = shared.job;
    if (__any_sync(~0u, !job.height)) return;
    const int stop_turn = turn + job.stop_block - job.first_block;
    if (__any_sync(~0u, job.has(64 * side))) {
      Attender{args, shared, job, side}.run(turn, parity);
      turn = stop_turn;
    }
    for (; turn < stop_turn; turn++) {  // A side without lanes only passes the stages on.
      shared.key_stages.await_loaded(turn), __syncwarp(), shared.key_stages.release(turn);
      shared.value_stages.await_loaded(turn), __syncwarp(), shared.value_stages.release(turn);
    }
  }
}

KERNEL(THREADS, 1) {
  Shared& shared = shared_memory<Shared>();
  if (const int i = threadIdx.x; i < 2) {
    shared.key_stages.loaded[i].init(128 + 4), shared.key_stages.used[i].init(8);
    shared.value_stages.loaded[i].init(128 + 4), shared.value_stages.used[i].init(8);
    shared.may_multiply[i].init(4);
    if (i == 0) shared.job_loaded.init(128 + 1);
  }
  const int jobs_per_head = shared.work.build(args.rows.count, [&](int row) { return count_jobs(args.rows, row); });
  __syncthreads();
  const int warpgroup = warp_index() / 4;
  if (warpgroup == 0) {
    release_registers<72>();
    feed(args, shared, jobs_per_head);
  } else {
    claim_registers<216>();
    attend(args, shared, warpgroup - 1);
  }
}
