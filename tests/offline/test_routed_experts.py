"""The experts that each position chose: against transformers, and the same however the position was computed."""

import random
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from lockstep.layers.routed_experts import ChoiceStream
from lockstep.layers.scratch import Scratch
from lockstep.ops.transfer import Fence
from lockstep.ops.types import Placement, Routing
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import RequestError, SettingsError
from lockstep.protocol.messages import LogprobQuery
from lockstep.protocol.step_plan import Run
from lockstep.runner.routed_experts import RoutedExperts
from lockstep.self_check.trial import drive
from lockstep.startup.declare import declare_models
from tests.engine.driving import Reply, golden, overlapping, poison, request, small, start
from tests.models.test_transformers import save_random_model
from tests.ops.checks import SINGLE, on
from tests.ops.conftest import inputs  # noqa: F401
from tests.ops.inputs import PADDING, Cache
from tests.ops.inputs import Run as RowRun
from tests.parallel.threads import ranks

KEPT = {"enable_return_routed_experts": True, "cpu_threads": 1}
slow = pytest.mark.slow


def asking(name, prompt, start=0, max_new_tokens=20):
    return replace(request(name, prompt, max_new_tokens=max_new_tokens), routed_experts_start=start)


def serve(core, requests):
    """For each request its reply and its experts; and counts of what happened to them on the way."""
    replies = {item.id: Reply() for item in requests}
    packed = {item.id: b"" for item in requests}
    seen = Counter()
    for update in drive(core, requests):
        replies[update.id].add(update)
        packed[update.id] += update.routed_experts
        seen.update(accepted=update.num_accepted, rejected=update.num_drafts - update.num_accepted)
        if update.finish:
            seen.update(cached=update.cached_tokens, preempted=update.num_retractions)
            seen.update(host=update.cached_host_tokens, disk=update.cached_storage_tokens)
    return [(replies[item.id], packed[item.id]) for item in requests], seen


def unpacked(core, packed):
    return np.frombuffer(packed, "<i2").reshape(-1, *core.info.routed_shape)


def workload(toy):
    story = max((case["input_ids"] for case in golden(toy)), key=len)
    noise = random.Random(0).choices(range(20, 200), k=60)
    return [asking(0, story[:150]), asking(1, story[1:40], start=17, max_new_tokens=60), asking(2, noise, start=60)]


@pytest.mark.parametrize(
    "layout",
    [{}, pytest.param({"tp_size": 2}, marks=slow), {"tp_size": 2, "ep_size": 2}],
    ids=["alone", "tp", "ep"],
)
def test_they_are_the_choices_of_transformers(layout, tmp_path):
    model = save_random_model("v3", tmp_path)
    prompt = list(range(5, 35))
    with ranks(tmp_path, dtype="float32", enable_return_routed_experts=True, **layout) as core:
        [(reply, packed)], _ = serve(core, [asking(0, prompt, max_new_tokens=6)])

    config = model.config
    expected = np.zeros((len(prompt) + 5, config.num_hidden_layers, config.num_experts_per_tok), int)
    for index, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts.register_forward_pre_hook(
                lambda _, given, index=index: np.copyto(expected[:, index], given[1].numpy())
            )
    with torch.inference_mode():
        model(torch.tensor([prompt + reply.tokens[:-1]]))
    assert not expected[:, 0].any() and expected[:, -1].any()  # A dense layer has zeros, as in SGLang.
    assert np.array_equal(np.sort(unpacked(core, packed)), np.sort(expected))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("toy", "algorithm"),
    [
        ("deepseek-v3", "NEXTN"),
        pytest.param("deepseek-v32", "NGRAM", marks=slow),
        pytest.param("deepseek-v4", "NEXTN", marks=slow),
        pytest.param("deepseek-v41", "DSPARK", marks=slow),
    ],
)
def test_speculation_chunks_overlap_and_preemption_change_none(toy, algorithm, device):
    num_new = 170 if "v4" in toy else 70  # Enough to outgrow the pool together.
    requests = workload(toy) + [asking(index, [index] * 100, max_new_tokens=num_new) for index in (30, 31, 32)]
    plain = start(toy, device=device, disable_radix_cache=True, **KEPT)
    expected, _ = serve(plain, requests)
    for item, (reply, packed) in zip(requests, expected, strict=True):
        assert len(unpacked(plain, packed)) == len(item.input_ids) + len(reply.tokens) - 1 - item.routed_experts_start

    with overlapping() if device == "cpu" else nullcontext():
        tight = {"max_total_tokens": 512 if "v4" in toy else 384, "chunked_prefill_size": 48, "max_running_requests": 4}
        core = start(toy, device=device, speculative_algorithm=algorithm, **tight, **KEPT)
    replies, seen = serve(core, requests)
    assert replies == expected
    assert seen["rejected"] and seen["preempted"]


