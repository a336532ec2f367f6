"""What the scheduler asks of every rank's runner for one step, and what comes back."""

from bisect import bisect
from collections import Counter
from itertools import accumulate
from operator import mul
from typing import Any, TypeVar

from msgspec import Struct
from numpy.typing import NDArray

from lockstep.protocol.messages import Draft, LogprobQuery, Sampling, Scored

Lengths = TypeVar("Lengths", bound=Any)  # Numbers, arrays or tensors.
Proposals = tuple[NDArray[Any], NDArray[Any]]  # By slot: the confidences, and the size of a lookup's match.


def match_confidence(length: Lengths) -> Lengths:
    """Of a token that is looked up after a match of `length`. The sign tells it from a drafter's."""
    confidence: Lengths = 1 / (length + 1) - 1
    return confidence


CONFIDENCE_EDGES = (
    *(match_confidence(length - 0.5) for length in (15, 12, 9, 7, 5, 4, 3, 2)),
    *(0, 0.2, 0.4, 0.55, 0.7, 0.78, 0.85, 0.9, 0.95, 0.99),
)


def confidence_bin(confidence: float) -> int:
    return bisect(CONFIDENCE_EDGES, confidence)


class Admission(Struct, frozen=True, array_like=True):
    """Fill a slot with a sequence whose first `length` positions are already cached."""

    slot: int
    sampling: Sampling
    seed: int
    tokens: list[int]
    prompt_length: int
    length: int


class Run(Struct, frozen=True, array_like=True):
    """One sequence's rows in a step: `num_known` tokens from its length on the device, then up to `depth` drafts."""

    request_id: str
    slot: int
    logprobs: LogprobQuery
    num_known: int
    depth: int = 0
    samples: bool = True  # False for a prompt chunk after which the next token is known.
    masked: bool = False  # It samples under a grammar.
    scored_span: tuple[int, int] = (0, 0)
    wants_draft: bool = False
    cut_by: int = 0  # Which of `Cut.odds` may shorten its proposal.

    @property
    def max_rows(self) -> int:
        return self.num_known + self.depth

    @property
    def scored(self) -> range:
        """The offsets of the rows whose next prompt token is to be scored."""
        return range(*self.scored_span)


class Cut(Struct, frozen=True, array_like=True):
    """Which drafts are worth a row. Every rank has the same confidences, and so makes the same cut."""

    odds: list[list[float]]  # The chance that a draft is accepted, by its bin of confidence.
    prices: list[float]  # For each number of drafts in the step: the tokens that their time would otherwise yield.
    shift: int = 0  # Drafts to add to what seems best of each proposal, as a probe.

    def keep(self, proposals: list[tuple[int, list[float]]]) -> list[int]:
        """How many drafts to verify of each proposal, which is a table of `odds` and its confidences."""
        drafts = [
            (chance, owner)
            for owner, (table, confidences) in enumerate(proposals)
            for chance in accumulate((self.odds[table][confidence_bin(value)] for value in confidences), mul)
        ]
        drafts.sort(key=lambda draft: -draft[0])
        gains = accumulate((chance for chance, _ in drafts), initial=0.0)
        profits = [gain - price for gain, price in zip(gains, self.prices, strict=False)]
        kept = Counter(owner for _, owner in drafts[: profits.index(max(profits))])
        return [min(max(kept[owner] + self.shift, 0), len(values)) for owner, (_, values) in enumerate(proposals)]


class Drafting(Struct, frozen=True, array_like=True):
    """How the depth policy wants a step's proposals made: by so many of the drafter's stages, then by lookup."""

    num_stages: int
    looks_up: bool
    cut: Cut | None = None
    timed: bool = False  # It wants to know how long they took.
    stretch: int = 0  # Tells one run of like steps from the next.


class StepPlan(Struct, frozen=True, tag=True):
    runs: list[Run]
    admissions: list[Admission] = []
    table_writes: dict[tuple[int, int, int], int] = {}  # (pool, slot, page index) -> page
    drafting: Drafting | None = None  # Without one, the drafter alone drafts to each run's depth.
    observed: bool = True  # False leaves the drafter out altogether, for comparisons with plain decoding.


class Outcome(Struct, frozen=True):
    """One run's result. `output` is the accepted drafts, then the token that the target drew after them."""

    output: list[Scored]
    num_drafts: int = 0
    prompt: list[Scored] = []
    draft: Draft | None = None


class Measurement(Struct, frozen=True):
    seconds: float | None  # From the end of the step before to the end of this one, if that is a fair sample.
    idle_seconds: float = 0.0  # For which the host waited for the device.
    drafting_seconds: tuple[float, float] | None = None  # If `timed`: of the drafter's stages, and of what followed.
    proposals: Proposals | None = None
