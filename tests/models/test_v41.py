"""What is particular to loading DeepSeek-V4.1: its nested config, and Engram's numbers and tables."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models

from lockstep.models.deepseek_v41.ngrams import fold_vocabulary, hash_multipliers
from lockstep.ops import load_ops
from lockstep.ops.types import HostTable
from lockstep.parallel.group import Group
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CapacityError, CheckpointError, SelfCheckError, SettingsError
from lockstep.self_check.weights import check_weights
from lockstep.startup.declare import declare_models
from lockstep.startup.memory.budget import MemoryBudget
from lockstep.startup.memory.planner import lay_out_cache, plan_memory
from lockstep.system.memory import Memory
from lockstep.weights import host_table
from lockstep.weights.loader import Loader
from tests.engine.driving import TOYS, request, run, small, start
from tests.models.test_configs import read
from tests.models.test_fingerprint import flip_a_bit
from tests.models.test_loading import edited

TOY = "deepseek-v41"
CONFIG = json.loads((TOYS / TOY / "config.json").read_text())
TABLE = "layers.3.engram.embed.weight"
CPU = torch.device("cpu")


def copy_of(folder, tensors=lambda tensors: None):
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(TOYS / TOY / name, folder / name)
    return edited(folder, TOY, tensors)


def load_table(rank=0, num_ranks=1, **settings):
    """A rank's part of the second table, and its plan."""
    plan = declare_models(small(TOY, **settings), Layout(vocabulary=Group(rank, num_ranks))).target
    (weight,) = (weight for weight in plan.weights if weight.sources and weight.sources[0].name == TABLE)
    weight.load(Loader(plan.checkpoint, load_ops("reference", CPU, torch.float32), torch.float32))
    assert isinstance(weight.value, HostTable)
    return weight.value, plan


