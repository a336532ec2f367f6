"""The drafter that has no weights, and proposes by n-gram lookup alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.layers.step import Step
from lockstep.speculation.drafters.base import Drafts, Lookup, Observation, Stage


@dataclass(frozen=True)
class NgramDrafter:
    depth: int
    lookup: Lookup
    num_rows = 0
    carry_width = 0
    observes = False
    taps = ()

    def observe(self, step: Step, drafts: Drafts, seen: Observation) -> None:
        """Lookup reads the tokens themselves, so there is nothing to keep."""

    def stages(self) -> Sequence[Stage]:
        return []
