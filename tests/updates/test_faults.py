"""Bad updates, trainers that die and pauses. No reply ever comes from a mixture that the caller did not ask for."""

import socket
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from lockstep.protocol import rollouts, wire
from lockstep.updates.parts import LoadedWeights
from tests.engine.driving import overlapping, request
from tests.updates.checkpoints import original, save, tensors_of, trained
from tests.updates.driving import PROMPT, driven, fresh

TWO_RANKS = {"tp_size": 2}
QUERY = "model.layers.1.self_attn.q_proj.weight"
KEY = "model.layers.1.self_attn.k_proj.weight"
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    first = original("gqa", folder / "first")
    old = tensors_of(first)
    new = trained(old)
    second = save(new, first, folder / "second")
    return SimpleNamespace(first=first, second=second, old=old, new=new)


@pytest.fixture(scope="module")
def shared(model):
    with driven(model.first, **TWO_RANKS) as engine:
        model.before = engine.behaviour()
        model.after = fresh(model.second, **TWO_RANKS)
        yield engine


@pytest.fixture
def engine(shared, model):
    yield shared
    shared.perform(rollouts.UpdateFromDisk(str(model.first)), rollouts.Continue())


def with_nan_on_the_last_rank(tensor):
    damaged = tensor.clone()
    damaged[-1, -1] = torch.nan
    return damaged


BAD_TENSORS = {
    "not finite": lambda new: {QUERY: with_nan_on_the_last_rank(new[QUERY])},
    "has the shape": lambda new: {QUERY: new[QUERY][:64].clone()},
    "is torch.int8": lambda new: {QUERY: new[QUERY].to(torch.int8)},
    "which no layer of this model uses": lambda new: {"value_head.weight": torch.zeros(2)},
}


def refusal(engine):
    (reply,) = engine.run(request("refused", PROMPT))
    assert (reply.finish.reason, reply.output) == ("error", [])
    return reply.finish.message


@pytest.mark.parametrize("cause", BAD_TENSORS)
def test_a_bad_tensor_is_refused_before_anything_is_written(engine, model, tmp_path, cause):
    tensors = model.new | BAD_TENSORS[cause](model.new)
    assert cause in engine.attempt(rollouts.UpdateFromDisk(str(save(tensors, model.first, tmp_path))))
    engine.connect()
    assert cause in engine.send(tensors)
    assert engine.behaviour() == model.before


def test_a_checkpoint_of_another_model_is_refused(engine, model, tmp_path):
    def error(folder):
        return engine.attempt(rollouts.UpdateFromDisk(str(folder), version="never"))

    assert "has rope_theta 5.0" in error(save(model.new, model.first, tmp_path / "rope", rope_theta=5.0))
    incomplete = {name: tensor for name, tensor in model.new.items() if name != KEY}
    assert f"lacks {KEY}" in error(save(incomplete, model.first, tmp_path / "incomplete"))
    file = save(model.new, model.first, tmp_path / "torn") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    assert "truncated or damaged" in error(file.parent)
    assert "absent" in error(tmp_path / "absent")
    assert engine.behaviour() == model.before
    assert engine.state.version is None


def test_a_failure_while_writing_stops_the_serving_until_a_good_update(engine, model):
    write = LoadedWeights.write

    def fail_on_one_rank(self, *arguments):
        if self.plan.layout.world.rank == 1:
            raise OSError("the disk has gone")
        write(self, *arguments)

    with mock.patch.object(LoadedWeights, "write", fail_on_one_rank):
        assert "the disk has gone" in engine.attempt(rollouts.UpdateFromDisk(str(model.second)))
    assert "the disk has gone" in refusal(engine)
    engine.perform(rollouts.UpdateFromDisk(str(model.second)))
    assert engine.behaviour() == model.after


