"""A `torch.distributed` group whose rank 0 is a trainer that broadcasts tensors.

Trainers make their side with PyTorch's own helpers, so the keys in the store must be those that the helpers use.
"""

import os
import socket
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as dist

from lockstep.parallel.transport import join_gloo, join_nccl
from lockstep.protocol.errors import RequestError
from lockstep.protocol.rollouts import JoinGroup, ReceiveBucket, TensorSpec

_MAX_WAIT_SECONDS = 300  # Or --dist-timeout, if that is less. No step runs while a rank waits for the trainer.

_HOST = torch.device("cpu")
_NCCL_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_POLL_SECONDS = 0.0005
_PROBE_SECONDS = 1
_NAN_BYTE = 0xFF  # In every float type.


class TrainerGroup:
    def __init__(self, join: JoinGroup, rank: int, device: torch.device, timeout_seconds: float) -> None:
        """`rank` is the engine's own. This waits until the trainer and every other member have joined."""
        if join.backend == "nccl" and device.type != "cuda":
            raise RequestError('backend "nccl" needs an engine on GPUs: on the CPU, use "gloo"')
        self._name = join.name
        self._timeout = timedelta(seconds=min(timeout_seconds, _MAX_WAIT_SECONDS))
        self._device = device if join.backend == "nccl" else _HOST
        try:
            self._connect(join, join.rank_offset + rank)
        except (RuntimeError, OSError) as error:
            raise RequestError(f"cannot join the trainer at {join.host}:{join.port}: {_first_line(error)}") from error

    def receive(self, bucket: ReceiveBucket, wanted: Container[str]) -> dict[str, Tensor]:
        """Take part in every broadcast. The `wanted` tensors come back on the host, and the others without values."""
        try:
            if bucket.is_flattened:
                return self._receive_together(bucket.tensors, wanted)
            tensors: dict[str, Tensor] = {}
            for spec in bucket.tensors:
                tensors |= self._receive_together([spec], wanted)
            return tensors
        except RuntimeError as error:
            raise RequestError(f"a broadcast of the group {self._name!r} failed: {_first_line(error)}") from error

    def is_trainer_there(self) -> bool:
        """The store lives in the trainer's process."""
        try:
            self._store.check([self._name])
        except RuntimeError:
            return False
        return True

    def close(self) -> None:
        if self._device.type == "cuda":  # An orderly end would wait for the trainer.
            self._backend.abort()
        del self._backend

    def _connect(self, join: JoinGroup, rank: int) -> None:
        self._store = dist.TCPStore(join.host, join.port, join.world_size, is_master=False, timeout=self._timeout)
        store: dist.Store = self._store
        for prefix in (join.name, f"{join.name}/", f"{self._device.type}/"):
            store = dist.PrefixStore(prefix, store)
        self._backend: Any
        if join.backend == "gloo":
            interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "")
            self._backend = join_gloo(store, rank, join.world_size, _own_address(join), interfaces, self._timeout)
        else:
            with _errors_left_to_caller():
                self._backend = join_nccl(store, rank, join.world_size, self._timeout)

    def _receive_together(self, specs: Sequence[TensorSpec], wanted: Container[str]) -> dict[str, Tensor]:
        tensors = {spec.name: _without_values(spec) for spec in specs}
        sizes = [tensors[spec.name].nbytes for spec in specs]
        # Gloo does not notice a broadcast that is shorter than announced. The check for NaN then does.
        data = torch.full((sum(sizes),), _NAN_BYTE, dtype=torch.uint8, device=self._device)
        self._broadcast_into(data)
        for spec, own in zip(specs, data.split(sizes), strict=True):
            if spec.name in wanted:
                aligned = own.to(_HOST, copy=len(specs) > 1)
                tensors[spec.name] = aligned.view(tensors[spec.name].dtype).view(spec.shape)
        return tensors

    def _broadcast_into(self, data: Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        options.timeout = self._timeout
        work = self._backend.broadcast([data], options)
        began_at = time.monotonic()
        probed_at = began_at
        while data.is_cuda and not work.is_completed():  # Unlike Gloo, NCCL may never notice that a peer has died.
            time.sleep(_POLL_SECONDS)
            if time.monotonic() - began_at > self._timeout.total_seconds():
                raise RuntimeError(f"nothing came for {self._timeout.total_seconds():g} s")
            if time.monotonic() - probed_at > _PROBE_SECONDS:
                if not self.is_trainer_there():
                    raise RuntimeError("the trainer has gone")
                probed_at = time.monotonic()
        work.wait()


@contextmanager
def _errors_left_to_caller() -> Iterator[None]:
    """By default PyTorch ends the process when an NCCL group fails. It reads this variable as it makes the group."""
    previous = os.environ.get(_NCCL_ERROR_HANDLING)
    os.environ[_NCCL_ERROR_HANDLING] = "0"
    try:
        yield
    finally:
        del os.environ[_NCCL_ERROR_HANDLING]
        if previous is not None:
            os.environ[_NCCL_ERROR_HANDLING] = previous


def _without_values(spec: TensorSpec) -> Tensor:
    dtype = vars(torch).get(spec.dtype)
    if not isinstance(dtype, torch.dtype):
        raise RequestError(f"{spec.name}: {spec.dtype!r} is not one of PyTorch's dtypes")
    return torch.empty(spec.shape, dtype=dtype, device="meta")


def _own_address(join: JoinGroup) -> str:
    """This machine's, on the route to the trainer. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(join.host, join.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        own: str = probe.getsockname()[0]
        return own


def _first_line(error: Exception) -> str:
    """PyTorch appends a C++ stack."""
    return str(error).partition("\n")[0]
