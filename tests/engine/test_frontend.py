"""Orders of events that a client over HTTP cannot force."""

import asyncio
import json
import shutil
import threading
from contextlib import ExitStack

import pytest

from lockstep.frontend.frontend import Frontend
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.text import FrontendSettings, load_text_model
from lockstep.frontend.threads import working_on
from lockstep.protocol.errors import CheckpointError
from lockstep.protocol.settings import Settings
from tests.server.process import STORY, V3

PARAMS = SamplingParams(max_new_tokens=4, temperature=0)


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as running:
        yield running


@pytest.fixture(scope="module")
def frontend(runner):
    started = Frontend(Settings(model_path=V3, device="cpu", cpu_threads=1, max_total_tokens=1024), FrontendSettings())
    try:
        runner.run(started.start())
        yield started
    finally:
        runner.run(started.close())


@pytest.mark.parametrize(("rid", "reasons"), [("b", ["length", "abort"]), (None, ["abort", "abort"])])
def test_an_abort_reaches_a_request_that_is_still_being_tokenised(runner, frontend, rid, reasons):
    async def generate(abort):
        with frontend.admit(2) as batch:
            if abort:
                frontend.abort(rid)
            frontend.submit(batch, [await frontend.prepare.completion(STORY, PARAMS)] * 2, ["a", "b"])
            return [reply.finish_reason for reply in await batch.finished()]

    assert runner.run(generate(abort=True)) == reasons
    assert runner.run(generate(abort=False)) == ["length", "length"]


def test_long_texts_cannot_take_every_thread(runner, frontend):
    async def prepare_behind_long_texts():
        release = threading.Event()
        with working_on(1 << 20):
            stuck = asyncio.gather(*(asyncio.to_thread(release.wait) for _ in range(64)))
        with ExitStack() as cleanup:
            cleanup.callback(release.set)
            await asyncio.sleep(0)
            job = await asyncio.wait_for(frontend.prepare.completion(STORY, PARAMS), 60)
        await stuck
        return job.request.input_ids

    assert runner.run(prepare_behind_long_texts()) == frontend.text.tokenizer.encode(STORY)


def test_a_bad_sampling_default_fails_at_start_and_not_in_every_chat(tmp_path):
    folder = shutil.copytree(V3, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": "warm"}))
    with pytest.raises(CheckpointError, match=r"generation_config\.json.*temperature"):
        load_text_model(Settings(model_path=str(folder)), FrontendSettings())
    assert not load_text_model(
        Settings(model_path=str(folder)), FrontendSettings(sampling_defaults="openai")
    ).chat_sampling


def test_a_tokenizer_that_is_replaced_during_start_up_is_refused(frontend, tmp_path):
    folder = shutil.copytree(V3, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with (folder / "tokenizer.json").open("a") as file:
        file.write("\n")
    text = load_text_model(Settings(model_path=str(folder)), FrontendSettings())
    with pytest.raises(CheckpointError, match=r"tokenizer\.json changed while the engine was starting"):
        text.check_same_tokenizer(frontend.info.tokenizer_checksum)
