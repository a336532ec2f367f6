"""Requests generated from the OpenAPI document get no 5xx, and replies that the document describes."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.server.process import NEXTN, SMALL, V4, Server

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
PROMPTS = {
    "/generate": {"text": "Beijing is", "input_ids": None},
    "/v1/completions": {"prompt": "Beijing is"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
    "/v1/responses/input_tokens": {},
    "/tokenize": {},
    "/detokenize": {},
    "/abort_request": {},
}
COUNTING_PATHS = ("/v1/messages/count_tokens", "/v1/responses/input_tokens")  # They read what the paths above them do.
PATHS = [pytest.param(path, marks=[pytest.mark.slow] if path in COUNTING_PATHS else []) for path in PROMPTS]


@pytest.fixture(scope="module")
def short():
    """A context so short that no generated request runs for long."""
    with Server(V4, *SMALL, *NEXTN, "--context-length", "160") as running:
        yield running.ready()
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def schema(short):
    return schemathesis.openapi.from_dict(short.http.get("/openapi.json").json())


def test_the_document_is_valid(schema):
    schema.validate()


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("path", PATHS)
def test_generated_requests(short, schema, path, mode):
    @settings(
        max_examples=15,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(schema[path]["POST"].as_strategy(generation_mode=mode))
    def check(case):
        case.call_and_validate(base_url=short.url, checks=CHECKS)
        if isinstance(case.body, dict) and PROMPTS[path]:  # One bad field hides the rest, so try each alone too.
            for name, value in case.body.items():
                response = short.http.post(path, json={name: value} | PROMPTS[path])
                assert response.status_code in (200, 400), response.text

    check()
    assert short.http.get("/health_generate").status_code == 200
