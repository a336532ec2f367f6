"""DeepSeek-V4.1: its golden file, and the promise with prefill that skips the late layers and without."""

import random
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch

from lockstep.models.deepseek_v41.model import DeepseekV41
from lockstep.ops import load_ops
from lockstep.protocol.messages import LogprobQuery
from lockstep.scheduler.cache.ledger import Ledger
from lockstep.self_check.decoding import check_decoding
from lockstep.startup import resolve
from tests.engine import test_golden
from tests.engine.driving import TOYS, golden, poison, request, run, run_alone, start
from tests.engine.test_promise import SAMPLINGS, assert_mixed_verdicts
from tests.ops import emulator
from tests.parallel.threads import ranks

TOY = "deepseek-v41"
TAIL_TOKENS = 31 * 5  # Five late layers, each with a window of 32.
LENGTHS = (2, 31, 157, 258, 523, 700)
PAGE = 16  # With the default of 128, a toy's prompt would skip few rows.

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def slow_but(quick, every):
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in every]


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 750), k=length)


def workload():
    """Greedy and seeded. Some prompts are too short to skip a row, and one is scored from its middle on."""
    return [
        request(
            index,
            text(length, index),
            first_draft=True,
            logprobs=LogprobQuery(prompt_start={157: 0, 523: 400}.get(length), num_top=index % 3),
            max_new_tokens=40,
            **SAMPLINGS[index % len(SAMPLINGS)],
        )
        for index, length in enumerate(LENGTHS)
    ]


def unaided(device="cpu", **settings):
    """With no skipping, cache, recording or overlap."""
    off = ("prefill_skipping", "radix_cache", "cuda_graph", "overlap_schedule")
    return start(TOY, device=device, cpu_threads=1, **{f"disable_{name}": True for name in off}, **settings)


@cache
def plain(device, **settings):
    return run_alone(unaided(device, **settings), workload())


@cache
def drafted_unaided(device):
    return run_alone(unaided(device, speculative_algorithm="DSPARK"), workload())


def speculating(device="cpu", **settings):
    return start(TOY, device=device, cpu_threads=1, **{"speculative_algorithm": "DSPARK", "page_size": PAGE} | settings)


def drafts(replies):
    """The drafter's state must be exact too, although a fault in it would not change the output."""
    return [(reply.first_draft, reply.accepted) for reply in replies]


# The golden file


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("cpu", "cpu"),
        pytest.param("reference", "cpu", marks=pytest.mark.slow),
        pytest.param("cuda", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_float32(backend, device):
    core = speculating(device, dtype="float32", kernel_backend=backend)
    for case, reply in zip(golden(TOY), run(core, test_golden.requests_for(golden(TOY))), strict=True):
        test_golden.assert_float32(case, reply, case["drafts"]["dspark"])


@devices
def test_by_default_it_finds_its_drafter_rounds_to_fp4_and_passes_its_self_check(device):
    core = start(TOY, device=device, speculative_algorithm="AUTO", skip_self_check=False)
    check_decoding(core)
    settings = core.info.settings
    assert (settings.speculative_algorithm, settings.speculative_num_steps) == ("DSPARK", 5)
    assert settings.kv_cache_dtype == "fp4_e2m1"
    assert run(core, workload()) == plain(device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        (4, 4, 2, "zigzag"),
        (2, 1, 1, "zigzag"),
        (4, 4, 1, "zigzag"),
        (3, 3, 3, "interleave"),
        (8, 8, 1, "zigzag"),
        (8, 2, 4, "interleave"),
    ],
    ids=lambda layout: "-".join(map(str, layout)),
)
def test_a_parallel_layout_agrees_with_the_golden_file_and_keeps_the_promise(layout):
    settings = dict(zip(("tp_size", "ep_size", "attn_cp_size", "cp_strategy"), layout, strict=True))
    cases = golden(TOY)
    probes = [request(f"probe {n}", text(n), max_new_tokens=9, temperature=n % 2, seed=n) for n in (1, 3, 290)]
    with ranks(TOY, dtype="float32", speculative_algorithm="DSPARK", page_size=PAGE, **settings) as core:
        replies = run(core, test_golden.requests_for(cases) + probes)
    for case, reply in zip(cases, replies, strict=False):
        test_golden.assert_float32(case, reply, case["drafts"]["dspark"])
    with ranks(TOY, dtype="float32", disable_prefill_skipping=True, chunked_prefill_size=97, **settings) as core:
        assert run(core, probes) == replies[len(cases) :]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter stands in for a GPU only where there is none")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From the interpreter's NumPy.
def test_the_gpus_kernels_agree_with_the_golden_file_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("lockstep.ops.cuda.hopper.driver.run", emulator.run)
    monkeypatch.setattr(
        "lockstep.startup.start.load_ops", lambda name, *args, **kwargs: load_ops("cuda", *args, **kwargs)
    )
    case = golden(TOY)[0]
    core = speculating(dtype="float32", kernel_backend="reference")
    (reply,) = run(core, [request(0, case["input_ids"], first_draft=True, max_new_tokens=4)])
    assert core.runner.ops.name == "cuda"
    assert reply.tokens == case["output_ids"][:4]
    assert [scored.logprob for scored in reply.output] == pytest.approx(case["logprobs"][:4], abs=1e-3)
    assert reply.first_draft.logprobs == pytest.approx(case["drafts"]["dspark"]["first_draft_logprobs"], abs=1e-3)


# The promise


@devices
@pytest.mark.parametrize("depth", slow_but([7], range(1, 8)))
def test_every_depth(device, depth):
    replies = run(speculating(device, speculative_num_steps=depth), workload(), arrivals=[0, 0, 1, 5, 6, 9])
    assert replies == plain(device)
    assert_mixed_verdicts(replies, depth)


