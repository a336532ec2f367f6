"""Letting a group's collectives go through peer memory, once they have proved right and faster on these very cards."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lockstep.ops import load_ops
from lockstep.ops.interface import Ops
from lockstep.parallel.group import Group, as_int64
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import EngineError
from lockstep.protocol.settings import Settings
from lockstep.system.progress import CollectiveTally

if TYPE_CHECKING:
    from lockstep.ops.cuda.hopper.peers import Peers

_TRIAL_WAIT_SECONDS = 20
_COMPARED_PART_BYTES = (16 << 10, 768 << 10)  # One for each width of channel.
_TIMED_SUM_BYTES = (64 << 10, 2 << 20, 32 << 20)  # As in a lone request's step, a full batch's and a prompt's.
_NUM_TIMED_SUMS = 4

logger = logging.getLogger(__name__)


class PeerMemoryRefused(Exception):
    """All ranks of a group raise it together."""


def allows_peer_memory(settings: Settings) -> bool:
    if settings.disable_custom_all_reduce or settings.portable_gpu_kernels:
        return False
    return settings.kernel_backend == "cuda" and settings.dist_backend == "nccl"


def has_peer_kernels() -> bool:
    from lockstep.ops.cuda import card  # Needs Triton.

    return card.current().is_hopper


def connect_peers(layout: Layout, settings: Settings, device: torch.device, collectives: CollectiveTally) -> None:
    """Every rank calls this at once."""

    def note_message(num_bytes: int) -> None:
        collectives.num_entered += 1

    if not allows_peer_memory(settings) or not all(layout.world.poll(device, has_peer_kernels())):
        return
    ops = load_ops("cuda", device, torch.bfloat16, 1)
    for group in layout.groups:
        if group.is_alone:
            continue
        try:
            peers = open_peers(group, ops, settings.dist_timeout)
            peers.note_message = note_message
            group.peers = peers
        except PeerMemoryRefused as reason:
            if group.rank == 0:
                logger.warning("sums among %d ranks use NCCL, not peer memory: %s", group.size, reason)
        group.release_buffers()
    torch.cuda.empty_cache()


def open_peers(group: Group, ops: Ops, wait_seconds: float) -> "Peers":
    """Every rank of `group` calls this at once."""
    from lockstep.ops.cuda.hopper.peers import MAX_RANKS, MailboxLayout, Peers  # Needs Triton.

    if group.size > MAX_RANKS or len(set(group.poll(ops.device, _machine_id()))) > 1:
        raise PeerMemoryRefused(f"it takes up to {MAX_RANKS} cards of one machine")
    layout = MailboxLayout.of(group.size)
    peers = Peers(layout, group.rank, share_memory(group, ops, layout.num_bytes), ops.device)
    peers.load_kernels()
    peers.limit_waits(_TRIAL_WAIT_SECONDS, is_trial=True)
    trial = _Trial(group, peers, ops)
    trial.compare_bits()
    trial.compare_times()
    peers.limit_waits(wait_seconds)
    return peers


def share_memory(group: Group, ops: Ops, num_bytes: int) -> list[int]:
    """The address of zeroed memory on each rank's card. Every rank of `group` calls this at once."""
    from lockstep.ops.cuda.hopper import ipc

    def fail_together(problem: EngineError | None) -> None:
        failed = group.poll(ops.device, problem is not None)
        if any(failed):
            raise PeerMemoryRefused(problem or f"rank {failed.index(True)} cannot share memory with the others")

    problem = None
    try:
        own_address, own_handle = ipc.allocate(num_bytes)
    except EngineError as error:
        problem = error
    fail_together(problem)

    handles = group.gather(ops, torch.tensor(list(own_handle), dtype=torch.uint8, device=ops.device)).tolist()
    try:
        addresses = [
            own_address if rank == group.rank else ipc.open_handle(bytes(handle)) for rank, handle in enumerate(handles)
        ]
    except EngineError as error:
        problem = error
    fail_together(problem)
    return addresses


class _Trial:
    """Runs the same collectives over the group's transport and over peer memory."""

    def __init__(self, group: Group, peers: "Peers", ops: Ops) -> None:
        self._transported = group
        self._direct = group.with_peers(peers)
        self._peers = peers
        self._ops = ops
        self._generator = torch.Generator(ops.device).manual_seed(group.rank)

    def compare_bits(self) -> None:
        ops = self._ops
        collectives: dict[str, Callable[[Group, Tensor], Tensor]] = {
            "all-gather": lambda group, parts: group.gather(ops, parts[0]),
            "all-to-all": lambda group, parts: group.all_to_all(ops, parts),
            "reduce-scatter": lambda group, parts: group.reduce_scatter(ops, parts, torch.empty_like(parts[0])),
            "sum": lambda group, parts: group.sum(ops, parts),
            "sum of one part": lambda group, parts: group.sum(ops, parts[0].float()),
        }
        for part_bytes in _COMPARED_PART_BYTES:
            for name, run in collectives.items():
                parts = self._random(self._direct.size * part_bytes).view(self._direct.size, -1)
                expected = run(self._transported, parts.clone()).view(torch.uint8)
                actual = run(self._direct, parts).view(torch.uint8)
                self._require(torch.equal(actual, expected), f"its {name} gave other bits than NCCL's")

    def compare_times(self) -> None:
        """It must win the smallest sum. From the first size that it loses, NCCL keeps the messages."""
        largest_won_bytes = 0
        for num_bytes in _TIMED_SUM_BYTES:
            theirs = self._time_sum(self._transported, num_bytes)
            ours = self._time_sum(self._direct, num_bytes)
            times = f"{num_bytes >> 10} KiB take {ours / 1e3:.1f} us, and {theirs / 1e3:.1f} us over NCCL"
            self._require(ours < theirs or largest_won_bytes > 0, times)
            if self._direct.rank == 0:
                logger.info("sums among %d ranks over peer memory: %s", self._direct.size, times)
            if ours >= theirs:
                self._peers.max_bytes = largest_won_bytes
                return
            largest_won_bytes = num_bytes

    def _time_sum(self, group: Group, num_bytes: int) -> int:
        """Nanoseconds on the slowest rank, in a graph. The first replay brings the ranks into step."""
        x = self._random(num_bytes)

        def add_repeatedly() -> None:
            for _ in range(_NUM_TIMED_SUMS):
                group.sum(self._ops, x)

        group.sum(self._ops, x)
        replay = self._ops.record(add_repeatedly)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay()
        start.record()
        replay()
        end.record()
        end.synchronize()
        return max(group.poll(x.device, round(start.elapsed_time(end) * 1e6 / _NUM_TIMED_SUMS)))

    def _random(self, num_bytes: int) -> Tensor:
        """Bfloat16s of many sizes, so that their sum depends on its order."""
        values = torch.randn(num_bytes // 2, generator=self._generator, device=self._ops.device)
        return values.pow_(7).bfloat16()

    def _require(self, holds: bool, problem: str) -> None:
        device = self._ops.device
        if any(self._transported.poll(device, self._peers.silent_rank is not None)):
            raise PeerMemoryRefused("what one card wrote did not reach another")
        if not all(self._transported.poll(device, holds)):
            raise PeerMemoryRefused(problem)


def _machine_id() -> int:
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return as_int64(hashlib.sha256(boot_id).digest())
