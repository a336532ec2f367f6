"""The host's side of update.cuh, and the launch of residual_norm.cu."""

from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.hopper.peers import Peers
from lockstep.ops.cuda.launch import ceil_div
from lockstep.ops.types import Norm
from lockstep.ops.update import Unsummed, Update, summed

PIECES = 8
MAX_WARPS = 8


class Operand(NamedTuple):
    """An update, as a kernel takes it."""

    values: Tensor | None  # None if there is no update, or if this rank's term does not count.
    mailboxes: Tensor | None = None
    num_ranks: int = 1

    @property
    def arguments(self) -> tuple[Tensor | None, Tensor | None, int]:
        return self.values, self.mailboxes, 0 if self.values is None else self.values.stride(0)


def takes(*tensors: Update | None) -> bool:
    """Whether their channels can be moved eight at a time, and a block has threads for a piece of them."""
    given = [tensor.term if isinstance(tensor, Unsummed) else tensor for tensor in tensors if tensor is not None]
    sizes = [size for tensor in given for size in (tensor.storage_offset(), *tensor.stride()[:-1], tensor.shape[-1])]
    return all(size % 8 == 0 for size in sizes) and block_warps(given[0].shape[-1]) <= MAX_WARPS


def block_warps(hidden: int) -> int:
    return ceil_div(hidden, PIECES * 32 * 4)


def summed_piece_bytes(hidden: int) -> int:
    return _num_traders(hidden) * 32 * 16


def _num_traders(hidden: int) -> int:
    return ceil_div(block_warps(hidden), 2)


def operand(update: Update | None) -> Operand:
    """A term that is too large for the kernel to sum is summed here."""
    if isinstance(update, Unsummed) and isinstance(update.peers, Peers):
        num_rows, hidden = update.term.shape
        mailboxes = update.peers.lend_channels(update.term, num_rows * PIECES * _num_traders(hidden))
        if mailboxes is not None:
            return Operand(update.term if update.counts else None, mailboxes, update.peers.layout.num_ranks)
    return Operand(summed(update))


def takes_residual(residual: Tensor, update: Update, out: Tensor) -> bool:
    values = update.term if isinstance(update, Unsummed) else update
    has_dtypes = residual.dtype == torch.float32 and values.dtype == out.dtype == torch.bfloat16
    return card.current().is_hopper and has_dtypes and takes(residual, update, out)


def residual_norm(residual: Tensor, norm: Norm, out: Tensor, update: Update, scale: float) -> None:
    num_rows, hidden = residual.shape
    warps = block_warps(hidden)
    given = operand(update)
    blocks_per_row = PIECES if given.num_ranks > 1 else 1
    driver.launch(
        "residual_norm", num_rows * blocks_per_row, 32 * warps, summed_piece_bytes(hidden) + 4 * PIECES * warps + 16,
        (residual, norm.weight, out, *given.arguments, residual.stride(0), out.stride(0), float(scale),
         float(norm.eps)),
        HIDDEN=hidden, RANKS=given.num_ranks,
    )  # fmt: skip
