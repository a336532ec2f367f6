"""Launch lines from SGLang's bug reports and its cookbook.

Only the program, the paths, `--host`, `--port` and `--device` differ from the published lines.
"""

import json
import shlex
import signal
from pathlib import Path

import pytest

from lockstep.cli.serve import read_settings
from lockstep.protocol.errors import SettingsError
from tests.engine.driving import TOYS, golden
from tests.engine.test_golden import golden_passes
from tests.parallel.servers import ask, descendants, listening, logprobs, ranks_of, ready, wait_gone
from tests.server.process import Server

OLD, NEW = ("lockstep.launch_server",), ("lockstep", "serve")
DRAFTS = "--speculative-num-steps {} --speculative-eagle-topk 1 --speculative-num-draft-tokens {}"
V4 = (
    "--trust-remote-code --model-path {model} --tp 8 --cuda-graph-max-bs 256 --max-running-requests 256 "
    "--enable-metrics --host 127.0.0.1 --port 0 --mem-fraction-static 0.8 --tool-call-parser deepseekv4 "
    f"--reasoning-parser deepseek-v4 --moe-runner-backend marlin --speculative-algo EAGLE {DRAFTS.format(3, 4)}"
)

# Each has its program, its toy, the layout and the depth that it asks for, and its environment and flags.
LINES = {
    "1": (
        *(OLD, "deepseek-v3", "tp8ep8cp1", None),
        "--model-path {model} --tp 8 - --disable-radix-cache --mem-fraction-static 0.85 "
        "--attention-backend flashinfer --enable-ep-moe --ep-size=8",
    ),
    "2": (
        *(OLD, "deepseek-v3", "tp8ep8cp1", 2),
        "--model-path {model} --tp 8 --trust-remote-code --port 0 --host 127.0.0.1 --disable-radix-cache "
        "--mem-fraction-static 0.85 --max-running-requests 32 --attention-backend flashinfer --enable-ep-moe "
        "--ep-size=8 --speculative-algorithm NEXTN --speculative-draft {nextn} " + DRAFTS.format(2, 2),
    ),
    "3": (
        *(OLD, "deepseek-v3", "tp8ep1cp1", 2),
        "--model-path {model} --speculative-algorithm EAGLE --speculative-draft-model-path {nextn} "
        f"{DRAFTS.format(2, 3)} --trust-remote-code --tp 8 --attention-backend fa3 --disable-radix",
    ),
    "4": (
        *(OLD, "deepseek-v3", "tp8ep1cp1", 3),
        "--model-path {model} --tp 8 --trust-remote-code --speculative-algorithm EAGLE "
        f"{DRAFTS.format(3, 4)} --mem-frac 0.7 --host 127.0.0.1 --port 0",
    ),
    "5": (
        *(OLD, "deepseek-v3", "tp8ep1cp1", None),
        "SGLANG_USE_AITER=1 RCCL_MSCCL_ENABLE=0 --model-path {model}/ --host=127.0.0.1 --port 0 "
        "--tensor-parallel-size 8 --trust-remote-code --chunked-prefill-size 196608 --mem-fraction-static 0.8 "
        "--disable-radix-cache --num-continuous-decode-steps 4 --max-prefill-tokens 196608 --cuda-graph-max-bs 128",
    ),
    "6": (
        *(NEW, "deepseek-v4", "tp8ep1cp1", 3),
        "SGLANG_DSV4_FP4_EXPERTS=1 SGLANG_JIT_DEEPGEMM_PRECOMPILE=0 GLOO_SOCKET_IFNAME=eth0 NCCL_MIN_NCHANNELS=24 "
        "NCCL_IB_QPS_PER_CONNECTION=8 " + V4,
    ),
    "7": (NEW, "deepseek-v4", "tp8ep1cp1", 3, V4),
    "8": (NEW, "deepseek-v4", "tp8ep1cp1", 3, "SGLANG_ENABLE_THINKING=1 SGLANG_REASONING_EFFORT=max " + V4),
    "v32-cp": (
        *(OLD, "deepseek-v32", "tp4ep1cp4", 3),
        "--model-path {model} --tp 4 --attn-cp-size 4 --enable-nsa-prefill-context-parallel "
        "--speculative-algorithm EAGLE " + DRAFTS.format(3, 4),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "v32-cp" else pytest.mark.slow) for name in LINES]
)
def test_a_launch_line_starts_its_ranks_and_answers(name):
    program, toy, layout, depth, line = LINES[name]
    words = [word.format(model=TOYS / toy, nextn=TOYS / "deepseek-v3-nextn") for word in line.split()]
    env = dict(word.split("=") for word in words if word[0].isupper() and "=" in word)
    start_and_ask(program, toy, layout, depth, words[len(env) :], env)