def test_overrides_reach_the_nested_config_in_either_spelling(tmp_path):
    flat = read(tmp_path, CONFIG, num_hidden_layers=4, swiglu_limit=None)
    assert flat == read(tmp_path, CONFIG, text_config={"num_hidden_layers": 4, "swiglu_limit": None})
    assert (flat.num_hidden_layers, flat.num_stored_layers, flat.swiglu_limit) == (4, 9, None)
    assert (flat.model_type, flat.rms_norm_eps, flat.expert_dtype) == ("deepseek_v41", 1e-20, "fp4")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"compress_ratios": [0, 4, 4, 4, 1, 1, 1, 1, 1]}, "compress_ratios"),
        ({"compress_ratios": [2, 2, 2, 2, 1, 1, 1, 1, 1]}, "layer 0 has the compress ratio 2"),
        ({"compress_ratios": [0, 2, 2, 2, 1, 2, 1, 1, 1]}, "layer 5 has the compress ratio 2"),
        ({"index_source_layer_ids": [1, 4]}, "index_source_layer_ids"),
        ({"index_source_layer_ids": [0, 1, 3, 4]}, "layer 0 is in index_source_layer_ids"),
        ({"candidate_source_layer_id": 3}, "candidate_source_layer_id"),
        ({"candidate_topk_blocks": 2}, "candidate_topk_blocks"),
        ({"engram_num_embeddings": [1362, 1553]}, r"engram_num_embeddings must be \[1362, 1552\]"),
        ({"engram_head_dim": 48}, "engram_head_dim"),
        ({"engram_kernel_size": 4}, "engram_kernel_size"),
        ({"num_hash_layers": 1}, "num_hash_layers"),
        ({"dspark_num_experts_per_tok": 5}, "dspark_num_experts_per_tok"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(CheckpointError, match=named):
        read(tmp_path, CONFIG | {"text_config": CONFIG["text_config"] | changes})


def test_a_drafter_with_fewer_experts_than_the_ep_size_cuts_them_by_width():
    layout = Layout(experts=Group(rank=7, size=8), ep_size=8)
    declared = declare_models(small(TOY, speculative_algorithm="AUTO"), layout)
    target_layer, draft_layer = (plan.expert_layers[0] for plan in declared.weight_plans)
    assert (target_layer.count, target_layer.first[0].n) == (1, 64)
    assert (draft_layer.count, draft_layer.first[0].n) == (1, 32)


def test_flags_of_other_families_are_refused():
    with pytest.raises(CheckpointError, match="use --speculative-algorithm DSPARK"):
        declare_models(small(TOY, speculative_algorithm="NEXTN"), Layout())
    with pytest.raises(SettingsError, match="fp4_e2m1 is for DeepSeek-V4"):
        declare_models(small("deepseek-v4", kv_cache_dtype="fp4_e2m1"), Layout())


@pytest.mark.parametrize("num_layers", [1, pytest.param(2, marks=pytest.mark.slow), 5])
def test_the_first_layers_alone_can_be_served(num_layers):
    requests = [request(0, range(3, 403), max_new_tokens=4)]
    cut = {"json_model_override_args": {"num_hidden_layers": num_layers}, "page_size": 16}
    replies = run(start(TOY, speculative_algorithm="AUTO", **cut), requests)
    assert replies == run(start(TOY, disable_prefill_skipping=True, **cut), requests)
    assert replies[0].finish.reason == "length"


def test_the_published_multipliers():
    assert hash_multipliers(1, 4, 99092) == [76632096046245, 4839876093313, 35959672319349, 73987337458391]


def test_tokens_fold_by_case_accents_width_and_spaces(tmp_path):
    alike = [
        ["The", " the", "THE\n", "thé", "\N{FULLWIDTH LATIN SMALL LETTER T}he"],
        [" ", "\n\n", "\t "],
        ["a b", "a\n b"],
    ]
    apart = ["ab", "<0xC3>", "<0xE2>", "\N{COMBINING ACUTE ACCENT}", "\N{COMBINING GRAVE ACCENT}"]
    groups = [*alike, *([piece] for piece in apart)]
    pieces = [piece for group in groups for piece in group]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    expected = [number for number, group in enumerate([*groups, ["<eos>"]]) for _ in group]
    assert fold_vocabulary(tmp_path / "tokenizer.json") == expected


def test_engram_needs_the_models_own_tokenizer(tmp_path):
    folder = copy_of(tmp_path)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is missing"):
        start(folder)
    start(folder, tokenizer_path=str(TOYS / TOY))
    with pytest.raises(CheckpointError, match="fold to 610, but engram_compressed_vocab_size is 611"):
        start(TOY, json_model_override_args={"engram_compressed_vocab_size": 611})


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_the_cpu_reads_a_table_from_the_checkpoints_file():
    table, plan = load_table()
    plan.checkpoint.close()

    def file_at(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= address < stop:
                return line
        return ""

    assert file_at(table.codes.data_ptr()).endswith(".safetensors")
    assert file_at(table.scales.data_ptr()).endswith(".safetensors")


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_ranks_hold_each_row_once(load_format, monkeypatch):
    monkeypatch.setattr(host_table, "_SLICE_ROWS", 100)
    whole, plan = load_table(load_format=load_format)
    parts = [load_table(rank, 4, load_format=load_format) for rank in range(4)]
    assert torch.equal(torch.cat([part.codes.view(torch.uint8) for part, _ in parts]), whole.codes.view(torch.uint8))
    assert torch.equal(torch.cat([part.scales for part, _ in parts]), whole.scales)
    assert sum(own.host_table_bytes for _, own in parts) == plan.host_table_bytes == (1362 + 1552) * 33


def test_a_gpus_copy_of_a_table_equals_the_file(monkeypatch):
    monkeypatch.setattr(host_table, "_SLICE_ROWS", 100)
    mapped, plan = load_table(1, 2)
    (weight,) = (weight for weight in plan.weights if weight.value is mapped)
    copied = weight.build(
        Loader(plan.checkpoint, load_ops("reference", torch.device("meta"), torch.float32), torch.float32)
    )
    assert not copied.is_mapped
    assert torch.equal(copied.codes.view(torch.uint8), mapped.codes.view(torch.uint8))
    assert torch.equal(copied.scales, mapped.scales)


def test_the_fingerprint_covers_the_tables_but_not_the_skipping_or_the_vision_tower(tmp_path):
    original = start(TOY).info.fingerprint
    assert "kv_fp4" in original
    assert (
        start(copy_of(tmp_path, flip_a_bit("image_start")), disable_prefill_skipping=True).info.fingerprint == original
    )
    assert start(copy_of(tmp_path, flip_a_bit(TABLE))).info.fingerprint != original


def test_a_damaged_table_is_refused(tmp_path):
    def damage(tensors):
        tensors[TABLE].view(torch.uint8)[-1, -1] = 0x7F

    with pytest.raises(CheckpointError, match=f"{TABLE} holds a value that is not finite"):
        start(copy_of(tmp_path, damage))


def test_the_self_check_finds_a_kernel_that_misreads_a_table():
    _, plan = load_table()
    ops = load_ops("reference", CPU, torch.float32)
    check_weights(plan, ops, torch.float32)
    fetch_rows = ops.fetch_rows
    ops.fetch_rows = lambda table, indices, out: fetch_rows(table, indices % 1024, out)
    with pytest.raises(SelfCheckError, match=f"misreads {TABLE}"):
        check_weights(plan, ops, torch.float32)


def test_tables_that_the_host_cannot_hold_are_refused(monkeypatch):
    declared = declare_models(small(TOY, device="cuda", kernel_backend="cuda"), Layout())
    budget = replace(MemoryBudget.of_gpu(8 << 30), host_bytes=declared.host_table_bytes + 5)
    assert plan_memory(declared, lay_out_cache(declared), budget).budget.host_bytes == 5
    with pytest.raises(CapacityError, match="Engram's tables take"):
        plan_memory(declared, lay_out_cache(declared), replace(budget, host_bytes=5))

    monkeypatch.setattr(host_table, "host_memory", lambda: Memory(40_000, 2**30))
    with pytest.raises(CapacityError, match="engram_vocab_size"):
        load_table(load_format="dummy")
    shortened, _ = load_table(load_format="dummy", json_model_override_args={"engram_vocab_size": 20})
    assert len(shortened.codes) == 47 + 53 + 59 + 61 + 67 + 71
