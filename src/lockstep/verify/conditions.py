"""The options that must not change a reply, which of their combinations are tried, and how a failing one is shrunk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace

from lockstep.protocol.settings import Settings

_LARGEST_BATCH = 64
_CHUNKS = (7, 64)  # Across every page, window and compression edge; and on them.


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The defaults are plain decoding: no drafts, one request at a time, whole chunks and an empty cache."""

    replay: bool = False  # Steps are replayed from recordings, which on a GPU are CUDA graphs.
    bursty: bool = False  # A batch arrives in bursts, and its requests have different depths.
    warm: bool = False  # The prompts are in the prefix cache.
    chunk_tokens: int | None = None
    batch: int = 1
    depth: int | None = 0  # None is the engine's own choice.

    def __str__(self) -> str:
        options = (
            (self.depth != 0, "the engine's own depth" if self.depth is None else f"depth {self.depth}"),
            (self.batch > 1, f"{self.batch} at once"),
            (self.bursty, "bursts"),
            (self.chunk_tokens, f"chunks of {self.chunk_tokens}"),
            (self.warm, "warm cache"),
            (self.replay, "graph replay"),
        )
        return ", ".join(name for is_on, name in options if is_on) or "plain decoding, repeated"


PLAIN = Conditions()


def sweep(settings: Settings) -> list[Conditions]:
    """For an engine's resolved settings, simplest first."""
    depth, largest = settings.speculative_num_steps or 0, min(settings.max_running_requests or 1, _LARGEST_BATCH)
    # Several ranks must all replay or all not, so there plain decoding replays as well.
    served = Conditions(replay=settings.tp_size == 1 and not settings.disable_cuda_graph)
    deepest, own = replace(served, depth=depth), replace(served, depth=None if depth else 0)
    warm = not settings.disable_radix_cache
    trials = [
        *(replace(served, depth=each) for each in range(depth + 1)),
        own,
        *(replace(deepest, chunk_tokens=size) for size in _CHUNKS),
        replace(deepest, warm=warm),
        *(replace(deepest, batch=min(size, largest)) for size in (2, 5, largest)),
        replace(own, batch=largest),
        replace(deepest, batch=largest, bursty=largest > 1, chunk_tokens=_CHUNKS[0], warm=warm),
    ]
    return list(dict.fromkeys(trials))


def shrink(failing: Conditions, fails: Callable[[Conditions], bool]) -> Conditions:
    """Conditions that still fail, but not with any one option dropped, a lower depth or a much smaller batch."""
    while simpler := next(filter(fails, _simplifications(failing)), None):
        failing = simpler
    return failing


def _simplifications(conditions: Conditions) -> Iterator[Conditions]:
    for field in fields(Conditions):
        if getattr(conditions, field.name) != field.default:
            yield replace(conditions, **{field.name: getattr(PLAIN, field.name)})
    for depth in range(1, conditions.depth or 0):
        yield replace(conditions, depth=depth)
    for power in range(1, (conditions.batch - 1).bit_length()):
        yield replace(conditions, batch=2**power)
