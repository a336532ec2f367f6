"""What the speculation benchmark counts and prints. Its times are not tested."""

import json

import pytest

from lockstep.bench.speculation import Scenario, Trial, judge, speed_up, staggered
from lockstep.cli import main
from lockstep.protocol.messages import Sampling
from tests.engine.driving import TOYS


def test_speed_ups_are_paired_by_round():
    assert speed_up(Trial(3, [1.0, 5.0, 2.0]), Trial(0, [2.0, 10.0, 4.0])) == pytest.approx((2, 2, 2))
    mean, low, high = speed_up(Trial(3, [1.0, 1.0]), Trial(0, [1.0, 4.0]))
    assert (mean, low * high) == pytest.approx((2, 4))
    assert low < 1


def test_a_target_is_missed_when_the_whole_interval_is_below_it():
    def cell(category, fixed, automatic):
        trials = Trial(0, [6.0] * 3), Trial(1, [9.0] * 3), Trial(3, fixed), Trial(None, automatic)
        return Scenario(category, 1, trials)

    cells = cell("edit", [4.5] * 3, [4.5] * 3), cell("prose", [8.0] * 3, [6.0, 6.3, 6.6])
    assert [(str(verdict)[:10].strip(), verdict.target, verdict.what) for verdict in judge(cells)] == [
        ("MISSED", 1.5, "plain decoding: edit, 1 at once"),
        ("not missed", 0.97, "plain decoding: prose, 1 at once"),
        ("met", 0.95, "the best fixed depth (3): edit, 1 at once"),
        ("not missed", 0.95, "the best fixed depth (0): prose, 1 at once"),
        ("met", 1.0, "the best fixed depth (0): the whole mix"),
    ]


def test_the_replies_of_a_batch_end_in_different_steps():
    lengths = [staggered(Sampling(max_new_tokens=48), index, 8) for index in range(8)]
    assert len(set(lengths)) == 8
    assert 24 <= min(lengths) < max(lengths) == 48
    assert staggered(Sampling(max_new_tokens=48), 1, 1) == 48


def test_the_table_and_the_plot(tmp_path, capsys):
    rows = [("<b>code", "Write a class User with fields price, size."), ("story", "Tell a story about the fox.")]
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"category": c, "prompt": p}) for c, p in rows))
    flags = (
        f"--prompts {tmp_path}/prompts.jsonl --plot {tmp_path}/plot.html --depths 1 3 --rounds 2 --max-new-tokens 33"
    )
    model = ["--model-path", str(TOYS / "deepseek-v3"), "--device", "cpu", "--max-total-tokens", "1024"]
    assert main(["bench", "speculation", *model, *flags.split(), "--load-twice"]) == 0
    _, code, _, verdicts = capsys.readouterr().out.split("\n\n")
    table = {line.split()[0]: line.split() for line in code.splitlines()[2:]}
    assert list(table) == ["0", "1", "3", "auto"]
    assert [float(table[depth][6]) for depth in "013"] == [0, 1, 3]
    assert 1 == float(table["0"][7]) < float(table["1"][7]) < float(table["3"][7])
    assert len(verdicts.splitlines()) == 1 + 2 + 2 + 1
    assert "&lt;b&gt;code, 1 at once" in (tmp_path / "plot.html").read_text()
