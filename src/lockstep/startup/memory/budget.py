"""The memory that one rank has before it loads anything: measured on this machine, or that of a named GPU."""

import re
from dataclasses import dataclass, replace

import torch

from lockstep.protocol.errors import SettingsError
from lockstep.system.memory import Memory, host_memory

GPU_MEBIBYTES = {  # As the runtime reports them, which is a little less than `nvidia-smi` does.
    "h100": 81_079,
    "h200": 143_156,
    "b200": 182_631,
    "a100": 81_152,
    "rtx-pro-6000": 97_249,
    "rtx-5090": 32_120,
    "rtx-4090": 24_080,
    "mi300x": 196_592,
}
_CONTEXT_BYTES = 600 << 20  # What the driver takes for a process.
_COMMUNICATOR_BYTES = 1 << 30  # An allowance for NCCL's buffers, for each group of ranks.
_HOST_RESERVE_BYTES = 4 << 30  # On each machine, for the processes themselves and the files that they map.
# The driver's queues, the kernels' code and gaps between allocations. V4-Flash takes 1.5 GB for them on a Hopper.
_MARGIN_BYTES = 2 << 30
_LEAST_MARGIN_SHARE = 1 / 64  # Of a large GPU,
_MOST_MARGIN_SHARE = 1 / 6  # and of a small one.
_PINNED_BYTES_PER_TABLE_BYTE = 512  # The GPU's page table has 8 bytes for each 4,096 of pinned host memory.
_UNLIMITED_BYTES = 1 << 60
_UNIT_BYTES = {"m": 2**20, "g": 2**30, "t": 2**40}


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    total_bytes: int  # Of the device.
    free_bytes: int
    host_bytes: int  # What the host can spare for this rank's experts.
    is_dedicated: bool  # False for a CPU, whose memory is the host's and is shared with other programs.

    @classmethod
    def measure(cls, device: torch.device, num_sharers: int, ranks_per_node: int) -> "MemoryBudget":
        """`num_sharers` ranks divide the device, and `ranks_per_node` the host."""
        host = host_memory()
        whole = host
        if device.type == "cuda":
            torch.cuda.empty_cache()
            whole = Memory(*torch.cuda.mem_get_info(device))
        spare_bytes = max(host.free_bytes - min(_HOST_RESERVE_BYTES, host.total_bytes // 8), 0)
        return cls(
            total_bytes=whole.total_bytes // num_sharers,
            free_bytes=whole.free_bytes // num_sharers,
            host_bytes=spare_bytes // ranks_per_node,
            is_dedicated=device.type == "cuda",
        )

    @classmethod
    def of_gpu(cls, total_bytes: int) -> "MemoryBudget":
        """An idle GPU in a host of any size."""
        free_bytes = max(total_bytes - _CONTEXT_BYTES, 0)
        return cls(total_bytes=total_bytes, free_bytes=free_bytes, host_bytes=_UNLIMITED_BYTES, is_dedicated=True)

    def margin_bytes(self, pinned_bytes: int) -> int:
        """What a plan leaves free for the driver and the allocator, if so much host memory is pinned."""
        if not self.is_dedicated:
            return 0
        margin = max(_MARGIN_BYTES, self.total_bytes * _LEAST_MARGIN_SHARE)
        margin = min(margin, self.total_bytes * _MOST_MARGIN_SHARE)
        page_table_bytes = pinned_bytes // _PINNED_BYTES_PER_TABLE_BYTE
        return int(margin) + page_table_bytes

    def after_joining(self, num_groups: int) -> "MemoryBudget":
        """An estimate of what is left once NCCL has connected so many groups of ranks. Start-up measures it."""
        return replace(self, free_bytes=max(self.free_bytes - num_groups * _COMMUNICATOR_BYTES, 0))


def parse_gpu_bytes(text: str) -> int:
    """A GPU's name or its size. A card that is sold as "24 GB" has about 24 GiB, so sizes count in powers of two."""
    name = re.sub(r"[ _]", "-", text.strip().lower())
    if name in GPU_MEBIBYTES:
        return GPU_MEBIBYTES[name] << 20
    size = re.fullmatch(r"(\d+(?:\.\d+)?)-?(?:([mgt])(?:i?b)?)?", name)
    num_bytes = int(float(size[1]) * _UNIT_BYTES[size[2] or "g"]) if size else 0
    if not 0 < num_bytes <= _UNIT_BYTES["t"]:
        raise SettingsError(f"--gpu takes {', '.join(GPU_MEBIBYTES)} or a size of up to 1TB such as 48GB, not {text!r}")
    return num_bytes
