"""A simulated server for the depth policy, with what the plain curves of `test_depth.py` leave out.

Requests come and go, text repeats in bursts, confidences vary from draft to draft, timings are noisy, and choosing
takes time. The texts depend on the seed alone, so two policies can be compared on the same ones.
"""

import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lockstep.protocol.messages import LogprobQuery
from lockstep.protocol.step_plan import Outcome, Run
from lockstep.speculation.policy import Cutter, Measurement
from lockstep.speculation.proposals import LOOKUP, Proposals, match_confidence

MAX_DEPTH = 7
MIN_MATCH = 3
MAX_MATCH = 12
QUERY = LogprobQuery()


@dataclass(frozen=True)
class Content:
    chance: float  # Of the drafter's drafts, on average.
    starts_copying: float  # The chances that a token begins a repeat, and that it goes on with one.
    goes_on_copying: float
    sampled: bool = False


EDIT = Content(0.93, 0.5, 0.97)
CODE = Content(0.85, 0.25, 0.75)
PROSE = Content(0.5, 0.15, 0.35)
SAMPLED = Content(0.7, 0.08, 0.4, sampled=True)


class Reply:
    """For each position: whether the drafter and lookup would be right, and what they would say of their chances."""

    def __init__(self, content, length, rng):
        size = length + MAX_DEPTH + 1
        chances = rng.beta(2 * content.chance, 2 * (1 - content.chance), size)
        boldness = rng.uniform(1.5, 2.5) if content.sampled else rng.uniform(0.3, 1.0)
        self.greedy = not content.sampled
        self.length = length
        self.position = 0
        self.drafted = (rng.random(size) < chances).tolist()
        self.confidences = (chances**boldness).tolist()
        self.copied = []
        self.matches = [1]
        for draw in rng.random(size).tolist():
            match = self.matches[-1]
            self.copied.append(draw < (content.goes_on_copying if match > 1 else content.starts_copying))
            self.matches.append(min(match + 1, MAX_MATCH) if self.copied[-1] else 1)

    def propose(self, drafting, proposals, slot):
        """Fills the slot's proposal as `Lookup` would, and returns which of its drafts are right."""
        start = self.position
        right = self.drafted[start : start + drafting.num_stages]
        confidences = self.confidences[start : start + drafting.num_stages]
        match = self.matches[start]
        if drafting.looks_up and match >= MIN_MATCH:
            proposals.matches[slot] = match
            agreed = 0
            while agreed < len(right) and right[agreed] and self.copied[start + agreed]:
                agreed += 1
            if agreed == len(right) or (match == MAX_MATCH and confidences[agreed] < match_confidence(match + agreed)):
                right = self.copied[start : start + MAX_DEPTH]
                confidences[agreed:] = [match_confidence(match + index) for index in range(agreed, MAX_DEPTH)]
                proposals.sources[slot, agreed:] = LOOKUP
        if right:
            proposals.counts[slot] = len(right)
            proposals.confidences[slot, : len(right)] = confidences
        return right


@dataclass(frozen=True)
class Traffic:
    verify_seconds: Callable[[int], float]  # For a number of rows.
    stage_seconds: float | None  # None leaves lookup alone.
    contents: tuple[Content, ...]
    loads: tuple[int, ...]  # The numbers of requests take turns, for 25 steps each.
    cuts: bool  # Without it the device is a step ahead, and hides the host's time up to that of a step.
    thinking_seconds: float  # For each choice.
    num_tokens: int
    lookup_seconds: float = 0.01
    request_seconds: float = 0.0  # For each request, beside its rows.
    noise: float = 0.1  # Of the logarithm of a step's time. With it come stalls, and a speed that wanders.

    def policy(self, policy_class, clock):
        num_stages = 0 if self.stage_seconds is None else MAX_DEPTH
        return policy_class(max(self.loads), MAX_DEPTH, num_stages, looks_up=True, cuts=self.cuts, clock=clock)

    def rate(self, policy_class, seed):
        """Tokens per second after the first fifth of the tokens, not counting the noise, which no policy can help."""
        return _Server(self, policy_class, seed).serve()


