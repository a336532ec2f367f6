"""The fingerprint changes with all that can change a bit, and with nothing else."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

import lockstep
from lockstep.ops import load_ops
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CheckpointError
from lockstep.startup import fingerprint as fingerprinting
from lockstep.startup.declare import declare_models
from lockstep.startup.fingerprint import take_fingerprint
from lockstep.startup.load import load_weights
from lockstep.weights.audit import _CHUNK_BYTES, Audit, Limit
from tests.engine.driving import TOYS, small, start
from tests.evals.running import evaluate
from tests.models.test_loading import edited
from tests.server.process import SMALL, Server

TOY = "deepseek-v4"


def fingerprint(model, **settings):
    return start(model, **settings).info.fingerprint


def copy_of(folder, tensors=lambda tensors: None, **config):
    """In one file where the toy has two."""
    folder.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(TOYS / TOY / name, folder / name)
    return edited(folder, TOY, tensors, **config)


def flip_a_bit(name, place=-3):
    def change(tensors):
        tensors[name].view(torch.uint8).view(-1)[place] ^= 1

    return change


@pytest.fixture(scope="module")
def original():
    return fingerprint(TOY)


def test_what_changes_no_bit_leaves_it_alone(original, tmp_path):
    moved = copy_of(tmp_path, flip_a_bit("mtp.0.e_proj.weight"), _name_or_path="elsewhere", use_cache=False)
    assert fingerprint(moved, speculative_algorithm="NEXTN", speculative_num_steps=2) == original
    assert fingerprint(TOY, cpu_offload_gb=0.0005, chunked_prefill_size=64, context_length=1000) == original
    assert fingerprint("deepseek-v4-dspark", speculative_algorithm="DSPARK") == original  # The same target.


@pytest.mark.parametrize(
    "name",
    [
        "embed.weight",
        "layers.3.attn.attn_sink",
        "layers.1.attn.wq_b.weight",
        "layers.2.ffn.experts.11.w3.weight",
        "layers.2.ffn.experts.11.w2.scale",
    ],
)
def test_one_bit_of_a_weight_changes_it(original, tmp_path, name):
    assert fingerprint(copy_of(tmp_path, flip_a_bit(name))) != original


def test_the_format_of_the_indexers_keys_changes_it():
    """V3.2's entries are bfloat16 either way, and stored pages are named by the fingerprint."""
    rounded = fingerprint("deepseek-v32", dtype="bfloat16")
    exact = fingerprint("deepseek-v32", dtype="bfloat16", kv_cache_dtype="bfloat16")
    assert "+index_fp8" in rounded
    assert exact == rounded.replace("+index_fp8", "")


def test_exchanging_two_experts_changes_it(original, tmp_path):
    def exchange(tensors):
        first = "layers.1.ffn.experts.4.w1.weight"
        second = "layers.1.ffn.experts.5.w1.weight"
        tensors.update({first: tensors[second], second: tensors[first]})

    assert fingerprint(copy_of(tmp_path, exchange)) != original


def test_each_setting_that_changes_bits_changes_it(original):
    variants = [
        {"json_model_override_args": {"swiglu_limit": 3.0}},
        {"json_model_override_args": {"eos_token_id": 5}},
        {"dtype": "float16"},
        {"kv_cache_dtype": "bfloat16"},
        {"fp8_format": "e4m3fnuz"},
        {"load_format": "dummy"},
        {"disable_shared_experts_fusion": True},
        {"kernel_backend": "reference"},
    ]
    assert len({original, *(fingerprint(TOY, **settings) for settings in variants)}) == 1 + len(variants)


