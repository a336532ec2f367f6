import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import lockstep
from lockstep import Engine, EngineError, RequestError, SamplingParams, SettingsError
from lockstep.protocol.errors import CheckpointError
from tests.server.process import CODE, ENDLESS, STORY, SUM, V3, wait_for

SMALL = {"device": "cpu", "dtype": "float32", "cpu_threads": 1, "max_total_tokens": 16384}
GREEDY = SamplingParams(temperature=0)


@pytest.fixture(scope="module")
def engine():
    with Engine(Path(V3), speculative_algorithm="NEXTN", **SMALL) as running:
        yield running


def test_generate(engine):
    reply = engine.generate(CODE, SamplingParams(temperature=0, stop="(self"))
    assert reply.text == "```python\nclass User:\n    def __init__"
    assert (reply.finish_reason, reply.matched_stop) == ("stop", "(self")
    assert len(reply.token_ids) == len(reply.logprobs) == 1 + reply.verify_passes + reply.accepted_drafts
    assert reply.accepted_drafts > 0
    assert engine.generate([0, 755], SamplingParams(max_new_tokens=2)).prompt_tokens == 2


def test_chunks_add_up(engine):
    chunks, whole = list(engine.stream(CODE, GREEDY)), engine.generate(CODE, GREEDY)
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [logprob for chunk in chunks for logprob in chunk.logprobs] == whole.logprobs
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_chat(engine):
    reply = engine.chat([{"role": "user", "content": SUM}], GREEDY, chat_template_kwargs={"thinking": True})
    assert (reply.reasoning, reply.text) == ("Mo starts with 18 shells. 18 + 9 = 27.", r"The answer is \boxed{27}.")


def test_a_result_has_the_seed_that_replays_it(engine):
    hot = {"temperature": 2, "max_new_tokens": 12, "ignore_eos": True}
    first = engine.generate([STORY, STORY], SamplingParams(**hot), priority=1, cache_salt="a")
    params = [SamplingParams(**hot, sampling_seed=reply.seed) for reply in first]
    assert first[0].token_ids != first[1].token_ids
    assert [reply.token_ids for reply in engine.generate([STORY, STORY], params)] == [r.token_ids for r in first]
    assert {chunk.seed for chunk in engine.stream(STORY, params[1])} == {first[1].seed}


def test_a_chat_takes_a_budget_and_a_tool_choice(engine):
    tools = [{"type": "function", "function": {"name": name}} for name in ("start", "stop")]
    reply = engine.chat(
        [{"role": "user", "content": SUM}],
        SamplingParams(temperature=0, max_thinking_tokens=3, max_new_tokens=10**6),
        tools=tools,
        tool_choice="required",
        allowed_tools=["stop"],
        parallel_tool_calls=False,
        chat_template_kwargs={"thinking": True},
    )
    assert (reply.reasoning_tokens, [call.name for call in reply.tool_calls]) == (4, ["stop"])


def test_a_full_context_has_its_own_error(engine):
    with pytest.raises(lockstep.ContextOverflowError) as raised:
        engine.generate([5] * 20000)
    assert (raised.value.prompt_tokens, raised.value.max_tokens) == (20000, 16384)


def test_threads_and_batches_change_nothing(engine):
    prompts, params = [STORY, CODE, SUM] * 4, SamplingParams(sampling_seed=1, max_new_tokens=20)
    with ThreadPoolExecutor(len(prompts)) as pool:
        threaded = list(pool.map(lambda prompt: engine.generate(prompt, params), prompts))
    batched = engine.generate(prompts, params)
    assert [replace(r, cached_tokens=0) for r in threaded] == [replace(r, cached_tokens=0) for r in batched]


def test_closing_a_stream_aborts_its_request(engine):
    stream = engine.stream(STORY, SamplingParams(**ENDLESS))
    next(stream)
    stream.close()
    wait_for(lambda: not engine._frontend.num_admitted + engine._frontend.stats.num_running)
    assert engine._frontend.stats.used_tokens == 0


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ([], GREEDY, "empty"),
        ([1.5], GREEDY, "prompt"),
        ("\ud800", GREEDY, "Unicode"),
        (CODE, SamplingParams(max_new_tokens=1.5), "max_new_tokens"),
        (CODE, SamplingParams(temperature=float("nan")), "temperature"),
        (CODE, SamplingParams(regex="[0-9]{2}", min_new_tokens=9), "min_new_tokens is 9"),
    ],
    ids=lambda _: "",
)
def test_a_bad_request_leaves_the_engine_running(engine, prompt, params, cause):
    with pytest.raises(RequestError, match=cause):
        engine.generate(prompt, params)
    assert engine.generate(CODE, SamplingParams(max_new_tokens=1)).finish_reason == "length"


def test_closing_fails_open_calls_and_leaves_no_process():
    before = set(psutil.Process().children())
    with ThreadPoolExecutor() as pool:
        with Engine(V3, **SMALL) as engine:
            assert engine.generate(CODE, SamplingParams(regex="abc")).text == "abc"  # Starts a checking process.
            running = pool.submit(engine.generate, STORY, SamplingParams(**ENDLESS))
            wait_for(lambda: engine._frontend.is_busy)
        with pytest.raises(EngineError, match="shut down"):
            running.result()
    with pytest.raises(EngineError, match="shut down"):
        engine.generate(CODE)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("settings", "kind", "cause"),
    [
        ({"pp_size": 8}, SettingsError, "pp_size"),
        ({"dtype": "int4"}, SettingsError, "dtype"),
        ({"random_seed": "one"}, SettingsError, "random_seed"),
        ({"json_model_override_args": {"model_type": "mamba", "architectures": ["Mamba"]}}, CheckpointError, "amba"),
    ],
)
def test_start_up_errors_keep_their_class(settings, kind, cause):
    with pytest.raises(kind, match=cause):
        Engine(V3, **SMALL | settings)


def test_the_public_api_is_small_and_imports_little():
    assert all(getattr(lockstep, name) for name in lockstep.__all__)
    script = """
import sys, lockstep
assert not {"msgspec", "tokenizers"} & sys.modules.keys()
lockstep.Engine
assert not {"torch", "starlette", "uvicorn", "prometheus_client"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