@pytest.mark.parametrize("when", ["in a bucket", "between buckets"])
def test_a_trainer_that_dies_leaves_an_error_and_no_mixture(engine, model, when):
    engine.connect()
    engine.perform(rollouts.Pause(retract=True))
    waiting = request("waiting", PROMPT)
    engine.submit(waiting)
    assert engine.send({NORM: model.new[NORM]}) is None
    if when == "in a bucket":
        engine.trainer.send([model.new[QUERY]], then_die=True)
        assert "broadcast" in engine.attempt(engine.bucket({QUERY: model.new[QUERY], KEY: model.new[KEY]}))
    else:
        engine.trainer.die()
    assert "failed midway" in engine.finish(waiting)[0].finish.message
    engine.perform(rollouts.Continue())
    assert "failed midway" in refusal(engine)

    engine.connect()
    assert engine.send({name: tensor for name, tensor in model.new.items() if name != NORM}) is None
    assert f"lacks {NORM}" in engine.attempt(rollouts.EndUpdate())
    assert "failed midway" in refusal(engine)
    engine.send_all(model.new)
    assert engine.behaviour() == model.after


def test_a_trainer_that_ignores_a_refused_bucket_gets_no_mixture(engine, model):
    engine.connect()
    engine.perform(rollouts.Pause(retract=True))
    assert "not finite" in engine.send({NORM: model.new[NORM] * torch.inf})
    assert engine.send({name: tensor for name, tensor in model.new.items() if name != NORM}) is None
    assert f"lacks {NORM}" in engine.attempt(rollouts.Continue())
    assert "failed midway" in refusal(engine)


def test_the_rest_of_a_fused_matrix_comes_from_the_disk_while_that_has_its_values(engine, model, tmp_path):
    engine.connect()
    engine.perform(rollouts.BeginUpdate())
    assert engine.send({QUERY: model.new[QUERY], "lm_head.weight": torch.zeros(512, 128)}) is None  # The head is tied.
    assert "/end_weight_update first" in engine.attempt(rollouts.Continue())
    engine.perform(rollouts.EndUpdate())
    assert engine.behaviour() == fresh(save(model.old | {QUERY: model.new[QUERY]}, model.first, tmp_path), **TWO_RANKS)

    engine.perform(rollouts.BeginUpdate())
    assert engine.send({KEY: model.new[KEY]}) is None
    assert f"needs {QUERY} too" in engine.attempt(rollouts.EndUpdate())
    assert not engine.state.refusal


@pytest.mark.slow
def test_a_flattened_bucket_of_wider_floats(engine, model, tmp_path):
    wide = {name: tensor.float() for name, tensor in model.new.items()}
    engine.connect()
    engine.trainer.send([torch.cat([tensor.flatten().view(torch.uint8) for tensor in wide.values()])])
    engine.perform(engine.bucket(wide, is_flattened=True), rollouts.LeaveGroup(engine.trainer.name))
    assert engine.behaviour() == fresh(save(wide, model.first, tmp_path), **TWO_RANKS)
    assert "there is no group" in engine.attempt(engine.bucket(wide))


def test_a_broadcast_that_is_shorter_than_announced_is_refused(engine, model):
    engine.connect()
    engine.trainer.send([model.new[NORM][:64]])
    assert NORM in engine.attempt(engine.bucket({NORM: model.new[NORM]}))
    assert engine.behaviour() == model.before


@pytest.mark.slow
def test_a_trainer_that_is_not_there_ends_in_an_error(model):
    with socket.socket() as silent, driven(model.first, dist_timeout=1) as engine:
        silent.bind(("127.0.0.1", 0))
        join = rollouts.JoinGroup("absent", *silent.getsockname(), 1, 2, "gloo")
        assert "cannot join the trainer" in engine.attempt(join)
        engine.behaviour()


def test_an_update_waits_for_running_requests_and_later_ones_wait_for_it(engine, model):
    early = request("early", PROMPT, max_new_tokens=6)
    late = request("late", PROMPT, max_new_tokens=6)
    aborted = request("aborted", PROMPT)
    engine.submit(early)
    engine.control.handle(wire.Call(2, rollouts.UpdateFromDisk(str(model.second))))
    engine.submit(late, aborted)
    engine.control.handle(wire.Abort(aborted.id))
    replies = engine.finish(early, late, aborted)
    assert engine.take_answer() is None
    assert replies[:2] == [model.before[0][0], model.after[0][0]]
    assert (replies[1].cached_tokens, replies[2].finish.reason) == (0, "abort")


