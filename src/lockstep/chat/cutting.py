"""Cutting a long text into pieces whose tokens, one piece after the other, are exactly those of the whole text.

A tokenizer finds the added tokens, normalises the text between them, splits that into words, and encodes each word by
itself. A cut goes after a letter or a digit, and before a space or a punctuation mark. No stage looks across it:

- No added token holds that pair of characters, or the cut is not made.
- NFC never combines any of those marks with a neighbour, nor any of those letters with the character before it.
- In each list of `_WORD_PATTERNS`, some pattern matches the letter or digit, and no match goes on from it to the mark.
  A word therefore ends there, as it would at the end of the text. No pattern looks behind, and none looks ahead except
  from white space.

The texts of any other tokenizer stay whole.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from lockstep.gguf.splitting import DEEPSEEK_PATTERNS, LLAMA_PATTERN, QWEN_PATTERN

PIECE_CHARS = 1 << 13

# Latin, digits, Greek, Cyrillic, Arabic, Devanagari, Thai, kana, Chinese and Korean; then what may follow them.
_CUT = re.compile('[A-Za-z0-9α-ωа-яا-غक-हก-ฮぁ-んァ-ン一-龥가-힣][ \n,.:;"()，。]')
_SEARCH_CHARS = 1 << 16  # A search holds the GIL.

_GPT2_PATTERN = "GPT-2's, which is built into ByteLevel"
_DIGITS_PATTERN = "digits, which is built into Digits"
_WORD_PATTERNS = [
    DEEPSEEK_PATTERNS,
    [LLAMA_PATTERN],
    [QWEN_PATTERN],
    [_GPT2_PATTERN],
    [_DIGITS_PATTERN, _GPT2_PATTERN],
]


class TextCutter:
    """`normalizer` and `pre_tokenizer` are as in tokenizer.json. `added_tokens` are the library's `AddedToken`s."""

    def __init__(
        self, normalizer: Mapping[str, Any] | None, pre_tokenizer: Mapping[str, Any] | None, added_tokens: Sequence[Any]
    ) -> None:
        self.can_cut = (
            all(step["type"] == "NFC" for step in _steps(normalizer, "normalizers"))
            and _patterns(_steps(pre_tokenizer, "pretokenizers")) in _WORD_PATTERNS
            and not any(token.lstrip or token.rstrip or token.single_word for token in added_tokens)
        )
        spellings = [token.content for token in added_tokens]
        spellings += [unicodedata.normalize("NFC", spelling) for spelling in spellings]
        self._pairs_in_tokens = {left + right for spelling in spellings for left, right in pairwise(spelling)}

    def cut(self, text: str) -> Iterator[str]:
        """At least one piece. Each ends at the first cut after `PIECE_CHARS`, so more text changes only the last."""
        start = 0
        while end := self._find_cut(text, start + PIECE_CHARS):
            yield text[start:end]
            start = end
        yield text[start:]

    def _find_cut(self, text: str, earliest: int) -> int | None:
        if not self.can_cut:
            return None
        for start in range(earliest - 1, len(text), _SEARCH_CHARS):
            for match in _CUT.finditer(text, start, start + _SEARCH_CHARS + 1):
                if match[0] not in self._pairs_in_tokens:
                    return match.start() + 1
        return None


def _steps(stage: Mapping[str, Any] | None, key: str) -> list[Mapping[str, Any]]:
    if stage is None:
        return []
    return list(stage[key]) if stage["type"] == "Sequence" else [stage]


def _patterns(steps: Sequence[Mapping[str, Any]]) -> list[str] | None:
    """The patterns by which a pre-tokenizer splits, in order. None if it does anything else to the text."""
    patterns = []
    for step in steps:
        match step:
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                patterns.append(pattern)
            case {"type": "Digits"}:
                patterns.append(_DIGITS_PATTERN)
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}:
                if use_regex:
                    patterns.append(_GPT2_PATTERN)
                if step is not steps[-1]:  # Later steps would see bytes in place of characters.
                    return None
            case _:
                return None
    return patterns
