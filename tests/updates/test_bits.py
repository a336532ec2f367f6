"""After each kind of update, an engine replies as a fresh one on the new weights does, and records nothing."""

from contextlib import nullcontext

import pytest
import torch

from lockstep.bench.shapes import write_config
from lockstep.gguf.file import open_gguf
from lockstep.protocol import rollouts
from tests.engine.driving import TOYS, overlapping
from tests.updates.checkpoints import original, save, tensors_of, trained
from tests.updates.driving import driven, fresh

NEXTN = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 2, "speculative_adaptive": False}
DSPARK = {"speculative_algorithm": "DSPARK", "speculative_adaptive": False}
ON_HOST = {"cpu_offload_gb": 0.0002}
GPU = {"device": "cuda", "enable_memory_saver": True}


def case(model, *marks, **settings):
    name = "-".join([model, *(f"{key}={value}" for key, value in settings.items() if "steps" not in key)])
    return pytest.param(model, settings, marks=marks, id=name)


slow = pytest.mark.slow
CASES = [
    case("deepseek-v3", **NEXTN, **ON_HOST),
    case("gqa", tp_size=2, quantization="int8"),
    case("deepseek-v3", slow, tp_size=2, **NEXTN),
    case("deepseek-v3", slow, tp_size=2, ep_size=2, dtype="float32"),
    case("deepseek-v4", slow, **NEXTN),
    case("deepseek-v4", slow, tp_size=2, **NEXTN),
    case("deepseek-v4-dspark", slow, **DSPARK),
    case("deepseek-v41", slow),
    case("gqa", slow),
    case("gqa", slow, tp_size=2),
    case("deepseek-v3", pytest.mark.gpu, **GPU, **NEXTN),
    case("deepseek-v3", pytest.mark.gpu, **GPU, **ON_HOST),
    case("deepseek-v4", pytest.mark.gpu, **GPU, **NEXTN),
    case("gqa", pytest.mark.gpu, **GPU),
    case("gqa", pytest.mark.gpu, **GPU, quantization="fp8"),
]


def num_recordings(engine):
    return sum(phase.num_recorded for phase in engine.core.runner.phases)


@pytest.mark.parametrize(("model", "settings"), CASES)
def test_an_updated_engine_equals_a_fresh_one(tmp_path, model, settings):
    first = original(model, tmp_path / "first")
    old = tensors_of(first)
    second = save(trained(old), first, tmp_path / "second")
    expected = fresh(second, **settings)

    with driven(first, **settings) as engine:
        before = engine.behaviour()
        assert all(old != new for old, new in zip(before, expected, strict=True) if old is not None)
        recorded = num_recordings(engine)
        engine.perform(rollouts.UpdateFromDisk(str(second)))
        assert num_recordings(engine) == recorded > 0
        assert engine.behaviour() == expected

        engine.connect()
        engine.perform(rollouts.BeginUpdate())
        engine.send_all(old)
        engine.perform(rollouts.EndUpdate())
        assert engine.behaviour() == before

        engine.perform(rollouts.ReleaseMemory(["weights", "kv_cache"]), rollouts.ResumeMemory(["weights"]))
        engine.perform(rollouts.Pause(retract=True))
        engine.send_all(trained(old))
        engine.perform(rollouts.ResumeMemory(["kv_cache"]), rollouts.Continue())
        assert engine.behaviour() == expected


@slow
def test_a_drafter_with_a_checkpoint_of_its_own_is_updated_only_when_it_is_named(tmp_path):
    first = original("gqa", tmp_path / "first")
    new = trained(tensors_of(first))
    second = save(new, first, tmp_path / "second")
    standalone = NEXTN | {"speculative_algorithm": "STANDALONE"}

    def expected(target, drafter):
        return fresh(target, speculative_draft_model_path=str(drafter), **standalone)

    with driven(first, speculative_draft_model_path=str(first), **standalone) as engine:
        engine.connect()
        engine.send_all(new)
        assert engine.behaviour() == expected(second, first)
        engine.perform(rollouts.BeginUpdate("draft"))
        engine.send_all(new)
        engine.perform(rollouts.EndUpdate())
        assert engine.behaviour() == expected(second, second)
        engine.perform(rollouts.UpdateFromDisk(str(first), draft_model_path=str(first)))
        assert engine.behaviour() == expected(first, first)


