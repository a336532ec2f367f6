"""Structured output: which tokens a grammar allows, at each position of a block of drafts."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from lockstep.protocol.errors import CheckpointError
from lockstep.protocol.messages import Sampling
from lockstep.system.hub import find_model

Masks = NDArray[np.int32]  # [rows, words], as the `sample` op takes them.


def open_masks(num_rows: int, vocab_size: int) -> Masks:
    return np.full((num_rows, -(-vocab_size // 32)), -1, dtype=np.int32)


class Constraint:
    """One request's place in its grammar. It advances on committed tokens only."""

    def __init__(self, tokenizer: LLTokenizer, sampling: Sampling) -> None:
        assert sampling.grammar is not None
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokenizer, sampling.grammar.source, log_level=0, limits=limits)
        self._awaited = sampling.grammar.after_token
        self._ends = {*sampling.stop_token_ids, *tokenizer.eos_tokens}
        self.advanced(())

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def advanced(self, tokens: Sequence[int]) -> Self:
        """Take committed tokens, and work out the mask that follows them. It releases the GIL meanwhile."""
        began = time.thread_time()
        for token in tokens:
            if self._awaited is not None:
                self._awaited = None if token == self._awaited else self._awaited
            elif not self._may_end_with(token, self._matcher):
                self._matcher.consume_token(token)
        self._next_mask = self._mask(self._matcher)
        self.seconds = time.thread_time() - began
        return self

    def fill(self, masks: Masks, drafts: Sequence[int]) -> None:
        """Narrow `masks[i]` to what may follow `drafts[:i]`. Rows after an illegal draft are rejected in any case."""
        matcher, awaited = self._matcher, self._awaited
        for mask, draft in zip(masks.view(np.uint32), [*drafts, None], strict=True):
            if awaited is not None:
                awaited = None if draft == awaited else awaited
                continue
            mask[:] = (self._next_mask if matcher is self._matcher else self._mask(matcher))[: len(mask)]
            if draft is None or not mask[draft // 32] >> draft % 32 & 1:
                return
            if not self._may_end_with(draft, matcher):
                matcher = matcher.deep_copy() if matcher is self._matcher else matcher
                matcher.consume_token(draft)

    def _mask(self, matcher: LLMatcher) -> NDArray[np.uint32]:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32).copy()
        if matcher.is_accepting():
            for token in self._ends:
                mask[token // 32] |= 1 << token % 32
        return mask

    def _may_end_with(self, token: int, matcher: LLMatcher) -> bool:
        return token in self._ends and matcher.is_accepting()


class Grammars:
    """Compiles constraints against the model's tokenizer, which is read at the first need."""

    def __init__(self, path: str, vocab_size: int, eos_token: int | list[int] | None) -> None:
        self._path, self._vocab_size, self._eos_token = path, vocab_size, eos_token

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        path = find_model(self._path, with_weights=False) / "tokenizer.json"
        try:
            return LLTokenizer(path.read_text(encoding="utf-8"), self._vocab_size, self._eos_token)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"grammars need the tokenizer, and {path} cannot be used: {error}") from error

    def compile(self, sampling: Sampling) -> Constraint:
        """May take a second, and releases the GIL meanwhile."""
        return Constraint(self._tokenizer, sampling)
