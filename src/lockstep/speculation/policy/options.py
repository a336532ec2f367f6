"""Which drafts and how much drafting promise the most tokens per second, given what each gains and costs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lockstep.speculation.policy.cost import Costs
from lockstep.speculation.policy.gains import Floats, Integers

# Speculation must promise this much more than plain decoding, because the best of many noisy estimates is too high.
_MARGIN = 0.02


class Choice(NamedTuple):
    depths: Integers  # For each request.
    num_stages: int
    looks_up: bool


class Outlook(NamedTuple):
    """What a step is expected to commit and to take."""

    tokens: float
    seconds: float


@dataclass(frozen=True)
class Options:
    """An option is a way to draft: without lookup (0) or with it (1), after some number of the drafter's stages."""

    gains: Floats  # The tokens that each draft is expected to add: [lookup, stages, request, position].
    rows: Floats  # The rows that it is expected to take, likewise.
    seconds: Floats  # Of the whole step: [lookup, stages, number of drafts].

    @classmethod
    def of(cls, chances: Floats, costs: Costs, reach: Integers, *, looks_up: bool, pays_for_padding: bool) -> "Options":
        """`chances` are from `Gains`, and `reach` is how many drafts each number of stages makes."""
        num_requests, _, depth = chances.shape
        drafter_accepted, lookup_accepted, lookup_matches = chances.transpose(1, 0, 2)
        drafted = np.arange(depth) < reach[:, None, None]
        with_lookup = np.arange(2 if looks_up else 1)[:, None, None, None]
        gains = np.maximum(drafter_accepted * drafted, lookup_accepted * with_lookup)
        rows = np.ones(gains.shape) if pays_for_padding else np.maximum(drafted, lookup_matches * with_lookup)

        # Where stages hide behind the host, the rest of a step seems to fall with the depth. But more rows than the
        # stages fill save nothing.
        num_filled = reach[:, None] * num_requests
        is_beyond = np.arange(len(costs.verify)) > num_filled
        verify_seconds = np.maximum(costs.verify, costs.verify[num_filled] * is_beyond)
        drafting_seconds = costs.lookup * with_lookup[..., 0] + costs.stage * np.arange(len(reach))[:, None]
        return cls(gains, rows, drafting_seconds + verify_seconds)

    def best(self) -> Choice:
        """Each option takes drafts in falling order of gain per row. The best rate of any, at any point, wins."""
        _, num_stage_options, num_requests, depth = self.gains.shape
        num_drafts = num_requests * depth
        gains = self.gains.reshape(-1, num_drafts)
        rows = self.rows.reshape(-1, num_drafts)
        options = np.arange(len(gains))[:, None]

        # A draft needs those before it, so it is worth no more than they are.
        worth = np.minimum.accumulate(self.gains / np.maximum(self.rows, 1e-9), axis=3)
        order = (-worth.reshape(-1, num_drafts)).argsort(axis=1, kind="stable")
        total_gains = gains[options, order].cumsum(axis=1)
        total_rows = rows[options, order].cumsum(axis=1)
        # One interpolation serves all options, with their curves laid end to end.
        curve_starts = options * self.seconds.shape[2]
        seconds = np.interp(curve_starts + total_rows, np.arange(self.seconds.size), self.seconds.ravel())
        rates = (num_requests + total_gains) / seconds * (total_gains > 0)

        option, last_draft = divmod(int(rates.argmax()), num_drafts)
        plain_rate = num_requests / self.seconds[0, 0, 0]
        if rates[option, last_draft] <= (1 + _MARGIN) * plain_rate:
            return Choice(np.zeros(num_requests, np.int64), 0, looks_up=False)
        with_lookup, num_stages = divmod(option, num_stage_options)
        owners = order[option, : last_draft + 1] // depth
        return Choice(np.bincount(owners, minlength=num_requests), num_stages, bool(with_lookup))

    def outlook(self, choice: Choice) -> Outlook:
        option = (1 if choice.looks_up else 0, choice.num_stages)
        taken = np.arange(self.gains.shape[3]) < choice.depths[:, None]
        tokens = len(choice.depths) + self.gains[option][taken].sum()
        num_rows = round(self.rows[option][taken].sum())
        return Outlook(tokens, self.seconds[option][num_rows])
