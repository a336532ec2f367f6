"""One loaded engine against its own plain decoding, bit for bit."""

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
from lockstep.verify.report import Check, DrafterHealth, Mismatch, Report

_MIN_PASSES = 16  # Fewer say too little about a drafter.
_DEAD_SHARE = 0.1  # Of greedy passes that accept a draft. Working drafters reach several times this on any text.
_PAUSES = (0, 0, 0, 0, 1, 2, 5)  # Steps between arrivals.

Replies = list[tuple[int, Transcript]]  # With the index of the probe that each answers.

logger = logging.getLogger(__name__)


def probe_requests(prompts: Sequence[str], text: TextModel, info: EngineInfo, max_new_tokens: int) -> list[Request]:
    """Each prompt greedy, the first two sampled as well, and a request that accepts every draft."""
    num_new = min(max_new_tokens, info.max_request_tokens // 2)
    greedy = Sampling(max_new_tokens=num_new, temperature=0, stop_token_ids=text.eos_ids, seed=0)
    sampled = replace(greedy, temperature=0.8, top_p=0.95, frequency_penalty=0.1)
    encoded = [_encode(prompt, text, info.vocab_size)[num_new - info.max_request_tokens :] for prompt in prompts]
    return [
        Request(id=f"prompt {number}, {kind}", input_ids=ids, sampling=sampling, logprobs=trial.RUNNER_UP)
        for kind, sampling, chosen in (("greedy", greedy, encoded), ("sampled", sampled, encoded[:2]))
        for number, ids in enumerate(chosen, start=1)
    ] + [replace(trial.forced_request(info), id="the probe that accepts every draft")]


def _encode(prompt: str, text: TextModel, vocab_size: int) -> list[int]:
    if (dialect := text.optional_dialect) is None:  # Dummy weights, to which any tokens are as good as text.
        return [byte % vocab_size for byte in prompt.encode()]
    if not dialect.has_template:
        return dialect.tokenizer.encode(prompt)
    return dialect.tokenize(dialect.render(dialect.read([{"role": "user", "content": prompt}])))


class Verifier:
    def __init__(self, core: Core, probes: Sequence[Request], spell: Callable[[int], str]) -> None:
        self._core, self._probes, self._spell = core, probes, spell
        self._plain = [reply for _, reply in self._run(PLAIN)]
        self._replies: dict[Conditions, Replies] = {}

    def report(self) -> Report:
        trials = sweep(self._core.info.settings)
        checks = [self._check(conditions) for conditions in trials]
        failing = next(filter(self._differences, trials), None)
        return Report(
            fingerprint=self._core.info.fingerprint,
            checks=checks,
            mismatch=self._explain(failing) if failing else None,
            drafter=self._drafter_health(max(trials, key=lambda conditions: conditions.depth or 0)),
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
        if conditions not in self._replies:
            logger.info("trying %s", conditions)
            self._replies[conditions] = self._run(conditions)
        found = ((index, Difference.between(self._plain[index], reply)) for index, reply in self._replies[conditions])
        return [(index, difference) for index, difference in found if difference]

    def _explain(self, failing: Conditions) -> Mismatch:
        smallest = shrink(failing, lambda conditions: bool(self._differences(conditions)))
        index, difference = min(self._differences(smallest), key=lambda found: found[1].index)
        del self._replies[smallest]
        return Mismatch(
            conditions=str(smallest),
            options=smallest,
            repeats=bool(self._differences(smallest)),
            request=self._probes[index].id,
            input_ids=self._probes[index].input_ids,
            index=difference.index,
            description=difference.describe(self._spell),
        )

    def _drafter_health(self, deepest: Conditions) -> DrafterHealth | None:
        if not deepest.depth:
            return None
        # Shared noise lets even a broken drafter guess some sampled tokens, and a bias all of them.
        samplings = [probe.sampling for probe in self._probes]
        passes = [
            num_accepted
            for index, reply in self._replies[deepest]
            if not samplings[index].temperature and not samplings[index].logit_bias
            for num_accepted in reply.accepted
        ]
        can_tell = len(passes) >= _MIN_PASSES and self._core.info.settings.load_format != "dummy"
        is_dead = sum(map(bool, passes)) < _DEAD_SHARE * len(passes)
        return DrafterHealth(
            verdict="unknown" if not can_tell else "dead" if is_dead else "alive",
            depth=deepest.depth,
            num_passes=len(passes),
            accept_length=1 + sum(passes) / len(passes) if passes else None,
        )

    def _run(self, conditions: Conditions) -> Replies:
        """Every probe at least once. They go round again to fill the last batch."""
        core, size = self._core, conditions.batch
        replies: Replies = []
        eager = core.info.settings.tp_size == 1 and not conditions.replay
        with core.runner.through(core.runner.ops) if eager else nullcontext():
            for start in range(0, len(self._probes), size):
                indices = [index % len(self._probes) for index in range(start, start + size)]
                replies += zip(indices, self._run_batch(conditions, indices), strict=True)
        return replies

    def _run_batch(self, conditions: Conditions, indices: list[int]) -> list[Transcript]:
        core, depth, chance = self._core, conditions.depth, random.Random(indices[0])
        requests = [
            replace(
                self._probes[index],
                id=str(place),
                depth=depth - place % (depth + 1) if depth and conditions.bursty else depth,
                chunk_tokens=conditions.chunk_tokens,
            )
            for place, index in enumerate(indices)
        ]
        core.flush_cache()
        if conditions.warm:
            distinct = requests[: len(self._probes)]
            trial.run(core, [replace(each, sampling=replace(each.sampling, max_new_tokens=1)) for each in distinct])
        arrivals = list(accumulate(chance.choices(_PAUSES, k=len(requests)))) if conditions.bursty else []
        return trial.run(core, requests, arrivals)
