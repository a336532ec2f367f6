"""Which drafts and how much drafting promise the most tokens per second, given what each gains and costs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lockstep.speculation.policy.cost import Costs
from lockstep.speculation.policy.gains import Floats, Integers

_MARGIN = 0.02  # Over plain decoding. The best of many guesses is too high, and drafts past a reply's end gain nothing.


class Choice(NamedTuple):
    depths: Integers  # For each request.
    num_stages: int
    looks_up: bool


@dataclass(frozen=True)
class Options:
    """What each draft is expected to gain in tokens and to take in rows: [lookup or not, stages, requests, depth]."""

    gains: Floats
    rows: Floats
    seconds: Floats  # Of the whole step: [lookup or not, stages, number of drafts].

    @classmethod
    def of(cls, chances: Floats, costs: Costs, reach: Integers, *, looks_up: bool, cuts: bool) -> "Options":
        """`chances` are from `Gains`, and `reach` is how many drafts each number of stages makes."""
        own, looked_up, matched = chances.transpose(1, 0, 2)
        drafted = np.arange(own.shape[1]) < reach[:, None, None]
        lookups = np.arange(1 + looks_up)[:, None, None, None]
        gains = np.maximum(own * drafted, looked_up * lookups)
        # Ahead of the device, even no draft takes a row.
        rows = np.maximum(drafted, matched * lookups) if cuts else np.ones(gains.shape)
        # Where stages hide behind the host, the rest of a step seems to fall with the depth. Rows alone save nothing.
        filled = reach[:, None] * len(own)
        verify = np.maximum(costs.verify, costs.verify[filled] * (np.arange(len(costs.verify)) > filled))
        return cls(gains, rows, costs.lookup * lookups[..., 0] + costs.stage * np.arange(len(reach))[:, None] + verify)

    def best(self) -> Choice:
        """Drafts are admitted in falling order of gain per row."""
        _, num_stage_counts, count, depth = self.gains.shape
        gains, rows = (part.reshape(-1, count, depth) for part in (self.gains, self.rows))
        each, seconds = np.arange(len(gains))[:, None], self.seconds.reshape(len(gains), -1)
        worth = np.minimum.accumulate(gains / np.maximum(rows, 1e-9), axis=2).reshape(len(gains), -1)
        order = (-worth).argsort(axis=1, kind="stable")
        gained, num_rows = (part.reshape(len(gains), -1)[each, order].cumsum(axis=1) for part in (gains, rows))
        spent = np.interp(num_rows + each * seconds.shape[1], np.arange(seconds.size), seconds.ravel())
        rates = (count + gained) / spent * (gained > 0)
        option, last = divmod(int(rates.argmax()), count * depth)
        if rates[option, last] <= (1 + _MARGIN) * count / seconds[0, 0]:
            return Choice(np.zeros(count, np.int64), 0, looks_up=False)
        looks_up, num_stages = divmod(option, num_stage_counts)
        return Choice(np.bincount(order[option, : last + 1] // depth, minlength=count), num_stages, bool(looks_up))

    def outlook(self, choice: Choice) -> tuple[float, float]:
        """The tokens and seconds of such a step."""
        option = int(choice.looks_up), choice.num_stages
        taken = np.arange(self.gains.shape[3]) < choice.depths[:, None]
        spent = self.seconds[option][round(self.rows[option][taken].sum())]
        return len(choice.depths) + self.gains[option][taken].sum(), spent