def start_and_pause(engine, item, *, retract):
    """Returns the tokens that it has by then."""
    engine.submit(item)
    engine.advance_until(lambda: engine.replies[item.id].output)
    engine.perform(rollouts.Pause(retract))
    tokens = engine.replies[item.id].tokens
    engine.control.advance()
    assert engine.replies[item.id].tokens == tokens
    return tokens


@pytest.mark.parametrize("retract", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_pause_changes_no_bit_of_an_engine_that_plans_ahead(model, retract):
    item = request("paused", PROMPT, max_new_tokens=12, temperature=1.0, seed=1)
    with overlapping(), driven(model.first, max_running_requests=2, chunked_prefill_size=64) as engine:
        expected = engine.run(item)
        start_and_pause(engine, item, retract=retract)
        assert (engine.attempt(wire.FlushCache()) is None) == retract
        engine.perform(rollouts.Continue())
        assert engine.finish(item) == expected


def test_a_retracted_request_goes_on_as_a_new_one_would_on_the_new_weights(engine, model):
    item = request("retracted", PROMPT, max_new_tokens=12)
    tokens = start_and_pause(engine, item, retract=True)
    engine.perform(rollouts.UpdateFromDisk(str(model.second)), rollouts.Continue())
    (reply,) = engine.finish(item)
    assert engine.attempt(wire.FlushCache()) is None
    (rest,) = engine.run(request("rest", PROMPT + tokens, max_new_tokens=12 - len(tokens)))
    assert reply.output[len(tokens) :] == rest.output


def test_no_tier_serves_a_page_of_other_weights_or_of_a_mixture(model, tmp_path):
    tiers = {
        "enable_hierarchical_cache": True,
        "hicache_storage_backend": "file",
        "hicache_storage_path": str(tmp_path),
    }
    mixed = request("mixed", PROMPT, max_new_tokens=60)
    with driven(model.first, **tiers) as engine, driven(model.first) as old, driven(model.second) as new:
        start_and_pause(engine, mixed, retract=False)
        engine.perform(rollouts.UpdateFromDisk(str(model.second)), rollouts.Continue())
        (reply,) = engine.finish(mixed)
        assert reply.num_retractions == 0

        again = request("again", PROMPT + reply.tokens, max_new_tokens=2)
        assert engine.run(again) == new.run(again)
        assert engine.replies[again.id].cached_tokens == 0

        engine.perform(rollouts.UpdateFromDisk(str(model.first)))
        assert engine.run(again) == old.run(again)
        assert engine.replies[again.id].cached_tokens == len(PROMPT) // 16 * 16  # The old weights' own, from the disk.


def test_released_memory_is_free_and_comes_back(model):
    process = psutil.Process()
    with driven(model.first, max_total_tokens=1 << 16) as engine:
        before = engine.behaviour()
        with torch.inference_mode():
            for part in engine.core.runner.caches.page_parts():
                part.zero_()
        resident_bytes = process.memory_info().rss
        engine.perform(rollouts.ReleaseMemory(["weights", "kv_cache", "cuda_graph"]))
        assert resident_bytes - process.memory_info().rss > 0.9 * engine.core.info.cache_bytes
        embedding = max(engine.core.rank.models.target.weights, key=lambda weight: getattr(weight.value, "nbytes", 0))
        assert not embedding.value.data.any()
        assert "is released" in refusal(engine)
        assert "is released" in engine.attempt(rollouts.UpdateFromDisk(str(model.second)))
        engine.perform(rollouts.ResumeMemory(["weights", "kv_cache", "cuda_graph"]))
        assert engine.behaviour() == before

        engine.connect()
        engine.send_all(model.new)
        engine.perform(rollouts.ReleaseMemory(["weights"]), rollouts.ResumeMemory(["weights"]))
        assert "the weights were released" in refusal(engine)
