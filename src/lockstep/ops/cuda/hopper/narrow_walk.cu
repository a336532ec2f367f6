// Narrow attention of many rows. A CUDA block takes whole tiles in turn, and merges their blocks in registers.
//
// Four more warps feed the team through a ring of stages, and run ahead into the next tile. The team finds each block's
// logits beside the softmax of the block before, which is mostly waiting.
#include <narrow_block.cuh>

constexpr int FEEDERS = 4, STAGES = 5;

struct Shared {
  Stage stages[STAGES];
  Exchange exchange;
  float2 merging[TILE_HEADS];  // What `Softmax::add` returned
  float last_factors[TILE_HEADS];
  Barrier loaded[STAGES], used[STAGES];
};

DEVICE int first_tile(const Args& args) { return args.num_rows * HEAD_TILES - 1 - blockIdx.x; }

// One warp fetches a whole block, so that the feeders' lookups overlap.
template <bool IS_FP4>
DEVICE void feed_block(Shared& shared, Ring<STAGES> ring, const Finder& finder, int block) {
  const int lane = threadIdx.x % 32;
  const int entries[] = {finder.find_entry(block, lane), finder.find_entry(block, 32 + lane)};
  const Finder::Place places[] = {finder.find_place(block, entries[0]), finder.find_place(block, entries[1])};
  const Source& source = finder.source(block);
  int cells[8];
  Scales scales[8];
  UNROLL for (int i = 0; i < 8; i++) {
    cells[i] = __shfl_sync(~0u, finder.cell(block, places[i / 4]), i % 4 * 8 + lane / 4);
    scales[i].load<IS_FP4>(source, cells[i]);
  }
  Stage& stage = shared.stages[ring.stage];
  shared.used[ring.stage].wait(ring.parity ^ 1);
  UNROLL for (int i = 0; i < 8; i++) copy_entry<IS_FP4>(source, stage, 8 * i + lane / 4, cells[i]);
  shared.loaded[ring.stage].arrive_after_copies();
  UNROLL for (int i = 0; i < 8; i++) scales[i].publish<IS_FP4>(stage, 8 * i + lane / 4);
  shared.loaded[ring.stage].arrive();
}

DEVICE void feed(const Args& args, Shared& shared, int feeder) {
  Ring<STAGES> ring;
  int turn = 0;
  for (int index = first_tile(args); index >= 0; index -= gridDim.x) {
    const Tile tile(args, index);
    const Extent extent(tile.position, tile.offset);
    const Finder finder{args, tile, extent};
    for (int block = 0; tile.slot >= 0 && block < extent.num_blocks; block++, turn++, ring.advance()) {
      if (turn % FEEDERS != feeder) continue;
      extent.is_fp4(block) ? feed_block<FP4>(shared, ring, finder, block)
                           : feed_block<false>(shared, ring, finder, block);
    }
  }
  // A thread may not end while its copies are in flight.
  for (int i = 0; i < STAGES; i++, ring.advance()) shared.used[ring.stage].wait(ring.parity ^ 1);
}

// One warp's part of a tile.
template <bool IS_PLAIN>
DEVICE void attend_tile(const Args& args, Shared& shared, Ring<STAGES>& ring, int strip, const Tile& tile,
                        Queries queries) {
  const Extent extent(tile.position, tile.offset);
  Softmax softmax(args.sinks, tile.first_head + own_head());
  Turn turns[8];
  find_query_turns(turns, args, tile.position, strip);
  if (ROTATES) queries.prepare(shared.exchange, strip, args.eps, turns);
  if (!IS_PLAIN) queries.convert_to_float16();

  Terms terms;
  shared.loaded[ring.stage].wait(ring.parity);
  find_terms<false, IS_PLAIN>(terms, shared.stages[ring.stage], strip, queries);
  store_terms(shared.exchange, strip, terms);

  float4 totals[PIECES] = {};
  for (int block = 0; block < extent.num_blocks; block++) {
    const int stage = ring.stage;
    const bool has_next = block + 1 < extent.num_blocks;
    const auto share = [&] {
      shared.merging[own_head()] = softmax.add(find_shares(shared.exchange, args.scale, extent.count_from(block)));
    };
    ring.advance();
    if (has_next) shared.loaded[ring.stage].wait(ring.parity);
    sync_team();
    // Each branch has its own `share`, so that the compiler can interleave it.
    if (!has_next) {
      share();
      shared.last_factors[own_head()] = softmax.last_factor();
    } else if (extent.is_fp4(block + 1)) {
      find_terms<FP4, IS_PLAIN>(terms, shared.stages[ring.stage], strip, queries);
      share();
    } else {
      find_terms<false, IS_PLAIN>(terms, shared.stages[ring.stage], strip, queries);
      share();
    }
    sync_team();

    const float2 factors[] = {shared.merging[piece_head(0)], shared.merging[piece_head(1)]};
    const auto deliver = [&](int piece, uint2 sums) { merge(totals[piece], sums, factors[piece % 2]); };
    if (extent.is_fp4(block))
      sum_values<FP4, IS_PLAIN>(shared.exchange, shared.stages[stage], strip, deliver);
    else
      sum_values<false, IS_PLAIN>(shared.exchange, shared.stages[stage], strip, deliver);
    if (has_next) store_terms(shared.exchange, strip, terms);
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared.used[stage].arrive();
  }

  write_strip(args, tile, strip, totals, shared.last_factors);
}

// Each tile's row and queries are loaded during the tile before.
template <bool IS_PLAIN>
DEVICE void attend(const Args& args, Shared& shared, int strip) {
  Ring<STAGES> ring;
  int index = first_tile(args);
  Tile next_tile(args, index);
  Queries next_queries(args, index, strip);
  while (index >= 0) {
    const Tile tile = next_tile;
    const Queries queries = next_queries;
    index -= gridDim.x;
    next_tile = Tile(args, max(index, 0));
    next_queries = Queries(args, max(index, 0), strip);
    if (tile.slot >= 0) attend_tile<IS_PLAIN>(args, shared, ring, strip, tile, queries);
  }
}

KERNEL(TEAM + 32 * FEEDERS, 1) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < STAGES) shared.loaded[threadIdx.x].init(2 * 32), shared.used[threadIdx.x].init(STRIPS);
  __syncthreads();
  await_inputs();
  start_next_kernel();
  const int warp = warp_index();
  if (warp >= STRIPS) {
    release_registers<88>();
    feed(args, shared, warp - STRIPS);
  } else {
    claim_registers<208>();
    constexpr int LAST = STRIPS - 1;  // Its own copy of the code has the rotations, and the plain channels if any.
    warp == LAST ? attend<(CODED < 512)>(args, shared, LAST) : attend<false>(args, shared, min(warp, LAST - 1));
  }
}
