"""The sizes of the runner's buffers, each derived in one place."""

from dataclasses import dataclass

_MIN_LOGIT_ROWS = 64  # Prompt logprobs go through the logits buffer, this many rows or more at a time.


@dataclass(frozen=True, kw_only=True)
class Shape:
    num_slots: int
    max_positions: int  # Of a slot, with room for drafts past a request's last token.
    chunk_tokens: int
    decode_rows: int  # The most rows that a decoding sequence has in any pass.
    max_recorded_rows: int  # 0 records nothing.
    asynchronous: bool  # The device runs behind the host, which so pads steps to sizes that it has warmed up.

    @property
    def max_rows(self) -> int:
        return max(self.chunk_tokens + self.num_slots * self.decode_rows, _MIN_LOGIT_ROWS)

    @property
    def max_picks(self) -> int:
        return self.num_slots * self.decode_rows

    @property
    def logit_rows(self) -> int:
        return max(self.max_picks + self.num_slots, _MIN_LOGIT_ROWS)

    @property
    def scored_rows(self) -> int:
        """The most rows of a prompt that are scored at a time."""
        return min(self.logit_rows, self.max_rows)
