"""Parallel layouts: each agrees with the reference output, drafts included, and within each the promise holds."""

import itertools
import random

import pytest
import torch
from llguidance import LLMatcher

from lockstep.engine.core import Core
from lockstep.protocol.messages import Grammar, LogprobQuery
from lockstep.startup.rendezvous import Rendezvous
from tests.engine import test_golden
from tests.engine.driving import TOYS, golden, request, run, run_alone, small, start
from tests.models.test_transformers import assert_matches, save_random_model
from tests.parallel.threads import ranks

FACTORS = {
    "toy": ["deepseek-v3", "deepseek-v32", "deepseek-v4", "deepseek-v4-dspark"],
    "drafter": ["own", "apart", "NGRAM", "STANDALONE", "NONE"],
    "tp_size": [1, 2, 3, 4, 8],
    "ep_size": [1, 2, "all"],
    "attn_cp_size": [1, 2, "all"],
    "cp_strategy": ["zigzag", "interleave"],
    "disable_shared_experts_fusion": [False, True],
    "fp8_format": ["e4m3fn", "e4m3fnuz"],
}
QUICK = [
    ("deepseek-v3", "apart", 4, 2, 2, "zigzag", False, "e4m3fnuz"),
    ("deepseek-v32", "own", 3, "all", "all", "interleave", False, "e4m3fn"),
    ("deepseek-v4", "own", 2, 1, 1, "zigzag", True, "e4m3fnuz"),
    ("deepseek-v4-dspark", "own", 2, "all", "all", "zigzag", False, "e4m3fn"),
]


def pairwise():
    """Layouts among which every two values of two factors meet, wherever they can."""

    def pairs(layout):
        return set(itertools.combinations(enumerate(layout), 2))

    possible = [layout for layout in itertools.product(*FACTORS.values()) if layout[2] % 2 == 0 or 2 not in layout[3:5]]
    random.Random(0).shuffle(possible)
    candidates = {layout: pairs(layout) for layout in possible[:1500]}
    chosen, unmet = list(QUICK), set().union(*map(pairs, possible)).difference(*map(pairs, QUICK))
    while unmet:
        chosen.append(max(candidates, key=lambda layout: len(candidates[layout] & unmet)))
        assert candidates[chosen[-1]] & unmet
        unmet -= candidates[chosen[-1]]
    return chosen


def settings_of(layout):
    settings = dict(zip(FACTORS, layout, strict=True))
    settings |= {name: settings["tp_size"] for name, value in settings.items() if value == "all"}
    toy, drafter = settings.pop("toy"), settings.pop("drafter")
    settings["speculative_algorithm"] = drafter
    if drafter in ("own", "apart"):
        settings["speculative_algorithm"] = "DSPARK" if "dspark" in toy else "NEXTN"
    if drafter in ("apart", "STANDALONE"):
        apart = "deepseek-v3-nextn" if toy == "deepseek-v3" else toy
        settings["speculative_draft_model_path"] = str(TOYS / (apart if drafter == "apart" else "deepseek-v3"))
    return toy, settings


