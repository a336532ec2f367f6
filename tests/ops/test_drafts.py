"""Writing drafts: on proposals worked out by hand, and against the reference on random ones."""

import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from lockstep.ops.types import DraftTable, Rows
from tests.ops.checks import SINGLE, SMALL, cases, on
from tests.ops.inputs import F32
from tests.ops.test_runs import lists
from tests.ops.test_tokens import slot_table


def stale_drafts(inputs, num_slots, depth):
    return DraftTable(
        counts=inputs.integers(0, depth + 1, num_slots),
        matches=inputs.integers(1, 9, num_slots),
        sources=inputs.integers(0, 2, num_slots, depth),
        confidences=inputs.uniform(0, 1, num_slots, depth),
        logprobs=inputs.uniform(-3, 0, num_slots, depth),
    )


def cursors_of(inputs, slots):
    return Rows(slots, *(inputs.output(len(slots), dtype=torch.int32) for _ in range(3)))


@on(SINGLE)
def test_a_proposal_grows_to_its_depth_and_no_further(inputs):
    for ops in (inputs.ops, inputs.reference):
        tokens = inputs.tensor([[10 * slot + position for position in range(7)] for slot in range(3)])
        table = replace(slot_table(inputs, [{}], 3), tokens=tokens, lengths=inputs.tensor([1, 5, 3]))
        drafts = stale_drafts(inputs, 3, 2)
        cursors = cursors_of(inputs, inputs.tensor([2, 0, -1]))
        ops.begin_drafts(table, drafts, cursors)
        assert lists(cursors) == [[2, 0, -1], [3, 1, 0], [23, 1, 0], [0, 0, 0]]
        assert lists(drafts)[:3] == [[0] * 3, [0] * 3, [[0, 0]] * 3]

        logprobs = inputs.tensor([-1.0, -2.0, math.nan], F32)
        for token, confidence_logits in ((70, None), (80, inputs.tensor([0.0, math.log(3), 0.0], F32)), (90, None)):
            cursors.tokens.copy_(inputs.tensor([token, token + 1, 0]))
            ops.append_draft(table, drafts, cursors, logprobs, confidence_logits)
        assert tokens.tolist() == [[0, 1, 71, 81, 4, 5, 6], list(range(10, 17)), [20, 21, 22, 23, 70, 80, 26]]
        assert cursors.positions.tolist() == [5, 3, 0]
        assert drafts.counts.tolist() == [2, 0, 2]
        assert drafts.logprobs[[2, 0]].tolist() == [[-1, -1], [-2, -2]]
        confidences = drafts.confidences[[2, 0]].flatten().tolist()
        assert confidences == pytest.approx([math.exp(-1), 0.5, math.exp(-2), 0.75], rel=1e-5)


@cases(few=(SINGLE, (24, 3)), one_draft=(SINGLE, (5, 1)), many=(SMALL, (300, 7)), deep=(SMALL, (9, 40)))
def test_random_proposals(inputs, case):
    """With two tokens in the vocabulary, lookup often agrees with the drafts and often does not."""
    num_slots, depth = case
    given = replace(
        slot_table(inputs, [{}], num_slots),
        tokens=inputs.integers(0, 2, num_slots, 80),
        lengths=inputs.integers(0, 30, num_slots),
    )
    stale = stale_drafts(inputs, num_slots, depth)
    slots = inputs.permutation(num_slots).int()
    slots[::5] = -1
    drawn = inputs.integers(0, 2, 2, num_slots)
    logprobs = inputs.uniform(-0.5, 0, 2, num_slots)

    def propose(ops, num_drawn):
        table = deepcopy(given)
        drafts = deepcopy(stale)
        cursors = cursors_of(inputs, slots)
        ops.begin_drafts(table, drafts, cursors)
        for index in range(num_drawn):
            cursors.tokens.copy_(drawn[index])
            ops.append_draft(table, drafts, cursors, logprobs[index])
        ends = inputs.output(num_slots, dtype=torch.int32)
        sizes = inputs.output(num_slots, dtype=torch.int32)
        inputs.reference.match_ngram(table, slots, 3, ends, sizes)
        ops.append_lookup(table, drafts, slots, ends, sizes, 2, 3)
        exact = [table.tokens, drafts.counts, drafts.matches, drafts.sources, drafts.logprobs, cursors.positions]
        return [tensor.tolist() for tensor in exact], drafts.confidences

    for num_drawn in (0, 2):
        exact, confidences = propose(inputs.ops, num_drawn)
        expected_exact, expected_confidences = propose(inputs.reference, num_drawn)
        assert exact == expected_exact
        torch.testing.assert_close(confidences, expected_confidences, rtol=1e-5, atol=0)
