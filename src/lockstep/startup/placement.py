"""How many of each layer's experts stay in host memory."""

import logging
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from lockstep.experts.offload import overhead_bytes
from lockstep.protocol.errors import CapacityError, SettingsError
from lockstep.protocol.settings import Settings
from lockstep.startup import memory
from lockstep.startup.memory import gigabytes

_AUTOMATIC_BACK_ENDS = ("cuda",)  # Those that have a memory of their own, and read the host's too.
_MOST_GIB = 2**30  # Any more means all of them too.
_HOST_RESERVE_BYTES = 4 << 30  # On each machine, for the processes themselves and the files that they map.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Room:
    """The memory that one rank has for its weights, before it has loaded any."""

    device_bytes: int
    host_bytes: int | None = None  # None if experts stay off the host.
    asked_bytes: int | None = None  # By --cpu-offload-gb.

    @classmethod
    def of(cls, settings: Settings, device: torch.device, num_sharers: int) -> "Room":
        device_bytes, asked = memory.Memory.of(device, num_sharers).free_bytes, settings.cpu_offload_gb
        asked_bytes = None if asked is None else math.ceil(min(asked, _MOST_GIB) * 2**30)
        if asked and settings.kernel_backend == "reference":
            raise SettingsError("--cpu-offload-gb needs kernels that read host memory: drop --kernel-backend reference")
        if asked and device.type == "cpu":
            logger.warning("--cpu-offload-gb saves nothing on --device cpu, where experts only move within its memory")
        if asked == 0 or (asked is None and settings.kernel_backend not in _AUTOMATIC_BACK_ENDS):
            return cls(device_bytes, None, asked_bytes)
        host = memory.Memory.of_host()
        spare = max(host.free_bytes - min(_HOST_RESERVE_BYTES, host.total_bytes // 8), 0)
        return cls(device_bytes, spare // settings.ranks_per_node, asked_bytes)

    def most_on_host(self, expert_bytes: int) -> int:
        return min(expert_bytes, self.host_bytes or 0, expert_bytes if self.asked_bytes is None else self.asked_bytes)

    def check(self, device: torch.device, weight_bytes: int, expert_bytes: int) -> None:
        """Refuse weights that do not fit even with as many experts on the host as may be."""
        on_host = self.most_on_host(expert_bytes)
        if weight_bytes <= self.device_bytes + on_host:
            return
        if self.asked_bytes == 0:
            why = ", and --cpu-offload-gb 0 keeps experts off the host"
        elif self.host_bytes is None or not expert_bytes:
            why = ""
        elif on_host == expert_bytes:
            why = f", and only the {gigabytes(on_host)} of routed experts can stay in host memory"
        elif on_host == self.asked_bytes:
            why = f", and --cpu-offload-gb puts only {gigabytes(on_host)} in host memory"
        else:
            why = f", and {self.describe_host()}"
        raise CapacityError(
            f"the weights need {gigabytes(weight_bytes)} on each rank, but {device} has only "
            f"{gigabytes(self.device_bytes)} of memory free for it{why}"
        )

    def describe_host(self) -> str:
        return (
            f"the host has {gigabytes(self.host_bytes or 0)} of memory to spare for each rank "
            "(what is available, within the cgroup's limit, less a reserve)"
        )


@dataclass(frozen=True)
class Spill:
    """Every layer of experts, the target's and then the drafter's, with the same share of each on the host."""

    num_experts: Sequence[int]
    cell_bytes: Sequence[int]
    total_on_host: int = 0

    @property
    def num_on_host(self) -> list[int]:
        total = sum(self.num_experts)
        ends = [end * self.total_on_host // total for end in accumulate(self.num_experts)]
        return [stop - start for start, stop in pairwise([0, *ends])]

    @property
    def expert_bytes(self) -> int:
        return sum(size * count for size, count in zip(self.cell_bytes, self.num_experts, strict=True))

    @property
    def host_bytes(self) -> int:
        return sum(size * count for size, count in zip(self.cell_bytes, self.num_on_host, strict=True))

    @property
    def saved_bytes(self) -> int:
        """On the device."""
        return self.host_bytes - overhead_bytes(self.cell_bytes, self.num_on_host) if self.total_on_host else 0

    def as_asked(self, room: Room) -> "Spill":
        """The fewest experts that make up what the flag says, or all."""
        options = self._options()
        chosen = options[bisect_left(options[:-1], room.asked_bytes or 0, key=lambda spill: spill.host_bytes)]
        if chosen.host_bytes > (room.host_bytes or 0):
            raise CapacityError(f"--cpu-offload-gb takes {gigabytes(chosen.host_bytes)}, but {room.describe_host()}")
        return chosen

    def to_save(self, room: Room, wanted_bytes: int, least_bytes: int) -> "Spill":
        """The fewest experts that save `wanted_bytes`, or as many as the host holds if they save `least_bytes`."""
        options = self._options()
        wanted, least = (
            bisect_left(options, size, key=lambda spill: spill.saved_bytes) for size in (wanted_bytes, least_bytes)
        )
        if least == len(options):
            raise CapacityError(
                f"too little memory for the cache: {gigabytes(least_bytes - options[-1].saved_bytes)} is missing even "
                "with every expert in host memory. Raise --mem-fraction-static, or lower --max-total-tokens, "
                "--chunked-prefill-size or --max-running-requests"
            )
        most = bisect_left(options, (room.host_bytes or 0) + 1, key=lambda spill: spill.host_bytes) - 1
        if most < least:
            raise CapacityError(
                f"to leave room for a cache, {gigabytes(options[least].host_bytes)} of each rank's experts must stay "
                f"in host memory, but {room.describe_host()}"
            )
        return options[min(wanted, most)]

    def _options(self) -> "list[Spill]":
        return [Spill(self.num_experts, self.cell_bytes, count) for count in range(sum(self.num_experts) + 1)]
