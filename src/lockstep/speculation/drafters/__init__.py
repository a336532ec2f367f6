"""Choosing a drafter and declaring it. `speculation/algorithms.py` lists them."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, runtime_checkable

from lockstep.models import find_family
from lockstep.models.base import Model
from lockstep.models.drafting import Tappable
from lockstep.protocol.errors import CheckpointError
from lockstep.protocol.settings import Settings
from lockstep.speculation.algorithms import DRAFTERS, check_algorithm
from lockstep.speculation.drafters.base import Drafter
from lockstep.speculation.drafters.ngram import Lookup, NgramDrafter
from lockstep.speculation.drafters.request import DEFAULT_DEPTH, DrafterRequest
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan


@runtime_checkable
class ReadsTaps(Protocol):
    """A drafter that reads the target's state after some of its layers, from `tap_buffer`."""

    taps: tuple[int, ...]


def _lookup(settings: Settings, *, has_rival: bool) -> Lookup:
    return Lookup(settings.speculative_ngram_min_match, settings.speculative_ngram_max_match, has_rival=has_rival)


def build_ngram_drafter(request: DrafterRequest) -> Drafter:
    settings = request.settings
    return NgramDrafter(settings.speculative_num_steps or DEFAULT_DEPTH, _lookup(settings, has_rival=False))


def plan_drafter(
    settings: Settings, plan: WeightPlan, target: Model, target_checkpoint: Checkpoint, *, automatic: bool = False
) -> Drafter | None:
    """The drafter that `settings` name, with its weights and streams declared in `plan`.

    One that AUTO found, and whose depth adapts, is mixed with lookup.
    """
    algorithm = settings.speculative_algorithm
    assert algorithm != "AUTO", "see resolve_algorithm"
    if algorithm == "NONE":
        return None
    check_algorithm(algorithm)
    build: Callable[[DrafterRequest], Drafter] = pkgutil.resolve_name(DRAFTERS[algorithm])
    lookup = _lookup(settings, has_rival=True) if automatic and settings.speculative_adaptive else None
    return build(
        DrafterRequest(settings=settings, plan=plan, target=target, target_checkpoint=target_checkpoint, lookup=lookup)
    )


def resolve_algorithm(settings: Settings, target: Model, checkpoint: Checkpoint) -> Settings:
    """AUTO is the checkpoint's own drafter, or else n-gram lookup. Its depth adapts unless one is given."""
    if settings.speculative_algorithm != "AUTO":
        return settings
    algorithm = find_family(checkpoint).find_own_drafter(checkpoint, target.config) or "NGRAM"
    adaptive = settings.speculative_adaptive or settings.speculative_num_steps is None
    return replace(settings, speculative_algorithm=algorithm, speculative_adaptive=adaptive)


def tap_target(target: Model, drafter: Drafter | None) -> Model:
    """The model to run beside `drafter`: `target`, with the taps that the drafter declares."""
    if not isinstance(drafter, ReadsTaps):
        return target
    if not isinstance(target, Tappable):
        raise CheckpointError(f"the drafter reads inner layers, which {target.config.model_type} does not offer")
    return target.with_taps(drafter.taps)
