"""Calls of the ops that no benchmark times, for the tests that compile every kernel."""

import torch

from lockstep.ops.cuda import exchange, hand_over
from lockstep.ops.mailbox import DeviceShare, Mailbox, SharedLayer
from lockstep.ops.types import Draws, Rows, RowSplit, Runs, Surveyed
from lockstep.runner.batch import view_as_draft_table
from lockstep.runner.slots import Slots
from lockstep.speculation.proposals import Proposals

HIDDEN = 7168
NUM_SLOTS = 256
DEPTH = 7
NUM_EXPERTS = 256
NUM_CHOSEN = 8


def call_small_kernels(inputs):
    """`inputs` are the benchmark's."""
    _call_copies(inputs)
    _call_bookkeeping(inputs)
    _call_exchange(inputs)
    _call_hand_over(inputs)


def _call_copies(inputs):
    ops = inputs.ops
    index = inputs.full(0, inputs.num_rows)
    narrow = inputs.per_row(HIDDEN)
    streams = inputs.per_row(4, HIDDEN, dtype=torch.float32)
    for first_token in (None, 1024):
        ops.embed(inputs.matrices(1, "dense", 1024, HIDDEN)[0], index, streams[:, 0], 1.0, first_token)
    ops.add_up(inputs.floats(8, narrow.numel()), narrow.view(-1))
    ops.hyper_mean(streams, narrow)
    ops.hyper_mean(streams, streams[:, 0], inputs.per_row(4, dtype=torch.float32))
    ops.add(streams, streams)
    ops.copy(streams[:, 0], narrow, sources=index)
    ops.copy(narrow, streams[:, 0], sources=index, targets=index)
    # As the ranks' logits are joined: the strides follow the number of rows.
    parts = inputs.floats(3, inputs.num_rows, 1001, dtype=torch.float32)
    ops.copy(parts.transpose(0, 1), inputs.per_row(3, 1001, dtype=torch.float32))


def _call_bookkeeping(inputs):
    ops = inputs.ops
    index = inputs.full(0, inputs.num_rows)
    floats = inputs.per_row(dtype=torch.float32)
    rows = Rows(index, index, index, index)
    table = Slots(NUM_SLOTS, 64, 1024, ops.device).table
    drafts = view_as_draft_table(inputs.full(0, Proposals.buffer_size(NUM_SLOTS, DEPTH)), NUM_SLOTS, DEPTH)
    runs = Runs(*[inputs.full(0, NUM_SLOTS)] * 9)
    ops.lay_out(runs, table, drafts.counts, rows)
    ops.pick(runs, rows, inputs.per_row(HIDDEN), rows, inputs.per_row(HIDDEN))
    ops.accept(runs, table, index)
    ops.expand_rows(rows, rows, shift=-1)
    for interleaved in (False, True):
        ops.split_rows(
            rows, RowSplit(rank=1, num_ranks=2, interleaved=interleaved, rows=rows, sources=index, places=index)
        )
    surveys = inputs.full(0, 4 * inputs.num_rows * 8).view(4, inputs.num_rows, 1, 8)
    for surveyed in (Surveyed(256, 1024, table, rows, given=index), Surveyed(256, 1024, given=index)):
        ops.survey(inputs.per_row(256, dtype=torch.float32), surveyed, surveys[0])
    ops.conclude(surveys, Draws(index, floats, floats))
    ops.next_tokens(table, rows, index)
    ops.begin_drafts(table, drafts, rows)
    ops.append_draft(table, drafts, rows, floats)
    ops.append_draft(table, drafts, rows, floats, floats)
    ops.append_lookup(table, drafts, index, index, index, 2, 12)


def _call_exchange(inputs):
    num_ranks = 8
    inboxes = exchange.Inboxes(inputs.full(0, num_ranks, dtype=torch.int64), inputs.full(0, num_ranks), 256, 512, 1024)
    table = inputs.full(0, 1, NUM_EXPERTS + 1, 2)
    exchange.send_rows(inputs.per_row(HIDDEN), inputs.full(0, inputs.num_rows, NUM_CHOSEN), table, inboxes)
    num_rows = num_ranks * inputs.num_rows
    exchange.send_terms(inputs.floats(num_rows, NUM_CHOSEN, HIDDEN), inputs.full(0, num_rows, NUM_CHOSEN), inboxes)


def _call_hand_over(inputs):
    def addresses(*shape):
        return inputs.full(0, *shape, dtype=torch.int64)

    def memory(*shape):
        return inputs.full(0, *shape, dtype=torch.uint8)

    ids = inputs.full(0, inputs.num_rows, NUM_CHOSEN)
    mailbox = Mailbox.allocate(memory, NUM_EXPERTS, ids.numel(), HIDDEN)
    layer = SharedLayer(
        index=0,
        addresses=addresses(NUM_EXPERTS, 4),
        host=memory(16, 4096),
        cpu_costs=inputs.floats(2, dtype=torch.float32),
        fetched_at=addresses(NUM_EXPERTS),
        reads=inputs.full(0, 3, NUM_EXPERTS),
    )
    share = DeviceShare(
        counters=inputs.full(0, 4),
        ids=ids.view(-1),
        sources=addresses(NUM_EXPERTS),
        positions=addresses(2),
        ring=memory(16 * 4096),
        addresses=addresses(NUM_EXPERTS, 4),
    )
    hand_over.send(inputs.per_row(HIDDEN), ids, None, layer, share, mailbox)
    hand_over.fetch(share, 4096)
    hand_over.receive(ids, share, mailbox, inputs.per_row(NUM_CHOSEN, HIDDEN, dtype=torch.float32), 1 << 24)
