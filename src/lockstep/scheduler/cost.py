"""What a decoding step costs on this machine now, learnt from the steps themselves."""

import math
from copy import deepcopy

import numpy as np
from numpy.typing import NDArray

_KNOTS_PER_OCTAVE = 8
# Before any step is timed, of the logarithm of the time and for each octave of rows: its growth, and the variances of
# that growth over the whole curve and within the octave.
_GROWTH, _GROWTH_VARIANCE, _LOCAL_VARIANCE = 0.3, 0.03, 0.06
_SHAPE_DRIFT, _LEVEL_DRIFT = 5e-5, 0.1  # Variance a step: as a share of the above, and of the noise's.
_MIN_NOISE, _NOISE_RATE = 0.02**2, 0.05
_MAX_SURPRISE = 2.0  # Standard deviations: one stall must not rewrite the curve.
_OPTIMISM = 0.5  # Standard deviations by which a size is guessed low, which gets it tried.

Floats = NDArray[np.float64]


class _Curve:
    """A Kalman filter on logarithms: of the seconds at each knot, and last of a drafter stage's share of a plain step.

    Longer contexts and busy neighbours slow every size alike, so the level may drift fast and the shape only slowly.
    """

    def __init__(self, max_rows: int) -> None:
        self._octaves = at = np.arange(max_rows.bit_length() * _KNOTS_PER_OCTAVE + 1) / _KNOTS_PER_OCTAVE
        self._level = np.pad(np.ones((len(at), len(at))), (0, 1))
        self._shape = np.pad(_GROWTH_VARIANCE * np.outer(at, at) + _LOCAL_VARIANCE * np.minimum.outer(at, at), (0, 1))
        self._shape[-1, -1] = 1.0
        self._mean = np.append(_GROWTH * at - 4, -3)
        self._covariance = 100 * self._level + self._shape
        self._noise, self._latest = 0.1**2, self._weights(1)
        self.num_samples = 0

    def estimate(self, rows: Floats) -> tuple[Floats, float]:
        shared = self._shared(self._latest)
        doubt = np.sqrt(np.abs(self._covariance.diagonal() - 2 * shared + shared @ self._latest))
        logs = np.interp(np.log2(rows), self._octaves, (self._mean - _OPTIMISM * doubt)[:-1])
        seconds = np.exp(np.minimum.accumulate(logs[::-1])[::-1])  # Fewer rows never cost more.
        return seconds, math.exp(logs[0] + self._mean[-1])

    def add(self, num_requests: int, num_rows: int, seconds: float, stage_seconds: float) -> None:
        self._covariance += _LEVEL_DRIFT * self._noise * self._level + _SHAPE_DRIFT * self._shape
        self._latest = self._weights(num_rows)
        self.num_samples += 1
        self._update(self._latest, seconds)
        if stage_seconds:
            weights = self._weights(num_requests)
            weights[-1] = 1
            self._update(weights, stage_seconds)

    def doubted(self) -> "_Curve":
        """A copy that is quick to change its mind."""
        copy = deepcopy(self)
        copy._covariance += self._level + self._shape / 4
        copy.num_samples = 0
        return copy

    def _weights(self, num_rows: int) -> Floats:
        return np.append(np.maximum(1 - np.abs(self._octaves - math.log2(num_rows)) * _KNOTS_PER_OCTAVE, 0), 0)

    def _shared(self, weights: Floats) -> Floats:
        """Not by BLAS, whose threads would spin on the cores that the CPU kernels need."""
        shared: Floats = np.einsum("ij,j", self._covariance, weights)
        return shared

    def _update(self, weights: Floats, seconds: float) -> None:
        shared = self._shared(weights)
        variance = shared @ weights + self._noise
        surprise = math.log(seconds) - self._mean @ weights
        excess = surprise**2 / variance
        self._noise = max(self._noise * (1 + _NOISE_RATE * (min(excess, 9) - 1)), _MIN_NOISE)
        if surprise > 0:
            variance *= max(excess / _MAX_SURPRISE**2, 1)
        self._mean += shared * (surprise / variance)
        self._covariance -= np.outer(shared, shared / variance)


class StepCosts:
    """One request's rows share its cache and its bookkeeping, so each octave of requests has a curve of its own."""

    def __init__(self, max_rows: int) -> None:
        self._latest = _Curve(max_rows)
        self._curves: dict[int, _Curve] = {}

    def estimate(self, num_requests: int, max_drafts: int) -> tuple[Floats, float]:
        """Seconds to verify each number of drafts from 0, and for one stage of the drafter."""
        curve = self._curves.get(_octave(num_requests), self._latest)
        return curve.estimate(num_requests + np.arange(max_drafts + 1.0))

    def num_samples(self, num_requests: int) -> int:
        curve = self._curves.get(_octave(num_requests))
        return curve.num_samples if curve else 0

    def add(self, num_requests: int, num_rows: int, num_stages: int, seconds: float, draft_seconds: float) -> None:
        if seconds <= draft_seconds:  # They are from different steps, and one stalled.
            return
        if (octave := _octave(num_requests)) not in self._curves:
            self._curves[octave] = self._latest.doubted()
        self._latest = self._curves[octave]
        stage = draft_seconds / num_stages if num_stages else 0.0
        self._latest.add(num_requests, num_rows, seconds - stage * num_stages, stage)


def _octave(num_requests: int) -> int:
    """A power of two, which limits on the batch tend to be, is the top of its octave."""
    return (num_requests - 1).bit_length()
