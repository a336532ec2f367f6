"""What a family provides for the drafters that are built from its layers."""

from typing import Protocol

from torch import Tensor

from lockstep.layers.basic import Embedding, Linear
from lockstep.layers.step import Step, Tap
from lockstep.weights.checkpoint import Checkpoint


class NextNLayer(Protocol):
    """Its row at position i takes the state at i and token i + 1, and predicts token i + 2."""

    state_width: int
    tap: Tap | None  # The target's state that it starts from. None is the final one.

    def state_buffer(self, step: Step) -> Tensor:
        """The input of `forward`, which also leaves its result there."""

    def remember(self, step: Step, state: Tensor) -> None:
        """The part of `forward` that writes the rows' cache entries. It may overwrite `state`."""

    def forward(self, step: Step, state: Tensor) -> Tensor: ...

    def read_out(self, step: Step, state: Tensor) -> Tensor:
        """The input of the target's output head."""


class DsparkNetwork(Protocol):
    """Runs a block of rows that all see one another: the newest token, then noise tokens."""

    tap: Tap
    block_size: int  # As it was trained.
    num_rows: int  # As it is run.
    noise_token: int
    markov_w1: Embedding
    markov_w2: Embedding
    confidence_head: Linear

    def remember(self, step: Step, tapped: Tensor) -> None:
        """Write the rows' cache entries, from the target's values for `tap`."""

    def forward(self, step: Step) -> tuple[Tensor, Tensor]:
        """Each row's state before and after the final norm."""


def holds_tensors(checkpoint: Checkpoint, prefix: str) -> bool:
    """Some copies of a model keep the config's word for a drafter but drop its tensors."""
    return checkpoint.headers is None or any(name.startswith(prefix) for name in checkpoint.headers)
