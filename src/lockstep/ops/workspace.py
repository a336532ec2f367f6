"""The most workspace that each GPU op takes, known without a GPU and without Triton.

A bound holds on every card, for the rows given and for any fewer. A test compares them with what the ops really take.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lockstep.ops.footprint import round_up
from lockstep.ops.interface import A, B
from lockstep.ops.types import Candidates, HeadRotation, Paged, Window

SPREAD_BYTES = 2**30  # Attention spreads a row over the card only if the partial results of all rows fit in this.
PHASED_BYTES = 16 << 20  # It finds the logits in a phase of their own only if they fit in this.
NARROW_SPREAD_TILES = 64  # Attention with a window spreads up to so many tiles of 16 heads,
NARROW_PARTIAL_BYTES = 16 * (512 * 2 + 8)  # and keeps this much for each block of 64 entries.
SCORE_BYTES = 2**29  # The indexer takes rows in batches whose scores fit in this.
EXPANDED_ABOVE_ROWS = 512  # For more rows a product may first decode its weights to 16 bits,
EXPANDED_BYTES = 2**27  # if they then fit in this.
SAMPLED_ROWS = 512  # The sampler takes so many rows at a time,
SAMPLED_TOKENS = 4096  # and one of its programs so many tokens.
LOOKUP_PARTS = 32  # N-gram lookup shares a request's history among so many programs.

_SMALL_PARTS_BYTES = 16 << 20  # Split sums of few rows, tables of tiles, and alignment.
_ROUNDED_SEGMENT_BYTES = 352  # Up to 256 inputs, rounded for a block type.
_SPREAD_ROWS = 128  # The most that the Triton attention kernel spreads.
_HOPPER_LANES = 132 * 64  # Heads of rows that the Hopper attention kernel keeps partial results for.
_HOPPER_LANE_BYTES = 1056  # For each segment.


def num_listed_entries(cache: Paged | None, selected: Tensor | None) -> int:
    """The most entries of `cache` that one row attends to."""
    if cache is None:
        return 0
    return cache.capacity if selected is None else selected.shape[1]


def score_widths(keys: Paged, among: Candidates | None, nominate: Candidates | None) -> tuple[int, int]:
    """The room that the indexer gives to a row's scores: those of its entries, and those of its blocks."""
    num_entries = keys.capacity if among is None else min(keys.capacity, among.capacity)
    num_blocks = 0 if nominate is None else -(-num_entries // nominate.block_entries)
    return round_up(num_entries, 16), round_up(num_blocks, 16)


class WorkspaceBounds:
    """An observer that runs no op. `lane_bytes` has an entry for each depth of `Ops.both`, which nests."""

    def __init__(self, expert_width: int, *, has_blocks: bool = False) -> None:
        """`expert_width` is that of the widest routed expert on this rank. `has_blocks` is whether any matrix has one
        of ggml's block types.
        """
        self.lane_bytes = [0]
        self.num_ops = 0
        self._expert_width = expert_width
        self._has_blocks = has_blocks
        self._lane = 0
        self._depth = 0
        self._bounds: dict[str, Callable[..., int]] = {
            "linear": _linear,
            "gated_linear": self._gated_linear,
            "experts": self._experts,
            "expert_terms": self._experts,
            "hyper_read": _hyper,
            "hyper_mix": _hyper,
            "hyper_step": _hyper,
            "attention": _grouped_attention,
            "latent_attention": _latent_attention,
            "sparse_attention": _sparse_attention,
            "select": _select,
            "compress": _compress,
            "sample": _sample,
            "score": _score,
            "survey": _survey,
            "match_ngram": _match_ngram,
        }

    def __call__(self, name: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if name == "both":
            return self._both(*args)
        self.num_ops += 1
        if name in self._bounds:
            num_bytes = self._bounds[name](*args, **kwargs) + _SMALL_PARTS_BYTES
            self.lane_bytes[self._lane] = max(self.lane_bytes[self._lane], num_bytes)
        return None

    def _both(self, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
        self._depth += 1
        if self._depth == len(self.lane_bytes):
            self.lane_bytes.append(0)
        own_lane = self._lane
        self._lane = self._depth
        second_result = second()
        self._lane = own_lane
        first_result = first()
        self._depth -= 1
        return first_result, second_result

    def _gated_linear(self, x: Tensor, gate_up: object, out: Tensor, *_: object, **__: object) -> int:
        """A gate that has a launch of its own leaves float32 results for that of its up projection."""
        return _product_bytes(x, 2 * round_up(out.shape[1], 32)) + (4 * out.numel() if self._has_blocks else 0)

    def _experts(self, x: Tensor, experts: object, ids: Tensor, *_: object, **__: object) -> int:
        """Each pair of a row and an expert has its inner values, their rounding, its result and its place."""
        width = self._expert_width
        if self._has_blocks:
            # Float32 gates or inner values, and 2 bytes for either their rounding or inner values beside the gates.
            pair_bytes = 4 * width + _operand_bytes(1, width) + 4 * x.shape[1] + 64
        else:
            rounded_bytes = round_up(width, 128) // 128 * (128 + 4)  # FP8 codes and their scales.
            pair_bytes = (width + x.shape[1]) * x.element_size() + rounded_bytes + 64
        return ids.numel() * pair_bytes + _operand_bytes(*x.shape)


def _operand_bytes(num_vectors: int, width: int) -> int:
    """A product's inputs, rounded to 8 bits or copied to an aligned place."""
    return num_vectors * max(2 * round_up(width, 128), _ROUNDED_SEGMENT_BYTES)


def _linear(x: Tensor, weight: object, out: Tensor, *_: object, **__: object) -> int:
    return _product_bytes(x, math.prod(out.shape[1:-1]) * round_up(out.shape[-1], 64))


def _product_bytes(x: Tensor, num_features: int) -> int:
    weight_bytes = _operand_bytes(num_features, x.shape[-1]) if len(x) > EXPANDED_ABOVE_ROWS else 0
    return _operand_bytes(math.prod(x.shape[:-1]), x.shape[-1]) + min(weight_bytes, EXPANDED_BYTES)


def _hyper(streams: Tensor, *_: object, **__: object) -> int:
    """A float32 result, and as many bytes of sums over slices."""
    return 8 * len(streams) * round_up(streams.shape[2], 32)


def _grouped_attention(q: Tensor, keys: Paged, values: Paged, rows: object, scale: float, out: Tensor) -> int:
    return _triton_attention(out, keys.capacity)


def _latent_attention(q: Tensor, cache: Paged, rows: object, scale: float, out: Tensor) -> int:
    return _sparse_attention(q, rows, scale, out, cache=cache)


def _sparse_attention(
    q: Tensor,
    rows: object,
    scale: float,
    out: Tensor,
    window: Window | None = None,
    cache: Paged | None = None,
    selected: Tensor | None = None,
    sinks: Tensor | None = None,
    rotation: HeadRotation | None = None,
) -> int:
    num_entries = num_listed_entries(cache, selected)
    # Of n blocks of 64 entries, a segment has more than sqrt(n / 7). A window is one segment more.
    num_segments = min(math.isqrt(7 * -(-num_entries // 64)) + 1, 64) + 1
    on_hopper = _HOPPER_LANES * num_segments * _HOPPER_LANE_BYTES + PHASED_BYTES if out.shape[2] == 512 else 0
    if window is not None and out.shape[2] == 512:
        num_blocks = (window.size + window.block + num_entries) // 64 + 2
        on_hopper = max(on_hopper, NARROW_SPREAD_TILES * num_blocks * NARROW_PARTIAL_BYTES)
    return max(on_hopper, _triton_attention(out, num_entries))


def _triton_attention(out: Tensor, num_entries: int) -> int:
    """Segments double in length each time the index quadruples, up to 8,192 entries."""
    num_rows, num_heads, width = out.shape
    num_segments = math.isqrt(num_entries) * 2 // 5 + num_entries // 8192 + 3
    padded_width = max(1 << (width - 1).bit_length(), 16)
    values_bytes = min(min(num_rows, _SPREAD_ROWS) * num_heads * num_segments * padded_width * 4, SPREAD_BYTES)
    return values_bytes + 2 * values_bytes // padded_width


def _select(
    q: Tensor,
    weights: Tensor,
    keys: Paged,
    rows: object,
    out: Tensor,
    among: Candidates | None = None,
    nominate: Candidates | None = None,
    rope: object = None,
) -> int:
    """The scores of a batch, and the FP8 codes and the weight of every query."""
    score_bytes = min(len(q) * sum(score_widths(keys, among, nominate)) * 4, SCORE_BYTES)
    return score_bytes + q.numel() + 4 * weights.numel()


def _compress(x: Tensor, *_: object, **__: object) -> int:
    """An entry has at most half of a row's channels."""
    return x.nbytes // 2


def _sample(logits: Tensor, *_: object, **__: object) -> int:
    """Each token has an adjusted logit and a draw."""
    return min(len(logits), SAMPLED_ROWS) * round_up(logits.shape[1], SAMPLED_TOKENS) * 8


def _survey(logits: Tensor, surveyed: object, out: Tensor) -> int:
    """Each token has an adjusted logit and a count."""
    return min(len(out), SAMPLED_ROWS) * out.shape[1] * SAMPLED_TOKENS * 8


def _score(logits: Tensor, *_: object) -> int:
    return len(logits) * -(-logits.shape[1] // SAMPLED_TOKENS) * 8


def _match_ngram(table: object, slots: Tensor, *_: object) -> int:
    return len(slots) * LOOKUP_PARTS * 8
