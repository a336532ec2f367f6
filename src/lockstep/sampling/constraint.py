"""Which tokens a reply may go on with, under its grammar and its thinking budget."""

import copy
from collections.abc import Iterator, Sequence

from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import Sampling
from lockstep.sampling.grammar import CompiledGrammar, LexerOverflow, Parser
from lockstep.sampling.masks import Mask, allows, mask_of
from lockstep.sampling.thinking import Reasoning


class Constraint:
    """One reply's place in its grammar and its budget. A mask of None allows every token.

    `next_mask` holds the tokens that may come next, and is never empty: where no token may, the constructor and
    `advance` raise `RequestError` with the cause.
    """

    def __init__(self, sampling: Sampling, grammar: CompiledGrammar | None, vocab_size: int) -> None:
        self._sampling = sampling
        self._grammar = grammar
        self._vocab_size = vocab_size
        self._output: list[int] = []
        self._restart(grammar)

    def parses(self, tokens: Sequence[int]) -> bool:
        """Whether following `tokens` takes work in the grammar, which may be slow. Anything else is quick."""
        return self._parser is not None and (self._awaited_token is None or self._awaited_token in tokens)

    def advance(self, tokens: Sequence[int]) -> None:
        """Take tokens that their masks allowed, and work out the mask that follows them."""
        self._output += tokens
        try:
            self._follow(tokens)
        except LexerOverflow:
            # Drafts and other choices fill the same lexer. Only what this reply does to a fresh one may fail it.
            assert self._grammar is not None
            self._restart(self._grammar.compile_again())
            for token in self._output:
                self._follow([token])

    def masks_along(self, drafts: Sequence[int]) -> Iterator[Mask | None]:
        """The mask after each draft, up to one that is illegal or leads to a dead end. The place stays as it is."""
        if not self.parses(drafts) and self._reasoning.num_free_tokens > len(drafts):
            yield from [None] * len(drafts)
            return
        ahead = copy.copy(self)
        ahead._parser = self._parser.fork() if self._parser else None
        ahead._reasoning = copy.copy(self._reasoning)
        for draft in drafts:
            if not allows(ahead.next_mask, draft):
                return
            try:
                ahead._follow([draft])
            except RequestError:
                return  # `advance` reports it, if the reply does come this way.
            yield ahead.next_mask

    def _restart(self, grammar: CompiledGrammar | None) -> None:
        sampling = self._sampling
        self._parser = Parser(grammar, sampling.stop_token_ids) if grammar else None
        self._awaited_token = sampling.grammar.after_token if sampling.grammar else None
        self._reasoning = Reasoning(sampling.thinking_budget)
        self._num_tokens = 0
        self._follow(())

    def _follow(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._reasoning.take(token)
            if self._awaited_token is not None:
                if token == self._awaited_token:
                    self._awaited_token = None
            elif self._parser:
                self._parser.consume(token)
        self._num_tokens += len(tokens)
        self.next_mask = self._with_budget(self._grammar_mask())

    def _grammar_mask(self) -> Mask | None:
        if self._parser is None or self._awaited_token is not None:
            return None
        return self._parser.mask(self._num_tokens, self._sampling.min_new_tokens)

    def _with_budget(self, mask: Mask | None) -> Mask | None:
        """A spent budget forces its end token at the first position where nothing else rules that token out."""
        end_token = self._reasoning.end_token
        if end_token is None or self._reasoning.num_free_tokens > 0:
            return mask
        sampling = self._sampling
        is_banned = end_token in sampling.stop_token_ids and self._num_tokens < sampling.min_new_tokens
        if is_banned or not allows(mask, end_token):
            return mask
        return mask_of([end_token], self._vocab_size)
