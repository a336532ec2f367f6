"""The markup that prompts and replies are made of. Ids always come from the checkpoint's tokenizer."""

from dataclasses import dataclass

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
SYSTEM = "<｜System｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
LATEST_REMINDER = "<｜latest_reminder｜>"

THINK = "<think>"
THINK_END = "</think>"

# V3, R1 and V3.1.
CALLS = "<｜tool▁calls▁begin｜>"
CALLS_END = "<｜tool▁calls▁end｜>"
CALL = "<｜tool▁call▁begin｜>"
CALL_END = "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"
OUTPUTS = "<｜tool▁outputs▁begin｜>"
OUTPUTS_END = "<｜tool▁outputs▁end｜>"
OUTPUT = "<｜tool▁output▁begin｜>"
OUTPUT_END = "<｜tool▁output▁end｜>"

QWEN_CALL = "<tool_call>"
QWEN_CALL_END = "</tool_call>"
LLAMA_CALLS = "<|python_tag|>"
GRANITE_CALLS = "<|tool_call|>"

# V3.2, V4 and V4.1. Only DSML itself is a token.
DSML = "｜DSML｜"
RAW_VALUE = '" string="true">'
JSON_VALUE = '" string="false">'


@dataclass(frozen=True)
class DsmlTags:
    """One release's spelling of DSML."""

    block: str
    block_end: str
    invoke: str  # Up to the tool's name.
    invoke_end: str
    parameter: str  # Up to the parameter's name.
    parameter_end: str
    no_parameters: str  # What stands in place of the parameters in a call that has none.


def _dsml_tags(block_name: str, gap: str = "", no_parameters: str = "") -> DsmlTags:
    marker = DSML + gap
    return DsmlTags(
        block=f"<{marker}{block_name}>",
        block_end=f"</{marker}{block_name}>",
        invoke=f'<{marker}invoke name="',
        invoke_end=f"</{marker}invoke>",
        parameter=f'<{marker}parameter name="',
        parameter_end=f"</{marker}parameter>",
        no_parameters=no_parameters,
    )


V32_TAGS = _dsml_tags("function_calls")
V4_TAGS = _dsml_tags("tool_calls")
V41_TAGS = _dsml_tags("calls", gap=" ", no_parameters="\n")
