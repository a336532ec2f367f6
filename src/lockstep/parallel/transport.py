"""`torch.distributed`'s NCCL and Gloo back ends as transports, with no process-wide state."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as dist  # What `torch.distributed` exports, with types.

from lockstep.parallel.group import Transport
from lockstep.system import sockets

# Ranks may load for very different times. A hang while serving is the front end's watchdog's to notice.
_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class _Direct:
    backend: Any

    def all_gather(self, part: Tensor, out: Tensor) -> None:
        self.backend._allgather_base(_bytes(out), _bytes(part)).wait()

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        self.backend.alltoall_base(_bytes(out), _bytes(parts), [], []).wait()


@dataclass(frozen=True)
class _ThroughHost:
    """For GPU tensors over Gloo, which lets ranks share one card. It waits for the GPU, so no graph can hold it."""

    direct: _Direct

    def all_gather(self, part: Tensor, out: Tensor) -> None:
        self.direct.all_gather(part.cpu(), staged := torch.empty_like(out, device="cpu"))
        out.copy_(staged)

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        self.direct.all_to_all(parts.cpu(), staged := torch.empty_like(out, device="cpu"))
        out.copy_(staged)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


Store = dist.Store


def serve_store(host: str) -> tuple[dist.Store, int]:
    """The store through which ranks find one another, and its port. It listens on `host` alone."""
    listener = sockets.listening(host, 0)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, None, True, _TIMEOUT, False, master_listen_fd=listener.detach()), port


def join_store(host: str, port: int) -> dist.Store:
    return dist.TCPStore(host, port, timeout=_TIMEOUT)


@dataclass(frozen=True)
class Connector:
    store: dist.Store
    backend: str
    rank: int
    device: torch.device
    host: str  # This machine's address, as the first node sees it.
    one_node: bool

    def __call__(self, name: str, members: list[int]) -> Transport:
        place = dist.PrefixStore(name, self.store), members.index(self.rank), len(members)
        if self.backend == "nccl":
            if self.one_node:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = _TIMEOUT
            return _Direct(dist.ProcessGroupNCCL(*place, nccl))
        interfaces = [] if self.one_node else os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
        devices = [dist.ProcessGroupGloo.create_device(interface=name) for name in interfaces if name]
        gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        gloo._devices = devices or [dist.ProcessGroupGloo.create_device(hostname=self.host)]
        gloo._timeout, gloo._threads = _TIMEOUT, 1
        direct = _Direct(dist.ProcessGroupGloo(*place, gloo))
        return direct if self.device.type == "cpu" else _ThroughHost(direct)
