"""`lockstep verify` on one engine: sound toys pass, and planted faults are shrunk to their cause."""

import json
import math

import pytest

from lockstep.cli import main
from lockstep.verify.conditions import Conditions, shrink
from tests.engine.driving import TOYS
from tests.server.process import CHECKED, NEXTN, V3
from tests.verify import faults

FEW = (*CHECKED, "--skip-self-check", "--max-running-requests", "4")


@pytest.fixture
def short(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "Write a class User with fields price, size."}\n')
    return "--prompts", str(path), "--max-new-tokens", "12"


def verify(capsys, *flags):
    status = main(["verify", *flags, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["ok"] else 1)
    return report


@pytest.mark.parametrize(
    "flags",
    [
        (V3, *NEXTN),
        pytest.param((V3, *NEXTN, "--tp", "2", "--ep", "2"), marks=pytest.mark.slow),
        pytest.param((str(TOYS / "deepseek-v32"), *NEXTN), marks=pytest.mark.slow),
        pytest.param((str(TOYS / "deepseek-v4"), *NEXTN), marks=pytest.mark.slow),
        pytest.param((str(TOYS / "deepseek-v4-dspark"), "--speculative-algorithm", "DSPARK"), marks=pytest.mark.slow),
    ],
)
def test_a_sound_toy_passes(capsys, flags):
    report = verify(capsys, *flags, *FEW, "--port", "1234")
    assert report["ok"]
    assert report["drafter"]["verdict"] == "alive"
    for check in report["checks"]:
        assert bool(check["accepted_drafts"]) == ("depth" in check["conditions"])
        assert check["cached_tokens"] or "warm" not in check["conditions"]
    assert {"depth 1", "depth 2", "depth 3"} <= {check["conditions"].split(",")[0] for check in report["checks"]}


def test_scratch_overwritten_at_one_depth(capsys, monkeypatch, short):
    faults.scratch_overwritten(monkeypatch, faults.at_depth(2))
    assert main(["verify", V3, *NEXTN, *FEW, *short]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.endswith("DIFFER") for line in lines if line.startswith("depth")][:3] == [False, True, False]
    assert "FAILED: the smallest set of options that differs is: depth 2." in lines
    assert lines[-1].startswith("In prompt 1, greedy: output token 3 ")


def test_a_fault_that_takes_two_options_is_shrunk_to_them(capsys, monkeypatch, short):
    faults.scratch_overwritten(monkeypatch, lambda runs: len(runs) > 1 and faults.at_depth(3)(runs))
    mismatch = verify(capsys, V3, *NEXTN, *FEW, *short)["mismatch"]
    assert (mismatch["conditions"], mismatch["repeats"]) == ("depth 3, 2 at once", True)


def test_shrinking_drops_what_does_not_matter():
    everything = Conditions(replay=True, bursty=True, warm=True, chunk_tokens=7, batch=64, depth=7)
    smallest = shrink(everything, lambda tried: tried.warm and tried.batch > 5 and tried.depth >= 3)
    assert smallest == Conditions(warm=True, batch=8, depth=3)


def test_a_nan(capsys, monkeypatch, short):
    faults.scratch_overwritten(monkeypatch, faults.at_depth(1), math.nan)
    mismatch = verify(capsys, V3, *NEXTN, *FEW, *short)["mismatch"]
    assert mismatch["conditions"] == "depth 1"
    assert "not finite" in mismatch["description"]


def test_a_drafter_that_is_scrambled_on_disk_is_dead(capsys, tmp_path, short):
    drafter = "--speculative-draft-model-path", faults.drafter_scrambled_on_disk(tmp_path)
    report = verify(capsys, V3, *NEXTN, *FEW, *drafter, *short, "--max-new-tokens", "24")
    assert (report["ok"], report["mismatch"], report["drafter"]["verdict"]) == (False, None, "dead")


def test_a_failed_self_check_is_reported(capsys, monkeypatch):
    faults.packing_skipped(monkeypatch)
    report = verify(capsys, V3, *CHECKED)
    assert not report["ok"]
    assert "linear kernel" in report["self_check_error"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ((), 2, "--model-path is required"),
        ((V3, "--margin", "1"), 2, "--margin"),
        ((V3, "--prompts", "absent.jsonl"), 1, "cannot read absent.jsonl"),
        (("--url", "localhost"), 2, "--against"),
    ],
)
def test_bad_flags(capsys, flags, status, message):
    assert main(["verify", *flags]) == status
    assert message in capsys.readouterr().err
