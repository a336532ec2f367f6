"""The weight plans of DeepSeek's published configs, against the sizes of the releases. Nothing is allocated."""

import shutil
from pathlib import Path

import pytest
import torch

from lockstep.bench.shapes import write_config
from lockstep.models import plan_model
from lockstep.protocol.settings import Settings
from lockstep.protocol.streams import group_streams, tail_tokens
from lockstep.runner.caches import CacheFormat
from lockstep.speculation.drafters import plan_drafter
from lockstep.weights.plan import WeightPlan
from lockstep.weights.sources import open_checkpoint
from tests.engine.driving import TOYS

CONFIGS = Path(__file__).parents[3] / "shared" / "models" / "configs"
FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def plans(checkpoint, algorithm):
    target, draft = WeightPlan(checkpoint), WeightPlan(checkpoint)
    plan_drafter(Settings(model_path="", speculative_algorithm=algorithm), draft, plan_model(target), checkpoint)
    return target, draft


def sources(checkpoint, algorithm):
    return {source.name: source for plan in plans(checkpoint, algorithm) for source in plan.sources}


@pytest.fixture
def published(tmp_path):
    if not CONFIGS.is_dir():
        pytest.skip("DeepSeek's published configs are not beside this checkout")

    def checkpoint(name):
        shutil.copyfile(CONFIGS / f"DeepSeek-{name}.json", tmp_path / "config.json")
        return open_checkpoint(tmp_path, "dummy")

    return checkpoint


@pytest.mark.parametrize(
    ("name", "algorithm", "num_bytes"),
    [
        ("V4-Flash", "NONE", 156_015_698_140),
        ("V4-Flash", "NEXTN", 159_609_485_896),
        ("V4-Flash-DSpark", "DSPARK", 166_878_536_440),
        ("V4.1-Flash", "NONE", 501_382_611_408),
    ],
)
def test_bytes(published, name, algorithm, num_bytes):
    assert sum(source.nbytes for source in sources(published(name), algorithm).values()) == num_bytes


@pytest.mark.parametrize(("name", "num_tensors"), [("R1", 91_991), ("V3.2", 92_425)])
def test_tensor_counts(published, name, num_tensors):
    repeated = (
        2  # The NextN layer's copies of the embedding and the head, which are the target's and are not read again.
    )
    assert len(sources(published(name), "NEXTN")) + repeated == num_tensors


def test_every_tensor_of_v41_is_planned_or_belongs_to_vision(published):
    planned = sources(published("V4.1-Flash"), "DSPARK")
    toy = open_checkpoint(TOYS / "deepseek-v41")
    skipped = toy.headers.keys() - sources(toy, "DSPARK").keys()
    assert all(name.startswith(("vision.", "aligner.", "image_")) for name in skipped)
    # The toy has the published names, with one layer of vision where the release has 32.
    num_in_a_vision_layer = sum(name.startswith("vision.blocks.0.") for name in skipped)
    assert len(planned) + len(skipped) + 31 * num_in_a_vision_layer == 96_085


@pytest.mark.parametrize(
    ("name", "tensor", "shape", "dtype"),
    [
        ("R1", "model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv", (5, 56), torch.float32),
        ("R1", "model.layers.61.eh_proj.weight", (7168, 14336), torch.bfloat16),
        ("V3.2", "model.layers.61.self_attn.indexer.wq_b.weight", (8192, 1536), FP8),
        ("V2-Lite", "model.layers.26.mlp.shared_experts.up_proj.weight", (2816, 2048), torch.bfloat16),
        ("V4-Pro", "layers.60.ffn.experts.383.w2.weight", (7168, 1536), torch.int8),
        ("V4-Pro", "layers.60.ffn.experts.383.w2.scale", (7168, 96), E8M0),
        ("V4-Pro", "layers.0.attn.compressor.ape", (128, 512), torch.float32),
        ("V4-Pro", "mtp.0.attn.wo_a.weight", (16384, 4096), FP8),
    ],
)
def test_tensors(published, name, tensor, shape, dtype):
    source = sources(published(name), "NONE" if name == "V2-Lite" else "NEXTN")[tensor]
    assert (source.shape, source.dtype) == (shape, dtype)


@pytest.mark.parametrize(
    ("name", "fp8", "bytes_per_token"),
    [("R1", False, 70_272), ("R1", True, 39_528), ("V3.2", False, 78_141), ("V4-Flash", True, 3_829)],
)
def test_cache_bytes_per_token(published, name, fp8, bytes_per_token):
    pool = group_streams(plans(published(name), "NONE")[0].streams, None)[0]
    assert CacheFormat(torch.bfloat16, fp8, fp8_index_keys=True).page_bytes(pool) // pool.page_tokens == bytes_per_token


def test_v41_keeps_890_bytes_a_token_and_skips_all_but_a_tail(published):
    plan = WeightPlan(published("V4.1-Flash"), may_skip_rows=True)
    plan_model(plan)
    pools = group_streams(plan.streams, None)
    assert CacheFormat(torch.bfloat16, fp8=True, fp4=True).page_bytes(pools[0]) == 890 * pools[0].page_tokens
    assert tail_tokens(pools) + 1 == 2414 + 127  # The first late layer's outputs, and the window before them.
    assert plan.host_table_bytes == (384_006_168 + 384_016_682) * 264


@pytest.mark.parametrize(
    ("toy", "algorithm"), [("deepseek-v3", "NEXTN"), ("deepseek-v4", "NEXTN"), ("deepseek-v4-dspark", "DSPARK")]
)
def test_a_config_alone_gives_the_tensors_on_disk(toy, algorithm):
    planned = {name: (s.dtype, s.shape) for name, s in sources(open_checkpoint(TOYS / toy, "dummy"), algorithm).items()}
    repeated = {"model.layers.4.embed_tokens.weight", "model.layers.4.shared_head.head.weight"}
    headers = open_checkpoint(TOYS / toy).headers
    assert planned == {name: (header.dtype, header.shape) for name, header in headers.items() if name not in repeated}


@pytest.mark.parametrize(
    ("shape", "name", "algorithm"),
    [
        ("v2-lite", "V2-Lite", "NONE"),
        ("v3", "R1", "NEXTN"),
        ("v3.2", "V3.2", "NEXTN"),
        ("v4-flash", "V4-Flash", "NEXTN"),
        ("v4-pro", "V4-Pro", "NEXTN"),
        ("v4-flash-dspark", "V4-Flash-DSpark", "DSPARK"),
        ("v4.1-flash", "V4.1-Flash", "DSPARK"),
    ],
)
def test_the_benchmarks_shapes_are_the_published_ones(published, tmp_path, shape, name, algorithm):
    expected = sources(published(name), algorithm)
    assert sources(open_checkpoint(write_config(shape, tmp_path), "dummy"), algorithm) == expected
