"""The summary of every slot's proposal, as the host reads it back from the device's `DraftTable`."""

from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

# The source of a draft.
DRAFTER: Final = 0
LOOKUP: Final = 1


def match_confidence(num_matched: NDArray[Any]) -> NDArray[Any]:
    """The confidence that `Ops.append_lookup` gives to a draft after a match of so many tokens."""
    confidence: NDArray[Any] = 1 - 1 / (num_matched + 1)
    return confidence


@dataclass(slots=True)
class Proposals:
    """Each field is a view of `buffer`, made on demand: most steps read none of them."""

    buffer: NDArray[np.int32]  # [buffer_size(num_slots, depth)]
    num_slots: int
    depth: int

    @staticmethod
    def field_sizes(num_slots: int, depth: int) -> list[int]:
        """Those of counts, matches, sources and confidences, which lie in the buffer in that order."""
        return [num_slots, num_slots, num_slots * depth, num_slots * depth]

    @staticmethod
    def buffer_size(num_slots: int, depth: int) -> int:
        return sum(Proposals.field_sizes(num_slots, depth))

    @property
    def counts(self) -> NDArray[Any]:
        """[slots]: the number of drafts."""
        return self.buffer[: self.num_slots]

    @property
    def matches(self) -> NDArray[Any]:
        """[slots]: the number of tokens that lookup matched, or 0."""
        return self.buffer[self.num_slots : 2 * self.num_slots]

    @property
    def sources(self) -> NDArray[Any]:
        """[slots, depth]: DRAFTER or LOOKUP."""
        return self.buffer[2 * self.num_slots : self._num_integers].reshape(self.num_slots, self.depth)

    @property
    def confidences(self) -> NDArray[Any]:
        """float32 [slots, depth]: the chance, by its source's own account, that a draft is accepted if reached."""
        return self.buffer[self._num_integers :].view(np.float32).reshape(self.num_slots, self.depth)

    @property
    def _num_integers(self) -> int:
        return self.num_slots * (2 + self.depth)
