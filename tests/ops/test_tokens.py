"""Sampling, scoring and n-gram lookup."""

from dataclasses import replace

import pytest
import torch

from lockstep.ops.reference import ReferenceOps
from lockstep.ops.types import Draws, SlotTable, Surveyed
from tests.ops.checks import CPU, EVERY, REAL, SINGLE, SMALL, TINY, assert_same_bits, cases, check_rows, on
from tests.ops.inputs import BACK_ENDS, F32, Inputs

OFF = {
    "temperature": 1.0,
    "top_k": 2**30,
    "top_p": 1.0,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "num_biases": 0,
}
NUM_BIASES = 6
SETTINGS = (
    {"temperature": 0.0, "frequency_penalty": 0.7, "repetition_penalty": 1.4, "num_biases": NUM_BIASES},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "presence_penalty": 1.5, "num_biases": 3},
    {},
    {"temperature": 2.0, "top_k": 3},
    {"temperature": 1.3, "top_p": 0.6},
    {"temperature": 3.0, "min_p": 0.4},
    {"temperature": 0.0},
    {"temperature": 1e-6, "repetition_penalty": 0.6},
    {"temperature": 0.7, "frequency_penalty": -0.4, "presence_penalty": -1.0},
    {"top_k": 1, "num_biases": 1},
    {"temperature": 50.0, "top_p": 0.99},
    {"temperature": 0.5, "top_p": 1e-6},
    {"min_p": 1.0},
)


def slot_table(inputs, settings, num_slots, num_positions=40):
    """Slots that take `settings` in turn, with no history and no biases to speak of."""
    columns = {
        name: inputs.tensor(
            [settings[slot % len(settings)].get(name, off) for slot in range(num_slots)],
            torch.int32 if isinstance(off, int) else F32,
        )
        for name, off in OFF.items()
    }

    def zeros(*shape, dtype=torch.int32):
        return torch.zeros((num_slots, *shape), dtype=dtype, device=inputs.device)

    return SlotTable(
        tokens=zeros(num_positions),
        lengths=zeros(),
        prompt_lengths=zeros(),
        seeds=inputs.integers(-(2**63), 2**63 - 1, num_slots, dtype=torch.int64),
        bias_tokens=zeros(NUM_BIASES),
        bias_values=zeros(NUM_BIASES, dtype=F32),
        bias_bans=zeros(NUM_BIASES),
        **columns,
    )


def draw(inputs, ops, logits, table, rows, masks=None):
    out, before = inputs.output(len(rows), dtype=torch.int32), logits.clone()
    ops.sample(logits, table, rows, out, masks)
    assert_same_bits(logits, before, "the logits must be left unchanged")
    assert (out[rows.slots < 0] == 0).all()
    return out


