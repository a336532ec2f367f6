"""The stream behind the page, and the page as it is served. test_page.py has it in a browser."""

import pytest

from tests.server.process import SUM

CODE = "Write a class User with fields price, size."


def steps(server, prompt, **body):
    return [step for event in server.events("/live", prompt=prompt, **body) for step in event["steps"]]


def chat(server, prompt, history=(), **body):
    body |= {"messages": [*history, {"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 256}
    return server.post("/v1/chat/completions", **body, return_meta_info=True)["choices"][0]


@pytest.mark.parametrize("prompt", [CODE, "中国的首都是哪里？"])
def test_the_steps_add_up_to_the_reply(server, prompt):
    seen, whole = steps(server, prompt), chat(server, prompt)
    assert "".join(step["accepted"] + step["drawn"] for step in seen) == whole["message"]["content"]
    totals = [sum(step[name] for step in seen) for name in ("num_tokens", "verified", "num_accepted")]
    assert totals == [whole["meta_info"][n] for n in ("completion_tokens", "spec_verify_ct", "spec_num_correct_drafts")]
    assert any(step["accepted"] for step in seen)


def test_a_later_turn_has_the_chat_routes_reasoning_and_content(v4):
    history = [{"role": "user", "content": CODE}, {"role": "assistant", "content": "No."}]
    seen = steps(v4, SUM, history=history, thinking=True)
    message = chat(v4, SUM, history, chat_template_kwargs={"thinking": True})["message"]
    reasoning = "".join(step["reasoning_accepted"] + step["reasoning_drawn"] for step in seen)
    assert reasoning == message["reasoning_content"]
    assert "".join(step["accepted"] + step["drawn"] for step in seen) == message["content"]
    assert any(step["reasoning_accepted"] for step in seen)
    assert not any(step["reasoning_drawn"] for step in steps(v4, SUM, thinking=False))


def test_without_speculation_nothing_is_tinted(plain):
    seen = steps(plain, "Beijing is", chat=False, max_tokens=5)
    assert [(step["accepted"], step["num_tokens"], step["verified"]) for step in seen] == [("", 1, False)] * 5


def test_a_stream_interval_loses_no_step(v4):
    assert sum(step["num_tokens"] for step in steps(v4, CODE, max_tokens=30)) == 30


def test_a_bad_request_is_refused(server):
    response = server.http.post("/live", json={"prompt": CODE, "temperature": -1})
    assert (response.status_code, "temperature" in response.text) == (400, True)


def test_the_page_may_load_nothing_from_elsewhere(server):
    response = server.http.get("/")
    assert response.headers["content-security-policy"].startswith("default-src 'none'; style-src 'sha256-")
    assert "http://" not in response.text and "https://" not in response.text
