"""A tool that cannot write says so in one line, and as early as it can know."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from lockstep.cli import main
from tests.evals.running import evaluate, results, solve, sums
from tests.server.process import V3


@pytest.mark.parametrize(
    "command",
    [
        "eval gsm8k --output-dir file/run",
        "eval gsm8k --output-dir file",
        "eval gsm8k --output-dir folder",
        "eval gsm8k --output-dir " + "x" * 300,
        "eval gsm8k",
        "eval gsm8k --output-dir run --cache-dir file",
        "bench serving --output-file file/out.json",
        "bench serving --output-file .",
        "bench serving --output-file pipe",
        "bench serving --output-file folder/report.json",
    ],
)
def test_a_bad_place_is_found_before_anything_is_fetched_or_asked(mock, capsys, command):
    Path("file").touch()
    Path("folder/report.html").mkdir(parents=True)
    Path("eval-results").symlink_to("missing")
    os.mkfifo("pipe")
    before = sorted(Path().rglob("*"))
    mirror = ["--data-url", f"{mock.url}/data"] if command.startswith("eval") else []
    assert main([*command.split(), "--base-url", mock.url, *mirror]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot write" in line
    assert not mock.gets
    assert sorted(Path().rglob("*")) == before


def test_a_plot_that_cannot_be_written_is_found_before_the_model_loads(tmp_path, capsys):
    assert main(["bench", "speculation", "--model-path", V3, "--prompts", "unread", "--plot", str(tmp_path)]) == 1
    assert "cannot write" in capsys.readouterr().err


def run_eval(mock, **options):
    flags = f"--base-url {mock.url} --data-path sums.jsonl --num-shots 0 --parallel 4 --output-dir run"
    command = [sys.executable, "-m", "lockstep", "eval", "gsm8k", *flags.split()]
    finished = subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)
    assert finished.returncode == 1
    assert "Traceback" not in finished.stderr
    return finished.stderr.splitlines()[-1]


def test_a_disk_that_fills_during_a_run_loses_no_stored_answer(mock):
    mock.answer = solve
    sums(40)
    line = run_eval(mock, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)))
    assert line == "lockstep eval: error: cannot write run/answers.jsonl: File too large"

    num_stored = Path("run/answers.jsonl").read_text().count("\n") - 1
    mock.bodies.clear()
    assert evaluate(mock, "gsm8k", "sums.jsonl", "--num-shots 0") == 0
    assert len(mock.bodies) == 40 - num_stored < 40


def test_output_that_nobody_reads_does_not_lose_the_results(mock):
    mock.answer = solve
    sums(3)
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with open(writing_end, "wb") as pipe:
        assert run_eval(mock, stdout=pipe) == "lockstep eval: error: cannot write its output: Broken pipe"
    assert len(results()["outcomes"]) == 3
