"""Comparing a loaded engine's replies under many conditions with its own plain decoding, bit for bit."""

import logging
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import accumulate

from msgspec.structs import replace

from lockstep.engine.core import Core
from lockstep.frontend.text import TextModel
from lockstep.protocol.messages import EngineInfo, Request, Sampling
from lockstep.self_check import trial
from lockstep.self_check.trial import Difference, Transcript
from lockstep.verify.conditions import PLAIN, Conditions, shrink, sweep
from lockstep.verify.report import Check, DrafterHealth, DrafterVerdict, Mismatch, Report

_NUM_SAMPLED_PROMPTS = 2
_MIN_PASSES = 16  # Fewer verify passes say too little about a drafter.
# A drafter is dead if a smaller share of greedy passes accept a draft. Working ones reach several times this.
_DEAD_SHARE = 0.1
_ARRIVAL_GAPS = (0, 0, 0, 0, 1, 2, 5)  # In a burst, the steps between two arrivals are drawn from these.

Replies = list[tuple[int, Transcript]]  # Each with the index of the probe that it answers.

logger = logging.getLogger(__name__)


def probe_requests(prompts: Sequence[str], text: TextModel, info: EngineInfo, max_new_tokens: int) -> list[Request]:
    """A greedy request for each prompt, a sampled one for the first few, and one that accepts every draft."""
    num_new_tokens = min(max_new_tokens, info.max_request_tokens // 2)
    max_prompt_tokens = info.max_request_tokens - num_new_tokens
    encoded = [_encode(prompt, text, info.vocab_size)[-max_prompt_tokens:] for prompt in prompts]
    greedy = Sampling(max_new_tokens=num_new_tokens, temperature=0, stop_token_ids=text.eos_ids, seed=0)
    sampled = replace(greedy, temperature=0.8, top_p=0.95, frequency_penalty=0.1)

    def probe(name: str, input_ids: list[int], sampling: Sampling) -> Request:
        return Request(id=name, input_ids=input_ids, sampling=sampling, logprobs=trial.RUNNER_UP)

    probes = []
    for number, input_ids in enumerate(encoded, start=1):
        probes.append(probe(f"prompt {number}, greedy", input_ids, greedy))
    for number, input_ids in enumerate(encoded[:_NUM_SAMPLED_PROMPTS], start=1):
        probes.append(probe(f"prompt {number}, sampled", input_ids, sampled))
    probes.append(replace(trial.forced_request(info), id="the probe that accepts every draft"))
    return probes


def _encode(prompt: str, text: TextModel, vocab_size: int) -> list[int]:
    dialect = text.optional_dialect
    if dialect is None:  # Dummy weights, to which any tokens are as good as text.
        return [byte % vocab_size for byte in prompt.encode()]
    if not dialect.has_template:
        return dialect.tokenizer.encode(prompt)
    conversation = dialect.read([{"role": "user", "content": prompt}])
    return dialect.tokenize(dialect.render(conversation))


class Verifier:
    def __init__(self, core: Core, probes: Sequence[Request], spell: Callable[[int], str]) -> None:
        """`spell` writes a token for the report."""
        self._core = core
        self._probes = probes
        self._spell = spell
        self._plain = [reply for _, reply in self._run(PLAIN)]
        self._replies: dict[Conditions, Replies] = {}

    def report(self) -> Report:
        trials = sweep(self._core.info.settings)
        checks = [self._check(conditions) for conditions in trials]
        failing = [conditions for conditions in trials if self._fails(conditions)]
        deepest = max(trials, key=lambda conditions: conditions.depth or 0)
        return Report(
            fingerprint=self._core.info.fingerprint,
            checks=checks,
            mismatch=self._explain(failing[0]) if failing else None,
            drafter=self._drafter_health(deepest),
        )

    def _check(self, conditions: Conditions) -> Check:
        num_differing = len(self._differences(conditions))
        replies = [reply for _, reply in self._replies[conditions]]
        return Check(
            conditions=str(conditions),
            num_requests=len(replies),
            num_differing=num_differing,
            num_tokens=sum(len(reply.output) for reply in replies),
            cached_tokens=sum(reply.cached_tokens for reply in replies),
            accepted_drafts=sum(sum(reply.accepted) for reply in replies),
        )

    def _differences(self, conditions: Conditions) -> list[tuple[int, Difference]]:
        """Each reply's first difference from plain decoding, if it has one, with the index of its probe."""
        if conditions not in self._replies:
            logger.info("trying %s", conditions)
            self._replies[conditions] = self._run(conditions)
        differences = []
        for index, reply in self._replies[conditions]:
            difference = Difference.between(self._plain[index], reply)
            if difference:
                differences.append((index, difference))
        return differences

    def _fails(self, conditions: Conditions) -> bool:
        return bool(self._differences(conditions))

    def _explain(self, failing: Conditions) -> Mismatch:
        smallest = shrink(failing, self._fails)
        index, difference = min(self._differences(smallest), key=lambda found: found[1].index)
        del self._replies[smallest]  # So that it runs again, which shows whether the failure repeats.
        return Mismatch(
            conditions=str(smallest),
            options=smallest,
            repeats=self._fails(smallest),
            request=self._probes[index].id,
            input_ids=self._probes[index].input_ids,
            index=difference.index,
            description=difference.describe(self._spell),
        )

    def _drafter_health(self, deepest: Conditions) -> DrafterHealth | None:
        if not deepest.depth:
            return None
        accepted: list[int] = []  # The drafts that each verify pass accepted.
        for index, reply in self._replies[deepest]:
            sampling = self._probes[index].sampling
            # Even a broken drafter guesses some sampled tokens, as it shares the target's noise, and all biased ones.
            if not sampling.temperature and not sampling.logit_bias:
                accepted += reply.accepted
        return DrafterHealth(
            verdict=self._judge_drafter(accepted),
            depth=deepest.depth,
            num_passes=len(accepted),
            accept_length=1 + sum(accepted) / len(accepted) if accepted else None,
        )

    def _judge_drafter(self, accepted: list[int]) -> DrafterVerdict:
        if len(accepted) < _MIN_PASSES or self._core.info.settings.load_format == "dummy":
            return "unknown"
        num_useful_passes = sum(1 for num_accepted in accepted if num_accepted > 0)
        if num_useful_passes < _DEAD_SHARE * len(accepted):
            return "dead"
        return "alive"

    def _run(self, conditions: Conditions) -> Replies:
        """Run every probe. If the last batch is not full, the first probes run again to fill it."""
        runner = self._core.runner
        num_probes = len(self._probes)
        is_eager = self._core.info.settings.world_size == 1 and not conditions.replay
        replies: Replies = []
        with runner.through(runner.ops) if is_eager else nullcontext():
            for start in range(0, num_probes, conditions.batch):
                indices = [index % num_probes for index in range(start, start + conditions.batch)]
                replies += zip(indices, self._run_batch(conditions, indices), strict=True)
        return replies

    def _run_batch(self, conditions: Conditions, indices: list[int]) -> list[Transcript]:
        requests = []
        for place, index in enumerate(indices):
            depth = conditions.depth
            if depth and conditions.bursty:
                depth -= place % (depth + 1)  # The requests count down from the full depth to 0, and start again.
            probe = self._probes[index]
            requests.append(replace(probe, id=str(place), depth=depth, chunk_tokens=conditions.chunk_tokens))

        self._core.flush_cache()
        if conditions.warm:
            distinct = requests[: len(self._probes)]
            trial.run(self._core, [trial.with_max_new_tokens(request, 1) for request in distinct])
        arrival_steps: list[int] = []
        if conditions.bursty:
            gaps = random.Random(indices[0]).choices(_ARRIVAL_GAPS, k=len(requests))
            arrival_steps = list(accumulate(gaps))
        return trial.run(self._core, requests, arrival_steps)
