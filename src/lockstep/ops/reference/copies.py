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


def hyper_mean(streams: Tensor, out: Tensor, pre: Tensor | None = None) -> None:
    terms = streams if pre is None else streams * pre[:, :, None]
    total = terms[:, 0] + terms[:, 1] + terms[:, 2] + terms[:, 3]
    out.copy_(total / 4 if pre is None else total)
