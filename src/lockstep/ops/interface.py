"""The one set of ops that models, drafters and the sampler are written in.

Rules for every op and every tuned back end:

- A row's bits depend on that row's inputs alone. The number of rows or threads may choose how work is scheduled,
  never how it is summed. Sums are in float32, and ties go to the lowest index.
- Results go into the `out` buffers given. No op reads a tensor's value on the host, so any sequence of ops can be
  recorded once and replayed on new contents of the same buffers.
- Float tensors are in the back end's `activation_dtype` unless noted. They may be strided views whose last axis is
  contiguous. Integer tensors are contiguous int32.
- NaN in one row stays in that row, and never yields an index out of range.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from lockstep.ops.types import (
    Candidates,
    DraftTable,
    Draws,
    Experts,
    HeadRotation,
    HostTable,
    HyperWeights,
    Matrix,
    NgramHashes,
    Norm,
    Paged,
    Rope,
    Routing,
    Rows,
    RowSplit,
    Runs,
    SlotTable,
    Surveyed,
    Window,
)
from lockstep.ops.update import Update

Work = Callable[[], None]
A = TypeVar("A")
B = TypeVar("B")


def in_turn(first: Callable[[], A], second: Callable[[], B], *, second_can_wait: bool = False) -> tuple[A, B]:
    """`Ops.both`, for a back end that has one queue."""
    second_result = second()
    return first(), second_result


def norm_then_linear(ops: "Ops", x: Tensor, norm: Norm, normed: Tensor, weight: Matrix, out: Tensor) -> None:
    """`Ops.normed_linear`, for a back end that does not fuse the two."""
    ops.rms_norm(x, norm, normed)
    ops.linear(normed, weight, out)


class Ops(Protocol):
    @property
    def name(self) -> str:
        """`reference`, `cuda` or `cpu`."""

    @property
    def hardware(self) -> str:
        """What the bits depend on besides the build: the card, or the SIMD level."""

    @property
    def device(self) -> torch.device: ...

    @property
    def activation_dtype(self) -> torch.dtype: ...

    @property
    def layout(self) -> str:
        """The `Matrix.layout` that this back end's kernels read."""

    @property
    def fnuz(self) -> bool:
        """Whether its kernels read FP8 weights as e4m3fnuz, as AMD's MI300 does."""

    def pack(self, matrix: Matrix) -> Matrix:
        """`matrix`, which is on the device in the "rows" layout, in `layout`. The result may be copied bytewise."""

    def empty(self, num_bytes: int) -> Tensor:
        """Aligned uint8 memory of the kind that weights are best kept in."""

    def reserve_workspaces(self, lane_bytes: Sequence[int]) -> None:
        """Allocate the memory in which ops keep their partial results, as `WorkspaceBounds` has sized it."""

    # Recording

    def record(self, work: Work) -> Work:
        """A function that repeats the ops that `work` calls. `work` has run or been compiled, and is not run now."""

    def compile(self, work: Work) -> None:
        """Build, side by side, whatever kernels `work` needs, without running its ops or `run_torch`."""

    def run_torch(self, work: Work) -> None:
        """Run PyTorch calls between ops so that a recording repeats them: collectives, and the moving of experts.

        A model's arithmetic belongs in ops.
        """

    def both(self, first: Callable[[], A], second: Callable[[], B], *, second_can_wait: bool = False) -> tuple[A, B]:
        """Their results. A recording may run their ops side by side, so neither may touch what the other writes.

        `second_can_wait` says that `second` is shorter than `first`.
        """

    # Matrices. A dense matrix is in the model's dtype or, under float32, in any float dtype.

    def embed(
        self, table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0, first_token: int | None = None
    ) -> None:
        """out[r] = scale * table[tokens[r]], for a dense or int8 table. `out` may be float32.

        With `first_token`, the table holds only a part of the vocabulary, from that token on. Other tokens get zeros.
        """

    def linear(self, x: Tensor, weight: Matrix, out: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> None:
        """out = scale * (x @ weight.T + bias). `out` may be float32; `bias` is float32 [n].

        `x` is [rows, k] and `out` [rows, n]; or they are [rows, groups, k] and [rows, groups, n], group by group.
        """

    def normed_linear(self, x: Tensor, norm: Norm, normed: Tensor, weight: Matrix, out: Tensor) -> None:
        """The bits of `rms_norm` into `normed`, and then of `linear`. `normed` may be left unwritten."""

    def gated_linear(self, x: Tensor, gate_up: Matrix, out: Tensor, limit: float | None = None) -> None:
        """out = silu(min(gate, limit)) * clamp(up, -limit, limit), from the two groups of `gate_up`."""

    def route(self, logits: Tensor, routing: Routing, rows: Rows, ids: Tensor, weights: Tensor) -> None:
        """Choose experts from float32 `logits`, best first, into `ids` and float32 `weights`.

        Both are [rows, chosen + shared], as `routing.placement` numbers them. An expert that is another rank's to
        compute, and every expert of a padding row, gets the id -1.
        """

    def experts(
        self,
        x: Tensor,
        experts: Experts,
        ids: Tensor,
        weights: Tensor,
        out: Tensor,
        add: Tensor | None = None,
        limit: float | None = None,
    ) -> None:
        """out[r] = the sum, in order of j, of weights[r, j] * expert ids[r, j] of x[r]; then + add[r].

        An expert is `gated_linear` then `linear`. Ids of -1 are skipped; the others are distinct within a row, except
        that a `Routing.table` may repeat one.
        """

    def expert_terms(self, x: Tensor, experts: Experts, ids: Tensor, terms: Tensor, limit: float | None = None) -> None:
        """terms[r, j] = expert ids[r, j] of x[r], or is left as it is where the id is -1.

        `terms` is contiguous [rows, chosen, width]. It is float32 if the down projections have a block type, and
        otherwise in the dtype of `x`.
        """

    def add_terms(self, terms: Tensor, ids: Tensor, weights: Tensor, out: Tensor, add: Tensor | None = None) -> None:
        """The weighted sum that ends `experts`. After `expert_terms` it gives that op's bits."""

    # Rows

    def copy(self, x: Tensor, out: Tensor, sources: Tensor | None = None, targets: Tensor | None = None) -> None:
        """out[targets[r]] = x[sources[r]], rounded to the dtype of `out`. An absent index is r itself.

        Both are [rows, width] or [rows, groups, width], and either may be float32. `x` may be a view from `expand`.
        A row with a negative index is skipped; the other targets are distinct.
        """

    def add(self, x: Tensor, out: Tensor) -> None:
        """out += x, for tensors as `copy` takes them."""

    def rms_norm(self, x: Tensor, norm: Norm, out: Tensor, add: Update | None = None, scale: float = 1.0) -> None:
        """out = norm(x), for [rows, width] and a norm with a weight and no bias. `x` may be float32.

        With `add`, first x += scale * add in place; `x` is then the float32 residual.
        """

    def add_up(self, parts: Tensor, out: Tensor) -> None:
        """out = parts[0] + parts[1] + ..., in that order. Both are contiguous, and may be float32."""

    def rotate(self, x: Tensor, rope: Rope, rows: Rows, out: Tensor, norm: Norm | None = None) -> None:
        """Normalise, then rotate, each head of [rows, heads, channels]; other channels are copied. `out` may be `x`."""

    def store(self, x: Tensor, cache: Paged, rows: Rows, norm: Norm | None = None, rope: Rope | None = None) -> None:
        """Treat [rows, heads, channels] as `rotate` does and write each row at its position in a stream.

        At a stride above 1, only a row that ends a group is written: as that group's entry, rotated to its first
        position. `x` may be float32. A stream with rounded channels has one head.
        """

    def hyper_read(self, streams: Tensor, weights: HyperWeights, out: Tensor) -> None:
        """Sum float32 `streams` [rows, 4, hidden] into float32 `out` [rows, hidden], weighted by their own `pre`."""

    def hyper_mix(self, streams: Tensor, weights: HyperWeights, mix: Tensor, pre: Tensor | None = None) -> None:
        """Float32 `mix` [rows, 20] gets `post` and then the Sinkhorn matrix C, row-major.

        Contiguous float32 `pre` [rows, 4] is for a model whose next connection sums the streams with this one's.
        """

    def hyper_write(self, streams: Tensor, update: Tensor, mix: Tensor) -> None:
        """streams[k] = post[k] * update + the sum over j of C[j, k] * streams[j], in place."""

    def hyper_step(
        self, streams: Tensor, update: Update | None, mix: Tensor, pre: HyperWeights | Tensor, norm: Norm, out: Tensor
    ) -> None:
        """From one sublayer to the next: `hyper_write` if there is an `update`, a weighted sum, and `rms_norm`.

        The sum is `hyper_read` if `pre` is a connection's weights, and `hyper_mean` if it is a tensor.
        """

    def hyper_mean(self, streams: Tensor, out: Tensor, pre: Tensor | None = None) -> None:
        """out[r] = the sum, in order, of the four float32 streams[r], divided by 4. `out` may be float32.

        With contiguous float32 `pre` [rows, 4], each stream is multiplied by its weight instead.
        """

    # Engram

    def hash_ngrams(self, hashes: NgramHashes, history: Paged, rows: Rows, out: Tensor) -> None:
        """Write each row's table rows to `out` [rows, hashes], or -1s for padding.

        Tokens before a row's run are read from `history`, a float32 stream of width 1, to which its own is written.
        """

    def fetch_rows(self, table: HostTable, indices: Tensor, out: Tensor) -> None:
        """out[r, h] = the values of table[indices[r, h]], or zeros for an index of -1."""

    def engram_write(self, streams: Tensor, memory: Tensor, weights: Tensor, eps: float) -> None:
        """Add a value to each stream under a gate, in place. `memory` [rows, 5, hidden] is four keys, then the value.

        With s = the sum of rms(streams[k]) * rms(key k) * weights[k] / sqrt(hidden), the gate of stream k is
        sigmoid(sign(s) * sqrt(max(|s|, 1e-6))). `weights` is contiguous float32 [4, hidden], and `eps` is that of rms.
        """

    # Attention. The step's own rows are already stored, and are read back from the cache like any others.

    def attention(self, q: Tensor, keys: Paged, values: Paged, rows: Rows, scale: float, out: Tensor) -> None:
        """Causal grouped-query attention. `q` and `out` are [rows, heads, channels]; an entry holds every KV head."""

    def latent_attention(self, q: Tensor, cache: Paged, rows: Rows, scale: float, out: Tensor) -> None:
        """Causal attention in which all heads share each entry: the key is all of it, the value its first channels.

        `q` is [rows, heads, cache.width] and `out` [rows, heads, value channels].
        """

    def sparse_attention(
        self,
        q: Tensor,
        rows: Rows,
        scale: float,
        out: Tensor,
        window: Window | None = None,
        cache: Paged | None = None,
        selected: Tensor | None = None,
        sinks: Tensor | None = None,
        rotation: HeadRotation | None = None,
    ) -> None:
        """`latent_attention` with one softmax over `window` and the entries of `cache`; one of the two may be absent.

        Of `cache`, a row reads only its `selected` entries (as `select` writes them), or without that all it can see.
        Float32 `sinks` [heads] each add an unscaled logit that has no value.

        With `rotation`, `rotate` is applied to the queries before and to the results after. `q` may be overwritten.
        """

    def select(
        self,
        q: Tensor,
        weights: Tensor,
        keys: Paged,
        rows: Rows,
        out: Tensor,
        among: Candidates | None = None,
        nominate: Candidates | None = None,
        rope: Rope | None = None,
    ) -> None:
        """Write the indices of each row's best visible entries to `out` [rows, count]: ascending, then -1s.

        An entry scores the sum over h of weights[r, h] * relu(q[r, h] . key), and -0 equals 0. `weights` is float32.
        The queries are first rotated by `rope`, and then rounded as the keys were if `keys.rounds_queries`. Either may
        overwrite `q`.

        A row chooses `among` its candidates alone, if they are given, and they hold at least `count` visible entries or
        all. Or else it may `nominate` them for later calls. Scratch memory is bounded whatever the number of rows.
        """

    def pool_pairs(self, x: Tensor, raw: Paged, rows: Rows, out: Tensor) -> None:
        """For a row at an odd position, the sum of its u and that of the position before, under a softmax of their z.

        The softmax is per channel. `x` and `raw` are as in `compress`. `out` is float32, and other rows get zeros.
        """

    def compress(self, x: Tensor, raw: Paged, ape: Tensor, norm: Norm, rope: Rope, cache: Paged, rows: Rows) -> None:
        """For each row that ends a group of r = `cache.stride` positions, write that group's entry to `cache`.

        Float32 `x` holds each row's [u | z]. Positions before a row's run are read from `raw`, a float32 stride-1
        stream. A row is written to `raw` for later steps, unless its entry of `raw.table` is negative.

        `ape` is float32 [r, channels of z]. The entry is the sum of u under a per-channel softmax of
        z + ape[position % r], normalised, then rotated to the group's first position. If u is twice as wide as an
        entry, groups overlap: the pool is the first halves of the previous group, if there is one, and the second
        halves of this one.
        """

    # Tokens. `logits` are float32 [rows, vocabulary], and are left unchanged.

    def sample(self, logits: Tensor, table: SlotTable, rows: Rows, out: Tensor, masks: Tensor | None = None) -> None:
        """Draw the token for position + 1 of each row. Here the rows need not form runs. A padding row draws 0.

        1. Each token that occurs c > 0 times in tokens[slot, prompt_length : position + 1] has its logit divided (if
           negative, multiplied) by the repetition penalty, then lowered by c * frequency + presence.
        2. Biases are added. Banned tokens get -inf, as do those whose bit is clear in `masks`, which is int32
           [rows, ceil(vocabulary / 32)] with token t at bit t % 32 of word t // 32.
        3. At temperature 0 the best token wins. Otherwise, with p = softmax(logits / temperature), a token may be drawn
           if fewer than top_k tokens rank above it, their p sums to less than top_p, and p >= min_p * max(p).
        4. Of those, the largest (logit - max) / temperature + `gumbel_noise(seed, position + 1)` wins.
        """

    def score(self, logits: Tensor, tokens: Tensor, logprobs: Tensor, normalizers: Tensor) -> None:
        """normalizers[r] = logsumexp(logits[r]), and logprobs[r] = logits[r, tokens[r]] - that; all float32."""

    def survey(self, logits: Tensor, surveyed: Surveyed, out: Tensor) -> None:
        """Sum up one rank's slice of the logits for `conclude`, in a form that is the back end's own.

        `out` is contiguous int32 [rows, chunks, 8], with at least one chunk for each `SAMPLED_TOKENS` of the slice.
        """

    def conclude(self, surveys: Tensor, out: Draws) -> None:
        """`sample` and `score`, up to rounding, from the surveys of all slices in order: [ranks, rows, chunks, 8]."""

    def match_ngram(self, table: SlotTable, slots: Tensor, longest: int, ends: Tensor, sizes: Tensor) -> None:
        """For each slot, find where the last tokens of tokens[slot, : length + 1] occurred before.

        `sizes` gets the size of the longest such suffix, up to `longest`, and `ends` the position, below `length`, at
        which its latest occurrence ends. Both are 0 if there is none or the slot is -1.
        """

    # Runs. `rows` and `picks` must have room for them all; what is left over becomes padding.

    def lay_out(self, runs: Runs, table: SlotTable, num_proposed: Tensor, rows: Rows) -> None:
        """Fill `rows` with each run's tokens, from its length on. Drafts number min(depth, num_proposed[slot])."""

    def pick(self, runs: Runs, rows: Rows, hidden: Tensor, picks: Rows, out: Tensor) -> None:
        """Copy the rows that sample to `picks`, and theirs of `hidden` to `out`. Offsets count among the picks."""

    def accept(self, runs: Runs, table: SlotTable, drawn: Tensor) -> None:
        """Keep each run's drafts while they equal its picks' `drawn`, append the next draw, and advance its length."""

    # Rows that derive from a step's rows. Call `embed` or `copy` between these ops and attention on their results.

    def expand_rows(self, rows: Rows, out: Rows, shift: int = 0, filler: int = 0) -> None:
        """Make each row a run of len(out) // len(rows) rows, which starts at max(its position + shift, 0).

        A run's first token is the row's own, and the others are `filler`. Padding becomes padding.
        """

    def split_rows(self, rows: Rows, split: RowSplit) -> None:
        """Fill `split` with its rank's share of `rows`."""

    def next_tokens(self, table: SlotTable, rows: Rows, out: Tensor) -> None:
        """out[r] = tokens[slot, position + 1], or 0 for padding."""

    # Drafts. `cursors` have one row for each slot that drafts: its newest token. No op writes a committed token.

    def begin_drafts(self, table: SlotTable, drafts: DraftTable, cursors: Rows) -> None:
        """Zero every slot's count, match and sources. Put each of `cursors.slots` on tokens[slot, length]."""

    def append_draft(
        self,
        table: SlotTable,
        drafts: DraftTable,
        cursors: Rows,
        logprobs: Tensor,
        confidence_logits: Tensor | None = None,
    ) -> None:
        """Append `cursors.tokens` to each proposal that is not full, and move the cursor's position on to that draft.

        Its confidence is the sigmoid of `confidence_logits` or, without those, exp(logprob). Both are float32 [rows].
        """

    def append_lookup(
        self,
        table: SlotTable,
        drafts: DraftTable,
        slots: Tensor,
        ends: Tensor,
        sizes: Tensor,
        min_match: int,
        max_match: int,
    ) -> None:
        """Fill proposals with what followed `match_ngram`'s matches of at least `min_match` tokens, and note the sizes.

        A continuation that runs into the present repeats itself. Its token i has the confidence 1 - 1 / (size + i + 1).
        If it agrees with all of a slot's drafts, it lengthens them. Otherwise it replaces them from the first that
        differs, but only if the match has `max_match` tokens and that draft's confidence is not higher.
        """
