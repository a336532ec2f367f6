"""Reading the experts that positions chose back from the cache, for the requests that ask for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.layers.routed_experts import ChoiceLog, ChoiceStream
from lockstep.layers.scratch import Scratch
from lockstep.ops.transfer import download, upload
from lockstep.ops.types import Paged, Rows
from lockstep.protocol.step_plan import Run
from lockstep.protocol.streams import Stream


@dataclass(frozen=True)
class FetchedChoices:
    """The entries of every run's `routed_span`, one run after another."""

    stream: ChoiceStream
    pieces: list[Tensor]  # On the host.

    def by_run(self, runs: Sequence[Run]) -> dict[int, bytes]:
        """By the index of the run, as `Outcome.routed_experts`. Call it once the step's fence has passed."""
        stream = self.stream
        entries = np.concatenate([piece.numpy() for piece in self.pieces])
        choices = np.zeros((len(entries), stream.num_layers, stream.num_chosen), "<i2")
        choices[:, stream.moe_layers] = entries.reshape(len(entries), -1, stream.num_chosen)
        packed = {}
        start = 0
        for index, run in enumerate(runs):
            if run.routed:
                packed[index] = choices[start : start + len(run.routed)].tobytes()
                start += len(run.routed)
        return packed


class RoutedExperts:
    """A runner has one if its cache has a `ChoiceStream`."""

    def __init__(self, stream: ChoiceStream, cache: Paged, max_rows: int) -> None:
        self.stream = stream
        self._cache = cache
        self._max_rows = max_rows

    @classmethod
    def find(cls, caches: Mapping[Stream, Paged], max_rows: int) -> "RoutedExperts | None":
        for stream, cache in caches.items():
            if isinstance(stream, ChoiceStream):
                return cls(stream, cache, max_rows)
        return None

    @property
    def shape(self) -> tuple[int, int]:
        return self.stream.num_layers, self.stream.num_chosen

    def new_log(self, rows: Rows, scratch: Scratch) -> ChoiceLog:
        return ChoiceLog(self.stream, self._cache, rows, scratch)

    def fetch(self, runs: Sequence[Run]) -> FetchedChoices | None:
        """Call this after the target's pass. It is not recorded.

        A cached prefix may be very long, so the device gathers no more positions at a time than a step has rows.
        """
        slots: list[int] = []
        positions: list[int] = []
        for run in runs:
            slots += [run.slot] * len(run.routed)
            positions += run.routed
        pieces = []
        for start in range(0, len(positions), self._max_rows):
            piece = slice(start, start + self._max_rows)
            pieces.append(self._fetch_piece(slots[piece], positions[piece]))
        return FetchedChoices(self.stream, pieces) if pieces else None

    def _fetch_piece(self, slots: list[int], positions: list[int]) -> Tensor:
        cache = self._cache
        device_slots, device_positions = upload([slots, positions], torch.int64, cache.data.device)
        pages = cache.table[device_slots, device_positions // cache.page_entries]
        return download(cache.data[pages, device_positions % cache.page_entries].to(torch.int16))
