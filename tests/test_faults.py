"""docs/faults.md names real tests. The faults that no other file has a place for are tested here."""

import json
import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch

from lockstep.ops import load_ops
from lockstep.protocol.errors import CheckpointError, EngineError
from tests.engine.driving import TOYS, golden, request, run, start
from tests.server.process import CODE, SMALL, V3, Server

TESTS = Path(__file__).parent


def test_every_kind_has_a_row_and_every_named_test_exists():
    page = (TESTS.parent / "docs/faults.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| (\d+) \|", page, re.MULTILINE) == [str(kind) for kind in range(1, 41)]
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", page)
    assert len(named) == page.count("::") > 0
    assert [(file, name) for file, name in named if f"def {name}(" not in (TESTS / file).read_text("utf-8")] == []


def edited_copy(tmp_path, **changes):
    folder = shutil.copytree(V3, tmp_path / "model")
    for name, fields in changes.items():
        file = folder / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | fields))
    return folder


def test_a_drafter_with_a_shorter_context_changes_nothing(tmp_path):
    drafter = edited_copy(tmp_path, config={"max_position_embeddings": 64, "rope_scaling": None})
    prompts = sorted((case["input_ids"] for case in golden("deepseek-v3")), key=len)
    requests = [request(i, prompt, max_new_tokens=24) for i, prompt in enumerate((prompts[0], prompts[-1]))]
    assert len(prompts[0]) + 24 < 64 < len(prompts[-1])
    core = start("deepseek-v3", speculative_algorithm="STANDALONE", speculative_draft_model_path=str(drafter))
    replies = run(core, requests)
    assert replies == run(start("deepseek-v3"), requests)
    assert sum(replies[0].accepted) > 0


def test_a_checkpoints_code_is_never_run_and_only_the_http_port_is_open(tmp_path):
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"), "custom.Custom")
    folder = edited_copy(tmp_path, config={"auto_map": classes}, tokenizer_config={"auto_map": classes})
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with Server(str(folder), *SMALL, "--trust-remote-code") as server:
        assert server.ready().generate(CODE, {"regex": "abc"})["text"] == "abc"
        front = psutil.Process(server.process.pid)
        assert [c.laddr.port for c in front.net_connections() if c.status == "LISTEN"] == [server.http.base_url.port]
        children = front.children(recursive=True)
        assert len(children) == 2  # The step loop and a grammar checker.
        assert [c for child in children for c in child.net_connections("all") if c.laddr] == []
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_refused(tmp_path):
    shutil.copy(TOYS / "deepseek-v3" / "config.json", tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="safetensors"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("name", "missing", "fix"), [("cpu", "lockstep.ops.cpu", "reference"), ("cuda", "triton", "pip")]
)
def test_missing_kernels_are_an_error_and_not_a_fallback(monkeypatch, name, missing, fix):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(EngineError, match=fix):
        load_ops(name, torch.device("cpu"), torch.float32)
