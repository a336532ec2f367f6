"""Rotary frequencies, with the scalings that checkpoints ask for."""

import math
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from msgspec.structs import fields
from torch import Tensor

from lockstep.ops.types import Rope
from lockstep.weights.checkpoint import Source
from lockstep.weights.loader import Loader
from lockstep.weights.plan import WeightPlan

RopeKind = Literal["default", "linear", "yarn", "llama3"]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]

_YARN_KEYS = (
    "beta_fast",
    "beta_slow",
    "truncate",
    "extrapolation_factor",
    "mscale",
    "mscale_all_dim",
    "apply_yarn_scaling",
    "attn_factor",
    "attention_factor",
)
_KEYS_OF_KIND: dict[RopeKind, tuple[str, ...]] = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", *_YARN_KEYS),
}


class RopeScaling(Struct, frozen=True, forbid_unknown_fields=True):
    """config.json's `rope_scaling`. Every key there changes the arithmetic, so an unknown one is refused."""

    rope_type: RopeKind = "default"
    factor: Positive = 1.0
    original_max_position_embeddings: Annotated[int, Meta(gt=0)] | None = None

    # YaRN's frequencies.
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    extrapolation_factor: NonNegative = 1.0

    # YaRN's magnitude, as DeepSeek, then vLLM and SGLang, then transformers spell it.
    mscale: NonNegative = 1.0
    mscale_all_dim: NonNegative = 0.0
    apply_yarn_scaling: bool = True
    attn_factor: Positive = 1.0
    attention_factor: Positive | None = None

    # Llama 3's frequencies.
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0

    def __post_init__(self) -> None:
        usable = ("rope_type", "original_max_position_embeddings", *_KEYS_OF_KIND[self.rope_type])
        for field in fields(self):
            if field.name not in usable and getattr(self, field.name) != field.default:
                raise ValueError(f"{field.name} is not supported with the rope_type {self.rope_type}")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be below high_freq_factor")
        if self.attention_factor is None:
            return
        is_rescaled = self.attn_factor != 1 or not self.apply_yarn_scaling
        if is_rescaled and not math.isclose(self.attention_factor, self._implied_magnitude, rel_tol=1e-4):
            raise ValueError(
                f"attention_factor is {self.attention_factor}, but attn_factor and apply_yarn_scaling imply "
                f"{self._implied_magnitude:.6g}; keep one spelling"
            )

    def gain(self, mscale: float) -> float:
        """YaRN's factor on the square root of the attention logits."""
        if self.rope_type != "yarn" or self.factor <= 1:
            return 1.0
        return 1 + 0.1 * mscale * math.log(self.factor)

    @property
    def magnitude(self) -> float:
        """The factor on the cosine and the sine."""
        return self._implied_magnitude if self.attention_factor is None else self.attention_factor

    @property
    def _implied_magnitude(self) -> float:
        if not self.apply_yarn_scaling:
            return self.attn_factor
        return self.gain(self.mscale) / self.gain(self.mscale_all_dim) * self.attn_factor

    def frequencies(self, width: int, theta: float, max_positions: int) -> Tensor:
        """Float32 [width / 2]. A share of each pair's frequency is slowed, by dividing it by `factor`."""
        plain = 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
        trained_positions = self.original_max_position_embeddings or max_positions
        match self.rope_type:
            case "default":
                return plain
            case "linear":
                return plain / self.factor
            case "llama3":
                slowed = self._llama3_shares(plain, trained_positions)
            case "yarn":
                slowed = self._yarn_shares(width, theta, trained_positions)
        return plain / self.factor * slowed + plain * (1 - slowed)

    def _llama3_shares(self, plain: Tensor, trained_positions: int) -> Tensor:
        num_turns = trained_positions * plain / (2 * math.pi)
        ramp = (self.high_freq_factor - num_turns) / (self.high_freq_factor - self.low_freq_factor)
        return ramp.clamp(0, 1)

    def _yarn_shares(self, width: int, theta: float, trained_positions: int) -> Tensor:
        def pair_that_makes(num_turns: float) -> float:
            return width * math.log(trained_positions / (2 * math.pi * num_turns)) / (2 * math.log(theta))

        low = pair_that_makes(self.beta_fast)
        high = pair_that_makes(self.beta_slow)
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, width - 1)
        ramp = ((torch.arange(width // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
        return ramp + (1 - ramp) * (1 - self.extrapolation_factor)


class Rotary:
    """One set of frequencies, applied at different channels by the layers that share it."""

    def __init__(
        self,
        plan: WeightPlan,
        frequencies: Tensor,
        *,
        interleaved: bool,
        magnitude: float = 1.0,
        divisors: Source | None = None,
    ) -> None:
        """`divisors` is a stored tensor with one for each frequency."""

        def load(loader: Loader) -> Tensor:
            on_device = frequencies.to(loader.ops.device)
            return on_device / loader.read_floats(divisors) if divisors else on_device

        self._forward = plan.declare([divisors] if divisors else [], load)
        self._backward = plan.declare((), lambda loader: -load(loader))
        self._interleaved = interleaved
        self._magnitude = magnitude
        self.width = 2 * len(frequencies)

    def at(self, start: int, *, back: bool = False, interleaved: bool | None = None) -> Rope:
        return Rope(
            frequencies=self._backward.value if back else self._forward.value,
            start=start,
            interleaved=self._interleaved if interleaved is None else interleaved,
            magnitude=self._magnitude,
        )
