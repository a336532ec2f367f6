"""A real server in a process of its own, on a free loopback port."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

TOYS = Path(__file__).parents[1] / "toy-models"
V3, V4 = str(TOYS / "deepseek-v3"), str(TOYS / "deepseek-v4")
CHECKED = ("--device", "cpu", "--dtype", "float32", "--cpu-threads", "1", "--max-total-tokens", "32Ki")
SMALL = (*CHECKED, "--skip-self-check", "--speculative-algorithm", "NONE")  # A later flag overrides an earlier one.
NEXTN = ("--speculative-algorithm", "NEXTN", "--speculative-num-steps", "3")

CODE = "<｜User｜>Write a class User with fields price, size.<｜Assistant｜></think>"
STORY = "<｜User｜>Tell a story about the lantern.<｜Assistant｜></think>"
CHINESE = "<｜User｜>中国的首都是哪里？<｜Assistant｜></think>"
SUM = "Mo has 18 shells. Mo buys 9 more. How many shells does Mo have now?"
ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True, "temperature": 0}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, *flags, env=None, key=None, module=("lockstep", "serve")):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", *module, "--port", "0", *flags]
        self.process = subprocess.Popen(command, stderr=self._log, env=os.environ | (env or {}))
        self._key = key

    def __enter__(self):
        try:
            self.url = self.wait_for_log(r"http://127\.0\.0\.1:\d+")
        except BaseException:
            self.process.kill()
            raise
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key or "none", max_retries=0)
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.openai.close()
        self.stop()

    def stop(self):
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def workers(self):
        return [c for c in psutil.Process(self.process.pid).children() if "lockstep.engine.worker" in c.cmdline()]

    def wait_for_log(self, pattern, seconds=120):
        wait_for(lambda: self.process.poll() is not None or re.search(pattern, self.log), seconds)
        match = re.search(pattern, self.log)
        assert match, self.log
        return match[0]

    def ready(self):
        self.wait_for_log("ready to roll")
        return self

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def generate(self, text, params=None, **body):
        return self.post("/generate", text=text, sampling_params={"temperature": 0} | (params or {}), **body)

    def events(self, path, **body):
        """The events of a stream, as they come. Closing the generator hangs up."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            pending = b""
            for data in response.iter_bytes():
                *events, pending = (pending + data).split(b"\n\n")
                for event in events:
                    if event.startswith(b":"):  # A keep-alive.
                        continue
                    assert event.startswith(b"data: ")
                    if event == b"data: [DONE]":
                        return
                    yield json.loads(event.removeprefix(b"data: "))
            raise AssertionError("the stream ended without [DONE]")

    def state(self):
        return self.http.get("/server_info").json()["internal_states"][0]

    def wait_idle(self):
        wait_for(lambda: not (state := self.state())["num_running"] + state["num_waiting"] + state["used_tokens"])
