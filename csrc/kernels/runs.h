// The bookkeeping of a step's runs.
#pragma once

namespace lockstep::LEVEL {

inline void set_row(const Rows& rows, Index row, Index slot, Index position, Index token, Index offset) {
  rows.slots[checked(row, rows.size(), "row")] = int32_t(slot);
  rows.positions[row] = int32_t(position);
  rows.tokens[row] = int32_t(token);
  rows.offsets[row] = int32_t(offset);
}

inline void pad_rows(const Rows& rows, Index first) {
  for (Index row = first; row < rows.size(); ++row) set_row(rows, row, -1, 0, 0, 0);
}

inline int32_t& token_at(const SlotTable& table, Index slot, Index position) {
  return table.tokens.at(slot)[checked(position, table.tokens.width(), "position")];
}

inline void run(const LayOut& op, Pool&) {
  const Runs& runs = op.runs;
  int32_t num_rows = 0, num_picks = 0;
  for (Index i = 0; i < runs.size(); ++i) {
    runs.row_starts[i] = num_rows;
    runs.pick_starts[i] = num_picks;
    runs.num_drafts[i] = 0;
    if (runs.slots[i] < 0) continue;
    const Index slot = checked(runs.slots[i], op.table.tokens.size(), "slot"), length = op.table.lengths[slot];
    runs.num_drafts[i] = std::min(runs.depths[i], op.num_proposed[slot]);
    num_picks += runs.samples[i] + runs.num_drafts[i];
    for (Index offset = 0; offset < runs.num_known[i] + runs.num_drafts[i]; ++offset)
      set_row(op.rows, num_rows++, slot, length + offset, token_at(op.table, slot, length + offset), offset);
  }
  pad_rows(op.rows, num_rows);
}

inline void run(const Pick& op, Pool&) {
  const Runs& runs = op.runs;
  Index pick = 0;
  for (Index i = 0; i < runs.size(); ++i) {
    for (Index offset = 0; offset < runs.samples[i] + runs.num_drafts[i]; ++offset, ++pick) {
      const Index row = checked(runs.row_starts[i] + runs.num_known[i] - 1 + offset, op.rows.size(), "row");
      set_row(op.picks, pick, runs.slots[i], op.rows.positions[row], op.rows.tokens[row], offset);
      std::copy_n(op.hidden.at(row), op.out.width(), op.out.at(pick));
    }
  }
  pad_rows(op.picks, pick);
}

inline void run(const Accept& op, Pool&) {
  const Runs& runs = op.runs;
  for (Index i = 0; i < runs.size(); ++i) {
    int32_t accepted = 0;
    if (runs.slots[i] >= 0) {
      const Index slot = checked(runs.slots[i], op.table.tokens.size(), "slot");
      const int32_t first = op.table.lengths[slot] + runs.num_known[i];
      const auto draw = [&] { return op.drawn[checked(runs.pick_starts[i] + accepted, op.drawn.size(), "pick")]; };
      while (accepted < runs.num_drafts[i] && draw() == token_at(op.table, slot, first + accepted)) ++accepted;
      if (runs.samples[i]) token_at(op.table, slot, first + accepted) = draw();
      op.table.lengths[slot] = first + accepted;
    }
    runs.num_accepted[i] = accepted;
    runs.last_rows[i] = runs.row_starts[i] + runs.num_known[i] - 1 + accepted;
  }
}

}  // namespace lockstep::LEVEL