@pytest.mark.parametrize(
    ("toy", "layout"),
    [
        ("deepseek-v3", {}),
        pytest.param("deepseek-v4", {"tp_size": 2, "ep_size": 2}, marks=slow),
        pytest.param("deepseek-v41", {}, marks=slow),
    ],
)
def test_every_tier_returns_them_though_the_first_request_did_not_ask(toy, layout, tmp_path):
    tiers = {
        "enable_hierarchical_cache": True,
        "hicache_storage_backend": "file",
        "hicache_storage_path": str(tmp_path),
    }
    prompt = random.Random(1).choices(range(20, 200), k=600 if "v4" in toy else 70)  # V4.1 could skip layers in it.
    requests = [asking(0, prompt, max_new_tokens=4)]

    def assert_hit(core, tier):
        replies, seen = serve(core, requests)
        assert replies == expected
        assert seen[tier] > len(prompt) // 2

    with ranks(toy, **layout) as core:
        [(without_flag, _)], _ = serve(core, [asking(0, prompt, None, 4)])
        with pytest.raises(RequestError, match="--enable-return-routed-experts"):
            core.submit(requests[0])
    with ranks(toy, enable_return_routed_experts=True, **layout, **tiers) as core:
        expected, _ = serve(core, [replace(requests[0], cache_salt="apart")])
        assert serve(core, [asking(0, prompt, None, 4)])[0] == [(without_flag, b"")]
        assert expected[0][0] == without_flag
        assert_hit(core, "cached")
        core.scheduler.ledger.tree.clear()
        poison(core)
        assert_hit(core, "host")
    with ranks(toy, enable_return_routed_experts=True, **layout, **tiers) as restarted:
        assert_hit(restarted, "disk")


@on(SINGLE)
@pytest.mark.parametrize("page_entries", [16, 3])
def test_each_back_end_logs_and_fetches_them(inputs, page_entries):  # noqa: F811
    """Over 384 experts, which bfloat16 could not number, on a rank that holds few of them, beside a padding row."""
    stream = ChoiceStream(width=12, float32=True, num_layers=3, moe_layers=(0, 2), num_chosen=6)
    cache = inputs.blank(Cache(12, dtype=torch.float32), 32, page_entries)
    rows = inputs.rows([RowRun(1, 14, 4), PADDING])
    logits = inputs.normal(2, len(rows), 384, dtype=torch.float32)
    routed = RoutedExperts(stream, cache, max_rows=3)
    log = routed.new_log(rows, Scratch(len(rows), inputs.device))
    for layer_logits in logits:
        log.add(inputs.ops, layer_logits, Routing(scoring="sigmoid", normalize=True, placement=Placement(8, 8, 1)))

    runs = [Run("", 1, LogprobQuery(), 4, routed_span=(14, 18))]
    fetched = routed.fetch(runs)
    Fence(inputs.device).wait()
    choices = np.frombuffer(fetched.by_run(runs)[0], "<i2").reshape(4, 3, 6)
    assert choices[:, [0, 2]].tolist() == logits[:, :4].topk(6).indices.transpose(0, 1).tolist()
    assert not choices[:, 1].any()


def test_a_dense_model_refuses_the_flag():
    settings = small("deepseek-v3", load_format="dummy", json_model_override_args={"first_k_dense_replace": 99}, **KEPT)
    with pytest.raises(SettingsError, match="no routed experts"):
        declare_models(settings, Layout())
