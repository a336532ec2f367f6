// Narrow attention of few rows. A CUDA block takes every `num_parts`-th block of one tile, most often just one, and
// leaves each block's result for narrow_merge.cu.
#include <narrow_block.cuh>

struct Shared {
  Stage stages[2];
  Exchange exchange;
  Barrier loaded;
};

// Asks L2 for an entry. Being a hint, this may precede `await_inputs`.
DEVICE void prefetch_entry(const Source& source, int cell, bool is_fp4) {
  if (cell < 0) return;
  const int code_bytes = is_fp4 ? CODED / 2 : CODED;
  const int start = threadIdx.x % 4 * 128;
  if (start < code_bytes) prefetch_line(locate(source.codes, cell, code_bytes) + start);
  if (start == 0) prefetch_line(locate(source.scales, cell, is_fp4 ? 32 : CODED / GROUP));
  UNROLL for (int i = 0; i < PLAIN_BYTES; i += 512) {
    if (start + i < PLAIN_BYTES) prefetch_line(locate(source.data, cell, 512 - CODED) + (start + i) / 2);
  }
}

template <bool IS_FP4, bool IS_PLAIN>
DEVICE void attend_block(Exchange& exchange, const Stage& stage, int strip, const Queries& queries, float scale,
                         int count, Partial& partial) {
  Terms terms;
  find_terms<IS_FP4, IS_PLAIN>(terms, stage, strip, queries);
  store_terms(exchange, strip, terms);
  sync_team();
  partial.softmaxes[own_head()] = find_shares(exchange, scale, count);
  sync_team();
  sum_values<IS_FP4, IS_PLAIN>(exchange, stage, strip,
                               [&](int piece, uint2 sums) { partial.pieces[strip][piece][threadIdx.x % 32] = sums; });
}

KERNEL(TEAM, 2) {
  Shared& shared = shared_memory<Shared>();
  const Part part(args);
  const int index = part.tile, first_block = part.first_block, step = part.step;
  const Tile tile(args, index);
  const Extent extent(tile.position, tile.offset);
  if (tile.slot < 0 || first_block >= extent.num_blocks) {
    if (first_block == 0) await_inputs();  // Or else the kernel might end before the one before it.
    return;
  }
  if (threadIdx.x == 0) shared.loaded.init(2 * TEAM);
  sync_team();

  const Finder finder{args, tile, extent};
  const int own_entry = threadIdx.x / 4, strip = warp_index();
  Finder::Place place;
  if (!extent.reads_list(first_block)) {
    place = finder.find_place(first_block, finder.find_entry(first_block, own_entry));
    prefetch_entry(finder.source(first_block), finder.cell(first_block, place), extent.is_fp4(first_block));
  } else if (const int page = 32 * threadIdx.x; page * PAGE * STRIDE <= tile.position) {
    prefetch_line(args.keys.table + i64{tile.slot} * args.keys.table_stride + page);
  }
  Turn turns[8];
  find_query_turns(turns, args, tile.position, strip);
  await_inputs();
  start_next_kernel();

  // The two steps of finding a cell run a block apart, so that neither is waited for.
  const int first_entry = finder.find_entry(first_block, own_entry);
  int next_entry = finder.find_entry(first_block + step, own_entry);
  if (extent.reads_list(first_block)) place = finder.find_place(first_block, first_entry);
  Scales scales;
  const auto fetch = [&](int block, Stage& stage) {
    const Source& source = finder.source(block);
    const int cell = finder.cell(block, place);
    if (extent.is_fp4(block)) {
      scales.load<FP4>(source, cell);
      copy_entry<FP4>(source, stage, own_entry, cell);
    } else {
      scales.load<false>(source, cell);
      copy_entry<false>(source, stage, own_entry, cell);
    }
    shared.loaded.arrive_after_copies();
    place = finder.find_place(block + step, next_entry);
    next_entry = finder.find_entry(block + 2 * step, own_entry);
  };
  fetch(first_block, shared.stages[0]);
  Queries queries(args, index, strip);
  if (ROTATES) queries.prepare(shared.exchange, strip, args.eps, turns);
  if (!is_plain(strip)) queries.convert_to_float16();

  for (int block = first_block, turn = 0; block < extent.num_blocks; block += step, turn ^= 1) {
    Stage& stage = shared.stages[turn];
    extent.is_fp4(block) ? scales.publish<FP4>(stage, own_entry) : scales.publish<false>(stage, own_entry);
    shared.loaded.arrive();
    shared.loaded.wait(turn);  // All threads have also left the other stage.
    if (block + step < extent.num_blocks) fetch(block + step, shared.stages[turn ^ 1]);

    Partial& partial = args.partials[i64{index} * MAX_BLOCKS + block];
    const int count = extent.count_from(block);
    if (is_plain(strip))
      attend_block<false, true>(shared.exchange, stage, strip, queries, args.scale, count, partial);
    else if (extent.is_fp4(block))
      attend_block<FP4, false>(shared.exchange, stage, strip, queries, args.scale, count, partial);
    else
      attend_block<false, false>(shared.exchange, stage, strip, queries, args.scale, count, partial);
  }
}
