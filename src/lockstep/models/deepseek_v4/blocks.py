"""DeepSeek-V4's blocks. They work on four residual streams, which hyper-connections read and write.

`streams` and `update` have the rows that the rank keeps. A sublayer's input has all of the step's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from lockstep.layers.basic import RmsNorm
from lockstep.layers.mlp import StoredMlp
from lockstep.layers.moe import Moe
from lockstep.layers.rope import RopeScaling, Rotary
from lockstep.layers.step import Step
from lockstep.layers.sublayer import Sublayer, run_sublayer
from lockstep.models.deepseek_v4.attention import Attention
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v4.heads import Heads
from lockstep.ops.types import Format, HyperWeights, Routing
from lockstep.ops.update import Update
from lockstep.protocol.errors import CheckpointError
from lockstep.weights.formats import ScaleStyle
from lockstep.weights.loader import Loader
from lockstep.weights.plan import WeightPlan
from lockstep.weights.weight import Weight

SCALE_STYLE = ScaleStyle("scale", torch.float8_e8m0fnu)
NUM_STREAMS = 4
_NUM_MIX_TERMS = NUM_STREAMS + NUM_STREAMS**2  # Each stream's share of the result, and of every stream.
_MLP_NAMES = "w1", "w3", "w2"


class HyperConnection:
    """Reads a sublayer's input from the streams. All but the head also yield the mix that writes its result back."""

    def __init__(self, plan: WeightPlan, name: str, config: V4Config) -> None:
        is_head = name == "hc_head"
        num_terms = NUM_STREAMS if is_head else NUM_STREAMS + _NUM_MIX_TERMS
        width = NUM_STREAMS * config.hidden_size
        self._fn = plan.floats(plan.source(f"{name}_fn", (num_terms, width), torch.float32, magnitude=width**-0.5))
        self._base = plan.floats(plan.source(f"{name}_base", (num_terms,), torch.float32))
        self._scale = plan.floats(plan.source(f"{name}_scale", (1 if is_head else 3,), torch.float32, "constant", 1))
        self._config = config

    @property
    def value(self) -> HyperWeights:
        return HyperWeights(
            fn=self._fn.value,
            base=self._base.value,
            scale=self._scale.value,
            norm_eps=self._config.rms_norm_eps,
            eps=self._config.hc_eps,
            iterations=self._config.hc_sinkhorn_iters,
        )


class Connected:
    """A sublayer, behind its hyper-connection and its norm."""

    def __init__(self, plan: WeightPlan, name: str, config: V4Config, sublayer: Sublayer) -> None:
        self._connection = HyperConnection(plan, f"hc_{name}", config)
        self._norm = RmsNorm(plan, f"{name}_norm", config.hidden_size, config.rms_norm_eps)
        self._sublayer = sublayer

    def __call__(self, step: Step, streams: Tensor, update: Update | None) -> Update:
        self.read(step, streams, update)
        return self.run(step, streams)

    def read(self, step: Step, streams: Tensor, update: Update | None, pre: Tensor | None = None) -> Tensor:
        """Write `update`, the result of the sublayer before, into the streams, and read this one's input from them.

        The input is returned, not yet spread, and left for `run`. A given `pre` replaces the connection's own.
        """
        x = _input_buffer(step, streams)
        weighting = self._connection.value if pre is None else pre
        step.ops.hyper_step(streams, update, _mix_buffer(step), weighting, self._norm.value, step.kept(x))
        return x

    def run(self, step: Step, streams: Tensor, own_pre: Tensor | None = None) -> Update:
        """The sublayer's result. The mix that will write it is worked out meanwhile, and so is any `own_pre`."""
        x = _input_buffer(step, streams)
        work_out_mix = partial(step.ops.hyper_mix, streams, self._connection.value, _mix_buffer(step), own_pre)
        result, _ = step.both(partial(run_sublayer, step, self._sublayer, x), work_out_mix, second_can_wait=True)
        return result


class Block(Protocol):
    @property
    def heads(self) -> Heads: ...

    def __call__(self, step: Step, streams: Tensor, update: Update | None) -> Update:
        """`update` is the result of the block before, if that is still to be written. So is the one returned."""


class HyperBlock:
    def __init__(
        self,
        plan: WeightPlan,
        config: V4Config,
        rotary: Rotary,
        *,
        ratio: int = 0,
        hashed: bool = False,
        block_rows: int = 0,
    ) -> None:
        attention = Attention(plan / "attn", config, rotary, ratio, block_rows)
        moe = plan_moe(plan / "ffn", config, hashed=hashed)
        self.attention = Connected(plan, "attn", config, attention)
        self._moe = Connected(plan, "ffn", config, moe)
        self.heads = attention.heads

    def __call__(self, step: Step, streams: Tensor, update: Update | None) -> Update:
        return self._moe(step, streams, self.attention(step, streams, update))


