#pragma once

#include <ptx.cuh>

// Some of the pairs that chose one expert. A *pair* is a row and one of its choices, and its *place* is where it stands
// once pairs are sorted by expert.
struct Tile {
  u64 addresses[4];  // The expert's entry in the address table.
  int2 places;       // The first, and how many. Tiles of none follow all others.
};
