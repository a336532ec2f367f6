"""Carries a client's text through a chat template, so that added tokens in it can be told from the template's own."""

import re
import secrets
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from lockstep.chat.formats.prompt import Piece, markup, plain
from lockstep.protocol.errors import RequestError

MAX_DEPTH = 128


class TokenEscaper:
    """Swaps each added token for a placeholder of letters and digits, which `tojson` and `trim` leave alone."""

    def __init__(self, added_tokens: Collection[str]) -> None:
        self._token = re.compile(token_pattern(added_tokens))
        self._starts = {token[:length] for token in added_tokens for length in range(1, len(token))}
        self._max_length = max(map(len, added_tokens), default=0)
        self._key = f"x{secrets.token_hex(12)}"  # No text holds it by chance, and a forged placeholder is only text.
        self._placeholder = re.compile(f"{self._key}((?:[0-9a-f]{{2}})+)x")

    def escape(self, text: str) -> str:
        text = self._token.sub(lambda match: self._placeholder_for(match[0]), text)
        # Two texts that a template puts side by side must not spell a token between them.
        for start in range(max(len(text) - self._max_length, 0), len(text)):
            if text[start:] in self._starts:
                return text[:start] + self._placeholder_for(text[start:])
        return text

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
        first, *rest = self._placeholder.split(rendered)
        pieces = [markup(first)]
        for digits, following_markup in zip(rest[::2], rest[1::2], strict=True):
            pieces.append(plain(bytes.fromhex(digits).decode(errors="replace")))
            pieces.append(markup(following_markup))
        return pieces

    def _placeholder_for(self, text: str) -> str:
        return f"{self._key}{text.encode().hex()}x"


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
