"""`HandOver` on the GPU. Its kernels read and write the mailbox in place, over the bus."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from lockstep.ops.cuda.launch import launch, padded
from lockstep.ops.cuda.primitives import await_inputs, on_hopper
from lockstep.ops.mailbox import DeviceShare, Mailbox, SharedLayer

# The fields of `DeviceShare.counters`.
_NUMBER = tl.constexpr(0)
_NUM_FETCHED = tl.constexpr(1)
_NUM_ROWS_WRITTEN = tl.constexpr(2)
_HAS_TIMED_OUT = tl.constexpr(3)

_COUNTED_PAIRS = tl.constexpr(8)  # At a time.
_SENT_VALUES = tl.constexpr(4096)  # Of a row, at a time.
_FETCHING_PROGRAMS = 32
_FETCHED_WORDS = tl.constexpr(4096)  # By one program, at a time.
_RECEIVING_PROGRAMS = 8  # Each polls over the bus.
_RECEIVING_THREADS = tl.constexpr(256)  # Four warps, at their widest.


@triton.jit
def _count_rows(ids, num_pairs, experts):
    """How many pairs chose each of `experts`."""
    counts = tl.zeros_like(experts)
    for start in range(0, num_pairs, _COUNTED_PAIRS):
        pairs = start + tl.arange(0, _COUNTED_PAIRS)
        chosen = tl.load(ids + pairs, pairs < num_pairs, -1)
        counts += tl.sum((experts[:, None] == chosen[None, :]).to(tl.int32), 1)
    return counts


@triton.jit
def _split(is_miss, num_rows, cpu_costs):
    """Which misses the CPU takes."""
    costs = tl.where(is_miss, tl.load(cpu_costs) + tl.load(cpu_costs + 1) * (num_rows - 1), 0.0)
    num_misses_left = tl.cumsum(is_miss.to(tl.int32), 0, reverse=True)
    return is_miss & (tl.cumsum(costs, 0) <= num_misses_left)


@triton.jit
def _send_row(x_row, width, chosen, is_sent, addresses, cpu_addresses, cpu_x_row):
    entries = 4 * chosen[:, None] + tl.arange(0, 4)[None, :]
    tl.store(cpu_addresses + entries, tl.load(addresses + entries, is_sent[:, None]), is_sent[:, None])
    for start in range(0, width, _SENT_VALUES):
        columns = start + tl.arange(0, _SENT_VALUES)
        tl.store(cpu_x_row + columns, tl.load(x_row + columns, columns < width).to(tl.float32), columns < width)


@triton.jit
def _shift_addresses(addresses, shifts, num_experts, shifted):
    experts = tl.arange(0, shifts.shape[0])[:, None]
    entries = 4 * experts + tl.arange(0, 4)[None, :]
    exists = experts < num_experts
    tl.store(shifted + entries, tl.load(addresses + entries, exists) + shifts[:, None], exists)


@triton.jit(do_not_specialize=["num_chosen", "layer", "num_host_cells", "cpu_costs", "fetched_at", "reads"])
def _send(
    x, x_stride, width, ids, num_chosen, limit,
    layer, addresses, num_experts, host, num_host_cells, cell_bytes, cpu_costs, fetched_at, reads, reads_stride,
    counters, device_ids, sources, positions, ring, ring_bytes, device_addresses,
    request, cpu_addresses, cpu_ids, cpu_x,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr,
):  # fmt: skip
    """Grid: (rows). Each program works out the whole split and sends its own row. The last to end keeps the books."""
    await_inputs(early=False)
    row = tl.program_id(0)
    num_rows = tl.num_programs(0)
    experts = tl.arange(0, EXPERTS)
    cells = tl.load(addresses + 4 * experts, experts < num_experts, 0)
    copies = tl.load(fetched_at + experts, experts < num_experts, -1)
    start = tl.load(positions + 1)
    number = tl.load(counters + _NUMBER) + 1
    is_choice = tl.arange(0, CHOSEN) < num_chosen
    pairs = row * num_chosen + tl.arange(0, CHOSEN)
    chosen = tl.load(ids + pairs, is_choice, -1)

    rows_of_experts = _count_rows(ids, num_rows * num_chosen, experts)
    offsets = cells - host.to(tl.int64)
    is_from_host = (rows_of_experts > 0) & (offsets >= 0) & (offsets < num_host_cells.to(tl.int64) * cell_bytes)
    most_bytes = tl.sum(is_from_host.to(tl.int32)).to(tl.int64) * cell_bytes
    bytes_left = ring_bytes - start % ring_bytes
    start += tl.where(most_bytes > bytes_left, bytes_left, 0)
    is_hit = is_from_host & (copies >= start + most_bytes - ring_bytes)
    is_miss = is_from_host & ~is_hit
    is_for_cpu = _split(is_miss, rows_of_experts, cpu_costs)

    is_sent = (chosen >= 0) & (tl.gather(is_for_cpu.to(tl.int32), tl.maximum(chosen, 0), 0) != 0)
    tl.store(device_ids + pairs, tl.where(is_sent, -1, chosen), is_choice)
    has_request = tl.max(is_for_cpu.to(tl.int32)) != 0
    if has_request:
        tl.store(cpu_ids + pairs, tl.where(is_sent, chosen, -1), is_choice)
        _send_row(x + row * x_stride, width, chosen, is_sent, addresses, cpu_addresses, cpu_x + row * width)
        if row == 0:
            tl.store(request + 1, layer)
            tl.store(request + 2, num_rows)
            tl.store(request + 3, num_chosen)
            tl.store(request.to(tl.pointer_type(tl.float32)) + 4, limit)
    # With the barrier, the atomic makes all that this program wrote visible to the host.
    tl.debug_barrier()
    if tl.atomic_add(counters + _NUM_ROWS_WRITTEN, 1, sem="acq_rel", scope="sys") != num_rows - 1:
        return
    tl.store(request, number, has_request)
    tl.store(counters + _NUMBER, number, has_request)
    tl.store(counters + _NUM_ROWS_WRITTEN, 0)

    is_fetched = is_miss & ~is_for_cpu
    num_fetched = tl.sum(is_fetched.to(tl.int32))
    places = tl.cumsum(is_fetched.to(tl.int32), 0) - 1
    copies = tl.where(is_fetched, start + places.to(tl.int64) * cell_bytes, copies)
    tl.store(counters + _NUM_FETCHED, num_fetched)
    tl.store(sources + places, cells, is_fetched)
    tl.store(fetched_at + experts, copies, is_fetched)
    tl.store(positions, start)
    tl.store(positions + 1, start + num_fetched.to(tl.int64) * cell_bytes)
    shifts = tl.where(is_fetched | is_hit, ring.to(tl.int64) + copies % ring_bytes - cells, 0)
    _shift_addresses(addresses, shifts, num_experts, device_addresses)
    tl.atomic_add(reads + experts, 1, rows_of_experts > 0, sem="relaxed")
    tl.atomic_add(reads + reads_stride + experts, 1, is_for_cpu, sem="relaxed")
    tl.atomic_add(reads + 2 * reads_stride + experts, 1, is_hit, sem="relaxed")


def send(x: Tensor, ids: Tensor, limit: float | None, layer: SharedLayer, share: DeviceShare, mailbox: Mailbox) -> None:
    num_experts = len(layer.addresses)
    launch(
        _send, (len(x),),
        x, x.stride(0), x.shape[1], ids, ids.shape[1], math.inf if limit is None else float(limit),
        layer.index, layer.addresses, num_experts, layer.host, *layer.host.shape, layer.cpu_costs, layer.fetched_at,
        layer.reads, layer.reads.stride(0),
        share.counters, share.ids, share.sources, share.positions, share.ring, len(share.ring), share.addresses,
        mailbox.request, mailbox.addresses, mailbox.ids, mailbox.x,
        EXPERTS=padded(num_experts), CHOSEN=padded(ids.shape[1], least=16),
    )  # fmt: skip


@triton.jit
def _fetch(counters, sources, positions, ring, ring_bytes, cell_words):
    """It does not let the next kernel start early, since products read their weights before they wait."""
    if on_hopper():
        gdc_wait()
    target = (ring + tl.load(positions) % ring_bytes).to(tl.pointer_type(tl.int32))
    for place in range(tl.load(counters + _NUM_FETCHED)):
        source = tl.multiple_of(tl.load(sources + place).to(tl.pointer_type(tl.int32)), 16)
        cell = tl.multiple_of(target + tl.cast(place, tl.int64) * cell_words, 16)
        for start in range(tl.program_id(0) * _FETCHED_WORDS, cell_words, tl.num_programs(0) * _FETCHED_WORDS):
            words = start + tl.arange(0, _FETCHED_WORDS)
            tl.store(cell + words, tl.load(source + words, words < cell_words), words < cell_words)


def fetch(share: DeviceShare, cell_bytes: int) -> None:
    launch(
        _fetch, (_FETCHING_PROGRAMS,),
        share.counters, share.sources, share.positions, share.ring, len(share.ring), cell_bytes // 4, num_warps=8,
    )  # fmt: skip


@triton.jit
def _await_reply(counters, reply, most_polls):
    """Whether it came."""
    number = tl.load(counters + _NUMBER)
    polls_left = tl.where(tl.load(counters + _HAS_TIMED_OUT) == 0, most_polls, 0)
    seen = tl.load(reply, volatile=True)
    while (seen != number) & (polls_left > 0):
        seen = tl.load(reply, volatile=True)
        polls_left -= 1
    return seen == number


@triton.jit(do_not_specialize=["num_pairs", "most_polls"])
def _receive(ids, device_ids, num_pairs, counters, reply, timed_out, cpu_terms, terms, width, most_polls):
    await_inputs()
    for pair in range(tl.program_id(0), num_pairs, tl.num_programs(0)):
        if tl.load(ids + pair) != tl.load(device_ids + pair):
            has_come = _await_reply(counters, reply, most_polls)
            # Each warp has polled for itself. The loads below are volatile too, so they pass every cache.
            for start in range(0, width, _SENT_VALUES):
                columns = start + tl.arange(0, _SENT_VALUES)
                values = tl.load(cpu_terms + pair * width + columns, (columns < width) & has_come, volatile=True)
                tl.store(terms + pair * width + columns, tl.where(has_come, values, float("nan")), columns < width)
            # Every thread of a tensor's store takes part, where only the first would store a scalar.
            everyone = tl.zeros((_RECEIVING_THREADS,), tl.int32)
            tl.store(counters + _HAS_TIMED_OUT + everyone, 1, ~has_come)
            tl.store(timed_out + everyone, 1, ~has_come)


def receive(ids: Tensor, share: DeviceShare, mailbox: Mailbox, terms: Tensor, most_polls: int) -> None:
    launch(
        _receive, (min(ids.numel(), _RECEIVING_PROGRAMS),),
        ids, share.ids, ids.numel(), share.counters, mailbox.reply, mailbox.timed_out, mailbox.terms, terms,
        terms.shape[2], most_polls,
    )  # fmt: skip
