"""The indexer's scores, from queries that are already FP8. Nobody's choice of the best entries is timed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.kernel_contest.problems import FP8, Bind, Call, Case
from lockstep.ops.types import Paged, Rows

_HEADS = 64
_WIDTH = 128
_PAGE_ENTRIES = 64
_MAX_PAGED_ROWS = 2  # More rows of a sequence are a prefill.


class Keys(NamedTuple):
    codes: Tensor  # [pages, 64, 128]
    exponents: Tensor  # uint8 [pages, 64, 1], b standing for 2^(b - 127)

    @property
    def scales(self) -> Tensor:
        return torch.exp2(self.exponents.float() - 127)


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The scores of each sequence's last rows.

    A call takes `q` [sequences, rows, 64, 128], `weights` [sequences, rows, 64], `keys`, `table` [sequences, pages],
    the sequences' common length, and how many of each row's first scores to return. Weights are positive, since
    Lockstep stores a negative score as an integer with other bits.
    """

    sizes: tuple[tuple[int, int], ...] = ((1, 1), (1, 2), (32, 1), (32, 2), (1, 2048))  # Sequences, and rows of each.
    context_tokens: int = 32768
    device: str = "cuda"

    def cases(self) -> Iterator[Case]:
        torch.manual_seed(0)
        length = self.context_tokens
        num_tables = 2 * max(batch for batch, _ in self.sizes)
        cells = num_tables * length // _PAGE_ENTRIES, _PAGE_ENTRIES
        codes = torch.randn(*cells, _WIDTH, dtype=torch.bfloat16, device=self.device).to(FP8)
        keys = Keys(codes, torch.randint(125, 130, (*cells, 1), dtype=torch.uint8, device=self.device))
        tables = torch.randperm(len(codes), dtype=torch.int32, device=self.device).view(num_tables, -1)
        for batch, size in self.sizes:
            q = torch.randn(batch, size, _HEADS, _WIDTH, device=self.device).to(FP8)
            weights = torch.rand(batch, size, _HEADS, device=self.device)
            seen_by_all = length - size
            num_calls = 32 if size <= _MAX_PAGED_ROWS else 2
            answers = [_answer(q[i], weights[i], keys, tables[i])[:, :seen_by_all] for i in range(batch)]
            alone: dict[int, Sequence[object]] = {}
            for i, row in (0, 0), (batch - 1, size - 1):
                own = q[i, row][None, None], weights[i, row][None, None], keys, tables[i][None]
                alone[i * size + row] = *own, seen_by_all + 1 + row, seen_by_all
            yield Case(
                shape=f"batch {batch}",
                num_rows=size,
                inputs=[(q, weights, keys, table, length, seen_by_all) for table in tables.split(batch)[:num_calls]],
                expected=torch.cat(answers),
                alone=alone,
                num_bytes=batch * length * (_WIDTH + 1),
                flops=2 * batch * size * (length - size / 2) * _HEADS * _WIDTH,
                fp8=True,
            )


def _of_sequence(keys: Keys, pages: Tensor) -> tuple[Tensor, Tensor]:
    """Its codes and their scales."""
    return keys.codes.view(torch.uint8)[pages].view(FP8).flatten(0, 1), keys.scales[pages].flatten()


def _answer(q: Tensor, weights: Tensor, keys: Keys, pages: Tensor) -> Tensor:
    codes, scales = _of_sequence(keys, pages)
    entries = codes.float() * scales[:, None]
    return torch.stack([shares @ (heads.float() @ entries.T).relu() for heads, shares in zip(q, weights, strict=True)])


def lockstep(problem: Scores) -> dict[str, Bind]:
    from lockstep.ops.cuda.hopper import indexer  # Needs Triton.

    def bind(q: Tensor, weights: Tensor, keys: Keys, table: Tensor, length: int, num_returned: int) -> Call:
        batch, size = q.shape[:2]
        index = torch.arange(batch * size, dtype=torch.int32, device=q.device)
        rows = Rows(index // size, length - size + index % size, index * 0, index % size)
        no_channels = torch.empty(*keys.codes.shape[:2], 0, dtype=torch.bfloat16, device=q.device)
        paged = Paged(data=no_channels, codes=keys.codes, scales=keys.exponents, table=table, group=_WIDTH)
        scores = index.new_empty(len(rows), problem.context_tokens)

        def call() -> Tensor:
            indexer.score(q.flatten(0, 1), weights.flatten(0, 1), paged, rows, 0, scores)
            return scores.view(torch.float32)[:, :num_returned]

        return call

    return {"": bind}


def deepgemm(problem: Scores) -> dict[str, Bind]:
    """Its planning is not timed, nor is gathering a prefill's keys from their pages."""
    import deep_gemm

    @cache
    def packed(keys: Keys) -> Tensor:
        """A page holds its codes, then their float32 scales."""
        parts = [part.view(torch.uint8).flatten(1) for part in (keys.codes, keys.scales)]
        return torch.cat(parts, dim=1).view(-1, _PAGE_ENTRIES, 1, _WIDTH + 4)

    def bind(q: Tensor, weights: Tensor, keys: Keys, table: Tensor, length: int, num_returned: int) -> Call:
        batch, size = q.shape[:2]
        stops = torch.arange(length - size + 1, length + 1, dtype=torch.int32, device=q.device)
        weights = weights.flatten(0, 1)
        if size > _MAX_PAGED_ROWS:
            whole = (q[0], None), _of_sequence(keys, table[0]), weights, stops * 0, stops, length
            return lambda: deep_gemm.fp8_fp4_mqa_logits(*whole)[:, :num_returned]
        lengths = stops.repeat(batch, 1)
        plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, _PAGE_ENTRIES, deep_gemm.get_num_sms())
        paged = (q, None), packed(keys), weights, lengths, table, plan, problem.context_tokens
        return lambda: deep_gemm.fp8_fp4_paged_mqa_logits(*paged)[:, :num_returned]

    return {"": bind}
