"""The benchmarks outside the package start from a checkout, and `lockstep bench` does not know them."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import transformers_decode
from lockstep.cli import main

ROOT = Path(__file__).parents[2]
IMPORT_TORCH = [pytest.param(name, marks=pytest.mark.slow) for name in ("op_timings", "transformers_decode")]


@pytest.mark.parametrize("name", ["kernel_contest", "versus", *IMPORT_TORCH])
def test_a_bad_flag_is_one_line(name):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--hepl"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert result.stderr == f"python -m benchmarks.{name}: error: unrecognized flag --hepl; did you mean --help?\n"


@pytest.mark.parametrize("name", ["kernels", "versus"])
def test_the_installed_command_has_no_contests(name, capsys):
    with pytest.raises(SystemExit) as caught:
        main(["bench", name])
    assert caught.value.code == 2
    assert "invalid choice" in capsys.readouterr().err


@pytest.mark.slow
def test_transformers_is_timed_at_each_batch_size(tmp_path, capsys):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2
    )
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    flags = ["--model-path", str(tmp_path), "--device", "cpu", "--max-total-tokens", "1024"]
    sizes = ["--batch-sizes", "1", "3", "--prompt-tokens", "8", "--steps", "2", "--rounds", "1"]
    assert transformers_decode.run([*flags, *sizes]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], len(row)) for row in rows] == [("1", 4), ("3", 4)]
