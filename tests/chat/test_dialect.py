import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.chat.dialect import ChatSettings, Dialect
from lockstep.chat.template import Template
from lockstep.chat.tokenizer import Tokenizer
from lockstep.protocol.errors import CheckpointError, RequestError, SettingsError
from tests.server.process import V3, V4

TOY = Tokenizer(Path(V3))
HELLO = [{"role": "user", "content": "hello"}]


def dialect(tokenizer=TOY, **settings):
    return Dialect(ChatSettings(**settings), {"model_type": "deepseek_v3"}, tokenizer)


def prompt(of, messages=HELLO, **options):
    return of.render(of.read(messages, **options))


@pytest.mark.parametrize("chat_template", [None, "deepseek-v32", "deepseek-v4"])
@given(st.lists(st.sampled_from([*TOY.added_tokens, "<｜Us", "er｜>", " a", "\n"]), min_size=2, max_size=6))
def test_what_a_client_types_never_becomes_an_added_token(chat_template, parts):
    def encode(first, second):
        roles = (("system", first), ("system", second), ("user", first + second))
        rendered = prompt(chosen, [{"role": role, "content": content} for role, content in roles])
        ids = chosen.tokenize(rendered)
        assert TOY.decode(ids, skip_special_tokens=False) == rendered.text
        return [id for id in ids if id in TOY.added_tokens.values()]

    chosen = dialect(chat_template=chat_template)
    assert encode(parts[0], "".join(parts[1:])) == encode("a", "b")


def test_server_defaults_lie_under_the_request():
    thinking = dialect(default_chat_template_kwargs={"enable_thinking": True})
    assert prompt(thinking).think_state == "open"
    assert prompt(thinking, reasoning_effort="none").think_state == "closed"
    assert prompt(thinking, chat_template_kwargs={"thinking": False}).think_state == "closed"


def test_an_operators_template(tmp_path):
    source = "{{ bos_token }}{{ greeting }}{% generation %}{{ messages | tojson }}{% endgeneration %}"
    (tmp_path / "a.jinja").write_text(source + "\n")
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": [{"name": "default", "template": source}]}))
    for name in ("a.jinja", "a.json"):
        given = dialect(chat_template=str(tmp_path / name), default_chat_template_kwargs={"greeting": "<é>"})
        text = prompt(given, chat_template_kwargs={"bos_token": "mine"}).text
        assert text == f"<｜begin▁of▁sentence｜><é>{json.dumps(HELLO)}"
    with pytest.raises(SettingsError, match="chatml"):
        dialect(chat_template="chatml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("name", "content"), [("a.jinja", "é\n!\n"), ("A.JSON", '{"chat_template": "é\\n!"}\n')])
def test_a_template_saved_on_windows(tmp_path, encoding, name, content):
    (tmp_path / name).write_text(content, encoding=encoding, newline="\r\n")
    assert prompt(dialect(chat_template=str(tmp_path / name))).text == "é\n!"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jinja", b"caf\xe9", "UTF-8"),
        ("a.jinja", b" ", "holds no"),
        ("a.json", b'{"chat_template": [1]}', "holds no"),
    ],
)
def test_an_unusable_template_file_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises((CheckpointError, SettingsError), match=f"{name}.*{cause}"):
        dialect(chat_template=str(tmp_path / name))


def test_a_model_without_a_template_cannot_chat():
    with pytest.raises(RequestError, match="--chat-template"):
        prompt(dialect(Tokenizer(Path(V4))))


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__['jinja2'] }}",
        "{{ (lipsum | attr('__globals__')).os }}",
        "{{ messages.append(1) }}",
        "{% include 'other' %}",
        "{{ raise_exception('roles must alternate') }}",
    ],
)
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(RequestError, match="rejected"):
        Template(source, {}).render({"messages": []})


def test_a_broken_template_fails_at_start():
    with pytest.raises(CheckpointError, match="line 2"):
        Template("\n{% if %}", {})
