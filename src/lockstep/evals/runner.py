"""Asking a task's questions and grading the replies."""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import cast

import msgspec

from lockstep.client.connection import Connection, with_retries
from lockstep.client.errors import ServerError
from lockstep.client.generation import Route, generate
from lockstep.client.reports import progress
from lockstep.evals.fitting import fit
from lockstep.evals.journal import Journal
from lockstep.evals.results import Outcome, Run, Setup
from lockstep.evals.task import Question, Task
from lockstep.protocol.errors import LockstepError

_FAILURES_IN_A_ROW = 20  # Beyond those in flight together. Then the server is taken to be gone.


def digest(questions: Sequence[Question]) -> str:
    sha256 = hashlib.sha256()
    for question in questions:
        sha256.update(msgspec.json.encode([question.id, question.prompt, question.expected, question.groups]))
    return sha256.hexdigest()


async def ask_all(
    connection: Connection, task: Task, questions: Sequence[Question], journal: Journal, parallel: int, num_retries: int
) -> Run:
    """Ask whatever the journal lacks. The outcomes come back in the order of the questions."""
    earlier = journal.earlier
    setup = journal.earlier.setup
    outcomes = {(outcome.id, outcome.repeat): outcome for outcome in earlier.outcomes if not outcome.error}
    samples = [(question, repeat) for question in questions for repeat in range(setup.num_repeats)]
    waiting = iter([(question, repeat) for question, repeat in samples if (question.id, repeat) not in outcomes])
    began = time.perf_counter() - earlier.seconds
    verdicts = Counter(outcome.verdict for outcome in outcomes.values())
    num_failures_in_a_row = 0

    async def work() -> None:
        nonlocal num_failures_in_a_row
        for question, repeat in waiting:
            try:
                outcome = await with_retries(partial(_ask, connection, task, setup, question, repeat), num_retries)
                num_failures_in_a_row = 0
            except ServerError as error:
                outcome = msgspec.structs.replace(_unanswered(question, repeat), error=str(error))
                if error.is_transient:
                    num_failures_in_a_row += 1
            outcome = msgspec.structs.replace(outcome, elapsed_seconds=time.perf_counter() - began)
            journal.append(outcome)
            outcomes[question.id, repeat] = outcome

            verdicts[outcome.verdict] += 1
            num_wrong = verdicts["wrong"] + verdicts["invalid"]
            bar.set_postfix(correct=verdicts["correct"], wrong=num_wrong, errors=verdicts["error"], refresh=False)
            bar.update()
            if num_failures_in_a_row >= parallel + _FAILURES_IN_A_ROW:
                return

    with progress(task.name, len(samples), len(outcomes)) as bar:
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(parallel, len(samples))):
                    workers.create_task(work())
        except* LockstepError as errors:
            raise errors.exceptions[0] from None
    keys = [(question.id, repeat) for question, repeat in samples]
    ordered = [outcomes[key] for key in keys if key in outcomes]
    return msgspec.structs.replace(earlier, outcomes=ordered)


async def _ask(connection: Connection, task: Task, setup: Setup, question: Question, repeat: int) -> Outcome:
    prompt = await fit(connection, question.prompt, setup.max_prompt_tokens, setup.max_prompt_chars)
    seed = {} if setup.seed is None else {"seed": _sample_seed(setup.seed, question.id, repeat)}
    reply = await generate(connection, cast(Route, setup.route), prompt, setup.params | seed)
    grade = task.grade(reply.text, question.expected, setup.sglang_scoring)
    return msgspec.structs.replace(
        _unanswered(question, repeat),
        reply=reply.text,
        reasoning=reply.reasoning,
        answer=grade.answer,
        correct=grade.correct,
        finish_reason=reply.finish_reason,
        prompt_tokens=reply.prompt_tokens,
        output_tokens=reply.output_tokens,
        verify_passes=reply.verify_passes,
        cut_chars=len(question.prompt) - len(prompt),
    )


def _unanswered(question: Question, repeat: int) -> Outcome:
    groups = list(question.groups)
    return Outcome(id=question.id, repeat=repeat, question=question.text, expected=question.expected, groups=groups)


def _sample_seed(seed: int, id: str, repeat: int) -> int:
    """Different for every sample, or the repeats of a question would all be one reply."""
    return int.from_bytes(hashlib.sha256(f"{seed} {id} {repeat}".encode()).digest()[:4]) >> 1
