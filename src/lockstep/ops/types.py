"""The values that ops take besides plain tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from lockstep.gguf.types import BLOCK_TYPES, BlockType

Format = Literal["dense", "fp8", "int8", "mxfp4"] | BlockType
FP8_CACHE_GROUP = 64
MICROSCALED_INPUTS = 32
TABLE_GROUP = 32  # Channels of a `HostTable` that share a scale.
MAX_MXFP4_SCALE = 2.0**33  # The Hopper kernel would read a larger one as infinite, so loading refuses it.


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """A weight of `groups` stacked [n, k] matrices: a gate above an up projection, or one matrix per head.

    In the "rows" layout, with N = groups * n:

    | format | data                                     | scales                                           |
    | dense  | [N, k] bfloat16, float16 or float32      | None                                             |
    | fp8    | [N, k] float8_e4m3fn                     | float32 [ceil(N / block[0]), ceil(k / block[1])] |
    | int8   | [N, k] int8, k a multiple of 4           | bfloat16 [N, ceil(k / 32)]                       |
    | mxfp4  | [N, k / 2] uint8, low nibble first, e2m1 | uint8 [N, k / 32], b standing for 2^(b - 127)    |
    | Q4_K.. | [N, bytes of k values] uint8             | None                                             |

    The weight is the stored value times its block's scale. FP8 blocks are powers of two up to 128, at least 16 along
    k; the last along either axis may be short. `Ops.pack` turns "rows" into the layout that a back end's kernels read.

    With `rounds_inputs`, int8 and MXFP4 kernels may round inputs to 16-bit integers, with a scale for each whole block
    of 32. FP8 ones round each 128 inputs to FP8, scaled as a `Paged` group is. `pack` may turn that on for an FP8
    matrix, unless it `needs_wide_inputs`. On the CPU it may do so for a bfloat16 matrix, whose inputs then become that.

    An FP8 matrix is `microscaled` if each 32 inputs have a scale that is a power of two, as in MXFP4.

    A format in capitals is one of ggml's `BLOCK_TYPES`, with its bytes as they lie in a GGUF file: each row is whole
    blocks, which hold their own scales. So "MXFP4" has the values of "mxfp4" in another order. Such rows are
    contiguous, but need not be aligned. If a gate or its up projection has such a type, the gated matrix is the gate
    alone, in one group, and `up` is the other. Each of an expert's three matrices may be dense or have any block type.
    """

    format: Format
    n: int
    k: int
    data: Tensor
    scales: Tensor | None = None
    block: tuple[int, int] = (1, 1)
    groups: int = 1
    gated: bool = False  # Its two groups are for `gated_linear` or `experts` alone, so `pack` may interleave them.
    up: "Matrix | None" = None  # A gated matrix's second group, where that is kept apart. `pack` packs it too.
    is_mapped: bool = False  # Its tensors are the checkpoint's own, as mapped. The loader clears this if `pack` copies.
    microscaled: bool = False
    fnuz: bool = False  # FP8 codes are e4m3fnuz.
    rounds_inputs: bool = False
    needs_wide_inputs: bool = False  # The model was trained with these inputs in 16 bits, not in FP8.
    is_vocabulary: bool = False  # Its errors reach the logits directly, so the CPU rounds its inputs more finely.
    layout: str = "rows"
    tiled: bool = False  # The cuda back end packed it for its CUDA C++ kernel.

    @property
    def has_blocks(self) -> bool:
        """Whether it or its `up` has one of ggml's block types."""
        return self.format in BLOCK_TYPES or self.up is not None

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None]:
        """Its data, and then its scales or the data of its `up`. No matrix has both."""
        return self.data, self.scales if self.up is None else self.up.data

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)


