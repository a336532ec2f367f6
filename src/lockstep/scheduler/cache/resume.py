"""Resume points: the page boundaries at which windows are worth keeping.

A model with windows can resume only where they were kept, and they take several times the memory of a page of tokens.
"""

from dataclasses import dataclass
from enum import IntEnum

# Of a full tier, waypoints keep this share. They are spaced so that those of a long prompt take about as much.
WAYPOINT_SHARE = 1 / 4
# A prompt's next turn may differ from it in its last tokens, and those may lie on either side of the last boundary.
NUM_LAST_LANDMARKS = 2
_WAYPOINTS_BEFORE_END = (4, 16)  # In pages. Another question about the same document branches off near the end.


class Worth(IntEnum):
    PASSED = 0  # Any boundary. Its windows stay only while their pages are not needed, and only on the device.
    WAYPOINT = 1  # It bounds what a branch has to recompute.
    LANDMARK = 2  # A prompt or a reply ended here, or a sequence branched or resumed.


@dataclass(frozen=True, kw_only=True)
class ResumePoints:
    """Of one sequence. A boundary's depth is the number of pages before it."""

    prompt_depth: int
    branch_depths: set[int]  # Where it left the tokens that were cached, and where waiting sequences will leave it.
    window_pages: int  # What the windows at one boundary take.

    def worth(self, depth: int) -> Worth:
        before_end = self.prompt_depth - depth
        if 0 <= before_end < NUM_LAST_LANDMARKS or depth in self.branch_depths:
            return Worth.LANDMARK
        spacing = max(round(self.window_pages / WAYPOINT_SHARE), 1)
        if before_end in _WAYPOINTS_BEFORE_END or depth % spacing == 0:
            return Worth.WAYPOINT
        return Worth.PASSED
