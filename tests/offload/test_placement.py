"""How many experts go to the host, and what is said when they cannot."""

import math
from dataclasses import replace

import psutil
import pytest
import torch

from lockstep.experts.pinned import pinned
from lockstep.experts.placement import ExpertPlacement
from lockstep.protocol.errors import CapacityError, SettingsError
from lockstep.startup.memory.budget import MemoryBudget
from lockstep.system.memory import Memory, host_memory
from tests.engine.driving import golden, request, run, start

MB = 10**6
GB = 10**9
V4_FLASH = ExpertPlacement([256] * 43, [13_369_344] * 43)


def saving(placement, num_bytes):
    return placement.fewest(lambda other: other.saved_bytes >= placement.saved_bytes + num_bytes)


def test_the_fewest_experts_that_save_enough_go_to_the_host():
    placement = saving(V4_FLASH, 80 * GB)
    assert replace(placement, total_on_host=placement.total_on_host - 1).saved_bytes < 80 * GB <= placement.saved_bytes
    assert set(placement.num_on_host) == {144, 145}
    assert sum(placement.num_on_host) == placement.total_on_host
    assert placement.host_bytes - placement.saved_bytes == (145 * 1.25 + 32) * 13_369_344  # Staging and spare cells.


def test_integer_experts_stage_a_whole_layer_ahead_where_the_card_can_afford_it():
    integer = replace(V4_FLASH, term_bytes=1)
    assert integer.with_host_bytes(43 * 150 * 13_369_344).buffer_bytes == 2 * 150 * 13_369_344
    assert integer.with_host_bytes(43 * 240 * 13_369_344).buffer_bytes == 1.25 * 240 * 13_369_344


def test_a_small_host_takes_what_it_can_if_that_is_enough(card):
    assert V4_FLASH.within_host_bytes(82 * GB).total_on_host == 82 * GB // 13_369_344
    assert V4_FLASH.within_host_bytes(200 * GB).num_on_host == [256] * 43
    assert saving(V4_FLASH, 79 * GB).host_bytes == pytest.approx(81.85 * GB, abs=0.05 * GB)
    with pytest.raises(CapacityError, match=r"0\.0\d GB of each rank's experts must stay.* has 0\.01 GB.*cgroup"):
        card(30 * MB, 13 * MB)


def test_layers_of_unlike_sizes_give_the_same_share():
    assert ExpertPlacement([256, 64, 8], [1 << 20, 1 << 10, 1 << 10], 164).num_on_host == [128, 32, 4]
    assert ExpertPlacement([256, 64, 8], [1 << 20, 1 << 10, 1 << 10], 328).num_on_host == [256, 64, 8]


def test_the_flag_is_met_in_whole_experts(card):
    assert V4_FLASH.with_host_bytes(2**30).total_on_host == 81
    assert V4_FLASH.with_host_bytes(1000 * GB).num_on_host == [256] * 43
    with pytest.raises(CapacityError, match=r"--cpu-offload-gb takes 0\.03 GB, but the host has 0\.02 GB"):
        card(GB, 20 * MB, cpu_offload_gb=30 * MB / 2**30)


@pytest.fixture
def card(monkeypatch):
    """Starts the toy V3 on the CPU as if on a GPU of some size. It has 40 MB of experts, and its drafter 13 MB.

    Other weights, the steps and a cache of 1,024 tokens take 6 MB.
    """

    def on(device_bytes, host_bytes=GB, **settings):
        budget = MemoryBudget(
            total_bytes=device_bytes, free_bytes=device_bytes, host_bytes=host_bytes, is_dedicated=True
        )
        monkeypatch.setattr(MemoryBudget, "measure", lambda *_: budget)
        monkeypatch.setattr("lockstep.startup.memory.budget._MARGIN_BYTES", 0)  # A toy card has no driver.
        changes = {"moe_intermediate_size": 512, "n_routed_experts": 64}
        small = {"max_total_tokens": 1024, "chunked_prefill_size": 64, "max_running_requests": 2}
        return start("deepseek-v3", load_format="dummy", json_model_override_args=changes, **small | settings)

    return on


def test_placement_needs_no_flag(card):
    requests = [request(0, golden("deepseek-v3")[0]["input_ids"], max_new_tokens=8)]
    roomy = card(60 * MB)
    tight = card(30 * MB)
    assert roomy.stats().offload is None
    assert tight.info.settings.max_total_tokens == 1024
    assert 25 * MB < tight.info.weight_bytes + tight.info.cache_bytes < 30 * MB
    assert tight.info.settings.cpu_offload_gb * 2**30 == tight.stats().offload.host_bytes
    assert tight.info.fingerprint == roomy.info.fingerprint
    assert run(tight, requests) == run(roomy, requests)


