"""Choosing a drafter and declaring it. `speculation/algorithms.py` lists them."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace

from lockstep.models import find_family
from lockstep.models.base import Model
from lockstep.protocol.settings import Settings
from lockstep.speculation.algorithms import DRAFTERS, check_algorithm
from lockstep.speculation.drafters.base import Drafter, Lookup
from lockstep.speculation.drafters.ngram import NgramDrafter
from lockstep.speculation.drafters.request import DEFAULT_DEPTH, DrafterRequest
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.plan import WeightPlan


def _lookup(settings: Settings) -> Lookup:
    return Lookup(settings.speculative_ngram_min_match, settings.speculative_ngram_max_match)


def build_ngram_drafter(request: DrafterRequest) -> Drafter:
    settings = request.settings
    return NgramDrafter(settings.speculative_num_steps or DEFAULT_DEPTH, _lookup(settings))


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
    lookup = _lookup(settings) if automatic and settings.speculative_adaptive else None
    return build(
        DrafterRequest(settings=settings, plan=plan, target=target, target_checkpoint=target_checkpoint, lookup=lookup)
    )


def resolve_algorithm(
    settings: Settings, target: Model, checkpoint: Checkpoint, of_file: str | None = None
) -> Settings:
    """AUTO is the algorithm `of_file` that holds a drafter, or the checkpoint's own drafter, or else n-gram lookup.

    Its depth adapts unless one is given.
    """
    if settings.speculative_algorithm != "AUTO":
        return settings
    algorithm = of_file or find_family(checkpoint).find_own_drafter(checkpoint, target.config) or "NGRAM"
    adaptive = settings.speculative_adaptive or settings.speculative_num_steps is None
    return replace(settings, speculative_algorithm=algorithm, speculative_adaptive=adaptive)
