"""Rotary frequencies, with the scalings that checkpoints ask for."""

import math
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

from lockstep.ops.types import Rope
from lockstep.weights.plan import WeightPlan

RopeKind = Literal["default", "linear", "yarn", "llama3"]


class RopeScaling(Struct, frozen=True):
    """config.json's `rope_scaling`, or its newer `rope_parameters`."""

    rope_type: RopeKind | None = None
    type: RopeKind = "default"
    rope_theta: float | None = None
    factor: float = 1.0
    original_max_position_embeddings: int | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    partial_rotary_factor: Annotated[float, Meta(ge=1, le=1)] = 1.0

    @property
    def kind(self) -> RopeKind:
        return self.rope_type or self.type

    def gain(self, mscale: float) -> float:
        """YaRN's factor on the attention logits' square root."""
        return 1 + 0.1 * mscale * math.log(self.factor) if self.kind == "yarn" and self.factor > 1 else 1.0

    @property
    def magnitude(self) -> float:
        """The factor on the cosine and the sine."""
        if self.kind == "yarn" and self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.gain(1.0)

    def frequencies(self, width: int, theta: float, max_positions: int) -> Tensor:
        """Float32 [width / 2]. A slowed share of each pair's frequency is divided by `factor`."""
        plain = 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
        trained = self.original_max_position_embeddings or max_positions
        match self.kind:
            case "default":
                return plain
            case "linear":
                return plain / self.factor
            case "llama3":
                turns = trained * plain / (2 * math.pi)
                slowed = (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
            case "yarn":
                low, high = (
                    width * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(theta))
                    for turns in (self.beta_fast, self.beta_slow)
                )
                if self.truncate:
                    low, high = math.floor(low), math.ceil(high)
                low, high = max(low, 0), min(high, width - 1)
                slowed = (torch.arange(width // 2) - low) / max(high - low, 1e-3)
        slowed = slowed.clamp(0, 1)
        return plain / self.factor * slowed + plain * (1 - slowed)


class Rotary:
    """One set of frequencies, applied at different channels by the layers that share it."""

    def __init__(self, plan: WeightPlan, frequencies: Tensor, *, interleaved: bool, magnitude: float = 1.0) -> None:
        self._forward = plan.declare((), lambda loader: frequencies.to(loader.ops.device))
        self._backward = plan.declare((), lambda loader: -frequencies.to(loader.ops.device))
        self._interleaved, self._magnitude = interleaved, magnitude
        self.width = 2 * len(frequencies)

    def at(self, start: int, *, back: bool = False, interleaved: bool | None = None) -> Rope:
        return Rope(
            frequencies=self._backward.value if back else self._forward.value,
            start=start,
            interleaved=self._interleaved if interleaved is None else interleaved,
            magnitude=self._magnitude,
        )
