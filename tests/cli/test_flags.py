import dataclasses
import json
import logging
import re
import shlex
from pathlib import Path

import pytest

from lockstep.cli import flags, reference, sglang_flags
from lockstep.cli.serve import make_parser, read_fields, read_settings
from lockstep.cli.suggestions import VLLM_ADVICE
from lockstep.frontend.text import FrontendSettings
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.server.service import ServerSettings
from tests.server.process import V3

DRAFTS = "--speculative-num-steps {} --speculative-eagle-topk {} --speculative-num-draft-tokens {}"


@pytest.fixture(autouse=True)
def keep_the_log_level():
    logger = logging.getLogger("lockstep")
    level = logger.level
    yield
    logger.setLevel(level)


def read(line, **environment):
    return read_settings(["--model-path", V3, *shlex.split(line)], environment)


def vllm(**config):
    return f"--speculative-config '{json.dumps(config)}'"


def test_an_old_sglang_line(caplog):
    settings, _, server = read(
        "--tp 1 - --disable-radix --mem-frac 0.85 --attention-backend flashinfer --enable-ep-moe --ep-size=1 "
        "--trust-remote-code --host=0.0.0.0 --port 9000 --num-continuous-decode-steps 4 --cuda-graph-max-bs 128 "
        f"--speculative-algo NEXTN --speculative-draft nextn/ {DRAFTS.format(2, 1, 2)}"
    )
    assert settings == Settings(
        model_path=V3,
        disable_radix_cache=True,
        mem_fraction_static=0.85,
        cuda_graph_max_bs=128,
        speculative_algorithm="NEXTN",
        speculative_draft_model_path="nextn/",
        speculative_num_steps=2,
    )
    assert (server.host, server.port) == ("0.0.0.0", 9000)
    lone_dash, ignored, window = caplog.messages
    assert "'-'" in lone_dash
    assert ignored.endswith("--attention-backend, --trust-remote-code, --num-continuous-decode-steps")
    assert "window of 3" in window


def test_a_new_sglang_line():
    line = (
        "--trust-remote-code v4/ --enable-metrics --tool-call-parser deepseekv4 --reasoning-parser deepseek-v4 "
        "--moe-runner-backend marlin --kv-cache-dtype bf16 --dtype half --max-total-tokens 128k --context-length 4Ki "
        "--cuda-graph-max-bs-decode 8 --disable-decode-cuda-graph --cuda-graph-bs 1 2 4"
    )
    settings, frontend, server = read_settings(line.split(), {})
    assert (settings.model_path, settings.dtype, settings.kv_cache_dtype) == ("v4/", "float16", "bfloat16")
    assert (settings.max_total_tokens, settings.context_length) == (128_000, 4096)
    assert (settings.cuda_graph_max_bs, settings.disable_cuda_graph) == (8, True)
    assert (frontend.tool_call_parser, frontend.reasoning_parser) == ("deepseekv4", "deepseek-v4")
    assert (server.host, server.port, server.enable_metrics) == ("127.0.0.1", 30000, True)


@pytest.mark.parametrize(
    ("line", "algorithm", "depth"),
    [
        ("", "AUTO", None),
        ("--speculative-num-steps 2", "AUTO", 2),
        (f"--speculative-algorithm none {DRAFTS.format(3, 1, 4)}", "NONE", None),
        ("--speculative-algorithm eagle", "NEXTN", None),
        (f"--speculative-algorithm EAGLE {DRAFTS.format(5, 4, 8)}", "NEXTN", 5),
        ("--speculative-algorithm NGRAM --speculative-num-draft-tokens 12", "NGRAM", 11),
        ("--speculative-algorithm NGRAM --speculative-num-steps 2", "NGRAM", 2),
        ("--speculative-algorithm STANDALONE --speculative-draft-model small", "STANDALONE", None),
        ("--speculative-algorithm DSPARK --speculative-num-steps 1", "DSPARK", None),
        ("--speculative-algorithm DSPARK --speculative-num-steps 4", "DSPARK", 4),
        ("--speculative-algorithm DSPARK --speculative-dspark-block-size 1", "DSPARK", 1),
        (f"--speculative-algorithm DSPARK --speculative-dspark-block-size 7 {DRAFTS.format(1, 1, 8)}", "DSPARK", 7),
        (vllm(method="dspark", num_speculative_tokens=7, draft_sample_method="greedy"), "DSPARK", 7),
        (vllm(method="dspark", num_speculative_tokens=1), "DSPARK", 1),
        (vllm(method="mtp", num_speculative_tokens=2), "NEXTN", 2),
        (vllm(method="ngram", num_speculative_tokens=4, prompt_lookup_max=2), "NGRAM", 4),
        (vllm(model="small", num_speculative_tokens=3), "STANDALONE", 3),
    ],
)
def test_speculation(line, algorithm, depth):
    settings, _, _ = read(line)
    assert (settings.speculative_algorithm, settings.speculative_num_steps) == (algorithm, depth)