@devices
@pytest.mark.parametrize("skips", slow_but([True], [True, False]))
@pytest.mark.parametrize("chunk", slow_but([129], [1, 2, 7, 64, 129, 1024]))
def test_chunk_sizes(device, chunk, skips):
    replies = run(speculating(device, chunked_prefill_size=chunk, disable_prefill_skipping=not skips), workload())
    assert replies == plain(device)
    assert drafts(replies) == drafts(drafted_unaided(device))


@devices
@pytest.mark.slow
@pytest.mark.parametrize(
    "formats",
    [{"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "bfloat16"}, {"dtype": "float16"}, {"dtype": "float32"}],
    ids=str,
)
def test_number_formats(device, formats):
    replies = run(speculating(device, **formats), workload())
    assert replies == plain(device, **formats)
    # On the CPU, float16 only holds the toy's dense weights, which it does exactly.
    assert replies != plain(device) or formats == {"dtype": "float16"}


@devices
@pytest.mark.parametrize("page_size", slow_but([PAGE], [2, PAGE, 128]))
def test_prompts_that_repeat_continue_and_branch(device, page_size):
    """Each resumes from windows that an earlier one left: complete ones, or those of rows that skipped."""
    first = text(900)
    prompts = [
        first,
        first,
        first + text(30, 1),
        first + text(400, 2),
        first[:800] + text(9, 3),  # Too near its branch to resume there.
        first[:800] + text(9, 4),  # The one before has made that possible.
        first[:520] + text(500, 5),
        first[:300],
    ]
    requests = [request(index, prompt, first_draft=True, max_new_tokens=12) for index, prompt in enumerate(prompts)]
    core = speculating(device, page_size=page_size)
    replies = [run(core, [item])[0] for item in requests]
    expected = run_alone(unaided(device, speculative_algorithm="DSPARK"), requests)
    assert replies == expected
    assert drafts(replies) == drafts(expected)

    cached = [reply.cached_tokens for reply in replies]
    assert cached[:2] == [0, 899 // page_size * page_size]
    assert min(cached[2:4]) >= cached[1]
    assert cached[5] == 800 // page_size * page_size
    assert cached[6] > 0


@devices
@pytest.mark.parametrize("disable_radix_cache", slow_but([False], [False, True]))
def test_preemption(device, disable_radix_cache):
    requests = [request(i, text(200 + i, i), max_new_tokens=260, temperature=i % 2, seed=i) for i in range(3)]
    tight = run(speculating(device, max_total_tokens=896, disable_radix_cache=disable_radix_cache), requests)
    roomy = run(speculating(device, disable_prefill_skipping=True), requests)
    assert sum(reply.num_retractions for reply in tight) > 0
    assert tight == roomy
    assert drafts(tight) == drafts(roomy)


@pytest.mark.slow
def test_the_gpus_pacing_on_the_cpu(monkeypatch):
    """Steps are padded, so the late layers also run some rows that were to skip them."""
    expected = plain("cpu")
    monkeypatch.setitem(resolve.DEVICE_DEFAULTS, "cpu", replace(resolve.DEVICE_DEFAULTS["cpu"], asynchronous=True))
    core = speculating(max_total_tokens=1280, chunked_prefill_size=100)
    assert run(core, workload(), arrivals=[0, 0, 1, 2, 3, 4]) == expected


@devices
@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"speculative_algorithm": "NGRAM"},
        {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(TOYS / TOY)},
        {"cpu_offload_gb": 0.0003, "chunked_prefill_size": 100},
    ],
    ids=["lookup", "standalone", "offload"],
)
def test_other_drafters_and_experts_on_the_host(device, settings):
    assert run(speculating(device, **settings), workload()) == plain(device)


# The skipping itself


def count_late_rows(item, **settings):
    core = speculating(disable_cuda_graph=True, **settings)
    with mock.patch.object(DeepseekV41, "forward_late", autospec=True, side_effect=DeepseekV41.forward_late) as late:
        run(core, [item])
    return sum(len(call.args[1].rows) for call in late.call_args_list)


@pytest.mark.slow
def test_only_a_prompts_tail_runs_the_late_layers():
    item = request(0, text(1000), max_new_tokens=1)
    assert TAIL_TOKENS < count_late_rows(item) <= TAIL_TOKENS + 2 * PAGE
    assert count_late_rows(item, disable_prefill_skipping=True) == 1000
    scored = request(0, text(1000), logprobs=LogprobQuery(prompt_start=600), max_new_tokens=1)
    assert 400 + TAIL_TOKENS <= count_late_rows(scored) <= 400 + TAIL_TOKENS + 2 * PAGE


def test_the_tail_is_as_short_as_it_can_be(monkeypatch):
    """The caches are full of NaN, which reaches the last row if one row fewer runs the late layers."""
    item = request(0, text(400), first_draft=True, max_new_tokens=8)
    expected = run(unaided(speculative_algorithm="DSPARK"), [item])
    core = speculating(disable_radix_cache=True)
    open_table = Ledger.open

    def replies_with(num_late_rows):
        def open_shortened(*args, **kwargs):
            return replace(open_table(*args, **kwargs), late_from=400 - num_late_rows)

        monkeypatch.setattr(Ledger, "open", open_shortened)
        poison(core)
        return run(core, [item])

    enough = replies_with(TAIL_TOKENS + 1)
    assert (enough, drafts(enough)) == (expected, drafts(expected))
    assert replies_with(TAIL_TOKENS) != expected
