"""Choosing and compiling the one grammar of a request."""

import asyncio
from contextlib import ExitStack
from functools import cached_property

from lockstep.chat.formats import Conversation
from lockstep.chat.formats.markers import THINK_END
from lockstep.chat.grammar import grammar_text
from lockstep.chat.grammar_checker import GrammarChecker
from lockstep.chat.reply_grammar import AnswerFormat, ToolChoice
from lockstep.frontend.query import ChatQuery, Query
from lockstep.frontend.text import TextModel
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import Grammar

_NO_TOOLS = Conversation(messages=())


class GrammarBuilder:
    """With `thinks`, the reply opens with reasoning, and its grammar waits for the end of that."""

    def __init__(self, text: TextModel) -> None:
        self._text = text
        self._cleanup = ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    async def raw(self, query: Query, *, thinks: bool) -> Grammar | None:
        if not query.answer_format and not query.params.grammars():
            return None  # Which needs no tokenizer.
        return await self.chat(query, _NO_TOOLS, ToolChoice(), thinks=thinks)

    async def chat(
        self, query: Query, conversation: Conversation, choice: ToolChoice, *, thinks: bool
    ) -> Grammar | None:
        """A JSON schema binds the answer alone, and leaves calls possible. The other grammars bind the whole reply."""
        given = query.params.grammars()  # At most one.
        answer = query.answer_format
        if answer and given:
            raise RequestError(f"{answer.field} and {next(iter(given))} cannot be combined")
        if query.params.ignore_eos and (answer or given or choice.mode == "required"):
            raise RequestError("ignore_eos cannot be combined with a grammar, which ends the reply")
        if "json_schema" in given:
            answer = AnswerFormat(given.pop("json_schema"), strict=True, field="json_schema")

        if given:
            ((kind, value),) = given.items()
            if choice.mode == "required" or choice.allowed is not None:
                raise RequestError(
                    f"tool_choice cannot force or restrict calls beside {kind}, which binds all the reply"
                )
            return await self._compile(kind, grammar_text(kind, value), thinks)
        if not answer and not conversation.all_tools and choice == ToolChoice():
            return None
        drops_repeats = isinstance(query, ChatQuery) and query.strict_schema is not None
        dialect = self._text.dialect
        source = await asyncio.to_thread(dialect.grammar, conversation, choice, answer, drops_repeats=drops_repeats)
        return await self._compile(*source, thinks) if source else None

    async def _compile(self, kind: str, text: str, thinks: bool) -> Grammar:
        after_token = self._text.tokenizer.token_id(THINK_END) if thinks else None
        if thinks and after_token is None:
            raise RequestError(f"{kind} cannot wait for the reasoning to end: {THINK_END} is not a single token")
        return Grammar(await self._checker.compile(kind, text), after_token)

    @cached_property
    def _checker(self) -> GrammarChecker:
        tokenizer = self._text.tokenizer
        checker = GrammarChecker(tokenizer.source, [token for token in self._text.eos_ids if token < tokenizer.size])
        self._cleanup.callback(checker.close)
        return checker


def same_grammar(query: Query, other: Query) -> bool:
    """Whether two queries took their grammar from one field. Schemas that are only equal may differ in their order."""

    def origin(of: Query) -> tuple[object, ...]:
        given = {kind: id(value) for kind, value in of.params.grammars().items()}
        answer = of.answer_format
        return given, answer and (id(answer.schema), answer.strict), of.params.ignore_eos

    return origin(query) == origin(other)
