"""Loading a table that is too large for a device, and of which a step reads only a few rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from lockstep.experts.pinned import pinned
from lockstep.ops.types import TABLE_GROUP, HostTable
from lockstep.protocol.errors import CapacityError
from lockstep.system.memory import gigabytes, host_memory
from lockstep.weights.loader import Loader
from lockstep.weights.stored import StoredMatrix

SHORTER_TABLES = """--json-model-override-args '{"engram_vocab_size": 100000}'"""  # With dummy weights.
_HOST = torch.device("cpu")
_SLICE_ROWS = 1 << 17  # Read at a time. Digests depend on it.


def table_bytes(stored: StoredMatrix) -> int:
    return stored.n * (stored.k + stored.k // TABLE_GROUP)


def load_table(loader: Loader, stored: StoredMatrix, cuts: Sequence[int] = ()) -> HostTable:
    """A GPU gets a copy in pinned memory. The CPU reads the checkpoint's file, through the system's page cache."""
    is_dummy = loader.checkpoint.headers is None
    if loader.ops.device.type == "cpu" and not is_dummy:
        for _ in _stored_slices(loader, stored, cuts):  # So that every byte is checked and enters the fingerprint.
            pass
        return _mapped(loader, stored)

    table = _allocate(stored, loader.ops.device, is_dummy=is_dummy)
    start = 0
    for codes, scales in _made_up_slices(loader, stored) if is_dummy else _stored_slices(loader, stored, cuts):
        table.codes.view(torch.uint8)[start : start + len(codes)] = codes.view(torch.uint8)
        table.scales[start : start + len(codes)] = scales.view(torch.uint8)
        start += len(codes)
    return table


def _mapped(loader: Loader, stored: StoredMatrix) -> HostTable:
    assert stored.scales is not None
    codes = loader.checkpoint.read(stored.weight, stored.weight_index(), _HOST)
    scales = loader.checkpoint.read(stored.scales, stored.scales_index, _HOST)
    return HostTable(codes=codes, scales=scales.view(torch.uint8), is_mapped=True)


def _allocate(stored: StoredMatrix, device: torch.device, *, is_dummy: bool) -> HostTable:
    num_bytes = table_bytes(stored)
    free_bytes = host_memory().free_bytes
    if num_bytes > free_bytes:
        remedy = f"; shorten dummy tables with {SHORTER_TABLES}" if is_dummy else ""
        raise CapacityError(
            f"this rank's part of {stored.weight.name} takes {gigabytes(num_bytes)} of host memory, but only "
            f"{gigabytes(free_bytes)} is free{remedy}"
        )
    memory = pinned(num_bytes, device, "Engram's tables")
    num_codes = stored.n * stored.k
    codes = memory[:num_codes].view(torch.float8_e4m3fn).view(stored.n, stored.k)
    return HostTable(codes=codes, scales=memory[num_codes:].view(stored.n, -1))


def _stored_slices(loader: Loader, stored: StoredMatrix, cuts: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """The codes and scales of some rows at a time, so that little of the file is mapped at once.

    A slice starts at each of `cuts`, which are rows of the whole table. So the digests are the same in every layout.
    """
    assert stored.scales is not None
    first = stored.origin[0]
    bounds = [0, *(cut - first for cut in cuts if first < cut < first + stored.n), stored.n]
    starts = [start for begin, end in pairwise(bounds) for start in range(begin, end, _SLICE_ROWS)]
    for start, stop in pairwise([*starts, stored.n]):
        part = stored.cut(rows=range(start, stop))
        codes = loader.read(stored.weight, *part.weight_index(), device=_HOST)
        limit = loader.scale_limit(stored)
        yield codes, loader.read(stored.scales, *part.scales_index, limit=limit, is_scale=True, device=_HOST)


def _made_up_slices(loader: Loader, stored: StoredMatrix) -> Iterator[tuple[Tensor, Tensor]]:
    """One slice is made up and repeated, counting from the whole table's first row, so every layout gets one model."""
    assert stored.scales is not None
    period = min(stored.weight.shape[0], _SLICE_ROWS)
    codes = loader.read(replace(stored.weight, shape=(period, stored.k)), device=_HOST)
    scales = loader.read(replace(stored.scales, shape=(period, stored.k // TABLE_GROUP)), device=_HOST)
    first = stored.origin[0]
    stop = first + stored.n
    for start in range(first - first % period, stop, period):
        rows = slice(max(first - start, 0), stop - start)
        yield codes[rows], scales[rows]
