"""The problems that every entrant solves: seeded inputs, their float32 answers, and the least work they take."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

BF16 = torch.bfloat16
FP8 = torch.float8_e4m3fn
BLOCK = 128  # Of FP8 weights, along both axes.
_NUM_ALONE = 32
_ROTATED_BYTES = 400e6  # Of weights in one graph: eight times an H100's L2.

Call = Callable[[], Tensor]
# From one call's inputs to the call. Binding is not timed: buffers are made here, and plans.
Bind = Callable[..., Call]


@dataclass(frozen=True, kw_only=True)
class Case:
    shape: str
    num_rows: int
    inputs: Sequence[Sequence[Any]]  # For each call of the graph: other experts, weights or pages, so L2 cannot help.
    expected: Tensor  # float32 [rows, channels], of the first inputs.
    alone: dict[int, Sequence[Any]]  # For some of those rows, the inputs that compute it by itself.
    num_bytes: float  # Of weights or cache that a call touches.
    flops: float
    fp8: bool = False  # Activations may be rounded to FP8, and multiplied at that rate.
    in_parts: bool = False  # A call gives [rows, parts, channels], and leaves the sum of the parts to a later kernel.


def _sampled_rows(num_rows: int) -> list[int]:
    return torch.linspace(0, num_rows - 1, min(num_rows, _NUM_ALONE)).round().int().tolist()


def _num_moe_calls(num_rows: int) -> int:
    if num_rows <= 8:
        return 32
    return 8 if num_rows <= 128 else 2


def _fp8_weight(n: int, k: int, device: str) -> tuple[Tensor, Tensor]:
    codes = (torch.randn(n, k, device=device) * 64).clamp(-448, 448).to(FP8)
    return codes, (0.5 + torch.rand(-(-n // BLOCK), k // BLOCK, device=device)) / 64 / k**0.5


def _mxfp4_weight(n: int, k: int, device: str) -> tuple[Tensor, Tensor]:
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
    return codes, torch.randint(118, 122, (n, k // 32), dtype=torch.uint8, device=device)


def _decoded(codes: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return codes.float()
    if codes.dtype == FP8:
        return codes.float() * scales.repeat_interleave(BLOCK, 0)[: len(codes)].repeat_interleave(BLOCK, 1)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
    values = torch.cat([magnitudes, -magnitudes])[torch.stack([codes & 15, codes >> 4], -1).flatten(1).int()]
    return values * torch.exp2(scales.float() - 127).repeat_interleave(32, 1)


@dataclass(frozen=True, kw_only=True)
class Moe:
    """A layer of routed experts under uniform routing. A call takes `x`, `ids` and `weights`, as `Ops.experts` does."""

    format: Literal["mxfp4", "fp8"]
    hidden: int
    inner: int
    num_chosen: int
    limit: float | None = None
    num_experts: int = 256
    sizes: tuple[int, ...] = (1, 4, 8, 32, 128, 512, 4096)
    device: str = "cuda"

    def expert(self, index: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The codes and scales of gate above up, then of down."""
        torch.manual_seed(index + 1)
        weight = _mxfp4_weight if self.format == "mxfp4" else _fp8_weight
        return *weight(2 * self.inner, self.hidden, self.device), *weight(self.hidden, self.inner, self.device)

    def stacked(self) -> list[Tensor]:
        """Each of `expert`'s parts, for all experts."""
        stacks = [part.new_empty(self.num_experts, *part.shape) for part in self.expert(0)]
        for index in range(self.num_experts):
            for stack, part in zip(stacks, self.expert(index), strict=True):
                stack[index] = part
        return stacks

    def cases(self) -> Iterator[Case]:
        expert_bytes = sum(part.nbytes for part in self.expert(0))
        torch.manual_seed(0)
        counts = {size: _num_moe_calls(size) for size in self.sizes}
        draws = []  # Each call's tokens, of which every size takes the first.
        for call in range(max(counts.values())):
            largest = max(size for size, count in counts.items() if count > call)
            draws.append(self.tokens(largest))
        expected = self._answer(*draws[0])
        for size, count in counts.items():
            inputs = [[part[:size] for part in draw] for draw in draws[:count]]
            yield Case(
                shape="",
                num_rows=size,
                inputs=inputs,
                expected=expected[:size],
                alone={row: [part[row : row + 1].clone() for part in draws[0]] for row in _sampled_rows(size)},
                num_bytes=statistics.mean(len(ids.unique()) for _, ids, _ in inputs) * expert_bytes,
                flops=6 * size * self.num_chosen * self.hidden * self.inner,
                fp8=self.format == "fp8",
            )

    def tokens(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        scores, ids = torch.randn(count, self.num_experts, device=self.device).topk(self.num_chosen)
        return torch.randn(count, self.hidden, dtype=BF16, device=self.device), ids.int(), scores.softmax(-1)

    def _answer(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        chosen = ids.cpu()
        places = [(chosen == index).nonzero().to(x.device).unbind(1) for index in range(self.num_experts)]
        for index, (rows, columns) in enumerate(places):
            parts = self.expert(index)
            gate, up = (x[rows].float() @ _decoded(*parts[:2]).T).chunk(2, 1)
            if self.limit:
                gate = gate.clamp(max=self.limit)
                up = up.clamp(-self.limit, self.limit)
            out[rows] += weights[rows, columns, None] * (gate * gate.sigmoid() * up @ _decoded(*parts[2:]).T)
        return out


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """x @ weight.T. A call takes `x`, the weight's [n, k] values, and for FP8 their scales."""

    fp8: bool
    shapes: tuple[tuple[int, int], ...] = ((7168, 2112), (4096, 8192))  # k and n
    sizes: tuple[int, ...] = (1, 4, 32, 4096)
    device: str = "cuda"

    def cases(self) -> Iterator[Case]:
        for k, n in self.shapes:
            torch.manual_seed(0)
            x = torch.randn(max(self.sizes), k, dtype=BF16, device=self.device)
            num_bytes = n * k * (1 if self.fp8 else 2)
            weights = [
                _fp8_weight(n, k, self.device) if self.fp8 else (x.new_empty(n, k).normal_(std=k**-0.5), None)
                for _ in range(min(32, round(_ROTATED_BYTES / num_bytes)))
            ]
            expected = x.float() @ _decoded(*weights[0]).T
            for size in self.sizes:
                yield Case(
                    shape=f"{k}x{n}",
                    num_rows=size,
                    inputs=[(x[:size], *weight) for weight in (weights if size < 512 else weights[:4])],
                    expected=expected[:size],
                    alone={row: (x[row : row + 1], *weights[0]) for row in _sampled_rows(size)},
                    num_bytes=num_bytes,
                    flops=2 * size * n * k,
                    fp8=self.fp8,
                )


@dataclass(frozen=True, kw_only=True)
class HyperProjection:
    """A hyper-connection's 24 products with the four residual streams. An entrant also sums the streams' squares.

    A call takes float32 `streams` [rows, 4, hidden], whose values fit BF16, and float32 `fn`. The floor counts float32.
    """

    widths: tuple[int, ...] = (4096, 7168)
    sizes: tuple[int, ...] = (1, 64, 2048)
    device: str = "cuda"

    def cases(self) -> Iterator[Case]:
        for hidden, size in product(self.widths, self.sizes):
            torch.manual_seed(0)
            inputs = [self._operands(size, hidden) for _ in range(32 if size < 512 else 2)]
            streams, fn = inputs[0]
            yield Case(
                shape=f"hidden {hidden}",
                num_rows=size,
                inputs=inputs,
                expected=streams.flatten(1) @ fn.T,
                alone={row: (streams[row : row + 1], fn) for row in _sampled_rows(size)},
                num_bytes=streams.nbytes + fn.nbytes,
                flops=2 * size * fn.numel(),
                in_parts=True,
            )

    def _operands(self, num_rows: int, hidden: int) -> tuple[Tensor, Tensor]:
        streams = torch.randn(num_rows, 4, hidden, dtype=BF16, device=self.device)
        return streams.float(), torch.randn(24, 4 * hidden, device=self.device)


@dataclass(frozen=True, kw_only=True)
class Mla:
    """Causal attention of each sequence's last rows to a paged BF16 cache of latents.

    A call takes `q` [sequences, rows, heads, 576], `cache` [pages, 64, 576], `table` [sequences, pages], and the
    sequences' common length, which includes those rows.
    """

    heads: tuple[int, ...] = (16, 128)
    batch_sizes: tuple[int, ...] = (1, 32)
    sizes: tuple[int, ...] = (1, 4)
    context_tokens: int = 4096
    device: str = "cuda"

    page_tokens = 64
    latent = 512
    width = 576
    scale = 192**-0.5

    def cases(self) -> Iterator[Case]:
        torch.manual_seed(0)
        length = self.context_tokens
        num_tables = 4 * max(self.batch_sizes)
        num_pages = num_tables * length // self.page_tokens
        cache = torch.randn(num_pages, self.page_tokens, self.width, dtype=BF16, device=self.device)
        tables = torch.randperm(num_pages, dtype=torch.int32, device=self.device).view(num_tables, -1)
        for heads, batch, size in product(self.heads, self.batch_sizes, self.sizes):
            q = torch.randn(batch, size, heads, self.width, dtype=BF16, device=self.device)
            yield Case(
                shape=f"{heads} heads, batch {batch}",
                num_rows=size,
                inputs=[(q, cache, table, length) for table in tables.split(batch)[:64]],
                expected=torch.cat([self._answer(q[i], cache[tables[i]]) for i in range(batch)]),
                alone={
                    i * size + row: (q[i, row][None, None], cache, tables[i][None], length - size + 1 + row)
                    for i in (0, batch - 1)
                    for row in range(size)
                },
                num_bytes=batch * length * self.width * 2,
                flops=2 * batch * size * heads * length * (self.width + self.latent),
            )

    def _answer(self, q: Tensor, pages: Tensor) -> Tensor:
        entries = pages.flatten(0, 1).float()
        positions = torch.arange(len(entries), device=self.device)
        scores = (q.float() @ entries.T * self.scale).masked_fill(
            positions > positions[-len(q) :, None, None], -torch.inf
        )
        return (scores.softmax(-1) @ entries[:, : self.latent]).flatten(1)


@dataclass(frozen=True, eq=False)
class Fp8Pages:
    """V4's entries, in pages of 64."""

    codes: Tensor  # FP8 [pages, 64, 448]
    scales: Tensor  # uint8 [pages, 64, 7], b standing for 2^(b - 127)
    rope: Tensor  # BF16 [pages, 64, 64]

    def values(self, cells: Tensor) -> Tensor:
        """Float32 [..., 512]. Cells are numbered page by page."""
        codes, scales, rope = (part.flatten(0, 1)[cells] for part in (self.codes, self.scales, self.rope))
        return torch.cat([codes.float() * torch.exp2(scales - 127.0).repeat_interleave(64, -1), rope.float()], -1)


@dataclass(frozen=True, kw_only=True)
class SparseAttention:
    """V4's attention of each sequence's last rows to a window, and to some of the entries that pool four positions.

    A call takes `q` [sequences, rows, heads, 512], the `pages`, a table [sequences, pages] for the window and one for
    the pooled entries, `selected` [sequences, rows, count], and the sequences' common length. Nothing is rotated.
    """

    heads: tuple[int, ...] = (16, 64)
    steps: tuple[tuple[int, int], ...] = ((1, 1), (1, 6), (32, 1), (128, 1), (1, 2048))  # Sequences, and rows of each.
    context_tokens: int = 8192
    num_selected: int = 512
    device: str = "cuda"

    page_entries = 64
    window = 128
    ratio = 4
    width = 512
    entry_bytes = 448 + 7 + 2 * 64
    scale = 512**-0.5

    def cases(self) -> Iterator[Case]:
        torch.manual_seed(0)
        length = self.context_tokens
        num_tables = 2 * max(batch for batch, _ in self.steps)
        widths = [length // self.page_entries, length // self.ratio // self.page_entries]
        shape = num_tables * sum(widths), self.page_entries
        pages = Fp8Pages(
            codes=torch.randn(*shape, 448, dtype=BF16, device=self.device).mul_(64).to(FP8),
            scales=torch.randint(120, 123, (*shape, 7), dtype=torch.uint8, device=self.device),
            rope=torch.randn(*shape, 64, dtype=BF16, device=self.device),
        )
        tables = torch.randperm(shape[0], dtype=torch.int32, device=self.device).view(num_tables, -1)
        for heads, (batch, size) in product(self.heads, self.steps):
            q = torch.randn(batch, size, heads, self.width, dtype=BF16, device=self.device)
            selected = self._choose(batch, size)
            groups = [group.split(widths, 1) for group in tables.split(batch)[: 64 if size < 64 else 2]]
            recent, pooled = groups[0]
            cells = torch.cat(self.cells(recent, pooled, selected, length), -1)
            rows = [divmod(row, size) for row in _sampled_rows(batch * size)]
            yield Case(
                shape=f"{heads} heads, batch {batch}",
                num_rows=size,
                inputs=[(q, pages, *group, selected, length) for group in groups],
                expected=self._answer(q.flatten(0, 1), pages, cells.flatten(0, 1)),
                alone={
                    i * size + row: (
                        q[i, row][None, None],
                        pages,
                        recent[i][None],
                        pooled[i][None],
                        selected[i, row][None, None],
                        length - size + 1 + row,
                    )
                    for i, row in rows
                },
                num_bytes=len(cells.unique()) * self.entry_bytes + 2 * q.nbytes,
                flops=4 * cells.numel() * heads * self.width,
            )

    def cells(self, recent: Tensor, pooled: Tensor, selected: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Int32 [sequences, rows, count]: where each row's window lies, and where its selected entries do."""
        batch, size, _ = selected.shape
        stops = torch.arange(length - size, length, device=self.device)[:, None] + 1
        window = (stops + torch.arange(-self.window, 0, device=self.device)).expand(batch, -1, -1)

        def locate(table: Tensor, entries: Tensor) -> Tensor:
            pages = table.gather(1, entries.flatten(1).long() // self.page_entries).view_as(entries)
            return (pages * self.page_entries + entries % self.page_entries).int()

        return locate(recent, window), locate(pooled, selected)

    def _choose(self, batch: int, size: int) -> Tensor:
        """Any of the entries that a sequence's first row sees, in rising order."""
        num_visible = (self.context_tokens - size + 1) // self.ratio
        priorities = torch.rand(batch, size, num_visible, device=self.device)
        return priorities.topk(self.num_selected).indices.sort().values.int()

    def _answer(self, q: Tensor, pages: Fp8Pages, cells: Tensor) -> Tensor:
        answers = []
        for some_q, some_cells in zip(q.split(128), cells.split(128), strict=True):
            entries = pages.values(some_cells)
            answers.append((some_q.float() @ entries.mT * self.scale).softmax(-1) @ entries)
        return torch.cat(answers).flatten(1)
