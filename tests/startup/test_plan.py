"""`lockstep plan` at full size, and its agreement with what start-up does."""

import json

import pytest

from lockstep.bench.memory import WorstStep, run_worst_step
from lockstep.bench.shapes import write_config
from lockstep.cli import main
from lockstep.protocol.errors import SettingsError
from lockstep.startup.memory.budget import MemoryBudget, parse_gpu_bytes
from lockstep.startup.memory.forecast import forecast
from lockstep.startup.memory.planner import plan_memory
from tests.engine.driving import small, start
from tests.startup.published import LINES, settings_of

GB = 10**9


@pytest.fixture
def plan(tmp_path, capsys):
    def run(shape, flags, status=0):
        assert main(["plan", str(write_config(shape, tmp_path)), *flags.split()]) == status
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in flags else output

    return run


@pytest.mark.parametrize(
    ("line", "weight_gb", "least_tokens"),
    [
        ("r1", 87, 500_000),
        ("v4-flash-dspark", 44, 15_000_000),
        ("v4-pro", 111, 500_000),
        ("v4-pro-defaults", 111, 2_000_000),
        pytest.param("r1-large-chunks", 87, 400_000, marks=pytest.mark.slow),
        pytest.param("v3.2", 88, 400_000, marks=pytest.mark.slow),
    ],
)
def test_the_published_lines_fit_on_an_h200(plan, line, weight_gb, least_tokens):
    shape, flags = LINES[line]
    report = plan(shape, f"{flags} --gpu h200 --json")
    assert report["weight_bytes"] == pytest.approx(weight_gb * GB, rel=0.03)
    assert report["cache_tokens"] >= least_tokens
    assert (report["num_host_experts"], report["max_running_requests"], report["suggestion"]) == (0, 256, None)
    parts = [size for key, size in report.items() if key.endswith("_bytes")]
    assert sum(parts) == 2 * report["peak_bytes"] + report["total_bytes"]
    assert report["peak_bytes"] < report["total_bytes"]


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("v4-flash-gguf", "--gpu h100"),
        ("v4-flash-gguf", "--gpu rtx-4090"),
        ("v2-lite", "--gpu 48GB"),
        ("v2-lite", "--gpu 48GB --enable-hierarchical-cache --hicache-size 500"),
        ("v2-lite", "--gpu 48GB --enable-hierarchical-cache --hicache-ratio 40"),
    ],
)
def test_a_plan_leaves_what_the_driver_was_seen_to_take(plan, shape, flags):
    """That was 1.5 GB, and a page table of 8 bytes for each pinned page of 4,096."""
    report = plan(shape, f"{flags} --json")
    pinned_bytes = report["host_expert_bytes"] + report.get("host_cache_bytes", 0)
    assert 1.5 * GB < report["total_bytes"] - report["peak_bytes"] - pinned_bytes / 512 < 2.2 * GB


def test_a_model_that_does_not_fit_gets_a_layout(plan):
    report = plan("v2-lite", "--gpu 16GB --cpu-offload-gb 0 --json", status=1)
    assert (report["fits"], report["cache_tokens"], report["suggestion"]) == (False, 0, "--tp 4")
    assert "the weights need 31." in report["error"]
    text = plan("v2-lite", "--gpu rtx-4090")
    assert "experts stay in host memory" in text
    assert "With --tp 2, all of it fits" in text


def test_several_nodes_are_planned_without_an_address(plan):
    assert plan("v2-lite", "--gpu 16GB --tp 16 --nnodes 2 --json")["num_host_experts"] == 0


def test_slots_stay_while_a_cache_fits_beside_them(plan):
    report = plan("v2-lite", "--gpu 34.5GB --json")
    assert (report["chunked_prefill_size"], report["max_running_requests"]) == (2048, 32)
    assert report["cache_bytes"] < report["workspace_bytes"] + report["scratch_bytes"] + report["temporary_bytes"]


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--gpu 32GB --cpu-offload-gb 0", "To make room, raise or drop --cpu-offload-gb, or use more GPUs"),
        ("--gpu h100 --mem-fraction-static 0.01", "To make room, raise --mem-fraction-static, or use more GPUs"),
        ("--gpu h100 --max-total-tokens 100M", "To make room, lower --max-total-tokens, or use more GPUs"),
    ],
)
def test_a_failure_names_the_flags_that_can_help(plan, flags, remedy):
    assert remedy in plan("v2-lite", f"{flags} --json", status=1)["error"]


def test_chunks_and_slots_give_way_before_experts_do(tmp_path):
    roomy = forecast(settings_of("v2-lite", "", tmp_path), parse_gpu_bytes("h100"))
    plans = []
    for free_bytes in [*range(44 * GB, 37 * GB, -GB), *range(37 * GB, 33 * GB, -GB // 8)]:
        budget = MemoryBudget(total_bytes=free_bytes, free_bytes=free_bytes, host_bytes=100 * GB, is_dedicated=True)
        plans.append(plan_memory(roomy.models, roomy.plan.cache, budget))
        assert plans[-1].spare_bytes >= 0
        assert plans[-1].cache_tokens >= 16_384
    sizes = [(plan.limits.chunk_tokens, plan.limits.num_slots) for plan in plans if not plan.experts.total_on_host]
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-1][0]) == ((8192, 256), 512)
    assert sizes[-1][1] <= 32
    assert plans[-1].experts.total_on_host


@pytest.mark.parametrize(
    ("text", "gibibytes"), [("48", 48), ("48GB", 48), ("23.5 GiB", 23.5), ("24576MiB", 24), ("RTX 4090", 24_080 / 1024)]
)
def test_a_gpu_is_a_name_or_a_size(text, gibibytes):
    assert parse_gpu_bytes(text) == gibibytes * 2**30


@pytest.mark.parametrize("text", ["h300", "0", "-8GB", "", "80000000000"])
def test_anything_else_is_refused(text):
    with pytest.raises(SettingsError, match="--gpu takes h100, h200"):
        parse_gpu_bytes(text)


@pytest.mark.parametrize(("toy", "algorithm"), [("deepseek-v32", "NEXTN"), ("deepseek-v4-dspark", "DSPARK")])
def test_an_engine_takes_what_was_planned_in_its_worst_step(toy, algorithm):
    flags = {"speculative_algorithm": algorithm, "speculative_num_steps": 3, "chunked_prefill_size": 96}
    planned, core = forecast(small(toy, **flags), None).plan, start(toy, **flags)
    assert run_worst_step(core) == WorstStep(prompt_rows=96, num_verifying=15, depth=3)
    assert core.runner.buffer_bytes == planned.steps.scratch_bytes
    assert (core.info.weight_bytes, core.info.cache_bytes) == (planned.weight_bytes, planned.cache_bytes)
    storages = {part.untyped_storage() for cache in core.runner.caches.streams.values() for part in cache.parts}
    assert sum(storage.nbytes() for storage in storages) == planned.cache_bytes
