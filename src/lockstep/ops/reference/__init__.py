"""The ops in plain PyTorch: the definition that the tuned back ends are tested against.

Its library reductions choose their order from the shapes, so this back end does not keep the promise.
"""

from collections.abc import Sequence

import torch

from lockstep.ops.interface import Work, in_turn, norm_then_linear
from lockstep.ops.reference import attention, copies, drafts, engram, matrices, rows, rowwise, runs, tokens
from lockstep.ops.types import Matrix


class ReferenceOps:
    name = "reference"
    layout = "rows"

    def __init__(self, device: torch.device, dtype: torch.dtype, *, fnuz: bool = False) -> None:
        self.fnuz = fnuz
        self.device = device
        self.hardware = device.type
        self.activation_dtype = dtype

    def pack(self, matrix: Matrix) -> Matrix:
        return matrix

    def empty(self, num_bytes: int) -> torch.Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8, device=self.device)

    def record(self, work: Work) -> Work:
        return work

    def reserve_workspaces(self, lane_bytes: Sequence[int]) -> None:
        """Each op finds its own."""

    def compile(self, work: Work) -> None:
        """Nothing is compiled at run time."""

    def run_torch(self, work: Work) -> None:
        work()

    both = staticmethod(in_turn)
    normed_linear = norm_then_linear
    embed = staticmethod(matrices.embed)
    linear = staticmethod(matrices.linear)
    gated_linear = staticmethod(matrices.gated_linear)
    route = staticmethod(matrices.route)
    experts = staticmethod(matrices.experts)
    expert_terms = staticmethod(matrices.expert_terms)
    add_terms = staticmethod(matrices.add_terms)
    rms_norm = staticmethod(rowwise.rms_norm)
    add_up = staticmethod(copies.add_up)
    rotate = staticmethod(rowwise.rotate)
    store = staticmethod(rowwise.store)
    compress = staticmethod(rowwise.compress)
    hyper_read = staticmethod(rowwise.hyper_read)
    hyper_mix = staticmethod(rowwise.hyper_mix)
    hyper_write = staticmethod(rowwise.hyper_write)
    hyper_step = staticmethod(rowwise.hyper_step)
    latent_attention = staticmethod(attention.latent_attention)
    sparse_attention = staticmethod(attention.sparse_attention)
    select = staticmethod(attention.select)
    attention = staticmethod(attention.attention)
    sample = staticmethod(tokens.sample)
    score = staticmethod(tokens.score)
    survey = staticmethod(tokens.survey)
    conclude = staticmethod(tokens.conclude)
    match_ngram = staticmethod(tokens.match_ngram)
    lay_out = staticmethod(runs.lay_out)
    pick = staticmethod(runs.pick)
    accept = staticmethod(runs.accept)
    copy = staticmethod(copies.copy)
    add = staticmethod(copies.add)
    hyper_mean = staticmethod(copies.hyper_mean)
    hash_ngrams = staticmethod(engram.hash_ngrams)
    fetch_rows = staticmethod(engram.fetch_rows)
    engram_write = staticmethod(engram.engram_write)
    pool_pairs = staticmethod(rowwise.pool_pairs)
    expand_rows = staticmethod(rows.expand_rows)
    split_rows = staticmethod(rows.split_rows)
    next_tokens = staticmethod(rows.next_tokens)
    begin_drafts = staticmethod(drafts.begin_drafts)
    append_draft = staticmethod(drafts.append_draft)
    append_lookup = staticmethod(drafts.append_lookup)
