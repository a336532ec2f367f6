// Where attention finds the entries of its two sources: a window, and the keys of the whole context.
#pragma once

#include <common.cuh>

// FP8 codes have a power of two for each GROUP channels. With FP4, the keys instead have an e4m3 scale for each 16.
static_assert(GROUP == 64 ? !FP4 : GROUP == 32 && CODED == 512);

struct Source {
  const u16* data;
  const u8 *codes, *scales;
  const int* table;
  int table_stride;
};

// Cells are numbered page by page. Where pages lie PAGE_BYTES apart, those of both sources take equally many numbers.
constexpr u32 MOST_CELLS = PAGE > WINDOW_PAGE ? PAGE : WINDOW_PAGE;
constexpr int PAGE_CELLS = PAGE_BYTES ? MOST_CELLS : PAGE, WINDOW_PAGE_CELLS = PAGE_BYTES ? MOST_CELLS : WINDOW_PAGE;

// Where a cell starts in one of a source's tensors, whose entries have `width` values.
template <class T>
DEVICE const T* locate(const T* part, int cell, int width) {
  if constexpr (PAGE_BYTES == 0) return part + i64{cell} * width;
  return part + u64{u32(cell) / MOST_CELLS} * (PAGE_BYTES / sizeof(T)) + u32(cell) % MOST_CELLS * width;
}
