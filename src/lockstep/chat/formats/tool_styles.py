"""How each model family is shown tools, its own earlier calls, and their results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from lockstep.chat.formats import markers, wording
from lockstep.chat.formats.fields import to_json
from lockstep.chat.formats.prompt import Piece, markup, plain, separated
from lockstep.chat.formats.tools import Call, Tool


class ToolStyle(Protocol):
    def describe(self, tools: Sequence[Tool]) -> Iterator[Piece]:
        """The section that follows the system text."""
        ...

    def calls(self, calls: Sequence[Call]) -> Iterator[Piece]:
        """What follows the content of an assistant's turn."""
        ...

    def results(self, results: Sequence[str]) -> Iterator[Piece]: ...


class V3Style:
    def describe(self, tools: Sequence[Tool]) -> Iterator[Piece]:
        yield markup(wording.V3_BEFORE_TOOLS)
        for tool in tools:
            yield plain(f"\n```json\n{to_json(tool.function)}\n```\n")

    def calls(self, calls: Sequence[Call]) -> Iterator[Piece]:
        yield markup(markers.CALLS)
        bodies = [f"{call.name}\n```json\n{call.arguments_json}\n```" for call in calls]
        yield from _each_between(f"{markers.CALL}function{markers.SEPARATOR}", bodies, markers.CALL_END, "\n")
        yield markup(markers.CALLS_END)

    def results(self, results: Sequence[str]) -> Iterator[Piece]:
        yield markup(markers.OUTPUTS)
        yield from _each_between(markers.OUTPUT, results, markers.OUTPUT_END, "\n")
        yield markup(markers.OUTPUTS_END)


class V31Style:
    def describe(self, tools: Sequence[Tool]) -> Iterator[Piece]:
        yield markup(wording.V31_BEFORE_TOOLS)
        for tool in tools:
            description = tool.function.get("description", "")
            yield plain(f"\n### {tool.name}\nDescription: {description}\n\nParameters: {to_json(tool.parameters)}\n")
        yield markup(wording.V31_AFTER_TOOLS)

    def calls(self, calls: Sequence[Call]) -> Iterator[Piece]:
        yield markup(markers.CALLS)
        for call in calls:
            yield from (markup(markers.CALL), plain(call.name), markup(markers.SEPARATOR))
            yield from (plain(call.arguments_json), markup(markers.CALL_END))
        yield markup(markers.CALLS_END)

    def results(self, results: Sequence[str]) -> Iterator[Piece]:
        return _each_between(markers.OUTPUT, results, markers.OUTPUT_END, "")


class V32Style:
    def describe(self, tools: Sequence[Tool]) -> Iterator[Piece]:
        schemas = "\n".join(to_json(tool.function) for tool in tools)
        return _between(wording.V32_BEFORE_TOOLS, schemas, wording.V32_AFTER_TOOLS)

    def calls(self, calls: Sequence[Call]) -> Iterator[Piece]:
        return _dsml_block(markers.V32_TAGS, calls)

    def results(self, results: Sequence[str]) -> Iterator[Piece]:
        yield markup("\n\n<function_results>\n")
        yield from _each_between("<result>", results, "</result>", "\n")
        yield markup("\n</function_results>")


class V4Style:
    def describe(self, tools: Sequence[Tool]) -> Iterator[Piece]:
        schemas = "\n".join(to_json(tool.function) for tool in tools)
        return _between(wording.V4_BEFORE_TOOLS, schemas, wording.V4_AFTER_TOOLS)

    def calls(self, calls: Sequence[Call]) -> Iterator[Piece]:
        return _dsml_block(markers.V4_TAGS, calls)

    def results(self, results: Sequence[str]) -> Iterator[Piece]:
        return _each_between("<tool_result>", results, "</tool_result>", "\n\n")


