"""The choice of experts: one warp for each row."""

from dataclasses import astuple

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import launch, padded
from lockstep.ops.cuda.primitives import LOWEST, NO_INDEX, await_inputs, best, log1p, ordered, unordered
from lockstep.ops.types import Routing, Rows


@triton.jit
def _best_groups(keys, COUNT: tl.constexpr, TOP: tl.constexpr, TERMS: tl.constexpr):
    """Which rows of [groups, members] `keys` compete."""
    groups = tl.arange(0, keys.shape[0])
    members = tl.arange(0, keys.shape[1])[None, :]
    first = tl.max(keys, 1)
    merit = first
    if TERMS == 2:
        holder = tl.min(tl.where(keys == first[:, None], members, NO_INDEX), 1)
        second = tl.max(tl.where(members == holder[:, None], LOWEST, keys), 1)
        merit = tl.where(groups < COUNT, ordered(unordered(first) + unordered(second)), LOWEST)
    tied = (merit[None, :] == merit[:, None]) & (groups[None, :] < groups[:, None])
    return tl.sum(((merit[None, :] > merit[:, None]) | tied).to(tl.int32), 1) < TOP


@triton.jit
def _route(
    logits, stride, bias, table, slots, positions, tokens, ids, weights, weights_stride, scale,
    first, count, num_shared, num_turns, turn,
    SCORING: tl.constexpr, NORMALIZE: tl.constexpr, NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr, TERMS: tl.constexpr, CHOSEN: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    lanes = tl.arange(0, GROUPS * MEMBERS)
    places = tl.arange(0, PLACES)
    experts = lanes // MEMBERS * GROUP_SIZE + lanes % MEMBERS
    real = (lanes // MEMBERS < NUM_GROUPS) & (lanes % MEMBERS < GROUP_SIZE)
    biases = 0.0 if bias is None else tl.load(bias + experts, real)
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    x = tl.load(logits + row * stride + experts, real, -float("inf"))
    if SCORING == "softmax":
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(x)
    else:
        scores = tl.sqrt(tl.maximum(x, 0.0, tl.PropagateNan.ALL) + log1p(tl.exp(-tl.abs(x))))

    if table is None:
        keys = tl.where(real, ordered(scores + biases), LOWEST)
        if NUM_GROUPS > 1:
            grouped = keys.reshape(GROUPS, MEMBERS)
            kept = _best_groups(grouped, NUM_GROUPS, TOP_GROUPS, TERMS)
            keys = tl.where(kept[:, None], grouped, LOWEST).reshape(GROUPS * MEMBERS)
        winners = tl.zeros((PLACES,), tl.int32)
        for place in tl.static_range(CHOSEN):
            _, winner = best(keys, lanes)
            keys = tl.where(lanes == winner, LOWEST, keys)
            winners = tl.where(places == place, winner, winners)
        chosen = winners // MEMBERS * GROUP_SIZE + winners % MEMBERS
    else:
        chosen = tl.load(table + tl.load(tokens + row) * CHOSEN + places, places < CHOSEN, 0)
        winners = chosen // GROUP_SIZE * MEMBERS + chosen % GROUP_SIZE

    shares = tl.where(places < CHOSEN, tl.gather(scores, winners, 0), 0.0)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    local = tl.where((chosen >= first) & (chosen < first + count), chosen - first, -1)
    shared = tl.where(position % num_turns == turn, count + places - CHOSEN, -1)
    local = tl.where(places < CHOSEN, local, shared)
    width = CHOSEN + num_shared
    tl.store(ids + row * width + places, tl.where(slot < 0, -1, local), places < width)
    tl.store(weights + row * weights_stride + places, tl.where(places < CHOSEN, shares * scale, 1.0), places < width)


def route(logits: Tensor, routing: Routing, rows: Rows, ids: Tensor, weights: Tensor) -> None:
    group_size = logits.shape[1] // routing.num_groups
    num_chosen = ids.shape[1] - routing.placement.num_shared
    launch(
        _route, (len(rows),),
        logits, logits.stride(0), routing.bias, routing.table, rows.slots, rows.positions, rows.tokens, ids, weights,
        weights.stride(0), float(routing.scale), *astuple(routing.placement),
        SCORING=routing.scoring, NORMALIZE=routing.normalize, NUM_GROUPS=routing.num_groups,
        GROUP_SIZE=group_size, TOP_GROUPS=routing.top_groups, TERMS=routing.group_terms, CHOSEN=num_chosen,
        GROUPS=padded(routing.num_groups), MEMBERS=padded(group_size), PLACES=padded(ids.shape[1]), num_warps=1,
    )  # fmt: skip