def test_other_layers_share_what_the_hosts_own_layers_leave():
    placement = V4_FLASH.with_host_layers(3)
    assert placement.num_on_host == [256] * 3 + [0] * 40
    assert placement.with_host_bytes(0) == placement
    assert saving(placement, 400 * 13_369_344).num_on_host == [256] * 3 + [10] * 40
    assert V4_FLASH.with_host_layers(43).num_on_host == [256] * 43


def test_experts_make_way_for_the_cache_that_is_asked_for(card):
    assert card(48 * MB).stats().offload is None
    assert card(48 * MB, max_total_tokens=10_000).stats().offload.host_bytes > 5 * MB
    limited = card(100 * MB, mem_fraction_static=0.3).info
    assert 25 * MB < limited.weight_bytes + limited.cache_bytes <= 30 * MB


@pytest.mark.parametrize(
    ("device_bytes", "host_bytes", "settings", "expected"),
    [
        (70 * MB, GB, {}, ("NEXTN", False)),
        (50 * MB, GB, {}, ("NGRAM", False)),
        (50 * MB, GB, {"cpu_offload_gb": 0.02}, ("NEXTN", True)),
        (36 * MB, GB, {}, ("NEXTN", True)),
        (36 * MB, 28 * MB, {}, ("NGRAM", True)),
    ],
)
def test_auto_keeps_a_drafter_that_fits_beside_the_hosts_experts(card, device_bytes, host_bytes, settings, expected):
    core = card(device_bytes, host_bytes, speculative_algorithm="AUTO", **settings)
    assert (core.info.settings.speculative_algorithm, bool(core.stats().offload)) == expected


@pytest.mark.parametrize(
    ("device_bytes", "host_bytes", "settings", "message"),
    [
        (20 * MB, 10 * MB, {}, r"the weights need 0\.04 GB.*the host has 0\.01 GB"),
        (30 * MB, 12 * MB, {}, "to leave room for a cache.*the host has"),
        (30 * MB, GB, {"max_total_tokens": 10**6}, "missing even with every expert in host memory"),
        (MB // 2, GB, {}, r"only the 0\.04 GB of routed experts can stay"),
        (30 * MB, GB, {"cpu_offload_gb": 0}, "--cpu-offload-gb 0 keeps experts off the host"),
        (20 * MB, GB, {"cpu_offload_gb": 0.01}, r"--cpu-offload-gb puts only 0\.01 GB"),
    ],
)
def test_too_little_memory(card, device_bytes, host_bytes, settings, message):
    with pytest.raises(CapacityError, match=message):
        card(device_bytes, host_bytes, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"cpu_offload_gb": size}, "must be 0 or more") for size in (-1, math.nan, math.inf)),
        ({"cpu_offload_gb": 1, "kernel_backend": "reference"}, "drop --kernel-backend reference"),
        ({"cpu_offload_gb": 1, "json_model_override_args": {"num_hidden_layers": 1}}, "this model has none"),
    ],
)
def test_bad_flags(settings, message):
    with pytest.raises(SettingsError, match=message):
        start("deepseek-v3", **settings)


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/\n", {"memory.max": "9000", "memory.stat": "anon 900\nfile 5000\nshmem 100\n"}),
        ("0::/a/b\n", {"a/b/memory.max": "max", "a/memory.max": "9000", "a/memory.stat": "anon 1000\n"}),
        ("3:cpu:/\n2:memory:/x\n", {"memory/memory.limit_in_bytes": "9000", "memory/memory.stat": "total_rss 1000\n"}),
    ],
    ids=["container", "parent", "version 1"],
)
def test_a_cgroup_bounds_the_hosts_memory(tmp_path, listing, files):
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == Memory(8000, 9000)
    assert host_memory(tmp_path / "none").total_bytes == psutil.virtual_memory().total


@pytest.mark.gpu
def test_pinned_memory_is_not_rounded_up_and_is_given_back():
    device = torch.device("cuda", 0)
    process = psutil.Process()
    size = 2**29 + 2**22
    assert pinned(4096, device).is_pinned()
    before = process.memory_info().rss
    cells = pinned(size, device)
    assert process.memory_info().rss - before == pytest.approx(size, rel=0.05)
    del cells
    assert process.memory_info().rss - before < size / 20
