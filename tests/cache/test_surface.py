"""The tiers as an operator meets them: flags, `lockstep plan`, the benchmark, routes and metrics."""

import json

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lockstep.bench.shapes import write_config
from lockstep.cli import main
from lockstep.cluster.joining import Hello
from lockstep.protocol.errors import CapacityError, SettingsError
from lockstep.protocol.settings import Settings
from tests.engine.driving import small, start
from tests.parallel.servers import ask, logprobs, ready
from tests.parallel.test_nodes import namespaces, nodes  # noqa: F401
from tests.server.process import CHECKED, NEXTN, V3, V4, Server

HOST = {"enable_hierarchical_cache": True}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (HOST | {"hicache_ratio": 0}, "--hicache-ratio must be above 0"),
        (HOST | {"hicache_ratio": float("nan")}, "--hicache-ratio must be above 0"),
        (HOST | {"hicache_size": -1}, "--hicache-size must be from 0"),
        (HOST | {"disable_radix_cache": True}, "drop --disable-radix-cache"),
        (HOST | {"hicache_storage_backend": "mooncake"}, "only file is"),
        (HOST | {"hicache_storage_path": "/cache"}, "needs --hicache-storage-backend file"),
        ({"hicache_storage_backend": "file"}, "needs --enable-hierarchical-cache"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_name(settings, message):
    with pytest.raises(SettingsError, match=message):
        small("deepseek-v3", **settings)


def test_a_host_that_lacks_the_memory_is_refused_by_the_plan_and_the_start(capsys):
    assert main(["plan", V3, "--device", "cpu", "--enable-hierarchical-cache", "--hicache-size", "900000"]) == 1
    assert "host tier needs 900000.00 GB on each node" in capsys.readouterr().out
    with pytest.raises(CapacityError, match="lower --hicache-size"):
        start("deepseek-v3", **HOST, hicache_size=900000)


@pytest.mark.slow
def test_the_plan_has_one_host_tier_for_a_nodes_ranks(tmp_path, capsys):
    def plan(*flags):
        model = str(write_config("v4-flash", tmp_path))
        assert main(["plan", model, "--tp", "4", "--gpu", "h200", "--json", "--enable-hierarchical-cache", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    report = plan()
    assert report["host_cache_bytes"] == 2 * report["cache_bytes"]
    assert report["host_cache_tokens"] >= 2 * report["cache_tokens"]
    assert plan("--hicache-size", "30")["host_cache_bytes"] == pytest.approx(30e9, rel=1e-4)


def test_the_benchmark_times_every_tier(tmp_path, capsys):
    flags = ["--hicache-storage-backend", "file", "--hicache-storage-path", str(tmp_path), "--skip-self-check"]
    assert (
        main(["bench", "cache", "--model", V4, "--device", "cpu", "--prompt-tokens", "300", "--rounds", "1", *flags])
        == 0
    )
    rows = [line.split()[1:3] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [["computed", "0"], ["device", "256"], ["host", "256"], ["disk", "256"]]


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {
        (sample.name.removeprefix("sglang:"), sample.labels.get("cache_source")): sample.value for sample in samples
    }


def test_a_server_tells_where_each_hit_came_from(tmp_path):
    flags = (V3, *CHECKED, *NEXTN, "--enable-metrics", "--max-total-tokens", "128", "--enable-hierarchical-cache")
    flags += ("--hicache-ratio", "8", "--hicache-storage-backend", "file", "--hicache-storage-path", str(tmp_path))

    def hits(first_token=20, **body):
        prompt = list(range(first_token, first_token + 100))
        reply = server.post("/generate", input_ids=prompt, sampling_params={"max_new_tokens": 1}, **body)
        return {tier: count for tier, count in reply["meta_info"]["cached_tokens_details"].items() if count}

    with Server(*flags) as server:
        server.ready()
        assert hits() == {}
        assert hits() == {"device": 96}
        assert hits(cache_salt="tenant") == hits(21) == {}
        assert hits() == {"host": 96}
        assert server.http.post("/flush_cache").status_code == 200
        assert metrics(server)["hicache_host_used_tokens", None] == 0
        assert hits() == {"storage": 96}
        seen = metrics(server)
        assert [seen["cached_tokens_total", tier] for tier in ("device", "host", "storage")] == [96, 96, 96]
        assert (seen["load_back_tokens_total", None], seen["prefetched_tokens_total", None]) == (192, 96)

        body = {"prompt": list(range(20, 120)), "max_tokens": 1, "return_cached_tokens_details": True}
        details = server.post("/v1/completions", **body)["sglext"]
        assert details == {"cached_tokens_details": {"device": 96, "host": 0, "storage": 0}}

        assert server.http.post("/flush_cache").status_code == 200
        assert server.http.post("/hicache/storage-backend/clear").status_code == 200
        assert not list(tmp_path.rglob("*.page"))
        assert hits() == {}
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert len(list(tmp_path.rglob("*.page"))) == 6
        assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("shares_folder", [False, True])
def test_two_nodes_keep_their_pages_over_a_restart(namespaces, tmp_path, shares_folder):  # noqa: F811
    """Each node has two ranks, which share its host memory."""
    flags = ("--tp", "4", "--enable-hierarchical-cache", "--hicache-storage-backend", "file")
    flags += ("--hicache-storage-path", str(tmp_path / "first"))
    second_only = () if shares_folder else ("--hicache-storage-path", str(tmp_path / "second"))
    replies = []
    for _ in range(2):
        with nodes(namespaces, *flags, second_only=second_only) as (first, second):
            replies += ask(ready(first), [{"input_ids": list(range(20, 120)), "output_ids": range(8)}])
            first.process.terminate()
            assert [node.process.wait(60) for node in (first, second)] == [0, 0]
    assert [reply["meta_info"]["cached_tokens_details"]["storage"] for reply in replies] == [0, 96]
    assert logprobs(replies[0]) == logprobs(replies[1])
    assert len(list(tmp_path.rglob("*.page"))) == (6 if shares_folder else 12)


def test_settings_reach_the_worker_as_other_nodes_spell_them():
    """A whole number as the default of a float would come out as another value in JSON."""
    settings = small("deepseek-v3", **HOST)
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(settings), type=Settings)
    assert Hello.of(1, received) == Hello.of(1, settings)
