"""How one model converses: its prompt format and its reply parsers, tied to its tokenizer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.chat import formats, parsers, template
from lockstep.chat.formats import ChatFormat, Conversation, Prompt
from lockstep.chat.formats.shield import token_pattern
from lockstep.chat.tokenizer import Tokenizer
from lockstep.protocol.errors import RequestError, SettingsError

_SWITCHES = ("thinking", "enable_thinking")


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_parser: str = "auto"
    tool_call_parser: str = "auto"
    reasoning_effort_scale: str = formats.DEFAULT_EFFORT_SCALE

    def __post_init__(self) -> None:
        parsers.select({}, None, reasoning_parser=self.reasoning_parser, tool_call_parser=self.tool_call_parser)
        if self.reasoning_effort_scale not in formats.EFFORT_SCALES:
            raise SettingsError(f"--reasoning-effort-scale must be one of {', '.join(formats.EFFORT_SCALES)}")
        defaults = self.default_chat_template_kwargs
        if defaults.get("reasoning_effort") not in (None, *formats.EFFORTS):
            raise SettingsError(f"the default reasoning effort must be one of {', '.join(formats.EFFORTS)}")
        if any(not isinstance(defaults.get(switch, False), bool) for switch in _SWITCHES):
            raise SettingsError("--default-chat-template-kwargs: thinking must be true or false")


class Dialect:
    def __init__(self, settings: ChatSettings, config: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._defaults = settings.default_chat_template_kwargs
        self._added_token = re.compile(f"({token_pattern(tokenizer.added_tokens)})")

        encoders: dict[str | None, ChatFormat] = {
            "deepseek-v32": formats.DeepseekV32Format(),
            "deepseek-v4": formats.DeepseekV4Format(settings.reasoning_effort_scale),
        }
        given = settings.chat_template
        if given in encoders:  # A built-in format brings the parsers of the model that it belongs to.
            config, source = {"model_type": str(given).replace("-", "_")}, None
        elif given:
            source = template.operator_template(given)
        else:
            source = template.checkpoint_template(tokenizer.file.parent, tokenizer.config)
        self.selection = selection = parsers.select(
            config,
            source,
            reasoning_parser=settings.reasoning_parser,
            tool_call_parser=settings.tool_call_parser,
            template_is_given=bool(given and source),
        )
        self.reasoning = parsers.REASONING_PARSERS.get(selection.reasoning_parser or "")
        self.tools = parsers.TOOL_CALL_PARSERS.get(selection.tool_call_parser or "")
        self._format = encoders.get(given) or encoders.get(selection.chat_format)
        if source and not self._format:
            render = template.Template(source, tokenizer.named_tokens).render
            style = formats.TOOL_STYLES.get(selection.tool_call_parser or "")
            self._format = formats.TemplateFormat(source, render, tokenizer.added_tokens, style)

        markers = (*(self.reasoning.tokens if self.reasoning else ()), *(self.tools.tokens if self.tools else ()))
        self.marker_ids = frozenset(id for marker in markers if (id := tokenizer.token_id(marker)) is not None)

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
        thinking = [others.pop(switch) for switch in _SWITCHES if switch in others]
        return formats.read_conversation(
            messages,
            tools,
            default_thinking=thinking[0] if thinking else None,
            default_effort=others.pop("reasoning_effort", None),
            chat_template_kwargs={**others, **(chat_template_kwargs or {})},
            **options,
        )

    def render(self, conversation: Conversation) -> Prompt:
        if self._format is None:
            raise RequestError("the model has no chat template: start the server with --chat-template")
        return self._format.encode(conversation)

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Added tokens count only where the format wrote them. Where a client did, they stay text."""
        texts: list[list[str]] = [[]]
        tokens: list[str] = []
        for piece in prompt.pieces:
            first, *rest = self._added_token.split(piece.text) if piece.is_markup else [piece.text]
            texts[-1].append(first)
            tokens += rest[::2]
            texts += ([text] for text in rest[1::2])
        runs = ["".join(parts) for parts in texts]
        if not any(map(self._added_token.search, runs)):  # Then the tokenizer's own rules around tokens apply too.
            return self.tokenizer.encode(prompt.text, add_special_tokens=False)
        ids, *later = self.tokenizer.encode_literal(runs)
        for token, run in zip(tokens, later, strict=True):
            ids += (self.tokenizer.added_tokens[token], *run)
        return ids
