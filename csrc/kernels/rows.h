// Deriving rows from a step's rows.
#pragma once

#include "runs.h"

namespace lockstep::LEVEL {

inline void run(const ExpandRows& op, Pool&) {
  const Rows& rows = op.rows;
  const Index run_length = op.out.size() / rows.size();
  for (Index row = 0; row < op.out.size(); ++row) {
    const Index source = row / run_length;
    const Index offset = row % run_length;
    if (rows.slots[source] < 0) {
      set_row(op.out, row, -1, 0, 0, 0);
      continue;
    }
    const Index start = std::max<Index>(rows.positions[source] + op.shift, 0);
    set_row(op.out, row, rows.slots[source], start + offset, offset == 0 ? rows.tokens[source] : op.filler, offset);
  }
}

inline void run(const SplitRows& op, Pool&) {
  const Rows& rows = op.rows;
  const Index share = op.own.size();
  const Index block_rows = op.interleaved ? 1 : share / 2;
  const Index last_block = 2 * op.num_ranks - 1;
  pad_rows(op.own, 0);
  std::fill_n(op.sources.data, share, 0);
  for (Index row = 0; row < rows.size(); ++row) {
    const Index block = row / block_rows;
    const Index within = row % block_rows;
    const Index rank = op.interleaved ? block % op.num_ranks : std::min(block, last_block - block);
    const Index place = block / op.num_ranks * block_rows + within;
    op.places[row] = int32_t(rank * share + place);
    if (rank != op.rank) continue;
    const Index offset = std::min<Index>(rows.offsets[row], within);
    set_row(op.own, place, rows.slots[row], rows.positions[row], rows.tokens[row], offset);
    op.sources[place] = int32_t(row);
  }
}

inline void run(const NextTokens& op, Pool&) {
  for (Index row = 0; row < op.rows.size(); ++row) {
    op.out[row] = 0;
    if (op.rows.slots[row] < 0) continue;
    const Index slot = checked(op.rows.slots[row], op.table.tokens.size(), "slot");
    op.out[row] = token_at(op.table, slot, op.rows.positions[row] + 1);
  }
}

}  // namespace lockstep::LEVEL
