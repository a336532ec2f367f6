"""A sublayer's result, as the op takes it that adds it to the residual."""

from dataclasses import dataclass
from typing import Protocol, overload

from torch import Tensor


class Summer(Protocol):
    def sum(self, x: Tensor, *, counts: bool) -> None:
        """Replace `x` by the sum, in rank order, of that of every rank that `counts`."""


@dataclass(frozen=True, kw_only=True)
class Unsummed:
    """This rank's term of a result. An op that takes it first sums it over the ranks, in its own kernel if it can.

    Every rank must hand its term to the same op, once.
    """

    term: Tensor
    counts: bool
    peers: Summer


Update = Tensor | Unsummed


@overload
def summed(update: Update) -> Tensor: ...
@overload
def summed(update: None) -> None: ...
def summed(update: Update | None) -> Tensor | None:
    """For a back end whose kernel needs the sum."""
    if not isinstance(update, Unsummed):
        return update
    update.peers.sum(update.term, counts=update.counts)
    return update.term
