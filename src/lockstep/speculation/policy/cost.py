"""What a decoding step costs on this machine now, learnt from the steps themselves."""

import math
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.protocol.step_plan import Drafting

_KNOTS_PER_OCTAVE = 8
# Before any step is timed, of the logarithm of the time and for each octave of rows: its growth, and the variances of
# that growth over the whole curve and within the octave.
_GROWTH, _GROWTH_VARIANCE, _LOCAL_VARIANCE = 0.3, 0.03, 0.06
_SHAPE_DRIFT = 5e-5  # For each sample, as a share of those variances.
_LEVEL_DRIFT = 0.1  # For each step, as a share of the noise's variance.
_MIN_NOISE, _NOISE_RATE = 0.02**2, 0.05
_MAX_SURPRISE = 2.0  # Standard deviations: one stall must not rewrite the curve.
_AVERAGE_RATE, _STALL = 0.1, 4

Floats = NDArray[np.float64]


class Costs(NamedTuple):
    """In seconds."""

    verify: Floats  # The step without its drafting, for each number of drafts from 0.
    stage: float
    lookup: float


class Average:
    """A running average that a stall hardly moves."""

    def __init__(self) -> None:
        self.value, self.count = 0.0, 0

    def add(self, value: float) -> None:
        self.count += 1
        value = min(value, _STALL * self.value or value)
        rate = 1 / self.count if value > self.value else 3 / (self.count + 2)  # The first may be a stall too.
        self.value += max(rate, _AVERAGE_RATE) * (value - self.value)


class _Curve:
    """A Kalman filter on the logarithm of the seconds at each knot, and what drafting adds to them.

    Longer contexts and busy neighbours slow every size alike, so the level may drift fast and the shape only slowly.
    It is learnt from samples that are close in time.
    """

    def __init__(self, max_rows: int) -> None:
        self._octaves = at = np.arange(max_rows.bit_length() * _KNOTS_PER_OCTAVE + 1) / _KNOTS_PER_OCTAVE
        self._shape = _GROWTH_VARIANCE * np.outer(at, at) + _LOCAL_VARIANCE * np.minimum.outer(at, at)
        self._mean, self._covariance = _GROWTH * at - 4, 100 + self._shape
        self._noise, self._latest, self._latest_step = 0.1**2, self._weights(1), 0
        self.stage, self.lookup = Average(), Average()  # What has not been timed seems free, which gets it tried.
        self.num_samples = 0

    def estimate(self, rows: Floats, optimism: float) -> Costs:
        shared = self._shared(self._latest)
        doubt = np.sqrt(np.abs(self._covariance.diagonal() - 2 * shared + shared @ self._latest))
        logs = np.interp(np.log2(rows), self._octaves, self._mean - optimism * doubt)
        return Costs(np.exp(logs), self.stage.value, self.lookup.value)

    def add(self, num_rows: int, drafting: Drafting, seconds: float, step: int) -> None:
        drafting_seconds = self.stage.value * drafting.num_stages + self.lookup.value * drafting.looks_up
        if drafting_seconds >= seconds:  # The drafting was timed in a stall.
            return
        level_drift = min(_LEVEL_DRIFT * self._noise * max(step - self._latest_step, 1), 1)
        self._covariance += level_drift + _SHAPE_DRIFT * self._shape
        self._latest, self._latest_step = self._weights(num_rows), step
        self.num_samples += 1
        shared = self._shared(self._latest)
        variance = float(shared @ self._latest) + self._noise
        surprise = math.log(seconds / (math.exp(self._mean @ self._latest) + drafting_seconds))
        excess = surprise**2 / variance
        self._noise = max(self._noise * (1 + _NOISE_RATE * (min(excess, 9) - 1)), _MIN_NOISE)
        if surprise > 0:
            variance *= max(excess / _MAX_SURPRISE**2, 1)
        self._mean += shared * (surprise / variance)
        self._covariance -= np.outer(shared, shared / variance)
        for part in self.stage, self.lookup:  # What slows the machine slows them too.
            part.value *= math.exp(level_drift * surprise / variance)

    def doubted(self) -> "_Curve":
        """A copy that is quick to change its mind."""
        copy = deepcopy(self)
        copy._covariance += 1 + self._shape / 4
        copy.num_samples = copy.stage.count = copy.lookup.count = 0
        return copy

    def _weights(self, num_rows: int) -> Floats:
        weights: Floats = np.maximum(1 - np.abs(self._octaves - math.log2(num_rows)) * _KNOTS_PER_OCTAVE, 0)
        return weights

    def _shared(self, weights: Floats) -> Floats:
        """Not by BLAS, whose threads would spin on the cores that the CPU kernels need."""
        shared: Floats = np.einsum("ij,j", self._covariance, weights)
        return shared


class StepCosts:
    """One request's rows share its cache and its bookkeeping, so each octave of requests has a curve of its own.

    A curve gets what the drafting leaves of a step. Where the host is the bottleneck that can fall with the depth, but
    the sum stays right.
    """

    def __init__(self, max_rows: int) -> None:
        self._latest = _Curve(max_rows)
        self._curves: dict[int, _Curve] = {}

    def estimate(self, num_requests: int, max_drafts: int, optimism: float = 0) -> Costs:
        """Each size is guessed low by `optimism` standard deviations, which gets it tried."""
        curve = self._curves.get(octave(num_requests), self._latest)
        return curve.estimate(num_requests + np.arange(max_drafts + 1.0), optimism)

    def num_samples(self, num_requests: int | None = None) -> int:
        return sum(
            curve.num_samples
            for at, curve in self._curves.items()
            if num_requests is None or at == octave(num_requests)
        )

    def add_drafting(self, num_requests: int, drafting: Drafting, stages_seconds: float, rest_seconds: float) -> None:
        """The rest is the lookup and the cut."""
        curve = self._curve(num_requests)
        if drafting.num_stages:
            curve.stage.add((stages_seconds + rest_seconds * (not drafting.looks_up)) / drafting.num_stages)
        if drafting.looks_up:
            curve.lookup.add(rest_seconds + stages_seconds * (not drafting.num_stages))

    def add(self, num_requests: int, num_rows: int, drafting: Drafting, seconds: float, step: int) -> None:
        self._curve(num_requests).add(num_rows, drafting, seconds, step)

    def _curve(self, num_requests: int) -> _Curve:
        if octave(num_requests) not in self._curves:
            self._curves[octave(num_requests)] = self._latest.doubted()
        self._latest = self._curves[octave(num_requests)]
        return self._latest


def octave(num_requests: int) -> int:
    """A power of two, which limits on the batch tend to be, is the top of its octave."""
    return (num_requests - 1).bit_length()


def knot(num_rows: int) -> int:
    """The nearest. The curve cannot tell sizes that share one apart."""
    return round(_KNOTS_PER_OCTAVE * math.log2(num_rows))
