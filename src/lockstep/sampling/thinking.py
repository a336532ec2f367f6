"""Counting a reply's reasoning against its thinking budget."""

import math

from lockstep.protocol.messages import ThinkingBudget


class Reasoning:
    """Follows a reply token by token. Only its first reasoning is limited, and without a budget none is."""

    def __init__(self, budget: ThinkingBudget | None) -> None:
        self.end_token = budget.end_token if budget else None  # None once the reasoning has ended.
        self._start_token = budget.start_token if budget else None  # None once it has begun.
        self._num_left = budget.max_tokens if budget else 0

    @property
    def num_free_tokens(self) -> float:
        """How many of the next tokens the budget is sure to leave alone. At 0, `end_token` is due."""
        if self.end_token is None:
            return math.inf
        if self._start_token is not None:
            return 1 + self._num_left
        return max(self._num_left, 0)

    def take(self, token: int) -> None:
        if self._start_token is not None:
            if token == self._start_token:
                self._start_token = None
        elif token == self.end_token:
            self.end_token = None
        else:
            self._num_left -= 1
