// Narrow attention on other NVIDIA cards, which have room for one block of entries. narrow.py explains the constants.
//
// If SPREAD, a CUDA block takes every `num_parts`-th block of one tile, and leaves each result for narrow_merge.cu.
// Otherwise it takes the whole tile, and merges its blocks in registers.
#include <narrow_block.cuh>

struct Shared {
  Stage stage;
  Exchange exchange;
  float2 merging[TILE_HEADS];  // What `Softmax::add` returned
  float last_factors[TILE_HEADS];
  Barrier loaded;
};

// Four threads load each entry. They arrive twice: when its codes have landed, and when its scales are in place.
template <bool IS_FP4>
DEVICE void fetch_entry(Shared& shared, const Source& source, int cell) {
  Scales scales;
  scales.load<IS_FP4>(source, cell);
  copy_entry<IS_FP4>(source, shared.stage, threadIdx.x / 4, cell);
  shared.loaded.arrive_after_copies();
  scales.publish<IS_FP4>(shared.stage, threadIdx.x / 4);
  shared.loaded.arrive();
}

// A thread's part of the tile, over the blocks so far.
struct Totals {
  Softmax softmax;
  float4 pieces[PIECES] = {};
};

template <bool IS_FP4, bool IS_PLAIN>
DEVICE void attend_block(Shared& shared, int strip, const Queries& queries, float scale, int count, Partial* partial,
                         Totals& totals) {
  Terms terms;
  find_terms<IS_FP4, IS_PLAIN>(terms, shared.stage, strip, queries);
  store_terms(shared.exchange, strip, terms);
  sync_team();
  const float2 softmax = find_shares(shared.exchange, scale, count);
  if constexpr (SPREAD)
    partial->softmaxes[own_head()] = softmax;
  else
    shared.merging[own_head()] = totals.softmax.add(softmax);
  sync_team();
  sum_values<IS_FP4, IS_PLAIN>(shared.exchange, shared.stage, strip, [&](int piece, uint2 sums) {
    if constexpr (SPREAD)
      partial->pieces[strip][piece][threadIdx.x % 32] = sums;
    else
      merge(totals.pieces[piece], sums, shared.merging[piece_head(piece)]);
  });
}

KERNEL(TEAM, 1) {
  Shared& shared = shared_memory<Shared>();
  const Part part(args);
  const int index = part.tile, first_block = part.first_block, step = part.step;
  const Tile tile(args, index);
  const Extent extent(tile.position, tile.offset);
  if (tile.slot < 0 || first_block >= extent.num_blocks) return;
  if (threadIdx.x == 0) shared.loaded.init(2 * TEAM);
  sync_team();

  // The two steps of finding a cell run a block apart, so that neither is waited for.
  const Finder finder{args, tile, extent};
  const int own_entry = threadIdx.x / 4, strip = warp_index();
  Finder::Place place = finder.find_place(first_block, finder.find_entry(first_block, own_entry));
  int next_entry = finder.find_entry(first_block + step, own_entry);
  const auto fetch = [&](int block) {
    const Source& source = finder.source(block);
    const int cell = finder.cell(block, place);
    extent.is_fp4(block) ? fetch_entry<FP4>(shared, source, cell) : fetch_entry<false>(shared, source, cell);
    place = finder.find_place(block + step, next_entry);
    next_entry = finder.find_entry(block + 2 * step, own_entry);
  };
  Queries queries(args, index, strip);
  fetch(first_block);
  Turn turns[8];
  find_query_turns(turns, args, tile.position, strip);
  if (ROTATES) queries.prepare(shared.exchange, strip, args.eps, turns);
  if (!is_plain(strip)) queries.convert_to_float16();

  Totals totals{Softmax(args.sinks, tile.first_head + own_head())};
  for (int block = first_block, turn = 0; block < extent.num_blocks; block += step, turn ^= 1) {
    shared.loaded.poll(turn);
    Partial* partial = SPREAD ? args.partials + i64{index} * MAX_BLOCKS + block : nullptr;
    const int count = extent.count_from(block);
    if (is_plain(strip))
      attend_block<false, true>(shared, strip, queries, args.scale, count, partial, totals);
    else if (extent.is_fp4(block))
      attend_block<FP4, false>(shared, strip, queries, args.scale, count, partial, totals);
    else
      attend_block<false, false>(shared, strip, queries, args.scale, count, partial, totals);
    sync_team();  // All threads have left the stage.
    if (block + step < extent.num_blocks) fetch(block + step);
  }
  if constexpr (!SPREAD) {
    shared.last_factors[own_head()] = totals.softmax.last_factor();
    sync_team();
    write_strip(args, tile, strip, totals.pieces, shared.last_factors);
  }
}
