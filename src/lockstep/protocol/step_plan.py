"""What the scheduler asks of every rank's runner for one step, and what comes back."""

from msgspec import Struct

from lockstep.protocol.messages import Draft, LogprobQuery, Sampling, Scored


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
    masked: bool = False  # A grammar or a thinking budget may restrict its picks.
    scored_span: tuple[int, int] = (0, 0)
    wants_draft: bool = False  # The reply shows this proposal.
    greedy: bool = True
    early_only: bool = False  # Its rows stop before the model's late layers. Such runs are the last of their step.
    routed_span: tuple[int, int] = (0, 0)

    @property
    def max_rows(self) -> int:
        return self.num_known + self.depth

    @property
    def scored(self) -> range:
        """The offsets of the rows whose next prompt token is to be scored."""
        return range(*self.scored_span)

    @property
    def routed(self) -> range:
        """The positions whose routed experts are to be fetched. Those past the run's true end hold anything."""
        return range(*self.routed_span)


class Cut(Struct, frozen=True, array_like=True):
    """What a rank needs to drop the drafts that are not worth a row. See `speculation.policy.cut`."""

    # The chance that a draft is accepted: [source][bin of confidence].
    greedy_chances: list[list[float]]
    sampled_chances: list[list[float]]
    prices: list[float]  # For each number of drafts in the step: the tokens that their time would otherwise yield.
    shift: int = 0  # Drafts to add to what seems best of each proposal, as a probe.


class Drafting(Struct, frozen=True, array_like=True):
    """How a step's proposals are made: by so many of the drafter's stages, then by lookup, and then cut."""

    num_stages: int
    looks_up: bool
    cut: Cut | None = None
    timed: bool = False  # Measure how long the drafting takes.
    stretch: int = 0  # The same in consecutive steps that follow one choice. Only the depth policy reads it.


class JointStep(Struct, frozen=True, array_like=True):
    """Under DP attention the ranks meet in every MoE layer, so each pads its step to the largest of them all."""

    num_rows: int
    num_late_rows: int
    num_drafting: int  # Runs with a depth.
    depth: int
    is_masked: bool

    @classmethod
    def of(cls, runs_by_dp_rank: list[list[Run]]) -> "JointStep":
        all_runs = [run for runs in runs_by_dp_rank for run in runs]
        return cls(
            num_rows=max(sum(run.max_rows for run in runs) for runs in runs_by_dp_rank),
            num_late_rows=max(sum(run.max_rows for run in runs if not run.early_only) for runs in runs_by_dp_rank),
            num_drafting=max(sum(run.depth > 0 for run in runs) for runs in runs_by_dp_rank),
            depth=max(run.depth for run in all_runs),
            is_masked=any(run.masked for run in all_runs),
        )


class StepPlan(Struct, frozen=True, tag=True):
    runs: list[Run]
    admissions: list[Admission] = []
    table_writes: dict[tuple[int, int, int], int] = {}  # (pool, slot, page index) -> page
    drafting: Drafting | None = None  # Without one, the drafter alone drafts to each run's depth.
    joint: JointStep | None = None
    # Under DP attention, the scheduler's plan has every DP rank's runs in turn, and here the plan that each is sent.
    parts: "list[StepPlan]" = []

    @property
    def is_masked(self) -> bool:
        return self.joint.is_masked if self.joint else any(run.masked for run in self.runs)


class StepMasks(Struct, frozen=True, tag=True):
    """Follows a masked plan, once the step before it has ended and its own drafts are known."""

    masks: list[bytes] = []  # The distinct ones. See `sampling.masks`.
    mask_indices: dict[int, int] = {}  # By pick. The other picks may draw any token.
    # By the index of a run whose later picks have no mask: the most tokens that it may keep, which can be 0.
    max_tokens: dict[int, int] = {}


class Outcome(Struct, frozen=True):
    """One run's result. `output` is the accepted drafts, then the token that the target drew after them."""

    output: list[Scored]
    num_drafts: int = 0
    prompt: list[Scored] = []
    draft: Draft | None = None
    looked_up: bool = False  # Lookup stood in for a drafter with weights, from the first draft on.
    routed_experts: bytes = b""  # For `Run.routed`, packed as in `Update`.


class StepDrafts(Struct, frozen=True, tag=True):
    """What a DP rank tells rank 0 in a masked step: the fields of each `runner.readback.MaskedRun`."""

    runs: list[tuple[int, str, int, list[int]]]


class StepOutcomes(Struct, frozen=True, tag=True):
    """What a DP rank tells rank 0 after each step."""

    outcomes: list[Outcome]
    proposals: bytes  # The buffer of its `Proposals`, if the depth policy planned the step.
