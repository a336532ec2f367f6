"""Which NUMA nodes hold a rank's host experts, and which processors compute them."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

_MBIND = {"x86_64": 237, "aarch64": 235}  # The system call's number. The C library has no wrapper for it.
_PREFERRED = 1
_INTERLEAVED = 3
_WORD_BITS = 64

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NumaPlace:
    """The default has no nodes, and leaves everything to the system."""

    nodes: tuple[int, ...] = ()
    cpus: frozenset[int] = frozenset()

    @classmethod
    def choose(cls, own_node: int, nodes_of_ranks: set[int], root: Path = Path("/")) -> Self:
        """Given the node of this rank's GPU, and those of all the machine's ranks. -1 is an unknown node.

        If every node has a rank, each rank keeps to its own. Otherwise a node's memory channels would be idle, so each
        rank spreads its pages and threads over all nodes. Only nodes that this process may run on count.
        """
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        cpus_of_nodes = {
            int(folder.name.removeprefix("node")): _parse_list((folder / "cpulist").read_text()) & allowed
            for folder in root.glob("sys/devices/system/node/node[0-9]*")
        }
        usable = sorted(node for node, cpus in cpus_of_nodes.items() if cpus)
        if len(cpus_of_nodes) < 2 or not usable:
            return cls()
        if own_node in usable and nodes_of_ranks >= set(usable):
            return cls((own_node,), frozenset(cpus_of_nodes[own_node]))
        return cls(tuple(usable), frozenset(allowed))

    def bind(self, address: int, num_bytes: int) -> None:
        """Place pages that have not been touched yet. Where a node is full, they go to another."""
        if not self.nodes or platform.machine() not in _MBIND:
            return
        mask = (ctypes.c_uint64 * (max(self.nodes) // _WORD_BITS + 1))()
        for node in self.nodes:
            mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
        mode = _PREFERRED if len(self.nodes) == 1 else _INTERLEAVED
        arguments = _MBIND[platform.machine()], address, num_bytes, mode, ctypes.addressof(mask)
        num_mask_bits = len(mask) * _WORD_BITS + 1  # The kernel drops the last.
        if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (*arguments, num_mask_bits, 0))):
            reason = os.strerror(ctypes.get_errno())
            logger.warning("host experts cannot be placed on the NUMA nodes %s: %s", list(self.nodes), reason)

    @contextmanager
    def for_new_threads(self) -> Iterator[None]:
        """Threads that are started inside inherit these processors."""
        if not self.cpus:
            yield
            return
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.cpus)
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)


def node_of(device: torch.device, root: Path = Path("/")) -> int:
    """The node that a GPU is attached to, or -1."""
    if device.type != "cuda":
        return -1
    card: Any = torch.cuda.get_device_properties(device)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    try:
        return int((root / "sys/bus/pci/devices" / address / "numa_node").read_text())
    except OSError:
        return -1


def _parse_list(text: str) -> set[int]:
    """Such as "0-3,8"."""
    numbers: set[int] = set()
    for part in text.replace(",", " ").split():
        first, _, last = part.partition("-")
        numbers.update(range(int(first), int(last or first) + 1))
    return numbers
