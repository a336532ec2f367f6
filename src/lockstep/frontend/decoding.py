"""From token ids to text, for any number of ids."""

import asyncio
from collections.abc import Sequence

from lockstep.chat.tokenizer import Tokenizer
from lockstep.frontend import limits
from lockstep.protocol.errors import RequestError


class TextDecoder:
    """Decodes one request's lists of ids. An id may stand for a hundred characters, so their total is limited.

    `name` is the field that asks for the text, and `num_copies` says how often the reply has each text.
    """

    def __init__(self, tokenizer: Tokenizer, name: str, num_copies: int = 1) -> None:
        self._tokenizer = tokenizer
        self._name = name
        self._num_copies = num_copies
        self._num_chars = 0

    async def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        parts = self._tokenizer.decode_in_parts(ids, skip_special_tokens=skip_special_tokens)
        texts = []
        while (text := await asyncio.to_thread(next, parts, None)) is not None:
            texts.append(self.counted(text))
        return "".join(texts)

    def counted(self, text: str) -> str:
        """A text that the reply has beside the decoded ones."""
        self._num_chars += len(text) * self._num_copies
        if self._num_chars > limits.MAX_DECODED_CHARS:
            raise RequestError(f"{self._name}: the text is above the limit of {limits.MAX_DECODED_CHARS} characters")
        return text
