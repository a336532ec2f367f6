"""Reference matrix products and expert routing."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.reference.blocks import decode_blocks
from lockstep.ops.reference.paged import decode_fp4, fp8_exponents, powers_of_two
from lockstep.ops.types import Experts, Matrix, Placement, Routing, Rows


def dequantize(matrix: Matrix) -> Tensor:
    """The float32 [groups * n, k] values of a matrix in the "rows" layout. Those of its `up` follow."""
    if matrix.up is not None:
        return torch.cat([dequantize(replace(matrix, up=None)), dequantize(matrix.up)])
    if matrix.format in BLOCK_TYPES:
        return decode_blocks(matrix.data, matrix.format)
    if matrix.scales is None:
        return matrix.data.float()
    if matrix.format == "mxfp4":
        return decode_fp4(matrix.data) * powers_of_two(matrix.scales).repeat_interleave(32, dim=1)
    scales = matrix.scales.repeat_interleave(matrix.block[0], dim=0).repeat_interleave(matrix.block[1], dim=1)
    return matrix.data.float() * scales[: matrix.groups * matrix.n, : matrix.k]


def embed(table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0, first_token: int | None = None) -> None:
    if first_token is not None:
        wanted = tokens - first_token
        held = wanted.clamp(0, table.groups * table.n - 1)
        embed(table, held, out, scale)
        out[held != wanted] = 0
        return
    scales = None if table.scales is None else table.scales[tokens]
    chosen = replace(table, n=len(tokens), groups=1, data=table.data[tokens], scales=scales)
    out.copy_(dequantize(chosen) * scale)


def _inputs(x: Tensor, weight: Matrix) -> Tensor:
    if weight.format != "fp8" or not weight.rounds_inputs:
        return x.float()
    scales = torch.exp2(fp8_exponents(x.float(), 128)).repeat_interleave(128, dim=-1)[..., : weight.k]
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def linear(x: Tensor, weight: Matrix, out: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> None:
    x = _inputs(x, weight)
    w = dequantize(weight)
    y = x @ w.T if x.ndim == 2 else torch.einsum("rgk,gnk->rgn", x, w.view(-1, weight.n, weight.k))
    out.copy_((y if bias is None else y + bias) * scale)


def gated_linear(x: Tensor, gate_up: Matrix, out: Tensor, limit: float | None = None) -> None:
    gate, up = (_inputs(x, gate_up) @ dequantize(gate_up).T).chunk(2, dim=1)
    if limit is not None:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    out.copy_(F.silu(gate) * up)


def best(scores: Tensor, count: int) -> Tensor:
    """The indices of the `count` largest along the last axis, best first; ties go to the lowest index."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def route(logits: Tensor, routing: Routing, rows: Rows, ids: Tensor, weights: Tensor) -> None:
    num_shared = routing.placement.num_shared
    scores = _expert_scores(logits, routing)
    if routing.table is None:
        chosen = best(_ranking(scores, routing), ids.shape[1] - num_shared)
    else:
        chosen = routing.table[rows.tokens].long()
    shares = scores.gather(1, chosen)
    if routing.normalize:
        shares = shares / (shares.sum(dim=1, keepdim=True) + 1e-20)
    weights.copy_(F.pad(shares * routing.scale, (0, num_shared), value=1))
    ids.copy_(_local_ids(chosen, routing.placement, rows))


def _expert_scores(logits: Tensor, routing: Routing) -> Tensor:
    match routing.scoring:
        case "softmax":
            return logits.softmax(dim=1)
        case "sigmoid":
            return logits.sigmoid()
        case "sqrtsoftplus":
            return torch.sqrt(F.softplus(logits))


def _ranking(scores: Tensor, routing: Routing) -> Tensor:
    """What experts are ranked by: their biased scores, or -inf outside the best groups."""
    biased = scores if routing.bias is None else scores + routing.bias
    if routing.num_groups == 1:
        return biased
    grouped: Tensor = biased.unflatten(1, (routing.num_groups, -1))
    best_groups = best(grouped.topk(routing.group_terms).values.sum(dim=2), routing.top_groups)
    is_kept = torch.zeros_like(grouped[:, :, 0], dtype=torch.bool).scatter_(1, best_groups, True)
    return grouped.masked_fill(~is_kept[:, :, None], -torch.inf).flatten(1)


def _local_ids(chosen: Tensor, placement: Placement, rows: Rows) -> Tensor:
    """The chosen experts and then the shared ones, as this rank numbers them; -1 for those that it leaves out."""
    is_held = (chosen >= placement.first) & (chosen < placement.first + placement.count)
    routed = torch.where(is_held, chosen - placement.first, -1)
    has_turn = rows.positions[:, None] % placement.num_turns == placement.turn
    shared = torch.where(has_turn, placement.count + torch.arange(placement.num_shared, device=chosen.device), -1)
    return torch.cat([routed, shared], dim=1).masked_fill(rows.slots[:, None] < 0, -1)


def experts(
    x: Tensor,
    experts: Experts,
    ids: Tensor,
    weights: Tensor,
    out: Tensor,
    add: Tensor | None = None,
    limit: float | None = None,
) -> None:
    terms = x.new_empty((*ids.shape, out.shape[1]), dtype=torch.float32)
    expert_terms(x, experts, ids, terms, limit)
    add_terms(terms, ids, weights, out, add)


def expert_terms(x: Tensor, experts: Experts, ids: Tensor, terms: Tensor, limit: float | None = None) -> None:
    for expert in set(ids.flatten().tolist()) - {-1}:
        row, j = (ids == expert).nonzero(as_tuple=True)
        inner = x.new_empty((len(row), experts.gate_up[expert].n))
        gated_linear(x[row], experts.gate_up[expert], inner, limit)
        down = experts.down[expert]
        terms[row, j] = (_inputs(inner, down) @ dequantize(down).T).to(terms.dtype)


def add_terms(terms: Tensor, ids: Tensor, weights: Tensor, out: Tensor, add: Tensor | None = None) -> None:
    total = torch.where(ids[:, :, None] < 0, 0, terms.float() * weights[:, :, None]).sum(dim=1)
    out.copy_(total if add is None else total + add)