@pytest.mark.parametrize(
    ("line", "size"),
    [("", None), ("--chunked-prefill-size -1", 16384), ("--chunked-prefill-size=-1 --max-prefill-tokens 9", 9)],
)
def test_unchunked_prefill(line, size):
    assert read(line)[0].chunked_prefill_size == size


def test_vllms_drafter_may_name_the_targets_ranks():
    assert read("--tp 4 " + vllm(method="mtp", draft_tensor_parallel_size=4)) == read("--tp 4 " + vllm(method="mtp"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--dp 8", "--dp-size 8 without --enable-dp-attention asks for replicas"),
        ("--ep-size=8", "must divide --tp-size 1"),
        ("--tp 2 --nnodes 2", "needs --dist-init-addr"),
        ("--lora-paths a b", "LoRA"),
        ("--pp-size 2", "pipeline parallelism"),
        ("--quantization awq", "--quantization must be one of none, int8, fp8, mxfp4"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype"),
        ("--speculative-accept-threshold-acc 0.9", "lossy"),
        ("--speculative-algorithm EAGLE3", "EAGLE3"),
        ("--speculative-algorithm MEDUSA", "MEDUSA"),
        ("--speculative-algorithm EAGLE --speculative-eagle-topk 1", "needs --speculative-num-steps"),
        ("--speculative-algorithm EAGLE --speculative-num-steps 0", "positive"),
        ("--speculative-algorithm EAGLE --speculative-dspark-block-size 3", "DSPARK"),
        ("--speculative-algorithm NGRAM --speculative-num-draft-tokens 1", "--speculative-num-draft-tokens"),
        ("--speculative-algo DSPARK --speculative-dspark-block-size 5 --speculative-num-draft-tokens 5", "disagree"),
        (vllm(method="eagle3"), "eagle3"),
        (vllm(method="mtp", rejection_sample_method="synthetic"), "synthetic"),
        ("--tp 4 " + vllm(method="mtp", draft_tensor_parallel_size=2), "use 1 or 4"),
        (vllm(method="mtp", typo=1), "typo"),
        (vllm(method="mtp", num_speculative_tokens="3"), "positive integer"),
        (vllm(method="mtp") + " --speculative-num-steps 2", "not both"),
        ("--json-model-override-args [1]", "--json-model-override-args"),
        ("--max-total-tokens lots", "--max-total-tokens"),
        ("--reasoning-parser kimi", "kimi"),
        ("--api-key ''", "empty"),
        ("--port 70000", "--port"),
        ("--log-level loud", "--log-level"),
        ("--disable-rad", "unrecognized"),
        ("another-model", "another-model"),
    ],
)
def test_refusals_name_their_cause(line, cause):
    with pytest.raises(SettingsError, match=cause):
        read(line)


@pytest.mark.parametrize(
    ("line", "suggestion"),
    [
        ("--max-model-len 4096", "use --context-length"),
        ("--max_model_len=4096", "use --context-length"),
        ("--gpu-memory-utilization 0.9", "use --mem-fraction-static"),
        ("--max-num-seqs 8", "use --max-running-requests"),
        ("--enforce-eager", "use --disable-cuda-graph"),
        ("--enable-expert-parallel", "use --ep-size"),
        ("-tp 8", "use --tp-size"),
        ("""--hf-overrides='{"a": 1}'""", "use --json-model-override-args"),
        ("--prot 1", "did you mean --port?"),
        ("--tp_size 2", "did you mean --tp-size?"),
        ("-port 1", "did you mean --port?"),
        ("--context-lenght 8", "did you mean --context-length?"),
        ("--disable-rad", "did you mean --disable-radix-cache?"),
        ("--atention-backend fa3", "did you mean --attention-backend?"),
        ("--zzz", "see --help"),
    ],
)
def test_an_unknown_flag_gets_a_suggestion(line, suggestion):
    with pytest.raises(SettingsError, match=re.escape(suggestion)):
        read(line)


def test_the_advice_for_vllms_flags_names_real_ones():
    known = make_parser().actions
    for name, advice in VLLM_ADVICE.items():
        assert name not in known
        assert set(re.findall(r"--[a-z-]+", advice)) <= set(known)


@pytest.mark.parametrize("line", ["--ssl-keyfile-password hunter2", "--api-kye hunter2", "--api-kye=hunter2"])
def test_an_error_does_not_repeat_a_secret(line):
    with pytest.raises(SettingsError) as caught:
        read(line)
    assert "hunter2" not in str(caught.value)


def test_a_value_may_look_like_a_flag():
    assert read("--served-model-name '--a=b c'")[2].served_model_name == "--a=b c"


def test_every_ignored_flag_is_logged_and_changes_nothing(tmp_path, caplog):
    words = {"nothing": "", "one value": "1", "a list": "1 2"}
    values = {"nothing": "true", "one value": "1", "a list": "[1, 2]"}
    takes = {name: flag.takes for flag in sglang_flags.IGNORED for name in flag.names}
    file = tmp_path / "lockstep.yaml"
    file.write_text("".join(f"{name[2:]}: {values[kind]}\n" for name, kind in takes.items()))
    for line in (" ".join(f"{name} {words[kind]}" for name, kind in takes.items()), f"--config {file}"):
        assert read(line) == read("")
        assert caplog.messages[-1].endswith(", ".join(takes))


def test_every_refused_flag_is_named_unless_it_has_its_default():
    parser = make_parser()
    for flag in sglang_flags.REFUSED:
        for name in flag.names:
            with pytest.raises(SettingsError, match=f"^{name}.*{re.escape(flag.topic)} is not supported"):
                parser.parse([name] if flag.takes == "nothing" else [name, "77"])
            if flag.default is not None:
                assert vars(parser.parse([name, flag.default])) == {}


def test_sglangs_defaults_ask_for_nothing(tmp_path):
    assert read("--pp-size 1 --speculative-accept-threshold-acc 1.00 --disaggregation-mode null") == read("")
    file = tmp_path / "lockstep.yaml"
    file.write_text(
        "dp_size: 1\nenable_lora: false\nlora_paths: []\ndownload_dir: null\noffload_group_size: -1\n"
        "enable_strict_thinking: False\nfastapi_root_path: ''\npp_async_batch_depth: 0\n"
    )
    assert read(f"--config {file}") == read("")


def test_an_unknown_key_that_asks_for_nothing_is_logged(tmp_path, caplog):
    file = tmp_path / "lockstep.yaml"
    file.write_text("enforce-eager: false\nprot: null\n")
    assert read(f"--config {file}") == read("")
    assert "--disable-cuda-graph" in caplog.messages[0]
    assert "--port" in caplog.messages[1]


def test_another_command_can_extend_serves_parser():
    parser = make_parser("lockstep other", "")
    parser.add_argument("--gpu")
    fields = read_fields(parser, [V3, "--tp", "2", "--gpu", "h200"], {})
    assert (fields["model_path"], fields["tp_size"], fields["gpu"]) == (V3, 2, "h200")


def test_thinking_defaults_come_from_the_environment_and_then_the_flag():
    def defaults(line, **environment):
        return read(line, **environment)[1].default_chat_template_kwargs

    both = {"thinking": True, "reasoning_effort": "max"}
    assert defaults("", SGLANG_ENABLE_THINKING="1", SGLANG_REASONING_EFFORT="max") == both
    assert defaults("", SGLANG_DEFAULT_THINKING="true", SGLANG_DSV4_REASONING_EFFORT="max") == both
    off = """--default-chat-template-kwargs '{"thinking": false}'"""
    assert defaults(off, SGLANG_ENABLE_THINKING="1") == {"thinking": False}
    with pytest.raises(SettingsError, match="effort"):
        defaults("", SGLANG_REASONING_EFFORT="huge")


def test_a_config_file_lies_under_the_command_line(tmp_path):
    (file := tmp_path / "lockstep.yaml").write_text(
        "version: 1\nport: 1\ntp: 1\nmax_total_tokens: 2k\nenable-metrics: true\ndisable-radix-cache: false\n"
        "chunked-prefill-size: -1\ncuda-graph-bs: [1, 2]\nspeculative-config: {method: mtp}\n"
    )
    same = f"--port 2 --max-total-tokens 2000 --enable-metrics --chunked-prefill-size 16384 {vllm(method='mtp')}"
    assert read(f"--config {file} --port 2") == read(same)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version: 2", "version 2"),
        ("prot: 1", "prot"),
        ("pp: 8", "pipeline par"),
        ("- a", "must map"),
        ("a: [", "YAML"),
        ("port: 1\napi-key:", "line 2: api-key has no value"),
        ("api-key: a\napi_key: b", "line 2: api_key is given twice"),
        ("enable-metrics: perhaps", "enable-metrics"),
        ("port: 1\nmax_model_len: 4096", "line 2: .*use --context-length"),
        ("hf-overrides: {a: 1, b: 2}", "use --json-model-override-args"),
        ("tp: [1, 2]", "tp takes one value"),
        ("api-key: []", "api-key takes one value"),
        ("enable-lora: true", "LoRA"),
        ("lora-paths: [a]", "LoRA"),
        ("kt-num-gpu-experts: 0", "experts on the CPU"),
    ],
)
def test_a_bad_config_file(tmp_path, text, cause):
    (file := tmp_path / "lockstep.yaml").write_text(text)
    with pytest.raises(SettingsError, match=f"lockstep.yaml.*{cause}"):
        read(f"--config {file}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_keeps_values_as_they_are_written(tmp_path, encoding):
    (file := tmp_path / "lockstep.yaml").write_text(
        "api-key: 0123\nadmin-api-key: no\nweight-version: 1.10\n--port: 010\nenable-metrics: 'True'\nhost: null\n",
        encoding=encoding,
        newline="\r\n",
    )
    same = "--api-key 0123 --admin-api-key no --weight-version 1.10 --port 10 --enable-metrics"
    assert read(f"--config {file}") == read(same)


def test_every_setting_has_a_flag_and_every_flag_reaches_a_setting():
    translated = {"max_prefill_tokens", "config", "log_level", "speculative_config"}
    translated |= {"speculative_eagle_topk", "speculative_num_draft_tokens", "speculative_dspark_block_size"}
    translated |= {"enable_ep_moe", "enable_prefill_cp", "dp_size", "enable_dp_attention"}
    declared = [flag for group in (flags.ENGINE_FLAGS | flags.SERVER_FLAGS).values() for flag in group]
    fields = {f.name for kind in (Settings, FrontendSettings, ServerSettings) for f in dataclasses.fields(kind)}
    assert {flag.field for flag in declared} == fields | translated
    spellings = [name for flag in (*declared, *sglang_flags.IGNORED, *sglang_flags.REFUSED) for name in flag.names]
    assert len(set(spellings)) == len(spellings)


def test_the_page_of_flags_is_current():
    page = Path(__file__).parents[2] / "docs/flags.md"
    assert page.read_text() == reference.page(), "run: python -m lockstep.cli.reference > docs/flags.md"