def test_the_tokenizer_changes_it(original, tmp_path):
    folder = copy_of(tmp_path)
    assert fingerprint(TOY, tokenizer_path=str(folder)) == original
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer["model"]["merges"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert fingerprint(TOY, tokenizer_path=str(folder)) == fingerprint(folder) != original


@pytest.mark.parametrize("name", ["ops/cuda/rowwise.py", "ops/cuda/hopper/ptx.cuh", "layers/rope.py", "_native"])
def test_the_code_changes_it(original, monkeypatch, name):
    digest_file = fingerprinting._digest_file
    monkeypatch.setattr(fingerprinting, "_digest_file", lambda path: digest_file(path) + "!" * (name in str(path)))
    monkeypatch.setattr(fingerprinting, "_digest_sources", fingerprinting._digest_sources.__wrapped__)
    assert fingerprint(TOY) != original
    assert original.startswith(f"lockstep-{lockstep.__version__}+torch")


def test_the_gpu_kernels_compiler_counts(monkeypatch):
    triton = pytest.importorskip("triton")
    ops = load_ops("cuda", torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.bfloat16)
    before = fingerprinting._describe_toolchain(ops)
    monkeypatch.setattr(triton, "__version__", "0.0.1")
    assert json.dumps(fingerprinting._describe_toolchain(ops)) != json.dumps(before)


def test_a_digest_depends_on_every_byte_and_on_its_place():
    original = torch.randint(256, (3 * _CHUNK_BYTES + 77,), generator=torch.Generator().manual_seed(0)).to(torch.uint8)
    variants = [original, original.roll(8), original.roll(4096), original[:-1]]
    for places in ([0], [4095], [_CHUNK_BYTES], [-1], [7, 15], [7, 7 + 4096]):  # Two top bits cancel in a plain sum.
        variants.append(original.clone())
        variants[-1][places] ^= 0x80
    with Audit() as audit:
        for index, variant in enumerate([*variants, original.clone()]):
            audit.add(str(index), (), variant, Limit())
    assert len(set(audit.digests.values())) == len(variants)
    assert audit.digests["0[]"] == audit.digests[f"{len(variants)}[]"]


@pytest.mark.slow
def test_an_evaluation_does_not_resume_on_other_weights(tmp_path, capsys):
    problems = TOYS / "word_problems.jsonl"
    flags = "--num-questions 4 --max-tokens 8"
    with Server(str(TOYS / TOY), *SMALL) as server:
        evaluate(server.ready(), "gsm8k", problems, flags, tmp_path / "run")
    journal = tmp_path / "run" / "answers.jsonl"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-1]))
    changed = copy_of(tmp_path / "model", flip_a_bit("layers.2.ffn.experts.11.w3.weight"))
    with Server(str(changed), *SMALL) as server:
        assert evaluate(server.ready(), "gsm8k", problems, flags, tmp_path / "run") != 0
    assert "fingerprint was" in capsys.readouterr().err


class Mailbox:
    """A transport between threads."""

    def __init__(self, rank, parts, barrier):
        self.rank = rank
        self.parts = parts
        self.barrier = barrier

    def all_gather(self, part, out):
        self.parts[self.rank] = part
        self.barrier.wait(60)
        out.copy_(torch.stack(self.parts).view_as(out))
        self.barrier.wait(60)


def fingerprints_of_two_ranks(*folders):
    parts = [None, None]
    barrier = Barrier(2)

    def run_rank(rank):
        settings = small(folders[rank], tp_size=2, ep_size=2, speculative_algorithm="NEXTN")
        layout = Layout.of(settings, rank, lambda name, members: Mailbox(rank, parts, barrier))
        models = declare_models(settings, layout)
        ops = load_ops("reference", torch.device("cpu"), torch.bfloat16)
        load_weights(models, ops, [0] * sum(len(plan.expert_layers) for plan in models.weight_plans))
        return take_fingerprint(models, ops)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run_rank, range(2)))


def test_ranks_combine_what_each_has_read(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprinting, "_DIGESTS_PER_MESSAGE", 100)
    first, second = fingerprints_of_two_ranks(TOY, TOY)
    assert first == second
    changed = copy_of(tmp_path, flip_a_bit("layers.2.ffn.experts.15.w1.weight"))  # The second rank's.
    assert fingerprints_of_two_ranks(changed, TOY) == [first, first]
    assert first not in fingerprints_of_two_ranks(TOY, changed)


@pytest.mark.parametrize("name", ["layers.3.attn.wkv.weight", "mtp.0.enorm.weight"])
def test_ranks_that_read_one_tensor_differently_are_refused(tmp_path, name):
    with pytest.raises(CheckpointError, match=f"the ranks differ in their checkpoint: .*{name}"):
        fingerprints_of_two_ranks(TOY, copy_of(tmp_path, flip_a_bit(name)))


def test_ranks_with_different_configs_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"the ranks differ in their checkpoint: its config\.json"):
        fingerprints_of_two_ranks(TOY, copy_of(tmp_path, rope_theta=20000))


def test_the_block_types_of_dummy_weights_count():
    def named(block_type):
        changes = {"dummy_block_types": {"lm_head.*": block_type}}
        return start("deepseek-v3", load_format="dummy", json_model_override_args=changes).info.fingerprint

    assert named("Q8_0") != named("Q4_0")
