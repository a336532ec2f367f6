"""A ledger with its tiers, on simulated ranks whose cells remember what they were computed from.

Transfers end after random delays, and move their bytes only then. So a page that is reused or read too early shows.
"""

import random
from collections import deque
from dataclasses import dataclass, field, replace

from lockstep.protocol.streams import Retention, Stream, group_streams, tail_tokens
from lockstep.protocol.transfers import Erase, Load, Probe, Read, Store, Transferred, Write
from lockstep.scheduler.cache.courier import Courier
from lockstep.scheduler.cache.ledger import NO_PAGE, Ledger
from lockstep.scheduler.cache.lookup import Prefix
from lockstep.scheduler.cache.sizes import CacheSizes, request_window_pages
from lockstep.scheduler.cache.tiers import Tiers

PAGE = 8
CHUNK = 24
TORN = "torn"


def pools_of(family):
    if family == "plain":
        return group_streams([Stream(1), Stream(1, lookahead=1)], PAGE)
    streams = [
        Stream(1),
        Stream(1, retention=Retention(11), tail_tokens=20 if family == "late layers" else 0),
        Stream(1, retention=Retention(2, 2, only_later_steps=True), lookahead=1),
    ]
    tokens, *windows = group_streams(streams, PAGE)
    return tokens, *(replace(pool, page_tokens=size) for pool, size in zip(windows, (4, 2), strict=True))


@dataclass
class Rank:
    disk: dict
    device: dict = field(default_factory=dict)
    host: dict = field(default_factory=dict)
    lanes: dict = field(default_factory=lambda: {kind: deque() for kind in (Store, Probe, Read, Write)})

    def start(self, transfer):
        if isinstance(transfer, Load):
            self.device |= {page: {} for page in transfer.device_pages}
        self.lanes[{Load: Store, Erase: Write}.get(type(transfer), type(transfer))].append(transfer)

    def finish(self, transfer):
        match transfer:
            case Store(_, device_pages, host_pages):
                self.host |= {to: dict(self.device[page]) for page, to in zip(device_pages, host_pages, strict=True)}
            case Load(_, device_pages, host_pages):
                self.device |= {to: dict(self.host[page]) for to, page in zip(device_pages, host_pages, strict=True)}
            case Probe(_, keys):
                end = next((i for i, (key, needed) in enumerate(keys) if needed and key not in self.disk), len(keys))
                return [key for key, _ in keys[:end] if key in self.disk]
            case Read(_, entries):
                return [key for key, pages in entries if self.read(key, pages)]
            case Write(_, entries):
                for key, pages in entries:
                    self.disk.setdefault(key, [self.host[page] for page in pages])
            case Erase():
                self.disk.clear()
        return None

    def read(self, key, pages):
        if self.disk.get(key, TORN) is TORN:
            self.disk.pop(key, None)
            self.host |= {page: {} for page in pages}
            return False
        self.host |= dict(zip(pages, self.disk[key], strict=True))
        return True


class Ranks:
    def __init__(self, disks, rng):
        self.ranks = [Rank(disk) for disk in disks]
        self.num_ranks = len(disks)
        self.stuck = ()  # The kinds of transfer that never end.
        self.rng = rng

    def send(self, transfer):
        for rank in self.ranks:
            rank.start(transfer)

    def receive(self, timeout):
        busy = [(rank, lane) for rank in self.ranks for kind, lane in rank.lanes.items() if kind not in self.stuck]
        busy = [(rank, lane) for rank, lane in busy if lane]
        assert busy or timeout is not None, "it would wait for ever"
        if not busy or (timeout == 0 and self.rng.random() < 0.3):
            return None
        rank, lane = self.rng.choice(busy)
        transfer = lane.popleft()
        return Transferred(transfer.id, rank.finish(transfer))


@dataclass(eq=False)
class Job:
    """The prompt is the first `prompt_length` of `tokens`, and the others are its reply."""

    tokens: list
    prompt_length: int
    salt: str = ""
    hit: object = None
    table: object = None
    length: int = 0
    reached: int = 0  # The greatest length that it has had.

    def __post_init__(self):
        self.prefix = Prefix(self.salt)
        self.histories = [hash(self.salt)]
        for token in self.tokens:
            self.histories.append(hash((self.histories[-1], token)))


