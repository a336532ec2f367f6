"""DP attention gives the bits and the fingerprint of one DP rank by itself, whatever the others are doing."""

from contextlib import nullcontext
from functools import cache

import pytest
from msgspec.structs import replace

from lockstep.parallel import exchange
from lockstep.protocol import rollouts, wire
from lockstep.protocol.errors import RequestError, SettingsError
from lockstep.protocol.messages import LogprobQuery
from lockstep.self_check.trial import drive
from tests.cache.test_engine import disk, probe, prompts_for, serve, text
from tests.engine.driving import TOYS, Reply, golden, overlapping, poison, request, run, small, start
from tests.engine.test_masks import budgeted_requests, lose_masks_at_random
from tests.parallel.threads import ranks
from tests.updates.checkpoints import save, tensors_of, trained
from tests.updates.driving import driven, fresh, probes

slow = pytest.mark.slow
BALANCED = {"enable_eplb": True, "ep_num_redundant_experts": 4, "eplb_rebalance_num_iterations": 3}
STANDALONE = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(TOYS / "deepseek-v3")}


def dp(size, **settings):
    return {"tp_size": size, "attn_dp_size": size} | settings


def traffic(toy):
    """Short and long prompts, greedy and sampled, with logprobs of every kind."""
    longest = max((case["input_ids"] for case in golden(toy)), key=len)
    return [
        request(
            f"{length} tokens",
            longest[index : index + length],
            logprobs=LogprobQuery(prompt_start=0 if index % 3 == 0 else None, num_top=2),
            max_new_tokens=6,
            temperature=index % 2,
            seed=index,
        )
        for index, length in enumerate([40, 1, 290, 17, 3, 130, 9])
    ]


@cache
def on_one_rank(toy):
    core = start(toy)
    return run(core, traffic(toy)), core.info.fingerprint


def routed(requests, dp_ranks):
    return [replace(item, routed_dp_rank=dp_rank) for item, dp_rank in zip(requests, dp_ranks, strict=True)]


def ranks_that_serve(core, requests):
    ends = {update.id: update for update in drive(core, requests) if update.finish}
    return [ends[item.id].dp_rank for item in requests]


def case(toy, size, drafter, *marks, ahead=False, **settings):
    settings = dp(size, speculative_algorithm=drafter) | settings
    name = "-".join([toy, str(size), drafter, *["ahead"] * ahead, *["balanced"] * ("enable_eplb" in settings)])
    return pytest.param(toy, settings, ahead, marks=marks, id=name)


@pytest.mark.parametrize(
    ("toy", "settings", "ahead"),
    [
        case("deepseek-v3", 2, "NEXTN", ahead=True, speculative_adaptive=True, **BALANCED),
        case("deepseek-v3", 8, "NGRAM", slow, ep_size=8, **BALANCED),
        case("deepseek-v32", 2, "NEXTN", slow, speculative_adaptive=True, skip_self_check=False),
        case("deepseek-v4", 2, "STANDALONE", slow, speculative_num_steps=2, **STANDALONE),
        case("deepseek-v4-dspark", 4, "DSPARK", slow, ahead=True, **BALANCED),
        case("deepseek-v41", 3, "DSPARK", slow, ahead=True, **BALANCED),
    ],
)
def test_every_reply_equals_a_single_ranks(toy, settings, ahead):
    expected, fingerprint = on_one_rank(toy)
    requests = traffic(toy)
    size = settings["attn_dp_size"]
    sizes = {"max_running_requests": 4 * size, "chunked_prefill_size": 96 * size}
    with overlapping() if ahead else nullcontext(), ranks(toy, **settings | sizes) as core:
        assert core.info.fingerprint == fingerprint
        replies = run(core, requests, arrivals=[0, 0, 2, 2, 3, 5, 9])  # So prefill runs beside decoding.
        assert replies == expected
        assert sum(reply.num_drafts for reply in replies) > 0

        # The last rank has nearly all the load, most ranks have none, and every request has a depth of its own.
        assert core.flush_cache()
        depth = core.info.settings.speculative_num_steps
        skewed = routed(requests, [size - 1] * 6 + [0])
        assert run(core, [replace(item, depth=index % (depth + 1)) for index, item in enumerate(skewed)]) == expected
        if settings.get("enable_eplb"):
            assert core.runner.balancer.num_moves > 0


