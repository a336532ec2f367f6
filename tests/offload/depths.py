"""The depth policy with lookup, on a simulated GPU with host experts. Run it as a module for the docs' figures."""

from collections import deque

import numpy as np

from lockstep.protocol.messages import LogprobQuery
from lockstep.protocol.step_plan import Outcome, Run
from lockstep.speculation.policy import DepthPolicy, Measurement
from lockstep.speculation.proposals import LOOKUP, Proposals, match_confidence

MAX_DEPTH = 7
MATCH_TOKENS = 4


def step_seconds(depth, num_drafts, host_share):
    """V4-Flash has 43 layers, and adjacent rows share some of their 6 experts. One on the host takes 90 µs."""
    return 6e-3 + 0.3e-3 * depth + 90e-6 * host_share * 43 * 6 * (1 + num_drafts) ** 0.8


def speedup(host_share, match_chance, chance, *, has_host_experts, seed=0, num_steps=400):
    """Over plain decoding, for one request. `chance` is a draft's. Results come back a step late."""
    rng = np.random.default_rng(seed)
    policy = DepthPolicy(1, MAX_DEPTH, 0, looks_up=True, cuts=False, has_host_experts=has_host_experts, clock=float)
    policy.admit(0, sampled=False)
    in_flight = deque()
    num_tokens = seconds = 0.0
    for _ in range(num_steps):
        drafting = policy.choose([0])
        (depth,) = policy.depths
        proposals = Proposals(np.zeros(Proposals.buffer_size(1, MAX_DEPTH), np.int32), 1, MAX_DEPTH)
        if drafting.looks_up and rng.random() < match_chance:
            proposals.counts[:] = MAX_DEPTH
            proposals.matches[:] = MATCH_TOKENS
            proposals.sources[:] = LOOKUP
            proposals.confidences[:] = match_confidence(MATCH_TOKENS + np.arange(MAX_DEPTH))
        num_drafts = min(depth, int(proposals.counts[0]))
        num_accepted = min(rng.geometric(1 - chance) - 1, num_drafts)
        decoded = [(Run("", 0, LogprobQuery(), 1, depth), Outcome([None] * (num_accepted + 1), num_drafts))]
        timed = step_seconds(depth, num_drafts, host_share * rng.uniform(0.8, 1.2))
        in_flight.append((drafting, decoded, Measurement(timed, proposals=proposals if depth else None)))
        if len(in_flight) > 1:
            policy.learn(*in_flight.popleft())
        num_tokens += sum(chance**position for position in range(num_drafts + 1))
        seconds += step_seconds(depth, num_drafts, host_share)
    return num_tokens / seconds * step_seconds(0, 0, host_share)


def print_table():
    for host_share in 0.6, 0.2, 0.02:
        for match_chance, chance in (0.15, 0.3), (0.4, 0.3), (0.4, 0.6), (0.8, 0.9):
            by_rows, by_experts = (
                np.mean([speedup(host_share, match_chance, chance, has_host_experts=knows, seed=s) for s in range(3)])
                for knows in (False, True)
            )
            print(
                f"{host_share:.0%} of reads on the host, {match_chance:.0%} matches, {chance:.0%} accepted: "
                f"{by_rows:.2f} if padding is priced as a row, {by_experts:.2f} if not"
            )


if __name__ == "__main__":
    print_table()
