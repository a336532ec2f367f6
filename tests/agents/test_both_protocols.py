"""What Messages and Responses must both do, each in its own words."""

import threading

import pytest

from tests.agents.stand_in import Script
from tests.agents.wire import messages_body, post, responses_body
from tests.server.process import wait_for


def messages_with(schema, strict):
    return messages_body(tools=[{"name": "find", "input_schema": schema, "strict": strict}])


def responses_with(schema, strict):
    return responses_body(tools=[{"type": "function", "name": "find", "parameters": schema, "strict": strict}])


@pytest.mark.parametrize(("path", "body_with"), [("/v1/messages", messages_with), ("/v1/responses", responses_with)])
def test_a_strict_tool_is_constrained_under_auto_or_refused_by_keyword(server, path, body_with):
    plain = {"type": "object", "properties": {"city": {"type": "string"}}}
    post(server, path, body_with(plain, strict=True))
    assert server.requests[-1].sampling.grammar

    looks_ahead = {"type": "object", "properties": {"city": {"type": "string", "pattern": "^(?!-)[a-z-]+$"}}}
    post(server, path, body_with(looks_ahead, strict=False))
    assert not server.requests[-1].sampling.grammar
    problem = post(server, path, body_with(looks_ahead, strict=True), 400)["error"]["message"]
    assert "find" in problem
    assert "pattern" in problem
    assert ".function" not in problem


@pytest.mark.parametrize(
    ("path", "body", "error_type"),
    [("/v1/messages", messages_body(), "overloaded_error"), ("/v1/responses", responses_body(), "server_error")],
)
def test_errors_from_before_the_handler_have_the_protocols_shape(server, path, body, error_type, monkeypatch):
    for refused, status in ((server.http.get(path), 405), (server.http.post(path, content=b"{"), 400)):
        assert (refused.status_code, refused.json()["error"]["type"]) == (status, "invalid_request_error")
    foreign = server.http.post(path, json=body, headers={"Origin": "https://example.com"})
    assert (foreign.status_code, "type" in foreign.json()["error"]) == (403, True)
    monkeypatch.setattr(server.service, "phase", "draining")
    assert post(server, path, body, 503)["error"]["type"] == error_type


each_protocol = pytest.mark.parametrize(
    ("path", "body"), [("/v1/messages", messages_body()), ("/v1/responses", responses_body())]
)


@each_protocol
def test_the_switches_and_budgets_of_other_protocols_count(server, path, body):
    for fields in (
        {"reasoning": {"effort": "low", "max_tokens": 3}},
        {"reasoning": {"enabled": True}, "chat_template_kwargs": {"thinking_budget": 3}},
    ):
        post(server, path, body | fields)
        assert server.prompt.endswith("<think>")
        assert server.requests[-1].sampling.thinking_budget.max_tokens == 3
    refused = post(server, path, body | {"chat_template_kwargs": {"thinking_budget": "3"}}, 400)
    assert refused["error"]["message"].startswith("chat_template_kwargs.thinking_budget must be")


@each_protocol
def test_a_reply_ends_when_it_is_aborted_by_its_id_or_its_client_hangs_up(server, path, body):
    server.play(*[Script("The fox.", gate=threading.Event())] * 2)
    num_requests = len(server.requests)
    with server.http.stream("POST", path, json=body | {"stream": True, "rid": "mine"}) as reply:
        wait_for(lambda: len(server.requests) > num_requests)
        server.http.post("/abort_request", json={"rid": "mine"})
        events = reply.read().decode()
    assert '"id":"mine"' in events
    assert '"pause_turn"' in events or "event: response.incomplete" in events

    with server.http.stream("POST", path, json=body | {"stream": True}):
        assert server.service.frontend.is_busy
    wait_for(lambda: not server.service.frontend.is_busy)
