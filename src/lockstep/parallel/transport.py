"""`torch.distributed`'s NCCL and Gloo back ends as transports, with no process-wide state."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as dist  # What `torch.distributed` exports, with types.

from lockstep.parallel.group import Transport
from lockstep.system import sockets
from lockstep.system.progress import CollectiveTally

# One rank may wait for another through a whole download. Hangs are for Lockstep's watchdogs to notice.
_TIMEOUT = timedelta(days=14)

_NCCL_DEFAULTS = {
    "NCCL_GRAPH_REGISTER": "0",  # An all-to-all in a CUDA graph can hang if NCCL registers its buffers.
    "NCCL_NVLS_ENABLE": "0",  # Sums in the switch are never used, and their buffers take memory.
    "NCCL_CUMEM_ENABLE": "0",  # As in SGLang, whose launch lines operators have tried on their machines.
}


@dataclass(frozen=True)
class _Direct:
    backend: Any
    collectives: CollectiveTally

    def all_gather(self, part: Tensor, out: Tensor) -> None:
        self.collectives.num_entered += 1
        self.backend._allgather_base(_bytes(out), _bytes(part)).wait()

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        self.collectives.num_entered += 1
        self.backend.alltoall_base(_bytes(out), _bytes(parts), [], []).wait()

    def all_to_all_rows(self, rows: Tensor, out: Tensor, num_sent: Sequence[int], num_received: Sequence[int]) -> None:
        self.collectives.num_entered += 1
        self.backend.alltoall_base(out.view(torch.uint8), rows.view(torch.uint8), num_received, num_sent).wait()


@dataclass(frozen=True)
class _ThroughHost:
    """For GPU tensors over Gloo, which lets ranks share one card. It waits for the GPU, so no graph can hold it."""

    direct: _Direct

    def all_gather(self, part: Tensor, out: Tensor) -> None:
        staged = torch.empty_like(out, device="cpu")
        self.direct.all_gather(part.cpu(), staged)
        out.copy_(staged)

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        staged = torch.empty_like(out, device="cpu")
        self.direct.all_to_all(parts.cpu(), staged)
        out.copy_(staged)

    def all_to_all_rows(self, rows: Tensor, out: Tensor, num_sent: Sequence[int], num_received: Sequence[int]) -> None:
        staged = torch.empty_like(out, device="cpu")
        self.direct.all_to_all_rows(rows.cpu(), staged, num_sent, num_received)
        out.copy_(staged)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


Store = dist.Store


def serve_store(host: str) -> tuple[dist.Store, int]:
    """The store through which ranks find one another, and its port. It listens on `host` alone."""
    listener = sockets.listening(host, 0)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, port


def join_store(host: str, port: int) -> dist.Store:
    return dist.TCPStore(host, port, timeout=_TIMEOUT)


@dataclass(frozen=True)
class Connector:
    """Joins one rank to groups of ranks."""

    store: dist.Store
    backend: str
    rank: int
    device: torch.device
    host: str  # This machine's address, as the other nodes reach it.
    one_node: bool
    collectives: CollectiveTally = field(default_factory=CollectiveTally)

    def __call__(self, name: str, members: list[int]) -> Transport:
        store = dist.PrefixStore(name, self.store)
        index = members.index(self.rank)
        if self.backend == "nccl":
            if self.one_node:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            return _Direct(join_nccl(store, index, len(members), _TIMEOUT), self.collectives)
        interfaces = "" if self.one_node else os.environ.get("GLOO_SOCKET_IFNAME", "")
        direct = _Direct(join_gloo(store, index, len(members), self.host, interfaces, _TIMEOUT), self.collectives)
        return direct if self.device.type == "cpu" else _ThroughHost(direct)


def join_nccl(store: dist.Store, index: int, size: int, timeout: timedelta) -> Any:
    for name, value in _NCCL_DEFAULTS.items():
        os.environ.setdefault(name, value)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, index, size, options)


def join_gloo(store: dist.Store, index: int, size: int, host: str, interfaces: str, timeout: timedelta) -> Any:
    """It listens on `interfaces`, which commas separate, or without any on the address `host`."""
    devices = [dist.ProcessGroupGloo.create_device(interface=name) for name in interfaces.split(",") if name]
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = devices or [dist.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout = timeout
    options._threads = 1
    return dist.ProcessGroupGloo(store, index, size, options)
