"""What the runner reports of a step that the depth policy planned."""

from msgspec import Struct

from lockstep.speculation.proposals import Proposals


class Measurement(Struct, frozen=True):
    seconds: float | None  # From the end of the step before to the end of this one, if that is a fair sample.
    idle_seconds: float = 0.0  # How long the host waited for the device.
    drafting_seconds: tuple[float, float] | None = None  # If timed: the drafter's stages, then the lookup and the cut.
    proposals: Proposals | None = None  # On the host, if any run drafted.