@dataclass(frozen=True)
class Experts:
    """A layer's routed experts, all of one shape and format. Kernels find them through `addresses` alone."""

    gate_up: tuple[Matrix, ...]
    down: tuple[Matrix, ...]
    addresses: Tensor  # int64 [experts, 4]: gate_up's `tensors`, then down's; 0 for None. 16-byte aligned.
    num_holders: int = 1  # So many DP ranks share out the layer, so only one id in so many is for these experts.

    @property
    def resident(self) -> bool:
        """Whether all are in the device's own memory, so that reading ahead is cheap."""
        return True

    @property
    def num_in_layer(self) -> int:
        """Among how many experts a row has chosen, for kernels to expect the number of rows that each gets."""
        return len(self.down) * self.num_holders

    @classmethod
    def of(cls, gate_up: Sequence[Matrix], down: Sequence[Matrix]) -> Self:
        table = [
            [0 if part is None else part.data_ptr() for part in (*first.tensors, *second.tensors)]
            for first, second in zip(gate_up, down, strict=True)
        ]
        return cls(tuple(gate_up), tuple(down), torch.tensor(table, dtype=torch.int64, device=down[0].data.device))


@dataclass(frozen=True)
class Rows:
    """The rows of a step, each field int32 [rows].

    A *run* is adjacent rows of one slot, at consecutive rising positions. A padding row has slot -1, and 0 in
    the other fields. Its inputs may be NaN; its outputs may be anything; it must not write to a cache.
    """

    slots: Tensor
    positions: Tensor
    tokens: Tensor
    offsets: Tensor  # The row's index within its run.

    def __len__(self) -> int:
        return self.slots.shape[0]

    def head(self, num_rows: int) -> "Rows":
        return self.part(slice(num_rows))

    def part(self, rows: slice) -> "Rows":
        return Rows(self.slots[rows], self.positions[rows], self.tokens[rows], self.offsets[rows])


@dataclass(frozen=True, kw_only=True)
class RowSplit:
    """One rank's share of a step's rows. All shares have one even length, and what is left over is padding.

    `interleaved` deals the rows out one by one. Otherwise they are cut into 2 * num_ranks blocks, and rank r gets
    blocks r and 2 * num_ranks - 1 - r. Either way a run that is cut starts anew, with offset 0.
    """

    rank: int
    num_ranks: int
    interleaved: bool
    # Written by `split_rows`:
    rows: Rows
    sources: Tensor  # For each of those, its index in the step; 0 for what is left over.
    places: Tensor  # For each row of the step, its index in all ranks' shares, laid end to end.


@dataclass(frozen=True)
class Runs:
    """The runs of a step, each field int32 [runs]. They may end in padding, which is given slot -1 and otherwise 0.

    A run's rows are its known tokens, then its drafts. Its *picks* are the rows that sample: the last known one if it
    `samples`, and its drafts. Only a run that samples may have drafts.
    """

    slots: Tensor
    num_known: Tensor
    depths: Tensor  # The most drafts to verify.
    samples: Tensor  # 0 or 1
    # Written by `lay_out`:
    num_drafts: Tensor
    row_starts: Tensor
    pick_starts: Tensor
    # Written by `accept`:
    num_accepted: Tensor
    last_rows: Tensor  # The last row committed: row_start + num_known - 1 + num_accepted, for padding too.

    def __len__(self) -> int:
        return self.slots.shape[0]