@slow
def test_a_checkpoint_without_its_drafter_leaves_the_old_one_drafting(tmp_path):
    first = TOYS / "deepseek-v3"
    with driven(first, **NEXTN) as engine:
        of_target = {source.name for source in engine.core.rank.models.target.sources}
        new = {name: tensor for name, tensor in trained(tensors_of(first)).items() if name in of_target}
        second = save(new, first, tmp_path / "second")
        engine.perform(rollouts.UpdateFromDisk(str(second)))
        replies, first_draft, fingerprint = engine.behaviour()
    assert first_draft.ids
    assert (replies, None, fingerprint) == fresh(second)


@slow
def test_a_checkpoint_may_drop_what_is_never_read(tmp_path):
    first = TOYS / "deepseek-v41"
    stored = tensors_of(first)
    kept = {name: tensor for name, tensor in stored.items() if not name.endswith("bias_vl")}
    assert len(kept) < len(stored)
    with driven(first) as engine:
        before = engine.behaviour()
        engine.perform(rollouts.UpdateFromDisk(str(save(kept, first, tmp_path))))
        assert engine.behaviour() == before


@slow
def test_weights_that_are_read_in_a_gguf_file_are_updated_and_the_file_is_not(tmp_path):
    first = TOYS / "gguf" / "deepseek-v32-Q8_0.gguf"
    stored = first.read_bytes()
    changed = bytearray(stored)
    for tensor in open_gguf(first).tensors.values():
        changed[tensor.offset + 2] ^= 0x40  # A code of Q8_0, or a bit of a float's fraction.
    second = tmp_path / first.name
    second.write_bytes(changed)
    with driven(first) as engine:
        before = engine.behaviour()
        engine.perform(rollouts.UpdateFromDisk(str(second)))
        after = engine.behaviour()
    assert after == fresh(second)
    assert after[0] != before[0]
    assert first.read_bytes() == stored


@slow
@pytest.mark.parametrize("overlaps", [False, True])
def test_dummy_weights_become_real_ones(tmp_path, overlaps):
    folder = original("gqa", tmp_path / "real")
    with overlapping() if overlaps else nullcontext(), driven(folder, load_format="dummy") as engine:
        engine.behaviour()
        engine.perform(rollouts.UpdateFromDisk(str(folder)))
        assert engine.behaviour() == fresh(folder)


@pytest.mark.gpu
def test_a_gpu_releases_nothing_without_the_memory_saver():
    with driven(TOYS / "deepseek-v3", device="cuda") as engine:
        before = engine.behaviour()
        assert "--enable-memory-saver" in engine.attempt(rollouts.ReleaseMemory(["kv_cache"]))
        assert engine.behaviour() == before


@pytest.mark.gpu
def test_a_gpus_released_memory_is_free_and_comes_back(tmp_path):
    folder = write_config("v2-lite", tmp_path, num_hidden_layers=2)
    tags = ["weights", "kv_cache", "cuda_graph"]
    with driven(folder, load_format="dummy", max_total_tokens=1 << 19, **GPU) as engine:
        info = engine.core.info
        before = engine.behaviour()
        engine.perform(rollouts.ReleaseMemory(["kv_cache"]), rollouts.ResumeMemory(["kv_cache"]))
        assert engine.behaviour() == before

        def bytes_freed_by(operation):
            free_bytes, _ = torch.cuda.mem_get_info()
            engine.perform(operation)
            return torch.cuda.mem_get_info()[0] - free_bytes

        # Other tests share the card, so the most typical of several rounds counts.
        freed = []
        for _ in range(5):
            freed.append(bytes_freed_by(rollouts.ReleaseMemory(tags)))
            engine.perform(rollouts.ResumeMemory(tags))
        assert sorted(freed)[2] == pytest.approx(info.weight_bytes + info.cache_bytes, rel=0.03)
