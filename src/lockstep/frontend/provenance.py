"""Which weights made a reply. Only a reply that was paused through an update has more than one."""

from typing import NamedTuple, TypedDict

from lockstep.protocol.rollouts import WeightsLabel


class VersionSpan(TypedDict):
    """The output tokens from `start` up to `end` were drawn with this version."""

    version: str
    start: int
    end: int


class _Stretch(NamedTuple):
    weights: WeightsLabel
    first_token: int


class Provenance:
    def __init__(self) -> None:
        self._expected = WeightsLabel("", "")
        self._stretches: list[_Stretch] = []

    def expect(self, weights: WeightsLabel) -> None:
        """These stand in until the engine has worked on the reply."""
        self._expected = weights

    def note(self, weights: WeightsLabel, num_tokens: int = 0) -> None:
        """`weights` have worked on the reply, which had `num_tokens` before."""
        if not self._stretches or self._stretches[-1].weights != weights:
            self._stretches.append(_Stretch(weights, num_tokens))

    @property
    def has_several(self) -> bool:
        return len(self._stretches) > 1

    @property
    def weights(self) -> WeightsLabel:
        """The last ones. No single engine would give what several made, so the fingerprint then says "+mixed"."""
        if not self._stretches:
            return self._expected
        last = self._stretches[-1].weights
        if all(stretch.weights.fingerprint == last.fingerprint for stretch in self._stretches):
            return last
        return WeightsLabel(last.version, f"{last.fingerprint}+mixed")

    def spans(self, num_tokens: int) -> list[VersionSpan]:
        ends = [stretch.first_token for stretch in self._stretches[1:]] + [num_tokens]
        return [
            VersionSpan(version=stretch.weights.version, start=stretch.first_token, end=end)
            for stretch, end in zip(self._stretches, ends, strict=False)
        ]
