// Finding a kernel's work among a step's rows, whose lengths only the device knows.
#pragma once

#include <scan.cuh>

struct Rows {
  const int *slots, *positions, *offsets;
  int count;

  // Up to TILE_ROWS rows of a run form a tile. The first row may be in the middle of a run.
  DEVICE bool leads_tile(int row) const { return (row == 0 || offsets[row] % TILE_ROWS == 0) && slots[row] >= 0; }

  DEVICE int tile_height(int leader) const {
    const int offset = offsets[leader];
    int least = 1, most = min(TILE_ROWS - offset % TILE_ROWS, count - leader);
    while (least < most) {
      const int height = (least + most + 1) / 2;
      if (offsets[leader + height - 1] == offset + height - 1)
        least = height;
      else
        most = height - 1;
    }
    return least;
  }
};

// Each row has `count_items(row)` items of work, and this numbers them all in order. It lives in shared memory.
struct WorkList {
  int before[THREADS], warp_sums[32];  // Each thread counts the items of a few rows.

  struct Item {
    int row, index;  // The index is within that row.
  };

  static DEVICE int rows_per_thread(int num_rows) { return (num_rows + THREADS - 1) / THREADS; }

  // All threads do this at once, and then meet at a barrier. Returns the number of items.
  template <class Count>
  DEVICE int build(int num_rows, Count count_items) {
    const int first = threadIdx.x * rows_per_thread(num_rows), stop = min(first + rows_per_thread(num_rows), num_rows);
    int own = 0;
    for (int row = first; row < stop; row++) own += count_items(row);
    const Scan<int> scan(own, warp_sums);
    before[threadIdx.x] = scan.before;
    return scan.total;
  }

  template <class Count>
  DEVICE Item find(int number, int num_rows, Count count_items) const {
    int thread = 0;
    UNROLL for (int step = 512; step; step /= 2) {
      if (thread + step < min(num_rows, THREADS) && before[thread + step] <= number) thread += step;
    }
    Item item{thread * rows_per_thread(num_rows), number - before[thread]};
    for (int rows_left = rows_per_thread(num_rows) - 1; rows_left; rows_left--) {
      const int count = count_items(item.row);
      if (item.index < count) break;
      item.row++, item.index -= count;
    }
    return item;
  }
};
