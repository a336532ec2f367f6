"""The conditions that must not change a reply: which combinations are tried, and how a failing one is simplified."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace

from lockstep.protocol.settings import Settings

_LARGEST_BATCH = 64
_UNALIGNED_CHUNK_TOKENS = 7  # Such chunks straddle the edges of pages, windows and compression groups.
_ALIGNED_CHUNK_TOKENS = 64  # Such chunks end on those edges.


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The defaults are plain decoding: no drafts, one request at a time, whole chunks and an empty cache."""

    replay: bool = False  # Steps are replayed from recordings, which on a GPU are CUDA graphs.
    bursty: bool = False  # A batch arrives in bursts, and its requests have different depths.
    warm: bool = False  # The prompts are in the prefix cache.
    chunk_tokens: int | None = None
    batch: int = 1
    depth: int | None = 0  # None lets the engine choose.

    def __str__(self) -> str:
        names = []
        if self.depth is None:
            names.append("the engine's own depth")
        elif self.depth:
            names.append(f"depth {self.depth}")
        if self.batch > 1:
            names.append(f"{self.batch} at once")
        if self.bursty:
            names.append("bursts")
        if self.chunk_tokens:
            names.append(f"chunks of {self.chunk_tokens}")
        if self.warm:
            names.append("warm cache")
        if self.replay:
            names.append("graph replay")
        return ", ".join(names) or "plain decoding, repeated"


PLAIN = Conditions()


def sweep(settings: Settings) -> list[Conditions]:
    """The conditions to try on an engine with these resolved settings, simplest first."""
    max_depth = settings.speculative_num_steps or 0
    max_batch = min(settings.max_running_requests or 1, _LARGEST_BATCH)
    has_prefix_cache = not settings.disable_radix_cache
    # Replay cannot be turned off on one rank alone, so with several ranks it is not a condition that varies.
    as_served = Conditions(replay=settings.world_size == 1 and not settings.disable_cuda_graph)
    deepest = replace(as_served, depth=max_depth)
    own_depth = replace(as_served, depth=None) if max_depth else as_served

    trials = [replace(as_served, depth=depth) for depth in range(max_depth + 1)]
    trials.append(own_depth)
    trials.append(replace(deepest, chunk_tokens=_UNALIGNED_CHUNK_TOKENS))
    trials.append(replace(deepest, chunk_tokens=_ALIGNED_CHUNK_TOKENS))
    trials.append(replace(deepest, warm=has_prefix_cache))
    for batch in (2, 5, max_batch):
        trials.append(replace(deepest, batch=min(batch, max_batch)))
    trials.append(replace(own_depth, batch=max_batch))
    everything = replace(
        deepest, batch=max_batch, bursty=max_batch > 1, chunk_tokens=_UNALIGNED_CHUNK_TOKENS, warm=has_prefix_cache
    )
    trials.append(everything)
    return list(dict.fromkeys(trials))  # Without duplicates, in order.


def shrink(failing: Conditions, fails: Callable[[Conditions], bool]) -> Conditions:
    """Simplify `failing` for as long as the simpler conditions still fail."""
    for simpler in _simplifications(failing):
        if fails(simpler):
            return shrink(simpler, fails)
    return failing


def _simplifications(conditions: Conditions) -> Iterator[Conditions]:
    """With one option dropped, then with each lower depth, then with each power of two as a smaller batch."""
    for field in fields(Conditions):
        plain_value = getattr(PLAIN, field.name)
        if getattr(conditions, field.name) != plain_value:
            yield replace(conditions, **{field.name: plain_value})
    for depth in range(1, conditions.depth or 0):
        yield replace(conditions, depth=depth)
    batch = 2
    while batch < conditions.batch:
        yield replace(conditions, batch=batch)
        batch *= 2