@pytest.mark.parametrize(
    "layout",
    [pytest.param(layout, marks=() if layout in QUICK else pytest.mark.slow) for layout in pairwise()],
    ids=lambda layout: "-".join(map(str, layout)),
)
def test_float32_conformance_and_the_promise(layout):
    toy, settings = settings_of(layout)
    algorithm, cases = settings["speculative_algorithm"], golden(toy)
    # Prompts shorter than the group, and lengths that it does not divide.
    probes = [
        request(
            f"probe {n}",
            cases[-3]["input_ids"][:n],
            logprobs=LogprobQuery(prompt_start=0, num_top=2),
            max_new_tokens=9,
            temperature=n % 2,
            seed=n,
        )
        for n in (1, 3, 17, 150)
    ]
    with ranks(toy, dtype="float32", **settings) as core:
        replies = run(core, test_golden.requests_for(cases) + probes)
    for case, reply in zip(cases, replies, strict=False):
        test_golden.assert_float32(case, reply, case["drafts"].get(algorithm.lower()))
    assert algorithm == "NONE" or sum(sum(reply.accepted) for reply in replies) > 50

    settings |= {"speculative_algorithm": "NONE", "speculative_draft_model_path": None}
    with ranks(
        toy, dtype="float32", chunked_prefill_size=37, max_running_requests=1, disable_cuda_graph=True, **settings
    ) as core:
        assert run(core, probes) == replies[len(cases) :]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama-3", {"tp_size": 4}),  # Two ranks hold each key-value head, and divide its 3 queries.
        ("qwen2", {"tp_size": 8}),  # More ranks than query heads.
        ("qwen3-moe", {"tp_size": 4, "ep_size": 2, "attn_cp_size": 2}),
        ("granite-moe", {"tp_size": 4, "ep_size": 4}),
        ("v2-lite", {"tp_size": 4, "ep_size": 2, "attn_cp_size": 4, "cp_strategy": "interleave"}),
        ("llama", {"tp_size": 2}),
    ],
)
def test_other_families_match_transformers(name, layout, tmp_path):
    model = save_random_model(name, tmp_path)
    with ranks(tmp_path, dtype="float32", speculative_algorithm="NGRAM", **layout) as core:
        assert_matches(model, core, torch.randint(301, (90,)).tolist(), 6, tolerance=2e-4)


def test_every_rank_gets_the_grammars_masks():
    grammar = Grammar(LLMatcher.grammar_from_regex(r"(Then the [a-z]{3,7} [a-z]{4,10}\. ){2}"))
    requests = [request(0, golden("deepseek-v3")[5]["input_ids"], grammar=grammar, stop_token_ids=(1,))]
    with ranks("deepseek-v3", dtype="float32", tp_size=2, speculative_algorithm="NEXTN") as core:
        (reply,) = run(core, requests)
    assert reply.tokens == run(start("deepseek-v3", dtype="float32"), requests)[0].tokens
    assert reply.finish.reason == "stop"


@pytest.mark.slow
def test_a_row_is_drawn_alike_whichever_way_the_other_rows_go():
    """A crowd's whole rows are dealt out among the ranks, a few rows are gathered, and most need neither."""
    ways = [{}, {"temperature": 1.0}, {"temperature": 1.5, "top_p": 0.7}, {"temperature": 2.0, "top_k": 5}]
    prompt = golden("deepseek-v3")[5]["input_ids"]
    requests = [request(n, prompt[: 3 + n], max_new_tokens=5, seed=n, **ways[n % 4]) for n in range(14)]
    with ranks("deepseek-v3", dtype="float32", tp_size=3, speculative_algorithm="NEXTN") as core:
        crowd = run(core, requests)
        assert run_alone(core, requests[-4:]) == crowd[-4:]
    whole = run(start("deepseek-v3", dtype="float32", speculative_algorithm="NEXTN"), requests)
    assert [(reply.tokens, reply.accepted) for reply in crowd] == [(reply.tokens, reply.accepted) for reply in whole]


def test_each_rank_holds_only_its_shard():
    whole = start("deepseek-v3").info.weight_bytes
    with ranks("deepseek-v3", tp_size=4, ep_size=2, disable_shared_experts_fusion=True) as core:
        assert whole / 4 < core.info.weight_bytes < whole / 2.9  # The low-rank projections and routers are replicated.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("toy", ["deepseek-v3", "deepseek-v4"])
def test_collectives_are_recorded_with_the_step(toy, device):
    """In a world of one rank, which on a GPU puts NCCL into CUDA graphs. The long prompt takes the two-stage sum."""
    settings = small(
        toy, device=device, speculative_algorithm="NEXTN", chunked_prefill_size=1200, cuda_graph_max_bs=320
    )
    core = Core(settings, join=Rendezvous(0, torch.distributed.HashStore(), "127.0.0.1"))
    requests = test_golden.requests_for(golden(toy))
    digits = Grammar(LLMatcher.grammar_from_regex("[0-9]+"))
    requests.append(request("masked", [0, 5], grammar=digits, max_new_tokens=8))
    assert run(core, requests) == run(Core(settings), requests)
    assert core.info.settings.dist_backend == {"cpu": "gloo", "cuda": "nccl"}[device]
    assert all(phase.num_recorded for phase in core.runner.phases)
