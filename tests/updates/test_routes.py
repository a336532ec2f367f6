"""The calls of slime and miles, replayed over HTTP, and the same through `Engine`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.responses import Response

from lockstep import Engine, SamplingParams
from lockstep.protocol.errors import CheckpointError, RequestError
from lockstep.server.access import TRAINER_PATHS, KeyCheck
from lockstep.server.routes.sglang import rollouts
from lockstep.server.routes.sglang.protocol import SGLANG
from lockstep.server.service import ServerSettings
from tests.engine.driving import TOYS
from tests.server.process import CODE, ENDLESS, NEXTN, SMALL, Server, wait_for
from tests.updates.checkpoints import save, tensors_of, trained
from tests.updates.trainer import Trainer

FIRST = TOYS / "deepseek-v3"
SHORT = {"max_new_tokens": 6}
WATCHDOG_SECONDS = 8


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return save(trained(tensors_of(FIRST)), FIRST, tmp_path_factory.mktemp("second"))


@pytest.fixture(scope="module")
def server():
    with Server(str(FIRST), *SMALL, *NEXTN, "--weight-version", "0") as running:
        yield running.ready()


def behaviour(server):
    reply = server.generate(CODE, SHORT, return_logprob=True)
    return reply["meta_info"]["output_token_logprobs"], reply["meta_info"]["system_fingerprint"]


def connect(server, num_ranks=1):
    trainer = Trainer(num_ranks)
    address = {"master_address": "127.0.0.1", "master_port": trainer.port}
    group = {"rank_offset": 1, "world_size": trainer.world_size, "group_name": trainer.name, "backend": "gloo"}
    server.post("/init_weights_update_group", **address, **group)
    return trainer


def describe(trainer, tensors):
    return {
        "names": list(tensors),
        "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
        "group_name": trainer.name,
    }


def broadcast(server, trainer, tensors, **fields):
    """The experts come last, in a bucket of their own."""
    for are_experts in (False, True):
        bucket = {name: tensor for name, tensor in tensors.items() if (".experts." in name) == are_experts}
        trainer.send(bucket.values())
        server.post("/update_weights_from_distributed", **describe(trainer, bucket), flush_cache=False, **fields)


def test_the_calls_of_slime_and_of_miles(server, second):
    before = behaviour(server)
    trainer = connect(server)

    with ThreadPoolExecutor() as threads:
        aborted = threads.submit(server.generate, CODE, ENDLESS)
        wait_for(lambda: server.state()["num_running"])
        server.post("/pause_generation")
        assert aborted.result()["meta_info"]["finish_reason"]["type"] == "abort"
        held = threads.submit(server.post, "/v1/completions", prompt=CODE, max_tokens=2)
        wait_for(lambda: server.state()["num_waiting"])
        assert server.http.get("/flush_cache").status_code == server.http.get("/health_generate").status_code == 200
        broadcast(server, trainer, tensors_of(second), weight_version="1")
        server.post("/continue_generation")
    after = behaviour(server)
    assert after[0] != before[0]
    assert (held.result()["metadata"], held.result()["system_fingerprint"]) == ({"weight_version": "1"}, after[1])
    assert server.http.get("/get_weight_version").json()["weight_version"] == "1"

    server.post("/pause_generation", mode="retract")
    server.post("/begin_weight_update", selector="all", sync_base=True)
    broadcast(server, trainer, tensors_of(FIRST))
    server.post("/end_weight_update", expected_lora_checksums=None)
    server.post("/update_weight_version", new_version="2", abort_all_requests=False)
    server.post("/continue_generation")
    server.post("/destroy_weights_update_group", group_name=trainer.name)
    trainer.die()
    assert behaviour(server) == before

    server.post("/update_weights_from_disk", model_path=str(second))
    assert behaviour(server) == after
    assert server.http.get("/model_info").json().items() >= {"model_path": str(second), "weight_version": "2"}.items()


def test_a_reply_that_two_weights_made_says_so(server, second):
    server.post("/update_weights_from_disk", model_path=str(FIRST), weight_version="old")
    events = server.events("/generate", text=CODE, sampling_params=ENDLESS, rid="long")
    next(events)
    server.post("/pause_generation", mode="in_place")
    server.post("/update_weights_from_disk", model_path=str(second), weight_version="new")
    server.post("/continue_generation")
    meta = next(event["meta_info"] for event in events if event["meta_info"]["weight_version"] == "new")
    events.close()
    old, new = meta["weight_versions"]
    assert (old["version"], old["start"], new["version"], new["end"]) == ("old", 0, "new", meta["completion_tokens"])
    assert old["end"] == new["start"] > 0
    fingerprint = behaviour(server)[1]
    assert meta["system_fingerprint"] == f"{fingerprint}+mixed"
    hello = [{"role": "user", "content": "Hello"}]
    message = server.post("/v1/messages", messages=hello, max_tokens=2)
    response = server.post("/v1/responses", input=hello, max_output_tokens=2)
    for reply in (message, response):
        assert (reply["weight_version"], reply["system_fingerprint"]) == ("new", fingerprint)


def test_damaged_weights_and_released_memory_get_503(server):
    def statuses():
        generation = server.http.post("/generate", json={"text": CODE, "sampling_params": SHORT})
        return generation.status_code, server.http.get("/health_generate").status_code

    server.http.post("/release_memory_occupation").raise_for_status()
    assert statuses() == (503, 200)
    server.post("/resume_memory_occupation", tags=None)
    assert statuses() == (200, 200)

    trainer = connect(server)
    norm = {"model.norm.weight": tensors_of(FIRST)["model.norm.weight"] * 2}
    trainer.send(norm.values())
    server.post("/update_weights_from_distributed", **describe(trainer, norm))
    trainer.die()
    wait_for(lambda: server.http.get("/health").status_code == 503)
    assert statuses() == (503, 503)
    server.post("/update_weights_from_disk", model_path=str(FIRST))
    assert statuses() == (200, 200)


JOIN = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["x"]}, "pickles"),
        ("/update_weights_from_disk", {"model_path": str(TOYS / "deepseek-v4")}, "model_type"),
        ("/update_weights_from_disk", {"model_path": str(FIRST), "load_format": "pt"}, "load_format"),
        ("/update_weights_from_distributed", {"names": ["a"], "dtypes": [], "shapes": []}, "equally long"),
        ("/init_weights_update_group", JOIN, "on the CPU, use"),
        ("/init_weights_update_group", JOIN | {"rank_offset": 2}, "rank_offset"),
        ("/destroy_weights_update_group", {}, "there is no group"),
        ("/end_weight_update", {}, "no weight update is open"),
        ("/pause_generation", {"mode": "later"}, "mode"),
        ("/release_memory_occupation", {"tags": ["all"]}, "tags"),
    ],
)
def test_a_bad_call_names_its_cause(server, path, body, cause):
    response = server.http.post(path, json=body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


@pytest.mark.parametrize(
    ("settings", "key", "status"),
    [
        ({}, None, 200),
        ({"host": "0.0.0.0"}, None, 403),
        ({"allowed_hosts": ["llm.example.com"]}, None, 403),
        ({"host": "0.0.0.0", "api_key": "user"}, "user", 200),
        ({"api_key": "user", "admin_api_key": "admin"}, "user", 401),
        ({"host": "0.0.0.0", "admin_api_key": "admin"}, None, 401),
        ({"host": "0.0.0.0", "admin_api_key": "admin"}, "admin", 200),
    ],
)
def test_who_may_call_the_routes(settings, key, status):
    paths = {path for endpoint in rollouts.ENDPOINTS if "POST" in endpoint.methods for path in endpoint.paths}
    assert paths == TRAINER_PATHS
    transport = httpx.ASGITransport(KeyCheck(Response(), ServerSettings(**settings), lambda scope: SGLANG))
    headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def statuses():
        async with httpx.AsyncClient(transport=transport, base_url="http://server", headers=headers) as client:
            return {(await client.post(path)).status_code for path in paths}

    assert asyncio.run(statuses()) == {status}
    headers["X-Forwarded-For"] = "203.0.113.7"
    assert asyncio.run(statuses()) == {status if settings else 403}


@pytest.mark.slow
def test_a_long_pause_and_a_slow_trainer_do_not_trip_the_watchdog(second):
    with Server(str(FIRST), *SMALL, "--tp-size", "2", "--watchdog-timeout", str(WATCHDOG_SECONDS)) as server:
        trainer = connect(server.ready(), num_ranks=2)
        tensors = tensors_of(second)
        server.post("/pause_generation")
        with ThreadPoolExecutor() as threads:
            held = threads.submit(behaviour, server)
            with pytest.raises(TimeoutError):
                held.result(WATCHDOG_SECONDS + 2)
            updating = threads.submit(server.post, "/update_weights_from_distributed", **describe(trainer, tensors))
            with pytest.raises(TimeoutError):
                updating.result(25)  # Above the least deadline for ranks that make no progress.
            assert server.http.get("/health").status_code == 200
            trainer.send(tensors.values())
            updating.result()
            server.post("/continue_generation")
        trainer.die()
    with Server(str(second), *SMALL, "--tp-size", "2") as fresh:
        assert held.result() == behaviour(fresh.ready())


@pytest.mark.slow
def test_the_python_api(second):
    settings = {"device": "cpu", "cpu_threads": 1, "max_total_tokens": 4096, "skip_self_check": True}
    params = SamplingParams(temperature=0, max_new_tokens=6)
    with Engine(second, **settings) as fresh:
        expected = fresh.generate(CODE, params)
    with Engine(FIRST, **settings) as engine:
        before = engine.generate(CODE, params)
        with pytest.raises(CheckpointError, match="model_type"):
            engine.update_weights_from_disk(TOYS / "deepseek-v4")
        with pytest.raises(RequestError, match="version"):
            engine.update_weights_from_disk(second, weight_version=1)
        engine.update_weights_from_disk(second, weight_version="1")
        result = engine.generate(CODE, params)
        assert (result.logprobs, result.fingerprint) == (expected.logprobs, expected.fingerprint)
        assert (result.weight_version, engine.weight_version, engine.fingerprint) == ("1", "1", expected.fingerprint)

        trainer = Trainer(1)
        engine.init_weights_update_group("127.0.0.1", trainer.port, 1, 2, trainer.name, "gloo")
        tensors = tensors_of(FIRST)
        dtypes = [tensor.dtype for tensor in tensors.values()]
        engine.pause_generation("retract")
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        engine.begin_weight_update()
        trainer.send(tensors.values())
        engine.update_weights_from_distributed(list(tensors), dtypes, [t.shape for t in tensors.values()], trainer.name)
        engine.end_weight_update()
        engine.continue_generation()
        engine.destroy_weights_update_group(trainer.name)
        trainer.die()
        assert engine.generate(CODE, params).logprobs == before.logprobs
