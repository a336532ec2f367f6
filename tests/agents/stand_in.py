"""The real routes, prompts and parsers over an engine that plays scripted tokens. It starts at once, without PyTorch.

with StandIn() as server:
    server.play("Hello")  # The text of the next reply, markup and all. The end-of-sequence token follows it.
    server.http.post("/v1/chat/completions", json=...)
    assert "Hi" in server.prompt
"""

import asyncio
import json
import threading
import zlib
from collections import deque
from dataclasses import dataclass

import httpx

from lockstep.cluster.process import WorkerHandle, socket_pair
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.text import FrontendSettings, load_text_model
from lockstep.protocol import wire
from lockstep.protocol.messages import LOGPROB_PAIR, EngineInfo, EngineStats, Finish, Scored, Update
from lockstep.protocol.settings import Settings
from lockstep.server.run import HttpServer, listen
from lockstep.server.service import ServerSettings, Service
from tests.server.process import TOYS, wait_for

_STATS = EngineStats(num_running=0, num_waiting=0, used_tokens=0, evictable_tokens=0, num_steps=0, num_preemptions=0)


@dataclass(frozen=True)
class Script:
    """One reply. Grammars and thinking budgets are not applied to it, but `max_new_tokens` is."""

    text: str
    tokens_per_step: int = 3
    cached_tokens: int = 0
    gate: threading.Event | None = None  # The reply waits for this before its first token.
    ending: Finish | None = None  # In place of the end-of-sequence token.


def dsml(*calls, block="tool_calls"):
    """What V4 writes for calls, each a name and a dictionary. V3.2's block is `function_calls`."""
    lines = ["", "", f"<｜DSML｜{block}>"]
    for name, arguments in calls:
        lines.append(f'<｜DSML｜invoke name="{name}">')
        for key, value in arguments.items():
            is_text = isinstance(value, str)
            text = value if is_text else json.dumps(value, ensure_ascii=False)
            lines.append(f'<｜DSML｜parameter name="{key}" string="{json.dumps(is_text)}">{text}</｜DSML｜parameter>')
        lines.append("</｜DSML｜invoke>")
    return "\n".join([*lines, f"</｜DSML｜{block}>"])


class StandIn:
    """`answer` gets the text of a prompt and returns its reply, for requests that find nothing queued by `play`."""

    def __init__(
        self, model="deepseek-v4", *, context_length=8192, answer=lambda prompt: "Hello.", frontend=None, server=None
    ):
        self.answer = answer
        self.requests = []  # Every `Request` that reached the engine.
        self._scripts = deque()
        self._settings = Settings(model_path=str(TOYS / model), context_length=context_length, max_running_requests=64)
        self._frontend_settings = frontend or FrontendSettings()
        self._server_settings = server or ServerSettings(port=0)
        self._text = load_text_model(self._settings, self._frontend_settings)
        self.tokenizer = self._text.tokenizer

    def __enter__(self):
        self._listener = listen(self._server_settings)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._uvicorn = None
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._thread.start()
        wait_for(lambda: not self._thread.is_alive() or (self._uvicorn and self._uvicorn.started))
        assert self._thread.is_alive()
        key = self._server_settings.api_key
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        return self

    def __exit__(self, *exception):
        self.http.close()
        self._uvicorn.should_exit = True
        self._uvicorn.force_exit = True
        self._thread.join()
        self._listener.close()

    def play(self, *scripts):
        """Set the next replies, each a text or a `Script`."""
        self._scripts = deque(scripts)

    @property
    def prompt(self):
        """The text of the last prompt."""
        return self.decode(self.requests[-1].input_ids)

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    async def _serve(self):
        ours, theirs = socket_pair()
        engine = asyncio.create_task(self._run_engine(theirs))
        frontend = Frontend(self._settings, self._frontend_settings, WorkerHandle(ours))
        self.service = Service(frontend, self._server_settings, "stand-in")
        try:
            await frontend.start()
            self.service.phase = "serving"
            self._uvicorn = HttpServer(self.service)
            await self._uvicorn.serve([self._listener])
        finally:
            await frontend.close()
            engine.cancel()

    async def _run_engine(self, connection):
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        unpacker = wire.Unpacker(wire.Command)
        playing = {}

        def report(update):
            writer.write(wire.pack(wire.Stepped([update], _STATS)))
            if update.finish:
                del playing[update.id]

        writer.write(wire.pack(wire.Ready(self._info(), _STATS)))
        try:
            while data := await reader.read(1 << 20):
                for command in unpacker.feed(data):
                    if isinstance(command, wire.Submit):
                        for request in command.choices():
                            playing[request.id] = asyncio.create_task(self._play(request, report))
                    elif isinstance(command, wire.Abort) and command.id in playing:
                        playing[command.id].cancel()
                        report(Update(id=command.id, finish=Finish("abort")))
                    elif isinstance(command, wire.Call):
                        writer.write(wire.pack(wire.Reply(command.id, True)))
        finally:
            writer.close()

    def _info(self):
        return EngineInfo(
            settings=self._settings,
            model_type="stand_in",
            architectures=[],
            vocab_size=self.tokenizer.size,
            max_request_tokens=self._settings.context_length,
            weight_bytes=0,
            cache_bytes=0,
            fingerprint="stand-in",
            tokenizer_checksum=zlib.crc32(self.tokenizer.source),
        )

    async def _play(self, request, report):
        self.requests.append(request)
        script = self._scripts.popleft() if self._scripts else self.answer(self.decode(request.input_ids))
        if isinstance(script, str):
            script = Script(script)
        while script.gate and not script.gate.is_set():
            await asyncio.sleep(0.01)

        tokens = self.encode(script.text)
        if not script.ending:
            tokens.append(self._text.eos_ids[0])
        finish = script.ending or Finish("stop")
        if len(tokens) > request.sampling.max_new_tokens:
            tokens = tokens[: request.sampling.max_new_tokens]
            finish = Finish("length")
        scored = [Scored(token, -0.5, LOGPROB_PAIR.pack(token, -0.5) * request.logprobs.num_top) for token in tokens]
        while len(scored) > script.tokens_per_step:
            report(Update(id=request.id, output=scored[: script.tokens_per_step], cached_tokens=script.cached_tokens))
            del scored[: script.tokens_per_step]
            for _ in range(8):  # Turns of the event loop, in which a streamed reply sends this step.
                await asyncio.sleep(0)
        report(Update(id=request.id, output=scored, cached_tokens=script.cached_tokens, finish=finish))
