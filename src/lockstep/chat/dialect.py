"""One model's chat dialect: its prompt format and its reply parsers, tied to its tokenizer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.chat import formats, parsers, template
from lockstep.chat.formats import ChatFormat, Conversation, Prompt
from lockstep.chat.formats.escaping import token_pattern
from lockstep.chat.formats.fields import to_json
from lockstep.chat.grammar import grammar_text
from lockstep.chat.reply_grammar import AnswerFormat, AnswerSpec, ToolChoice, plan_reply, takes_text_grammars
from lockstep.chat.tokenizer import Segment, Text, Tokenizer
from lockstep.protocol.errors import RequestError, SettingsError

_THINKING_SWITCHES = ("thinking", "enable_thinking")


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_parser: str = "auto"
    tool_call_parser: str = "auto"
    reasoning_effort_scale: str = formats.DEFAULT_EFFORT_SCALE

    def __post_init__(self) -> None:
        # This raises for a parser name that is unknown.
        parsers.select({}, None, reasoning_parser=self.reasoning_parser, tool_call_parser=self.tool_call_parser)
        if self.reasoning_effort_scale not in formats.EFFORT_SCALES:
            raise SettingsError(f"--reasoning-effort-scale must be one of {', '.join(formats.EFFORT_SCALES)}")
        defaults = self.default_chat_template_kwargs
        if defaults.get("reasoning_effort") not in (None, *formats.EFFORTS, *formats.NUMERIC_EFFORTS):
            raise SettingsError(f"the default reasoning effort must be one of {', '.join(formats.EFFORTS)}")
        if any(not isinstance(defaults.get(switch, False), bool) for switch in _THINKING_SWITCHES):
            raise SettingsError("--default-chat-template-kwargs: thinking must be true or false")


class Dialect:
    def __init__(self, settings: ChatSettings, config: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._defaults = settings.default_chat_template_kwargs
        self._added_token = re.compile(f"({token_pattern(tokenizer.added_tokens)})")

        built_in_formats: dict[str | None, ChatFormat] = {
            "deepseek-v32": formats.DeepseekV32Format(),
            "deepseek-v4": formats.DeepseekV4Format(settings.reasoning_effort_scale),
            "deepseek-v41": formats.DeepseekV41Format(),
        }
        given = settings.chat_template
        source = None
        if given in built_in_formats:  # A built-in format brings the parsers of the model that it belongs to.
            config = {"model_type": str(given).replace("-", "_")}
        elif given:
            source = template.operator_template(given)
        else:
            source = template.checkpoint_template(tokenizer.file.parent, tokenizer.config)
        self.selection = parsers.select(
            config,
            source,
            reasoning_parser=settings.reasoning_parser,
            tool_call_parser=settings.tool_call_parser,
            template_is_given=bool(given and source),
        )
        self.reasoning = parsers.REASONING_PARSERS.get(self.selection.reasoning_parser or "")
        self.tools = parsers.TOOL_CALL_PARSERS.get(self.selection.tool_call_parser or "")
        self.marker_ids = self._find_marker_ids()
        self._format = built_in_formats.get(given) or built_in_formats.get(self.selection.chat_format)
        if source and not self._format:
            self._format = self._template_format(source)
        self._rules = self._format.rules if self._format else formats.DEFAULT_RULES
        if isinstance(self._defaults.get("reasoning_effort"), int) and not self._rules.takes_numeric_effort:
            raise SettingsError(f"this model's default reasoning effort must be one of {', '.join(formats.EFFORTS)}")

    @property
    def has_template(self) -> bool:
        return self._format is not None

    def read(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Conversation:
        """`read_conversation`, with the server's defaults below whatever the request says."""
        others = dict(self._defaults)
        thinking = [others.pop(switch) for switch in _THINKING_SWITCHES if switch in others]
        return formats.read_conversation(
            messages,
            tools,
            default_thinking=thinking[0] if thinking else None,
            default_effort=others.pop("reasoning_effort", None),
            rules=self._rules,
            chat_template_kwargs={**others, **(chat_template_kwargs or {})},
            **options,
        )

    def render(self, conversation: Conversation) -> Prompt:
        if self._format is None:
            raise RequestError("the model has no chat template: start the server with --chat-template")
        return self._format.encode(conversation)

    def grammar(
        self,
        conversation: Conversation,
        choice: ToolChoice,
        answer: AnswerFormat | None = None,
        *,
        drops_repeats: bool = False,
    ) -> tuple[str, str] | None:
        """The arguments of `GrammarCompiler.compile` for a reply, or None if the reply is free.

        `drops_repeats` says that the reply's parser will be given the answer's schema.
        """
        spec = plan_reply(
            conversation.all_tools,
            choice,
            AnswerSpec(answer.schema, answer.strict, answer.field, drops_repeats) if answer else None,
            self.selection.tool_call_parser,
            self.tokenizer.token_id,
        )
        if spec is None:
            return None
        kind = "tools" if spec.parser or not answer else answer.field
        # A field that holds a grammar of its own is compiled from that.
        return kind, grammar_text(kind, answer.schema if answer and kind == "json_schema" else to_json(spec))

    def unenforced_grammars(self, conversation: Conversation) -> list[str]:
        """The names of the tools that have a grammar of their own, if this model's calls cannot be bound by one."""
        if takes_text_grammars(self.selection.tool_call_parser, self.tokenizer.token_id):
            return []
        return [tool.name for tool in conversation.all_tools if tool.text_grammar]

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self.tokenizer.encode_segments(self.segments(prompt))

    def segments(self, prompt: Prompt) -> list[Segment]:
        """Added tokens count only where the format wrote them. Where a client did, they stay text."""
        texts, tokens = self._split_at_markup_tokens(prompt)
        if not any(self._added_token.search(text) for text in texts):
            # Encoding it whole lets the tokenizer apply its own rules around tokens, such as stripping spaces.
            return [Text(prompt.text, "raw")]
        segments: list[Segment] = [Text(texts[0], "literal")]
        for token, text in zip(tokens, texts[1:], strict=True):
            segments += [self.tokenizer.added_tokens[token], Text(text, "literal")]
        return segments

    def _split_at_markup_tokens(self, prompt: Prompt) -> tuple[list[str], list[str]]:
        """The texts around the added tokens that the format wrote, and those tokens. There is one text more."""
        text_parts: list[list[str]] = [[]]
        tokens: list[str] = []
        for piece in prompt.pieces:
            parts = self._added_token.split(piece.text) if piece.is_markup else [piece.text]
            text_parts[-1].append(parts[0])
            for token, following_text in zip(parts[1::2], parts[2::2], strict=True):
                tokens.append(token)
                text_parts.append([following_text])
        return ["".join(parts) for parts in text_parts], tokens

    def _find_marker_ids(self) -> frozenset[int]:
        """The tokens that the parsers read. They must reach the text even if the tokenizer calls them special."""
        markers: list[str] = []
        if self.reasoning:
            markers += self.reasoning.tokens
        if self.tools:
            markers += self.tools.tokens
        ids = [self.tokenizer.token_id(marker) for marker in markers]
        return frozenset(token for token in ids if token is not None)

    def _template_format(self, source: str) -> ChatFormat:
        render = template.Template(source, self.tokenizer.named_tokens).render
        style = formats.TOOL_STYLES.get(self.selection.tool_call_parser or "")
        traits = formats.probe_template(lambda variables: render(self._defaults | variables))
        return formats.TemplateFormat(render, traits, self.tokenizer.added_tokens, style)
