"""What a family provides for the drafters that are built from its layers."""

from typing import Protocol, Self, runtime_checkable

from torch import Tensor

from lockstep.layers.basic import Embedding, Linear
from lockstep.layers.step import Step
from lockstep.weights.checkpoint import Checkpoint


class NextNLayer(Protocol):
    """Its row at position i takes the state at i and token i + 1, and predicts token i + 2."""

    state_width: int

    def target_state(self, step: Step, hidden: Tensor) -> Tensor:
        """The state that the target's pass has left."""

    def state_buffer(self, step: Step) -> Tensor:
        """Where `forward` writes. It may also be its input."""

    def remember(self, step: Step, state: Tensor) -> None:
        """The part of `forward` that writes the rows' cache entries."""

    def forward(self, step: Step, state: Tensor) -> Tensor: ...

    def read_out(self, step: Step, state: Tensor) -> Tensor:
        """The input of the target's output head."""


class DsparkNetwork(Protocol):
    """Runs a block of rows that all see one another: the newest token, then noise tokens."""

    taps: tuple[int, ...]
    block_size: int  # As it was trained.
    num_rows: int  # As it is run.
    noise_token: int
    markov_w1: Embedding
    markov_w2: Embedding
    confidence_head: Linear

    def remember(self, step: Step, tapped: Tensor) -> None:
        """Write the rows' cache entries, from the target's `tap_buffer`."""

    def forward(self, step: Step) -> tuple[Tensor, Tensor]:
        """Each row's state before and after the final norm."""


@runtime_checkable
class Tappable(Protocol):
    """A model that can leave its state after some of its layers for a drafter. That changes none of its results."""

    def with_taps(self, layers: tuple[int, ...]) -> Self:
        """A model with the same weights, whose `forward` also fills `tap_buffer`."""


def tap_buffer(step: Step, num_taps: int, hidden_size: int) -> Tensor:
    """[rows, taps, hidden]"""
    return step.buffer("taps", num_taps, hidden_size)


def holds_tensors(checkpoint: Checkpoint, prefix: str) -> bool:
    """Some copies of a model keep the config's word for a drafter but drop its tensors."""
    return checkpoint.headers is None or any(name.startswith(prefix) for name in checkpoint.headers)
