"""llama.cpp's conversions of the DeepSeek toys, their drafters, and the layouts of other makers."""

import re
import shutil

import numpy as np
import pytest

from lockstep.gguf.config import model_config
from lockstep.gguf.file import open_gguf
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CheckpointError
from lockstep.startup.declare import declare_models
from tests.engine.driving import TOYS, golden, run, run_alone
from tests.engine.test_golden import assert_float32, requests_for
from tests.gguf import files
from tests.gguf.files import Contents, Stored, read
from tests.gguf.running import BACKENDS, assert_close, score, start_gguf, start_settings

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=() if name == BACKENDS[-1] else slow) for name in BACKENDS]
)
def test_the_lossless_file_gives_the_golden_output(backend):
    cases = golden("deepseek-v4")
    replies = run(start_gguf(files.V4, kernel_backend=backend), requests_for(cases))
    for case, reply in zip(cases, replies, strict=True):
        assert_float32(case, reply, None)


def test_v41_and_its_drafter_give_the_golden_output():
    cases = golden("deepseek-v41")[:2]
    core = start_gguf(files.V41, speculative_algorithm="DSPARK", page_size=16)
    for case, reply in zip(cases, run(core, requests_for(cases)), strict=True):
        assert_float32(case, reply, case["drafts"]["dspark"])


@pytest.mark.parametrize("parts", [(files.V3, files.V3_SECOND), (files.V32,)], ids=["v3", "v32"])
def test_a_quantised_file_matches_its_decoded_weights_and_nearly_its_checkpoint(parts, tmp_path):
    decoded = start_gguf(read(*parts).decoded().write(tmp_path / "decoded.gguf"), kernel_backend="reference")
    core = start_gguf(parts[0])
    assert_close(score(core, 100), score(decoded, 100))
    case = golden("deepseek-v32" if parts[0] == files.V32 else "deepseek-v3")[0]
    (reply,) = run(core, requests_for([case]))
    assert reply.tokens == case["output_ids"]


@pytest.mark.parametrize(
    ("path", "toy", "algorithm", "depth", "of_llama_cpp"),
    [
        pytest.param(files.V4, "deepseek-v4", "NEXTN", 3, 439 / 531, marks=slow),
        (files.V4, "deepseek-v4", "DSPARK", 5, 478 / 688),
        pytest.param(files.V32, "deepseek-v32", "NEXTN", 3, 402 / 667, marks=slow),
    ],
)
def test_drafts_are_accepted_as_often_as_in_llama_cpp(path, toy, algorithm, depth, of_llama_cpp):
    core = start_gguf(path, speculative_algorithm=algorithm, speculative_num_steps=depth)
    replies = run(core, requests_for(golden(toy)))
    accepted = sum(sum(reply.accepted) for reply in replies) / sum(reply.num_drafts for reply in replies)
    assert accepted > of_llama_cpp - 0.04


@pytest.mark.parametrize(
    ("path", "algorithm"),
    [(files.V4, "DSPARK"), pytest.param(files.V4, "NEXTN", marks=slow), pytest.param(files.V32, "NEXTN", marks=slow)],
)
def test_the_default_formats_pass_the_self_check_and_keep_the_promise(path, algorithm):
    requests = requests_for(golden("deepseek-v4")[5:8])
    drafting = start_gguf(path, dtype="auto", speculative_algorithm=algorithm, skip_self_check=False)
    assert run(drafting, requests) == run_alone(start_gguf(path, dtype="auto"), requests)


def declared(path, **settings):
    resolved = declare_models(start_settings(path, **{"speculative_algorithm": "AUTO"} | settings), Layout()).settings
    return resolved.speculative_algorithm, resolved.speculative_draft_model_path


