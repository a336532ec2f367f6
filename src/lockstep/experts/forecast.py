"""How often each expert is about to be read, learnt from how well earlier reads foretold later ones."""

from collections import deque

import numpy as np

_HALF_LIVES_STEPS = (4, 32, 1024)  # Of the three averages of an expert's reads.
_HORIZON_STEPS = 128  # The forecast discounts later steps, so that it counts this many in all.
_DELAY_STEPS = 4  # From a step's reads to the first step that can gain from a swap chosen for them.
# The half-life of the fit's statistics. A change of topic raises the weight of recent reads. If that weight stays high
# once routing is steady again, noise in those reads causes swaps that gain nothing.
_MEMORY_STEPS = 64
_CAUTION = 1.0  # A ridge, which keeps the forecast near 0 until there is evidence.


class Forecast:
    """A linear forecast from each expert's recent and long-run rates, with weights fitted for each layer as it runs.

    Where routing follows the topic, the fit trusts recent reads. Where some experts are always popular, it trusts the
    long run. Where routing is random, its weights stay near 0. All reads are counted from their layer's mean.
    """

    def __init__(self, exists: np.ndarray) -> None:
        """`exists` is bool [layers, the most experts in a layer], the shape of all reads and forecasts."""
        num_layers, most_experts = exists.shape
        num_rates = len(_HALF_LIVES_STEPS)
        self._exists = exists
        self._num_experts = exists.sum(axis=1, keepdims=True)
        self._decays = 0.5 ** (1 / np.array(_HALF_LIVES_STEPS, np.float32))[:, None]
        self._num_averaged_steps = np.zeros_like(self._decays)
        no_rates = np.zeros((num_layers, num_rates, most_experts), np.float32)
        self._rates = deque([no_rates] * _DELAY_STEPS, maxlen=_DELAY_STEPS)  # After each of the last few steps.
        # A step's reads are fitted against the rates at every earlier step. These are discounted sums over those.
        self._earlier_rates = no_rates.copy()
        self._earlier_products = np.zeros((num_layers, num_rates, num_rates))
        # The two sides of the normal equations of least squares.
        self._rates_by_rates = np.zeros((num_layers, num_rates, num_rates))
        self._rates_by_reads = np.zeros((num_layers, num_rates, 1))

    def add(self, reads: np.ndarray) -> None:
        """Count the reads of one step."""
        means = reads.sum(axis=1, keepdims=True) / self._num_experts
        excess = ((reads - means) * self._exists).astype(np.float32)
        self._learn(self._rates[0], excess)
        self._num_averaged_steps = self._num_averaged_steps * self._decays + 1
        latest = self._rates[-1]
        self._rates.append(latest + (excess[:, None] - latest) / self._num_averaged_steps)

    def _learn(self, delayed_rates: np.ndarray, excess: np.ndarray) -> None:
        discount = 1 - 1 / _HORIZON_STEPS
        memory = 0.5 ** (1 / _MEMORY_STEPS)
        self._earlier_rates = discount * self._earlier_rates + delayed_rates
        self._earlier_products = discount * self._earlier_products + delayed_rates @ delayed_rates.swapaxes(1, 2)
        self._rates_by_rates = memory * self._rates_by_rates + self._earlier_products
        self._rates_by_reads = memory * self._rates_by_reads + self._earlier_rates @ excess[:, :, None]

    def coming_reads(self) -> np.ndarray:
        """How many more reads than its layer's average each expert is expected to get within the horizon."""
        ridge = _CAUTION * _HORIZON_STEPS * np.eye(len(_HALF_LIVES_STEPS))
        weights = np.linalg.solve(self._rates_by_rates + ridge, self._rates_by_reads).astype(np.float32)
        reads_per_step = (weights * self._rates[-1]).sum(axis=1)
        return np.asarray(_HORIZON_STEPS * reads_per_step)
