"""Drawing and scoring tokens from slices of the vocabulary. A survey is one record for each chunk of a slice."""

import triton
import triton.language as tl
from torch import Tensor, float32, int32

from lockstep.ops.cuda.launch import Workspace, launch, padded
from lockstep.ops.cuda.primitives import LOWEST, await_inputs, best, ordered, unordered
from lockstep.ops.cuda.tokens import CHUNK, adjusted_logits, gumbel_noise, table_arguments
from lockstep.ops.types import Draws, Surveyed
from lockstep.ops.workspace import SAMPLED_ROWS

# A record's float32 fields.
_TOP = tl.constexpr(0)  # The largest logit,
_MASS = tl.constexpr(1)  # and the sum of exp(logit - that).
_TOKEN = tl.constexpr(2)  # The chunk's candidate, or -1.
_LOGIT = tl.constexpr(3)  # Its logit.
_ADJUSTED_TOP = tl.constexpr(4)  # The largest logit after penalties, biases and masks.
_NOISY = tl.constexpr(5)  # The candidate's (adjusted logit - that) / temperature + noise.
_TEMPERATURE = tl.constexpr(6)
_WORDS = tl.constexpr(8)


@triton.jit
def _truncates(table, slot, vocab_size):
    cuts = (tl.load(table.top_k + slot) < vocab_size) | (tl.load(table.top_p + slot) < 1.0)
    return (tl.load(table.temperature + slot) != 0.0) & (cuts | (tl.load(table.min_p + slot) > 0.0))


@triton.jit
def _sum_in_any_order(shares):
    """Of values up to 1, as integers: each variant of the kernel deals them to its threads differently."""
    has_nan = tl.max((shares != shares).to(tl.int32)) > 0
    total = tl.sum((tl.where(shares == shares, shares, 0.0) * 2.0**40).to(tl.int64))
    return tl.where(has_nan, float("nan"), total.to(tl.float32) * 2.0**-40)


@triton.jit(do_not_specialize=["first_token", "width"])
def _survey(
    logits, stride, first_token, width, vocab_size, table, table_strides, slots, positions, masks, masks_stride, given,
    adjusted, counts, out,
):  # fmt: skip
    """Grid: (rows, chunks)."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    tokens = first_token + columns
    first = first_token + tl.program_id(1) * CHUNK
    end = first_token + width
    x = tl.load(logits + row * stride + columns, columns < width, -float("inf"))

    token = 0  # A padding row's
    if given is not None:
        token = tl.load(given + row)
    adjusted_top = 0.0
    noisy = 0.0
    temperature = 0.0
    if slots is not None:
        slot = tl.load(slots + row).to(tl.int64)
        position = tl.load(positions + row)
        token = tl.where(slot < 0, 0, token)
        draws = slot >= 0
        if given is not None:
            draws &= ~_truncates(table, tl.maximum(slot, 0), vocab_size)
        if draws:
            temperature = tl.load(table.temperature + slot)
            y = adjusted_logits(
                x, row, first, end, table, table_strides, slot, position, masks, masks_stride,
                adjusted + chunk * CHUNK, counts + chunk * CHUNK,
            )  # fmt: skip
            key, token = best(tl.where(tokens < end, ordered(y), LOWEST), tokens)
            adjusted_top = unordered(key)
            if (temperature != 0.0) & (adjusted_top > -float("inf")):
                noise = gumbel_noise(tl.load(table.seeds + slot), position + 1, tokens)
                keys = ordered(tl.div_rn(y - adjusted_top, temperature) + noise)
                key, token = best(tl.where(tokens < end, keys, LOWEST), tokens)
                noisy = unordered(key)

    is_held = (token >= first) & (token < tl.minimum(first + CHUNK, end))
    top = tl.maximum(tl.max(x), -1e30)
    record = out + chunk * _WORDS
    tl.store(record + _TOP, top)
    tl.store(record + _MASS, _sum_in_any_order(tl.exp(x - top)))
    tl.store(record + _TOKEN, tl.where(is_held, token, -1).to(tl.float32))
    tl.store(record + _LOGIT, tl.load(logits + row * stride + token - first_token, is_held, 0.0))
    tl.store(record + _ADJUSTED_TOP, adjusted_top)
    tl.store(record + _NOISY, noisy)
    tl.store(record + _TEMPERATURE, temperature)


def survey(workspace: Workspace, logits: Tensor, surveyed: Surveyed, out: Tensor) -> None:
    rows = surveyed.rows
    masks = surveyed.masks
    table = (None, None) if surveyed.table is None else table_arguments(surveyed.table)
    for start in range(0, len(logits), SAMPLED_ROWS):
        batch = slice(start, start + SAMPLED_ROWS)
        grid = len(out[batch]), out.shape[1]
        per_token = (*grid, CHUNK.value)
        adjusted, counts = workspace.take((float32, per_token), (int32, per_token))
        launch(
            _survey, grid, logits[batch], logits.stride(0), surveyed.first_token, logits.shape[1], surveyed.vocab_size,
            *table, *((None, None) if rows is None else (rows.slots[batch], rows.positions[batch])),
            *((None, 0) if masks is None else (masks[batch], masks.stride(0))),
            None if surveyed.given is None else surveyed.given[batch], adjusted, counts, out[batch].view(float32),
            num_warps=16,
        )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def _conclude(surveys, num_ranks, num_rows, num_chunks, tokens, logprobs, normalizers, RECORDS: tl.constexpr):
    """Grid: (rows). Its records are in order of their tokens."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, RECORDS)
    exists = index < num_ranks * num_chunks
    records = surveys + ((index // num_chunks * num_rows + row) * num_chunks + index % num_chunks) * _WORDS
    tops = tl.load(records + _TOP, exists, -1e30)
    masses = tl.load(records + _MASS, exists, 0.0)
    candidates = tl.load(records + _TOKEN, exists, -1.0).to(tl.int32)
    logits = tl.load(records + _LOGIT, exists, 0.0)
    adjusted_tops = tl.load(records + _ADJUSTED_TOP, exists, -float("inf"))
    noisy = tl.load(records + _NOISY, exists, 0.0)
    temperature = tl.load(surveys + row * num_chunks * _WORDS + _TEMPERATURE)

    top = tl.max(tops)
    normalizer = top + tl.log(tl.sum(masses * tl.exp(tops - top)))
    scores = adjusted_tops
    if temperature != 0.0:
        adjusted_top = tl.max(tl.where(candidates >= 0, adjusted_tops, -1e30))
        scores = tl.div_rn(adjusted_tops - adjusted_top, temperature) + noisy
    _, winner = best(tl.where(candidates >= 0, ordered(scores), LOWEST), index)
    tl.store(tokens + row, tl.max(tl.where(index == winner, candidates, 0)))
    tl.store(logprobs + row, tl.sum(tl.where(index == winner, logits, 0.0)) - normalizer)
    tl.store(normalizers + row, normalizer)


def conclude(surveys: Tensor, out: Draws) -> None:
    num_ranks, num_rows, num_chunks, _ = surveys.shape
    launch(
        _conclude, (num_rows,), surveys.view(float32), num_ranks, num_rows, num_chunks, out.tokens, out.logprobs,
        out.normalizers, RECORDS=padded(num_ranks * num_chunks), num_warps=1,
    )  # fmt: skip