def assert_golden(server, toy, depth, speculates):
    # The lines compute in bfloat16, where only a clear lead decides a token.
    cases = [case for case in golden(toy) if min(case["margins"]) > 1]
    replies = ask(server, cases)
    assert len(cases) >= 3
    assert [reply["output_ids"] for reply in replies] == [case["output_ids"] for case in cases]
    errors = [
        abs(actual - expected)
        for case, reply in zip(cases, replies, strict=True)
        for actual, expected in zip(logprobs(reply), case["logprobs"], strict=True)
    ]
    assert sum(errors) / len(errors) < 0.01
    num_passes = sum(reply["meta_info"].get("spec_verify_ct", 0) for reply in replies)
    if depth == 3:
        assert 0 < num_passes <= 1.1 * sum(golden_passes(case["drafts"]["nextn"]) for case in cases)
    elif depth == 2:
        assert 0 < num_passes < len(errors) / 2
    elif speculates:
        assert 0 < num_passes < 0.75 * len(errors)


def assert_follows_the_golden_text(server, toy):
    """For a toy with random weights, whose logprobs FP4 caches move by up to 1.2: as far as its lead is wider."""
    num_compared = 0
    for case, reply in zip(golden(toy), ask(server, golden(toy)), strict=True):
        num_clear = next(index for index, margin in enumerate(case["margins"]) if margin < 1.2)
        assert reply["output_ids"][:num_clear] == case["output_ids"][:num_clear]
        num_compared += num_clear
    assert num_compared >= 3


def start_and_ask(program, toy, layout, depth, flags, env):
    """`depth` is the number of NextN drafts that the line asks for, if it does."""
    with Server(*flags, "--device", "cpu", env=env, module=program) as server:
        processes = descendants(ready(server).process)
        ranks = ranks_of(server.process)
        assert sorted(ranks) == list(range(int(layout[2]) * server.http.get("/server_info").json()["dp_size"]))
        assert all(env.items() <= rank.environ().items() for rank in ranks.values())
        assert set(listening(processes)) == {"127.0.0.1"}

        if toy == "deepseek-v41":
            assert_follows_the_golden_text(server, toy)
        else:
            assert_golden(server, toy, depth, speculates="--speculative-algorithm" in flags)

        chat = server.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
        assert f"-{layout}-" in chat["system_fingerprint"]
        assert bool(chat["choices"][0]["message"].get("reasoning_content")) == ("SGLANG_ENABLE_THINKING" in env)

        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        wait_gone(processes)
        assert "Traceback" not in server.log


COOKBOOK_FILE = Path(__file__).parents[3] / "shared" / "compat" / "launch-lines.jsonl"
COOKBOOK = [json.loads(row) for row in COOKBOOK_FILE.read_text().splitlines()] if COOKBOOK_FILE.is_file() else []
needs_cookbook = pytest.mark.skipif(not COOKBOOK, reason="needs the launch lines in ../shared/compat")
# The first of these flags that a line has decides its refusal.
REFUSALS = {
    "--pp-size": "pipeline parallelism",
    "--disaggregation-mode": "prefill and decode on separate servers",
}


def cookbook_flags(line):
    return ["--model-path", str(TOYS / f"deepseek-{line['family']}"), *shlex.split(line["flags"])]


def refused_flag(line):
    return next((name for name in REFUSALS if name in line["flags"].split()), None)


def cookbook_settings(line):
    return read_settings(cookbook_flags(line), {})[0]


def layout_of(settings):
    return f"tp{settings.ranks_per_dp_rank}ep{settings.ep_size_per_dp_rank}cp{settings.attn_cp_size}"


def distinct_cookbook_lines():
    """One line for each model, layout, drafter and cache format. The others differ from these in sizes alone."""
    distinct = {}
    for line in COOKBOOK:
        if not refused_flag(line):
            words = line["flags"].split()
            deciding = ("--tp", "--ep-size", "--attn-cp-size", "--speculative-algorithm", "--kv-cache-dtype")
            deciding += ("--attn-dp-size", "--dp")
            values = [words[words.index(name) + 1] if name in words else None for name in deciding]
            distinct.setdefault((line["family"], *values), line)
    return list(distinct.values())


@needs_cookbook
@pytest.mark.parametrize("line", COOKBOOK, ids=[line["name"] for line in COOKBOOK])
def test_a_cookbook_line_is_read_or_refused_by_name(line):
    if name := refused_flag(line):
        with pytest.raises(SettingsError, match=f"^{name} .*{REFUSALS[name]} is not supported"):
            cookbook_settings(line)
        return
    settings = cookbook_settings(line)
    words = line["flags"].split()
    assert settings.tp_size == int(words[words.index("--tp") + 1])
    assert (settings.speculative_algorithm == "NEXTN") == ("EAGLE" in words)
    assert (settings.speculative_algorithm == "DSPARK") == ("DSPARK" in words)
    assert (settings.cp_strategy == "interleave") == ("round-robin-split" in words)


@needs_cookbook
@pytest.mark.slow
@pytest.mark.parametrize("line", [pytest.param(line, id=line["name"]) for line in distinct_cookbook_lines()])
def test_a_cookbook_line_starts_its_ranks_and_answers(line):
    settings = cookbook_settings(line)
    depth = settings.speculative_num_steps if settings.speculative_algorithm == "NEXTN" else None
    start_and_ask(NEW, f"deepseek-{line['family']}", layout_of(settings), depth, cookbook_flags(line), {})