@slow
@pytest.mark.parametrize(
    ("toy", "layout", "alone"),
    [
        ("deepseek-v3", {"tp_size": 4}, {"tp_size": 2}),
        (
            "deepseek-v41",
            {"tp_size": 4, "ep_size": 4, "attn_cp_size": 2},
            {"tp_size": 2, "ep_size": 2, "attn_cp_size": 2},
        ),
    ],
)
def test_dp_ranks_of_several_ranks_give_the_bits_of_one_of_them(toy, layout, alone):
    requests = traffic(toy)[:3]
    with ranks(toy, **alone) as core:
        expected = run(core, requests)
        fingerprint = core.info.fingerprint
    with ranks(toy, **layout, attn_dp_size=2, speculative_algorithm="AUTO", **BALANCED) as core:
        assert run(core, requests) == expected
        assert core.info.fingerprint == fingerprint != on_one_rank(toy)[1]


@slow
@pytest.mark.parametrize("name", ["qwen3-moe", "llama"])
def test_other_families_give_a_single_ranks_bits(name, tmp_path):
    from tests.models.test_transformers import save_random_model  # Importing transformers takes seconds.

    save_random_model(name, tmp_path)
    requests = [request(index, text(index, 5 + 20 * index), max_new_tokens=6) for index in range(3)]
    with ranks(tmp_path, **dp(2, **BALANCED)) as core:
        assert run(core, requests) == run(start(tmp_path), requests)


@slow
@pytest.mark.parametrize(
    ("model", "settings"), [("gguf/deepseek-v32-Q8_0.gguf", {}), ("deepseek-v4", {"integer_experts": True})]
)
def test_experts_in_block_types_move_too(model, settings):
    requests = traffic("deepseek-v3")[:2]
    with ranks(model, **dp(2, **BALANCED), **settings) as core:
        alone = start(model, **settings)
        assert run(core, requests) == run(alone, requests)
        assert core.info.fingerprint == alone.info.fingerprint
        assert core.runner.balancer.num_moves > 0


def test_messages_of_fixed_size_as_in_a_cuda_graph_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(exchange, "needs_fixed_sizes", lambda tensor: True)
    with ranks("deepseek-v3", **dp(2)) as core:
        assert run(core, traffic("deepseek-v3")[:2]) == on_one_rank("deepseek-v3")[0][:2]


@slow
def test_aborts_and_preemption_leave_the_other_replies_alone():
    toy = "deepseek-v3"
    requests = [request(index, text(index, 20), max_new_tokens=40) for index in range(6)]
    expected = run(start(toy), requests)
    replies = {item.id: Reply() for item in requests}
    with overlapping(), ranks(toy, **dp(2, speculative_algorithm="NEXTN", max_total_tokens=128)) as core:
        for number, update in enumerate(drive(core, routed(requests, [0, 1, 1, 1, 1, 1]))):
            replies[update.id].add(update)
            if number == 8:  # DP rank 0 is idle from here on.
                core.abort("0")
                core.abort("1")
        assert [stats.used_tokens for stats in core.stats().dp_ranks] == [0, 0]
        assert core.stats().num_preemptions > 0
    replies = list(replies.values())
    assert replies[2:] == expected[2:]
    for reply, whole in zip(replies[:2], expected, strict=False):
        assert reply.finish.reason == "abort"
        assert reply.output == whole.output[: len(reply.output)]


@slow
def test_grammars_and_budgets_hold_on_every_dp_rank(monkeypatch):
    requests = budgeted_requests()[-7:]
    expected = run(start("deepseek-v3"), requests)
    with overlapping(), ranks("deepseek-v3", **dp(2, speculative_algorithm="NEXTN")) as core:
        assert run(core, requests) == expected
        lose_masks_at_random(monkeypatch)
        assert run(core, routed(requests[-4:], [1, 0, 1, 1])) == expected[-4:]


