"""The tool calls of V3.2, V4 and V4.1: a tag per parameter, turned into JSON as it arrives.

Three things make up for a damaged tag. A tag that opens something also closes what cannot contain it. The tools'
schemas supply a name that is lost. And a value may quote tags, so a tag ends it only where the call could go on.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lockstep.chat import schemas
from lockstep.chat.formats import Tool
from lockstep.chat.formats.fields import parse_json, to_json
from lockstep.chat.formats.markers import DSML, V4_TAGS, V32_TAGS, V41_TAGS, DsmlTags
from lockstep.chat.formats.tools import TOOL_NAME
from lockstep.chat.parsers.call_reader import CallReader
from lockstep.chat.parsers.dsml_grammar import invoke_rule, text_invoke_rule
from lockstep.chat.parsers.dsml_lexer import TAG_STARTS, VOCABULARY, lex_dsml
from lockstep.chat.parsers.dsml_values import ValueReader, closes_parameter, opens_parameter, value_as_json
from lockstep.chat.parsers.reply import Writer
from lockstep.chat.parsers.scanner import Reading, Scanner, Sink, shared_length
from lockstep.chat.parsers.tags import Role, Tag
from lockstep.chat.parsers.tool_format import ToolFormat

_STRAY_MARKUP = re.compile(r"[\s<>/='\\]")
_OPENER_TAIL = re.compile(r'[\w ="]*e">')  # Of `string="true">` or `string="false">`.
_FENCED = re.compile(r"```\w*\n(?P<code>.*)\n```", re.DOTALL)
_HTML_TAG = re.compile(r"</?\w[^<>]*>")


@dataclass
class _Arguments:
    """The JSON object of the call that is being read."""

    write: Sink
    schema: Mapping[str, Any]
    declared: Mapping[str, Any]  # The schema of each parameter.
    keys: set[str] = field(default_factory=set)

    def add_key(self, key: str) -> None:
        self.write(f"{', ' if self.keys else ''}{to_json(key)}: ")
        self.keys.add(key)

    def is_awaited(self, key: str | None) -> bool:
        return key in self.declared and key not in self.keys


class _DsmlReader(CallReader):
    def __init__(self, scanner: Scanner, out: Writer) -> None:
        super().__init__(scanner, out, VOCABULARY, lambda scanner: lex_dsml(scanner, self._open_key))
        self._open_key: str | None = None

    def _read_call(self, tag: Tag) -> Reading[None]:
        tag = self._by_its_attributes(tag)
        if opens_parameter(tag) and tag.is_marked and (self._follows_markup or not tag.is_inline):
            self._tags.give_back(tag)
            yield from self._read_unnamed_call(Tag(Role.CALL, ""))
        elif self._opens_call(tag) and (yield from self._is_meant(tag)):
            yield from self._tags.skip_repeat(tag)
            name = self._tool_name(tag)
            following = yield from self._tags.peek()
            if name is None or (tag.name_is_cut and following and following.role is Role.END):
                yield from self._read_unnamed_call(tag)
                return
            self._begin_call(name)
            if (yield from self._read_arguments(tag, self._out.arguments, self._out.tools.get(name))):
                self._out.close_call()

    def _by_its_attributes(self, tag: Tag) -> Tag:
        """A tag that is named wrongly may still show what it is by what it names."""
        if tag.name is None or not tag.is_marked:
            return tag
        if tag.name in self._out.tools and (tag.role is not Role.PARAMETER or self._starts_its_block(tag)):
            return replace(tag, role=Role.CALL)
        is_parameter = tag.is_string is not None or any(
            tag.name in self._out.parameters(name) for name in self._out.tools
        )
        if is_parameter and (tag.role is not Role.CALL or tag.is_string is not None):
            return replace(tag, role=Role.PARAMETER)
        return tag

    def _opens_call(self, tag: Tag) -> bool:
        """A tag with a name opens a call even if it has a slash, unless it is the one that ends a call."""
        ends_call = self._run_has_call and len(self._run) == 1
        return tag.role is Role.CALL and (not tag.closes or (tag.name is not None and not ends_call))

    def _starts_its_block(self, tag: Tag) -> bool:
        return tag.is_string is None and len(self._run) > 1 and self._run[-2].role is Role.BLOCK

    def _is_meant(self, tag: Tag) -> Reading[bool]:
        """Whether the text is making a call, rather than speaking of one."""
        following = yield from self._tags.peek()
        has_json = (yield from self._tags.peek_char()) == "{"
        if tag.is_marked:
            return self._follows_markup or has_json or not (yield from self._tags.line_goes_on())
        if tag.name not in self._out.tools:
            return False
        if self._run_has_call or any(other.is_marked for other in self._run) or (following and following.is_marked):
            return True
        return bool(following or has_json) and not self._run[0].is_inline and not self._out.is_in_code

    def _tool_name(self, tag: Tag) -> str | None:
        name = _as_declared(tag.name or "", self._out.tools)
        if tag.name_is_cut and self._out.tools and name not in self._out.tools:
            completions = [known for known in self._out.tools if name and known.startswith(name)]
            return completions[0] if len(completions) == 1 else None
        return name if TOOL_NAME.fullmatch(name) else None

    def _read_unnamed_call(self, opener: Tag) -> Reading[None]:
        """Arguments that fit exactly one tool are a call of it. Others are content, so that they are not lost."""
        self._drop_run()
        parts: list[str] = []
        is_closed = yield from self._read_arguments(opener, parts.append, None)
        text = "".join(parts)
        if not is_closed or text == "{}":
            return
        arguments = parse_json(text)
        fitting = [tool for tool in self._out.tools.values() if schemas.has_keys_of(arguments, tool.parameters)]
        if len(fitting) != 1:
            self._out.content(text)
            return
        self._begin_call(fitting[0].name)
        self._out.arguments(text)
        self._out.close_call()

    def _read_arguments(self, opener: Tag, write: Sink, tool: Tool | None) -> Reading[bool]:
        """Returns False if the reply was cut short in them. They then stay open, and cannot pass for whole ones."""
        following = yield from self._tags.peek()
        if opener.closes_itself and not (following and opens_parameter(following)):
            write("{}")
            return True
        if (yield from self._tags.peek_char()) == "{":  # The models sometimes write JSON in place of the parameters.
            self._tags.skip()
            end = yield from self._tags.next(write, in_json=True)
            self._tags.give_back(end)
            return not (yield from self._is_cut_off())

        arguments = _Arguments(write, tool.parameters if tool else {}, self._out.parameters(tool.name) if tool else {})
        write("{")
        keyless_values: list[str] = []
        while True:
            yield from self._tags.skip_doubled_bracket()
            parts: list[str] = []
            tag = self._by_its_attributes((yield from self._tags.next(parts.append)))
            stray_text = "".join(parts)
            fenced = _FENCED.fullmatch(stray_text.strip())
            if fenced:
                keyless_values.append(fenced["code"])
            elif closes_parameter(tag) and stray_text.strip():
                keyless_values.append(_without_stump(stray_text.removeprefix("\n")))
            elif stray_text.strip():
                self._out.content(stray_text)
            if opens_parameter(tag):
                yield from self._read_parameter(tag, arguments)
            elif tag.role not in (Role.PARAMETER, Role.UNKNOWN):
                break
        self._tags.give_back(tag)
        if (yield from self._is_cut_off()):
            return False
        self._add_keyless_values(keyless_values, arguments)
        write("}")
        return True

    def _read_parameter(self, opener: Tag, arguments: _Arguments) -> Reading[None]:
        yield from self._tags.skip_repeat(opener)
        key = opener.name or ""
        if opener.name_is_cut:
            following = yield from self._tags.peek()
            if following and following.role is Role.END:
                return
            awaited = [name for name in arguments.declared if arguments.is_awaited(name)]
            length = shared_length(key, awaited)
            completions = [name for name in awaited if name.startswith(key[:length])]
            if awaited:
                self._tags.give_back(key[length:])
                if not length or len(completions) > 1:
                    return  # What follows is a value without a key.
                key = completions[0]
        else:
            key = _as_declared(key, arguments.declared)
        if not key and key not in arguments.declared:
            return
        if opener.value and (yield from self._tags.peek()):
            self._tags.give_back(opener.value)
        arguments.add_key(key)
        types = schemas.types_of(arguments.declared.get(key), arguments.schema)

        def may_come_next(tag: Tag) -> bool:
            if tag.role is Role.PARAMETER:
                return tag.starts_line or arguments.is_awaited(tag.name)
            return tag.role is Role.CALL and tag.starts_line and tag.name in self._out.tools

        self._open_key = key
        yield from ValueReader(self._scanner, self._tags, opener, may_come_next).read(arguments.write, types)
        self._open_key = None

    def _add_keyless_values(self, values: list[str], arguments: _Arguments) -> None:
        """A value whose opening tag is lost is all the arguments, or belongs to the one parameter that is missing."""
        whole = parse_json(values[0]) if len(values) == 1 and not arguments.keys else None
        if whole and schemas.has_keys_of(whole, arguments.schema):
            for key, value in whole.items():
                arguments.add_key(key)
                arguments.write(to_json(value))
            return
        missing = [key for key in arguments.declared if arguments.is_awaited(key)]
        if len(missing) > 1:
            missing = [key for key in missing if key in schemas.required_keys(arguments.schema)]
        if len(values) != 1 or len(missing) != 1:
            self._out.content("\n".join(values))
            return
        arguments.add_key(missing[0])
        types = schemas.types_of(arguments.declared[missing[0]], arguments.schema)
        arguments.write(value_as_json(values[0], is_string=None, types=types))


def _as_declared(name: str, declared: Collection[str]) -> str:
    """A name without the markup that has strayed into it. Its letters are never changed: it could mean another."""
    if name in declared:
        return name
    bare = _STRAY_MARKUP.sub("", name)
    return bare if bare in declared else name.strip()


def _without_stump(text: str) -> str:
    """A value, without what is left of its opening tag."""
    if tail := _OPENER_TAIL.match(text):
        return text[tail.end() :]
    return text if _HTML_TAG.match(text) else text[shared_length(text, TAG_STARTS) :]


def _dsml_format(tags: DsmlTags) -> ToolFormat:
    return ToolFormat(
        tokens=(DSML,),
        openers=(f"<{DSML}",),
        block=tags.block,
        block_end=tags.block_end,
        padding="\n",
        separator=("\n",),
        reader=_DsmlReader,
        call_rule=lambda lark, name, schema: invoke_rule(lark, tags, name, schema),
        text_call_rule=lambda lark, name, grammar: text_invoke_rule(lark, tags, name, grammar),
    )


V32 = _dsml_format(V32_TAGS)
V4 = _dsml_format(V4_TAGS)
V41 = _dsml_format(V41_TAGS)
