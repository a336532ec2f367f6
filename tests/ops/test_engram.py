"""Engram's hashes, the fetching of its rows, and its gated write."""

from dataclasses import replace
from functools import reduce
from operator import xor

import torch

from lockstep.experts.pinned import pinned
from lockstep.ops.types import HostTable, NgramHashes
from tests.ops.checks import EVERY, SINGLE, SMALL, assert_same_bits, cases, check_rows, check_steps, on, standard_steps
from tests.ops.inputs import F32, FP8, Cache, Run, Stream

VOCAB_SIZE = 129280
PAD_TOKEN = 2
MULTIPLIERS = [76632096046245, 4839876093313, 35959672319349, 73987337458391]  # Those of V4.1's layer 1.
PRIMES = [16000057, 16000079, 16000081]


@on(SINGLE)
def test_hash_ngrams(inputs):
    context_tokens = inputs.effort.context_tokens
    tokens = inputs.integers(0, VOCAB_SIZE, 2, context_tokens)
    history = Stream(inputs, Cache(1, dtype=F32), context_tokens)
    history.entries = tokens[:, :, None].float()
    hashes = NgramHashes(
        folded=inputs.integers(0, 99092, VOCAB_SIZE),
        pad_token=PAD_TOKEN,
        multipliers=inputs.tensor([MULTIPLIERS] * 4, torch.int64).tril()[1:].clone(),
        moduli=inputs.tensor(PRIMES),
        first_rows=inputs.tensor([0, PRIMES[0], sum(PRIMES[:2])]),
    )
    folded = hashes.folded.tolist()
    padded_texts = [[PAD_TOKEN] * 3 + text for text in tokens.tolist()]

    def by_hand(slot, position):
        if slot < 0:
            return [-1] * 3
        text = padded_texts[slot % 2]
        products = [folded[text[position + 3 - back]] * MULTIPLIERS[back] for back in range(4)]
        return [sum(PRIMES[:index]) + reduce(xor, products[: index + 2]) % PRIMES[index] for index in range(3)]

    def run(ops, rows, page_entries):
        if ops is inputs.reference:  # It is given single rows out of the runs.
            rows = replace(rows, offsets=torch.zeros_like(rows.offsets))
        rows = replace(rows, tokens=tokens[rows.slots % 2, rows.positions])
        recent = history.paged(rows, page_entries, starts=rows.positions - 3, stops=rows.positions - rows.offsets)
        out = inputs.output(len(rows), 3, dtype=torch.int32)
        ops.hash_ngrams(hashes, recent, rows, out)
        assert out.tolist() == list(map(by_hand, rows.slots.tolist(), rows.positions.tolist()))
        return out

    steps = [*standard_steps(inputs, context_tokens), [Run(1, 2, 4)]]
    check_steps(inputs, run, steps, (16, 1, 48), assert_same_bits)


@cases(narrow=(EVERY, (96, True)), v41=(SMALL, (256, False)))
def test_fetch_rows(inputs, case):
    width, is_mapped = case
    num_rows = inputs.effort.num_rows
    codes = pinned(50 * width, inputs.device).view(FP8).view(50, width)
    scales = pinned(50 * width // 32, inputs.device).view(50, -1)
    codes.copy_(inputs.normal(50, width, std=64, dtype=FP8))
    scales.copy_(inputs.integers(120, 125, *scales.shape))
    table = HostTable(codes=codes, scales=scales, is_mapped=is_mapped)
    indices = inputs.integers(-1, 50, num_rows, 3)

    def run(ops, index):
        out = inputs.output(len(index), 3, width)
        ops.fetch_rows(table, indices[index], out)
        return out

    check_rows(inputs, run, num_rows, tolerance=1e-9)


@cases(ragged=(EVERY, 52), v41=(SMALL, 5120))
def test_engram_write(inputs, case):
    num_rows = inputs.effort.num_rows
    streams = inputs.normal(num_rows, 4, case, dtype=F32)
    memory = inputs.normal(num_rows, 5, case)
    memory[0, 1] = 0  # Its score is under the floor.
    weights = inputs.uniform(0.5, 1.5, 4, case)

    def run(ops, index):
        out = inputs.take(streams, index)
        ops.engram_write(out, inputs.take(memory, index), weights, 0.1)
        return out

    check_rows(inputs, run, num_rows, tolerance=1e-4)
