"""The summary of every slot's proposal, and its layout in the one buffer that the host reads back."""

from dataclasses import dataclass
from typing import Any, Final

import numpy as np

Array = Any  # A tensor, or a NumPy array on the host.

# The source of a draft. Every draft is the drafter's until lookup says otherwise, so DRAFTER is what zeroing leaves.
DRAFTER: Final = 0
LOOKUP: Final = 1


def match_confidence(num_matched: Array) -> Array:
    """The confidence of a draft that is looked up after a match of so many tokens."""
    return 1 - 1 / (num_matched + 1)


@dataclass(slots=True)
class Proposals:
    """Each field is a view of `buffer`, made on demand: most steps read none of them."""

    buffer: Array  # int32 [buffer_size(num_slots, depth)]
    num_slots: int
    depth: int
    float32: Any = np.float32  # As the buffer's library names it.

    @staticmethod
    def buffer_size(num_slots: int, depth: int) -> int:
        return num_slots * (2 + 2 * depth)

    @property
    def counts(self) -> Array:
        """[slots]: the number of drafts."""
        return self.buffer[: self.num_slots]

    @property
    def matches(self) -> Array:
        """[slots]: the number of tokens that lookup matched, or 0."""
        return self.buffer[self.num_slots : 2 * self.num_slots]

    @property
    def sources(self) -> Array:
        """[slots, depth]: DRAFTER or LOOKUP."""
        return self.buffer[2 * self.num_slots : self._num_integers].reshape(self.num_slots, self.depth)

    @property
    def confidences(self) -> Array:
        """float32 [slots, depth]: the chance, by its source's own account, that a draft is accepted if reached."""
        return self.buffer[self._num_integers :].view(self.float32).reshape(self.num_slots, self.depth)

    @property
    def integers(self) -> Array:
        """Counts, matches and sources together. Zeroing them empties every proposal."""
        return self.buffer[: self._num_integers]

    @property
    def _num_integers(self) -> int:
        return self.num_slots * (2 + self.depth)
