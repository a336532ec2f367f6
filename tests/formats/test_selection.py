import json

import pytest

from lockstep.chat.formats import TOOL_STYLES
from lockstep.chat.formats.markers import CALLS
from lockstep.chat.parsers import TOOL_CALL_PARSERS, Selection, select
from lockstep.protocol.errors import SettingsError
from tests.formats.samples import TOYS

V3 = f"{CALLS} ```json"
R1 = V3 + " content.split('</think>')"
V31 = f"{CALLS} {{% if thinking %}}<think>"
QWEN = "<tool_call> add_generation_prompt"


@pytest.mark.parametrize(
    ("model_type", "template", "flags", "expected"),
    [
        ("deepseek_v3", V3, {}, ("template", None, "deepseekv3")),
        ("deepseek_v3", R1, {}, ("template", "deepseek-r1", "deepseekv3")),
        ("deepseek_v3", V31, {"tool_call_parser": "auto"}, ("template", "deepseek-v3", "deepseekv31")),
        ("deepseek_v32", V31, {}, ("template", "deepseek-v3", "deepseekv31")),
        ("deepseek_v32", None, {}, ("deepseek-v32", "deepseek-v3", "deepseekv32")),
        ("deepseek_v3", V31, {"tool_call_parser": "deepseekv4"}, ("deepseek-v4", "deepseek-v4", "deepseekv4")),
        ("deepseek_v4", None, {"tool_call_parser": "none", "reasoning_parser": "none"}, ("deepseek-v4", None, None)),
        ("deepseek_v4", V31, {"template_is_given": True}, ("template", "deepseek-v3", "deepseekv4")),
        ("qwen2", QWEN, {}, ("template", None, "qwen25")),
        ("qwen3", f"<think> {QWEN}", {}, ("template", None, "qwen25")),
        ("qwen3", f"{QWEN} <think>", {}, ("template", "qwen3", "qwen25")),
        ("qwen3", f"{QWEN} enable_thinking </think>", {}, ("template", "qwen3", "qwen25")),
        ("deepseek_v41", None, {}, ("deepseek-v41", "deepseek-v41", "deepseekv41")),
        ("deepseek_v41", "<｜DSML｜ calls> thinking <think>", {}, ("deepseek-v41", "deepseek-v41", "deepseekv41")),
        ("llama", "<|start_header_id|>ipython", {}, ("template", None, "llama3")),
        ("llama", "<|start_header_id|>", {}, ("template", None, None)),
        ("granitemoe", "<|start_of_role|> <|tool_call|>", {}, ("template", None, "granite")),
        ("llama", None, {}, (None, None, None)),
    ],
)
def test_selection(model_type, template, flags, expected):
    assert select({"model_type": model_type}, template, **flags) == Selection(*expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek-v3", ("template", "deepseek-v3", "deepseekv31")),
        ("deepseek-v32", ("deepseek-v32", "deepseek-v3", "deepseekv32")),
        ("deepseek-v4", ("deepseek-v4", "deepseek-v4", "deepseekv4")),
    ],
)
def test_the_toy_checkpoints(name, expected):
    config, tokenizer = (json.loads((TOYS / name / f).read_bytes()) for f in ("config.json", "tokenizer_config.json"))
    assert select(config, tokenizer.get("chat_template")) == Selection(*expected)


def test_an_unknown_parser_lists_the_known_ones():
    with pytest.raises(SettingsError, match=r"--reasoning-parser kimi .* deepseek-r1"):
        select({}, None, reasoning_parser="kimi")


def test_every_parser_has_a_style():
    assert TOOL_STYLES.keys() == TOOL_CALL_PARSERS.keys()
