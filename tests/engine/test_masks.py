"""Thinking budgets and grammars beside overlap: the same bits, and no cost to anybody else."""

import random
import re
import threading
from collections import defaultdict
from functools import cache

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from lockstep.bench.trace import late_work
from lockstep.engine import constraints
from lockstep.protocol import wire
from lockstep.protocol.messages import Grammar, LogprobQuery, ThinkingBudget
from lockstep.sampling import grammar
from lockstep.sampling.constraint import Constraint
from tests.engine.driving import Reply, overlapping, request, run, run_alone, start
from tests.engine.test_core import CODE, EOS, STORY, TOKENIZER, constrained, forced_grammar
from tests.parallel.threads import ranks

END = 700  # The toys never write it of their own accord.
SENTENCES = LLMatcher.grammar_from_regex(r"((Then|Later) the [a-z]{3,7} [a-z]{4,10} the [a-z]{3,7}\. ){4}")
DIGITS = LLMatcher.grammar_from_regex("[0-9]{3}")
DRAFTERS = {"deepseek-v3": "NEXTN", "deepseek-v4-dspark": "DSPARK"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@cache
def plain(device, toy="deepseek-v3"):
    return start(toy, device=device, disable_overlap_schedule=True)


@cache
def ahead(device, toy="deepseek-v3"):
    with overlapping():
        return start(toy, device=device, speculative_algorithm=DRAFTERS[toy], speculative_num_steps=5)


def thinking(name, max_tokens, *, start_token=None, end_token=END, prompt=CODE["input_ids"], **sampling):
    budget = ThinkingBudget(max_tokens, end_token, start_token)
    return request(name, prompt, thinking_budget=budget, **{"max_new_tokens": 24, "seed": 5} | sampling)


def budgeted_requests():
    requests = [thinking(f"greedy {count}", count) for count in range(14)]
    requests += [thinking(f"sampled {count}", count, temperature=1.0, top_p=0.9) for count in (0, 3, 11)]
    return [
        *requests,
        thinking("started", 4, start_token=CODE["output_ids"][5]),
        thinking("biased", 6, logit_bias={END: -1e9}),
        thinking("stops", 2, stop_token_ids=(END,), min_new_tokens=9),
        thinking("answer", 7, grammar=Grammar(DIGITS, END), stop_token_ids=(EOS,)),
        thinking("whole", 2, grammar=Grammar(SENTENCES), prompt=STORY),
        thinking("later", 1, grammar=Grammar(forced_grammar([50, 51, 52], f" (<[53]>+ | <[{END}]> <[54]>+)"))),
    ]


def drain(core, replies):
    while core.busy:
        for update in core.step():
            replies[update.id].add(update)
        yield


def watch(monkeypatch, owner, name):
    """The arguments of every call from now on."""
    calls = []
    original = getattr(owner, name)

    def note_and_call(*arguments):
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(owner, name, note_and_call)
    return calls


def test_a_spent_budget_forces_the_end_of_the_reasoning(device):
    requests = budgeted_requests()
    replies = {item.id: reply for item, reply in zip(requests, run(plain(device), requests), strict=True)}
    free = CODE["output_ids"]
    for count in range(14):
        assert replies[f"greedy {count}"].tokens[: count + 1] == [*free[:count], END]
        assert replies[f"greedy {count}"].tokens.count(END) == 1
    assert [replies[f"sampled {count}"].tokens.index(END) for count in (0, 3, 11)] == [0, 3, 11]
    assert replies["started"].tokens.index(END) == free.index(free[5]) + 1 + 4
    assert replies["biased"] == replies["greedy 6"]
    assert replies["stops"].tokens == [*free[:9], END]
    assert replies["answer"].tokens[:8] == [*free[:7], END]
    assert re.fullmatch("[0-9]{3}", TOKENIZER.decode(replies["answer"].tokens[8:]))
    assert END not in replies["whole"].tokens
    assert replies["later"].tokens[:5] == [50, 51, 52, END, 54]


def test_the_forced_token_has_the_models_own_logprob(device):
    scoring = request("scored", [*CODE["input_ids"], *CODE["output_ids"][:3], END], max_new_tokens=0)
    scoring = replace(scoring, logprobs=LogprobQuery(prompt_start=0))
    forced, scored = run(plain(device), [thinking("forced", 3), scoring])
    assert forced.output[3] == scored.prompt[-1]
    assert forced.output[3].logprob < -5


def test_reasoning_that_ends_by_itself_is_left_alone(device):
    free = CODE["output_ids"][:24]
    (reply,) = run(ahead(device), [thinking(0, 8, end_token=free[6])])
    assert reply.tokens == free


@pytest.mark.parametrize("depth", [0, 1, 3, 5])
def test_budgets_give_the_same_bits_at_any_depth_with_overlap(device, depth):
    requests = budgeted_requests()
    replies = run(ahead(device), [replace(item, depth=depth) for item in requests])
    assert replies == run(plain(device), requests)
    assert max(max(reply.accepted, default=0) for reply in replies) == depth


def test_budgets_give_the_same_bits_under_preemption(device):
    with overlapping():
        core = start("deepseek-v3", device=device, speculative_algorithm="NEXTN", max_total_tokens=320)
    requests = [thinking(count, count, prompt=[count + 10] * 5, max_new_tokens=90) for count in range(30, 90, 6)]
    replies = run(core, requests)
    assert replies == run(plain(device), requests)
    assert sum(reply.num_retractions for reply in replies) > 2


def test_budgets_and_late_masks_give_the_same_bits_on_two_ranks(monkeypatch):
    requests = budgeted_requests()[8:]
    with overlapping(), ranks("deepseek-v3", tp_size=2, speculative_algorithm="NEXTN") as core:
        expected = run(core, [replace(item, depth=0) for item in requests])
        assert run(core, requests) == expected
        lose_masks_at_random(monkeypatch)
        assert run(core, requests[-4:]) == expected[-4:]
    assert expected[0].tokens.index(END) == 8


def test_a_distant_budget_masks_no_step(device, monkeypatch):
    core = ahead(device)
    steps = watch(monkeypatch, core.runner, "begin")
    run(core, [thinking("far", 1000, max_new_tokens=60), thinking("unstarted", 30, start_token=701, max_new_tokens=60)])
    assert not any(plan.is_masked for (plan,) in steps)

    steps.clear()
    run(core, [replace(thinking("near", 30, max_new_tokens=60), depth=0)])
    assert 1 <= sum(plan.is_masked for (plan,) in steps) <= 2


def test_a_step_with_masks_begins_before_the_last_is_read_and_is_recorded(device, monkeypatch):
    core = ahead(device)
    events = []
    begin = core.runner.begin
    commit = core.scheduler.commit
    monkeypatch.setattr(core.runner, "begin", lambda plan: events.append("begin") or begin(plan))
    monkeypatch.setattr(core.scheduler, "commit", lambda *results: events.append("commit") or commit(*results))
    monkeypatch.setattr(constraints, "_MIN_PATIENCE_SECONDS", 60)
    finished = watch(monkeypatch, core.runner, "finish")
    with late_work(core.runner) as late:
        run(core, [constrained("json", SENTENCES), request("free", STORY, max_new_tokens=60)])
    assert events == ["begin", *["begin", "commit"] * (len(finished) - 1), "commit"]
    assert sum(bool(masks.mask_indices) for _, masks in finished) > 5
    assert not any(masks.max_tokens for _, masks in finished)
    assert late == []


def lose_masks_at_random(monkeypatch):
    """As if they had come too late for their step. Returns the numbers of masks that such runs were left with."""
    rng = random.Random(0)
    start_masks = constraints.Constraints._start_masks
    left = []

    def start_and_lose(self, masked_run, entry):
        rows = start_masks(self, masked_run, entry)
        if entry.job:
            entry.job.exception()
        if rows and rng.random() < 0.5:
            del rows[rng.randrange(len(rows)) :]
            left.append(len(rows))
        return rows

    monkeypatch.setattr(constraints.Constraints, "_start_masks", start_and_lose)
    return left


@pytest.mark.parametrize("toy", DRAFTERS)
def test_a_run_keeps_only_the_tokens_whose_masks_came_in_time(device, toy, monkeypatch):
    requests = [constrained(index, SENTENCES, temperature=index / 4) for index in range(5)]
    requests += [thinking("budget", 9), request("free", STORY, max_new_tokens=40)]
    requests = [replace(item, logprobs=LogprobQuery(prompt_start=0, num_top=2)) for item in requests]
    expected = run(plain(device, toy), requests)
    left = lose_masks_at_random(monkeypatch)
    assert run(ahead(device, toy), requests) == expected
    assert {0, 1, 2} <= set(left)


@pytest.mark.parametrize("engine", [plain, ahead])
@pytest.mark.parametrize("stuck_at", [0, 3])
def test_a_grammar_that_is_stuck_holds_up_its_own_request_only(device, engine, monkeypatch, stuck_at):
    core = engine(device)
    slow = constrained("slow", SENTENCES)
    other = constrained("other", DIGITS)
    expected = run(core, [slow, other])
    released = threading.Event()
    advance = Constraint.advance
    calls = []

    def stick(self, tokens):
        if self._sampling == slow.sampling:
            calls.append(tokens)
            assert len(calls) <= stuck_at or released.wait(60)
        advance(self, tokens)

    monkeypatch.setattr(Constraint, "advance", stick)
    replies = defaultdict(Reply)
    for item in (slow, other, request("free", STORY, max_new_tokens=100)):
        core.submit(item)
    for _ in drain(core, replies):
        if replies["free"].finish and replies["other"].finish and not released.is_set():
            assert replies["slow"].finish is None
            released.set()
    assert [replies["slow"], replies["other"]] == expected


def submit_choices(core, source, name, num_choices):
    first = constrained(f"{name}.0", source, max_new_tokens=2, temperature=1.0)
    choices = wire.Submit(first, [f"{name}.{choice}" for choice in range(1, num_choices)]).choices()
    core.submit(*choices, group="one client")
    return [choice.id for choice in choices]


def test_a_grammar_is_compiled_once_for_512_choices(monkeypatch):
    core = plain("cpu")
    compiled = watch(monkeypatch, grammar.Grammars, "compile")
    for prompt in range(4):
        submit_choices(core, SENTENCES, prompt, 128)
    replies = defaultdict(Reply)
    list(drain(core, replies))
    assert [reply.finish.reason for reply in replies.values()] == ["length"] * 512
    assert len(compiled) == 1


def test_a_backlog_of_grammars_delays_no_other_and_goes_with_its_client(monkeypatch):
    core = plain("cpu")
    released = threading.Event()
    compile_grammar = grammar.Grammars.compile
    compiled = []

    def compile_slowly(self, source):
        compiled.append(source)
        assert source == DIGITS or released.wait(60)
        return compile_grammar(self, source)

    monkeypatch.setattr(grammar.Grammars, "compile", compile_slowly)
    ids = [id for prompt in range(32) for id in submit_choices(core, forced_grammar([50 + prompt]), prompt, 16)]
    core.submit(constrained("small", DIGITS))
    replies = defaultdict(Reply)
    for _ in drain(core, replies):
        if replies["small"].finish:
            for id in ids:
                core.abort(id)
    released.set()
    assert replies["small"].finish.reason == "stop"
    submit_choices(core, DIGITS, "last", 1)  # Its turn comes after all that the client has asked for before.
    list(drain(core, replies))
    assert sorted(compiled) == sorted([forced_grammar([50]), DIGITS, DIGITS])


def test_a_lexer_that_another_choice_has_broken_fails_no_reply(monkeypatch):
    core = plain("cpu")
    asked = constrained(0, SENTENCES)
    expected = run_alone(core, [asked])
    check = grammar._check
    failures = [5]

    def overflow_once(matcher, num_tokens):
        if num_tokens in failures:
            failures.clear()
            raise grammar.LexerOverflow("lexer error")
        check(matcher, num_tokens)

    monkeypatch.setattr(grammar, "_check", overflow_once)
    assert run_alone(core, [asked]) == expected
    assert not failures
