"""The promise: tokens and logprobs are the same bits however a request is served."""

import random
from dataclasses import replace
from functools import cache

import pytest
from msgspec import structs

from lockstep.protocol.messages import LogprobQuery
from lockstep.startup import resolve
from tests.engine.driving import TOYS, golden, request, run, run_alone, start

DRAFTERS = {"deepseek-v3": "NEXTN", "deepseek-v32": "NEXTN", "deepseek-v4": "NEXTN", "deepseek-v4-dspark": "DSPARK"}
SAMPLINGS = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 2, "stop_token_ids": (1,)},
    {"frequency_penalty": 1.5, "presence_penalty": 0.5, "repetition_penalty": 1.3},
    {
        "temperature": 1.5,
        "seed": 3,
        "choice": 1,
        "logit_bias": {16: 3.0},
        "min_new_tokens": 30,
        "stop_token_ids": (16,),
    },
]

toys = pytest.mark.parametrize("toy", DRAFTERS)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def workload(toy, *, score_prompts=True):
    """16 requests, greedy and seeded, of 8 to over 400 prompt tokens. Four repeat another's prompt."""
    cases = golden(toy)
    return [
        request(
            index,
            cases[-index % len(cases)]["input_ids"],
            first_draft=True,
            logprobs=LogprobQuery(
                prompt_start=0 if score_prompts else None, num_top=index % 3, token_ids=(5,) * (index % 2)
            ),
            max_new_tokens=32 + 3 * index,
            **SAMPLINGS[index % len(SAMPLINGS)],
        )
        for index in range(16)
    ]


@cache
def plain(toy, device, *, score_prompts=True, **settings):
    """Each request alone, with no drafter, cache, recording or overlap."""
    core = start(
        toy, device=device, disable_radix_cache=True, disable_cuda_graph=True, disable_overlap_schedule=True, **settings
    )
    return run_alone(core, workload(toy, score_prompts=score_prompts))


def speculating(toy, device, **settings):
    return start(toy, device=device, **{"speculative_algorithm": DRAFTERS[toy]} | settings)


def assert_mixed_verdicts(replies, depth):
    accepted = [count for reply in replies for count in reply.accepted]
    assert min(accepted) == 0
    assert max(accepted) == depth


@toys
def test_a_batch_equals_each_request_alone(toy, device):
    core = start(toy, device=device)
    assert run(core, workload(toy)) == plain(toy, device)
    assert sum(phase.num_recorded for phase in core.runner.phases) > 0


@toys
@pytest.mark.parametrize("depth", [1, 3, 8, *slow(2, 4, 5, 6, 7)])
def test_speculation_at_every_depth_under_bursty_load(toy, device, depth):
    rng = random.Random(depth)
    arrivals = [rng.choice([0, 1, 5, 6, 17]) for _ in range(16)]
    replies = run(speculating(toy, device, speculative_num_steps=depth), workload(toy), arrivals)
    assert replies == plain(toy, device)
    assert_mixed_verdicts(replies, depth)


@pytest.mark.parametrize("toy", ["deepseek-v3", "deepseek-v4"])
@pytest.mark.parametrize("depth", [1, 4, 7])
def test_ngram_speculation(toy, device, depth):
    core = speculating(toy, device, speculative_algorithm="NGRAM", speculative_num_steps=depth)
    replies = run(core, workload(toy))
    assert replies == plain(toy, device)
    assert_mixed_verdicts(replies, depth)


@pytest.mark.parametrize(("toy", "drafter"), [("deepseek-v3", "deepseek-v32"), ("deepseek-v32", "deepseek-v4")])
def test_a_separate_model_drafts(toy, device, drafter):
    core = speculating(
        toy, device, speculative_algorithm="STANDALONE", speculative_draft_model_path=str(TOYS / drafter)
    )
    replies = run(core, workload(toy))
    assert replies == plain(toy, device)
    assert_mixed_verdicts(replies, 3)


