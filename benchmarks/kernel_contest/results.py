"""What a contest finds, and its table."""

from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct

from benchmarks.kernel_contest.roster import CONTESTS, OURS


class Result(Struct, kw_only=True):
    entrant: str = ""
    mode: str
    shape: str
    num_rows: int
    num_bytes: float
    flops: float
    fp8: bool
    error: float  # The worst row's distance from float32's, over that row's norm.
    correct: bool
    invariant: bool  # The bits are the same when the call is repeated, and when sampled rows are computed alone.
    passes_us: list[float] = []
    us: float = 0
    floor_us: float = 0

    @property
    def case(self) -> tuple[str, int]:
        return self.shape, self.num_rows


class Outcome(Struct):
    contest: str
    results: list[Result] = []  # Case by case.
    absent: dict[str, str] = {}  # By entrant, what is not installed.
    failed: dict[str, str] = {}  # By entrant, the end of its output.

    @property
    def passed(self) -> bool:
        all_correct = all(result.correct for result in self.results)
        ours_invariant = all(result.invariant for result in self.results if result.entrant == OURS)
        return not self.failed and all_correct and ours_invariant


def table(outcome: Outcome) -> Iterator[str]:
    """A ratio above 1 means that Lockstep is that much faster."""
    yield CONTESTS[outcome.contest].title
    yield f"{'':21}{'rows':>5}  {'':32}{'us':>8}{'floor us':>10}{'of floor':>10}{'ratio':>7}{'error':>9}  invariant"
    for (shape, num_rows), group in groupby(outcome.results, lambda result: result.case):
        results = list(group)
        label = f"{shape:21}{num_rows:5}"
        ours = next((result for result in results if result.entrant == OURS), None)
        for result in results:
            name = ", ".join(filter(None, (result.entrant, result.mode)))
            ratio = f"{result.us / ours.us:.2f}" if ours and result is not ours else ""
            yield (
                f"{label:26}  {name:32}{result.us:8.1f}{result.floor_us:10.1f}{result.floor_us / result.us:10.0%}"
                f"{ratio:>7}{result.error:9.1e}  {'yes' if result.invariant else 'no'}"
                f"{'' if result.correct else '  WRONG'}"
            )
            label = ""
    yield from (f"{name} is absent: {need} not found" for name, need in outcome.absent.items())
    yield from (f"{name} failed:\n{ending}" for name, ending in outcome.failed.items())
