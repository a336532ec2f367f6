"""Rows that derive from a step's rows: on steps worked out by hand, and against the reference on larger ones."""

from dataclasses import replace

import torch

from lockstep.ops.types import Rows, RowSplit
from tests.ops.checks import SINGLE, cases, on
from tests.ops.inputs import PADDING, Run
from tests.ops.test_runs import lists
from tests.ops.test_tokens import slot_table


def blank_rows(inputs, num_rows):
    return Rows(*(inputs.output(num_rows, dtype=torch.int32) for _ in range(4)))


def split(inputs, ops, rows, rank, num_ranks, *, interleaved):
    share = 2 * -(-len(rows) // (2 * num_ranks))
    result = RowSplit(
        rank=rank,
        num_ranks=num_ranks,
        interleaved=interleaved,
        rows=blank_rows(inputs, share),
        sources=inputs.output(share, dtype=torch.int32),
        places=inputs.output(len(rows), dtype=torch.int32),
    )
    ops.split_rows(rows, result)
    return {"rows": lists(result.rows), "sources": result.sources.tolist(), "places": result.places.tolist()}


@on(SINGLE)
def test_expand_rows(inputs):
    rows = Rows(*(inputs.tensor(field) for field in ([2, -1, 0], [7, 0, 0], [11, 0, 12], [3, 0, 0])))
    for ops in (inputs.ops, inputs.reference):
        shifted = blank_rows(inputs, 3)
        ops.expand_rows(rows, shifted, shift=-1)
        assert lists(shifted) == [[2, -1, 0], [6, 0, 0], [11, 0, 12], [0, 0, 0]]
        runs = blank_rows(inputs, 3 * 50)
        ops.expand_rows(rows, runs, filler=5)
        assert lists(runs) == [
            [2] * 50 + [-1] * 50 + [0] * 50,
            [*range(7, 57), *[0] * 50, *range(50)],
            [11] + [5] * 49 + [0] * 50 + [12] + [5] * 49,
            [*range(50), *[0] * 50, *range(50)],
        ]


@on(SINGLE)
def test_split_rows(inputs):
    rows = replace(inputs.rows([Run(3, 10, 5), Run(1, 20, 2)]), tokens=inputs.tensor(range(30, 37)))
    for ops in (inputs.ops, inputs.reference):
        assert split(inputs, ops, rows, 0, 2, interleaved=False) == {
            "rows": [[3, 3, 1, -1], [10, 11, 21, 0], [30, 31, 36, 0], [0, 1, 0, 0]],
            "sources": [0, 1, 6, 0],
            "places": [0, 1, 4, 5, 6, 7, 2],
        }
        assert split(inputs, ops, rows, 1, 2, interleaved=True) == {
            "rows": [[3, 3, 1, -1], [11, 13, 20, 0], [31, 33, 35, 0], [0, 0, 0, 0]],
            "sources": [1, 3, 5, 0],
            "places": [0, 4, 1, 5, 2, 6, 3],
        }


@cases(zigzag=(SINGLE, False), interleaved=(SINGLE, True))
def test_split_rows_of_a_larger_step(inputs, case):
    rows = inputs.rows([Run(0, 5, 130), Run(2, 9), Run(1, 0, 150), PADDING, PADDING])
    for rank in range(3):
        expected = split(inputs, inputs.reference, rows, rank, 3, interleaved=case)
        assert split(inputs, inputs.ops, rows, rank, 3, interleaved=case) == expected


@on(SINGLE)
def test_next_tokens(inputs):
    table = replace(slot_table(inputs, [{}], 2), tokens=inputs.tensor([list(range(200)), list(range(500, 700))]))
    rows = inputs.rows([Run(1, 4, 2), PADDING, Run(0, 49, 150)])
    for ops in (inputs.ops, inputs.reference):
        out = inputs.output(len(rows), dtype=torch.int32)
        ops.next_tokens(table, rows, out)
        assert out.tolist() == [505, 506, 0, *range(50, 200)]