@dataclass(frozen=True, kw_only=True)
class Paged:
    """A stream's storage. Entry i of a slot covers positions [i * stride, (i + 1) * stride) and lives in the cell

        [table[slot, i // page_entries], i % page_entries]

    Position t sees the entries below (t + 1) // stride. Cells that a row cannot see may hold anything, NaN included,
    and the table entries that lead to them may be stale.

    Each page is contiguous. Either the tensors are contiguous too, or other streams lie between one page and the next.
    The pages of all tensors that an op is given are then the same number of bytes apart.

    With `codes`, an entry's leading channels are rounded and `data` holds the rest, if any. Each `group`
    of them has a scale, taken from the float32 values. A value over its scale goes to the nearest code, ties to even.

    | codes                      | scales                            | the scale                                     |
    | float8_e4m3fn              | uint8, b standing for 2^(b - 127) | 2^ceil(log2(max(amax, 1e-4) / 448))           |
    | uint8: two e2m1, low first | the same                          | 2^ceil(log2(max(amax / 6, 2^-126)))           |
    | the same                   | float8_e4m3fn                     | the nearest to max(amax / 6, 2^-9), up to 448 |

    The last FP8 group may be short. FP4 codes cover all channels, in whole groups. They have no NaN, so a group with a
    value that is not finite gets a scale that is not finite.

    With `hadamard`, an entry is multiplied by the orthonormal Hadamard matrix before it is rounded, which spreads large
    channels over all. It is then one FP8 group, and only `select` may read it.
    """

    data: Tensor  # [pages, page_entries, channels] bfloat16, float16 or float32
    table: Tensor  # int32 [slots, pages]
    stride: int = 1
    codes: Tensor | None = None  # [pages, page_entries, bytes]
    scales: Tensor | None = None  # [pages, page_entries, groups]
    group: int = FP8_CACHE_GROUP  # 16, 32, 64 or 128
    hadamard: bool = False

    @property
    def page_entries(self) -> int:
        return self.data.shape[1]

    @property
    def is_fp4(self) -> bool:
        return self.codes is not None and self.codes.dtype == torch.uint8

    @property
    def has_fp8_scales(self) -> bool:
        return self.scales is not None and self.scales.dtype == torch.float8_e4m3fn

    @property
    def rounds_queries(self) -> bool:
        """Whether `select` treats its queries as these keys were."""
        return self.is_fp4 or self.hadamard

    @property
    def num_coded(self) -> int:
        """How many leading channels are rounded."""
        if self.codes is None:
            return 0
        return 2 * self.codes.shape[2] if self.is_fp4 else self.codes.shape[2]

    @property
    def width(self) -> int:
        return self.num_coded + self.data.shape[2]

    @property
    def capacity(self) -> int:
        """The most entries that a slot can have."""
        return self.table.shape[1] * self.page_entries

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in (self.data, self.codes, self.scales) if part is not None]


@dataclass(frozen=True)
class Window:
    """The recent entries of a stride-1 stream that a row attends to, clipped at position 0.

    Without `block`, position t sees t - size + 1 ... t. With it, every row of a run that starts at position p sees
    p - size ... p + block - 1: the context before the run, and all of the run's `block` rows.
    """

    cache: Paged
    size: int
    block: int = 0


@dataclass(frozen=True)
class Candidates:
    """For each row, some blocks of `block_entries` consecutive entries, to which later selections are confined.

    A block scores as its best visible entry does. The block of the newest visible entry is always a candidate.
    """

    blocks: Tensor  # int32 [rows, count]: ascending, then -1s.
    block_entries: int  # A power of two.

    @property
    def capacity(self) -> int:
        """The most entries in a row's blocks."""
        return self.blocks.shape[1] * self.block_entries


@dataclass(frozen=True)
class Norm:
    """RMS normalisation of the first `width` channels. With `bias` it is LayerNorm: the mean is taken off first."""

    width: int
    eps: float
    weight: Tensor | None = None  # float32 [width]
    bias: Tensor | None = None  # float32 [width]


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotation of `2 * len(frequencies)` channels from `start`, by the float32 product position * frequency."""

    frequencies: Tensor  # float32 [pairs]; negated frequencies turn back.
    start: int
    interleaved: bool  # Pair i is channels (2i, 2i + 1), or else (i, i + pairs).
    magnitude: float = 1.0  # Multiplies the cosine and the sine.


@dataclass(frozen=True)
class HeadRotation:
    """What attention does around itself where the values were rotated as keys, as in V4."""

    queries: Rope
    results: Rope  # The same, with negated frequencies.
    norm: Norm | None = None  # Of each whole query, before it is rotated.


@dataclass(frozen=True)
class Placement:
    """The experts that this rank holds: `count` routed ones from `first`, renumbered from 0, then `num_shared` more.

    A row takes the shared ones, with weight 1, on the rank whose `turn` is its position modulo `num_turns`.
    """

    first: int = 0
    count: int = 1 << 20
    num_shared: int = 0
    num_turns: int = 1
    turn: int = 0


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How router logits become experts and weights.

    Experts are ranked by score + `bias`. With `num_groups` above 1, only those in the `top_groups` best groups of
    consecutive experts compete, a group counting as the sum of its `group_terms` (1 or 2) best. With `table`, the
    experts are table[token] instead. The weights are the chosen scores, without the bias, divided by their sum + 1e-20
    if `normalize`, times `scale`.
    """

    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    normalize: bool
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    group_terms: int = 2
    bias: Tensor | None = None  # float32 [experts]
    table: Tensor | None = None  # int32 [vocabulary, chosen]
    placement: Placement = Placement()


