"""Choosing a file in a folder, or on a hub that runs on a loopback port."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lockstep.gguf.file_names import choose_model, rank_drafters
from lockstep.protocol.errors import CheckpointError
from lockstep.system.hub import find_model
from tests.gguf import files
from tests.gguf.running import BACKENDS

NAMES = [
    "README.md",
    "config.json",
    "mmproj-Q8_0.gguf",
    "dspark-M-BF16.gguf",
    "dspark-M-Q8_0.gguf",
    "mtp-M-Q4_K_M.gguf",
    "M-Q8_0.gguf",
    "M-UD-IQ2_XXS.gguf",
    "UD-Q4_K_XL/M-UD-Q4_K_XL-00002-of-00002.gguf",
    "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf",
    "UD-Q4_K_XL/mtp-M-BF16.gguf",
]
SPLIT = "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf"
COMMIT = "a" * 40


@pytest.mark.parametrize(
    ("tag", "expected"),
    [("latest", "M-Q8_0.gguf"), ("q4_k_xl", SPLIT), ("UD-IQ2_XXS", "M-UD-IQ2_XXS.gguf"), (SPLIT, SPLIT)],
)
def test_a_tag_chooses_as_in_llama_cpp(tag, expected):
    assert choose_model(NAMES, tag, "org/m") == expected


@pytest.mark.parametrize("tag", ["Q4_K", "Q2_XXS", "Q4_K_M", "other.gguf"])
def test_a_tag_that_no_model_has_is_refused_with_those_there_are(tag):
    with pytest.raises(CheckpointError, match=rf"org/m has no .*{tag}.*M-Q8_0\.gguf"):
        choose_model(NAMES, tag, "org/m")


def test_drafters_rank_by_folder_then_tag_then_bits():
    assert rank_drafters(NAMES, SPLIT, "NEXTN") == ["UD-Q4_K_XL/mtp-M-BF16.gguf", "mtp-M-Q4_K_M.gguf"]
    assert rank_drafters(NAMES, "M-BF16.gguf", "DSPARK")[0] == "dspark-M-BF16.gguf"
    assert rank_drafters(NAMES, "M-UD-IQ2_XXS.gguf", "DSPARK")[0] == "dspark-M-Q8_0.gguf"


def test_a_folder_gives_its_one_model(tmp_path):
    (tmp_path / "UD-Q4_K_XL").mkdir()
    for name in NAMES:
        (tmp_path / name).touch()
    assert find_model(str(tmp_path / "UD-Q4_K_XL"), with_weights=True) == tmp_path / SPLIT
    assert find_model(f"{tmp_path}:Q4_K_XL", with_weights=True) == tmp_path / SPLIT
    with pytest.raises(CheckpointError, match=r"several GGUF models: M-Q8_0\.gguf"):
        find_model(str(tmp_path), with_weights=True)
    (tmp_path / "model.safetensors").touch()
    assert find_model(str(tmp_path), with_weights=True) == tmp_path
    (tmp_path / "blob").write_bytes(b"GGUF")
    assert find_model(str(tmp_path / "blob"), with_weights=True) == tmp_path / "blob"


class Hub(ThreadingHTTPServer):
    """Serves org/model, and notes which files were fetched whole."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache = cache
        self.fetched = []
        paths = {f"Q4_K_M/{path.name}": path for path in (files.V3, files.V3_SECOND)}
        paths |= {path.name: path for path in (files.V4, files.V32, files.MTP, files.DSPARK)}
        self.files = {name: path.read_bytes() for name, path in paths.items()}

    def run(self, *arguments, **environment):
        own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.cache), "NO_PROXY": "*"}
        own |= {"no_proxy": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return subprocess.run([sys.executable, *arguments], env=own | environment, capture_output=True, text=True)

    def count_tensors(self, path, *, with_weights, **environment):
        """What the last line of the output says."""
        script = (
            "from lockstep.gguf.file import open_gguf; from lockstep.system.hub import find_model;"
            f"print(len(open_gguf(find_model({path!r}, with_weights={with_weights})).tensors))"
        )
        result = self.run("-c", script, **environment)
        return (result.stderr if result.returncode else result.stdout).splitlines()[-1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        listing = [
            {"type": "file", "path": name, "rfilename": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in self.server.files.items()
        ]
        name = path.split("/", 5)[-1]
        if path.startswith("/api/models/org/model/tree/"):
            self.reply(200, json.dumps(listing).encode())
        elif path.startswith("/api/models/org/model"):
            self.reply(200, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": listing}).encode())
        elif not path.startswith("/org/model/resolve/") or name not in self.server.files:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif "Range" in self.headers:
            data = self.server.files[name]
            part = data[: int(self.headers["Range"].rpartition("-")[2]) + 1]
            self.reply(206, part, {"Content-Range": f"bytes 0-{len(part) - 1}/{len(data)}"})
        else:
            self.server.fetched += [name] if self.command == "GET" else []
            self.reply(200, self.server.files[name], {"ETag": hashlib.sha1(self.server.files[name]).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "X-Repo-Commit": COMMIT} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


V3_PARTS = [f"Q4_K_M/{files.V3.name}", f"Q4_K_M/{files.V3_SECOND.name}"]


@pytest.mark.parametrize("path", ["org/model:q4_k_m", pytest.param("org/model", marks=pytest.mark.slow)])
def test_only_the_chosen_file_is_downloaded_and_then_works_offline(path, hub):
    expected = str(len(files.read(files.V3, files.V3_SECOND).tensors))
    assert hub.count_tensors(path, with_weights=False) == expected
    assert hub.fetched == []
    assert hub.count_tensors(path, with_weights=True) == expected
    assert hub.count_tensors(path, with_weights=True, HF_HUB_OFFLINE="1") == expected
    assert hub.fetched == V3_PARTS


@pytest.mark.slow
def test_a_fault_is_refused_before_the_download(hub):
    del hub.files[V3_PARTS[1]]
    assert f"org/model lacks {V3_PARTS[1]}, which is part 2 of 2" in hub.count_tensors(
        "org/model:Q4_K_M", with_weights=True
    )
    contents = files.read(files.V4)
    contents.tensors["output.weight"] = contents.tensors["output.weight"]._replace(type_id=139)
    hub.files[files.V4.name] = contents.to_bytes()
    result = hub.run("-m", "lockstep", "generate", "-hf", "org/model:BF16", "hello")
    assert "private type IQ4_K" in result.stderr
    assert hub.fetched == []


@pytest.mark.slow
def test_a_drafter_is_downloaded_only_if_it_is_asked_for(hub):
    plan = hub.run("-m", "lockstep", "plan", "-hf", "org/model:BF16", "--gpu", "h100")
    assert (plan.returncode, hub.fetched) == (0, []), plan.stderr
    line = ["-m", "lockstep", "generate", "-hf", "org/model:BF16", "-ngl", "0", "-t", "1", "-c", "512", "-np", "1"]
    line += ["--kernel-backend", BACKENDS[-1], "--max-new-tokens", "8", "--chat", "Tell a story about the lantern."]
    plain = hub.run(*line)
    assert (plain.returncode, hub.fetched) == (0, [files.V4.name]), plain.stderr
    drafted = hub.run(*line, "--spec-type", "draft-mtp")
    assert (drafted.stdout, hub.fetched) == (plain.stdout, [files.V4.name, files.MTP.name]), drafted.stderr
    assert "accept length" in drafted.stderr
