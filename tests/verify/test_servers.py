"""Two servers compared from outside, and the alarm of one whose drafts are rejected."""

import json

import pytest

from lockstep.cli import main
from lockstep.frontend.collapse import WINDOW_PASSES, CollapseAlarm
from tests.client.mock import Mock, Raw
from tests.server.process import CHECKED, CODE, NEXTN, V3, Server
from tests.verify import faults

START = [{"a": -0.1, "b": -3.0}] * 3
TIED = {"c": -0.69, "d": -0.71, "e": -9.0}


def completion(tops, shape="completions"):
    """A greedy reply from each position's top logprobs."""
    chosen = [max(top.items(), key=lambda entry: entry[1]) for top in tops]
    tokens, values = zip(*chosen, strict=True)
    entries = [
        {"token": token, "logprob": value, "top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()]}
        for (token, value), top in zip(chosen, tops, strict=True)
    ]
    shapes = {
        "completions": {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops},
        "chat": {"content": entries},
    }
    return Raw(json.dumps({"choices": [{"text": "".join(tokens), "logprobs": shapes.get(shape)}]}).encode())


@pytest.fixture(scope="module")
def mocks():
    with Mock() as tested, Mock() as trusted:
        trusted.answer = lambda prompt: completion([*START, TIED])
        yield tested, trusted


@pytest.mark.parametrize(
    ("reply", "verdict", "status"),
    [
        (completion([*START, TIED]), "identical", 0),
        (completion([*START, TIED], "chat"), "identical", 0),
        (completion([*START, TIED | {"c": -0.68}]), "same text", 0),
        (completion([*START, TIED], None), "same text", 0),
        (completion([*START, TIED | {"d": -0.67}]), "near-tie", 0),
        (completion([*START, {"d": -0.01, "c": -5.0}]), "corrupt", 1),
        (completion([*START, {"z": -0.69, "c": -0.7}]), "corrupt", 1),
        (completion([{"a": -1.5, "b": -1.6}] * 3 + [TIED]), "corrupt", 1),
        (completion(START[:2]), "corrupt", 1),
        (completion([*START, TIED | {"d": -0.67}], None), "unexplained", 1),
    ],
)
def test_near_ties_are_told_from_corruption(capsys, mocks, reply, verdict, status):
    tested, trusted = mocks
    tested.answer = lambda prompt: reply
    flags = ["verify", "--url", tested.url, "--against", f"{trusted.url}/v1"]
    assert main([*flags, "--json"]) == status
    assert {finding["verdict"] for finding in json.loads(capsys.readouterr().out)["findings"]} == {verdict}
    assert main([*flags, "--exact"]) == (verdict != "identical")
    assert f"10 {verdict}." in capsys.readouterr().out


def test_a_refusal_names_the_server(capsys, mocks):
    tested, trusted = mocks
    tested.answer = lambda prompt: Raw(b'{"error": "no logprobs with speculation"}', 400)
    assert main(["verify", "--url", tested.url, "--against", trusted.url]) == 1
    assert f"{tested.url}: /v1/completions: HTTP 400: no logprobs" in capsys.readouterr().err


def test_a_dead_drafter_raises_the_alarm_and_changes_no_reply(tmp_path):
    drafter = "--speculative-draft-model-path", faults.drafter_scrambled_on_disk(tmp_path)
    with Server(V3, *CHECKED, *NEXTN, *drafter, "--enable-metrics") as server:

        def alarms():
            (gauge,) = (line for line in server.http.get("/metrics").text.splitlines() if "collapsed{" in line)
            field = server.http.get("/get_server_info").json()["spec_accept_collapsed"]
            return field, float(gauge.split()[-1]), server.log.count("the accept length has collapsed")

        assert "self-check" in server.ready().log
        assert alarms() == (False, 0, 0)
        server.generate([CODE] * 16, {"max_new_tokens": 32})
        assert alarms() == (True, 1, 1)
        assert main(["verify", "--url", server.url, "--against", server.url, "--exact", "--max-new-tokens", "8"]) == 0


def test_the_alarm_needs_a_full_window_of_drafts_and_clears_again():
    alarm = CollapseAlarm()
    states = []
    for num_passes, num_drafts, num_accepted in (
        (999, 0, 0),
        (WINDOW_PASSES - 1, 3, 0),
        (1, 3, 0),
        (40, 3, 1),
        (20, 3, 1),
    ):
        for _ in range(num_passes):
            alarm.add(num_drafts, num_accepted)
        states.append(alarm.is_raised)
    assert states == [False, False, True, True, False]
