"""The log says how a download is getting on."""

import logging
import re

import huggingface_hub.constants

from lockstep.system import logs
from lockstep.system.hub import find_model
from tests.server.process import wait_for


def test_a_long_download_logs_the_bytes_that_have_arrived(monkeypatch, tmp_path, caplog):
    blobs = tmp_path / "models--some--model" / "blobs"
    blobs.mkdir(parents=True)

    def download(name, **_):
        with (blobs / "shard.incomplete").open("wb") as shard:
            shard.truncate(1_500_000_000)
        wait_for(lambda: re.search(r"downloading some/model: 1\.50? GB", caplog.text))
        return tmp_path

    caplog.set_level(logging.INFO, "lockstep")
    monkeypatch.setattr(logs, "PROGRESS_SECONDS", 0.01)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: tmp_path / "commit" / "config.json")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert find_model("some/model", with_weights=True) == tmp_path