@slow
def test_every_dp_rank_returns_routed_experts():
    def experts_of(core):
        packed = dict.fromkeys("01", b"")
        for update in drive(core, [replace(item, routed_experts_start=0) for item in requests]):
            packed[update.id] += update.routed_experts
        return packed

    requests = [request(index, text(index, 12), max_new_tokens=4) for index in range(2)]
    expected = experts_of(start("deepseek-v3", enable_return_routed_experts=True))
    with ranks("deepseek-v3", **dp(2, enable_return_routed_experts=True)) as core:
        assert experts_of(core) == expected
    assert all(expected.values())


def test_a_request_goes_to_its_prefix_unless_that_rank_is_overloaded():
    prompts = [text(index, 70) for index in range(2)]

    def follow_ups(prompt, count):
        return [request(index, prompt + text(index + 9, 3), max_new_tokens=1) for index in range(count)]

    with ranks("deepseek-v3", **dp(2)) as core:
        homes = [ranks_that_serve(core, follow_ups(prompt, 1))[0] for prompt in prompts]
        assert homes == [0, 1]  # Idle ranks take turns.
        assert ranks_that_serve(core, follow_ups(prompts[1], 3)) == [1, 1, 1]
        assert ranks_that_serve(core, follow_ups(prompts[0], 6)) == [0, 0, 0, 0, 1, 0]
        assert ranks_that_serve(core, routed(follow_ups(prompts[1], 1), [0])) == [0]
        with pytest.raises(RequestError, match=r"routed_dp_rank must be in \[0, 1\], not 2"):
            core.submit(*routed(follow_ups(prompts[1], 1), [2]))


@slow
@pytest.mark.parametrize("tp_size", [2, 4])
def test_each_dp_rank_has_its_own_host_tier_and_they_share_the_disk(tmp_path, tp_size):
    toy = "deepseek-v4"
    requests = [probe(index, prompt) for index, prompt in enumerate(prompts_for(toy))]
    settings = {"tp_size": tp_size, "attn_dp_size": 2, "speculative_algorithm": "NEXTN"} | disk(tmp_path)
    with ranks(toy, **settings) as core:
        computed, _ = serve(core, routed(requests, [1, 0]))
        for scheduler in core.scheduler._schedulers:
            scheduler.ledger.tree.clear()
        poison(core)
        assert serve(core, requests) == (computed, {"host": 384})
        assert core.flush_cache()
        assert serve(core, routed(requests, [0, 1])) == (computed, {"disk": 384})
        assert core.stats().tiers.read_tokens >= 384


@slow
def test_weights_are_updated_and_requests_paused_after_experts_have_moved(tmp_path):
    first = TOYS / "deepseek-v3"
    second = save(trained(tensors_of(first)), first, tmp_path / "second")
    drafter = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 2}
    with driven(first, **dp(2, **BALANCED, **drafter)) as engine:
        balancer = engine.core.runner.balancer
        before = engine.behaviour()
        assert before == fresh(first, **drafter)
        assert balancer.num_moves > 0
        engine.perform(rollouts.UpdateFromDisk(str(second)))
        assert engine.behaviour() == fresh(second, **drafter)

        engine.connect()
        engine.perform(rollouts.BeginUpdate())
        engine.send_all(tensors_of(first))
        engine.perform(rollouts.EndUpdate())
        requests = routed(probes("paused"), [0, 1])
        engine.submit(*requests)
        engine.advance_until(lambda: all(engine.replies[item.id].output for item in requests))
        engine.perform(rollouts.Pause(retract=True), wire.FlushCache(), rollouts.Continue())
        assert engine.finish(*requests) == before[0]
        assert all(engine.replies[item.id].num_retractions for item in requests)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp_size": 4, "attn_dp_size": 3}, "--attn-dp-size 3 must divide --tp-size 4"),
        (dp(4, attn_cp_size=2), "--attn-cp-size 2 times --attn-dp-size 4 must divide --tp-size 4"),
        ({"tp_size": 2, "enable_eplb": True}, "--enable-eplb needs --attn-dp-size"),
        (dp(2, ep_num_redundant_experts=-1), "--ep-num-redundant-experts cannot be -1"),
        (dp(2, cpu_offload_gb=1), "drop --cpu-offload-gb"),
    ],
)
def test_flags_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        small("deepseek-v3", **settings)
