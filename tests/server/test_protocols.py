"""A protocol with its own key header, error shape and framing needs only a table of endpoints."""

import asyncio
import json

import httpx
import msgspec

from lockstep import SamplingParams
from lockstep.frontend.events import stream_events
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.text import FrontendSettings
from lockstep.protocol.settings import Settings
from lockstep.server.app import build_app, endpoints
from lockstep.server.body import Body
from lockstep.server.endpoint import Endpoint
from lockstep.server.protocol import json_response
from lockstep.server.routes.openai.completions import CompletionRequest
from lockstep.server.service import ServerSettings, Service
from tests.server.process import CODE, V3


class LinesProtocol:
    end_of_stream = b"END\n"

    def read_key(self, headers):
        return headers.get("x-key")

    def unauthorized(self):
        return json_response({"problem": "no key"}, 401)

    def error_body(self, error):
        return {"problem": str(error)}

    def frame(self, event):
        return json.dumps(event).encode() + b"\n"

    def frame_error(self, error):
        return self.frame(self.error_body(error))


class Ask(Body, kw_only=True):
    regex: str
    at_least: int = 0


async def ask(context, body):
    group = context.admit(stream=True)
    params = SamplingParams(regex=body.regex, min_new_tokens=body.at_least)
    context.frontend.submit(group, [await context.frontend.prepare.completion(CODE, params)])
    return (event.content async for event in stream_events(group))


async def check_lines_protocol(http):
    refused = await http.post("/ask", json={}, headers={"Authorization": "Bearer key"})
    assert (refused.status_code, refused.json()) == (401, {"problem": "no key"})
    http.headers["x-key"] = "key"
    assert (await http.get("/v1/models")).json() == {"error": "Unauthorized"}

    invalid = await http.post("/ask", json={"regex": "("})
    assert (invalid.status_code, "regex is invalid" in invalid.json()["problem"]) == (400, True)
    assert "Method Not Allowed" in (await http.get("/ask")).json()["problem"]

    *texts, end = (await http.post("/ask", json={"regex": "the fox"})).text.splitlines()
    assert ("".join(map(json.loads, texts)), end) == ("the fox", "END")
    *_, error, end = (await http.post("/ask", json={"regex": "the fox", "at_least": 50})).text.splitlines()
    assert ("min_new_tokens" in json.loads(error)["problem"], end) == (True, "END")


def test_a_new_protocol_is_served_beside_the_others():
    async def serve_and_check():
        settings = Settings(model_path=V3, device="cpu", cpu_threads=1, max_total_tokens=1024, skip_self_check=True)
        service = Service(Frontend(settings, FrontendSettings()), ServerSettings(api_key="key"), "toy")
        table = [*endpoints(with_metrics=False), Endpoint(LinesProtocol(), ["POST"], ["/ask"], ask, body=Ask)]
        try:
            await service.frontend.start()
            service.phase = "serving"
            transport = httpx.ASGITransport(build_app(service, table))
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
                await check_lines_protocol(http)
        finally:
            await service.frontend.close()

    asyncio.run(serve_and_check())


def test_openai_bodies_take_the_sampling_fields_and_leave_the_rest_to_the_models_defaults():
    fields = {"prompt": "a", "top_p": 1.0, "min_p": None, "logit_bias": {"5": 1}, "ignore_eos": True, "seed": 7}
    params = CompletionRequest.from_json(fields).sampling_params(9, defaults={"top_p": 0.5, "min_p": 0.1})
    given = {"top_p": 1.0, "min_p": 0.1, "logit_bias": {5: 1.0}, "ignore_eos": True, "sampling_seed": 7}
    assert params == msgspec.structs.replace(SamplingParams(max_new_tokens=9), **given)
