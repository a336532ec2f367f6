"""Keeping what one run of a drafter computes, and steering a second run along the first."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.ops.interface import Ops
from lockstep.ops.observed import ObservedOps
from lockstep.ops.types import HyperWeights, Norm, Routing, Rows, Surveyed
from lockstep.ops.update import Update
from lockstep.self_check.reference import relative_errors

ROUNDING_ERROR = 0.1  # Up to here, two runs' values differ by rounding.


class NormResult(NamedTuple):
    norm: Norm
    out: Tensor


def fixed_token(num_draws_before: int, num_tokens: int) -> int:
    """What a watched sampler draws, whatever the logits."""
    return (101 + 37 * num_draws_before) % num_tokens


class Watcher:
    """Its `ops` keep every router's logits, every norm's result and all logits that are drawn from.

    Where their own differ as little as rounding does, they go on with the `routers` and `norms` of another run:
    rounding often tips a choice among hundreds of experts, and attention amplifies FP8's, which would move the logits
    as far as a fault does. The residual is never replaced, so whatever a fault adds to it stays.
    """

    def __init__(
        self,
        ops: Ops,
        num_tokens: int,
        num_draws_before: int = 0,
        routers: Iterable[Tensor] = (),
        norms: Iterable[NormResult] = (),
    ) -> None:
        self.ops = ObservedOps(ops, self._observe)
        self.routers: list[Tensor] = []
        self.norms: list[NormResult] = []
        self.logits: list[Tensor] = []
        self._ops = ops
        self._num_tokens = num_tokens
        self._num_draws_before = num_draws_before
        self._other_routers = iter(routers)
        self._other_norms = iter(norms)
        self._replacements: dict[str, Callable[..., Any]] = {
            "rms_norm": self._rms_norm,
            "hyper_step": self._hyper_step,
            "route": self._route,
            "sample": self._sample,
            "survey": self._survey,
        }

    def _observe(self, name: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._replacements.get(name, op)(*args, **kwargs)

    def _rms_norm(self, x: Tensor, norm: Norm, out: Tensor, add: Update | None = None, scale: float = 1.0) -> None:
        self._ops.rms_norm(x, norm, out, add, scale)
        self._note_norm(norm, out)

    def _hyper_step(
        self, streams: Tensor, update: Update | None, mix: Tensor, pre: HyperWeights | Tensor, norm: Norm, out: Tensor
    ) -> None:
        self._ops.hyper_step(streams, update, mix, pre, norm, out)
        self._note_norm(norm, out)

    def _note_norm(self, norm: Norm, out: Tensor) -> None:
        self.norms.append(NormResult(norm, out.clone()))
        other = next(self._other_norms, None)
        if other is not None and other.out.shape == out.shape:
            out.copy_(_other_where_close(other.out, out))

    def _route(self, logits: Tensor, routing: Routing, rows: Rows, ids: Tensor, weights: Tensor) -> None:
        self.routers.append(logits.clone())
        other = next(self._other_routers, None)
        if other is not None:
            logits = _other_where_close(other, logits)
        self._ops.route(logits, routing, rows, ids, weights)

    def _sample(self, logits: Tensor, table: object, rows: Rows, out: Tensor, masks: object = None) -> None:
        out.fill_(fixed_token(self._num_draws_before + len(self.logits), self._num_tokens))
        self.logits.append(logits[:, : self._num_tokens].clone())

    def _survey(self, logits: Tensor, surveyed: Surveyed, out: Tensor) -> None:
        given = logits.new_empty(len(logits), dtype=torch.int32)
        assert surveyed.rows is not None
        self._sample(logits, surveyed.table, surveyed.rows, given)
        self._ops.survey(logits, Surveyed(surveyed.first_token, surveyed.vocab_size, given=given), out)


def _other_where_close(other: Tensor, own: Tensor) -> Tensor:
    is_close = relative_errors(other, own) <= ROUNDING_ERROR
    return torch.where(is_close[:, None], other, own)