class _Server:
    def __init__(self, traffic, policy_class, seed):
        self.traffic = traffic
        self.rng = random.Random(seed)
        self.num_slots = max(traffic.loads)
        self.text_rngs = [np.random.default_rng([seed, slot]) for slot in range(self.num_slots)]
        self.clock = 0.0
        self.slowness = 0.0
        self.policy = traffic.policy(policy_class, self.read_clock)
        self.replies = [self.admit(slot) for slot in range(self.num_slots)]

    def read_clock(self):
        """The policy reads it before and after it chooses."""
        self.clock += self.traffic.thinking_seconds
        return self.clock

    def admit(self, slot):
        rng = self.text_rngs[slot]
        content = self.traffic.contents[rng.integers(len(self.traffic.contents))]
        self.policy.admit(slot, sampled=content.sampled)
        return Reply(content, int(rng.integers(48, 256)), rng)

    def serve(self):
        traffic = self.traffic
        in_flight = deque()
        step = all_tokens = counted_tokens = 0
        counted_seconds = last_seconds = 0.0
        while all_tokens < traffic.num_tokens:
            slots = list(range(traffic.loads[step // 25 % len(traffic.loads)]))
            began = self.clock
            drafting = self.policy.choose(slots)
            thought = (self.clock - began) / 2
            if not traffic.cuts:
                thought = max(thought - last_seconds, 0)
            decoded, proposals = self.decode(slots, drafting)
            verify, stages, rest = self.seconds(decoded, drafting)
            last_seconds = verify + stages + rest
            scale = self.disturbance()
            parts = (stages * scale, rest * scale) if drafting.timed and proposals else None
            idle = 0.0 if traffic.cuts else last_seconds
            in_flight.append((drafting, decoded, Measurement((last_seconds + thought) * scale, idle, parts, proposals)))
            if traffic.cuts or len(in_flight) > 1:
                self.policy.learn(*in_flight.popleft())
            num_tokens = sum(len(outcome.output) for _, outcome in decoded)
            if all_tokens >= traffic.num_tokens / 5:
                counted_tokens += num_tokens
                counted_seconds += last_seconds + thought
            all_tokens += num_tokens
            step += 1
        return counted_tokens / counted_seconds

    def decode(self, slots, drafting):
        proposals = Proposals(
            np.zeros(Proposals.buffer_size(self.num_slots, MAX_DEPTH), np.int32), self.num_slots, MAX_DEPTH
        )
        runs = []
        right = {}
        for slot in slots:
            reply = self.replies[slot]
            depth = min(self.policy.depths[slot], reply.length - reply.position - 1)
            runs.append(Run("", slot, QUERY, 1, depth, greedy=reply.greedy))
            right[slot] = reply.propose(drafting, proposals, slot) if depth else []
        if drafting.cut:
            Cutter(proposals).apply(runs, drafting.cut)
        counts = proposals.counts.tolist()
        decoded = []
        for run in runs:
            num_drafts = min(run.depth, counts[run.slot])
            num_accepted = [*right[run.slot][:num_drafts], False].index(False)
            decoded.append((run, Outcome([None] * (num_accepted + 1), num_drafts)))
            reply = self.replies[run.slot]
            reply.position += num_accepted + 1
            if reply.position == reply.length:
                self.replies[run.slot] = self.admit(run.slot)
        return decoded, proposals if any(run.depth for run, _ in decoded) else None

    def seconds(self, decoded, drafting):
        """Of verifying, of the drafter's stages, and of the lookup and the cut."""
        traffic = self.traffic
        num_rows = sum(1 + (outcome.num_drafts if traffic.cuts else run.depth) for run, outcome in decoded)
        verify = traffic.verify_seconds(num_rows) + traffic.request_seconds * len(decoded)
        if not any(run.depth for run, _ in decoded):
            return verify, 0.0, 0.0
        rest = traffic.lookup_seconds if drafting.looks_up else 0.0
        if drafting.cut:
            rest += traffic.thinking_seconds / 50
        return verify, (traffic.stage_seconds or 0.0) * drafting.num_stages, rest

    def disturbance(self):
        noise = self.traffic.noise
        self.slowness = 0.99 * self.slowness + self.rng.gauss(0, noise / 4)
        stall = 10 if self.rng.random() < noise / 10 else 1
        return stall * math.exp(self.slowness + self.rng.gauss(0, noise))


def _dense_cpu(rows):
    """Memory sets the time of a few rows, and arithmetic that of many."""
    return max(1 + 0.08 * rows, 0.2 * rows)


def _tiled(rows):
    return 1 + 0.1 * rows + 0.3 * ((rows - 1) // 8)


def _gpu(rows):
    return max(1 + 0.004 * rows, rows / 24)


def _experts_in_ram(rows):
    return 0.1 + 43 * (1 - (1 - 6 / 256) ** rows)


MIX = (EDIT, CODE, PROSE, SAMPLED)
# A plain step of one request takes about 1.
SCENARIOS = {
    "CPU, lookup, edit": Traffic(_dense_cpu, None, (EDIT,), (1,), True, 0.15, 2500),
    "CPU, lookup, code": Traffic(_dense_cpu, None, (CODE,), (1,), True, 0.15, 1200),
    "CPU, lookup, prose": Traffic(_dense_cpu, None, (PROSE,), (1,), True, 0.15, 1000),
    "CPU, lookup, 8": Traffic(_dense_cpu, None, MIX, (8,), True, 0.15, 4000),
    "CPU, drafter": Traffic(_tiled, 0.1, MIX, (1,), True, 0.02, 1200),
    "CPU, tiny steps": Traffic(_tiled, 0.3, (CODE, PROSE), (1,), True, 4.0, 4000, lookup_seconds=0.1),
    "experts in RAM": Traffic(_experts_in_ram, 0.02, MIX, (1,), False, 0.05, 400, noise=0.05),
    "GPU, 1": Traffic(_gpu, 0.06, MIX, (1,), False, 0.1, 1000, noise=0.02),
    "GPU, 16": Traffic(_gpu, 0.06, MIX, (16,), False, 0.1, 7000, noise=0.02),
    "GPU, tiny steps": Traffic(_gpu, 0.2, MIX, (4,), False, 4.0, 9000, lookup_seconds=0.05, noise=0.05),
    "GPU, changing load": Traffic(_gpu, 0.06, MIX, (16, 2), False, 2.0, 11000, request_seconds=0.05, noise=0.05),
}