@dataclass(frozen=True, kw_only=True)
class HyperWeights:
    """One hyper-connection over 4 streams. `fn` has 24 rows (pre, post, a 4x4 matrix), or 4 (pre alone) at the head."""

    fn: Tensor  # float32 [24 or 4, 4 * hidden]
    base: Tensor  # float32 [24 or 4]
    scale: Tensor  # float32 [3 or 1]
    norm_eps: float
    eps: float
    iterations: int


@dataclass(frozen=True, kw_only=True)
class NgramHashes:
    """Hashes of the n-grams that end at a position. Each gives a row of a table.

    With y[j] the folded token j positions back, hash h is the XOR of y[j] * multipliers[h, j] over all j. A multiplier
    of 0 leaves a token out. The row is first_rows[h] + hash % moduli[h].
    """

    folded: Tensor  # int32 [vocabulary]
    pad_token: int  # Stands before position 0.
    multipliers: Tensor  # int64 [hashes, longest n-gram]. No product exceeds 63 bits.
    moduli: Tensor  # int32 [hashes]
    first_rows: Tensor  # int32 [hashes]


@dataclass(frozen=True, kw_only=True)
class HostTable:
    """FP8 rows that stay in host memory: pinned for a GPU, which reads them in place, or else perhaps a mapped file."""

    codes: Tensor  # float8_e4m3fn [table rows, width], contiguous
    scales: Tensor  # uint8 [table rows, width / 32], contiguous, b standing for 2^(b - 127)
    is_mapped: bool = False  # Its rows may have to come from the disk.


@dataclass(frozen=True, kw_only=True)
class SlotTable:
    """Each running request's tokens and sampling parameters, on the device. Fields are [slots] unless noted."""

    tokens: Tensor  # int32 [slots, positions]: prompt, output, then the drafts in flight.
    lengths: Tensor  # int32: positions run and committed. tokens[slot, length] is the next to run.
    prompt_lengths: Tensor  # int32
    seeds: Tensor  # int64
    temperature: Tensor  # float32; 0 is greedy, anything else is at least 1e-6.
    top_k: Tensor  # int32; at least the vocabulary size when off.
    top_p: Tensor  # float32; 1 is off.
    min_p: Tensor  # float32; 0 is off.
    frequency_penalty: Tensor  # float32
    presence_penalty: Tensor  # float32
    repetition_penalty: Tensor  # float32
    num_biases: Tensor  # int32
    bias_tokens: Tensor  # int32 [slots, biases], distinct within a slot.
    bias_values: Tensor  # float32 [slots, biases]
    bias_bans: Tensor  # int32 [slots, biases]: the token cannot be drawn for a position below this.


@dataclass(frozen=True, kw_only=True)
class DraftTable:
    """Each slot's proposal, on the device. Its tokens lie in the slot table, from tokens[slot, length + 1] on."""

    counts: Tensor  # int32 [slots]: the number of drafts.
    matches: Tensor  # int32 [slots]: the number of tokens that lookup matched, or 0.
    sources: Tensor  # Contiguous int32 [slots, depth]: 0 for a draft that was drawn, 1 for one that was looked up.
    confidences: Tensor  # Contiguous float32 [slots, depth]
    logprobs: Tensor  # Likewise, of the drafts that were drawn.

    @property
    def depth(self) -> int:
        return self.sources.shape[1]


@dataclass(frozen=True)
class Draws:
    """Each row's token, its float32 logprob, and the logsumexp of the row's logits."""

    tokens: Tensor
    logprobs: Tensor
    normalizers: Tensor


@dataclass(frozen=True)
class Surveyed:
    """Where a slice of the vocabulary lies, and how each row comes by its token.

    Without `rows`, every token is `given`. With them a token is drawn as `Ops.sample` says, unless the row samples
    under top-k, top-p or min-p: then it must be `given`.
    """

    first_token: int
    vocab_size: int
    table: SlotTable | None = None
    rows: Rows | None = None
    masks: Tensor | None = None  # Of the whole vocabulary.
    given: Tensor | None = None