@cache
def drafted_alone(toy, device):
    return run_alone(speculating(toy, device, disable_cuda_graph=True), workload(toy, score_prompts=False))


def assert_same_drafts(replies, toy, device):
    """The drafter's state must be exact too, although a fault in it would not change the output."""
    expected = drafted_alone(toy, device)
    assert [reply.first_draft for reply in replies] == [reply.first_draft for reply in expected]
    assert [reply.accepted for reply in replies] == [reply.accepted for reply in expected]


@toys
@pytest.mark.parametrize("chunk", [7, 129, *slow(64)])
def test_chunk_sizes(toy, device, chunk):
    replies = run(speculating(toy, device, chunked_prefill_size=chunk), workload(toy))
    assert replies == plain(toy, device)
    assert_same_drafts(replies, toy, device)


@toys
@pytest.mark.parametrize("drafting", [False, True])
def test_a_warm_cache(toy, device, drafting):
    core = speculating(toy, device) if drafting else start(toy, device=device)
    requests, page = workload(toy, score_prompts=False), core.info.settings.page_size
    cold, warm = run(core, requests), run(core, requests)
    assert cold == warm == plain(toy, device, score_prompts=False)
    assert [reply.cached_tokens for reply in warm] == [(len(item.input_ids) - 1) // page * page for item in requests]
    assert max(reply.cached_tokens for reply in warm) >= 256
    if drafting:
        assert_same_drafts(warm, toy, device)


@toys
def test_a_second_turn_reuses_generated_tokens(toy, device):
    core, prompt = speculating(toy, device), golden(toy)[0]["input_ids"]
    (first,) = run(core, [request("first", prompt, max_new_tokens=270, temperature=1.0, seed=5)])
    second = request("second", prompt + first.tokens + prompt[1:], first_draft=True, max_new_tokens=20)
    (warm,), (cold,) = run(core, [second]), run_alone(core, [second])
    assert (warm.cached_tokens >= 256, cold.cached_tokens) == (True, 0)
    assert (warm, warm.first_draft) == (cold, cold.first_draft)


@toys
def test_output_logprobs_equal_those_of_the_same_text_as_a_prompt(toy, device):
    core, prompt = speculating(toy, device), golden(toy)[1]["input_ids"]
    (decoded,) = run(core, [request("a", prompt, max_new_tokens=150, temperature=1.2, seed=9)])
    query = LogprobQuery(prompt_start=len(prompt) - 1)
    (scored,) = run_alone(core, [request("b", prompt + decoded.tokens, logprobs=query, max_new_tokens=0)])
    assert scored.prompt == decoded.output
    assert (scored.output, scored.finish.reason) == ([], "length")


@toys
@pytest.mark.parametrize("disable_radix_cache", [False, True])
def test_preemption(toy, device, disable_radix_cache):
    prompts = [case["input_ids"] for case in golden(toy) if len(case["input_ids"]) < 40][:5]
    query = LogprobQuery(prompt_start=0)
    requests = [
        request(index, prompt, logprobs=query, max_new_tokens=280, temperature=index % 2, seed=index)
        for index, prompt in enumerate(prompts)
    ]
    tight = run(speculating(toy, device, max_total_tokens=768, disable_radix_cache=disable_radix_cache), requests)
    roomy = run(speculating(toy, device), requests)
    assert sum(reply.num_retractions for reply in tight) > 0 == sum(reply.num_retractions for reply in roomy)
    assert tight == roomy
    assert [reply.accepted for reply in tight] == [reply.accepted for reply in roomy]


@pytest.mark.parametrize("toy", ["deepseek-v4", *slow("deepseek-v4-dspark")])
def test_rejections_on_compression_boundaries(toy, device):
    prompts = [case["input_ids"] for case in golden(toy) if len(case["input_ids"]) < 40] * 8
    requests = [request(i, prompt, max_new_tokens=520, temperature=1.5, seed=i) for i, prompt in enumerate(prompts)]
    replies, depth = run(speculating(toy, device, speculative_num_steps=5), requests), 5
    assert replies == run(start(toy, device=device), requests)
    undone = set()  # Ends of groups of 128 that a rejected draft completed.
    for item, reply in zip(requests, replies, strict=True):
        length = len(item.input_ids)
        for accepted in reply.accepted:
            undone |= {end for end in range(length + accepted + 2, length + depth + 2) if end % 128 == 0}
            length += accepted + 1
    assert undone == {128, 256, 384, 512}


@pytest.mark.parametrize("page_size", [1, 48])
def test_page_sizes(device, page_size):
    core = speculating("deepseek-v3", device, page_size=page_size)
    assert run(core, workload("deepseek-v3")) == plain("deepseek-v3", device)


@pytest.mark.parametrize(
    ("toy", "formats"),
    [
        ("deepseek-v3", {"dtype": "float32"}),
        ("deepseek-v3", {"dtype": "float16"}),
        ("deepseek-v3", {"kv_cache_dtype": "fp8_e4m3"}),
        ("deepseek-v32", {"kv_cache_dtype": "fp8_e4m3"}),
        ("deepseek-v4", {"kv_cache_dtype": "bfloat16"}),
    ],
)
def test_number_formats(toy, device, formats):
    replies = run(speculating(toy, device, **formats), workload(toy))
    assert replies == plain(toy, device, **formats)
    assert replies != plain(toy, device)


@toys
def test_the_gpus_pacing_on_the_cpu(toy, monkeypatch):
    """Padded steps, planned ahead on upper bounds, with preemptions while results are in flight."""
    expected = plain(toy, "cpu")
    monkeypatch.setitem(resolve.DEVICE_DEFAULTS, "cpu", replace(resolve.DEVICE_DEFAULTS["cpu"], asynchronous=True))
    for algorithm in (DRAFTERS[toy], "NGRAM"):
        core = speculating(toy, "cpu", speculative_algorithm=algorithm, max_total_tokens=1280, chunked_prefill_size=100)
        assert not core.info.settings.disable_overlap_schedule
        assert run(core, workload(toy)) == expected


@pytest.mark.parametrize("threads", [2, 3])
def test_thread_counts(threads):
    assert run(speculating("deepseek-v3", "cpu", cpu_threads=threads), workload("deepseek-v3")) == plain(
        "deepseek-v3", "cpu"
    )


@toys
def test_the_last_position_of_the_context_is_reached_at_any_depth(toy, device):
    prompt = golden(toy)[0]["input_ids"]
    requests = [request(i, prompt, max_new_tokens=128 - len(prompt), temperature=i, seed=0) for i in range(2)]
    replies = run(speculating(toy, device, speculative_num_steps=7, context_length=128, max_total_tokens=128), requests)
    assert replies == run(start(toy, device=device), requests)
    assert [len(reply.output) for reply in replies] == [128 - len(prompt)] * 2


@toys
def test_automatic_depths(toy, device):
    core = start(toy, device=device, speculative_algorithm="AUTO")
    replies = run(core, workload(toy), [0, 0, 3, 9] * 4)
    assert (core.info.settings.speculative_algorithm, core.info.settings.speculative_adaptive) == (DRAFTERS[toy], True)
    assert replies == plain(toy, device)
    passes, drafts = sum(len(reply.accepted) for reply in replies), sum(reply.num_drafts for reply in replies)
    assert 0 < drafts < passes * core.info.settings.speculative_num_steps


@toys
def test_depths_and_chunks_that_differ_within_a_batch(toy, device):
    requests = [structs.replace(item, depth=i % 6, chunk_tokens=5 + 9 * i) for i, item in enumerate(workload(toy))]
    replies = run(speculating(toy, device, speculative_num_steps=5), requests)
    assert replies == plain(toy, device)
    assert [reply.num_drafts for reply in replies] == [i % 6 * len(reply.accepted) for i, reply in enumerate(replies)]