def test_a_drafter_is_found_beside_its_model(tmp_path, caplog):
    assert declared(files.V4) == ("DSPARK", str(files.DSPARK))
    assert declared(files.V4, speculative_algorithm="NEXTN") == ("NEXTN", str(files.MTP))
    assert declared(files.V4, speculative_algorithm="NGRAM") == ("NGRAM", None)
    assert declared(files.V41) == ("DSPARK", str(files.V41_DSPARK))
    assert declared(files.V32) == ("NEXTN", None)
    assert declared(files.V3) == ("NGRAM", None)

    (tmp_path / "BF16").mkdir()
    model = shutil.copy(files.V4, tmp_path / "BF16")
    assert declared(model) == ("NGRAM", None)
    with pytest.raises(CheckpointError, match=r"no dspark-\*\.gguf for it lies beside it"):
        declared(model, speculative_algorithm="DSPARK")
    (tmp_path / files.DSPARK.name).write_bytes(files.DSPARK.read_bytes()[:-1000])
    assert declared(model, speculative_draft_model_path=str(files.MTP)) == ("NEXTN", str(files.MTP))
    mtp = shutil.copy(files.MTP, tmp_path)
    assert declared(model) == ("NEXTN", mtp)
    assert f"passing over a drafter: {tmp_path / files.DSPARK.name} is truncated" in caplog.text


def test_files_and_folders_draft_for_one_another():
    nextn = str(TOYS / "deepseek-v3-nextn")
    assert declared(files.V3, speculative_algorithm="NEXTN", speculative_draft_model_path=nextn) == ("NEXTN", nextn)
    assert declared("deepseek-v4", speculative_draft_model_path=str(files.DSPARK))[0] == "DSPARK"
    assert declared("deepseek-v41", speculative_draft_model_path=str(files.V41_DSPARK))[0] == "DSPARK"
    assert declared("deepseek-v4", speculative_draft_model_path=str(files.V3))[0] == "STANDALONE"
    with pytest.raises(CheckpointError, match="drafts for deepseek_v4, but the model is deepseek_v3"):
        declared(files.V3, speculative_draft_model_path=str(files.MTP))
    with pytest.raises(CheckpointError, match="is a drafter: give it with -md"):
        declared(files.MTP)


def as_in_2025(contents):
    """With an unsplit attn_kv_b, and the heads' sizes in the plain keys."""
    old = contents.without("attn_k_b", "attn_v_b", "_mla").with_keys(
        {"deepseek2.attention.key_length": 48, "deepseek2.attention.value_length": 32}
    )
    for layer in range(4):
        keys = contents.tensors[f"blk.{layer}.attn_k_b.weight"].values.transpose(0, 2, 1)
        values = contents.tensors[f"blk.{layer}.attn_v_b.weight"].values
        old.tensors[f"blk.{layer}.attn_kv_b.weight"] = Stored.of(
            np.concatenate([keys, values], 1).reshape(-1, 128), "Q8_0"
        )
    return old


def test_the_older_layouts_of_v3(tmp_path):
    current = read(files.V3, files.V3_SECOND)
    expected = score(start_gguf(files.V3))
    old = as_in_2025(current)
    of_old = score(start_gguf(old.write(tmp_path / "old.gguf"), skip_self_check=False))
    assert_close(of_old, score(start_gguf(old.decoded().write(tmp_path / "decoded.gguf"))))
    assert np.abs(np.subtract(of_old, expected)).mean() < 0.05  # The keys' half was rounded once more.

    # ik_llama.cpp's has all three tensors, and its halves have two axes.
    for name, tensor in current.tensors.items():
        if re.search("attn_[kv]_b", name):
            old.tensors[name] = tensor._replace(shape=(tensor.shape[0] * tensor.shape[1], tensor.shape[2]))
    assert score(start_gguf(old.write(tmp_path / "ik.gguf"))) == expected


def test_a_published_model_without_group_keys_routes_as_it_was_trained(tmp_path):
    contents = read(files.V3, files.V3_SECOND).without("expert_group", "_exps")
    contents.metadata |= {"deepseek2.embedding_length": 7168, "deepseek2.expert_count": 256}
    contents.tensors["blk.1.ffn_down_exps.weight"] = Stored.of(np.zeros((256, 1, 1)))
    config = model_config(open_gguf(contents.write(tmp_path / "r1.gguf")))
    assert (config["n_group"], config["topk_group"]) == (8, 4)


