"""`lockstep.Engine` for evaluations and rollouts. tests/engine/test_api.py has its basics."""

import asyncio
import itertools
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import lockstep
from lockstep import BatchError, ContextOverflowError, Engine, EngineError, RequestError, SamplingParams
from lockstep.frontend import limits
from lockstep.frontend.arguments import split_settings
from tests.engine.driving import golden
from tests.offline.conftest import SETTINGS
from tests.server.process import CODE, ENDLESS, STORY, SUM, V3, wait_for

GREEDY = SamplingParams(temperature=0, max_new_tokens=12)
QUESTION = [{"role": "user", "content": SUM}]


def wait_until_idle(engine):
    frontend = engine._frontend
    wait_for(lambda: not frontend.num_admitted + frontend.stats.num_running + frontend.stats.num_waiting)
    assert frontend.stats.used_tokens == frontend.budget.used_bytes == 0


def test_scoring_gives_the_bits_of_generating(engine):
    details = {"top_logprobs": 3, "token_ids_logprob": [7, 9], "return_routed_experts": True}
    sampled = SamplingParams(temperature=1.5, sampling_seed=1, max_new_tokens=24, ignore_eos=True)
    replies = engine.generate([CODE, STORY], [GREEDY, sampled], prompt_logprobs=True, **details)
    assert replies[0].accepted_drafts > 0

    prompts = [np.array(reply.prompt_token_ids) for reply in replies]
    scores = engine.score(prompts, [reply.token_ids for reply in replies], cache_salt="afresh", **details)
    for reply, score in zip(replies, scores, strict=True):
        for name in ("token_ids", "logprobs", "top_logprobs", "token_ids_logprobs"):
            assert getattr(score, name) == getattr(reply, name)
        assert np.array_equal(score.routed_experts, reply.routed_experts)
        assert len(score.routed_experts) == reply.prompt_tokens + len(reply.token_ids) - 1
        whole = engine.score(np.array(reply.prompt_token_ids + reply.token_ids))
        assert whole.logprobs == reply.prompt_score.logprobs + reply.logprobs
    assert [score.is_greedy for score in scores] == [True, False]
    assert list(scores[0].token_ids_logprobs[0]) == [7, 9]


def test_scores_match_the_golden_file(engine):
    case = golden("deepseek-v3")[0]
    score = engine.score(case["input_ids"], case["output_ids"])
    assert score.logprobs == pytest.approx(case["logprobs"], abs=1e-3)


def test_a_question_has_several_answers(engine):
    right, wrong, empty = engine.score(CODE, ["```python", "lantern", ""])
    assert right.token_ids == engine.generate(CODE, GREEDY).token_ids[: len(right.token_ids)]
    assert wrong.total_logprob < right.total_logprob < empty.total_logprob == 0
    with pytest.raises(RequestError, match="the prompt is empty"):
        engine.score([], [5, 6])


def test_choices_replay_alone_and_streams_add_up_to_them(engine):
    hot = {"temperature": 2, "max_new_tokens": 8}
    result = engine.generate(STORY, SamplingParams(n=3, **hot))
    assert len({tuple(choice.token_ids) for choice in result.choices}) == 3
    replayed = engine.generate([STORY] * 3, ({**hot, "sampling_seed": choice.seed} for choice in result.choices))
    assert [reply.logprobs for reply in replayed] == [choice.logprobs for choice in result.choices]

    streamed = [[], [], []]
    for chunk in engine.stream(STORY, SamplingParams(n=3, sampling_seed=result.seed, **hot)):
        streamed[chunk.choice] += chunk.token_ids
    assert streamed == [choice.token_ids for choice in result.choices]


