"""Structured output: which tokens a grammar allows, at each position of a block of drafts."""

import copy
import math
import time
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from lockstep.protocol.errors import CheckpointError, RequestError
from lockstep.protocol.messages import Sampling
from lockstep.system.hub import find_model

Masks = NDArray[np.int32]  # [rows, words], as the `sample` op takes them.
Mask = NDArray[np.uint32]  # [words]. Token t is bit t % 32 of word t // 32.


def open_masks(num_rows: int, vocab_size: int) -> Masks:
    """Masks that allow every token."""
    return np.full((num_rows, math.ceil(vocab_size / 32)), -1, dtype=np.int32)


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token // 32] & (1 << token % 32))


def _mask_of(tokens: Sequence[int], vocab_size: int) -> Mask:
    mask = np.zeros(math.ceil(vocab_size / 32), np.uint32)
    for token in tokens:
        mask[token // 32] |= 1 << token % 32
    return mask


class Constraint:
    """One request's place in its grammar.

    `next_mask` holds the tokens that may come next, and is never empty: where no token may, the methods raise
    `RequestError` with the cause. The costly calls release the GIL.
    """

    def __init__(self, tokenizer: LLTokenizer, sampling: Sampling) -> None:
        assert sampling.grammar is not None
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokenizer, sampling.grammar.source, log_level=0, limits=limits)
        self._awaited_token = sampling.grammar.after_token  # The output is free until it has held this token.
        self._min_new_tokens = sampling.min_new_tokens
        self._num_tokens = 0
        self._stop_mask = _mask_of(sampling.stop_token_ids, tokenizer.vocab_size)
        self._eos_mask = _mask_of(tokenizer.eos_tokens, tokenizer.vocab_size)
        self._check_matcher()
        self.advance(())

    def advance(self, tokens: Sequence[int]) -> Self:
        """Take tokens that their masks allowed, and work out the mask that follows them."""
        began = time.thread_time()
        for token in tokens:
            self._consume(token)
        self.next_mask = self._compute_mask()
        self.seconds = time.thread_time() - began
        return self

    def masks_along(self, drafts: Sequence[int]) -> Iterator[Mask]:
        """`next_mask`, then the mask after each draft up to the first illegal one. The place stays as it is."""
        yield self.next_mask
        if not drafts or not allows(self.next_mask, drafts[0]):
            return
        ahead = copy.copy(self)
        ahead._matcher = self._matcher.deep_copy()
        for draft in drafts:
            if not allows(ahead.next_mask, draft):
                return
            ahead._consume(draft)
            ahead.next_mask = ahead._compute_mask()
            yield ahead.next_mask

    def _consume(self, token: int) -> None:
        self._num_tokens += 1
        if self._awaited_token is not None:
            if token == self._awaited_token:
                self._awaited_token = None
            return
        ends_reply = allows(self._stop_mask, token) and self._matcher.is_accepting()
        if not ends_reply:
            self._matcher.consume_token(token)

    def _compute_mask(self) -> Mask:
        if self._awaited_token is not None:
            return ~np.zeros_like(self._stop_mask)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(self._stop_mask)]
        self._check_matcher()
        if self._matcher.is_accepting():
            # llguidance offers the tokenizer's end tokens here, but only the request's stop tokens end a reply.
            mask = (mask & ~self._eos_mask) | self._stop_mask
        if not mask.any():
            raise RequestError(f"the grammar allows nothing after {self._num_tokens} tokens, not even a stop token")
        if self._num_tokens < self._min_new_tokens:
            mask = mask & ~self._stop_mask
            if not mask.any():
                raise RequestError(
                    f"min_new_tokens is {self._min_new_tokens}, but the grammar allows only a stop after "
                    f"{self._num_tokens} tokens: lower min_new_tokens (min_tokens), or let the grammar go on"
                )
        return mask

    def _check_matcher(self) -> None:
        if not self._matcher.is_error():
            return
        cause = self._matcher.get_error()
        if cause.startswith("NoExtension"):  # llguidance's name for a dead end.
            cause = "no text can complete it from there"
        raise RequestError(f"the grammar failed after {self._num_tokens} tokens: {cause}")


class Grammars:
    """Compiles constraints against the model's tokenizer.

    The file is read at once, since it may be replaced while the engine runs. Parsing it is slow, and waits for the
    first grammar. So does the error if there is no file: an engine without one still serves token ids.
    """

    def __init__(self, path: str, vocab_size: int, eos_token: int | list[int] | None) -> None:
        self._path = path
        self._vocab_size = vocab_size
        self._eos_token = eos_token
        self._tokenizer_json = b""
        self._read_error: Exception | None = None
        try:
            self._tokenizer_json = (find_model(path, with_weights=False) / "tokenizer.json").read_bytes()
        except (OSError, CheckpointError) as error:
            self._read_error = error

    @property
    def tokenizer_checksum(self) -> int | None:
        return None if self._read_error else zlib.crc32(self._tokenizer_json)

    def compile(self, sampling: Sampling) -> Constraint:
        """May take a second, and releases the GIL meanwhile."""
        return Constraint(self._tokenizer, sampling)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        if self._read_error:
            raise CheckpointError(f"grammars need the tokenizer, which could not be read: {self._read_error}")
        try:
            return LLTokenizer(self._tokenizer_json.decode(), self._vocab_size, self._eos_token)
        except ValueError as error:
            raise CheckpointError(f"grammars cannot use the tokenizer of {self._path}: {error}") from error
