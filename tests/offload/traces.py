"""The policy of swaps on made-up routing, without tensors. `python -m tests.offload.traces` prints the docs' table."""

from collections import deque
from itertools import islice
from typing import NamedTuple

import numpy as np

from lockstep.experts.usage import Usage

NUM_LAYERS = 4
NUM_EXPERTS = 256
NUM_CHOSEN = 6
NUM_SPARES = 3  # As many for each layer as V4-Flash has.
ZIPF = -np.log(np.arange(1, NUM_EXPERTS + 1))  # The most popular experts begin on the host.


def choose(rng, logits):
    """Bool [layers, experts]: one row's experts, drawn from a softmax."""
    keys = logits + rng.gumbel(size=(NUM_LAYERS, NUM_EXPERTS))
    return keys >= np.partition(keys, -NUM_CHOSEN)[:, -NUM_CHOSEN, None]


def steady(logits, num_rows=1):
    rng = np.random.default_rng(0)
    while True:
        yield np.any([choose(rng, logits) for _ in range(num_rows)], axis=0)


def by_token(exponent=1.2, num_tokens=1024):
    """As in `lockstep bench offload`: each token has its own random experts, and tokens are drawn by Zipf's law."""
    rng = np.random.default_rng(1)  # With the seed of `steady`, the table would repeat that trace's steps.
    table = [choose(rng, 0) for _ in range(num_tokens)]
    weights = np.arange(1, num_tokens + 1) ** -exponent
    probabilities = weights / weights.sum()
    while True:
        yield table[rng.choice(num_tokens, p=probabilities)]


def drifting(num_steps, deviations=(2,) * NUM_LAYERS):
    """Each expert's logit wanders, and forgets its past in about so many steps."""
    rng = np.random.default_rng(0)
    kept = 1 - 1 / num_steps
    state = rng.normal(size=(NUM_LAYERS, NUM_EXPERTS))
    while True:
        state = kept * state + np.sqrt(1 - kept**2) * rng.normal(size=state.shape)
        yield choose(rng, state * np.array(deviations)[:, None])


class Traffic(NamedTuple):
    """Both are shares of all reads."""

    host_reads: float
    swaps: float

    @property
    def crossings(self):
        """Of the bus, for each read. A swap crosses it twice."""
        return self.host_reads + 2 * self.swaps


class Simulation:
    """With the engine's delays: counts arrive two steps late, and a swap takes three, of which two pass unhelped."""

    def __init__(self, num_on_host=158):
        self.on_host = np.tile(np.arange(NUM_EXPERTS) < num_on_host, (NUM_LAYERS, 1))
        self.swaps_by_layer = np.zeros(NUM_LAYERS, int)
        self._usage = Usage([NUM_EXPERTS] * NUM_LAYERS)
        self._uncounted = deque()
        self._swaps = []
        self._num_moves_left = 0

    def run(self, trace, num_steps):
        num_reads = num_host_reads = 0
        num_swaps_before = self.swaps_by_layer.sum()
        for reads in islice(trace, num_steps):
            self._between_steps()
            self._uncounted.append(reads)
            num_reads += reads.sum()
            num_host_reads += (reads & self.on_host).sum()
        return Traffic(num_host_reads / num_reads, (self.swaps_by_layer.sum() - num_swaps_before) / num_reads)

    def _between_steps(self):
        if len(self._uncounted) == 2:
            self._usage.add(self._uncounted.popleft())
        self._num_moves_left -= 1
        if self._num_moves_left == 1:
            for layer, hot, cold in self._swaps:
                assert self.on_host[layer, hot] and not self.on_host[layer, cold]
                self.on_host[layer, [hot, cold]] = False, True
                self.swaps_by_layer[layer] += 1
        if self._num_moves_left <= 0:
            self._swaps = self._usage.choose_swaps(self.on_host, NUM_SPARES)
            self._num_moves_left = 3 if self._swaps else 0


def print_table():
    for num_on_host in 158, 236:
        traces = {"uniform": steady(0), "Zipf": steady(ZIPF), "drift 128": drifting(128), "drift 16": drifting(16)}
        for name, trace in traces.items():
            simulation = Simulation(num_on_host)
            simulation.run(trace, 500)
            host_reads, swaps = simulation.run(trace, 1000)
            print(f"{num_on_host} on the host, {name}: {host_reads:.1%} of reads, and {swaps:.1%} as many swaps")


if __name__ == "__main__":
    print_table()
