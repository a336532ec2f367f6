"""Declaring a rank's models and planning their memory, which may cost a drafter that nobody asked for."""

import logging
from collections.abc import Callable
from dataclasses import replace

from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CapacityError
from lockstep.protocol.settings import Settings
from lockstep.startup.declare import Models, declare_models
from lockstep.startup.memory.budget import MemoryBudget
from lockstep.startup.memory.plan import MemoryPlan
from lockstep.startup.memory.planner import is_cramped, lay_out_cache, plan_memory

logger = logging.getLogger(__name__)


def fit_models(
    settings: Settings, layout: Layout, budget: MemoryBudget, least_of_ranks: Callable[[int], int] = int
) -> tuple[Models, MemoryPlan]:
    """Every rank calls this at once. `least_of_ranks` gives the least of the numbers that they pass it.

    A drafter that AUTO found may add to the experts on the host, but is never the reason that there are some, nor the
    reason that few requests run at once.
    """
    models = declare_models(settings, layout)
    cache = lay_out_cache(models, least_of_ranks)
    if settings.speculative_algorithm != "AUTO" or not models.draft.weights:
        return models, plan_memory(models, cache, budget).agreed(least_of_ranks)

    try:
        plan = plan_memory(models, cache, budget)
    except CapacityError:
        plan = None
    if least_of_ranks(plan is not None and not is_cramped(plan, settings)) and plan:
        return models, plan.agreed(least_of_ranks)

    lookup_only = replace(models.settings, speculative_algorithm="NGRAM", speculative_draft_model_path=None)
    plain_models = declare_models(lookup_only, layout)
    plain_plan = plan_memory(plain_models, lay_out_cache(plain_models, least_of_ranks), budget)
    offloads_anyway = not least_of_ranks(plain_plan.experts.total_on_host == 0)
    if least_of_ranks(plan is not None) and plan and offloads_anyway:
        return models, plan.agreed(least_of_ranks)
    logger.warning("the checkpoint's drafter does not fit in memory: serving with n-gram lookup instead")
    return plain_models, plain_plan.agreed(least_of_ranks)
