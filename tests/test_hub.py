"""Fetching a model, from a hub that is stood in for by folders."""

import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CheckpointError, SettingsError
from lockstep.startup import declare
from lockstep.system import hub
from lockstep.system.gguf_hub import Repository
from lockstep.system.hub import find_model
from tests.engine.driving import TOYS, small


@pytest.mark.parametrize(("has_config", "expected"), [(True, "1" * 40), (False, "v2")])
def test_the_files_are_of_the_commit_that_the_config_came_from(has_config, expected, monkeypatch, tmp_path):
    def one_file(name, file, revision):
        if not has_config:
            raise EntryNotFoundError(file)
        return tmp_path / {"v2": "1" * 40}[revision] / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", one_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, revision, **_: tmp_path / revision)
    monkeypatch.setattr(hub, "list_repository", lambda name, revision: Repository(name, "1" * 40, ()))
    assert find_model("some/model", "v2", with_weights=False) == tmp_path / expected


class Hub:
    """Has the toy V3 as org/model, and its drafter as org/drafter."""

    def __init__(self, folder):
        self.remote = folder / "remote"
        self.cache = folder / "cache"
        shutil.copytree(TOYS / "deepseek-v3", self.remote / "org/model")
        shutil.copytree(TOYS / "deepseek-v3-nextn", self.remote / "org/drafter")

    def download(self, name, revision, patterns):
        (self.cache / name).mkdir(parents=True, exist_ok=True)
        for path in (self.remote / name).iterdir():
            if any(fnmatch(path.name, pattern) for pattern in patterns):
                shutil.copyfile(path, self.cache / name / path.name)
        return self.cache / name

    def edit(self, file, change):
        path = self.remote / "org" / file
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))

    @property
    def num_weight_files_fetched(self):
        return len(list(self.cache.rglob("*.safetensors")))


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    fake = Hub(tmp_path)
    monkeypatch.setattr(hub, "_download", fake.download)
    return fake


def declare_both(model="org/model", **settings):
    drafter = {"speculative_algorithm": "NEXTN", "speculative_draft_model_path": "org/drafter"}
    return declare.declare_models(small(model, **drafter | settings), Layout())


W4AFP8 = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"experts": {"quant_algo": "W4A8_AWQ"}}}


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model/config.json", {"model_type": "gpt_oss", "quantization_config": {"quant_method": "x"}}, "gpt_oss"),
        ("model/config.json", {"quantization_config": {"quant_method": "awq", "bits": 4}}, "awq"),
        ("model/config.json", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ("model/config.json", {"quantization_config": {"quant_method": "w4afp8"}}, "w4afp8"),
        ("model/config.json", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
        ("model/hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "hf_quant_config.json.*NVFP4"),
        ("model/hf_quant_config.json", {"quantization": W4AFP8}, "hf_quant_config.json.*W4AFP8"),
        ("model/config.json", {"n_group": 5}, "n_group must divide"),
        ("drafter/config.json", {"architectures": ["LlamaForCausalLMEagle3"]}, "EAGLE3"),
        ("drafter/config.json", {"hidden_act": "gelu"}, "drafter.*hidden_act"),
        ("drafter/hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "drafter.*NVFP4"),
    ],
)
def test_a_fault_in_a_config_is_refused_before_the_download(fake_hub, file, change, message):
    fake_hub.edit(file, change)
    with pytest.raises(CheckpointError, match=message):
        declare_both()
    assert fake_hub.num_weight_files_fetched == 0


def test_a_method_that_only_a_file_of_its_own_declares_is_refused(fake_hub):
    fake_hub.edit("model/config.json", {"quantization_config": None})
    fake_hub.edit("model/quantize_config.json", {"bits": 4, "group_size": 128})
    with pytest.raises(CheckpointError, match=r"quantize_config\.json declares GPTQ"):
        declare_both()
    assert fake_hub.num_weight_files_fetched == 0


@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"context_length": 10**6}])
def test_flags_that_do_not_suit_the_config_are_refused_before_the_download(fake_hub, settings):
    with pytest.raises(SettingsError):
        declare_both(**settings)
    assert fake_hub.num_weight_files_fetched == 0


def test_a_model_whose_weights_are_here_is_declared_once(fake_hub, monkeypatch):
    declared = []
    plan_model = declare.plan_model
    monkeypatch.setattr(declare, "plan_model", lambda plan: declared.append(plan) or plan_model(plan))
    for model, num_declarations in (("deepseek-v3", 1), ("org/model", 2), ("org/model", 1)):
        declared.clear()
        models = declare_both(model)
        assert all(plan.checkpoint.headers for plan in models.weight_plans)
        assert len(declared) == num_declarations
    assert fake_hub.num_weight_files_fetched == 4
