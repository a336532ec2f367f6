"""Keeping the experts that each position chose, for `--enable-return-routed-experts`.

The choices are one more stream of the cache. So a rejected draft's are overwritten, and a cached prefix brings its own
back from any tier.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from lockstep.layers.scratch import Scratch
from lockstep.ops.interface import Ops
from lockstep.ops.types import Paged, Placement, Routing, Rows
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.streams import Stream


@runtime_checkable
class MoeConfig(Protocol):
    """The config of a family that has routed experts."""

    num_hidden_layers: int
    num_experts_per_tok: int

    def has_experts(self, layer: int) -> bool: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class ChoiceStream(Stream):
    """An entry is [`moe_layers`, `num_chosen`] numbers of experts, as float32."""

    num_layers: int  # With the dense ones.
    moe_layers: tuple[int, ...]
    num_chosen: int


def choice_stream(config: object) -> ChoiceStream:
    if not isinstance(config, MoeConfig) or not any(map(config.has_experts, range(config.num_hidden_layers))):
        raise SettingsError("--enable-return-routed-experts: the model has no routed experts")
    moe_layers = tuple(filter(config.has_experts, range(config.num_hidden_layers)))
    return ChoiceStream(
        width=len(moe_layers) * config.num_experts_per_tok,
        float32=True,
        replicated=True,
        num_layers=config.num_hidden_layers,
        moe_layers=moe_layers,
        num_chosen=config.num_experts_per_tok,
    )


class ChoiceLog:
    """The choices of one pass of the target. Its MoE layers `add` theirs in order."""

    def __init__(self, stream: ChoiceStream, cache: Paged, rows: Rows, scratch: Scratch) -> None:
        num_rows = len(rows)
        shape = len(stream.moe_layers), stream.num_chosen
        self._cache = cache
        self._rows = rows
        by_row = scratch.take("choices.ids", num_rows, shape, torch.int32)
        self._ids = by_row.view(len(stream.moe_layers), num_rows, stream.num_chosen)  # Each layer's are contiguous.
        self._unused_weights = scratch.take("choices.weights", num_rows, (stream.num_chosen,), torch.float32)
        self._entries = scratch.take("choices.entries", num_rows, shape, torch.float32)
        self._num_added = 0

    def add(self, ops: Ops, logits: Tensor, routing: Routing) -> None:
        """The rows are routed once more, since the layer's own ids are only those of this rank's experts."""
        over_all_experts = replace(routing, placement=Placement())
        ops.route(logits, over_all_experts, self._rows, self._ids[self._num_added], self._unused_weights)
        self._num_added += 1
        if self._num_added == len(self._ids):
            ops.run_torch(partial(_convert, self._ids, self._entries))
            ops.store(self._entries.flatten(1)[:, None], self._cache, self._rows)


def _convert(ids: Tensor, entries: Tensor) -> None:
    entries.copy_(ids.transpose(0, 1))
