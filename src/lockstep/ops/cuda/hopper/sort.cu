// Sorts pairs by expert and cuts them into tiles, in a cluster of CLUSTER blocks of THREADS >= the experts. Each
// block takes some of the pairs. The order within an expert is left to chance, since a row's result does not depend on
// its column in a product.
#include <scan.cuh>
#include <tile.cuh>

struct Args {
  const int* ids;
  const u64* addresses;
  Tile* tiles;
  int *sources, *places;  // Each place's row, and each pair's place.
  int* num_places;
  int num_pairs, num_chosen, num_experts, tile_rows, max_tiles;
  int early_pairs, num_blocks, block_bytes, early_bytes;
};

struct Shared {
  int counts[THREADS], starts[THREADS];
  u64 warp_sums[32];
  Barrier received;
  int counts_by_block[CLUSTER][THREADS];
};

// The memory bus would be idle until the product starts. So further blocks ask L2 for the first `early_bytes` of each
// block of weights that the first pairs chose.
DEVICE void read_ahead(const Args& args, int index, int count) {
  constexpr int PIECE = 2048;
  if (threadIdx.x == 0) prefetch_bulk(args.addresses, args.num_experts * 32);
  await_inputs();
  const int expert = args.ids[index % args.early_pairs], num_pieces = args.num_blocks * (args.early_bytes / PIECE);
  if (expert < 0) return;
  const u8* data = reinterpret_cast<const u8*>(args.addresses[expert * 4]);
  const int sharers = count / args.early_pairs;
  for (int i = threadIdx.x * sharers + index / args.early_pairs; i < num_pieces; i += THREADS * sharers)
    prefetch_bulk(data + i % args.num_blocks * args.block_bytes + i / args.num_blocks * PIECE, PIECE);
}

// Of this thread's expert: its pairs in the cluster's earlier blocks, and in all.
DEVICE int2 count_in_cluster(Shared& shared) {
  const int own = threadIdx.x, own_count = shared.counts[own];
  if (CLUSTER == 1) return {0, own_count};
  UNROLL for (int block = 0; block < CLUSTER; block++) {
    send_to(block, &shared.counts_by_block[blockIdx.x][own], u32(own_count), shared.received);
  }
  shared.received.wait(0);
  int2 counts = {0, 0};
  UNROLL for (int block = 0; block < CLUSTER; block++) {
    if (block == blockIdx.x) counts.x = counts.y;
    counts.y += shared.counts_by_block[block][own];
  }
  return counts;
}

CLUSTER_KERNEL(THREADS, CLUSTER) {
  Shared& shared = shared_memory<Shared>();
  const int own = threadIdx.x, first_pair = blockIdx.x * THREADS + own;
  start_next_kernel();
  if (blockIdx.x >= CLUSTER) return read_ahead(args, blockIdx.x - CLUSTER, gridDim.x - CLUSTER);
  shared.counts[own] = 0;
  if (CLUSTER > 1) {
    if (own == 0) {
      shared.received.init(1);
      shared.received.arrive_expecting(sizeof shared.counts_by_block);
      fence_async();
    }
    sync_cluster();
  }
  __syncthreads();
  await_inputs();
  u64 addresses[4];
  UNROLL for (int i = 0; i < 4; i++) addresses[i] = args.addresses[min(own, args.num_experts - 1) * 4 + i];
  // Kept, since most steps have no second.
  const int first_expert = first_pair < args.num_pairs ? args.ids[first_pair] : -1;
  _Pragma("unroll 4") for (int pair = first_pair; pair < args.num_pairs; pair += CLUSTER * THREADS) {
    const int expert = pair == first_pair ? first_expert : args.ids[pair];
    if (expert >= 0) atomicAdd(&shared.counts[expert], 1);
  }
  __syncthreads();

  // Pairs are summed in the low half, and tiles in the high half.
  const int2 counts = count_in_cluster(shared);
  const int count = counts.y, num_tiles = (count + args.tile_rows - 1) / args.tile_rows;
  const Scan scan(u64(num_tiles) << 32 | count, shared.warp_sums);
  const u64 before = scan.before;
  shared.starts[own] = int(before) + counts.x;
  if (first_pair == 0) *args.num_places = int(scan.total);
  for (int i = blockIdx.x; i < num_tiles; i += CLUSTER) {
    Tile& tile = args.tiles[(before >> 32) + i];
    UNROLL for (int j = 0; j < 4; j++) tile.addresses[j] = addresses[j];
    tile.places = {int(before) + i * args.tile_rows, min(count - i * args.tile_rows, args.tile_rows)};
  }
  for (int i = (scan.total >> 32) + first_pair; i < args.max_tiles; i += CLUSTER * THREADS) {
    args.tiles[i].places = {0, 0};
  }
  __syncthreads();

  _Pragma("unroll 4") for (int pair = first_pair; pair < args.num_pairs; pair += CLUSTER * THREADS) {
    const int expert = pair == first_pair ? first_expert : args.ids[pair];
    const int place = expert < 0 ? -1 : atomicAdd(&shared.starts[expert], 1);
    args.places[pair] = place;
    if (place >= 0) args.sources[place] = pair / args.num_chosen;
  }
}