class V41Style(V4Style):
    def describe(self, tools: Sequence[Tool]) -> Iterator[Piece]:
        """Every tool shows the same three keys, as in DeepSeek's own encoder."""
        defaults = {"name": "", "description": "", "parameters": {}}
        functions = [{key: tool.function.get(key, default) for key, default in defaults.items()} for tool in tools]
        return _between(wording.V41_BEFORE_TOOLS, "\n".join(map(to_json, functions)), wording.V4_AFTER_TOOLS)

    def calls(self, calls: Sequence[Call]) -> Iterator[Piece]:
        return _dsml_block(markers.V41_TAGS, calls)


class QwenStyle:
    def describe(self, tools: Sequence[Tool]) -> Iterator[Piece]:
        return _between(wording.QWEN_BEFORE_TOOLS, _openai_schemas(tools), wording.QWEN_AFTER_TOOLS)

    def calls(self, calls: Sequence[Call]) -> Iterator[Piece]:
        bodies = _call_objects(calls, "arguments")
        return _each_between(f"\n{markers.QWEN_CALL}\n", bodies, f"\n{markers.QWEN_CALL_END}", "")

    def results(self, results: Sequence[str]) -> Iterator[Piece]:
        return _each_between("<tool_response>\n", results, "\n</tool_response>", "\n")


class LlamaStyle:
    def describe(self, tools: Sequence[Tool]) -> Iterator[Piece]:
        return _between(wording.LLAMA_BEFORE_TOOLS, _openai_schemas(tools), "")

    def calls(self, calls: Sequence[Call]) -> Iterator[Piece]:
        return _between(markers.LLAMA_CALLS, "; ".join(_call_objects(calls, "parameters")), "")

    def results(self, results: Sequence[str]) -> Iterator[Piece]:
        return _each_between("", results, "", "\n\n")


class GraniteStyle:
    def describe(self, tools: Sequence[Tool]) -> Iterator[Piece]:
        return _between(wording.GRANITE_BEFORE_TOOLS, _openai_schemas(tools), "")

    def calls(self, calls: Sequence[Call]) -> Iterator[Piece]:
        return _between(markers.GRANITE_CALLS + "[", ", ".join(_call_objects(calls, "arguments")), "]")

    def results(self, results: Sequence[str]) -> Iterator[Piece]:
        return _each_between("", results, "", "\n\n")


# By `--tool-call-parser` name.
TOOL_STYLES: Mapping[str, ToolStyle] = {
    "deepseekv3": V3Style(),
    "deepseekv31": V31Style(),
    "deepseekv32": V32Style(),
    "deepseekv4": V4Style(),
    "deepseekv41": V41Style(),
    "granite": GraniteStyle(),
    "llama3": LlamaStyle(),
    "qwen": QwenStyle(),
    "qwen25": QwenStyle(),
}


def _dsml_block(tags: markers.DsmlTags, calls: Sequence[Call]) -> Iterator[Piece]:
    yield markup(f"\n\n{tags.block}\n")
    for call in calls:
        yield from _between(tags.invoke, call.name, '">\n')
        for key, value in call.arguments.items():
            is_raw = isinstance(value, str)
            yield from _between(tags.parameter, key, markers.RAW_VALUE if is_raw else markers.JSON_VALUE)
            yield from (plain(value if is_raw else to_json(value)), markup(tags.parameter_end + "\n"))
        if not call.arguments:
            yield markup(tags.no_parameters)
        yield markup(tags.invoke_end + "\n")
    yield markup(tags.block_end)


def _openai_schemas(tools: Sequence[Tool]) -> str:
    return "\n".join(to_json({"type": "function", "function": tool.function}) for tool in tools)


def _call_objects(calls: Sequence[Call], arguments_key: str) -> list[str]:
    return [f'{{"name": "{call.name}", "{arguments_key}": {call.arguments_json}}}' for call in calls]


def _between(before: str, text: str, after: str) -> Iterator[Piece]:
    yield from (markup(before), plain(text), markup(after))


def _each_between(before: str, texts: Sequence[str], after: str, separator: str) -> Iterator[Piece]:
    return separated(separator, (_between(before, text, after) for text in texts))
