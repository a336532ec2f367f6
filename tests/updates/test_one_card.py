"""Updates of real ranks in CUDA graphs, from a trainer that broadcasts over NCCL. The CPU runs the same over Gloo.

The ranks and the trainer share one GPU, in the way of tests/parallel/test_one_card.py.
"""

import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager

import pytest

from lockstep import Engine
from lockstep.system.processes import child_environment
from tests.engine.driving import TOYS
from tests.parallel.ports import free_port
from tests.updates.checkpoints import original, save, tensors_of, trained
from tests.updates.driving import PROMPT
from tests.updates.trainer import Trainer

BACKENDS = {"cuda": "nccl", "cpu": "gloo"}


@contextmanager
def serving(folder, monkeypatch, *, tp_size, **settings):
    settings |= {"max_total_tokens": 4096, "max_running_requests": 2, "chunked_prefill_size": 64, "cpu_threads": 1}
    settings |= {"tp_size": tp_size, "nnodes": tp_size, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    settings["tokenizer_path"] = str(TOYS / "deepseek-v3")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    switches = {"skip_self_check": True, "enable_memory_saver": True}
    flags += ["--skip-self-check", "--enable-memory-saver"]
    with ExitStack() as stack:
        for rank in range(1, tp_size):
            monkeypatch.setenv("NCCL_HOSTID", f"node-{rank}")
            command = [sys.executable, "-m", "lockstep", "serve", str(folder), *flags, f"--node-rank={rank}"]
            node = stack.enter_context(subprocess.Popen(command, env=child_environment()))
            stack.callback(node.kill)
        monkeypatch.setenv("NCCL_HOSTID", "node-0")
        engine = stack.enter_context(Engine(folder, **settings, **switches))
        monkeypatch.setenv("NCCL_HOSTID", "trainer")
        yield engine


def behaviour(engine):
    reply = engine.generate(PROMPT, {"max_new_tokens": 8, "temperature": 1.0, "sampling_seed": 3, "ignore_eos": True})
    return reply.token_ids, reply.logprobs, reply.fingerprint


def broadcast(engine, trainer, tensors):
    trainer.send(tensors.values())
    dtypes = [tensor.dtype for tensor in tensors.values()]
    shapes = [tensor.shape for tensor in tensors.values()]
    engine.update_weights_from_distributed(list(tensors), dtypes, shapes, trainer.name)


@pytest.mark.parametrize(
    ("device", "model", "tp_size"),
    [
        pytest.param("cpu", "gqa", 2, marks=pytest.mark.slow),
        pytest.param("cuda", "gqa", 1, marks=pytest.mark.gpu),
        *(pytest.param("cuda", model, 2, marks=pytest.mark.gpu) for model in ("deepseek-v3", "deepseek-v4", "gqa")),
    ],
)
def test_an_updated_engine_equals_a_fresh_one(tmp_path, monkeypatch, device, model, tp_size):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    first = original(model, tmp_path / "first")
    old = tensors_of(first)
    second = save(trained(old), first, tmp_path / "second")
    with serving(second, monkeypatch, device=device, tp_size=tp_size) as engine:
        expected = behaviour(engine)

    with (
        serving(first, monkeypatch, device=device, tp_size=tp_size) as engine,
        closing(Trainer(tp_size, BACKENDS[device])) as trainer,
    ):
        before = behaviour(engine)
        assert before[1] != expected[1]
        engine.update_weights_from_disk(second)
        assert behaviour(engine) == expected

        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert behaviour(engine) == expected

        engine.init_weights_update_group(
            "127.0.0.1", trainer.port, 1, trainer.world_size, trainer.name, BACKENDS[device]
        )
        broadcast(engine, trainer, old)
        assert behaviour(engine) == before
        broadcast(engine, trainer, trained(old))
        assert behaviour(engine) == expected
        engine.destroy_weights_update_group(trainer.name)