def contested_rows(inputs, num_rows, vocab_size, num_positions):
    # Histories and biases fall on a few likely tokens, so that they decide the draw.
    likely = torch.cat([inputs.permutation(vocab_size - 1)[:11].int(), inputs.tensor([vocab_size - 1])])
    logits = inputs.normal(num_rows, vocab_size, dtype=F32)
    logits[:, likely] += 8
    logits[::2] -= 9
    positions = inputs.integers(0, num_positions, num_rows)
    table = replace(
        slot_table(inputs, SETTINGS, num_rows),
        tokens=likely[inputs.integers(0, len(likely), num_rows, num_positions)],
        prompt_lengths=(positions + 1 - inputs.integers(0, num_positions // 2, num_rows)).clamp(min=0),
        bias_tokens=likely[inputs.distinct(len(likely), num_rows, NUM_BIASES)],
        bias_values=inputs.uniform(-2, 4, num_rows, NUM_BIASES),
        bias_bans=positions[:, None] + inputs.integers(0, 4, num_rows, NUM_BIASES),
    )
    masks = inputs.integers(-(2**31), 2**31, num_rows, -(-vocab_size // 32), dtype=torch.int64).int()
    return logits, positions, table, masks


@cases(
    ragged=(EVERY, (77, 40, False)),
    masked=(SINGLE, (77, 40, True)),
    long_history=(SMALL, (5003, 3000, True)),
    v3=(REAL, (129280, 40, False)),
    v3_masked=(REAL, (129280, 40, True)),
)
def test_sample(inputs, case):
    vocab_size, num_positions, masked = case
    num_rows = min(max(inputs.effort.num_rows, 6), 300)
    logits, positions, table, masks = contested_rows(inputs, num_rows, vocab_size, num_positions)

    def run(ops, index):
        rows = inputs.lone_rows(index, positions)
        return draw(inputs, ops, inputs.take(logits, index), table, rows, masks[index] if masked else None)

    check_rows(inputs, run, num_rows)


@cases(
    ragged=(SINGLE, (77, 3, True)),
    two_chunks=(SMALL, (10003, 2, True)),
    flash=(REAL, (129280, 4, False)),
    pro=(REAL, (129280, 8, True)),
)
def test_slices_of_the_vocabulary_give_the_tokens_of_whole_rows(inputs, case):
    vocab_size, num_ranks, masked = case
    num_rows = min(max(inputs.effort.num_rows, 4), 300)
    logits, positions, table, masks = contested_rows(inputs, num_rows, vocab_size, 40)
    masks[1::2, : masks.shape[1] // 2] = 0  # A whole slice may be masked.
    width = -(-vocab_size // num_ranks)
    everything = inputs.lone_rows(torch.arange(num_rows, device=inputs.device), positions)
    expected = draw(inputs, inputs.ops, logits, table, everything, masks if masked else None)
    truncates = (table.temperature > 0) & ((table.top_k < vocab_size) | (table.top_p < 1) | (table.min_p > 0))

    def from_slices(ops, index, **how):
        surveys = torch.zeros((num_ranks, len(index), -(-width // 4096), 8), dtype=torch.int32, device=inputs.device)
        for rank, own in enumerate(inputs.take(logits, index).split(width, dim=1)):
            ops.survey(own, Surveyed(rank * width, vocab_size, **how), surveys[rank])
        draws = Draws(*(inputs.output(len(index), dtype=dtype) for dtype in (torch.int32, F32, F32)))
        ops.conclude(surveys, draws)
        return draws.tokens, torch.stack([draws.logprobs, draws.normalizers], dim=1)

    def run(ops, index):
        rows = inputs.lone_rows(index, positions)
        given = (expected * truncates)[index]
        return from_slices(ops, index, table=table, rows=rows, masks=masks[index] if masked else None, given=given)

    check_rows(inputs, run, num_rows)
    tokens, scores = run(inputs.ops, everything.slots.long())
    assert tokens.tolist() == expected.tolist()
    assert torch.allclose(scores[:, 0], logits.log_softmax(dim=1).gather(1, tokens[:, None].long())[:, 0], atol=2e-5)
    _, as_in_a_prompt = from_slices(inputs.ops, everything.slots.long(), given=tokens)
    assert_same_bits(as_in_a_prompt, scores)


@on(SINGLE)
def test_a_logit_that_is_not_finite_in_any_slice_spoils_the_logprob_but_not_the_token(inputs):
    logits = inputs.normal(4, 77, dtype=F32)
    logits[0, 70], logits[1, 70], logits[2] = torch.nan, torch.inf, torch.nan
    table = slot_table(inputs, [{"temperature": 0.0}, {}], 4)
    rows = inputs.lone_rows(torch.arange(4, device=inputs.device))
    surveys = torch.zeros((2, 4, 1, 8), dtype=torch.int32, device=inputs.device)
    for rank, own in enumerate(logits.split(39, dim=1)):
        inputs.ops.survey(own, Surveyed(rank * 39, 77, table, rows), surveys[rank])
    draws = Draws(*(inputs.output(4, dtype=dtype) for dtype in (torch.int32, F32, F32)))
    inputs.ops.conclude(surveys, draws)
    assert draws.logprobs.isfinite().tolist() == [False, False, False, True]
    assert all(0 <= token < 77 for token in draws.tokens.tolist())


@on(SINGLE)
def test_rows_of_one_slot_each_see_their_own_history(inputs):
    table = slot_table(inputs, [{"temperature": 0.0, "presence_penalty": 100.0}], 2)
    table.tokens[1], table.prompt_lengths[1] = inputs.tensor([70, 70, *range(38)]), 2
    positions = inputs.tensor([4, 1, 9, 2])
    rows = replace(inputs.lone_rows(inputs.tensor([1, 1, 1, 1])), positions=positions)
    logits = -torch.arange(77.0, device=inputs.device).repeat(4, 1)
    assert draw(inputs, inputs.ops, logits, table, rows).tolist() == [3, 0, 8, 1]


@cases(small=(TINY, 77), v3=(SMALL, 129280))
def test_sample_breaks_ties_by_index(inputs, case):
    settings = [{"temperature": 0.0}, {"top_k": 1}, {"top_k": 3}, {"top_p": 0.3}, {"top_k": 11}, {"min_p": 1.0}]
    num_rows = min(max(inputs.effort.num_rows, len(settings)), 48)
    tied = inputs.distinct(case, num_rows, 8).sort().values.long()
    logits = torch.full((num_rows, case), -30.0, device=inputs.device).scatter_(1, tied, 0.0)
    logits.scatter_(1, tied[:, :1], -0.0)
    table, rows = slot_table(inputs, settings, num_rows), inputs.lone_rows(torch.arange(num_rows, device=inputs.device))
    out = draw(inputs, inputs.ops, logits, table, rows)
    assert out[:2].tolist() == tied[:2, 0].tolist()
    assert out.tolist() == draw(inputs, inputs.reference, logits, table, rows).tolist()


@cases(small=(TINY, 77), v3=(SMALL, 129280))
def test_sample_keeps_hopeless_rows_in_range(inputs, case):
    logits = inputs.normal(8, case, dtype=F32)
    logits[:2], logits[2:4, ::3], logits[4:6], logits[6:, 5] = torch.nan, torch.nan, -torch.inf, torch.inf
    table = slot_table(inputs, [{"temperature": 0.0}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}], 8)
    out = draw(inputs, inputs.ops, logits, table, inputs.lone_rows(torch.arange(8, device=inputs.device)))
    assert ((out >= 0) & (out < case)).all()


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("setting", "num_allowed"),
    [({}, 8), ({"temperature": 2.0, "top_k": 5}, 5), ({"top_p": 0.7}, 3), ({"min_p": 0.2}, 4)],
    ids=["softmax", "top_k", "top_p", "min_p"],
)
def test_reference_draws_follow_the_distribution(setting, num_allowed, varied):
    inputs, num_draws = Inputs(ReferenceOps(torch.device("cpu"), F32), BACK_ENDS["native"].effort), 1500
    p = torch.tensor([0.35, 0.25, 0.15, 0.1, 0.06, 0.04, 0.03, 0.02])
    order, counter = inputs.permutation(len(p)), torch.arange(num_draws)
    table = replace(slot_table(inputs, [setting], num_draws), seeds=counter * (varied == "seed"))
    rows = inputs.lone_rows(counter, counter.int() * (varied == "position"))
    ranks = order[draw(inputs, inputs.ops, p[order].log().repeat(num_draws, 1), table, rows)]
    counts = ranks.bincount(minlength=len(p))
    expected = num_draws * (p[:num_allowed].log() / setting.get("temperature", 1.0)).softmax(dim=0)
    chi_square = ((counts[:num_allowed] - expected).square() / expected).sum()
    assert counts[num_allowed:].sum() == 0
    assert torch.special.gammaincc(torch.tensor((num_allowed - 1) / 2), chi_square / 2) > 1e-3


@cases(ragged=(EVERY, 77), several_tiles=(CPU, 5003), v3=(SMALL, 129280))
def test_score(inputs, case):
    num_rows = min(inputs.effort.num_rows, 300)
    logits, tokens = inputs.normal(num_rows, case, std=4, dtype=F32), inputs.integers(case // 2, case, num_rows)
    logits[1] += 200  # Overflows unless the maximum is taken off
    logits[2, : case // 2] = -torch.inf

    def run(ops, index):
        logprobs, normalizers = (inputs.output(len(index), dtype=F32) for _ in range(2))
        ops.score(inputs.take(logits, index), tokens[index], logprobs, normalizers)
        return torch.stack([logprobs, normalizers], dim=1)

    check_rows(inputs, run, num_rows)


@cases(
    short=(EVERY, (40, 3, 4)),
    one_token=(CPU, (40, 30, 1)),
    periodic=(CPU, (40, 1, 12)),
    long=(SMALL, (9000, 4, 8)),
    more_blocks_than_parts=(SMALL, (40_000, 4, 8)),
)
def test_match_ngram(inputs, case):
    num_positions, vocab_size, longest = case
    num_slots = inputs.effort.num_rows
    table = replace(
        slot_table(inputs, [{}], num_slots),
        tokens=inputs.integers(0, vocab_size, num_slots, num_positions),
        lengths=inputs.integers(0, num_positions, num_slots),
    )
    table.lengths[:3] = inputs.tensor([0, 1, num_positions - 1])

    def run(ops, index):
        ends, sizes = (inputs.output(len(index), dtype=torch.int32) for _ in range(2))
        ops.match_ngram(table, index.int(), longest, ends, sizes)
        assert not ends[index < 0].any() and not sizes[index < 0].any()
        return ends, sizes

    check_rows(inputs, run, num_slots)
