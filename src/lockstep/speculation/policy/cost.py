"""What a decoding step costs on this machine now, learnt from the steps themselves."""

import math
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.protocol.step_plan import Drafting

Floats = NDArray[np.float64]

_KNOTS_PER_OCTAVE = 8

# The guess before any step is timed: how much the logarithm of the time grows with each octave of rows, and the
# variances of that growth over the whole curve and within one octave.
_GROWTH = 0.3
_GROWTH_VARIANCE = 0.03
_LOCAL_VARIANCE = 0.06

# Longer contexts and busy neighbours slow every size alike, so the curve's level may drift fast, its shape only slowly.
_LEVEL_DRIFT = 0.1  # For each step, as a share of the noise's variance.
_SHAPE_DRIFT = 5e-5  # For each sample, as a share of the guess's variances.

# A shared CPU's timings are far noisier than a GPU's, so the noise's variance is learnt too.
_MIN_NOISE = 0.02**2
_NOISE_RATE = 0.05

# One stall must not rewrite what is known.
_MAX_SURPRISE = 2.0  # Standard deviations from the curve.
_MAX_STALL = 4  # Times an average.

_MIN_AVERAGE_RATE = 0.1


class Costs(NamedTuple):
    """In seconds."""

    verify: Floats  # The step without its drafting, for each number of drafts from 0.
    stage: float
    lookup: float


class Average:
    """A running average of durations, which a stall hardly moves."""

    def __init__(self) -> None:
        self.value = 0.0
        self.count = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        if self.value:
            seconds = min(seconds, _MAX_STALL * self.value)
        # It falls faster than it rises, because the first sample may have been a stall too.
        rate = 1 / self.count if seconds > self.value else 3 / (self.count + 2)
        self.value += max(rate, _MIN_AVERAGE_RATE) * (seconds - self.value)


class _Curve:
    """A step's time against its rows, and what drafting adds to it.

    It is a Kalman filter, whose state is the logarithm of the seconds at each knot. Since the level drifts, the shape
    is learnt from samples that are close in time.
    """

    def __init__(self, max_rows: int) -> None:
        num_knots = max_rows.bit_length() * _KNOTS_PER_OCTAVE + 1
        knots = np.arange(num_knots) / _KNOTS_PER_OCTAVE
        self._knots = knots  # As log2 of the rows.
        self._shape_covariance = _GROWTH_VARIANCE * np.outer(knots, knots)
        self._shape_covariance += _LOCAL_VARIANCE * np.minimum.outer(knots, knots)
        # The level is all but unknown, so the first sample sets it.
        self._mean = _GROWTH * knots - 4
        self._covariance = 100 + self._shape_covariance
        self._noise = 0.1**2
        self._last_step = 0
        self._last_weights = self._weights(1)
        # What has not been timed seems free, which gets it tried.
        self.stage = Average()
        self.lookup = Average()

    def estimate(self, num_rows: Floats, optimism: float) -> Costs:
        # The level is common to all sizes, so what is in doubt is each knot's difference from the last sample.
        with_last = self._covariance_with(self._last_weights)
        variances = self._covariance.diagonal() - 2 * with_last + with_last @ self._last_weights
        log_seconds = self._mean - optimism * np.sqrt(np.abs(variances))
        seconds = np.exp(np.interp(np.log2(num_rows), self._knots, log_seconds))
        return Costs(seconds, self.stage.value, self.lookup.value)

    def add(self, num_rows: int, drafting: Drafting, seconds: float, step: int) -> None:
        drafting_seconds = self.stage.value * drafting.num_stages
        if drafting.looks_up:
            drafting_seconds += self.lookup.value
        if drafting_seconds >= seconds:  # The drafting was timed in a stall.
            return

        level_drift = min(_LEVEL_DRIFT * self._noise * max(step - self._last_step, 1), 1)
        self._covariance += level_drift + _SHAPE_DRIFT * self._shape_covariance
        weights = self._weights(num_rows)
        self._last_step = step
        self._last_weights = weights

        covariance_with_sample = self._covariance_with(weights)
        variance = float(covariance_with_sample @ weights) + self._noise
        surprise = math.log(seconds / (math.exp(self._mean @ weights) + drafting_seconds))
        squared_deviations = surprise**2 / variance
        self._learn_noise(squared_deviations)
        if surprise > 0:  # A stall only ever adds time.
            variance *= max(squared_deviations / _MAX_SURPRISE**2, 1)

        self._mean += covariance_with_sample * (surprise / variance)
        self._covariance -= np.outer(covariance_with_sample, covariance_with_sample / variance)
        # What slows the machine slows the drafting too, even while none is timed.
        slowdown = math.exp(level_drift * surprise / variance)
        self.stage.value *= slowdown
        self.lookup.value *= slowdown

    def uncertain_copy(self) -> "_Curve":
        """A start for another load's curve, which new samples move quickly."""
        copy = deepcopy(self)
        copy._covariance += 1 + self._shape_covariance / 4
        copy.stage.count = 0
        copy.lookup.count = 0
        return copy

    def _weights(self, num_rows: int) -> Floats:
        """A size's share in each knot: it lies between two of them."""
        weights: Floats = np.maximum(1 - np.abs(self._knots - math.log2(num_rows)) * _KNOTS_PER_OCTAVE, 0)
        return weights

    def _covariance_with(self, weights: Floats) -> Floats:
        """Not by BLAS, whose threads would spin on the cores that the CPU kernels need."""
        covariance: Floats = np.einsum("ij,j", self._covariance, weights)
        return covariance

    def _learn_noise(self, squared_deviations: float) -> None:
        """They average 1 if the noise is right. A stall counts as no more than 3 deviations."""
        self._noise *= 1 + _NOISE_RATE * (min(squared_deviations, 9) - 1)
        self._noise = max(self._noise, _MIN_NOISE)