def test_v32_under_the_name_of_v3(tmp_path):
    contents = read(files.V32)
    metadata = {key.replace("deepseek32", "deepseek2"): value for key, value in contents.metadata.items()}
    relabelled = Contents(metadata | {"general.architecture": "deepseek2"}, contents.tensors)
    expected = score(start_gguf(files.V32))  # The prompt is shorter than the indexer's choice.
    assert score(start_gguf(relabelled.write(tmp_path / "whole.gguf"))) == expected
    relabelled.tensors = relabelled.without("indexer", "blk.4.").tensors
    assert_close(score(start_gguf(relabelled.write(tmp_path / "bare.gguf"))), expected)


def as_ds4(contents):
    """F16 and Q8_0, with a NextN layer that is claimed and absent."""
    for name, tensor in contents.tensors.items():
        if re.search(r"token_embd|gate_inp|hc_\w*fn|compressor_(kv|gate|ape)|indexer\.", name):
            contents.tensors[name] = Stored.of(tensor.values, "F16")
        elif len(tensor.shape) == 2 and tensor.is_float:
            contents.tensors[name] = Stored.of(tensor.values, "Q8_0")
    return contents.with_keys({"deepseek4.nextn_predict_layers": 1, "deepseek4.expert_group_count": 0})


def as_early_fork(contents):
    def rename(name):
        name = name.replace("attn_kv.", "attn_kv_latent.").replace("output_hc", "hc_head")
        name = name.replace("attn_compressor", "attn_compress").replace("indexer_compressor", "indexer.compress")
        return name.rpartition(".")[0] if re.search("hc_|_ape|sinks|tid2eid|exp_probs_b", name) else name

    return contents.renamed(rename)


def with_all_in_blocks(contents):
    """llama-quantize can be told to round any tensor with two axes."""
    for name, tensor in contents.tensors.items():
        if len(tensor.shape) == 2 and tensor.is_float:
            contents.tensors[name] = Stored.of(tensor.values, "Q5_1")
    return contents


@pytest.mark.parametrize("variant", [as_ds4, as_early_fork, pytest.param(with_all_in_blocks, marks=slow)])
def test_the_variants_of_v4(variant, tmp_path):
    contents = variant(read(files.V4))
    plain = read(files.V4)
    plain.tensors = dict(zip(plain.tensors, contents.decoded().tensors.values(), strict=True))
    expected = score(start_gguf(plain.write(tmp_path / "plain.gguf")))
    assert_close(score(start_gguf(contents.write(tmp_path / "variant.gguf"))), expected)


def ds4_mtp():
    contents = read(files.MTP)
    joined = contents.tensors.pop("blk.4.nextn.eh_proj.weight")
    for name, half in zip(("e_proj", "h_proj"), np.split(joined.data, 2, axis=1), strict=True):
        contents.tensors[f"blk.4.{name}.weight"] = joined._replace(shape=(128, 128), data=half)
    tensors = contents.without("token_embd", "output.weight", "output_norm").tensors
    assert len(tensors) == 32
    return Contents({"general.architecture": "deepseek4_mtp_support"}, tensors).renamed(
        lambda name: "mtp.0." + re.sub(r"blk\.4\.|nextn\.|shared_head_", "", name).replace("output_hc", "hc_head")
    )


def ds4_dspark():
    outer = {"fc": "0.main_proj", "enc.output_norm": "0.main_norm", "output_norm": "2.norm", "output_hc": "2.hc_head"}
    outer |= {"markov_": "2.markov_head.markov_", "conf_proj": "2.confidence_head.proj", "blk.": ""}
    keys = {"block_size": 5, "markov_rank": 16, "noise_token_id": 767, "stage_count": 3, "target_layer_ids": [1, 2, 3]}
    metadata = {"general.architecture": "deepseek4-dspark"} | {f"dspark.{name}": value for name, value in keys.items()}

    def rename(name):
        prefix = next(prefix for prefix in outer if name.startswith(prefix))
        return f"mtp.{outer[prefix]}{name.removeprefix(prefix)}"

    return Contents(metadata, read(files.DSPARK).tensors).renamed(rename)