def test_chats_come_in_batches_and_streams(engine):
    options = {
        "tools": [{"type": "function", "function": {"name": "stop"}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"thinking": True},
    }
    params = SamplingParams(temperature=0, max_thinking_tokens=3)
    whole, bad = engine.chat([QUESTION, [{"role": "nobody"}]], params, return_exceptions=True, **options)
    assert isinstance(bad, RequestError) and re.match("prompt 1: .*role", str(bad))

    chunks = list(engine.stream_chat(QUESTION, params, **options))
    parts = [part for chunk in chunks for part in chunk.tool_calls]
    assert "".join(chunk.reasoning for chunk in chunks) == whole.reasoning != ""
    assert (parts[0].name, "".join(part.arguments for part in parts)) == ("stop", whole.tool_calls[0].arguments)
    assert [token for chunk in chunks for token in chunk.prompt_token_ids] == whole.prompt_token_ids


def test_bad_prompts_are_named_and_the_others_are_kept(engine, capsys):
    prompts = [CODE, [1.5], [5] * 20000, STORY, CODE, CODE]
    params = iter([GREEDY] * 4 + [SamplingParams(regex="[0-9]{2}", min_new_tokens=9)])  # It fails as it runs.
    with pytest.raises(BatchError, match=r"4 of 6 prompts failed.*prompt 1: prompt is invalid") as raised:
        engine.generate(prompts, params, use_tqdm=True)
    errors = raised.value.errors
    assert list(errors) == [1, 2, 4, 5]
    assert isinstance(errors[2], ContextOverflowError)
    assert str(errors[5]) == "prompt 5: params has no entry for it"
    assert raised.value.results[3].logprobs == engine.generate(STORY, GREEDY).logprobs
    assert "6/6" in capsys.readouterr().err

    results = engine.generate(iter(prompts), GREEDY)
    assert next(results).text
    with pytest.raises(RequestError, match=r"^prompt 1"):
        next(results)
    wait_until_idle(engine)


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ({"params": [GREEDY] * 3}, RequestError, "params has 3 entries for 2 prompts"),
        ({"params": {"n": 0}}, BatchError, "n must be at least 1"),
        ({"top_logprobs": "3"}, RequestError, "top_logprobs is invalid"),
        ({"top_logprobs": 500}, BatchError, "prompt 0: top_logprobs: "),
        ({"return_routed_experts": True, "routed_experts_start_len": 99}, BatchError, "routed_experts_start_len"),
        ({"logprobs": 3}, TypeError, "'logprobs'.*top_logprobs"),
    ],
)
def test_a_bad_argument_is_named(engine, arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        engine.generate([CODE, STORY], **arguments)


def test_routed_experts_count_against_a_limit(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROUTED_EXPERTS", 100)
    with pytest.raises(RequestError, match="return_routed_experts: the number of experts"):
        engine.generate(CODE, GREEDY, return_routed_experts=True)


def test_an_endless_iterator_is_read_a_window_ahead_and_overfills_no_queue(engine):
    numbers = itertools.count()
    scores = engine.score([5, 6 + number % 700] for number in numbers)
    assert [score.token_ids for score in itertools.islice(scores, 300)] == [[6 + number] for number in range(300)]
    assert next(numbers) <= 300 + 256
    scores.close()
    wait_until_idle(engine)
    assert list(engine.score(iter([]))) == []


def test_ctrl_c_aborts_a_batch_and_leaves_the_engine_usable(engine):
    def interrupt():
        wait_for(lambda: engine._frontend.stats.num_running)
        engine._frontend._worker._process.send_signal(signal.SIGINT)  # A terminal signals the whole process group.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            engine.generate([STORY] * 50, ENDLESS)
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_until_idle(engine)
    assert engine.generate(CODE, GREEDY).text.startswith("```python")


def test_the_async_forms_give_the_same_and_can_be_cancelled(engine):
    async def main():
        replies = await asyncio.gather(
            *(engine.async_generate([5, token], {"max_new_tokens": 1}) for token in range(40))
        )
        assert [reply.prompt_token_ids[1] for reply in replies] == list(range(40))  # More than the queue holds.
        assert await engine.async_score([CODE, STORY]) == engine.score([CODE, STORY])
        (whole,) = await engine.async_chat([QUESTION], GREEDY)
        assert "".join([chunk.text async for chunk in engine.async_stream_chat(QUESTION, GREEDY)]) == whole.text
        with pytest.raises(BatchError, match="prompt 1"):
            await engine.async_generate([CODE, [-1]], GREEDY)

        stream = engine.async_stream(STORY, ENDLESS)
        await anext(stream)
        task = asyncio.create_task(engine.async_generate([STORY] * 3, ENDLESS))
        await asyncio.to_thread(wait_for, lambda: engine._frontend.stats.num_running == 4)
        task.cancel()
        await stream.aclose()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    wait_until_idle(engine)


def test_the_examples_of_the_manual_run(engine, monkeypatch):
    def toy_engine(model_path, **settings):
        split_settings(settings | {"model_path": model_path})
        return engine

    monkeypatch.setattr(lockstep, "Engine", toy_engine, raising=False)
    monkeypatch.setattr(engine, "close", lambda: None)
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_an_engine_that_stops_ends_its_batches(ending):
    async def main(engine):
        tasks = [asyncio.create_task(engine.async_generate([STORY] * 20, ENDLESS))]
        tasks.append(asyncio.create_task(asyncio.to_thread(engine.generate, [STORY] * 20, ENDLESS)))
        await asyncio.to_thread(wait_for, lambda: engine._frontend.stats.num_running)
        await asyncio.to_thread(engine.close if ending == "closed" else engine._frontend._worker._process.kill)
        return await asyncio.gather(*tasks, return_exceptions=True)

    with Engine(V3, max_running_requests=2, max_queued_requests=2, **SETTINGS) as engine:
        assert [type(error) for error in asyncio.run(main(engine))] == [EngineError, EngineError]


def memory_while_scoring(num_prompts):
    """The MB of this process and of the engine's, after each tenth of the prompts."""
    sizes = []
    with Engine(V3, **SETTINGS) as engine:
        processes = [psutil.Process(), psutil.Process(engine._frontend._worker._process.pid)]
        prompts = (f"Mo has {number} shells. Mo buys {number % 97} more." for number in range(num_prompts))
        for count, score in enumerate(engine.score(prompts), start=1):
            assert score.total_logprob < 0
            if count % (num_prompts // 10) == 0:
                sizes.append([process.memory_info().rss / 1e6 for process in processes])
    assert len(sizes) == 10
    return np.array(sizes)


@pytest.mark.slow
def test_100_000_prompts_are_scored_with_flat_memory():
    sizes = memory_while_scoring(100_000)
    settled = sizes[4:]  # Until then, each thread's tokenizer fills a cache of 10,000 words, which takes 3 MB.
    assert (settled.max(axis=0) - settled[0] < 5).all(), sizes


if __name__ == "__main__":
    print(memory_while_scoring(int(sys.argv[1])).round(1))
