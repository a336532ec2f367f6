"""The bookkeeping of runs: on a step worked out by hand, and against the reference on random ones."""

from dataclasses import astuple, replace

import torch

from lockstep.ops.types import Rows, Runs
from tests.ops.checks import SINGLE, SMALL, Replayed, cases, on
from tests.ops.test_tokens import slot_table


def lists(value):
    return [field.tolist() for field in astuple(value)]


def step(inputs, ops, given, table, num_proposed, drawn, hidden):
    """Everything that the three ops write. `hidden` and `drawn` give the numbers of rows and of picks."""
    table = replace(table, tokens=table.tokens.clone(), lengths=table.lengths.clone())
    runs = Runs(*given, *(inputs.output(len(given[0]), dtype=torch.int32) for _ in range(5)))
    rows, picks = (Rows(*(inputs.output(len(x), dtype=torch.int32) for _ in range(4))) for x in (hidden, drawn))
    picked = inputs.output(len(drawn), hidden.shape[1])
    ops.lay_out(runs, table, num_proposed, rows)
    ops.pick(runs, rows, hidden, picks, picked)
    getattr(ops, "_ops", ops).accept(runs, table, drawn)  # Not replayed: it advances the lengths each time.
    inputs.assert_margins_intact()
    written = {"runs": lists(runs)[4:], "rows": lists(rows), "picks": lists(picks)}
    table_lists = {"tokens": table.tokens.tolist(), "lengths": table.lengths.tolist()}
    return written | table_lists | {"picked": picked[picks.slots >= 0].tolist()}


@on(SINGLE)
def test_a_mixed_step(inputs):
    """A chunk that does not sample; 3 drafts, of which the second is wrong; a prompt's end; fewer drafts than asked."""
    tokens = inputs.tensor([[10 * slot + position for position in range(7)] for slot in range(4)])
    table = replace(slot_table(inputs, [{}], 4, 7), tokens=tokens, lengths=inputs.tensor([2, 4, 0, 1]))
    given = [inputs.tensor(x) for x in ([2, 0, 3, 1, -1], [2, 1, 2, 1, 0], [0, 3, 0, 3, 0], [0, 1, 1, 1, 0])]
    hidden, drawn = inputs.normal(12, 5), inputs.tensor([3, 77, 5, 6, 88, 15, 99, 0])
    for ops in (inputs.ops, inputs.reference):
        assert step(inputs, ops, given, table, inputs.tensor([4, 1, 2, 2]), drawn, hidden) == {
            "runs": [[0, 3, 0, 1, 0], [0, 2, 6, 8, 10], [0, 0, 4, 5, 7], [0, 1, 0, 1, 0], [1, 3, 7, 9, 9]],
            "rows": [
                [2, 2, 0, 0, 0, 0, 3, 3, 1, 1, -1, -1],
                [0, 1, 2, 3, 4, 5, 1, 2, 4, 5, 0, 0],
                [20, 21, 2, 3, 4, 5, 31, 32, 14, 15, 0, 0],
                [0, 1, 0, 1, 2, 3, 0, 1, 0, 1, 0, 0],
            ],
            "picks": [
                [0, 0, 0, 0, 3, 1, 1, -1],
                [2, 3, 4, 5, 2, 4, 5, 0],
                [2, 3, 4, 5, 32, 14, 15, 0],
                [0, 1, 2, 3, 0, 0, 1, 0],
            ],
            "picked": hidden[[2, 3, 4, 5, 7, 8, 9]].tolist(),
            "tokens": [
                [0, 1, 2, 3, 77, 5, 6],
                [10, 11, 12, 13, 14, 15, 99],
                [20, 21, 22, 23, 24, 25, 26],
                [30, 31, 32, 88, 34, 35, 36],
            ],
            "lengths": [4, 6, 2, 3],
        }


@cases(only_padding=(SINGLE, (4, 0, 8)), full=(SINGLE, (8, 8, 33)), many=(SMALL, (260, 201, 7168)))
def test_random_steps(inputs, case):
    num_slots, num_live, width = case
    table = replace(
        slot_table(inputs, [{}], num_slots),
        tokens=inputs.integers(0, 2, num_slots, 80),
        lengths=inputs.integers(0, 30, num_slots),
    )
    live, decodes = torch.arange(num_slots, device=inputs.device) < num_live, inputs.integers(0, 4, num_slots) > 0
    given = [
        torch.where(live, inputs.permutation(num_slots).int(), -1),
        torch.where(decodes, 1, inputs.integers(1, 40, num_slots)) * live,
        inputs.integers(0, 8, num_slots) * decodes * live,
        (inputs.integers(0, 2, num_slots) | decodes) * live,
    ]
    num_rows, num_picks = (max(int((counts + given[2]).sum()), 1) for counts in (given[1], given[3]))
    hidden = inputs.take(inputs.normal(num_rows, width), torch.arange(num_rows, device=inputs.device))
    arguments = given, table, inputs.integers(0, 8, num_slots), inputs.integers(0, 2, num_picks), hidden
    assert step(inputs, Replayed(inputs.ops), *arguments) == step(inputs, inputs.reference, *arguments)