class StepCosts:
    """One request's rows share its cache and its bookkeeping, so each octave of requests has a curve of its own.

    A curve gets what the drafting leaves of a step. Where the host is the bottleneck that can fall with the depth, but
    the sum stays right.
    """

    def __init__(self, max_rows: int) -> None:
        self._latest = _Curve(max_rows)
        self._curves: dict[int, _Curve] = {}
        self.num_samples = 0

    def estimate(self, num_requests: int, max_drafts: int, optimism: float = 0) -> Costs:
        """Each size is guessed low by `optimism` standard deviations."""
        curve = self._curves.get(octave(num_requests), self._latest)
        return curve.estimate(num_requests + np.arange(max_drafts + 1.0), optimism)

    def add(self, num_requests: int, num_rows: int, drafting: Drafting, seconds: float, step: int) -> None:
        """Learn from the time of a whole step. `step` counts the steps so far."""
        self._curve(num_requests).add(num_rows, drafting, seconds, step)
        self.num_samples += 1

    def add_drafting(self, num_requests: int, drafting: Drafting, stages_seconds: float, rest_seconds: float) -> None:
        """The rest is the lookup and the cut. Where only the drafter or only lookup ran, it bears the whole time."""
        curve = self._curve(num_requests)
        if drafting.num_stages and drafting.looks_up:
            curve.stage.add(stages_seconds / drafting.num_stages)
            curve.lookup.add(rest_seconds)
        elif drafting.num_stages:
            curve.stage.add((stages_seconds + rest_seconds) / drafting.num_stages)
        elif drafting.looks_up:
            curve.lookup.add(stages_seconds + rest_seconds)

    def _curve(self, num_requests: int) -> _Curve:
        if octave(num_requests) not in self._curves:
            self._curves[octave(num_requests)] = self._latest.uncertain_copy()
        self._latest = self._curves[octave(num_requests)]
        return self._latest


def octave(num_requests: int) -> int:
    """A power of two, which limits on the batch tend to be, is the top of its octave."""
    return (num_requests - 1).bit_length()


def nearest_knot(num_rows: int) -> int:
    """A curve cannot tell sizes that share one apart."""
    return round(_KNOTS_PER_OCTAVE * math.log2(num_rows))