@pytest.mark.parametrize(
    ("make", "name", "algorithm"),
    [(ds4_mtp, "V4-Flash-MTP-Q4K-Q8_0-F32.gguf", "NEXTN"), (ds4_dspark, "V4-Flash-DSpark-support.gguf", "DSPARK")],
)
def test_the_drafters_of_ds4_draft_as_those_of_llama_cpp(make, name, algorithm, tmp_path):
    make().write(tmp_path / name)
    shutil.copy(files.V4, tmp_path)
    requests = requests_for(golden("deepseek-v4")[6:7])
    (expected,) = run(start_gguf(files.V4, speculative_algorithm=algorithm), requests)
    (reply,) = run(start_gguf(tmp_path, speculative_algorithm=algorithm, skip_self_check=False), requests)
    assert (reply.first_draft, reply.accepted) == (expected.first_draft, expected.accepted)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "gemma3"}, "the architecture 'gemma3' is not supported"),
        ({"deepseek4.attention.temperature_scale": 0.1}, "attention.temperature_scale 0.1.* is not supported"),
        ({"deepseek4.final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0 is not supported"),
        ({"deepseek4.attention.causal": False}, "is_causal false is not supported"),
        ({"deepseek4.rope.scaling.type": "longrope"}, "longrope"),
        ({"deepseek4.hyper_connection.count": 2}, "hc_mult"),
        ({"deepseek4.swiglu_clamp_shexp": [1.0] * 4}, "one value for all layers"),
        ({"deepseek4.expert_gating_func": 3}, "expert_gating_func 3"),
        ({"deepseek4.expert_count": 2**20}, "expert_count is 1048576, but"),
        ({"deepseek4.block_count": 2**24}, "block_count is 16777216, but"),
        ({"deepseek4.rope.dimension_count": 2**40}, "which no model has"),
        ({"deepseek4.attention.q_lora_rank": 32}, r"wq_a.weight has the shape \[64, 128\], but x.gguf implies"),
    ],
)
def test_a_key_that_would_change_the_arithmetic_is_refused(keys, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        declared(read(files.V4).with_keys(keys).write(tmp_path / "x.gguf"))


def test_a_tensor_that_is_missing_or_unknown_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"lacks layers\.2\.attn\.wq_b\.weight"):
        declared(read(files.V4).without("blk.2.attn_q_b").write(tmp_path / "x.gguf"))
    contents = read(files.V4)
    contents.tensors["blk.1.attn_gate.weight"] = Stored.of([1.0])
    with pytest.raises(CheckpointError, match=r"holds layers\.1\.attn_gate\.weight, which no layer"):
        declared(contents.write(tmp_path / "x.gguf"))


def test_engram_tables_that_were_rounded_are_refused(tmp_path):
    contents = read(files.V41)
    table = contents.tensors["per_layer_token_embd.weight"].values
    contents.tensors["per_layer_token_embd.weight"] = Stored.of(table, "Q8_0")
    with pytest.raises(CheckpointError, match="Engram's tables are Q8_0"):
        declared(contents.write(tmp_path / "x.gguf"))
    contents.tensors["per_layer_token_embd.weight"] = Stored.of(table * 1.01)
    with pytest.raises(CheckpointError, match="not converted from DeepSeek's FP8"):
        start_gguf(contents.write(tmp_path / "x.gguf"))


def test_the_fingerprint_covers_the_bytes_of_the_file(tmp_path):
    def fingerprint(contents, name):
        return start_gguf(contents.write(tmp_path / name)).info.fingerprint

    original = read(files.V4)
    changed = read(files.V4)
    experts = changed.tensors["blk.3.ffn_up_exps.weight"]
    data = experts.data.copy()
    data[-1, -1, -1] ^= 1
    changed.tensors["blk.3.ffn_up_exps.weight"] = experts._replace(data=data)
    same = fingerprint(original, "a.gguf")
    assert fingerprint(original, "b.gguf") == same
    assert fingerprint(changed, "c.gguf") != same
    assert fingerprint(original.with_keys({"tokenizer.ggml.add_bos_token": False}), "d.gguf") != same
