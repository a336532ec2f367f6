"""Structured output: compiling a grammar, and asking it which tokens may come next."""

import copy
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lockstep.protocol.errors import CheckpointError, RequestError
from lockstep.sampling.masks import Mask, allows, mask_of
from lockstep.system.hub import find_model, read_file


class LexerOverflow(RequestError):
    """The lexer has passed one of its limits, and every parser that shares it fails from now on."""


class CompiledGrammar:
    """Compiling may take seconds, and releases the GIL meanwhile.

    All its parsers share one lexer, which llguidance builds up as they go and guards with a lock. A thread that waits
    for that lock holds the GIL, so only one thread at a time may advance them.
    """

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self.tokenizer = tokenizer
        self._source = source
        self.matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self.first_tokens = self.matcher.compute_bitmask()
        _check(self.matcher, num_tokens=0)
        self.accepts_empty_text = self.matcher.is_accepting()

    def compile_again(self) -> "CompiledGrammar":
        return CompiledGrammar(self.tokenizer, self._source)


class Parser:
    """One reply's place in a grammar. Up to its first token it is quick, and leaves the lexer alone."""

    def __init__(self, grammar: CompiledGrammar, stop_tokens: Sequence[int]) -> None:
        tokenizer = grammar.tokenizer
        self._matcher = grammar.matcher.deep_copy()
        self._stop_mask = mask_of(stop_tokens, tokenizer.vocab_size)
        self._eos_mask = mask_of(tokenizer.eos_tokens, tokenizer.vocab_size)
        # What llguidance offers next, or None while that is not known, and whether the text so far is complete.
        self._offered: bytes | None = grammar.first_tokens
        self._is_complete = grammar.accepts_empty_text
        # In free text the same mask comes again and again. This is the last one, and what it was made from.
        self._mask = b""
        self._made_from: tuple[bytes, bool, bool] | None = None

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def consume(self, token: int) -> None:
        ends_reply = allows(self._stop_mask, token) and self._matcher.is_accepting()
        if not ends_reply:
            self._matcher.consume_token(token)
            self._offered = None

    def mask(self, num_tokens: int, min_new_tokens: int) -> Mask:
        """The tokens that may follow a reply of `num_tokens`. Raises `RequestError` if there are none."""
        if self._offered is None:
            self._offered = self._matcher.compute_bitmask()  # Releases the GIL.
            _check(self._matcher, num_tokens)
            self._is_complete = self._matcher.is_accepting()
        made_from = (self._offered, self._is_complete, num_tokens < min_new_tokens)
        if made_from != self._made_from:
            self._mask = self._with_stop_tokens(self._offered, num_tokens, min_new_tokens)
            self._made_from = made_from
        return self._mask

    def _with_stop_tokens(self, offered: bytes, num_tokens: int, min_new_tokens: int) -> Mask:
        """It takes masks as integers. NumPy would let go of the GIL, which is slow to get back among many threads."""
        mask = offered[: len(self._stop_mask)]
        bans_stops = num_tokens < min_new_tokens
        if not self._is_complete and not bans_stops and mask != bytes(len(mask)):
            return mask
        allowed = int.from_bytes(mask)
        stops = int.from_bytes(self._stop_mask)
        if self._is_complete:
            # llguidance offers the tokenizer's end tokens here, but only the request's stop tokens end a reply.
            allowed = (allowed & ~int.from_bytes(self._eos_mask)) | stops
        if not allowed:
            raise RequestError(f"the grammar allows nothing after {num_tokens} tokens, not even a stop token")
        if bans_stops:
            allowed &= ~stops
            if not allowed:
                raise RequestError(
                    f"min_new_tokens is {min_new_tokens}, but the grammar allows only a stop after "
                    f"{num_tokens} tokens: lower min_new_tokens, or let the grammar go on"
                )
        return allowed.to_bytes(len(mask))


def _check(matcher: LLMatcher, num_tokens: int) -> None:
    if not matcher.is_error():
        return
    cause = matcher.get_error()
    kind = LexerOverflow if cause.startswith("lexer error") else RequestError
    if cause.startswith("NoExtension"):  # llguidance's name for a dead end.
        cause = "no text can complete it from there"
    raise kind(f"the grammar failed after {num_tokens} tokens: {cause}")


class Grammars:
    """Compiles grammars against the model's tokenizer.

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
            self._tokenizer_json = read_file(find_model(path, with_weights=False) / "tokenizer.json")
        except (OSError, CheckpointError) as error:
            self._read_error = error

    @property
    def tokenizer_checksum(self) -> int | None:
        return None if self._read_error else zlib.crc32(self._tokenizer_json)

    def compile(self, source: str) -> CompiledGrammar:
        return CompiledGrammar(self._tokenizer, source)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        if self._read_error:
            raise CheckpointError(f"grammars need the tokenizer, which could not be read: {self._read_error}")
        try:
            return LLTokenizer(self._tokenizer_json.decode(), self._vocab_size, self._eos_token)
        except ValueError as error:
            raise CheckpointError(f"grammars cannot use the tokenizer of {self._path}: {error}") from error
