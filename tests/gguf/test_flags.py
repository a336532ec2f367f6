"""llama.cpp's command lines."""

import logging
import shlex
from pathlib import Path

import pytest

from lockstep.cli import llama_flags
from lockstep.cli.command_parser import CommandParser
from lockstep.cli.serve import make_parser, read_settings
from lockstep.frontend.text import load_text_model
from lockstep.protocol.errors import SettingsError
from tests.gguf import files


def settings_of(line):
    return read_settings(shlex.split(line), {})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-m m.gguf -c 4096 -t 8 -np 4 -ub 2048",
         "m.gguf --context-length 4096 --cpu-threads 8 --max-running-requests 4 --chunked-prefill-size 2048"),
        ("--model m.gguf --ctx-size=0 --threads -1 --parallel -1 --n-gpu-layers all", "m.gguf"),
        ("-hf org/m:Q8_0 -a name,other --metrics", "org/m:Q8_0 --served-model-name name --enable-metrics"),
        ("--hf-repo org/m", "org/m:latest"),
        ("-hff Q8/m.gguf -hf org/m", "org/m:Q8/m.gguf"),
        ("-m m.gguf -ngl 0", "m.gguf --device cpu"),
        ("-m m.gguf -dev none --gpu-layers auto", "m.gguf --device cpu"),
        ("-m m.gguf -ngl 99 --cpu-moe -dev CUDA1", "m.gguf --gpu-layers 99 --cpu-moe-layers -1 --base-gpu-id 1"),
        ("-m m.gguf --n-cpu-moe 20 -sm none", "m.gguf --cpu-moe-layers 20"),
        ("-m m.gguf -ot '.ffn_.*_exps.=CPU'", "m.gguf --cpu-moe-layers -1"),
        ("-m m.gguf -md d.gguf", "m.gguf --speculative-draft-model-path d.gguf"),
        ("-m m.gguf -hfd org/d:Q8_0 --spec-type draft-simple", "m.gguf --speculative-algorithm STANDALONE "
         "--speculative-draft-model-path org/d:Q8_0"),
        ("-m m.gguf --spec-type draft-mtp,ngram-mod --spec-draft-n-max 2", "m.gguf --speculative-algorithm NEXTN "
         "--speculative-num-steps 2"),
        ("-m m.gguf --spec-type draft-dspark --spec-draft-n-max 1", "m.gguf --speculative-algorithm DSPARK "
         "--speculative-dspark-block-size 1"),
        ("-m m.gguf --spec-type dspark:n_max=5 -mla 3 -fmoe -amb 512 -rtr -muge",
         "m.gguf --speculative-algorithm DSPARK --speculative-num-steps 5"),
        ("-m m.gguf --dspark --mtp-model d.gguf", "m.gguf --speculative-algorithm DSPARK --speculative-draft d.gguf"),
        ("-m m.gguf --spec-type none", "m.gguf --speculative-algorithm NONE"),
        ("-m m.gguf --spec-type ngram-mod", "m.gguf --speculative-algorithm NGRAM"),
        ("-fa -m m.gguf -fa on --jinja -ctk q8_0 --no-mmap --fit on --numa distribute -b 4096", "m.gguf"),
        ("""-m m.gguf --reasoning off --chat-template-kwargs '{"a": 1}' --chat-template-file t.jinja""",
         """m.gguf --default-chat-template-kwargs '{"thinking": false, "a": 1}' --chat-template t.jinja"""),
        ("-m m.gguf --temp 0.6 --top-k 0 --min-p 0.01",
         """m.gguf --chat-sampling '{"temperature": 0.6, "top_k": -1, "min_p": 0.01}'"""),
        ("-m m.gguf --api-key=-t --served-model-name=-c", "m.gguf --api-key=-t --served-model-name=-c"),
    ],
)  # fmt: skip
def test_a_line_means_the_same_as_ours(theirs, ours):
    assert settings_of(theirs) == settings_of(ours)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-ts 1,1", "-ts is llama.cpp's.*--tp-size"),
        ("-sm graph", "-sm graph: use --tp-size"),
        ("-dev CUDA0,CUDA1", "--tp-size"),
        (r"-ot 'blk\.[0-9]\.ffn.*=CPU'", "-ncmoe"),
        ("-ot '(=CPU'", "missing"),
        ("--spec-type draft-eagle3", "the types are"),
        ("--spec-type draft-mtp,draft-dspark", "one type"),
        ("-c big", "-c big: it must be an integer"),
        ("-c", "-c needs a value"),
        ("-t --jinja", "-t needs a value"),
        ("-c 10 --context-length 20", "-c and --context-length disagree"),
        ("-hff x.gguf", "-hff needs -hf"),
        ("--temp -1", "--chat-sampling: .*temperature"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(flags, message):
    with pytest.raises(SettingsError, match=message):
        settings_of(f"-m m.gguf {flags}")


def test_an_ignored_flag_is_logged_with_the_reason(caplog, monkeypatch):
    monkeypatch.setattr("lockstep.cli.arguments.start_logging", lambda level: None)
    monkeypatch.setattr(logging.getLogger("lockstep"), "propagate", True)
    with caplog.at_level(logging.INFO, "lockstep"):
        settings_of("-m m.gguf -ctk q8_0 -ctv q8_0")
    assert "ignoring -ctk, -ctv: the cache keeps the type that --kv-cache-dtype gives it" in caplog.text


def test_sampling_flags_come_before_the_defaults_of_the_file():
    settings, frontend, _ = settings_of(f"-m {files.V4} --temp 0.5")
    assert load_text_model(settings, frontend).chat_sampling == {"temperature": 0.5, "top_p": 1.0}


def test_a_command_with_flags_of_its_own_passes_hf_on():
    assert CommandParser("lockstep verify", "").parse_known_args(["-hf", "org/m"])[1] == ["-hf", "org/m"]


def test_no_flag_of_serve_hides_one_of_llama_cpp():
    assert not make_parser().actions.keys() & llama_flags.FLAGS.keys()


def test_the_page_names_every_flag_that_is_read():
    page = (Path(__file__).parents[2] / "docs/gguf.md").read_text()
    for spellings in llama_flags.READ:
        assert any(f"`{name}" in page for name in spellings.rstrip("=").split("|")), spellings
