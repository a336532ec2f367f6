"""Sampling and scoring.

Sampling needs no sort. Top-k and top-p both allow a prefix of the ranking. So the Gumbel winner of all tokens is the
answer if it is allowed, and otherwise the answer is among the tokens that rank above it.
"""

from dataclasses import fields
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import Workspace, ceil_div, launch, padded
from lockstep.ops.cuda.primitives import LOWEST, await_inputs, best, log1p, ordered, unordered
from lockstep.ops.types import Rows, SlotTable
from lockstep.ops.workspace import SAMPLED_ROWS, SAMPLED_TOKENS

CHUNK = tl.constexpr(SAMPLED_TOKENS)  # Tokens that one program adjusts and draws among.

_Table = NamedTuple("_Table", [(field.name, Tensor) for field in fields(SlotTable)])  # type: ignore[misc]


class _Scratch(NamedTuple):
    adjusted: Tensor  # float32 [rows, chunks, CHUNK]; -inf beyond the vocabulary.
    draws: Tensor  # int32, likewise: first each token's occurrences, then its ordered noisy logit.
    tops: Tensor  # int32 [rows, chunks, 2]: the best ordered logit, and its token.
    winners: Tensor  # int32 [rows, chunks, 2]: the best draw, and its token.
    masses: Tensor  # float32 [rows, chunks]


