"""Carries a client's text through a chat template, so that added tokens in it can be told from the template's own."""

import re
import secrets
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from lockstep.chat.formats.prompt import Piece, markup, plain
from lockstep.protocol.errors import RequestError

MAX_DEPTH = 128
# Each takes some 400 bytes on its way through a template. As text, so many would not fit a context of 128K anyway.
MAX_ESCAPED_TOKENS = 1 << 16

_KEY = f"x{secrets.token_hex(12)}"  # No text holds it by chance, and a forged placeholder is only text.
_PLACEHOLDER = re.compile(f"{_KEY}((?:[0-9a-f]{{2}})+)x")


class AddedTokens:
    """The texts of a tokenizer's added tokens, to search for."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.pattern = re.compile(token_pattern(tokens))
        self._starts = {token[:length] for token in tokens for length in range(1, len(token))}
        self._max_length = max(map(len, tokens), default=0)

    def unfinished_ending(self, text: str) -> str:
        """The longest ending of `text` that more text could make a token of."""
        endings = (text[start:] for start in range(max(len(text) - self._max_length, 0), len(text)))
        return next((ending for ending in endings if ending in self._starts), "")


class TokenEscaper:
    """Swaps one conversation's added tokens for placeholders of letters and digits, which filters leave alone."""

    def __init__(self, tokens: AddedTokens) -> None:
        self._tokens = tokens
        self._num_escaped = 0

    def escape(self, text: str) -> str:
        text = self._tokens.pattern.sub(lambda match: self._placeholder_for(match[0]), text)
        # Two texts that a template puts side by side must not spell a token between them.
        ending = self._tokens.unfinished_ending(text)
        return text.removesuffix(ending) + self._placeholder_for(ending) if ending else text

    def escape_json(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise RequestError(f"a tool, a call or chat_template_kwargs is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, dict):
            return {self.escape(key): self.escape_json(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_json(item, depth + 1) for item in value]
        return self.escape(value) if isinstance(value, str) else value

    def unescape(self, rendered: str) -> list[Piece]:
        """What was escaped comes back as plain pieces. The first and the last piece are markup, and may be empty."""
        first, *rest = _PLACEHOLDER.split(rendered)
        pieces = [markup(first)]
        for digits, following_markup in zip(rest[::2], rest[1::2], strict=True):
            pieces.append(plain(bytes.fromhex(digits).decode(errors="replace")))
            pieces.append(markup(following_markup))
        return pieces

    def _placeholder_for(self, text: str) -> str:
        self._num_escaped += 1
        if self._num_escaped > MAX_ESCAPED_TOKENS:
            raise RequestError(f"the conversation spells out special tokens more than {MAX_ESCAPED_TOKENS} times")
        return f"{_KEY}{text.encode().hex()}x"


def token_pattern(tokens: Collection[str]) -> str:
    """A pattern for the longest of `tokens`."""
    texts = sorted(set(filter(None, tokens)))
    return _any_of(texts) if texts else "(?!)"


def _any_of(texts: Sequence[str]) -> str:
    """A pattern for the longest of the sorted `texts`, as a trie: a flat list would try a thousand at every "<"."""
    branches: list[str] = []
    for first_char, group in groupby(texts, key=lambda text: text[:1]):
        if first_char:
            branches.append(re.escape(first_char) + _any_of([text[1:] for text in group]))
        else:
            branches.append("")
    if len(branches) == 1:
        return branches[0]
    # Reversed, the empty branch comes last, so that the longest text wins.
    return f"(?:{'|'.join(reversed(branches))})"
