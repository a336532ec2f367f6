"""What a run comes to: its printed lines, its reports, and whether it passes a gate."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lockstep.client.generation import accept_length
from lockstep.client.reports import write_html, write_json
from lockstep.evals.results import REPORT, RESULTS, Run
from lockstep.evals.scores import Score, accuracy, by_group, by_repeat, invalid_share
from lockstep.evals.task import Task

_NUM_SHOWN_ERRORS = 3


@dataclass(frozen=True, kw_only=True)
class Summary:
    accuracy: Score | None  # This and `invalid` are None if no request succeeded.
    invalid: float | None
    scores: dict[str, Score]
    groups: dict[str, Score]
    repeats: list[float]
    num_errors: int
    latency_seconds: float
    output_tokens: int
    output_throughput: float
    accept_length: float | None


def summarise(task: Task, run: Run) -> Summary:
    scored = run.scored
    output_tokens = sum(outcome.output_tokens for outcome in run.outcomes)
    return Summary(
        accuracy=accuracy(scored) if scored else None,
        invalid=invalid_share(scored) if scored else None,
        scores=task.scores(run) if scored else {},
        groups=by_group(scored),
        repeats=[score.value for score in by_repeat(scored)],
        num_errors=run.num_missing,
        latency_seconds=run.seconds,
        output_tokens=output_tokens,
        output_throughput=output_tokens / run.seconds if run.seconds else 0.0,
        accept_length=accept_length((outcome.output_tokens, outcome.verify_passes) for outcome in run.outcomes),
    )


def lines(task: Task, run: Run, summary: Summary) -> Iterator[str]:
    """SGLang's lines, each unchanged so that scripts which read them still can, and then ours."""
    if score := summary.accuracy:
        yield from task.lines(run)
        yield f"Accuracy: {score.value:.3f}"
        yield f"Invalid: {summary.invalid:.3f}"
        yield f"Latency: {summary.latency_seconds:.3f} s"
        if summary.output_tokens:
            yield f"Output throughput: {summary.output_throughput:.3f} token/s"
        if summary.accept_length:
            yield f"Accept length: {summary.accept_length:.3f}"
        yield f"95% confidence interval: {score.low:.3f} to {score.high:.3f} over {score.num_questions} questions"
    counts = {
        "Errors, not scored": summary.num_errors,
        "Empty replies, not scored": sum(outcome.verdict == "left out" for outcome in run.outcomes),
        "Prompts cut to fit": sum(outcome.cut_chars > 0 for outcome in run.outcomes),
        "Replies cut at the token limit": sum(
            outcome.finish_reason == "length" and outcome.output_tokens > 1 for outcome in run.outcomes
        ),
    }
    total = run.setup.num_questions * run.setup.num_repeats
    yield from (f"{name}: {count} of {total}" for name, count in counts.items() if count)


def failures(run: Run, summary: Summary, min_accuracy: float | None, min_accept_length: float | None) -> Iterator[str]:
    """Why the run does not pass. A score of only some of the questions never does."""
    if summary.num_errors:
        causes = Counter(outcome.error for outcome in run.outcomes if outcome.error)
        shown = "".join(f"\n  {count} x {cause}" for cause, count in causes.most_common(_NUM_SHOWN_ERRORS))
        yield f"requests without a reply: {summary.num_errors}. The same command asks just those again{shown}"
    elif not summary.accuracy:
        yield "every reply was empty, so there is no score"
    if min_accuracy is not None and summary.accuracy and summary.accuracy.value < min_accuracy - 1e-12:
        yield f"accuracy {summary.accuracy.value:.4f} is below --min-accuracy {min_accuracy}"
    if min_accept_length is not None:
        if summary.accept_length is None:
            yield "--min-accept-length needs verify passes, and the server reported none: is speculation on?"
        elif summary.accept_length < min_accept_length:
            yield f"accept length {summary.accept_length:.4f} is below --min-accept-length {min_accept_length}"


def write_reports(folder: Path, task: Task, run: Run, summary: Summary) -> None:
    write_json(folder / RESULTS, msgspec.structs.replace(run, summary=msgspec.to_builtins(summary)))
    printed = "\n".join(lines(task, run, summary))
    write_html(folder / REPORT, "lockstep.evals", "report.html", run=run, summary=summary, printed=printed)