@triton.jit
def _mixed(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def gumbel_noise(seed, position, tokens):
    key = seed.to(tl.uint64) + (position + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    key ^= key >> 31
    bits = _mixed(_mixed(tokens.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1.0 - 2.0**-24)
    return -tl.log(-log1p(-uniform))


@triton.jit
def _store_best(pair, keys, tokens):
    top, token = best(keys, tokens)
    tl.store(pair, top)
    tl.store(pair + 1, token)


@triton.jit
def _load_best(pairs, row, num_chunks, CHUNKS: tl.constexpr):
    chunks = tl.arange(0, CHUNKS)
    pairs += (row * num_chunks + chunks) * 2
    return best(tl.load(pairs, chunks < num_chunks, LOWEST), tl.load(pairs + 1, chunks < num_chunks, 0))


@triton.jit
def adjusted_logits(x, row, first, end, table, table_strides, slot, position, masks, masks_stride, adjusted, counts):
    """A chunk's logits `x` after penalties, biases and masks. Its tokens begin at `first`, and none reaches `end`.

    `adjusted` and `counts` are scratch memory for the chunk.
    """
    lanes = tl.arange(0, CHUNK)
    tokens = first + lanes
    repetition = tl.load(table.repetition_penalty + slot)
    num_biases = tl.load(table.num_biases + slot)
    frequency = tl.load(table.frequency_penalty + slot)
    presence = tl.load(table.presence_penalty + slot)
    if (repetition != 1.0) | (frequency != 0.0) | (presence != 0.0):
        tl.store(counts + lanes, 0)
        tl.debug_barrier()
        for start in range(tl.load(table.prompt_lengths + slot), position + 1, CHUNK):
            seen = (
                tl.load(table.tokens + slot * table_strides[0] + start + lanes, start + lanes <= position, -1) - first
            )
            tl.atomic_add(counts + seen, 1, (seen >= 0) & (seen < CHUNK), sem="relaxed")
        tl.debug_barrier()
        count = tl.load(counts + lanes, cache_modifier=".cg")
        penalized = tl.where(x < 0, x * repetition, tl.div_rn(x, repetition)) - (count * frequency + presence)
        x = tl.where(count > 0, penalized, x)

    if num_biases > 0:
        tl.store(adjusted + lanes, x)
        tl.debug_barrier()
        for start in range(0, num_biases, CHUNK):
            cells = slot * table_strides[1] + start + lanes
            present = start + lanes < num_biases
            biased = tl.load(table.bias_tokens + cells, present, -1) - first
            present &= (biased >= 0) & (biased < CHUNK)
            banned = position + 1 < tl.load(table.bias_bans + cells, present, 0)
            bias = tl.where(banned, -float("inf"), tl.load(table.bias_values + cells, present, 0.0))
            tl.store(adjusted + biased, tl.load(adjusted + biased, present, 0.0) + bias, present)
        tl.debug_barrier()
        x = tl.load(adjusted + lanes)

    if masks is not None:
        words = tl.load(masks + row * masks_stride + tokens // 32, tokens < end, 0)
        x = tl.where((words >> (tokens % 32)) & 1 != 0, x, -float("inf"))
    return x


@triton.jit
def _adjust(logits, stride, vocab_size, table, table_strides, slots, positions, masks, masks_stride, scratch):
    """Grid: (rows, chunks)."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * CHUNK
    lanes = tl.arange(0, CHUNK)
    tokens = first + lanes
    x = tl.load(logits + row * stride + tokens, tokens < vocab_size, -float("inf"))
    slot = tl.load(slots + row).to(tl.int64)
    position = tl.load(positions + row)
    if slot < 0:
        return
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    adjusted = scratch.adjusted + chunk * CHUNK
    counts = scratch.draws + chunk * CHUNK
    x = adjusted_logits(
        x, row, first, vocab_size, table, table_strides, slot, position, masks, masks_stride, adjusted, counts
    )
    tl.store(adjusted + lanes, x)
    _store_best(scratch.tops + chunk * 2, tl.where(tokens < vocab_size, ordered(x), LOWEST), tokens)


@triton.jit
def _draw(vocab_size, table, slots, positions, scratch, CHUNKS: tl.constexpr):
    """Grid: (rows, chunks). Add noise to the tokens that pass min-p, and sum the chunk's unnormalised probability."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    temperature = tl.load(table.temperature + slot, slot >= 0, 0.0)
    if temperature == 0.0:
        return
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    lanes = tl.arange(0, CHUNK)
    tokens = tl.program_id(1) * CHUNK + lanes
    top, _ = _load_best(scratch.tops, row, tl.num_programs(1), CHUNKS)
    scaled = tl.div_rn(tl.load(scratch.adjusted + chunk * CHUNK + lanes) - unordered(top), temperature)
    shares = tl.exp(scaled)
    noisy = scaled + gumbel_noise(tl.load(table.seeds + slot), tl.load(positions + row) + 1, tokens)
    draws = tl.where((tokens < vocab_size) & (shares >= tl.load(table.min_p + slot)), ordered(noisy), LOWEST)
    tl.store(scratch.draws + chunk * CHUNK + lanes, draws)
    tl.store(scratch.masses + chunk, tl.sum(shares))
    _store_best(scratch.winners + chunk * 2, draws, tokens)


@triton.jit
def _choose(vocab_size, table, slots, scratch, num_chunks, out, CHUNKS: tl.constexpr):
    """Grid: (rows). Each round measures the tokens above the candidate, and finds the best draw among them."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    top, token = _load_best(scratch.tops, row, num_chunks, CHUNKS)
    temperature = tl.load(table.temperature + slot, slot >= 0, 0.0)
    if temperature != 0.0:
        chunks = tl.arange(0, CHUNKS)
        lanes = tl.arange(0, CHUNK)
        favourite = token
        top_k = tl.load(table.top_k + slot)
        top_p = tl.load(table.top_p + slot)
        whole = tl.sum(tl.load(scratch.masses + row * num_chunks + chunks, chunks < num_chunks, 0.0))
        adjusted = scratch.adjusted + row * num_chunks * CHUNK
        draws = scratch.draws + row * num_chunks * CHUNK
        _draw_key, token = _load_best(scratch.winners, row, num_chunks, CHUNKS)
        doubtful = ((top_k < vocab_size) | (top_p < 1.0)) & (token != favourite)
        while doubtful:
            key = ordered(tl.load(adjusted + token))
            count = tl.zeros((CHUNK,), tl.int32)
            mass = tl.zeros((CHUNK,), tl.float32)
            leading = tl.full((CHUNK,), LOWEST, tl.int32)
            leaders = tl.zeros((CHUNK,), tl.int32) + favourite
            for chunk in tl.range(num_chunks, num_stages=4):
                tokens = chunk * CHUNK + lanes
                x = tl.load(adjusted + tokens)
                draw = tl.load(draws + tokens)
                above = (ordered(x) > key) | ((ordered(x) == key) & (tokens < token))
                count += above.to(tl.int32)
                mass += tl.where(above, tl.exp((x - unordered(top)) * (1.0 / temperature)), 0.0)
                better = above & (draw > leading)
                leading = tl.where(better, draw, leading)
                leaders = tl.where(better, tokens, leaders)
            refused = (tl.sum(count) >= top_k) | ((top_p < 1.0) & (tl.sum(mass) >= top_p * whole))
            _next_key, following = best(leading, leaders)
            token = tl.where(refused, following, token)
            doubtful = refused & (token != favourite)
    tl.store(out + row, tl.where(slot < 0, 0, token))


def table_arguments(table: SlotTable) -> tuple[_Table, tuple[int, int]]:
    """`table` and `table_strides`, as the kernels take them."""
    columns = _Table(*(getattr(table, field.name) for field in fields(table)))
    return columns, (table.tokens.stride(0), table.bias_tokens.stride(0))


def sample(
    workspace: Workspace, logits: Tensor, table: SlotTable, rows: Rows, out: Tensor, masks: Tensor | None
) -> None:
    vocab_size = logits.shape[1]
    num_chunks = ceil_div(vocab_size, CHUNK.value)
    parameters, strides = table_arguments(table)
    for start in range(0, len(rows), SAMPLED_ROWS):
        batch = slice(start, start + SAMPLED_ROWS)
        slots = rows.slots[batch]
        positions = rows.positions[batch]
        grid = len(slots), num_chunks
        per_token = (*grid, CHUNK.value)
        pairs = (torch.int32, (*grid, 2))
        scratch = _Scratch(
            *workspace.take((torch.float32, per_token), (torch.int32, per_token), pairs, pairs, (torch.float32, grid))
        )
        launch(
            _adjust, grid,
            logits[batch], logits.stride(0), vocab_size, parameters, strides, slots, positions,
            *((None, 0) if masks is None else (masks[batch], masks.stride(0))), scratch, num_warps=16,
        )  # fmt: skip
        options = {"CHUNKS": padded(num_chunks), "num_warps": 16}
        launch(_draw, grid, vocab_size, parameters, slots, positions, scratch, **options)
        launch(_choose, grid[:1], vocab_size, parameters, slots, scratch, num_chunks, out[batch], **options)


@triton.jit
def _sum_chunks(logits, stride, vocab_size, sums):
    """Grid: (rows, chunks). The chunk's largest logit, and its sum of exp(logit - that)."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + row * stride + tokens, tokens < vocab_size, -float("inf"))
    top = tl.maximum(tl.max(x), -1e30)
    pair = sums + (row * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(pair, top)
    tl.store(pair + 1, tl.sum(tl.exp(x - top)))


@triton.jit
def _score(logits, stride, sums, num_chunks, tokens, logprobs, normalizers, CHUNKS: tl.constexpr):
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, CHUNKS)
    logit = tl.load(logits + row * stride + tl.load(tokens + row))
    pairs = sums + (row * num_chunks + chunks) * 2
    tops = tl.load(pairs, chunks < num_chunks, -1e30)
    masses = tl.load(pairs + 1, chunks < num_chunks, 0.0)
    top = tl.max(tops)
    normalizer = top + tl.log(tl.sum(masses * tl.exp(tops - top)))
    tl.store(normalizers + row, normalizer)
    tl.store(logprobs + row, logit - normalizer)


def score(workspace: Workspace, logits: Tensor, tokens: Tensor, logprobs: Tensor, normalizers: Tensor) -> None:
    (num_rows, vocab_size) = logits.shape
    stride = logits.stride(0)
    num_chunks = ceil_div(vocab_size, CHUNK.value)
    (sums,) = workspace.take((torch.float32, (num_rows, num_chunks, 2)))
    launch(_sum_chunks, (num_rows, num_chunks), logits, stride, vocab_size, sums)
    launch(
        _score, (num_rows,), logits, stride, sums, num_chunks, tokens, logprobs, normalizers,
        CHUNKS=padded(num_chunks), num_warps=1,
    )  # fmt: skip
