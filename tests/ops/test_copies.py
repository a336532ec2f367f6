"""Copies and sums of rows, and the embedding of a part of the vocabulary. All are exact, so bits are compared."""

import torch

from tests.ops.checks import EVERY, SINGLE, SMALL, Replayed, assert_same_bits, cases, on
from tests.ops.inputs import F32, Weight


@cases(rows=(EVERY, (5, 37)), groups=(SINGLE, (3, 4, 1100)), wide=(SMALL, (2, 20_000)), many=(SMALL, (700, 4, 130)))
def test_copy_rounds_to_the_dtype_of_out(inputs, case):
    x = inputs.take(inputs.normal(*case, dtype=F32), torch.arange(case[0], device=inputs.device))
    for ops in (inputs.ops, Replayed(inputs.ops), inputs.reference):
        narrow = inputs.output(*case)
        ops.copy(x, narrow)
        wide = inputs.output(*case, dtype=F32)
        ops.copy(narrow, wide)
        inputs.assert_margins_intact()
        assert_same_bits(narrow, x.to(inputs.dtype))
        assert_same_bits(wide, narrow.float())


@on(SINGLE)
def test_copy_reads_expanded_and_transposed_views(inputs):
    for x in (inputs.normal(3, 1, 21).expand(3, 4, 21), inputs.normal(4, 3, 21).transpose(0, 1)):
        out = inputs.output(3, 4, 21)
        inputs.ops.copy(x, out)
        inputs.assert_margins_intact()
        assert_same_bits(out, x)


@on(SINGLE)
def test_copy_gathers_scatters_and_skips_negative_indices(inputs):
    x = inputs.normal(4, 9)
    for sources, targets, expected in [
        ([3, 3, -1, 0, 1], None, [3, 3, None, 0, 1]),
        (None, [4, -1, 0, 2], [2, None, 3, None, 0]),
        ([2, 1, -1], [0, -1, 3], [2, None, None, None, None]),
    ]:
        indices = [None if index is None else inputs.tensor(index) for index in (sources, targets)]
        for ops in (inputs.ops, inputs.reference):
            out = inputs.output(5, 9).fill_(7)
            ops.copy(x, out, *indices)
            inputs.assert_margins_intact()
            assert out.tolist() == [[7] * 9 if row is None else x[row].tolist() for row in expected]


@cases(narrow=(EVERY, 33), wide=(SMALL, 20_000))
def test_add(inputs, case):
    x = inputs.normal(3, 1, case, dtype=F32).expand(3, 4, case)
    before = inputs.normal(3, 4, case, dtype=F32)
    for ops in (inputs.ops, inputs.reference):
        out = inputs.output(3, 4, case, dtype=F32).copy_(before)
        ops.add(x, out)
        ops.add(x[:, 0], out[:, 1])
        inputs.assert_margins_intact()
        expected = before + x
        expected[:, 1] += x[:, 0]
        assert_same_bits(out, expected)


@cases(narrow=(EVERY, 33), wide=(SMALL, 7168))
def test_sums_keep_their_order(inputs, case):
    streams = inputs.normal(3, 4, case, dtype=F32) * 10.0 ** inputs.integers(-2, 3, 3, 4, case)
    total = streams[:, 0] + streams[:, 1] + streams[:, 2] + streams[:, 3]
    for ops in (inputs.ops, inputs.reference):
        mean = inputs.output(3, case)
        ops.hyper_mean(streams, mean)
        added_up = torch.empty_like(total)
        ops.add_up(streams.transpose(0, 1).contiguous(), added_up)
        inputs.assert_margins_intact()
        assert_same_bits(mean, (total / 4).to(inputs.dtype))
        assert_same_bits(added_up, total)


@cases(dense=(EVERY, Weight("dense", 150, 200)), int8=(SINGLE, Weight("int8", 150, 64, block=(1, 32))))
def test_a_part_of_the_vocabulary_embeds_other_tokens_as_zeros(inputs, case):
    table = inputs.matrix(case)
    held = inputs.tensor([0, 149, 70])
    for ops in (inputs.ops, inputs.reference):
        expected = inputs.output(3, case.k, dtype=F32)
        ops.embed(table[ops.layout], held, expected, 2.0)
        for first_token in (0, 300):
            tokens = torch.cat([held, inputs.tensor([-1, 150, 9000])]) + first_token
            out = inputs.output(6, case.k, dtype=F32)
            ops.embed(table[ops.layout], tokens, out, 2.0, first_token)
            inputs.assert_margins_intact()
            assert_same_bits(out, torch.cat([expected, torch.zeros_like(expected)]))
