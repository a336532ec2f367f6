"""Reference copies and sums of rows."""

import torch
from torch import Tensor


def copy(x: Tensor, out: Tensor, sources: Tensor | None = None, targets: Tensor | None = None) -> None:
    if sources is None:
        sources = torch.arange(len(x), device=x.device)
    if targets is None:
        targets = torch.arange(len(out), device=x.device)
    wanted = (sources >= 0) & (targets >= 0)
    out[targets[wanted]] = x[sources[wanted]].to(out.dtype)


def add(x: Tensor, out: Tensor) -> None:
    out.copy_(out.float() + x.float())


def add_up(parts: Tensor, out: Tensor) -> None:
    out.copy_(sum(parts[1:], start=parts[0].float()))


def hyper_mean(streams: Tensor, out: Tensor) -> None:
    out.copy_((streams[:, 0] + streams[:, 1] + streams[:, 2] + streams[:, 3]) / 4)
