"""A scripted server on loopback that knows only OpenAI's API, and can also hand out files."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OPENAI_KEYS = {"model", "prompt", "messages", "temperature", "top_p", "max_tokens", "stop", "seed", "stream"}
HANG_UP = object()


@dataclass
class Raw:
    body: bytes
    status: int = 200
    headers: dict = field(default_factory=dict)


def sse(*events):
    frames = (b": keep-alive\n\ndata: " + json.dumps(event).encode() + b"\r\n\r\n" for event in events)
    return Raw(b"".join(frames) + b"data: [DONE]\n\n")


class Mock(ThreadingHTTPServer):
    """`answer` takes a prompt and gives the reply's text, a `Raw` response or `HANG_UP`."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = lambda prompt: ""
        self.model = {"id": "mock"}
        self.files, self.gets, self.bodies, self.key = {}, [], [], None
        self.tokenize = None
        self.refusals = []  # The answers to the first GET requests.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    @property
    def prompts(self):
        return list(map(_prompt, self.bodies))


def _prompt(body):
    return body["prompt"] if "prompt" in body else body["messages"][0]["content"]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.gets.append(self.path)
        files = {"/v1/models": Raw(json.dumps({"data": [self.server.model]}).encode())} | self.server.files
        refusal = self.server.refusals.pop(0) if self.server.refusals else None
        self._send(refusal or files.get(self.path, Raw(b"not here", 404)))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize" and self.server.tokenize:
            return self._send(Raw(json.dumps({"tokens": self.server.tokenize(body["prompt"])}).encode()))
        if not self.path.startswith("/v1/"):
            return self._send(Raw(b"not here", 404))
        self.server.bodies.append(body)
        reply = self.server.answer(_prompt(body))
        if isinstance(reply, str):
            choice = {"text": reply} if "prompt" in body else {"message": {"content": reply}}
            usage = {"prompt_tokens": 10, "completion_tokens": len(reply.split())}
            reply = Raw(json.dumps({"choices": [choice | {"finish_reason": "stop"}], "usage": usage}).encode())
        return None if reply is HANG_UP else self._send(reply)

    def _send(self, raw):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            raw = Raw(b'{"error": "Unauthorized"}', 401)
        self.send_response(raw.status)
        for name, value in ({"Content-Length": len(raw.body)} | raw.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(raw.body)

    def log_message(self, *arguments):
        pass
