"""Faults and their statuses, on a server whose model overflows on one token and whose files change as it runs."""

import json
import re
import shutil

import psutil
import pytest

from tests.engine.overflow import OVERFLOWING_TOKEN, overflowing_toy
from tests.server.process import CODE, NEXTN, SMALL, Server, wait_for
from tests.server.test_lifecycle import is_gone

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = overflowing_toy(tmp_path_factory.mktemp("damaged"))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0}))
    return folder


@pytest.fixture(scope="module")
def damaged(folder):
    with Server(str(folder), *SMALL, *NEXTN, "--tp-size", "2", "--ep-size", "2") as running:
        yield running.ready()
        assert "Traceback" not in running.log


def test_no_file_is_read_after_start_up(damaged, folder, server):
    def check(num_digits):
        text = damaged.generate(CODE, {"regex": f"[0-9]{{{num_digits}}}"})["text"]
        assert re.fullmatch(f"[0-9]{{{num_digits}}}", text)
        assert damaged.post("/tokenize", messages=HELLO)["tokens"] == server.post("/tokenize", messages=HELLO)["tokens"]
        choices = damaged.post("/v1/chat/completions", messages=HELLO, max_tokens=8, n=2)["choices"]
        assert choices[0]["message"] == choices[1]["message"]  # Greedy, as generation_config.json said.
        assert damaged.http.get("/").status_code == 200

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for digit, letter in zip("0123456789", "abcdefghij", strict=True):
        vocabulary[digit], vocabulary[letter] = vocabulary[letter], vocabulary[digit]
    replacements = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"chat_template": "replaced"},
        "generation_config.json": {"temperature": 100},
        "config.json": {},
    }
    for name, content in replacements.items():
        (folder / name).unlink()
        (folder / name).write_text(json.dumps(content))
    check(6)

    shutil.rmtree(folder)
    children = psutil.Process(damaged.process.pid).children()
    (checker,) = (child for child in children if "lockstep.chat.grammar_checker" in child.cmdline())
    checker.kill()
    wait_for(lambda: is_gone(checker) and (not checker.is_running() or checker.num_threads() == 1))
    check(7)


def test_server_info_gives_the_real_layout(damaged):
    info = damaged.http.get("/server_info").json()
    layout = {name: info[name] for name in ("tp_size", "ep_size", "attn_cp_size", "dp_size", "pp_size", "nnodes")}
    assert layout == {"tp_size": 2, "ep_size": 2, "attn_cp_size": 1, "dp_size": 1, "pp_size": 1, "nnodes": 1}


def status_and_message(server, path, body, stream):
    if stream:
        *_, last = server.events(path, **body)
        return last["error"]["code"], last["error"]["message"]
    response = server.http.post(path, json=body)
    return response.status_code, response.json().get("error", response.json())["message"]


def on_each_route(sampling, min_tokens=0):
    openai = sampling | {"min_tokens": min_tokens}
    return [
        ("/generate", {"text": CODE, "sampling_params": sampling | {"min_new_tokens": min_tokens}}),
        ("/v1/completions", {"prompt": CODE} | openai),
        ("/v1/chat/completions", {"messages": HELLO} | openai),
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("grammar", [{}, {"ebnf": f'start: <[{OVERFLOWING_TOKEN}]> "more"'}], ids=["free", "grammar"])
def test_an_overflow_is_the_engines_fault(damaged, grammar, stream):
    for path, body in on_each_route({"logit_bias": {OVERFLOWING_TOKEN: 1000}} | grammar):
        status, message = status_and_message(damaged, path, body, stream)
        assert (status, "not finite" in message) == (500, True)


def test_a_failing_stream_first_sends_every_token_with_or_without_speculation(server, plain):
    params = {"temperature": 0, "regex": "```python\\nclass User:", "min_new_tokens": 50}
    endings = []
    for each in (server, plain):
        *_, last, error = each.events("/generate", text=CODE, sampling_params=params)
        assert (last["text"], last["meta_info"]["finish_reason"]) == ("```python\nclass User:", None)
        endings.append((last["output_ids"], error))
    assert endings[0] == endings[1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_ends_too_soon_is_the_requests_fault(damaged, stream):
    for path, body in on_each_route({"regex": "[0-9]{2}"}, min_tokens=9):
        status, message = status_and_message(damaged, path, body, stream)
        field = "min_new_tokens" if path == "/generate" else "min_tokens"
        assert (status, f"{field} is 9" in message) == (400, True)
