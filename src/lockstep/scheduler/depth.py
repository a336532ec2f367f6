"""Choosing how many drafts each request verifies, and how they are made, to commit the most tokens per second.

The output is the same bits at any depth, so a wrong choice costs time and nothing else.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from lockstep.plan import Cut, Drafting, Measurement
from lockstep.scheduler.cost import StepCosts
from lockstep.scheduler.gains import Floats, Gains, Integers

# Now and then a step goes deeper than seems best, or shallower, to keep the estimates current.
_PROBE_LOSS = 0.008  # The share of the time that this may waste.
_MIN_PROBE_GAP, _MAX_PROBE_GAP = 12, 200
_HOPELESS = 0.7  # Of the best rate.
# Measuring a step and choosing anew are done so seldom that they take a negligible share of the time, except that a
# new cost curve gets its first samples at the short gap. From that gap on, an ordinary step is timed in its place.
_NEGLIGIBLE = 0.015
_SHORT_GAP, _MAX_GAP, _NUM_FIRST_SAMPLES = 4, 128, 12
_LONG_GAP = 32  # Beyond it, neither cutting a drafter's proposal nor choosing anew for a known load pays.
_OVERHEAD_RATE = 0.1

Decoded = list[tuple[int, int, int, int]]  # For each run: its slot, its depth, the drafts verified and accepted.


class DepthPolicy:
    """With `cuts`, the host sees each proposal before it is verified, and drops the drafts that are not worth a row.

    Otherwise the device is a step ahead, and rows are given out by what each request's recent blocks promised.
    """

    def __init__(
        self,
        num_slots: int,
        max_depth: int,
        num_stages: int,
        *,
        looks_up: bool,
        cuts: bool,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._looks_up, self._cuts, self._clock = looks_up, cuts, clock
        self._levels = np.arange(1, max_depth + 1)
        self._reach = np.array([*range(num_stages), max_depth * bool(num_stages)])  # Of each number of stages.
        self._costs, self._gains = StepCosts(num_slots * (max_depth + 1)), Gains(num_slots, max_depth)
        self.depths = [0] * num_slots  # As of the last `choose`.
        self._drafting, self._usual_depth = Drafting(0, looks_up=False), 0
        self._chosen_for = 0  # The number of requests, or 0 once there is news.
        self._choices: dict[int, tuple[int, Drafting]] = {}  # The latest usual depth, for each octave of requests.
        self._gap, self._num_unmeasured, self._num_samples, self._num_choices = 1, 0, 0, 0
        self._timed: tuple[Drafting, Decoded, float] | None = None
        self._probe: tuple[list[int], Integers, Drafting] | None = None  # For the next measurement.
        self._next_probe = self._probe_gap = self._num_probes = 0
        self._seconds_thought = 0.0  # Since the last measurement.
        self._thinking_seconds = self._lookup_seconds = 0.0  # What each adds to a measured step.

    def admit(self, slot: int, *, sampled: bool) -> None:
        self._gains.admit(slot, sampled=sampled)
        self.depths[slot] = self._usual_depth

    def choose(self, slots: list[int], *, beside_prefill: bool) -> Drafting:
        """Sets `depths` for the slots that decode. Where steps are very short, a choice stands for several."""
        if not self._chosen_for / 4 < len(slots) < self._chosen_for * 2:
            began, octave = self._clock(), len(slots).bit_length()
            if self._chosen_for and self._gap > _LONG_GAP and octave in self._choices:
                depth, drafting = self._choices[octave]
                self._adopt(slots, np.full(len(slots), depth), drafting)
            else:
                self._adopt(slots, *self._decide(slots, beside_prefill=beside_prefill))
                self._choices[octave] = self._usual_depth, self._drafting
            self._chosen_for = len(slots)
            self._seconds_thought += self._clock() - began
        gap = 2 * self._gap if beside_prefill else self._gap  # Such a step's time says nothing.
        if not beside_prefill and self._costs.num_samples(len(slots)) < _NUM_FIRST_SAMPLES:
            gap = min(gap, _SHORT_GAP)
        self._num_unmeasured += 1
        if self._probe and self._num_unmeasured + (gap >= _SHORT_GAP) >= gap:
            self._adopt(*self._probe)
            self._probe, self._next_probe = None, self._num_samples + self._probe_gap
            self._num_probes += 1
        if self._num_unmeasured < gap:
            return self._drafting
        self._num_unmeasured = 0
        return replace(self._drafting, looks_up=self._looks_up, measured=True)

    def learn(self, drafting: Drafting, runs: Decoded, seen: Measurement) -> None:
        if seen.seconds is not None and drafting.measured == (self._gap < _SHORT_GAP):
            self._timed = drafting, runs, seen.seconds
        if not drafting.measured:
            return
        began, self._chosen_for = self._clock(), 0
        if seen.proposals:
            self._lookup_seconds = _follow(self._lookup_seconds, seen.lookup_seconds)
            slots, _, verified, accepted = np.array([run for run in runs if run[1]], np.int64).reshape(-1, 4).T
            self._gains.add(slots, verified, accepted, seen.proposals, self._gap)
        if self._timed and self._timed[0].num_stages == drafting.num_stages:
            (drafting, runs, seconds), self._num_samples = self._timed, self._num_samples + 1
            num_rows = len(runs) + sum(run[2 if self._cuts else 1] for run in runs)
            seconds -= seen.lookup_seconds if drafting.measured else self._lookup_seconds * drafting.looks_up
            self._costs.add(len(runs), num_rows, drafting.num_stages, seconds, seen.draft_seconds)
        thought, self._seconds_thought, self._timed = self._seconds_thought + self._clock() - began, 0.0, None
        # Thinking is free where the host would only wait for the device.
        self._thinking_seconds = _follow(self._thinking_seconds, thought * (thought > seen.idle_seconds))

    def _adopt(self, slots: list[int], depths: Integers, drafting: Drafting) -> None:
        self._drafting, self._usual_depth = drafting, round(depths.sum() / len(slots))
        for slot, depth in zip(slots, depths.tolist(), strict=True):
            self.depths[slot] = depth

    def _gap_at(self, step_seconds: float) -> int:
        return min(1 + int((self._thinking_seconds + self._lookup_seconds) / (_NEGLIGIBLE * step_seconds)), _MAX_GAP)

    def _decide(self, slots: list[int], *, beside_prefill: bool) -> tuple[Integers, Drafting]:
        """Also sets the gap to the next measurement, and the probe that may go with it."""
        count, levels, reach = len(slots), self._levels, self._reach
        seconds, stage = self._costs.estimate(count, count * len(levels))
        self._num_choices += 1
        # Two plain steps and two of one draft start the curves off, unless every step has a prompt in it.
        if self._num_samples < 4 and self._num_choices < _MIN_PROBE_GAP:
            depth, self._gap = self._num_samples // 2, self._gap_at(seconds[0])
            return np.full(count, depth), Drafting(min(depth, len(reach) - 1), self._looks_up)
        own, looked_up, matched = self._gains.of(slots).transpose(1, 0, 2)
        drafted = levels <= reach[:, None, None]

        def options_with(looked_up: Floats, matched: Floats) -> _Options:
            gains = np.maximum(own * drafted, looked_up)
            # Ahead of the device, even no draft takes a row.
            return _Options(gains, np.maximum(drafted, matched) if self._cuts else np.ones(gains.shape), seconds, stage)

        options, looks_up = options_with(looked_up, matched), self._looks_up
        depths, num_stages = options.best()
        tokens, spent = options.outlook(depths, num_stages)
        if looks_up and self._lookup_seconds > _NEGLIGIBLE * spent:
            without = options_with(0 * looked_up, 0 * matched)
            choice = without.best()
            outlook = without.outlook(*choice)
            if outlook[0] / outlook[1] > tokens / (spent + self._lookup_seconds):
                options, looks_up, (depths, num_stages), (tokens, spent) = without, False, choice, outlook

        def shifted(step: int) -> tuple[Integers, int]:
            probed = np.clip(depths + step, 0, len(levels))
            stages = min(int(reach.searchsorted(probed.max())), len(reach) - 1)
            return probed, min(stages, max(num_stages + step, 0)) if self._looks_up else stages

        self._gap, self._probe, cut = self._gap_at(spent), None, None
        if self._cuts and (looks_up or self._gap <= _LONG_GAP):
            prices = tokens / spent * (seconds - seconds[0])
            cut = Cut(self._gains.calibration.odds.reshape(2, -1).tolist(), prices.tolist())

        def order(depths: Integers, stages: int, shift: int = 0) -> tuple[Integers, Drafting]:
            if cut is None:
                return depths, Drafting(stages, looks_up)
            stages = max(stages, int(len(reach) > 1 and stage < _NEGLIGIBLE * seconds[0]))
            depth = len(levels) if self._looks_up else reach[stages]
            return np.full(count, depth), Drafting(stages, looks_up, replace(cut, shift=shift))

        if self._costs.num_samples(count) in (1, 5) and depths.any() and not beside_prefill:
            # Every new curve is anchored on plain steps.
            self._probe = slots, np.zeros_like(depths), Drafting(0, looks_up=False)
        elif self._num_samples >= self._next_probe:
            sign = -1 if self._num_probes % 2 and depths.any() else 1
            # Costs need not be convex, so every other pair of probes goes all the way, unless that is hopeless.
            for step in (sign * len(levels), sign)[self._num_probes % 4 < 2 :]:
                probe_tokens, probe_spent = options.outlook(*shifted(step))
                if probe_tokens / probe_spent > _HOPELESS * tokens / spent:
                    break
            wait = (probe_spent / spent - probe_tokens / tokens) / _PROBE_LOSS
            self._probe_gap = max(int(min(max(wait, _MIN_PROBE_GAP), _MAX_PROBE_GAP) / self._gap), 2)
            self._probe = slots, *order(*shifted(step), step)
        return order(depths, num_stages)


def _follow(average: float, seconds: float) -> float:
    """A running average that a stall hardly moves."""
    return average + _OVERHEAD_RATE * (min(seconds, 8 * average or seconds) - average)


@dataclass(frozen=True)
class _Options:
    """What each draft is expected to gain in tokens and to take in rows: [numbers of stages, requests, depth]."""

    gains: Floats
    rows: Floats
    seconds: Floats  # To verify each number of drafts.
    stage_seconds: float

    def best(self) -> tuple[Integers, int]:
        """Each request's depth, and the number of stages. Drafts are admitted in falling order of gain per row."""
        gains, rows, seconds = self.gains, self.rows, self.seconds
        num_options, count, depth = gains.shape
        options = np.arange(num_options)[:, None]
        worth = np.minimum.accumulate(gains / np.maximum(rows, 1e-9), axis=2).reshape(num_options, -1)
        order = (-worth).argsort(axis=1, kind="stable")
        gained, num_rows = (part.reshape(num_options, -1)[options, order].cumsum(axis=1) for part in (gains, rows))
        spent = np.interp(num_rows, np.arange(len(seconds)), seconds) + self.stage_seconds * options
        rates = (count + gained) / spent
        num_stages, last = divmod(int(rates.argmax()), count * depth)
        if rates[num_stages, last] <= count / seconds[0]:
            return np.zeros(count, np.int64), 0
        return np.bincount(order[num_stages, : last + 1] // depth, minlength=count), num_stages

    def outlook(self, depths: Integers, num_stages: int) -> tuple[float, float]:
        """The tokens and seconds of such a step."""
        taken = np.arange(self.gains.shape[2]) < depths[:, None]
        spent = self.seconds[round(self.rows[num_stages][taken].sum())] + self.stage_seconds * num_stages
        return len(depths) + self.gains[num_stages][taken].sum(), spent
