"""What the flags make of a request's `priority`."""

import math
from dataclasses import dataclass
from typing import Self

from lockstep.protocol.settings import Settings

_LAST = -(2**65)  # Below every priority that a request can name, by more than any threshold.


@dataclass(frozen=True, kw_only=True)
class Priorities:
    """Within the scheduler, a higher priority always comes first."""

    default: int = 0
    sign: int = 1
    preemption_threshold: float = Settings.priority_scheduling_preemption_threshold

    @classmethod
    def of(cls, settings: Settings) -> Self:
        sign = -1 if settings.schedule_low_priority_values_first else 1
        if settings.default_priority_value is not None:
            default = sign * settings.default_priority_value
        else:
            default = _LAST if settings.enable_priority_scheduling else 0
        threshold = settings.priority_scheduling_preemption_threshold
        return cls(
            default=default,
            sign=sign,
            preemption_threshold=math.inf if settings.disable_priority_preemption else threshold,
        )

    def resolve(self, named: int | None) -> int:
        return self.default if named is None else self.sign * named
