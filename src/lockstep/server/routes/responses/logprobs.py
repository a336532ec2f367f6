"""The logprobs of a response's text. The protocol has no place for those of reasoning, calls or markup."""

from collections import deque
from typing import Any

from lockstep.chat.tokenizer import Tokenizer
from lockstep.frontend.events import ReplyEvent
from lockstep.protocol.messages import Scored
from lockstep.server.long_json import mapped_list

Logprob = dict[str, Any]


class TextLogprobs:
    """Finds the tokens that spell the text, among all those that follow the reasoning."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._num_seen = 0
        self._tokens: deque[Scored] = deque()
        self._unmatched = b""  # Text whose tokens have not been given out.

    def add_tokens(self, event: ReplyEvent) -> None:
        num_of_reasoning = max(event.reply.reasoning_tokens - self._num_seen, 0)
        self._tokens += event.tokens[num_of_reasoning:]
        self._num_seen += len(event.tokens)

    def take(self, text: str, *, is_last: bool = False) -> list[Scored]:
        """The tokens that `text` completes. The last one of an item may reach beyond its text."""
        if not self._num_seen:
            return []
        unmatched = self._unmatched + text.encode()
        start = 0
        taken = []
        while self._tokens and start < len(unmatched):
            spelling = self._tokenizer.token_bytes(self._tokens[0].token)
            is_next = spelling.startswith(unmatched[start : start + len(spelling)])
            if is_next and start + len(spelling) > len(unmatched) and not is_last:
                break
            scored = self._tokens.popleft()
            if is_next:
                start += len(spelling)
                taken.append(scored)
        self._unmatched = b"" if is_last else unmatched[start:]
        return taken

    def as_json(self, tokens: list[Scored]) -> list[Logprob]:
        """They are converted only as they are sent."""
        return mapped_list(self._position, tokens, 1 + len(tokens[0].top)) if tokens else []

    def _position(self, scored: Scored) -> Logprob:
        alternatives = [self._logprob(token, logprob) for token, logprob in scored.top]
        return self._logprob(scored.token, scored.logprob) | {"top_logprobs": alternatives}

    def _logprob(self, token: int, logprob: float) -> Logprob:
        spelling = self._tokenizer.token_bytes(token)
        return {"token": self._tokenizer.token_text(token), "bytes": list(spelling), "logprob": logprob}
