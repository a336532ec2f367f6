// Writing each slot's drafts.
#pragma once

#include "runs.h"

namespace lockstep::LEVEL {

inline void run(const BeginDrafts& op, Pool&) {
  const DraftTable& drafts = op.drafts;
  for (Index slot = 0; slot < drafts.counts.size(); ++slot) {
    drafts.counts[slot] = 0;
    drafts.matches[slot] = 0;
    std::fill_n(drafts.sources.at(slot), drafts.depth(), 0);
  }
  for (Index row = 0; row < op.cursors.size(); ++row) {
    const Index slot = op.cursors.slots[row];
    if (slot < 0) {
      set_row(op.cursors, row, -1, 0, 0, 0);
      continue;
    }
    const Index length = op.table.lengths[checked(slot, op.table.tokens.size(), "slot")];
    set_row(op.cursors, row, slot, length, token_at(op.table, slot, length), 0);
  }
}

inline void run(const AppendDraft& op, Pool&) {
  const DraftTable& drafts = op.drafts;
  for (Index row = 0; row < op.cursors.size(); ++row) {
    if (op.cursors.slots[row] < 0) continue;
    const Index slot = checked(op.cursors.slots[row], drafts.counts.size(), "slot");
    const int32_t count = drafts.counts[slot];
    if (count >= drafts.depth()) continue;
    const int32_t position = op.table.lengths[slot] + 1 + count;
    token_at(op.table, slot, position) = op.cursors.tokens[row];
    drafts.logprobs.at(slot)[count] = op.logprobs[row];
    drafts.confidences.at(slot)[count] =
        op.confidence_logits ? 1 / (1 + std::exp(-op.confidence_logits[row])) : std::exp(op.logprobs[row]);
    drafts.counts[slot] = count + 1;
    op.cursors.positions[row] = position;
  }
}

inline void run(const AppendLookup& op, Pool&) {
  const DraftTable& drafts = op.drafts;
  for (Index row = 0; row < op.slots.size(); ++row) {
    const Index size = op.sizes[row];
    if (op.slots[row] < 0 || size < std::max<Index>(op.min_match, 1)) continue;
    const Index slot = checked(op.slots[row], drafts.counts.size(), "slot");
    const Index length = op.table.lengths[slot];
    const Index end = checked(op.ends[row], length, "match");
    const auto continuation = [&](Index i) { return token_at(op.table, slot, end + 1 + i % (length - end)); };
    const auto draft = [&](Index i) -> int32_t& { return token_at(op.table, slot, length + 1 + i); };
    const auto confidence = [&](Index i) { return float(1 - 1.0 / double(size + i + 1)); };
    drafts.matches[slot] = int32_t(size);

    const Index count = std::min<Index>(drafts.counts[slot], drafts.depth());
    Index num_agreed = 0;
    while (num_agreed < count && draft(num_agreed) == continuation(num_agreed)) ++num_agreed;
    if (num_agreed < count) {
      const bool drafter_is_surer = drafts.confidences.at(slot)[num_agreed] > confidence(num_agreed);
      if (size < op.max_match || drafter_is_surer) continue;
    }
    for (Index i = num_agreed; i < drafts.depth(); ++i) {
      draft(i) = continuation(i);
      drafts.confidences.at(slot)[i] = confidence(i);
      drafts.sources.at(slot)[i] = 1;
    }
    drafts.counts[slot] = int32_t(drafts.depth());
  }
}

}  // namespace lockstep::LEVEL
