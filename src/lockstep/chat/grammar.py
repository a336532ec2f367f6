"""A request's output constraint as an llguidance grammar that is known to compile."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, StructTag

from lockstep.chat.formats.fields import to_json
from lockstep.chat.parsers.lark import JSON_LAYOUT
from lockstep.chat.reply_grammar import AnswerSpec, ReplySpec
from lockstep.protocol.errors import RequestError

MAX_GRAMMAR_CHARS = 1 << 18

_MAX_MESSAGE_CHARS = 500


class GrammarCompiler:
    """A grammar can crash the process that compiles it, so this runs inside `grammar_checker`."""

    def __init__(self, tokenizer_json: str, eos_ids: list[int]) -> None:
        self._vocabulary = LLTokenizer(tokenizer_json, eos_token=eos_ids or None)

    def compile(self, kind: str, text: str) -> str:
        """`kind` is the request field that `text` came from. Unless that holds a grammar, `text` is a `ReplySpec`."""
        try:
            source = self._translate(kind, text)
        except RequestError:
            raise
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{kind} is invalid: {str(error)[:_MAX_MESSAGE_CHARS]}") from error
        matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some grammars exceed the limits only once they run.
        if matcher.is_error():
            raise RequestError(f"{kind} is invalid: {' '.join(matcher.get_error().split())[:_MAX_MESSAGE_CHARS]}")
        return source

    def _translate(self, kind: str, text: str) -> str:
        match kind:
            case "json_schema":
                return _json_grammar(AnswerSpec(text, strict=True, field=kind, drops_repeats=False))
            case "regex":
                return LLMatcher.grammar_from_regex(text)
            case "ebnf":
                return llguidance.grammar_from("ebnf", text)
            case "structural_tag":
                return self._structural_tag(json.loads(text))
        spec = ReplySpec.from_json(text)
        return _json_grammar(spec.answer) if spec.answer and not spec.parser else spec.lark()

    def _structural_tag(self, spec: Any) -> str:
        """Free text in which each trigger must go on as one of the structures that begin with it."""
        match spec:
            case {"structures": [_, *_] as structures, "triggers": [*triggers]}:
                tags = [_tag(structure, triggers) for structure in structures]
                return StructTag.to_grammar(tags, assume_special=all(self._is_special(tag.trigger) for tag in tags))
        raise ValueError("it must be an object with structures and triggers")

    def _is_special(self, text: str) -> bool:
        ids = self._vocabulary.tokenize_str(text, parse_special=True)
        return len(ids) == 1 and self._vocabulary.is_special_token(ids[0])


def grammar_text(kind: str, value: str | Mapping[str, Any]) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > MAX_GRAMMAR_CHARS:
        raise RequestError(f"{kind} has {len(text)} characters, above the limit of {MAX_GRAMMAR_CHARS}")
    return text


def _json_grammar(answer: AnswerSpec) -> str:
    return LLMatcher.grammar_from_json_schema(to_json(answer.enforceable_schema()), defaults=JSON_LAYOUT)


def _tag(structure: Any, triggers: Sequence[Any]) -> StructTag:
    match structure:
        case {"begin": str(begin), "schema": dict(schema), "end": str(end)}:
            for trigger in triggers:
                if isinstance(trigger, str) and trigger and begin.startswith(trigger):
                    return StructTag(
                        trigger=trigger, begin=begin, grammar={"x-guidance": JSON_LAYOUT} | schema, end=end
                    )
    raise ValueError("each structure needs a schema, an end, and a begin that starts with a trigger")