def run_hyper_blocks(step: Step, blocks: Sequence[Block], streams: Tensor) -> None:
    update = None
    for block in blocks:
        update = block(step, streams, update)
    write_update(step, streams, update)


def write_update(step: Step, streams: Tensor, update: Update | None) -> None:
    """Write the latest sublayer's result, if there is one, into the streams."""
    if update is not None:
        step.ops.hyper_write(streams, step.summed(update), _mix_buffer(step))


class Readout:
    """From the streams to the state that the output head takes. `pre` gives what `Ops.hyper_step` sums them with."""

    def __init__(self, plan: WeightPlan, config: V4Config, pre: Callable[[Step], HyperWeights | Tensor]) -> None:
        self._pre = pre
        self.norm = RmsNorm(plan, "norm", config.hidden_size, config.rms_norm_eps)

    @classmethod
    def with_own_connection(cls, plan: WeightPlan, config: V4Config) -> "Readout":
        connection = HyperConnection(plan, "hc_head", config)
        return cls(plan, config, lambda step: connection.value)

    def mixed(self, step: Step, streams: Tensor) -> Tensor:
        """The state before its norm."""
        out = step.buffer("hc", streams.shape[2], dtype=torch.float32)
        pre = self._pre(step)
        if isinstance(pre, HyperWeights):
            step.ops.hyper_read(streams, pre, step.kept(out))
        else:
            step.ops.hyper_mean(streams, step.kept(out), pre)
        return step.spread(out)

    def __call__(self, step: Step, streams: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = step.buffer("hc.normed", streams.shape[2])
        step.ops.hyper_step(streams, None, _mix_buffer(step), self._pre(step), self.norm.value, step.kept(out))
        return step.spread(out)


def window_rotary(plan: WeightPlan, config: V4Config) -> Rotary:
    """For the layers without a compressor. They see only a window, so their rope is not scaled."""
    frequencies = RopeScaling().frequencies(config.qk_rope_head_dim, config.rope_theta, config.max_position_embeddings)
    return Rotary(plan, frequencies, interleaved=True)


def compressed_rotary(plan: WeightPlan, config: V4Config) -> Rotary:
    theta = config.compress_rope_theta
    frequencies = config.rope_scaling.frequencies(config.qk_rope_head_dim, theta, config.max_position_embeddings)
    return Rotary(plan, frequencies, interleaved=True)


def _input_buffer(step: Step, streams: Tensor) -> Tensor:
    """It holds the input of the latest sublayer."""
    return step.buffer("hc.input", streams.shape[2])


def _mix_buffer(step: Step) -> Tensor:
    return step.kept(step.buffer("hc.mix", _NUM_MIX_TERMS, dtype=torch.float32))


def plan_moe(plan: WeightPlan, config: V4Config, *, hashed: bool = False) -> Moe:
    hidden = config.hidden_size
    count = config.n_routed_experts
    width = config.moe_intermediate_size
    published: Format = "fp8" if config.expert_dtype == "fp8" else "mxfp4"
    return Moe(
        plan,
        [StoredMlp.of(plan / "experts" / number, hidden, width, _MLP_NAMES, published) for number in range(count)],
        Routing(scoring=config.scoring_func, normalize=config.norm_topk_prob, scale=config.routed_scaling_factor),
        config.num_experts_per_tok,
        shared=StoredMlp.of(plan / "shared_experts", hidden, width, _MLP_NAMES),
        bias=None if hashed else plan.floats(plan.source("gate.bias", (count,), torch.float32)),
        table=_hash_table(plan, config) if hashed else None,
        limit=config.swiglu_limit or None,
    )


def _hash_table(plan: WeightPlan, config: V4Config) -> Weight[Tensor]:
    """Each token's experts, for the first layers."""
    count = config.n_routed_experts
    source = plan.source("gate.tid2eid", (config.vocab_size, config.num_experts_per_tok), torch.int64, "indices", count)

    def build(loader: Loader) -> Tensor:
        table = loader.read(source)
        if table.min() < 0 or table.max() >= count:
            raise CheckpointError(f"{source.name} names an expert outside 0 to {count - 1}")
        return table.to(torch.int32, copy=True)

    return plan.declare([source], build)
