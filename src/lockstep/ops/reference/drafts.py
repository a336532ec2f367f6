"""Reference writes of each slot's drafts."""

import torch
from torch import Tensor

from lockstep.ops.types import DraftTable, Rows, SlotTable


def begin_drafts(table: SlotTable, drafts: DraftTable, cursors: Rows) -> None:
    drafts.counts.zero_()
    drafts.matches.zero_()
    drafts.sources.zero_()
    live = cursors.slots >= 0
    lengths = table.lengths[cursors.slots]
    cursors.positions.copy_(lengths * live)
    cursors.tokens.copy_(table.tokens[cursors.slots, cursors.positions] * live)
    cursors.offsets.zero_()


def append_draft(
    table: SlotTable, drafts: DraftTable, cursors: Rows, logprobs: Tensor, confidence_logits: Tensor | None = None
) -> None:
    confidences = logprobs.exp() if confidence_logits is None else confidence_logits.sigmoid()
    for row, slot in enumerate(cursors.slots.tolist()):
        if slot < 0 or drafts.counts[slot] >= drafts.depth:
            continue
        count = int(drafts.counts[slot])
        position = int(table.lengths[slot]) + 1 + count
        table.tokens[slot, position] = cursors.tokens[row]
        drafts.logprobs[slot, count] = logprobs[row]
        drafts.confidences[slot, count] = confidences[row]
        drafts.counts[slot] = count + 1
        cursors.positions[row] = position


def append_lookup(
    table: SlotTable, drafts: DraftTable, slots: Tensor, ends: Tensor, sizes: Tensor, min_match: int, max_match: int
) -> None:
    index = torch.arange(drafts.depth, device=slots.device)
    for slot, end, size in zip(slots.tolist(), ends.tolist(), sizes.tolist(), strict=True):
        if slot < 0 or size < max(min_match, 1):
            continue
        drafts.matches[slot] = size
        length = int(table.lengths[slot])
        count = int(drafts.counts[slot])
        drafted = table.tokens[slot, length + 1 : length + 1 + drafts.depth]
        continuation = table.tokens[slot, end + 1 + index % (length - end)]
        confidences = 1 - 1 / (size + index + 1)

        num_agreed = int((drafted[:count] == continuation[:count]).cumprod(dim=0).sum())
        if num_agreed < count:
            drafter_is_surer = drafts.confidences[slot, num_agreed] > confidences[num_agreed]
            if size < max_match or drafter_is_surer:
                continue
        drafted[num_agreed:] = continuation[num_agreed:]
        drafts.confidences[slot, num_agreed:] = confidences[num_agreed:]
        drafts.sources[slot, num_agreed:] = 1
        drafts.counts[slot] = drafts.depth
