"""N-gram lookup beside a checkpoint's own drafter."""

import random
from dataclasses import replace
from functools import partial, partialmethod

import pytest
import torch

from lockstep.ops import load_ops
from lockstep.ops.cpu import CpuOps
from lockstep.ops.reference import ReferenceOps
from lockstep.protocol.messages import Sampling
from lockstep.protocol.step_plan import Admission, Drafting
from lockstep.runner.batch import view_as_draft_table
from lockstep.runner.slots import Slots
from lockstep.self_check.trial import drive
from lockstep.speculation.policy import DepthPolicy
from lockstep.speculation.proposals import DRAFTER, LOOKUP, Proposals
from lockstep.startup import resolve
from tests.engine.driving import golden, request, run, start
from tests.engine.test_promise import device, plain, workload  # noqa: F401
from tests.parallel.threads import ranks

TEXT = [*range(10, 20), 0]  # Any end of 10 to 15 goes on with 16, 17, 18, 19.


@pytest.mark.parametrize(
    ("match", "own", "sureness", "expected", "num_own"),
    [
        (2, [16, 1], 0.1, [16, 1], 2),  # Too short a match.
        (3, [], 0.0, [16, 17, 18, 19], 0),
        (3, [16, 17], 0.9, [16, 17, 18, 19], 2),
        (5, [16, 1], 0.1, [16, 1], 2),  # Only the longest match may overrule.
        (6, [16, 1], 0.5, [16, 17, 18, 19], 1),
        (6, [16, 1], 0.99, [16, 1], 2),
    ],
)
@pytest.mark.parametrize("back_end", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_which_proposal_stands(back_end, match, own, sureness, expected, num_own):
    ops = load_ops(back_end, torch.device("cuda" if back_end == "cuda" else "cpu"), torch.float32, num_threads=1)
    tokens = TEXT + list(range(16 - match, 16))
    slots = Slots(2, 32, 20, ops.device)
    slots.admit([Admission(1, Sampling(), 0, tokens + own, len(tokens), len(tokens) - 1)])
    drafts = view_as_draft_table(torch.zeros(Proposals.buffer_size(2, 4), dtype=torch.int32, device=ops.device), 2, 4)
    drafts.counts[1] = len(own)
    drafts.confidences[1] = sureness
    drafting, ends, sizes = torch.tensor([[1, -1], [0, 0], [0, 0]], dtype=torch.int32, device=ops.device)
    ops.match_ngram(slots.table, drafting, 6, ends, sizes)
    ops.append_lookup(slots.table, drafts, drafting, ends, sizes, 3, 6)
    count = int(drafts.counts[1])
    assert slots.table.tokens[1, : len(tokens) + count].tolist() == tokens + expected
    assert drafts.sources[1, :count].tolist() == [DRAFTER] * num_own + [LOOKUP] * (count - num_own)
    looked_up = [1 - 1 / (match + index + 1) for index in range(num_own, count)]
    assert drafts.confidences[1, :count].tolist() == pytest.approx([sureness] * num_own + looked_up)
    assert drafts.counts[0] == 0


def dictate(monkeypatch, choose):
    """`choose(max_depth, num_stages)` takes the policy's place."""

    def dictated(policy, slots):
        max_stages = len(policy._reach) - 1
        for slot in slots:
            policy.depths[slot], num_stages = choose(policy._max_depth, max_stages)
        return Drafting(num_stages, looks_up=True, timed=True)

    monkeypatch.setattr(DepthPolicy, "choose", dictated)


def at_random(monkeypatch):
    rng = random.Random(0)
    dictate(monkeypatch, lambda depth, stages: (rng.randint(0, depth), rng.randint(0, stages)))


@pytest.mark.parametrize(("toy", "ahead"), [("deepseek-v4", True), ("deepseek-v4-dspark", False)])
def test_any_mix_keeps_the_promise(monkeypatch, toy, ahead, device):  # noqa: F811
    expected = plain(toy, device)
    monkeypatch.setitem(resolve.DEVICE_DEFAULTS, "cpu", replace(resolve.DEVICE_DEFAULTS["cpu"], asynchronous=ahead))
    at_random(monkeypatch)
    assert run(start(toy, device=device, speculative_algorithm="AUTO"), workload(toy)) == expected


def run_reference(ops, name, *arguments):
    ops.run_torch(partial(getattr(ReferenceOps, name), *arguments))


@pytest.mark.parametrize("toy", ["deepseek-v3", "deepseek-v4-dspark"])
def test_the_reference_ops_draft_as_the_kernels_do(monkeypatch, toy):
    def verdicts():
        at_random(monkeypatch)
        replies = run(start(toy, speculative_algorithm="AUTO"), workload(toy, score_prompts=False)[:3])
        return [(reply.first_draft.ids, reply.num_drafts, reply.accepted) for reply in replies]

    expected = verdicts()
    for name in ("begin_drafts", "append_draft", "append_lookup", "expand_rows", "next_tokens"):
        monkeypatch.setattr(CpuOps, name, partialmethod(run_reference, name), raising=False)
    assert verdicts() == expected


@pytest.mark.parametrize(
    ("algorithm", "num_stages", "expected"), [("AUTO", 0, True), ("AUTO", 1, False), ("NGRAM", 0, False)]
)
def test_lookup_cannot_hide_a_dead_drafter_from_the_alarm(monkeypatch, algorithm, num_stages, expected):
    dictate(monkeypatch, lambda depth, stages: (depth, num_stages))
    core = start("deepseek-v3", speculative_algorithm=algorithm, speculative_adaptive=True)
    updates = drive(core, [request(0, [5] * 4, max_new_tokens=17, logit_bias={5: 1e9})])
    assert {update.looked_up for update in updates if update.num_drafts} == {expected}


def test_ranks_mix_alike():
    requests = [
        request(i, case["input_ids"][:40], max_new_tokens=48) for i, case in enumerate(golden("deepseek-v3")[:3])
    ]
    with ranks("deepseek-v3", tp_size=2, speculative_algorithm="AUTO") as core:
        replies = run(core, requests)
    with ranks("deepseek-v3", tp_size=2) as core:
        assert replies == run(core, requests)
    assert sum(reply.num_drafts for reply in replies) > 0


@pytest.mark.parametrize(("algorithm", "longest"), [("AUTO", 7), ("NEXTN", 1)])
def test_under_auto_alone_a_match_lengthens_one_pass_of_the_drafter(monkeypatch, algorithm, longest, device):  # noqa: F811
    dictate(monkeypatch, lambda depth, stages: (depth, 1))
    core = start("deepseek-v3", device=device, speculative_algorithm=algorithm, speculative_adaptive=True)
    (reply,) = run(core, [request(0, [5] * 4, max_new_tokens=17, logit_bias={5: 1e9})])
    assert set(reply.accepted) == {longest}