class Engine:
    """A scheduler of a few lines. Each row checks everything that it reads, on every rank."""

    def __init__(self, family, *, pool_pages, host_pages=0, disks=None, window_pages=0, seed=0, namespace=""):
        self.rng = random.Random(seed)
        self.pools = pools_of(family)
        self.now = 0.0
        self.ranks = Ranks(disks or [{}], self.rng)
        courier = Courier(self.ranks, lambda: self.now)
        tiers = Tiers(courier, host_pages, has_disk=disks is not None) if host_pages else None
        one_request = request_window_pages(self.pools, CHUNK, 1)
        sizes = CacheSizes(
            num_pages=pool_pages + one_request + window_pages,
            num_token_pages=pool_pages,
            request_window_pages=one_request,
            overshoot_tokens=1,
        )
        self.ledger = Ledger(self.pools, sizes, share_prefixes=True, tiers=tiers, namespace=namespace)
        self.waiting = []
        self.running = []
        self.free_slots = [0, 1, 2]
        self.tables = {}
        self.num_late_rows = 0

    def serve(self, prompt, reply=(), salt=""):
        """The hit of one request, served alone."""
        job = Job([*prompt, *reply, 0], len(prompt), salt)
        self.waiting.append(job)
        self.finish()
        return job.hit

    def finish(self):
        for _ in range(10_000):
            if not (self.waiting or self.running or self.ledger.is_copying):
                return
            self.step()
        raise AssertionError("no progress")

    def step(self):
        self.now += 0.01
        self.ledger.advance(is_idle=not self.running)
        for job in list(self.waiting):
            self.admit(job)
        for job in list(self.running):
            if job.table and self.ledger.is_ready(job.table):
                self.run(job)

    def admit(self, job):
        if not self.free_slots:
            return
        ledger = self.ledger
        hit = ledger.look_up(job.prefix, job.tokens, max(job.prompt_length, job.reached) - 1)
        if hit is None or self.pools[0].pages_for(len(job.tokens)) - hit.num_shared_pages > ledger.num_available:
            return
        job.hit = job.hit or hit
        job.table = ledger.open(self.free_slots.pop(), hit, job.prompt_length)
        job.length = hit.length
        self.waiting.remove(job)
        self.running.append(job)

    def vacate(self, job):
        self.ledger.close(job.table)
        self.free_slots.append(job.table.slot)
        self.running.remove(job)
        job.table = None

    def run(self, job):
        end = min(job.length + CHUNK, max(job.prompt_length, job.reached, job.length + 1))
        while not self.ledger.reserve(job.table, end):
            assert len(self.running) > 1, "the pools hold any one request"
            youngest = self.running[-1]
            self.vacate(youngest)
            self.waiting.insert(0, youngest)
            if youngest is job:
                return
        self.tables |= self.ledger.take_writes()
        for rank in self.ranks.ranks:
            self.compute(rank.device, job, end)
        job.length = end
        job.reached = max(job.reached, end)
        self.ledger.commit(job.table, job.tokens[: end + 1], end)
        if end == len(job.tokens) - 1:
            self.vacate(job)

    def compute(self, device, job, end):
        """A cell holds its position's history, and the position since which every row has run the late layers."""

        def cell(index, position):
            page, offset = divmod(position, self.pools[index].page_tokens)
            return self.tables[index, job.table.slot, page], offset

        def history(index, position):
            lookahead = max(stream.lookahead for stream in self.pools[index].streams)
            return index, job.histories[position + 1 + lookahead]

        late_since = 0
        for index, pool in enumerate(self.pools):
            for position in range(pool.retention.first_needed(job.length) if index else 0, job.length):
                page, offset = cell(index, position)
                assert device[page][offset][0] == history(index, position)
                if index == 1:
                    late_since = device[page][offset][1]
        for position in range(job.length, end):
            if position < job.table.late_from:
                late_since = position + 1
            else:
                self.num_late_rows += 1
            for index in range(len(self.pools)):
                page, offset = cell(index, position)
                if page != NO_PAGE:
                    device.setdefault(page, {})[offset] = history(index, position), late_since
        if end >= max(job.prompt_length, job.reached):  # A token is drawn here.
            assert not late_since or end - late_since >= tail_tokens(self.pools)
