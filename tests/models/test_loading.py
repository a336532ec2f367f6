"""Checkpoints and settings that cannot be served fail at start-up, naming the cause; variants that can, load."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.ops.reference.matrices import dequantize
from lockstep.ops.types import Experts, Matrix
from lockstep.protocol.errors import CapacityError, CheckpointError, SettingsError
from lockstep.protocol.messages import LogprobQuery
from lockstep.startup import start as startup
from lockstep.startup.load import load_weights
from lockstep.startup.memory.budget import MemoryBudget
from tests.engine.driving import TOYS, golden, request, run, start

O_PROJ = "model.layers.1.self_attn.o_proj.weight"


def edited(folder, toy="deepseek-v3", tensors=lambda tensors: None, **config):
    """A copy of a toy in one file, with its tensors changed in place by `tensors`, and its config by `config`."""
    stored = {name: value for path in (TOYS / toy).glob("*.safetensors") for name, value in load_file(path).items()}
    tensors(stored)
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((TOYS / toy / "config.json").read_text()) | config))
    return folder


def scores(core, toy):
    return run(core, [request(0, golden(toy)[0]["input_ids"], logprobs=LogprobQuery(prompt_start=0), max_new_tokens=8)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(O_PROJ), f"lacks {O_PROJ}"),
        (lambda t: t.pop(O_PROJ + "_scale_inv"), f"lacks {O_PROJ}_scale_inv"),
        (lambda t: t.pop("model.layers.4.enorm.weight"), "lacks model.layers.4.enorm.weight"),
        (lambda t: t.update({O_PROJ: t[O_PROJ][:, 1:].contiguous()}), rf"{O_PROJ} has the shape \[128, 255\]"),
        (lambda t: t.update({O_PROJ: t[O_PROJ].view(torch.int8)}), f"{O_PROJ} is stored as torch.int8"),
        (lambda t: t.update({O_PROJ: t[O_PROJ].bfloat16()}), f"holds {O_PROJ}_scale_inv, which no layer"),
        (lambda t: t.update({"model.layers.2.extra": torch.ones(1)}), "holds model.layers.2.extra, which no layer"),
        (lambda t: t.update({"model.layers.4.extra": torch.ones(1)}), "holds model.layers.4.extra, which no layer"),
        (
            lambda t: t.update({"model.norm.weight": torch.ones(128).int()}),
            "model.norm.weight is stored as torch.int32",
        ),
    ],
)
def test_bad_tensors(tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        start(edited(tmp_path, tensors=change), speculative_algorithm="NEXTN")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda path: path.write_bytes(path.read_bytes()[:-100]),
            "00002-of-000003.safetensors is truncated or damaged",
        ),
        (
            lambda path: path.write_text("version https://git-lfs"),
            "00002-of-000003.safetensors is truncated or damaged",
        ),
        (lambda path: path.unlink(), "00002-of-000003.safetensors is listed in model.safetensors.index.json but"),
        (lambda path: path.with_name("config.json").unlink(), "cannot read .*config.json"),
        (lambda path: path.with_name("config.json").write_text("{"), "config.json is not valid JSON"),
    ],
)
def test_bad_files(tmp_path, damage, message):
    shutil.copytree(TOYS / "deepseek-v3", tmp_path / "model")
    damage(tmp_path / "model" / "model-00002-of-000003.safetensors")
    with pytest.raises(CheckpointError, match=message):
        start(tmp_path / "model")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"model_type": "gpt2"}, "gpt2 is not supported"),
        ({"model_type": "deepseek_v5"}, "deepseek_v5 is not supported"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "EAGLE3"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"n_group": 5}, "n_group must divide"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": None}, "float8_e4m3fn, which config.json"),
        ({"vocab_size": 700}, r"embed_tokens.weight has the shape \[768, 128\], but config.json implies \[700, 128\]"),
    ],
)
def test_bad_configs(override, message):
    with pytest.raises(CheckpointError, match=message):
        start("deepseek-v3", json_model_override_args=override)


def drafter(algorithm, toy=None):
    return {"speculative_algorithm": algorithm, "speculative_draft_model_path": toy and str(TOYS / toy)}


@pytest.mark.parametrize(
    ("model", "settings", "error", "message"),
    [
        ("/no/such/folder", {}, CheckpointError, "/no/such/folder does not exist"),
        ("model.Q8_0.gguf", {}, CheckpointError, "GGUF"),
        ("deepseek-v3-nextn", {}, CheckpointError, "--speculative-draft-model-path"),
        ("deepseek-v3", drafter("DSPARK"), CheckpointError, "DSpark is supported for DeepSeek-V4"),
        ("deepseek-v4", drafter("DSPARK"), CheckpointError, "no DSpark drafter"),
        ("deepseek-v4-dspark", drafter("NEXTN"), CheckpointError, "use --speculative-algorithm DSPARK"),
        ("deepseek-v4", drafter("NEXTN", "deepseek-v3-nextn"), CheckpointError, "drafts for deepseek_v3"),
        ("deepseek-v3", drafter("MEDUSA"), SettingsError, "--speculative-algorithm must be one of .*NEXTN"),
        ("deepseek-v3", {"context_length": 20_000}, SettingsError, "above the model's 16384"),
        ("deepseek-v3", {"kernel_backend": "cuda"}, SettingsError, "does not run on --device cpu"),
        ("deepseek-v4", {"page_size": 64}, SettingsError, "multiple of 128"),
        ("deepseek-v3", {"max_total_tokens": 10**12}, CapacityError, "too little memory for --max-total-tokens"),
        ("deepseek-v3", {"mem_fraction_static": 1e-9}, CapacityError, "--mem-fraction-static"),
    ],
)
def test_bad_settings(model, settings, error, message):
    with pytest.raises(error, match=message):
        start(model, **settings)


def test_weights_that_do_not_fit_are_refused_before_loading(monkeypatch):
    budget = MemoryBudget(total_bytes=10**9, free_bytes=10**6, host_bytes=0, is_dedicated=False)
    monkeypatch.setattr(MemoryBudget, "measure", lambda *_: budget)
    with pytest.raises(CapacityError, match="the weights need"):
        start("deepseek-v3")


def test_unlike_vocabularies_are_refused(tmp_path):
    tokenizer = json.loads((TOYS / "deepseek-v3" / "tokenizer.json").read_text(encoding="utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (edited(tmp_path) / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(CheckpointError, match=r"vocabulary .* first at 'a'"):
        start("deepseek-v3", **drafter("STANDALONE", tmp_path))
    with pytest.raises(CheckpointError, match=r"vocabulary .* 700 tokens against 768"):
        start("deepseek-v3", **drafter("STANDALONE", edited(tmp_path, vocab_size=700)))


def test_a_hash_table_that_names_no_expert_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="tid2eid names an expert outside"):
        start(edited(tmp_path, "deepseek-v4", lambda tensors: tensors["layers.0.ffn.gate.tid2eid"].fill_(16)))


@pytest.mark.parametrize(("toy", "algorithm"), [("deepseek-v4", "NEXTN"), ("deepseek-v4-dspark", "DSPARK")])
def test_a_v4_drafter_may_hold_copies_of_the_embedding_and_the_head(tmp_path, toy, algorithm):
    def add_copies(tensors):
        tensors["mtp.0.emb.tok_emb.weight"] = tensors["embed.weight"].clone()
        tensors["mtp.0.head.weight"] = tensors["head.weight"].clone()

    core = start(edited(tmp_path, toy, add_copies), speculative_algorithm="AUTO")
    assert core.info.settings.speculative_algorithm == algorithm
    (reply,) = scores(core, toy)
    assert [reply] == scores(start(toy), toy)
    assert sum(reply.accepted) > 0


@pytest.mark.parametrize(
    ("toy", "settings"),
    [
        ("deepseek-v3", {"speculative_algorithm": "NEXTN"}),
        ("deepseek-v4-dspark", {"speculative_algorithm": "DSPARK", "cpu_offload_gb": 0.0005}),
    ],
)
def test_loading_again_keeps_every_address(tmp_path, monkeypatch, toy, settings):
    def reverse_rows(tensors):
        for name, tensor in tensors.items():
            if name.endswith(".weight"):
                tensors[name] = tensor[torch.arange(len(tensor)).flip(0)]

    def addresses(models):
        found = []
        for value in (weight.value for plan in models.weight_plans for weight in plan.weights):
            if isinstance(value, Experts):
                found += [value.addresses.data_ptr(), value.addresses.tolist()]
            elif isinstance(value, Matrix):
                found += [tensor.data_ptr() for tensor in (value.data, value.scales) if tensor is not None]
            elif value is not None:
                found.append(value.data_ptr())
        return found

    spy = mock.Mock(wraps=load_weights)
    monkeypatch.setattr(startup, "load_weights", spy)
    core = start(edited(tmp_path, toy), disable_radix_cache=True, **settings)
    models, ops, num_on_host, _ = spy.call_args.args
    assert any(num_on_host) == ("cpu_offload_gb" in settings)
    old_scores = scores(core, toy)  # This records the steps.
    old_addresses = addresses(models)

    (tmp_path / "model.safetensors").unlink()
    edited(tmp_path, toy, reverse_rows)
    load_weights(models, ops, num_on_host)
    assert addresses(models) == old_addresses
    assert scores(core, toy) == scores(start(tmp_path), toy) != old_scores


@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.float32])
def test_v4_with_fp8_experts(tmp_path, scale_dtype):
    def widen(tensors):
        """Exactly: an MXFP4 value times a nearby power of two is an FP8 value."""
        for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.int8]:
            data, scale_name = tensors[name].view(torch.uint8), name.replace(".weight", ".scale")
            scales = tensors[scale_name].view(torch.uint8)
            values = dequantize(Matrix(format="mxfp4", n=len(data), k=2 * data.shape[1], data=data, scales=scales))
            scale = torch.exp2(scales.max().float() - 127 - 6).view(1, 1)
            tensors[name], tensors[scale_name] = (values / scale).to(torch.float8_e4m3fn), scale.to(scale_dtype)

    (packed,) = scores(start("deepseek-v4", dtype="float32"), "deepseek-v4")
    (wide,) = scores(start(edited(tmp_path, "deepseek-v4", widen, expert_dtype="fp8"), dtype="float32"), "deepseek-v4")
    assert wide.tokens == packed.tokens
    assert [s.logprob for s in wide.prompt] == pytest.approx([s.logprob for s in packed.prompt], abs=1e-4)


@pytest.mark.parametrize(
    ("toy", "algorithm"), [("deepseek-v32", "NEXTN"), ("deepseek-v4", "NEXTN"), ("deepseek-v4-dspark", "DSPARK")]
)
def test_dummy_weights_need_only_a_config_and_repeat(tmp_path, toy, algorithm):
    shutil.copyfile(TOYS / toy / "config.json", tmp_path / "config.json")
    replies = scores(start(tmp_path, load_format="dummy"), toy)
    assert replies == scores(start(tmp_path, load_format="dummy", speculative_algorithm=algorithm), toy)
    assert replies[0].finish.reason == "length"
    assert len(set(replies[0].tokens)) > 4


def test_an_override_can_cut_layers_off_and_keep_the_drafter():
    whole, cut = (
        start("deepseek-v3"),
        start("deepseek-v3", json_model_override_args={"num_hidden_layers": 2}, **drafter("NEXTN")),
    )
    assert scores(cut, "deepseek-v3")[0].accepted
    assert scores(cut, "deepseek-v3") != scores(whole, "deepseek-v3")
    assert cut.info.fingerprint != whole.info.fingerprint == start("deepseek-v3", **drafter("NEXTN")).info.fingerprint


def test_fp8_weights_stay_fp8():
    stored = sum(path.stat().st_size for path in (TOYS / "deepseek-v3").glob("*.safetensors"))
    core = start("deepseek-v3", dtype="float32", kernel_backend="reference")
    experts = core.runner._model._blocks[1].mlp._experts.value
    assert {matrix.data.dtype for matrix in experts.gate_up + experts.down} == {torch.float8_e4m3fn}
    assert core.info.weight_bytes < stored


@pytest.mark.parametrize(
    ("toy", "settings", "expected"),
    [
        ("deepseek-v3", {}, ("NEXTN", True, 7)),
        ("deepseek-v3", {"speculative_num_steps": 2}, ("NEXTN", False, 2)),
        ("deepseek-v3", {"speculative_num_steps": 2, "speculative_adaptive": True}, ("NEXTN", True, 2)),
        ("deepseek-v4-dspark", {}, ("DSPARK", True, 5)),
        ("deepseek-v4-dspark", {"json_model_override_args": {"num_hidden_layers": 2}}, ("NGRAM", True, 7)),
    ],
)
def test_auto_takes_the_checkpoints_own_drafter(toy, settings, expected):
    resolved = start(toy, speculative_algorithm="AUTO", **settings).info.settings
    assert (resolved.speculative_algorithm, resolved.speculative_adaptive, resolved.speculative_num_steps) == expected


def test_auto_looks_up_ngrams_where_the_drafter_is_missing_or_too_large(tmp_path, monkeypatch, caplog):
    def drop_nextn(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.4.")]:
            del tensors[name]

    stripped = start(edited(tmp_path, tensors=drop_nextn), speculative_algorithm="AUTO")
    assert stripped.info.settings.speculative_algorithm == "NGRAM"
    budget = MemoryBudget(total_bytes=10**9, free_bytes=10**9, host_bytes=0, is_dedicated=False)
    monkeypatch.setattr(MemoryBudget, "measure", lambda *_: budget)
    fraction = (stripped.info.weight_bytes * 1.15 + stripped.info.cache_bytes) / budget.total_bytes
    tight = start("deepseek-v3", speculative_algorithm="AUTO", mem_fraction_static=fraction)
    assert tight.info.settings.speculative_algorithm == "NGRAM"
    assert "drafter does not fit in memory" in caplog.text
